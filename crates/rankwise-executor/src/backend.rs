//! What moves the bytes of an action.

use rankwise_reduce::{Destination, Kernel, Source};

/// A queue of kernel runs, which may finish later but do so in order, as on a GPU's stream.
pub(crate) trait Backend {
    /// Whether channels may be given the caller's memory. That needs runs that finish at once.
    const LENDS: bool;

    /// The bytes of a message when the transport allows `slot_size`. All ranks must agree on it.
    fn message_size(&self, slot_size: usize) -> usize;

    /// At least `bytes` of scratch, aligned to a cache line. It is asked for between calls.
    fn scratch(&mut self, bytes: usize) -> *mut u8;

    /// # Safety
    /// As for [`Kernel::run`], until a later [`mark`](Self::mark) has been reached.
    unsafe fn enqueue(
        &mut self,
        kernel: &Kernel,
        from: &[Source],
        to: &[Destination],
        count: usize,
    );

    /// Names the present end of the queue.
    fn mark(&mut self) -> u64;

    /// Whether all runs before `mark` have finished.
    fn has_reached(&mut self, mark: u64) -> bool;
}

/// Runs kernels at once, on the calling thread.
#[derive(Default)]
pub(crate) struct Host {
    scratch: Vec<u8>,
}

impl Backend for Host {
    const LENDS: bool = true;

    #[inline]
    fn message_size(&self, slot_size: usize) -> usize {
        slot_size
    }

    #[inline]
    fn scratch(&mut self, bytes: usize) -> *mut u8 {
        if self.scratch.len() < bytes + 64 {
            self.scratch = vec![0; bytes.next_power_of_two() + 64];
        }
        self.scratch.as_mut_ptr().map_addr(|address| address.next_multiple_of(64))
    }

    #[inline]
    unsafe fn enqueue(
        &mut self,
        kernel: &Kernel,
        from: &[Source],
        to: &[Destination],
        count: usize,
    ) {
        // SAFETY: the contracts are the same.
        unsafe { kernel.run(from, to, count) }
    }

    #[inline]
    fn mark(&mut self) -> u64 {
        0
    }

    #[inline]
    fn has_reached(&mut self, _: u64) -> bool {
        true
    }
}
