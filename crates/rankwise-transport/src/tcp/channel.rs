use std::sync::Arc;

use rankwise_platform::{Bell, Interest, Sleeper, Span};

use super::frame::{self, Body, CREDIT_DUE, Frame, HEADER, SMALL, WINDOW};
use super::inbox::{Home, Incoming};
use super::link::{LaneState, Link, State};
use super::pool::Buffer;
use crate::channel::{Reach, Watched};
use crate::{Channel, Envelope, Error, Message, Result, Slot};

pub(crate) struct TcpChannel {
    link: Arc<Link>,
    lane: u32,
    bell: Arc<Bell>,
    /// The room that `reserve` found, and the length that it was asked for.
    reserved: Option<(Buffer, usize)>,
    /// The cost of all messages sent, of all released, and of those that the peer knows of.
    spent: u32,
    released: u32,
    reported: u32,
    /// Where the latest message ends in the stream, unless the lane was cancelled since.
    owed: u64,
    awaits_input: bool,
    awaits_output: bool,
}

impl State {
    fn lane(&mut self, id: u32) -> &mut LaneState {
        self.lanes.entry(id).or_default()
    }
}

impl Incoming {
    fn payload(&self) -> Option<*const u8> {
        match &self.home {
            Home::Buffer(buffer) => Some(buffer.as_ptr()),
            Home::Undecided | Home::Caller => None,
        }
    }
}

impl TcpChannel {
    pub(crate) fn new(link: Arc<Link>, lane: u32, bell: Arc<Bell>) -> Result<Self> {
        let mut state = link.state.lock();
        // Two channels would free one another's messages.
        if std::mem::replace(&mut state.lane(lane).is_open, true) {
            return Err(Error::LaneInUse { peer: link.peer });
        }
        state.lane(lane).messages.reserve(WINDOW as usize);
        drop(state);
        Ok(Self {
            link,
            lane,
            bell,
            reserved: None,
            spent: 0,
            released: 0,
            reported: 0,
            owed: 0,
            awaits_input: false,
            awaits_output: false,
        })
    }

    /// Reads the stream until `look` finds something, or nothing more has arrived.
    fn read_until<T>(
        &mut self,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut state = self.link.state.lock();
        loop {
            if let Some(found) = look(&mut state) {
                state.hand_over(self.lane);
                return Ok(Some(found));
            }
            if state.lane(self.lane).peer_cancelled {
                state.hand_over(self.lane);
                return Err(Error::Lost { peer: self.link.peer, was_reset: false });
            }
            if !self.link.read(&mut state)? {
                self.awaits_input = true;
                return Ok(None);
            }
        }
    }

    /// Sends the reserved slot, or `lent` in its place.
    ///
    /// # Safety
    /// As for [`Channel::lend`].
    unsafe fn send(&mut self, envelope: Envelope, lent: Option<&[Span]>) -> Result<()> {
        let (buffer, len) = self.reserved.take().expect("a send follows `reserve`");
        self.spent = self.spent.wrapping_add(frame::cost(len));
        self.reported = self.released;
        let frame =
            Frame { lane: self.lane, credit: self.released, body: Body::Message(envelope, len) };
        let copied = if lent.is_some() { 0 } else { len };
        let mut state = self.link.state.lock();
        let end = state.outbox.end() + (HEADER + len) as u64;
        // SAFETY: `flush` waits until the outbox no longer holds the lane, and `cancel` sees to it.
        unsafe { self.link.send(&mut state, frame, (buffer, copied), lent.unwrap_or_default()) };
        self.owed = end;
        state.write_failure.clone().map_or(Ok(()), Err)
    }

    fn notify(&self, state: &mut State, body: Body) {
        let frame = Frame { lane: self.lane, credit: self.released, body };
        let buffer = state.pool.take(0);
        // SAFETY: nothing is lent.
        unsafe { self.link.send(state, frame, (buffer, 0), &[]) };
    }

    fn take_back_memory(&self, state: &mut State) {
        state.outbox.disown(self.lane, &mut state.pool);
        state.inbox.evict(self.lane);
    }
}

impl crate::channel::sealed::Sealed for TcpChannel {}

impl Channel for TcpChannel {
    fn reserve(&mut self, len: usize) -> Result<Option<Slot>> {
        if len > self.link.slot_size {
            return Err(Error::TooLong { len, limit: self.link.slot_size });
        }
        if self.reserved.as_ref().is_none_or(|&(_, reserved)| reserved != len) {
            let (lane, after) = (self.lane, self.spent.wrapping_add(frame::cost(len)));
            self.reserved = self.read_until(|state| {
                let affordable = after.wrapping_sub(state.lane(lane).credit) <= WINDOW;
                affordable.then(|| (state.pool.take(len), len))
            })?;
        }
        let room = self.reserved.as_mut().map(|(buffer, _)| buffer[HEADER..].as_mut_ptr());
        Ok(room.map(|ptr| Slot { ptr, streaming: false, crosses_caches: false }))
    }

