use super::frame::{HEADER, SMALL};

/// Room for one frame.
pub(super) type Buffer = Vec<u8>;

/// Spare buffers in two sizes, so that a warm link allocates nothing.
pub(super) struct Pool {
    short: Vec<Buffer>,
    long: Vec<Buffer>,
    slot_size: usize,
}

impl Pool {
    pub(super) fn new(slot_size: usize) -> Self {
        // Enough for ranks that keep in step, however their timing falls.
        let spares = |len| (0..4).map(|_| vec![0; HEADER + len]).collect();
        Self { short: spares(SMALL), long: spares(slot_size), slot_size }
    }

    /// A buffer for a header and `len` bytes.
    pub(super) fn take(&mut self, len: usize) -> Buffer {
        let (spares, room) =
            if len <= SMALL { (&mut self.short, SMALL) } else { (&mut self.long, self.slot_size) };
        spares.pop().unwrap_or_else(|| vec![0; HEADER + room])
    }

    pub(super) fn give(&mut self, buffer: Buffer) {
        let spares = if buffer.len() <= HEADER + SMALL { &mut self.short } else { &mut self.long };
        spares.push(buffer);
    }
}
