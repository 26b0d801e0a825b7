//! The packets between two engines. Each is one message of a channel.

use rankwise_transport::Envelope;

/// Rendezvous are numbered as they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packet {
    /// Its payload is the whole message.
    Eager {
        tag: u64,
    },
    ReadyToSend {
        tag: u64,
        bytes: u64,
    },
    Answer {
        rendezvous: u64,
        answer: Answer,
    },
    /// Its payload is the next piece of the oldest message that is clear to send.
    Piece,
    /// It only returns credit.
    Credit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    ClearToSend,
    /// The receiver is closing.
    Refuse,
    /// Its receive has dropped it as too long.
    Skip,
    /// The same, which makes the send fail.
    Reject {
        room: u64,
    },
}

impl Packet {
    /// Each also carries all the credit that its sender has given back.
    #[inline(always)]
    pub(crate) fn seal(self, freed: u64) -> Envelope {
        let (kind, first, second) = match self {
            Self::Eager { tag } => (1, tag, 0),
            Self::ReadyToSend { tag, bytes } => (2, tag, bytes),
            Self::Answer { rendezvous, answer: Answer::ClearToSend } => (3, rendezvous, 0),
            Self::Answer { rendezvous, answer: Answer::Refuse } => (4, rendezvous, 0),
            Self::Answer { rendezvous, answer: Answer::Skip } => (5, rendezvous, 0),
            Self::Answer { rendezvous, answer: Answer::Reject { room } } => (6, rendezvous, room),
            Self::Piece => (7, 0, 0),
            Self::Credit => (8, 0, 0),
        };
        Envelope([kind | freed << 8, first, second])
    }

    #[inline(always)]
    pub(crate) fn unseal(Envelope([head, first, second]): Envelope) -> Option<(Self, u64)> {
        let answer = |answer| Self::Answer { rendezvous: first, answer };
        let packet = match head as u8 {
            1 => Self::Eager { tag: first },
            2 => Self::ReadyToSend { tag: first, bytes: second },
            3 => answer(Answer::ClearToSend),
            4 => answer(Answer::Refuse),
            5 => answer(Answer::Skip),
            6 => answer(Answer::Reject { room: second }),
            7 => Self::Piece,
            8 => Self::Credit,
            _ => return None,
        };
        Some((packet, head >> 8))
    }
}
