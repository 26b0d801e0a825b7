use std::io;
use std::sync::Arc;
use std::time::Duration;

/// The result of joining a job.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a rank could not join its job.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused something.
    #[error("could not {action}: {cause}")]
    System {
        /// What we tried.
        action: String,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
    /// Some ranks never came.
    #[error("ranks {ranks:?} did not arrive within {after:?}; check that they were started")]
    Absent {
        /// The first of them.
        ranks: Vec<usize>,
        /// How long rank 0 waited.
        after: Duration,
    },
    /// The ranks don't make up one job.
    #[error("{0}")]
    Conflict(String),
    /// Rank 0 gave up, for this reason.
    #[error("rank 0 reports: {0}")]
    Refused(String),
}

impl Error {
    pub(crate) fn system(action: impl ToString) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action: action.to_string(), cause: Arc::new(cause) }
    }
}