    fn post(&mut self, envelope: Envelope) -> Result<()> {
        // SAFETY: nothing is lent.
        unsafe { self.send(envelope, None) }
    }

    fn borrows(&self, pieces: &[Span]) -> bool {
        Span::total(pieces) > SMALL && !self.link.retries()
    }

    unsafe fn lend(&mut self, envelope: Envelope, pieces: &[Span]) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.send(envelope, Some(pieces)) }
    }

    fn flush(&mut self) -> Result<bool> {
        let mut state = self.link.state.lock();
        self.link.write(&mut state);
        if let Some(failure) = state.write_failure.clone()
            && state.lane(self.lane).dropped_output
        {
            return Err(failure);
        }
        self.awaits_output = state.outbox.holds(self.lane);
        Ok(!self.awaits_output)
    }

    fn peek(&mut self) -> Result<Option<Message>> {
        let lane = self.lane;
        self.read_until(|state| {
            if let Some(whole @ &Incoming { envelope, len, .. }) = state.lane(lane).messages.front()
            {
                return Some(Message { envelope, len, payload: whole.payload() });
            }
            // A long payload stays in the socket until the caller has said where it goes.
            let long = state.inbox.incoming.as_ref().filter(|it| it.lane == lane && it.len > SMALL);
            long.map(|&Incoming { envelope, len, .. }| Message { envelope, len, payload: None })
        })
    }

    fn fetch(&mut self) -> Result<Option<*const u8>> {
        let lane = self.lane;
        let payload =
            self.read_until(|state| state.lane(lane).messages.front().map(Incoming::payload))?;
        Ok(payload.map(|payload| payload.expect("`fetch` doesn't follow `read_into`")))
    }

    unsafe fn read_into(&mut self, pieces: &[Span]) -> Result<bool> {
        let lane = self.lane;
        let whole = self.read_until(|state| {
            let Some(message) = state.lane(lane).messages.front() else {
                // SAFETY: no whole message precedes the peeked one, so that is the one incoming.
                unsafe { state.inbox.direct(pieces) };
                return None;
            };
            if let Home::Buffer(buffer) = &message.home {
                // SAFETY: the caller vouches for the pieces.
                unsafe { Span::of(&buffer[..message.len]).scatter(pieces) };
            }
            Some(())
        })?;
        Ok(whole.is_some())
    }

    fn release(&mut self) -> Result<()> {
        let state = &mut *self.link.state.lock();
        let lane = state.lane(self.lane);
        let message = lane.messages.pop_front().expect("`release` follows the payload");
        let cost = frame::cost(message.len);
        lane.held -= cost;
        self.released = self.released.wrapping_add(cost);
        if let Home::Buffer(buffer) = message.home {
            state.pool.give(buffer);
        }
        if self.released.wrapping_sub(self.reported) >= CREDIT_DUE {
            self.reported = self.released;
            self.notify(state, Body::Nothing);
        }
        Ok(())
    }

    fn cancel(&mut self) {
        let mut state = self.link.state.lock();
        self.take_back_memory(&mut state);
        self.notify(&mut state, Body::Cancelled);
        self.owed = 0;
    }
}

impl Watched for TcpChannel {
    fn queues(&self) -> bool {
        true
    }

    fn push(&mut self) {
        self.link.write(&mut self.link.state.lock());
    }

    fn arm(&mut self) {
        (self.awaits_input, self.awaits_output) = (false, false);
        self.link.state.lock().lane(self.lane).sleeper = Some(self.bell.clone());
    }

    fn is_awaited(&self) -> bool {
        self.awaits_input || self.awaits_output
    }

    fn watch(&self, sleeper: &mut Sleeper) {
        let state = self.link.state.lock();
        // Without a connection, the mender rings the lane's bell.
        let Some(stream) = &state.stream else { return };
        if self.awaits_input {
            sleeper.watch(stream, Interest::Read);
        }
        if !state.outbox.is_empty() {
            sleeper.watch(stream, Interest::Write);
        }
    }

    fn disarm(&mut self) {
        self.link.state.lock().lane(self.lane).sleeper = None;
    }

    fn reach(&mut self) -> Reach<'_> {
        Reach::Messages
    }
}

impl Drop for TcpChannel {
    fn drop(&mut self) {
        let mut state = self.link.state.lock();
        self.take_back_memory(&mut state);
        self.notify(&mut state, Body::Cancelled);
        state.lanes.remove(&self.lane);
        state.owed = state.owed.max(self.owed.min(state.outbox.written()));
    }
}
