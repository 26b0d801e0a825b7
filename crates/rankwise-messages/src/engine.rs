//! The calls of a rank's threads.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_transport::Lane;
use rankwise_transport::progress::{Guard, Handle, Machine, Task};

use crate::deadline::Limits;
use crate::error::{Error, Result};
use crate::matching::Purpose;
use crate::message::{Excess, Filter, Kind, Message, Status};
use crate::peer::Look;
use crate::request::{Request, finish};
use crate::state::State;
use crate::transfer::Record;

/// One rank's sends and receives, from any number of threads.
///
/// Messages from one rank with one tag are received in the order sent. Dropping it
/// [closes](Self::close) it.
///
/// The lane's time limit applies to each call that waits, and ending one fails all transfers. A
/// transfer that no thread waits for has no limit.
pub struct MessageEngine {
    task: Task<State>,
    size: usize,
    /// In nanoseconds.
    timeout: AtomicU64,
    warning: Duration,
}

/// What [`MessageEngine::start`] gives.
#[derive(Debug)]
pub enum Started {
    /// It was over at once.
    Over(Result<Status>),
    /// It has a request, and may be over too.
    UnderWay(Request),
}

/// A message that a [matched probe](MessageEngine::matched_probe) has set aside. Dropping it puts
/// the message back.
pub struct Matched {
    engine: Handle<State>,
    limits: Limits,
    number: u64,
    status: Status,
}

impl MessageEngine {
    /// For `rank` of `size`, on a lane that carries nothing else.
    pub fn new(rank: usize, size: usize, mut lane: Lane) -> Result<Self> {
        if rank >= size {
            let problem = format!("is {rank}, but there are {size} ranks");
            return Err(Error::Argument { name: "rank", problem });
        }
        let timeout = AtomicU64::new(nanoseconds(lane.timeout()));
        lane.listen();
        let task = Task::new(lane.signal().clone(), State::new(rank, size, lane));
        // A peer may have hailed before there was a task to wake.
        task.lock().poll();
        Ok(Self { task, size, timeout, warning: Duration::MAX })
    }

    /// Has a call that waits this long log what for.
    pub fn warning_after(mut self, time: Duration) -> Self {
        self.warning = time;
        self
    }

