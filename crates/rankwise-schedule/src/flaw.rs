use std::fmt;

use crate::Place;

/// A mistake in a template, and where it shows.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct Flaw {
    /// The rank whose steps have it.
    pub rank: usize,
    /// The step's number among that rank's, from 0, if one is to blame.
    pub step: Option<usize>,
    /// The chunk, if one is to blame.
    pub chunk: Option<usize>,
    /// What is wrong.
    pub kind: FlawKind,
}

/// The ways in which a template can be wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FlawKind {
    /// It was asked for steps though it has no outline.
    #[error("the template doesn't suit the task")]
    Unsuited,
    /// A step breaks a rule of the language.
    #[error("{0}")]
    Malformed(&'static str),
    /// A step reads a place that holds nothing.
    #[error("{0:?} is read before it is written")]
    Unwritten(Place),
    /// A chunk of the output never arrives.
    #[error("the output never gets the chunk")]
    Missing,
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.rank)?;
        if let Some(step) = self.step {
            write!(f, ", step {step}")?;
        }
        if let Some(chunk) = self.chunk {
            write!(f, ", chunk {chunk}")?;
        }
        write!(f, ": {}", self.kind)
    }
}
