//! Which call becomes the link between two ranks. No I/O happens here.
//!
//! Whichever rank wants the link dials. If the calls cross, the higher rank chooses: it admits the
//! lower's call and drops its own, unless it has already *committed* to its own by telling the lower
//! that it keeps it. The lower admits any call, and drops its own. Once a link has broken, only the
//! higher rank dials unasked.
//!
//! If a call fails or is slow, its rank's monitor asks the peer to *call back*, which gets through a
//! firewall or NAT that lets calls pass one way.
//!
//! A path may die under a committed call, and leave either end in doubt of the other. The end that
//! notices dials stripes, and a link that has never had a socket opens with the first of those.

use std::io;
use std::task::Waker;
use std::time::Duration;

use rankwise_platform::Socket;
use rankwise_platform::host::clock::Instant;

use super::directory::{ADVICE, DialError};

/// How long a call is under way before a callback is asked for, and between two such requests.
const ASKING: Duration = Duration::from_millis(500);
/// What a callback gets beyond the time that connecting may take.
const ANSWERING: Duration = Duration::from_secs(3);
/// All that it gets where this rank's calls have worked before, so that retry keeps its pace.
const BRIEFLY: Duration = Duration::from_millis(300);

/// When a call counts as slow. On a crowded host calls are slow for want of a core, and requests for
/// callbacks would add a connection between monitors to each.
fn slow_after(crowd: usize) -> Duration {
    const RANKS_PER_STEP: usize = 32;
    ASKING * crowd.div_ceil(RANKS_PER_STEP).clamp(1, 8) as u32
}

/// This rank's side of its link to one peer in one epoch.
#[derive(Default)]
pub(super) struct Link {
    peer: usize,
    is_higher: bool,
    dial: Option<OwnDial>,
    /// How many dials it has had, which numbers them.
    dials: u64,
    request: Option<Request>,
    /// What waits to be collected.
    pub(super) answer: Option<io::Result<Socket>>,
    pub(super) wakers: Vec<Waker>,
    /// How many sockets it has had.
    pub(super) sockets: u64,
    /// Whether it has a socket that is not known to have broken.
    is_connected: bool,
    /// Whether its last socket came by this rank's own call.
    was_dialled: bool,
    /// Whether it has opened with a stripe, so that the call which went silent may still come.
    has_call_outstanding: bool,
}

/// This rank's call, while it is under way.
struct OwnDial {
    is_committed: bool,
    /// Whether the peer has asked for it, and is to hear if it fails.
    is_callback: bool,
}

/// This rank's wish for a socket, until there is one or an error.
struct Request {
    next_callback: Instant,
    /// When a callback is waited for no longer, if this rank's own call has failed.
    end: Instant,
    /// What happened at each address that this rank has called, and the peer.
    own_failure: Option<String>,
    peers_failure: Option<String>,
}

impl Link {
    pub(super) fn new(rank: usize, peer: usize) -> Self {
        Self { peer, is_higher: rank > peer, ..Self::default() }
    }

    /// The program wants a socket. Gives the number of a dial that is to start. `crowd` is as for
    /// [`Directory::crowd`](super::directory::Directory::crowd).
    pub(super) fn request(&mut self, connecting_limit: Duration, crowd: usize) -> Option<u64> {
        self.is_connected = false;
        if self.request.is_some() || (self.sockets > 0 && !self.is_higher) {
            return None;
        }
        let now = Instant::now();
        self.request = Some(Request {
            next_callback: now + slow_after(crowd),
            end: now + if self.was_dialled { BRIEFLY } else { connecting_limit + ANSWERING },
            own_failure: None,
            peers_failure: None,
        });
        self.start_dial()
    }

    /// The peer asks to be called. Gives the number of a dial that is to start.
    pub(super) fn call_back(&mut self) -> Option<u64> {
        // The request is stale, and the lower rank would admit a second connection.
        if self.is_higher && self.is_connected {
            return None;
        }
        let started = self.start_dial();
        self.dial.as_mut()?.is_callback = true;
        started
    }

    fn start_dial(&mut self) -> Option<u64> {
        if self.dial.is_some() {
            return None;
        }
        self.dial = Some(OwnDial { is_committed: false, is_callback: false });
        self.dials += 1;
        Some(self.dials)
    }

    pub(super) fn wants_dial(&self, number: u64) -> bool {
        self.dial.is_some() && self.dials == number
    }

