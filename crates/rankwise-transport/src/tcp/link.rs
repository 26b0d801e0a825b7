//! One connection, and the state of each lane that it carries.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_platform::{Bell, Interest, Sleeper, Span, socket};
use rustc_hash::FxHashMap;

use super::channel::TcpChannel;
use super::frame::{self, Body, Frame, RECEIPT_DUE, WINDOW};
use super::inbox::{Home, Inbox, Incoming};
use super::outbox::Outbox;
use super::pool::{Buffer, Pool};
use super::ring::Ring;
use crate::context::Contexts;
use crate::link::{self, Open, Opening};
use crate::{Endpoint, Error, Result};

pub(crate) struct Link {
    pub(super) slot_size: usize,
    pub(super) state: Mutex<State>,
    pub(crate) peer: usize,
    upkeep: Upkeep,
    contexts: Arc<Contexts>,
}

/// Who sees to it that what was sent arrives.
pub(crate) enum Upkeep {
    /// The kernel. Dropping the link waits this long for it.
    Linger(Duration),
    /// A [`Mender`](super::Mender), whose keeper has this bell.
    Retry(Arc<Bell>),
}

pub(super) struct State {
    /// With retry on, there is none between a breakage and the next connection's greetings.
    pub(super) stream: Option<TcpStream>,
    pub(super) lanes: FxHashMap<u32, LaneState>,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    pub(super) pool: Pool,
    /// Why nothing more can be read. Messages that came before are still good.
    read_failure: Option<Error>,
    /// Why nothing more can be written. That matters only to a lane with a message to send: a peer
    /// may rightly leave before it gets its credit back.
    pub(super) write_failure: Option<Error>,
    /// Where the last message ends that was sent by a lane which closed in good order.
    pub(super) owed: u64,
    /// Why the connection broke, until the mender takes that.
    breakage: Option<io::Error>,
    /// The cost of the frames that have been read since the last receipt.
    unreceipted: u32,
    pub(super) reconnections: u64,
}

/// What ends the reading of a connection.
enum Stop {
    Socket(io::Error),
    Protocol(&'static str),
}

/// Whether the peer has closed the connection in good order. Linux reports a reset that follows
/// such a close as a broken pipe.
pub(super) fn is_farewell(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe)
}

#[derive(Default)]
pub(super) struct LaneState {
    pub(super) messages: VecDeque<Incoming>,
    /// The cost of the messages that have arrived and are not released.
    pub(super) held: u32,
    /// The peer's latest [`Frame::credit`].
    pub(super) credit: u32,
    /// Set while the lane sleeps, or is about to.
    pub(super) sleeper: Option<Arc<Bell>>,
    /// Some message of the lane never left.
    pub(super) dropped_output: bool,
    pub(super) peer_cancelled: bool,
    /// Whether this end has a channel on it.
    pub(super) is_open: bool,
}

impl LaneState {
    fn wake(&mut self) {
        self.sleeper.take().inspect(|bell| bell.ring());
    }
}

impl State {
    /// `reader` stops reading. What it leaves read ahead may be for a lane that sleeps on the socket.
    pub(super) fn hand_over(&mut self, reader: u32) {
        if self.inbox.has_read_ahead() {
            let others = self.lanes.iter_mut().filter(|&(&id, _)| id != reader);
            others.for_each(|(_, lane)| lane.wake());
        }
    }

    fn wake_all(&mut self) {
        self.lanes.values_mut().for_each(LaneState::wake);
    }

    /// Gives the failure that stays, which is the first.
    pub(super) fn fail_reads(&mut self, failure: Error) -> Error {
        self.wake_all();
        self.read_failure.get_or_insert(failure).clone()
    }

    pub(super) fn fail_writes(&mut self, failure: Error) {
        self.write_failure.get_or_insert(failure);
        for (&id, lane) in &mut self.lanes {
            lane.dropped_output |= self.outbox.holds(id);
        }
        self.outbox.clear();
        self.wake_all();
    }

    /// It leaves with whatever is written next.
    pub(super) fn queue_receipt(&mut self) {
        let frame = Frame { lane: 0, credit: 0, body: Body::Receipt(self.inbox.received()) };
        let mut buffer = self.pool.take(0);
        buffer[..frame::HEADER].copy_from_slice(&frame.encode());
        // SAFETY: nothing is lent.
        unsafe { self.outbox.add(None, buffer, frame::HEADER, &[]) };
        self.unreceipted = 0;
    }