    /// Gives later transfers this time limit, in place of the lane's.
    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout.store(nanoseconds(timeout), Relaxed);
    }

    #[inline]
    fn limits(&self) -> Limits {
        Limits { timeout: Duration::from_nanos(self.timeout.load(Relaxed)), warning: self.warning }
    }

    /// Has `handler` told when a peer or the whole engine fails. Sends that have returned may be
    /// lost then, and requests may fail that no one looks at. It must not wait.
    pub fn on_failure(self, handler: impl Fn(Error) + Send + Sync + 'static) -> Self {
        self.task.lock().on_failure = Some(Arc::new(handler));
        self
    }

    /// From here on it is no failure that a peer has closed its engine. Receives go on waiting, and
    /// small sends to it are dropped. Only a send that needs its answer fails.
    pub fn allow_leaving(&self) {
        self.task.lock().allows_leaving = true;
    }

    /// Sends or receives, and waits until the buffer is the caller's again. A small send returns
    /// once its bytes are copied.
    pub fn transfer(&self, message: Message) -> Result<Status> {
        self.check(&message)?;
        let mut state = self.task.lock();
        match message.kind {
            Kind::Send { to, tag, is_synchronous: false } => {
                // SAFETY: the message borrows its bytes.
                if let Some(outcome) = unsafe { state.send_at_once(to, tag, message.bytes) } {
                    return outcome;
                }
            }
            Kind::Send { .. } => {}
            Kind::Receive { filter, .. } => {
                let mut look = Look::Nothing;
                state.spin_until(
                    #[inline(always)]
                    |state| {
                        // SAFETY: as above.
                        look = unsafe { state.receive_at_once(filter, message.bytes) };
                        !matches!(look, Look::Nothing)
                    },
                );
                if let Look::Received(status) = look {
                    return Ok(status);
                }
            }
        }
        self.transfer_in_turn(state, message)
    }

    #[inline(never)]
    fn transfer_in_turn(&self, mut state: Guard<'_, State>, message: Message) -> Result<Status> {
        // SAFETY: the message is borrowed until the record is done.
        let record = unsafe { state.admit(&message) };
        finish(self.task.handle(), state, self.limits(), std::slice::from_ref(&record));
        record.outcome()
    }

    /// Starts all of `messages` and waits for all, so that none can block another. Gives the outcome
    /// of each, unless one names a rank that doesn't exist: then nothing is started.
    ///
    /// A message that is too long for its receive is [rejected](Excess::Reject). Its sender may be in
    /// a batch too, and then neither could go on to receive again.
    pub fn batch(&self, messages: &mut [Message]) -> Result<Vec<Result<Status>>> {
        messages.iter().try_for_each(|message| self.check(message))?;
        let mut records = Vec::with_capacity(messages.len());
        let mut state = self.task.lock();
        for message in messages {
            message.instead_of_leaving(Excess::Reject);
            // SAFETY: the messages are borrowed until all records are done.
            records.push(unsafe { state.admit(message) });
        }
        finish(self.task.handle(), state, self.limits(), &records);
        Ok(records.iter().map(|record| record.outcome()).collect())
    }

    /// Starts a transfer, which goes on in the background.
    ///
    /// # Safety
    /// The message's buffer stays borrowed until the transfer is over.
    pub unsafe fn start(&self, message: Message) -> Started {
        if let Err(refusal) = self.check(&message) {
            return Started::Over(Err(refusal));
        }
        let mut state = self.task.lock();
        if let Kind::Send { to, tag, is_synchronous: false } = message.kind
            // SAFETY: the message borrows its bytes.
            && let Some(outcome) = unsafe { state.send_at_once(to, tag, message.bytes) }
        {
            return Started::Over(outcome);
        }
        // SAFETY: the contracts are the same.
        let record = unsafe { state.admit(&message) };
        state.poll();
        Started::UnderWay(Request {
            record,
            engine: self.task.handle().clone(),
            limits: self.limits(),
        })
    }

    /// Finds the first message that `filter` passes, and leaves it for any receive. Without `wait`,
    /// it gives `None` if there is none yet.
    pub fn probe(&self, filter: Filter, wait: bool) -> Result<Option<Status>> {
        self.find(filter, wait, Purpose::Probe)?.map(|record| record.outcome()).transpose()
    }

    /// As [`probe`](Self::probe), but it sets the message aside, so that no other receive or probe
    /// gets it.
    pub fn matched_probe(&self, filter: Filter, wait: bool) -> Result<Option<Matched>> {
        let Some(record) = self.find(filter, wait, Purpose::MatchedProbe)? else { return Ok(None) };
        let status = record.outcome()?;
        let engine = self.task.handle().clone();
        Ok(Some(Matched { engine, limits: self.limits(), number: record.number, status }))
    }

    /// Gives the probe if it is done.
    fn find(&self, filter: Filter, wait: bool, purpose: Purpose) -> Result<Option<Arc<Record>>> {
        self.check_rank("source", filter.source)?;
        let mut state = self.task.lock();
        let record = state.probe(filter, purpose);
        if wait {
            finish(self.task.handle(), state, self.limits(), std::slice::from_ref(&record));
        } else if !record.is_done() {
            state.poll();
            if state.cancel(&record) {
                drop(state);
                self.task.handle().yield_if_crowded();
                return Ok(None);
            }
        }
        Ok(Some(record))
    }

    /// Fails the receives that nothing has matched, and waits until the sends have left for the
    /// transport. Nothing is received afterwards. It fails if a send that has returned never will.
    pub fn close(&self) -> Result<()> {
        let mut state = self.task.lock();
        if std::thread::panicking() {
            state.fail(Error::aborted("this rank panicked"));
        }
        // Another thread may send between the wait and the lock.
        while let Some(closing) = state.close() {
            finish(self.task.handle(), state, self.limits(), &[closing]);
            state = self.task.lock();
        }
        state.shared.lane.close();
        state.loss.clone().map_or(Ok(()), Err)
    }

    /// Begins to [`close`](Self::close). Unless that would now return at once, it gives a request
    /// that is over when it would.
    pub fn start_close(&self) -> Option<Request> {
        let record = self.task.lock().close()?;
        Some(Request { record, engine: self.task.handle().clone(), limits: self.limits() })
    }

    /// Waits until the sends that have returned have left for the transport, or have stood still
    /// for `limit`. It ends nothing and needs no thread-local storage, so it suits a process's exit.
    pub fn flush(&self, limit: Duration) {
        let mut last_move = Instant::now();
        while last_move.elapsed() < limit {
            // At an exit from a signal handler, this very thread may hold the lock.
            if let Some(mut state) = self.task.handle().try_lock_first() {
                if state.poll() {
                    last_move = Instant::now();
                    continue;
                } else if !state.holds_copies() {
                    return;
                }
                state.hail(false);
            }
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    #[inline]
    fn check(&self, message: &Message) -> Result<()> {
        match message.kind {
            Kind::Send { to, .. } => self.check_rank("destination", Some(to)),
            Kind::Receive { filter, .. } => self.check_rank("source", filter.source),
        }
    }

    #[inline]
    fn check_rank(&self, name: &'static str, rank: Option<usize>) -> Result<()> {
        let last = self.size - 1;
        let Some(rank) = rank.filter(|&rank| rank > last) else { return Ok(()) };
        Err(Error::Argument { name, problem: format!("is {rank}, but the ranks are 0 to {last}") })
    }
}

impl Drop for MessageEngine {
    fn drop(&mut self) {
        if !self.task.is_inherited() {
            // The handler has heard of any loss.
            _ = self.close();
        }
    }
}

impl Matched {
    /// Whose it is, and how long.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it into the buffer of `receive`, whose filter means nothing. If it is too long and
    /// the receive leaves such messages, it is put back.
    pub fn receive(self, receive: Message) -> Result<Status> {
        // SAFETY: the buffer is borrowed until the wait has ended.
        match unsafe { self.start(receive) } {
            Started::Over(outcome) => outcome,
            Started::UnderWay(request) => {
                request.wait();
                request.record.outcome()
            }
        }
    }

    /// The same in the background.
    ///
    /// # Safety
    /// The buffer stays borrowed until the transfer is over.
    pub unsafe fn start(self, receive: Message) -> Started {
        let Kind::Receive { excess, .. } = receive.kind else {
            let problem = "is a send, but a matched message needs a receive".into();
            return Started::Over(Err(Error::Argument { name: "message", problem }));
        };
        let Some(mut state) = self.engine.lock() else {
            return Started::Over(Err(Error::aborted("the communicator was dropped")));
        };
        let address = Filter { source: Some(self.status.source), tag: Some(self.status.tag) };
        // SAFETY: the contracts are the same.
        let record = unsafe { state.receive_claimed(self.number, receive.bytes, excess, address) };
        state.poll();
        Started::UnderWay(Request { record, engine: self.engine.clone(), limits: self.limits })
    }
}

impl Drop for Matched {
    fn drop(&mut self) {
        if let Some(mut state) = self.engine.lock() {
            state.unclaim(self.number);
        }
    }
}

impl std::fmt::Debug for Matched {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Matched").field(&self.status).finish()
    }
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