    /// From here on the peer may admit the dial. Returns whether it is still wanted.
    pub(super) fn commit(&mut self, number: u64) -> bool {
        let Some(dial) = self.dial.as_mut().filter(|_| self.dials == number) else { return false };
        dial.is_committed = true;
        true
    }

    fn is_committed(&self) -> bool {
        self.dial.as_ref().is_some_and(|dial| dial.is_committed)
    }

    /// Whether a call of the peer's is to be kept.
    pub(super) fn admits(&self) -> bool {
        !self.is_higher || !(self.is_connected || self.is_committed())
    }

    /// Gives a stripe back, unless the link opens with it.
    pub(super) fn open_with(&mut self, stripe: Socket) -> Option<Socket> {
        if self.sockets > 0 {
            return Some(stripe);
        }
        self.connect(stripe, false);
        self.has_call_outstanding = true;
        None
    }

    /// Whether a call of the peer's is the one that a stripe has overtaken. It becomes a stripe itself.
    pub(super) fn take_overtaken(&mut self) -> bool {
        std::mem::take(&mut self.has_call_outstanding) && self.is_connected
    }

    /// It replaces an answer that wasn't collected, and ends this rank's own dial.
    pub(super) fn connect(&mut self, socket: Socket, was_dialled: bool) {
        self.answer = Some(Ok(socket));
        self.dial = None;
        self.request = None;
        self.sockets += 1;
        self.is_connected = true;
        self.was_dialled = was_dialled;
    }

    /// This rank's dial has failed. Gives the error back if the peer is to hear of it.
    pub(super) fn fail_dial(&mut self, error: DialError) -> Option<DialError> {
        let dial = self.dial.take()?;
        let for_peer = dial.is_callback.then(|| error.duplicate());
        // The lower rank may have admitted a committed call, while the higher may have declined one.
        let may_be_called = !(self.is_higher && dial.is_committed);
        match (&mut self.request, error) {
            (None, _) => {}
            (Some(request), DialError::NoAnswer { text, refusal })
                if refusal != Some(true) && may_be_called =>
            {
                request.own_failure = Some(text);
                request.next_callback = Instant::now();
            }
            (Some(_), error) => self.fail(error.into()),
        }
        for_peer
    }

    /// The peer could not call back. The text has what happened at each address.
    pub(super) fn note_failed_callback(&mut self, text: String) {
        if let Some(request) = &mut self.request {
            request.peers_failure = Some(text);
            self.fail_if_hopeless();
        }
    }

    /// Whether this rank's call has failed, and it waits for the peer's.
    pub(super) fn awaits_callback(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.own_failure.is_some())
    }

    /// Whether to ask the peer now to call back.
    pub(super) fn is_callback_due(&mut self) -> bool {
        let now = Instant::now();
        let Some(request) = &mut self.request else { return false };
        let is_due = request.peers_failure.is_none() && now >= request.next_callback;
        if is_due {
            request.next_callback = now + ASKING;
        }
        is_due
    }

    /// Fails a wait for a call that won't come.
    pub(super) fn review(&mut self, is_peer_gone: impl FnOnce() -> bool) {
        let awaits_call = self.request.is_none() && !self.wakers.is_empty();
        // A committed dial may have been welcomed, and written to, before the peer went.
        if (awaits_call || self.awaits_callback()) && !self.is_committed() && is_peer_gone() {
            let own_failure = self.request.take().and_then(|request| request.own_failure);
            self.fail(
                DialError::gone(own_failure.as_deref().unwrap_or("since it has gone")).into(),
            );
        }
        self.fail_if_hopeless();
    }

    fn fail_if_hopeless(&mut self) {
        let Some(request) = self.request.as_ref().filter(|_| !self.is_committed()) else { return };
        let Some(own) = &request.own_failure else { return };
        let peer = self.peer;
        let back = match &request.peers_failure {
            Some(text) => format!("nor could rank {peer} call back {text}"),
            None if Instant::now() >= request.end => format!("nor did rank {peer} call back"),
            None => return,
        };
        self.fail(io::Error::other(format!("could not reach it {own}; {back}; {ADVICE}")));
    }

    /// An error replaces no answer.
    fn fail(&mut self, cause: io::Error) {
        self.answer.get_or_insert(Err(cause));
        self.request = None;
    }
}