    /// It wakes the lanes, since a socket doesn't close while one sleeps on it.
    pub(super) fn take_stream(&mut self) -> Option<TcpStream> {
        self.wake_all();
        self.stream.take()
    }

    pub(super) fn take_breakage(&mut self) -> Option<io::Error> {
        self.breakage.take()
    }

    pub(super) fn resume(&mut self, stream: TcpStream) {
        self.stream = Some(stream);
        self.wake_all();
    }
}

impl Link {
    /// With [`Upkeep::Retry`] it has no `stream`, and gets each from its mender.
    pub(crate) fn new(
        peer: usize,
        stream: Option<TcpStream>,
        slot_size: usize,
        upkeep: Upkeep,
        contexts: Arc<Contexts>,
    ) -> io::Result<Self> {
        stream.iter().try_for_each(Self::prepare)?;
        let state = Mutex::new(State {
            stream,
            lanes: FxHashMap::default(),
            inbox: Inbox::new(),
            outbox: Outbox::new(matches!(upkeep, Upkeep::Retry(_)).then(Ring::new)),
            pool: Pool::new(slot_size),
            read_failure: None,
            write_failure: None,
            owed: 0,
            breakage: None,
            unreceipted: 0,
            reconnections: 0,
        });
        Ok(Self { slot_size, state, peer, upkeep, contexts })
    }

    pub(super) fn prepare(stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)
    }

    pub(super) fn retries(&self) -> bool {
        matches!(self.upkeep, Upkeep::Retry(_))
    }

    /// Takes one header or one payload off the stream, for whichever lane. Returns whether it could.
    pub(super) fn read(&self, state: &mut State) -> Result<bool> {
        if let Some(failure) = &state.read_failure {
            return Err(failure.clone());
        }
        let failure = match self.read_next(state) {
            Ok(moved) => return Ok(moved),
            Err(Stop::Protocol(what)) => Error::Protocol { peer: self.peer, what },
            Err(Stop::Socket(cause)) => match self.suspend(state, cause) {
                Ok(()) => return Ok(false),
                Err(failure) => failure,
            },
        };
        Err(state.fail_reads(failure))
    }

    /// Leaves a broken connection to the mender, or gives the failure if there is nothing to mend.
    #[cold]
    fn suspend(&self, state: &mut State, cause: io::Error) -> Result<()> {
        match &self.upkeep {
            Upkeep::Retry(keeper) if !is_farewell(&cause) => {
                // What has arrived is still good, and the peer may not be there to send it again.
                let mut drained = std::iter::repeat_with(|| self.read_next(state));
                let end = drained.find(|it| !matches!(it, Ok(true)));
                if let Some(Err(Stop::Protocol(what))) = end {
                    return Err(state.fail_reads(Error::Protocol { peer: self.peer, what }));
                }
                state.take_stream().into_iter().for_each(socket::reset);
                state.breakage = Some(cause);
                keeper.ring();
                Ok(())
            }
            _ => Err(Error::link(self.peer, cause)),
        }
    }

    fn read_next(&self, state: &mut State) -> std::result::Result<bool, Stop> {
        let Some(stream) = &state.stream else { return Ok(false) };
        if state.inbox.incoming.is_some() {
            let payload = state.inbox.payload(stream, &mut state.pool).map_err(Stop::Socket)?;
            let Some(message) = payload else { return Ok(false) };
            let (id, cost) = (message.lane, frame::cost(message.len));
            let lane = state.lanes.entry(id).or_default();
            lane.messages.push_back(message);
            lane.wake();
            self.drop_if_dead(state, id);
            self.count_towards_receipt(state, cost);
            return Ok(true);
        }
        let Some(Frame { lane: id, credit, body }) =
            state.inbox.header(stream).map_err(Stop::Socket)?
        else {
            return Ok(false);
        };
        if !matches!(body, Body::Message(..)) {
            self.count_towards_receipt(state, 1);
        }
        if let Body::Receipt(bytes) = body {
            state.outbox.acknowledge(bytes, &mut state.pool).map_err(Stop::Protocol)?;
            return Ok(true);
        }
        if let Body::Message(envelope, len) = body {
            let lane = state.lanes.entry(id).or_default();
            lane.held += frame::cost(len);
            if len > self.slot_size {
                return Err(Stop::Protocol("a message is longer than a slot"));
            } else if lane.held > WINDOW {
                return Err(Stop::Protocol("it sent a message without credit"));
            }
            state.inbox.incoming =
                Some(Incoming { lane: id, envelope, len, home: Home::Undecided });
        }
        if body == Body::Cancelled {
            state.lanes.entry(id).or_default().peer_cancelled = true;
        }
        // Credit may still come for a lane that has closed.
        if let Some(lane) = state.lanes.get_mut(&id) {
            lane.credit = credit;
            lane.wake();
        }
        self.drop_if_dead(state, id);
        Ok(true)
    }

    fn count_towards_receipt(&self, state: &mut State, cost: u32) {
        if self.retries() {
            state.unreceipted += cost;
            if state.unreceipted >= RECEIPT_DUE {
                state.queue_receipt();
            }
        }
    }

    /// A peer may go on sending in a subgroup that this rank has dropped.
    fn drop_if_dead(&self, state: &mut State, id: u32) {
        let is_closed = state.lanes.get(&id).is_some_and(|lane| !lane.is_open);
        if is_closed && !self.contexts.is_live(self.peer, id) {
            state.lanes.remove(&id);
        }
    }

    /// Sends `frame` with `copied` bytes that follow the header's room in `buffer`, then `lent`.
    ///
    /// # Safety
    /// `lent` stays readable while the outbox holds the frame's lane.
    pub(super) unsafe fn send(
        &self,
        state: &mut State,
        frame: Frame,
        (mut buffer, copied): (Buffer, usize),
        lent: &[Span],
    ) {
        buffer[..frame::HEADER].copy_from_slice(&frame.encode());
        let lane = matches!(frame.body, Body::Message(..)).then_some(frame.lane);
        // SAFETY: the caller vouches for `lent`.
        unsafe { state.outbox.add(lane, buffer, frame::HEADER + copied, lent) };
        self.write(state);
    }

    /// Writes what the socket will take, for whichever lane.
    pub(super) fn write(&self, state: &mut State) {
        if state.outbox.is_empty() {
            return;
        }
        let Some(stream) = &state.stream else {
            return state.write_failure.clone().map_or((), |it| state.fail_writes(it));
        };
        let queued = state.outbox.len();
        if let Err(cause) = state.outbox.write(stream, &mut state.pool)
            && let Err(failure) = self.suspend(state, cause)
        {
            state.fail_writes(failure);
        }
        if state.outbox.len() < queued {
            state.wake_all();
        }
    }
}

