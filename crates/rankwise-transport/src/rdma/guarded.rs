//! A channel that its lane shares with a [`Mender`](super::mender::Mender).
//!
//! It lends nothing and reaches no memory directly, so all that is under way lies in its own rooms,
//! from where it can be sent again.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rankwise_platform::{Sleeper, Span};

use super::channel::RdmaChannel;
use crate::channel::{Reach, Watched};
use crate::{Channel, Envelope, Message, Result, Slot};

pub(super) struct Guarded(pub(super) Arc<Mutex<RdmaChannel>>);

impl crate::channel::sealed::Sealed for Guarded {}

impl Channel for Guarded {
    fn reserve(&mut self, len: usize) -> Result<Option<Slot>> {
        self.0.lock().reserve(len)
    }

    fn post(&mut self, envelope: Envelope) -> Result<()> {
        self.0.lock().post(envelope)
    }

    fn borrows(&self, _: &[Span]) -> bool {
        false
    }

    unsafe fn lend(&mut self, _: Envelope, _: &[Span]) -> Result<()> {
        unreachable!("it borrows nothing")
    }

    fn flush(&mut self) -> Result<bool> {
        self.0.lock().flush()
    }

    fn peek(&mut self) -> Result<Option<Message>> {
        self.0.lock().peek()
    }

    fn fetch(&mut self) -> Result<Option<*const u8>> {
        self.0.lock().fetch()
    }

    unsafe fn read_into(&mut self, pieces: &[Span]) -> Result<bool> {
        // SAFETY: the contracts are the same.
        unsafe { self.0.lock().read_into(pieces) }
    }

    fn release(&mut self) -> Result<()> {
        self.0.lock().release()
    }

    fn cancel(&mut self) {
        self.0.lock().cancel();
    }
}

impl Watched for Guarded {
    fn queues(&self) -> bool {
        true
    }

    fn push(&mut self) {
        self.0.lock().push();
    }

    fn arm(&mut self) {
        self.0.lock().arm();
    }

    fn is_awaited(&self) -> bool {
        self.0.lock().is_awaited()
    }

    fn watch(&self, sleeper: &mut Sleeper) {
        self.0.lock().watch(sleeper);
    }

    /// The control channel stays armed, for the mender.
    fn disarm(&mut self) {}

    fn reach(&mut self) -> Reach<'_> {
        Reach::Messages
    }
}

/// Lingers without the lock, so that the mender can work meanwhile.
impl Drop for Guarded {
    fn drop(&mut self) {
        let start = Instant::now();
        let mut naps = std::iter::from_fn(|| self.0.lock().next_nap(start));
        let _ = naps.try_for_each(|(mut sleeper, limit)| sleeper.sleep(limit));
        self.cancel();
    }
}
