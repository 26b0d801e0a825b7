//! What a client and a server say to each other. Regions go by their descriptors' numbers.

use bytemuck::{Pod, Zeroable};

use crate::error::Error;
use crate::lane::{Lane, Port};
use crate::memory::{Descriptor, Refusal};
use crate::message::Envelope;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Request {
    /// Answered by a [`Grant`].
    Import(Descriptor),
    Release {
        region: u64,
    },
    /// The payload is the data.
    Put {
        region: u64,
        offset: usize,
    },
    /// Answered by the data.
    Get {
        region: u64,
        offset: usize,
        len: usize,
    },
    /// Many puts. The payload has so many [`Run`]s, and then their data.
    Scatter {
        region: u64,
        runs: usize,
    },
    /// Many gets. The payload is their [`Run`]s, and the answer their data.
    Gather {
        region: u64,
        len: usize,
    },
    Notify {
        region: u64,
    },
    /// Answered with no payload.
    Flush,
    /// Holds back the later requests until the owner's [lock](super::lock) is the client's.
    Lock,
    Unlock,
}

/// An offset and a length.
pub(super) type Run = [u64; 2];

impl Request {
    pub(super) fn seal(self) -> Envelope {
        Envelope(match self {
            Self::Import(Descriptor { token, number }) => [1, number, token],
            Self::Release { region } => [2, region, 0],
            Self::Put { region, offset } => [3, region, offset as u64],
            Self::Get { region, offset, len } => [4 | (len as u64) << 8, region, offset as u64],
            Self::Notify { region } => [5, region, 0],
            Self::Flush => [6, 0, 0],
            Self::Lock => [7, 0, 0],
            Self::Unlock => [8, 0, 0],
            Self::Scatter { region, runs } => [9, region, runs as u64],
            Self::Gather { region, len } => [10, region, len as u64],
        })
    }

    pub(super) fn unseal(Envelope([head, region, word]): Envelope) -> Option<Self> {
        Some(match head as u8 {
            1 => Self::Import(Descriptor { token: word, number: region }),
            2 => Self::Release { region },
            3 => Self::Put { region, offset: word as usize },
            4 => Self::Get { region, offset: word as usize, len: (head >> 8) as usize },
            5 => Self::Notify { region },
            6 => Self::Flush,
            7 => Self::Lock,
            8 => Self::Unlock,
            9 => Self::Scatter { region, runs: word as usize },
            10 => Self::Gather { region, len: word as usize },
            _ => return None,
        })
    }

    /// The length of the reply's payload, if there is a reply. A refusal has the same.
    pub(super) fn reply_len(self) -> Option<usize> {
        match self {
            Self::Import(_) => Some(size_of::<Grant>()),
            Self::Get { len, .. } | Self::Gather { len, .. } => Some(len),
            Self::Flush => Some(0),
            Self::Release { .. } | Self::Put { .. } | Self::Notify { .. } => None,
            Self::Scatter { .. } | Self::Lock | Self::Unlock => None,
        }
    }
}

/// What a reply's envelope says. Only an import can be refused.
pub(super) type Verdict = Result<(), Refusal>;

pub(super) fn seal(verdict: Verdict) -> Envelope {
    Envelope([verdict.map_or_else(|refusal| 1 + refusal as u64, |()| 0), 0, 0])
}

pub(super) fn unseal(Envelope([code, ..]): Envelope) -> Verdict {
    match code {
        0 => Ok(()),
        _ if code == 1 + Refusal::Foreign as u64 => Err(Refusal::Foreign),
        _ => Err(Refusal::Stale),
    }
}

/// The terms of an import.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Grant {
    pub(super) bytes: u64,
    /// An offset in the owner's heap, an address, or [`NOWHERE`](Self::NOWHERE).
    pub(super) place: u64,
    /// The offset of the owner's lock in its heap.
    pub(super) lock: u64,
    pub(super) key: u32,
    /// An index into [`Rights::ALL`](crate::Rights::ALL).
    pub(super) rights: u16,
    /// 1 if the place is an offset.
    pub(super) is_in_heap: u16,
}

impl Grant {
    /// The client can't reach the region by itself.
    pub(super) const NOWHERE: u64 = u64::MAX;
}

/// Cancels a failed channel, so that closing it waits for nothing. Where the peer has closed it
/// first there is no need, and the link's other lanes can still close in good order.
pub(super) fn abandon(lane: &mut Lane, port: Port, failure: &Error) {
    if !matches!(failure, Error::Lost { .. }) {
        lane.channel(port).cancel();
    }
}
