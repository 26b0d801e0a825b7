//! What goes before each payload, and what a payload costs in credit.

use crate::message::Envelope;

/// The bytes of an encoded [`Frame`].
pub(crate) const HEADER: usize = 40;
/// Payloads up to this length are copied, and arrive with their header in one read.
pub(crate) const SMALL: usize = 4096;
/// A window holds no more messages than this, however short they are.
pub(crate) const MOST_UNDER_WAY: usize = 64;

/// The bytes that a lane may have under way on one link, until the receiver grants more. They are
/// four of the longest messages, and the same at both ends.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub(crate) bytes: u32,
}

impl Window {
    pub(crate) fn of(slot_size: usize) -> Self {
        Self { bytes: 4 * slot_size as u32 }
    }

    pub(crate) fn cost(self, len: usize) -> u32 {
        (len as u32).max(self.bytes / MOST_UNDER_WAY as u32)
    }

    /// A receiver that has nothing to send returns credit once it holds this much. So the sender has
    /// room for two of the longest messages, or will get it.
    pub(crate) fn credit_due(self) -> u32 {
        self.bytes / 2
    }
}

/// A lane's numbers at the two ends of a link. Each end chooses its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LanePair {
    pub(crate) own: u32,
    pub(crate) peers: u32,
}

/// Five little-endian words: the receiver's lane and the credit, the length and the sender's lane,
/// and the envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub(crate) to: u32,
    pub(crate) from: u32,
    /// The cost of all messages that the frame's sender has released on this lane, and what it has added
    /// to the lane's window. It wraps.
    pub(crate) credit: u32,
    pub(crate) body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    /// A payload of this length follows.
    Message(Envelope, usize),
    /// The lane's next messages are in this ring. It costs what an empty message does.
    Lease(Envelope),
    /// The frame only returns credit.
    Credit,
    /// The lane has failed or closed, and will send and release no more.
    Closed,
    /// The lane waits for the receiver, which is to say so if its end is closed.
    Waiting,
}

/// What stands in the place of a length when no payload follows.
const CREDIT: u32 = u32::MAX;
const CLOSED: u32 = u32::MAX - 1;
const WAITING: u32 = u32::MAX - 2;
const LEASE: u32 = u32::MAX - 3;

impl Frame {
    /// The lane that waits for it to leave. No one waits for a frame of credit.
    pub(crate) fn holder(&self) -> Option<u32> {
        matches!(self.body, Body::Message(..) | Body::Lease(_)).then_some(self.from)
    }

    pub(crate) fn encode(&self) -> [u8; HEADER] {
        let (Envelope([a, b, c]), len) = match self.body {
            Body::Message(envelope, len) => (envelope, len as u32),
            Body::Lease(ring) => (ring, LEASE),
            Body::Credit => (Envelope::default(), CREDIT),
            Body::Closed => (Envelope::default(), CLOSED),
            Body::Waiting => (Envelope::default(), WAITING),
        };
        let join = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        bytemuck::cast([join(self.to, self.credit), join(len, self.from), a, b, c].map(u64::to_le))
    }

    pub(crate) fn decode(bytes: [u8; HEADER]) -> Self {
        let [first, second, a, b, c] = bytemuck::cast::<_, [u64; 5]>(bytes).map(u64::from_le);
        let body = match second as u32 {
            CREDIT => Body::Credit,
            CLOSED => Body::Closed,
            WAITING => Body::Waiting,
            LEASE => Body::Lease(Envelope([a, b, c])),
            len => Body::Message(Envelope([a, b, c]), len as usize),
        };
        Self { to: first as u32, from: (second >> 32) as u32, credit: (first >> 32) as u32, body }
    }
}
