use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

/// The result of a transport operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Why bytes could not be moved.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer closed its end while we needed it.
    #[error("rank {peer} lost: it exited, failed or dropped its communicator; see its output")]
    Lost {
        /// The peer.
        peer: usize,
    },
    /// Nothing moved for the whole time limit.
    #[error("no progress in {after:?} while waiting for {}", ranks(.peers))]
    Timeout {
        /// The peers that we waited for.
        peers: Vec<usize>,
        /// The limit.
        after: Duration,
    },
    /// The lane's [`Abort`](crate::Abort) was raised, for this reason.
    #[error("aborted: {0}")]
    Aborted(Arc<str>),
    /// The peer sent what the protocol doesn't allow.
    #[error("rank {peer} broke the protocol: {what}")]
    Protocol {
        /// The peer.
        peer: usize,
        /// What it did.
        what: &'static str,
    },
    /// The system refused an operation on a link.
    #[error("the link to rank {peer} failed: {cause}")]
    Link {
        /// The peer.
        peer: usize,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
    /// The system refused a resource.
    #[error("could not {action}: {cause}")]
    System {
        /// What we tried.
        action: &'static str,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
    /// A message doesn't fit in a slot.
    #[error("a message of {len} bytes is over the limit of {limit}")]
    TooLong {
        /// Its length.
        len: usize,
        /// [`Options::slot_size`](crate::Options::slot_size).
        limit: usize,
    },
}

impl Error {
    #[cold]
    pub(crate) fn link(peer: usize, cause: io::Error) -> Self {
        match cause.kind() {
            ErrorKind::UnexpectedEof
            | ErrorKind::BrokenPipe
            | ErrorKind::ConnectionReset
            | ErrorKind::ConnectionRefused => Self::Lost { peer },
            _ => Self::Link { peer, cause: Arc::new(cause) },
        }
    }

    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action, cause: Arc::new(cause) }
    }
}

fn ranks(peers: &[usize]) -> String {
    match peers {
        [peer] => format!("rank {peer}"),
        _ => format!("ranks {peers:?}"),
    }
}
