//! Buffers for frames.

use std::io::{self, ErrorKind};

use crate::frame::{HEADER, MOST_UNDER_WAY, SMALL};

/// The spares that are kept: a window each way.
const MOST_SHORT: usize = 2 * MOST_UNDER_WAY;
const MOST_LONG: usize = 16;
/// More are kept where they come to less than this.
const LONG_BYTES: usize = 4 << 20;

/// Spare buffers in two sizes, so that a warm link allocates nothing.
pub(crate) struct Pool {
    short: Vec<Vec<u8>>,
    long: Vec<Vec<u8>>,
    slot_size: usize,
}

impl Pool {
    /// It starts with `spares` long ones, and a few short ones.
    pub(crate) fn new(slot_size: usize, spares: usize) -> io::Result<Self> {
        let buffers =
            |count, len| (0..count).map(|_| try_zeroed(HEADER + len)).collect::<io::Result<_>>();
        Ok(Self { short: buffers(4, SMALL)?, long: buffers(spares, slot_size)?, slot_size })
    }

    /// A buffer for a header and `len` bytes.
    pub(crate) fn take(&mut self, len: usize) -> io::Result<Vec<u8>> {
        if len <= SMALL {
            return Ok(self.take_short());
        }
        self.long.pop().map_or_else(|| try_zeroed(HEADER + self.slot_size), Ok)
    }

    /// A buffer for a header and up to [`SMALL`] bytes.
    pub(crate) fn take_short(&mut self) -> Vec<u8> {
        self.short.pop().unwrap_or_else(|| vec![0; HEADER + SMALL])
    }

    pub(crate) fn give(&mut self, buffer: Vec<u8>) {
        let (spares, most) = if buffer.len() <= HEADER + SMALL {
            (&mut self.short, MOST_SHORT)
        } else {
            (&mut self.long, MOST_LONG.max(LONG_BYTES / self.slot_size))
        };
        if spares.len() < most {
            spares.push(buffer);
        }
    }
}

/// Zeroed bytes, whose pages cost nothing until they are used. Unlike `vec!`, it doesn't end a
/// process that is out of address space.
pub(crate) fn try_zeroed(len: usize) -> io::Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| ErrorKind::OutOfMemory.into())
}
