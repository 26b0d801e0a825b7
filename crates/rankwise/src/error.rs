use crate::{CallError, Collective, TransportError};

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, and on which rank.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is malformed, or doesn't fit the others.
    #[error("RANKWISE_{name}: {problem}")]
    Setting {
        /// The variable's name without its prefix, which is the field's name in capitals.
        name: &'static str,
        /// What is wrong.
        problem: String,
    },
    /// The variables of the launcher that started this process are malformed.
    #[error(transparent)]
    Launcher(rankwise_cluster::Error),
    /// This rank could not join its job.
    #[error("rank {rank} could not start: {cause}")]
    Start {
        /// This rank.
        rank: usize,
        /// Why not.
        cause: rankwise_cluster::Error,
    },
    /// The system refused memory or descriptors.
    #[error("rank {rank} {cause}")]
    Resource {
        /// This rank.
        rank: usize,
        /// What was refused.
        cause: TransportError,
    },
    /// A collective call failed. The cause says whether the communicator is still of use.
    #[error("{collective} failed on rank {rank}: {cause}")]
    Call {
        /// This rank.
        rank: usize,
        /// The call.
        collective: Collective,
        /// Why it failed.
        cause: CallError,
    },
    /// A send, a receive or a probe failed.
    #[error("a message failed on rank {rank}: {cause}")]
    Message {
        /// This rank.
        rank: usize,
        /// Why it failed.
        cause: CallError,
    },
    /// A subgroup could not be made.
    #[error("rank {rank} could not make a subgroup: {cause}")]
    Subgroup {
        /// This rank.
        rank: usize,
        /// Why not.
        cause: CallError,
    },
    /// A [`Window`](crate::Window) could not be made, or an access to one failed.
    #[error("a window failed on rank {rank}: {cause}")]
    Window {
        /// This rank.
        rank: usize,
        /// Why it failed.
        cause: TransportError,
    },
}

impl Error {
    pub(crate) fn setting(name: &'static str, problem: impl ToString) -> Self {
        Self::Setting { name, problem: problem.to_string() }
    }
}
