//! What goes before each piece of the stream.

use rankwise_platform::Cipher;

/// The bytes of an encoded [`Header`].
pub(super) const HEADER: usize = 24;
/// The most bytes of the stream in one record.
pub(super) const LONGEST: usize = Cipher::LONGEST / 64 * 64;

/// They set a record apart from the frame of a peer that uses a plain connection.
const TELLS: u32 = u32::from_le_bytes(*b"tell");
const ASKS: u32 = u32::from_le_bytes(*b"ask?");

/// Three little-endian words. It is sealed by itself, so that a length is proven before it is waited
/// for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// The place in the stream of the bytes that follow. A record without any is a *receipt*.
    pub(super) offset: u64,
    pub(super) len: usize,
    /// How much of the other direction's stream its sender has, without a gap.
    pub(super) received: u64,
    /// Whether its sender wants a receipt as soon as all before `offset` has come.
    pub(super) asks: bool,
}

impl Header {
    pub(super) fn encode(self) -> [u8; HEADER] {
        let kind = u64::from(if self.asks { ASKS } else { TELLS });
        bytemuck::cast([kind | (self.len as u64) << 32, self.received, self.offset].map(u64::to_le))
    }

    /// The error is the peer's offence.
    pub(super) fn decode(bytes: [u8; HEADER]) -> Result<Self, &'static str> {
        let [first, received, offset] = bytemuck::cast::<_, [u64; 3]>(bytes).map(u64::from_le);
        let len = (first >> 32) as usize;
        match first as u32 {
            TELLS | ASKS if len > LONGEST => Err("a record is longer than the limit"),
            kind @ (TELLS | ASKS) => Ok(Self { offset, len, received, asks: kind == ASKS }),
            _ => Err("it has retry off, and this rank has it on"),
        }
    }
}
