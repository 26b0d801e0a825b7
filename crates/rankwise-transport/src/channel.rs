//! A lane's messages to and from one peer.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rankwise_platform::Span;

use crate::direct::{Access, Direct, Reach, Target};
use crate::error::{Error, Result};
use crate::frame::{LanePair, SMALL};
use crate::link::Link;
use crate::message::{Envelope, LEAST_LOAN, Message, Slot};
use crate::mux::{End, Front, Mux};
use crate::progress::Signal;
use crate::shm::{INLINE, Receiver, Sender};

/// The small messages after which a lane counts as busy, and leases a ring.
const BUSY: u32 = 8;
/// A leased ring doesn't show that the peer has gone, so after this many tries we ask the link.
const TRIES_PER_CHECK: u32 = 1024;

/// What a channel was found to lack, a bit each.
const INPUT: u8 = 1;
const OUTPUT: u8 = 2;

/// One lane's two-way, ordered stream of messages with one peer.
///
/// No method blocks: `None` and `false` mean "ask again". A message is at most
/// [`slot_size`](crate::Options::slot_size) bytes, and a channel has room for at least two. When its
/// lane is dropped, the peer gets what was flushed and then [`Lost`](crate::Error::Lost).
///
/// # Panics
/// Sending follows `reserve`, and reading and releasing follow `peek`. A message is released only once
/// its bytes are there: in its `payload`, from `fetch` or by `read_into`.
pub struct Channel {
    /// The leased rings, if it has any. They come before the link's stream.
    sender: Option<Sender>,
    receiver: Option<Receiver>,
    awaited: u8,
    armed: u8,
    /// Whether some frame of its may still be in the link's outbox.
    is_queued: bool,
    has_hailed: bool,
    tries: u32,
    /// The messages that it has sent through the stream since it last asked for a lease.
    framed: u32,
    /// Why the peer can no longer change an answer.
    failure: Option<Error>,
    is_cancelled: bool,
    end: End,
    link: Arc<Link>,
    /// The lane's: whether any of its channels `is_queued`.
    any_queued: Arc<AtomicBool>,
}

impl Channel {
    pub(crate) fn open(
        link: Arc<Link>,
        lane: LanePair,
        any_queued: Arc<AtomicBool>,
    ) -> Result<Self> {
        let end = End::open(&mut link.mux.lock(), lane)?;
        Ok(Self {
            sender: None,
            receiver: None,
            awaited: 0,
            armed: 0,
            is_queued: false,
            has_hailed: false,
            tries: 0,
            framed: 0,
            failure: None,
            is_cancelled: false,
            end,
            link,
            any_queued,
        })
    }

    /// Runs `work` on the link's stream.
    #[inline]
    fn framed<T>(&mut self, work: impl FnOnce(&mut End, &mut Mux) -> Result<T>) -> Result<T> {
        if self.is_cancelled {
            return Err(cancelled());
        }
        work(&mut self.end, &mut self.link.mux.lock())
    }

    /// The same for a send, which may leave frames queued.
    fn send_framed(&mut self, send: impl FnOnce(&mut End, &mut Mux) -> Result<()>) -> Result<()> {
        if self.framed(|end, mux| send(end, mux).map(|()| end.has_queued(mux)))? {
            self.is_queued = true;
            self.any_queued.store(true, Relaxed);
        }
        Ok(())
    }

    /// Answers "ask again" for a leased ring, unless the peer can no longer change the answer.
    #[inline]
    fn not_yet<T: Default>(&mut self, lack: u8) -> Result<T> {
        self.awaited |= lack;
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.tries = self.tries.wrapping_add(1);
        if self.tries.is_multiple_of(TRIES_PER_CHECK) {
            self.check_peer();
        }
        Ok(T::default())
    }

    /// Noted now and acted on at the next look, which still finds what the peer sent before.
    #[cold]
    fn check_peer(&mut self) {
        self.failure = self.framed(|end, mux| end.check(mux)).err();
    }

    /// Notes the lack if the stream had no answer.
    fn unless_lacking<T>(&mut self, answer: Option<T>, lack: u8) -> Option<T> {
        if answer.is_none() {
            self.awaited |= lack;
        }
        answer
    }

