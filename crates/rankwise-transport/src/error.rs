use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use rankwise_platform::host;

use crate::Rights;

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
        /// Whether the connection was torn down, which a peer that only gives up a call never does.
        was_reset: bool,
    },
    /// Nothing moved for the whole time limit.
    #[error("timed out: no progress in {after:?} while waiting for {}", ranks(.peers))]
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
    #[non_exhaustive]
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
    #[non_exhaustive]
    TooLong {
        /// Its length.
        len: usize,
        /// [`Options::slot_size`](crate::Options::slot_size).
        limit: usize,
    },
    /// A completion or an event says that a queue pair has stopped working.
    #[error("RDMA with rank {peer} failed on {cause}")]
    #[non_exhaustive]
    Rdma {
        /// The peer.
        peer: usize,
        /// This rank's device and port, and what it reported.
        cause: Arc<str>,
    },
    /// No port can be opened, for this reason.
    #[error("RDMA is unavailable: {0}")]
    NoRdma(Arc<str>),
    /// The process may not pin enough memory.
    #[error(
        "RDMA needs to lock {} KiB of memory, but the limit for the whole process is {} KiB; raise \
         it with `ulimit -l unlimited`, or with `--ulimit memlock=-1` for a container",
        need.div_ceil(1024),
        limit / 1024
    )]
    #[non_exhaustive]
    LockedMemory {
        /// The bytes that were to be pinned.
        need: u64,
        /// `RLIMIT_MEMLOCK`.
        limit: u64,
    },
    /// An access doesn't lie within its region.
    #[error("{len} elements from offset {offset} don't lie within a region of {limit}")]
    #[non_exhaustive]
    OutOfBounds {
        /// Its first element.
        offset: usize,
        /// Its length.
        len: usize,
        /// The region's length.
        limit: usize,
    },
    /// A region's owner doesn't allow this kind of access.
    #[error("rank {peer} has opened the region to {granted}, and not to {wanted}")]
    #[non_exhaustive]
    Forbidden {
        /// The owner.
        peer: usize,
        /// What the access needs.
        wanted: Rights,
        /// What the owner allows.
        granted: Rights,
    },
    /// A descriptor is not one that its supposed owner made.
    #[error("the descriptor was not exported by rank {peer}")]
    #[non_exhaustive]
    ForeignDescriptor {
        /// The supposed owner.
        peer: usize,
    },
    /// A descriptor has outlived its region.
    #[error("the descriptor is stale: rank {peer} has dropped its region")]
    #[non_exhaustive]
    StaleDescriptor {
        /// The owner.
        peer: usize,
    },
    /// Two lanes of one endpoint have the same number.
    #[error("another lane of the same number has a channel to rank {peer}")]
    #[non_exhaustive]
    LaneInUse {
        /// The peer that both were opened to.
        peer: usize,
    },
    /// A lane's number is out of range.
    #[error("there is no lane {id}; this endpoint's are below {limit}")]
    #[non_exhaustive]
    NoSuchLane {
        /// The number.
        id: u32,
        /// The number of lanes.
        limit: u32,
    },
    /// A rank is out of range.
    #[error("there is no rank {rank} among {size}")]
    NoSuchRank {
        /// The rank.
        rank: usize,
        /// The number of ranks.
        size: usize,
    },
}

impl Error {
    /// If this rank has run out of descriptors, memory or threads: the error's text, with the limit
    /// to raise.
    pub fn shortage(&self) -> Option<String> {
        let Self::System { cause, .. } = self else { return None };
        Some(format!("{self}; {}", host::shortage(cause)?))
    }

    #[cold]
    pub(crate) fn link(peer: usize, cause: io::Error) -> Self {
        match cause.kind() {
            _ if host::shortage(&cause).is_some() => Self::system("open or use a link")(cause),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionRefused => {
                Self::Lost { peer, was_reset: false }
            }
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                Self::Lost { peer, was_reset: true }
            }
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
