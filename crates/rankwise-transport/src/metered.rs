//! A channel of any transport that counts its messages.

use rankwise_platform::Span;

use crate::counters::{Medium, Meter};
use crate::link::Open;
use crate::{Channel, Endpoint, Envelope, Message, Result, Slot, shm};

/// A message counts once it has been sent or released, so the peer never waits for the counting.
pub(crate) struct Metered {
    pub(crate) open: Open,
    pub(crate) meter: Meter,
    /// The lengths of the messages in hand.
    reserved: usize,
    peeked: usize,
}

impl Metered {
    pub(crate) fn new(open: Open, peer: usize, endpoint: &Endpoint) -> Self {
        let medium = match (&open, &endpoint.options().nic) {
            (Open::Shm(_), _) => Medium::Shm,
            (Open::Other(_), None) => Medium::Tcp,
            (Open::Other(_), Some(_)) => Medium::Rdma,
        };
        let meter = endpoint.meters().install(endpoint.name_of(peer), medium);
        Self { open, meter, reserved: 0, peeked: 0 }
    }

    /// # Safety
    /// The bytes are readable.
    #[inline(always)]
    pub(crate) unsafe fn send_copy(&mut self, envelope: Envelope, bytes: Span) -> Result<bool> {
        match &mut self.open {
            Open::Shm(channel) if bytes.len <= shm::INLINE => {
                // SAFETY: the bytes are readable, and few enough.
                let sent = unsafe { channel.send_inline(envelope, bytes)? };
                if sent {
                    self.meter.dials.sent.count(bytes.len);
                }
                Ok(sent)
            }
            // SAFETY: the contracts are the same.
            _ => unsafe { self.send_through_slot(envelope, bytes) },
        }
    }

    /// # Safety
    /// The bytes are readable.
    unsafe fn send_through_slot(&mut self, envelope: Envelope, bytes: Span) -> Result<bool> {
        let Some(slot) = self.reserve(bytes.len)? else { return Ok(false) };
        // SAFETY: the slot has room for the bytes, and is ours until it is posted.
        unsafe { slot.ptr.copy_from_nonoverlapping(bytes.ptr, bytes.len) };
        self.post(envelope).map(|()| true)
    }
}

impl crate::channel::sealed::Sealed for Metered {}

impl Channel for Metered {
    #[inline]
    fn reserve(&mut self, len: usize) -> Result<Option<Slot>> {
        self.reserved = len;
        self.open.reserve(len)
    }

    #[inline]
    fn post(&mut self, envelope: Envelope) -> Result<()> {
        self.open.post(envelope).map(|()| self.meter.dials.sent.count(self.reserved))
    }

    #[inline]
    fn borrows(&self, pieces: &[Span]) -> bool {
        self.open.borrows(pieces)
    }

    #[inline]
    unsafe fn lend(&mut self, envelope: Envelope, pieces: &[Span]) -> Result<()> {
        // SAFETY: the contracts are the same.
        let lent = unsafe { self.open.lend(envelope, pieces) };
        lent.map(|()| self.meter.dials.sent.count(self.reserved))
    }

    #[inline]
    fn flush(&mut self) -> Result<bool> {
        self.open.flush()
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<Message>> {
        let message = match &mut self.open {
            Open::Shm(channel) => channel.peek()?,
            Open::Other(channel) => channel.peek()?,
        };
        if let Some(message) = &message {
            self.peeked = message.len;
        }
        Ok(message)
    }

    #[inline]
    fn fetch(&mut self) -> Result<Option<*const u8>> {
        self.open.fetch()
    }

    #[inline]
    unsafe fn read_into(&mut self, pieces: &[Span]) -> Result<bool> {
        // SAFETY: the contracts are the same.
        unsafe { self.open.read_into(pieces) }
    }

    #[inline(always)]
    fn release(&mut self) -> Result<()> {
        match &mut self.open {
            Open::Shm(channel) => channel.release()?,
            Open::Other(channel) => channel.release()?,
        }
        self.meter.dials.received.count(self.peeked);
        Ok(())
    }

    fn cancel(&mut self) {
        self.open.cancel();
    }
}