impl link::Link for Link {
    fn open(
        self: Arc<Self>,
        lane: u32,
        bell: &Arc<Bell>,
        _: &Endpoint,
    ) -> Result<Box<dyn Opening>> {
        Ok(Box::new(Some(Open::Other(Box::new(TcpChannel::new(self, lane, bell.clone())?)))))
    }

    fn forget(&self, lanes: RangeInclusive<u32>) {
        let state = &mut *self.state.lock();
        // The peer's frames of this kind would pile up on a link that no lane reads.
        while self.read(state).unwrap_or(false) {}
        state.lanes.retain(|id, lane| lane.is_open || !lanes.contains(id));
        for lane in lanes {
            let (frame, buffer) =
                (Frame { lane, credit: 0, body: Body::Cancelled }, state.pool.take(0));
            // SAFETY: nothing is lent.
            unsafe { self.send(state, frame, (buffer, 0), &[]) };
        }
    }

    fn reconnections(&self) -> u64 {
        self.state.lock().reconnections
    }
}

/// Waits until the peer's host has all that it is owed. Once we close, its next frame of credit
/// would draw a reset, and the kernel would throw the rest away.
impl Drop for Link {
    fn drop(&mut self) {
        let State { stream, outbox, owed, .. } = self.state.get_mut();
        let (Some(stream), &Upkeep::Linger(linger)) = (stream, &self.upkeep) else { return };
        let (start, dispensable) = (Instant::now(), outbox.written() - *owed);
        while *owed > 0
            && socket::unacknowledged(stream).is_ok_and(|bytes| bytes as u64 > dispensable)
            && start.elapsed() < linger
        {
            match stream.read(&mut [0; 1024]) {
                Ok(1..) => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    let pause = Duration::from_millis(1);
                    _ = Sleeper::default().watch(&*stream, Interest::Read).sleep(pause);
                }
                Ok(0) | Err(_) => break,
            }
        }
    }
}
