/// The result of a send, a receive or a probe.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a send, a receive or a probe failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// An argument is wrong. Nothing was sent.
    #[error("`{name}` {problem}")]
    Argument {
        /// The argument.
        name: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// A message doesn't fit the buffer of its receive.
    #[error("the message from rank {} with tag {} {}", .0.peer, .0.tag, .0)]
    TooLong(Overflow),
    /// The receiver of a send that was still waiting had no room for it, and has dropped it.
    #[error("rank {} dropped the message with tag {}: it {}", .0.peer, .0.tag, .0)]
    Rejected(Overflow),
    /// A receive was cancelled before any message matched it.
    #[error("the receive was cancelled")]
    Cancelled,
    /// The transport failed, or a wait timed out.
    #[error(transparent)]
    Transport(#[from] rankwise_transport::Error),
}

/// A message that is longer than its receive's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overflow {
    /// The rank at the other end.
    pub peer: usize,
    /// The message's tag.
    pub tag: u32,
    /// Its bytes.
    pub len: usize,
    /// The buffer's bytes.
    pub room: usize,
}

impl std::fmt::Display for Overflow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "has {} bytes, but the buffer has {}", self.len, self.room)
    }
}

impl Error {
    pub(crate) fn aborted(why: &str) -> Self {
        rankwise_transport::Error::Aborted(why.into()).into()
    }
}
