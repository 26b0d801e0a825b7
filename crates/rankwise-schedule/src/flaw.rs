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
    /// It has an outline for none of the calls that were to be proved.
    #[error("the template suits none of them")]
    SuitsNothing,
    /// A step breaks a rule of the language.
    #[error("{0}")]
    Malformed(&'static str),
    /// A step reads a place that holds nothing.
    #[error("{0:?} is read before it is written")]
    Unwritten(Place),
    /// A chunk of the output never arrives.
    #[error("the output never gets the chunk")]
    Missing,
    /// A message is not the one that its receiver expects.
    #[error("the step expects chunks {expected:?} from rank {peer}, which sends {sent:?}")]
    #[non_exhaustive]
    Crossed {
        /// The sender.
        peer: usize,
        /// What the step names.
        expected: Vec<usize>,
        /// What the message holds.
        sent: Vec<usize>,
    },
    /// A message is left over.
    #[error("rank {0} never receives the message")]
    Unreceived(usize),
    /// No rank can go on.
    #[error("deadlock: the step waits {} rank {peer}", if *.sending { "for room to send to" } else { "for a message from" })]
    #[non_exhaustive]
    Deadlock {
        /// The rank that is waited for.
        peer: usize,
        /// Whether the wait is for a slot.
        sending: bool,
    },
    /// Memory is written while a step or a peer still needs it, or may do so if the timing differs.
    #[error("the chunk is overwritten while it is needed")]
    Overwritten,
    /// Memory is read before it is written, or may be if the timing differs.
    #[error("the chunk may be read before it is written")]
    Premature,
    /// A result, which has been divided and rounded, is treated as a partial one.
    #[error("a finished result is reduced or finished again")]
    Refinished,
    /// An output lacks a rank's share.
    #[error("the output lacks the share of rank {0}")]
    Lacks(usize),
    /// An output has a rank's share twice, or has one that doesn't belong.
    #[error("the output has the share of rank {0} once too often")]
    Surplus(usize),
    /// Two ranks would get different bits.
    #[error("the shares are reduced in another order than on rank {0}")]
    Disagrees(usize),
    /// The outline makes a promise that the steps don't keep.
    #[error("the outline promises {0}, but the steps don't keep to that")]
    BrokenPromise(&'static str),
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