    /// Finds room for a message of `len` bytes. Asking again for as many gives the same room.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Option<Slot>> {
        if len > self.link.slot_size {
            return Err(Error::TooLong { len, limit: self.link.slot_size });
        }
        if !self.sender.as_mut().is_some_and(Sender::claim) {
            self.lease(len)?;
        }
        let Some(sender) = &mut self.sender else {
            let room = self.framed(|end, mux| end.reserve(mux, len))?;
            let slot = room.map(|ptr| Slot { ptr, streaming: false, crosses_caches: false });
            return Ok(self.unless_lacking(slot, OUTPUT));
        };
        // SAFETY: the ring is claimed, and the length has been checked.
        match unsafe { sender.reserve(len) } {
            Some(slot) => Ok(Some(slot)),
            None => self.not_yet(OUTPUT),
        }
    }

    /// Gets a ring, claimed, if the next message is worth one and there is one to be had.
    fn lease(&mut self, len: usize) -> Result<()> {
        if self.sender.take().is_some() {
            self.armed = 0;
        }
        let is_worth = (len > SMALL || self.framed >= BUSY) && !self.end.is_reserved();
        let Some(neighbour) = self.link.neighbour.as_ref().filter(|_| is_worth).cloned() else {
            return Ok(());
        };
        self.framed = 0;
        if self.framed(|end, mux| end.affords_lease(mux))?
            && let Some((sender, lease)) = Sender::lease(&neighbour, self.end.lane.own)
        {
            self.send_framed(|end, mux| end.send_lease(mux, lease))?;
            self.sender = Some(sender);
            self.armed = 0;
        }
        Ok(())
    }

    /// Sends what was written to the reserved slot.
    #[inline]
    pub fn post(&mut self, envelope: Envelope) -> Result<()> {
        match &mut self.sender {
            Some(sender) => sender.post(envelope),
            // SAFETY: nothing is lent.
            None => unsafe { self.send_frame(envelope, &[])? },
        }
        Ok(())
    }

    /// # Safety
    /// As for [`lend`](Self::lend).
    unsafe fn send_frame(&mut self, envelope: Envelope, lent: &[Span]) -> Result<()> {
        self.framed = self.framed.saturating_add(1);
        // SAFETY: the contracts are the same.
        self.send_framed(|end, mux| unsafe { end.send(mux, envelope, lent) })
    }

    /// Sends a copy of `bytes` if there is room, and returns whether there was.
    ///
    /// # Safety
    /// The bytes are readable.
    #[inline(always)]
    pub unsafe fn send_copy(&mut self, envelope: Envelope, bytes: Span) -> Result<bool> {
        if let Some(sender) = &mut self.sender
            && bytes.len <= INLINE
            && sender.claim()
        {
            // SAFETY: the ring is claimed, and the bytes are readable and few enough.
            let is_sent = unsafe { sender.send_inline(envelope, bytes) };
            return if is_sent { Ok(true) } else { self.not_yet(OUTPUT) };
        }
        // SAFETY: the contracts are the same.
        unsafe { self.send_through_slot(envelope, bytes) }
    }

    /// # Safety
    /// The bytes are readable.
    unsafe fn send_through_slot(&mut self, envelope: Envelope, bytes: Span) -> Result<bool> {
        let Some(slot) = self.reserve(bytes.len)? else { return Ok(false) };
        // SAFETY: the slot has room for the bytes, and is ours until it is posted.
        unsafe { slot.ptr.copy_from_nonoverlapping(bytes.ptr, bytes.len) };
        self.post(envelope).map(|()| true)
    }

    /// Whether sending `pieces` from where they lie beats copying them to a slot.
    #[inline]
    pub fn borrows(&self, pieces: &[Span]) -> bool {
        match &self.link.neighbour {
            Some(neighbour) => neighbour.borrows(pieces),
            None => Span::total(pieces) >= LEAST_LOAN && self.link.mux.lock().borrows(pieces),
        }
    }

    /// Sends `pieces` as one message, instead of the reserved slot.
    ///
    /// # Safety
    /// [`reserve`](Self::reserve) gave room for their total length, and
    /// [`borrows`](Self::borrows) accepted them. They stay alive until [`flush`](Self::flush)
    /// gives `true` or [`cancel`](Self::cancel) is called, and unchanged until then or until the
    /// peer has read them.
    #[inline]
    pub unsafe fn lend(&mut self, envelope: Envelope, pieces: &[Span]) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe {
            match &mut self.sender {
                Some(sender) => sender.lend(envelope, pieces),
                None => self.send_frame(envelope, pieces)?,
            }
        }
        Ok(())
    }

    /// Whether all that was sent needs nothing more of this lane, its memory included.
    #[inline]
    pub fn flush(&mut self) -> Result<bool> {
        if !self.flush_queue()? {
            return Ok(false);
        }
        if self.sender.as_mut().is_none_or(Sender::flush) { Ok(true) } else { self.not_yet(OUTPUT) }
    }

    /// Whether all its frames have left the link's outbox.
    #[inline]
    pub(crate) fn flush_queue(&mut self) -> Result<bool> {
        if self.is_queued {
            self.is_queued = !self.framed(|end, mux| end.flush(mux))?;
            if self.is_queued {
                self.awaited |= OUTPUT;
            }
        }
        Ok(!self.is_queued)
    }

    /// Moves queued frames along, and returns whether some of its own may be left.
    pub(crate) fn push(&mut self) -> bool {
        // A failure stays for `flush` to find.
        if self.is_queued && self.framed(|end, mux| end.flush(mux)).unwrap_or(false) {
            self.is_queued = false;
        }
        self.is_queued
    }

    /// Looks at the next message.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Message>> {
        if let Some(receiver) = &mut self.receiver {
            let message = receiver.peek()?;
            if message.is_some() {
                return Ok(message);
            } else if !receiver.is_exhausted() {
                return self.not_yet(INPUT);
            }
        }
        self.peek_framed()
    }

    #[inline(never)]
    fn peek_framed(&mut self) -> Result<Option<Message>> {
        self.receiver = None;
        match (self.framed(End::peek)?, &self.link.neighbour) {
            (None, _) => Ok(self.unless_lacking(None, INPUT)),
            (Some(Front::Message(message)), _) => Ok(Some(message)),
            (Some(Front::Lease(lease)), Some(neighbour)) => {
                self.receiver = Some(Receiver::open(neighbour, lease)?);
                self.armed = 0;
                self.peek()
            }
            (Some(Front::Lease(_)), None) => {
                Err(Error::Protocol { peer: self.link.peer, what: "it has no such ring" })
            }
        }
    }

    /// Brings the message that was peeked at into the channel's own memory, until its release.
    #[inline]
    pub fn fetch(&mut self) -> Result<Option<*const u8>> {
        let Some(receiver) = &mut self.receiver else {
            let payload = self.framed(|end, mux| end.fetch(mux))?;
            return Ok(self.unless_lacking(payload, INPUT));
        };
        match receiver.fetch()? {
            Some(payload) => Ok(Some(payload)),
            None => self.not_yet(INPUT),
        }
    }

    /// Moves the message that was peeked at straight into `pieces`. Returns whether it is all there.
    ///
    /// # Safety
    /// `pieces` have the message's length, and are the same on each try. They are writable and
    /// unused until this gives `true` or [`cancel`](Self::cancel) is called.
    #[inline]
    pub unsafe fn read_into(&mut self, pieces: &[Span]) -> Result<bool> {
        let Some(receiver) = &mut self.receiver else {
            // SAFETY: the contracts are the same.
            let is_whole = self.framed(|end, mux| unsafe { end.read_into(mux, pieces) })?;
            return Ok(self.unless_lacking(is_whole.then_some(()), INPUT).is_some());
        };
        // SAFETY: the contracts are the same.
        if unsafe { receiver.read_into(pieces)? } { Ok(true) } else { self.not_yet(INPUT) }
    }

    /// Ends the use of the message that was peeked at, and gives its room back to the sender.
    ///
    /// An error means that the sender withdrew it meanwhile, so what was read is worthless.
    #[inline(always)]
    pub fn release(&mut self) -> Result<()> {
        if let Some(sender) = &self.sender {
            sender.expect_answer();
        }
        match &mut self.receiver {
            Some(receiver) => receiver.release(),
            None => self.release_framed(),
        }
    }

    #[inline(never)]
    fn release_framed(&mut self) -> Result<()> {
        self.framed(|end, mux| {
            end.release(mux);
            Ok(())
        })
    }

    /// Has the peer's worker look at this lane, whatever the peer's threads do. If the peer's lane
    /// [listens](crate::Lane::listen), that wakes it.
    pub fn hail(&mut self) {
        self.has_hailed = true;
        _ = self.framed(|end, mux| {
            end.hail(mux);
            Ok(())
        });
    }

    /// Whether it has read that the peer has closed its end, which a peer that only exits doesn't.
    pub fn is_closed_by_peer(&mut self) -> bool {
        self.framed(|end, mux| Ok(end.is_closed_by_peer(mux))).unwrap_or(false)
    }

    /// Takes back all memory that the channel was given, and tells the peer to expect no more.
    pub fn cancel(&mut self) {
        self.close(false);
    }

    pub(crate) fn close(&mut self, in_good_order: bool) {
        if std::mem::replace(&mut self.is_cancelled, true) {
            return;
        }
        self.sender = None;
        // The peer takes the closing as our word that its ring is no longer read.
        self.receiver = None;
        self.end.close(&mut self.link.mux.lock(), in_good_order);
    }

    /// Has `signal` woken by whatever it has lacked since [`disarm`](Self::disarm). Returns whether
    /// that is more than at the last call, so that it must be tried again before a sleep.
    pub(crate) fn arm(&mut self, signal: &Arc<Signal>) -> bool {
        // The peer may come to need copies of loans, whatever this lane waits for.
        let lends = self.sender.as_ref().is_some_and(Sender::has_private_loans);
        let wanted = if lends { self.awaited | OUTPUT } else { self.awaited };
        if wanted & !self.armed == 0 || self.is_cancelled {
            return false;
        }
        self.armed |= wanted;
        if !self.has_hailed {
            // The peer may have dropped the communicator without ever hearing of this channel.
            self.hail();
        }
        let sender = self.sender.as_mut().filter(|_| self.armed & OUTPUT != 0);
        let receiver = self.receiver.as_ref().filter(|_| self.armed & INPUT != 0);
        let leases = sender.is_some() || receiver.is_some();
        self.end.arm(&mut self.link.mux.lock(), signal, leases);
        if let Some(sender) = sender {
            sender.arm();
        }
        if let Some(receiver) = receiver {
            receiver.arm();
        }
        if leases {
            self.check_peer();
        }
        true
    }

    pub(crate) fn disarm(&mut self) {
        self.awaited = 0;
        if std::mem::take(&mut self.armed) != 0 {
            self.end.disarm(&mut self.link.mux.lock());
        }
    }

    /// Whether an operation has said "ask again" since [`disarm`](Self::disarm).
    pub(crate) fn is_awaited(&self) -> bool {
        self.awaited != 0
    }

    /// Its leased ring, if it lacks only a message there.
    pub(crate) fn awaited_ring(&self) -> Option<&Receiver> {
        self.receiver.as_ref().filter(|_| self.awaited == INPUT)
    }

    pub(crate) fn link(&self) -> &Link {
        &self.link
    }

    pub(crate) fn reach(&mut self) -> Reach<'_> {
        if self.link.neighbour.is_none() && self.link.mux.lock().is_direct() {
            return Reach::Direct(self);
        }
        let neighbour = self.link.neighbour.as_ref();
        neighbour.and_then(|neighbour| neighbour.reach()).unwrap_or(Reach::Messages)
    }
}

impl Direct for Channel {
    unsafe fn start(&mut self, access: Access, region: Target) -> Result<usize> {
        // SAFETY: the contracts are the same.
        let taken = self.framed(|end, mux| unsafe { end.start(mux, access, region) })?;
        if taken == 0 {
            self.awaited |= OUTPUT;
        }
        Ok(taken)
    }

    fn has_lapsed(&mut self) -> bool {
        self.link.mux.lock().has_directness_lapsed()
    }

    fn settle(&mut self) -> Result<bool> {
        let is_settled = self.framed(|end, mux| end.settle(mux))?;
        Ok(self.unless_lacking(is_settled.then_some(()), OUTPUT).is_some())
    }
}

pub(crate) fn cancelled() -> Error {
    Error::Aborted("the lane was cancelled".into())
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.close(true);
        self.end.discard(&mut self.link.mux.lock());
    }
}
