//! What ranks must agree on in a call. Each message carries it, and each rank posts it.

use std::fmt;

use rankwise_reduce::{DataType, Op, Reduction};
use rankwise_schedule::{Collective, Form};
use rankwise_transport::Envelope;

/// A call's number, collective, count, type, operator and root.
///
/// A call that doesn't reduce counts bytes, so its ranks may use different types.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature {
    pub(crate) number: u64,
    /// The length of a block. With a count for each rank it is their sum if all ranks know them, and
    /// in a message the length of what that is part of.
    pub(crate) count: u64,
    /// From the low byte up: the collective, the type, the operator, flags, and four of the root.
    shape: u64,
}

/// The call has a count for each rank.
const UNEVEN: u64 = 1 << 24;
/// The type of a user's operator. In place of the operator stands whether it commutes.
const USERS_TYPE: u8 = u8::MAX;
/// In a message, two bits here give its form.
const FORM_SHIFT: u32 = 26;

impl Signature {
    #[inline]
    pub(crate) fn new(
        collective: Collective,
        root: usize,
        reduction: Option<&Reduction>,
        count: Option<usize>,
    ) -> Self {
        let (data_type, op) = match reduction {
            None => (0, 0),
            Some(Reduction::BuiltIn(data_type, op)) => (data_type.code(), op.code()),
            Some(other) => (USERS_TYPE, other.commutes().into()),
        };
        let codes = u32::from_le_bytes([collective as u8, data_type, op, 0]);
        let shape =
            u64::from(codes) | if count.is_none() { UNEVEN } else { 0 } | (root as u64) << 32;
        Self { number: 0, count: count.unwrap_or(0) as u64, shape }
    }

    /// The call's place among those of its communicator, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Its number and two more words. Ranks agree on a call if all three are equal.
    #[inline]
    pub fn to_words(self) -> [u64; 3] {
        [self.number, self.count, self.shape]
    }

    /// Undoes [`to_words`](Self::to_words).
    pub fn from_words([number, count, shape]: [u64; 3]) -> Self {
        Self { number, count, shape }
    }

    #[inline]
    pub(crate) fn numbered(self, number: u64) -> Self {
        Self { number, ..self }
    }

    pub(crate) fn with_count(self, count: u64) -> Self {
        Self { count, ..self }
    }

    #[inline]
    pub(crate) fn is_uneven(&self) -> bool {
        self.shape & UNEVEN != 0
    }

    #[inline]
    pub(crate) fn seal(self, form: Form) -> Envelope {
        Envelope([self.number, self.count, self.shape | (form as u64) << FORM_SHIFT])
    }

    #[inline]
    pub(crate) fn unseal(Envelope([number, count, shape]): Envelope) -> (Self, Form) {
        let form = match shape >> FORM_SHIFT & 3 {
            0 => Form::Input,
            1 => Form::Partial,
            _ => Form::Result,
        };
        (Self { number, count, shape: shape & !(3 << FORM_SHIFT) }, form)
    }
}

/// As in `call 7, reduce(1024 f32, sum, root 2)`.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [collective, data_type, op, ..] = self.shape.to_le_bytes();
        write!(f, "call {}, ", self.number)?;
        let Some(&collective) = Collective::ALL.get(usize::from(collective)) else {
            return write!(f, "an unknown collective");
        };
        if collective == Collective::Barrier {
            return write!(f, "{collective}");
        }
        match self.count {
            0 if self.is_uneven() => write!(f, "{collective}_v(")?,
            count if self.is_uneven() => write!(f, "{collective}_v({count} ")?,
            count => write!(f, "{collective}({count} ")?,
        }
        if data_type == USERS_TYPE {
            write!(
                f,
                "elements, {} operator",
                if op == 0 { "an ordered" } else { "a commutative" }
            )?;
        } else if collective.reduces() {
            let data_type = DataType::from_code(data_type).map_or("?", DataType::name);
            write!(f, "{data_type}, {}", Op::name_of(op).unwrap_or("?"))?;
        } else {
            write!(f, "bytes")?;
        }
        if collective.has_root() {
            write!(f, ", root {}", self.shape >> 32)?;
        }
        write!(f, ")")
    }
}

impl fmt::Debug for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
