//! Two ranks, and short ways to use the channel between them.

use std::thread;
use std::time::{Duration, Instant};

use rankwise_transport::{
    Abort, Channel, Endpoint, Envelope, Error, InProcess, Lane, Message, Nic, Options, Port,
    RdmaOptions, Result, Span,
};

/// The limit of each wait, far beyond any honest one.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// The usual slot size here: large enough for each way of sending.
pub(crate) const SLOT: usize = 256 << 10;
/// A few messages of this size are more than any socket holds.
pub(crate) const HUGE: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Shm,
    Tcp,
    /// With retry on, and each connection reset within milliseconds.
    TcpUnderResets,
    /// Encrypted, and on two paths.
    StripedTcp,
    #[cfg_attr(not(feature = "rdma"), allow(dead_code))]
    Rdma,
    #[cfg_attr(not(feature = "rdma"), allow(dead_code))]
    RdmaWithRetry,
}

pub(crate) fn options(slot_size: usize) -> Options {
    let mut options = Options::default();
    options.slot_size = slot_size;
    options.timeout = PATIENCE;
    options
}

/// The endpoints of ranks 0 and 1.
pub(crate) fn endpoints(route: Route, options: Options) -> [Endpoint; 2] {
    if route == Route::TcpUnderResets {
        return crate::cuts::Network::stormy().endpoints(options);
    } else if route == Route::StripedTcp {
        return crate::cuts::Network::striped().endpoints_with([options.clone(), options]);
    }
    let mut connectors = InProcess::connectors(2, move |_, _| match route {
        Route::Shm => rankwise_transport::Route::Shm,
        _ => rankwise_transport::Route::Network,
    });
    [0, 1].map(|rank| {
        let mut options = options.clone();
        let is_rdma = matches!(route, Route::Rdma | Route::RdmaWithRetry);
        options.nic = is_rdma.then(|| Nic::open(&RdmaOptions::default(), rank).unwrap());
        options.retries = (route == Route::RdmaWithRetry).into();
        Endpoint::new(connectors.remove(0), options).unwrap()
    })
}

pub(crate) fn lane(endpoint: &Endpoint, id: u32) -> Lane {
    endpoint.lane(id, Abort::new().unwrap()).unwrap()
}

/// Both ends of lanes 0, 1, … of one link. The link closes with the last of a rank's ends.
pub(crate) fn lanes<const N: usize>(route: Route, options: Options) -> [[End; 2]; N] {
    let endpoints = endpoints(route, options);
    std::array::from_fn(|id| ends(&endpoints, id as u32))
}

pub(crate) fn ends(endpoints: &[Endpoint; 2], id: u32) -> [End; 2] {
    let [mut a, mut b] = endpoints.each_ref().map(|endpoint| lane(endpoint, id));
    let (to_b, to_a) = until(|| a.open(1).unwrap().zip(b.open(0).unwrap()));
    [End { lane: a, port: to_b, peer: 1 }, End { lane: b, port: to_a, peer: 0 }]
}

/// Both ends of one lane.
pub(crate) fn pair(route: Route) -> [End; 2] {
    let [ends] = lanes(route, options(SLOT));
    ends
}

/// One rank's end of an open channel.
pub(crate) struct End {
    pub(crate) lane: Lane,
    pub(crate) port: Port,
    peer: usize,
}

impl End {
    pub(crate) fn open(mut lane: Lane, peer: usize) -> Self {
        let port = lane.wait_for(|lane| lane.open(peer)).unwrap();
        Self { lane, port, peer }
    }

    pub(crate) fn channel(&mut self) -> &mut Channel {
        self.lane.channel(self.port)
    }

    /// Waits, as the lane does, for an operation of the channel.
    pub(crate) fn wait<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Channel) -> Result<Option<T>>,
    ) -> Result<T> {
        let port = self.port;
        promptly(|| self.lane.wait_for(|lane| attempt(lane.channel(port))))
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) -> Result<()> {
        promptly(|| self.lane.send(self.peer, Envelope::default(), bytes))
    }

    pub(crate) fn receive(&mut self) -> Result<Vec<u8>> {
        promptly(|| self.lane.receive(self.peer)).map(|(_, bytes)| bytes)
    }

    /// Posts `bytes` if there is room at once.
    pub(crate) fn try_post(&mut self, bytes: &[u8]) -> bool {
        let Some(slot) = self.channel().reserve(bytes.len()).unwrap() else { return false };
        // SAFETY: the slot has room for the bytes, and is ours until it is posted.
        unsafe { slot.ptr.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.channel().post(Envelope::default()).unwrap();
        true
    }

    /// Posts messages of `len` bytes, seeded 0, 1, …, until there is no room. Returns how many.
    pub(crate) fn fill(&mut self, len: usize) -> usize {
        (0..1000).find(|&seed| !self.try_post(&pattern(seed, len))).expect("there is a limit")
    }

    /// # Safety
    /// As for [`Channel::lend`].
    pub(crate) unsafe fn lend(&mut self, pieces: &[Span]) {
        self.wait(|channel| channel.reserve(Span::total(pieces))).unwrap();
        // The peer's worker has to try `process_vm_readv` first.
        until(|| self.channel().borrows(pieces).then_some(()));
        // SAFETY: there is room, the channel borrows, and the caller vouches for the rest.
        unsafe { self.channel().lend(Envelope::default(), pieces).unwrap() }
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.wait(|channel| Ok(channel.flush()?.then_some(())))
    }

    pub(crate) fn peek(&mut self) -> Result<Message> {
        self.wait(|channel| channel.peek())
    }

    /// Receives the next message straight into pieces of at most `piece` bytes.
    pub(crate) fn receive_in_pieces(&mut self, piece: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.peek()?.len];
        let pieces: Vec<_> = bytes.chunks_mut(piece).map(Span::of_mut).collect();
        // SAFETY: the pieces make up the message, and outlive its reading or the cancel.
        let read = self.wait(|channel| Ok(unsafe { channel.read_into(&pieces)? }.then_some(())));
        read.inspect_err(|_| self.lane.cancel())?;
        self.channel().release().map(|()| bytes)
    }
}

/// Bytes that differ by seed and by position, and are never zero.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| ((at * 7 + seed) % 251 + 1) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Checks a received message without printing megabytes.
#[track_caller]
pub(crate) fn assert_pattern(received: Result<Vec<u8>>, seed: usize, len: usize) {
    let found = received.unwrap();
    let expected = pattern(seed, len);
    assert!(found == expected, "message {seed} of {len} bytes came as {} others", found.len());
}

#[track_caller]
pub(crate) fn assert_lost<T>(outcome: Result<T>, rank: usize) {
    let error = outcome.err();
    assert!(matches!(error, Some(Error::Lost { peer, .. }) if peer == rank), "{error:?}");
}

/// A sleeper looks once more when its time is up, so a lost wake-up shows only as a wait that long.
#[track_caller]
pub(crate) fn promptly<T>(wait: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = wait();
    assert!(start.elapsed() < PATIENCE, "it slept until its time was up");
    outcome
}

/// Repeats `attempt`, for work on both ends from one thread.
#[track_caller]
pub(crate) fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::yield_now();
    }
}

/// Runs the two at once, and gives the second's result.
pub(crate) fn beside<T>(other: impl FnOnce() + Send, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        scope.spawn(other);
        work()
    })
}

/// Lets a waiting peer fall asleep. If it is too slow to, the test proves less but still passes.
pub(crate) fn let_it_sleep() {
    thread::sleep(Duration::from_millis(100));
}
