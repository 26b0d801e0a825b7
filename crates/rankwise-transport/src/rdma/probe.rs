//! Tries with real packets whether ports reach one another.
//!
//! Each end of a pair writes no bytes, and then a packet of the largest size and with the longest
//! header that a link sends. All of a rank's pairs are tried at once.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::thread::{self, Stack};
use rankwise_platform::verbs::{
    Completion, Depths, FailureKind, Path, QueuePair, Verb, WorkRequest,
};
use rankwise_platform::{Interest, Poller, Span};

use super::budget::Need;
use super::offer::Offer;
use super::pins::Pinned;
use super::port::HcaPort;
use crate::adapter::{ProbeNote, Swap};
use crate::direct::Target;
use crate::error::{Error, Result};
use crate::rights::Rights;

const DEPTHS: Depths = Depths { sends: 2, receives: 1, inline: 0 };
const LARGEST_PACKET: usize = 4096;
const RETRIES: u8 = 7;
/// Resolving an address can time out while many ranks connect at once.
const CONNECTS: usize = 2;
/// The requests' ids.
const EMPTY: u64 = 0;
const FULL: u64 = 1;

/// A port under test, with room for a packet in each direction. No one reads what lands there.
struct Subject {
    buffer: Pinned,
    port: Arc<HcaPort>,
}

/// One end of a pair.
struct End {
    /// First, so that it stops before the buffer goes.
    pair: QueuePair,
    subject: Arc<Subject>,
    peer: usize,
    ours: Offer,
    /// The peer's offer, once the queue pair is connected to it.
    theirs: Option<Offer>,
}

enum Connecting {
    Done(Box<End>),
    OnThread(JoinHandle<Result<End>>),
}

impl Connecting {
    fn finish(self) -> Result<End> {
        match self {
            Self::Done(end) => Ok(*end),
            Self::OnThread(thread) => thread.join().expect("connecting doesn't panic"),
        }
    }
}

/// See [`Nic::probe`](crate::Nic::probe).
pub(super) fn run(
    own: &Arc<HcaPort>,
    ends: &[(usize, usize)],
    swap: Swap,
) -> Result<Vec<Result<()>>> {
    let timeout = packet_timeout(own.options.timeout);
    // Hardware may round a timeout up severalfold, so the clock has the last word.
    let patience = Duration::from_nanos(4096 << timeout) * (u32::from(RETRIES) + 4);

    let mut subjects = HashMap::new();
    let mut open = |peer, index| {
        let subject = subjects.entry(index).or_insert_with(|| Subject::open(own, index));
        End::new(subject.clone()?, peer)
    };
    let ends: Vec<_> = ends.iter().map(|&(peer, index)| open(peer, index)).collect();

    let offers = swap(notes(&ends, |end| bytemuck::bytes_of(&end.ours).to_vec()))?;
    let mut is_slow = false;
    let connecting =
        step(ends, offers, |end, offer| end.start_connecting(offer, timeout, &mut is_slow));
    let ends: Vec<_> = connecting.into_iter().map(|it| it.and_then(Connecting::finish)).collect();

    let are_ready = swap(notes(&ends, |_| Vec::new()))?;
    let mut ends = step(ends, are_ready, |mut end, _| end.send().map(|()| end));
    let deadline = Instant::now() + patience;
    let outcome = |end: &mut Result<End>| end.as_mut().map_err(|it| it.clone())?.finish(deadline);
    let outcomes = ends.iter_mut().map(outcome).collect();
    // The queue pairs must go on answering until the peers have their outcomes too.
    swap(notes(&ends, |_| Vec::new()))?;
    Ok(outcomes)
}

/// A sixteenth of a link's, so that all tries take half a second by default, and 9 s at most.
fn packet_timeout(of_links: u8) -> u8 {
    of_links.saturating_sub(4).clamp(14, 18)
}

fn notes(ends: &[Result<End>], note: impl Fn(&End) -> Vec<u8>) -> Vec<ProbeNote> {
    let why = |failure: &Error| match failure {
        Error::Rdma { cause, .. } => cause.to_string(),
        other => other.to_string(),
    };
    ends.iter().map(|end| end.as_ref().map(&note).map_err(why)).collect()
}

/// Takes each pair further of which neither end has failed.
fn step<T>(
    ends: Vec<Result<End>>,
    notes: Vec<ProbeNote>,
    mut next: impl FnMut(End, &[u8]) -> Result<T>,
) -> Vec<Result<T>> {
    let one = |(end, note): (Result<End>, ProbeNote)| {
        let end = end?;
        let note = note.map_err(|why| end.miss(why))?;
        next(end, &note)
    };
    ends.into_iter().zip(notes).map(one).collect()
}

impl Subject {
    fn open(own: &Arc<HcaPort>, alternative: usize) -> Result<Arc<Self>> {
        let port = own.open_alternative(alternative)?;
        let buffer = port.alloc(2 * LARGEST_PACKET, Rights::Write, Need::Reserved)?;
        Ok(Arc::new(Self { buffer, port }))
    }
}

impl End {
    fn new(subject: Arc<Subject>, peer: usize) -> Result<Self> {
        let Subject { buffer, port } = &*subject;
        let address = buffer.span(0, 0).ptr.addr() as u64;
        let inbox = Target { address, key: buffer.keys().remote };
        let (pair, ours) = Offer::make(port, peer, DEPTHS, inbox, LARGEST_PACKET)?;
        Ok(Self { pair, subject, peer, ours, theirs: None })
    }

    fn miss(&self, why: impl ToString) -> Error {
        Error::Rdma { peer: self.peer, cause: why.to_string().into() }
    }

    /// Connecting blocks for a second where an address doesn't resolve. So once one `is_slow`, it and
    /// the rest get a thread each. A sound fabric takes none.
    fn start_connecting(
        mut self,
        offer: &[u8],
        timeout: u8,
        is_slow: &mut bool,
    ) -> Result<Connecting> {
        let garbled = Error::Protocol { peer: self.peer, what: "its offer has the wrong length" };
        let theirs = bytemuck::try_pod_read_unaligned(offer).map_err(|_| garbled)?;
        let port = &self.subject.port;
        let path = self.ours.path_to(&theirs, &port.choice, &port.options);
        let path = Path { timeout, retries: RETRIES, ..path.map_err(|why| self.miss(why))? };
        self.theirs = Some(theirs);
        let mut tries = CONNECTS;
        if !*is_slow {
            if self.connect_once(&path)? {
                return Ok(Connecting::Done(Box::new(self)));
            }
            *is_slow = true;
            tries -= 1;
        }
        let connect = move || self.connect(&path, tries).map(|()| self);
        let thread = thread::spawn("rankwise probe", Stack::Library, connect);
        thread.map(Connecting::OnThread).map_err(Error::system("start a thread to probe RDMA"))
    }

    /// Returns whether the address was resolved in time.
    fn connect_once(&mut self, path: &Path) -> Result<bool> {
        match self.pair.connect(path) {
            Ok(()) => Ok(true),
            Err(cause) if cause.kind() == ErrorKind::TimedOut => Ok(false),
            Err(cause) => Err(self.subject.port.set_up_failure(self.peer, cause)),
        }
    }

    fn connect(&mut self, path: &Path, tries: usize) -> Result<()> {
        for _ in 0..tries {
            if self.connect_once(path)? {
                return Ok(());
            }
        }
        Err(self.miss("resolving the address timed out"))
    }

    /// The write of one full packet.
    fn packet(&self) -> WorkRequest {
        let theirs = self.theirs.expect("it is connected");
        let buffer = &self.subject.buffer;
        let len = self.ours.mtu_with(&theirs) as usize;
        WorkRequest {
            id: FULL,
            verb: Verb::WriteWithImmediate(0),
            local: buffer.span(LARGEST_PACKET, len),
            lkey: buffer.keys().local,
            remote: theirs.inbox().address,
            rkey: theirs.inbox().key,
            signalled: true,
            inline: false,
            fenced: false,
        }
    }

    fn send(&mut self) -> Result<()> {
        let full = self.packet();
        let empty = WorkRequest { id: EMPTY, verb: Verb::Write, local: Span::EMPTY, ..full };
        // SAFETY: the buffer is registered and outlives the queue pair, and peers write only into
        // its other half.
        unsafe { self.pair.post(&[empty, full]) }.map_err(|cause| self.miss(cause))
    }

    /// Waits until the peer's NIC has acknowledged both packets.
    fn finish(&mut self, deadline: Instant) -> Result<()> {
        let mut small_ones_pass = false;
        loop {
            match self.next_completion(deadline).map_err(|cause| self.miss(cause))? {
                Some(Completion::Sent { id: FULL }) => return Ok(()),
                Some(Completion::Sent { .. }) => small_ones_pass = true,
                Some(Completion::Received { .. }) => {}
                Some(Completion::Failed(it)) if it.kind != FailureKind::RetriesExceeded => {
                    return Err(self.miss(it));
                }
                Some(Completion::Failed(_)) | None => break,
            }
        }
        if small_ones_pass {
            return Err(self.miss(format!(
                "small packets arrive, but those of {} bytes timed out, so lower the ports' MTU \
                 or raise the switches'",
                self.packet().local.len
            )));
        }
        Err(self.miss("a packet timed out"))
    }

    fn next_completion(&mut self, deadline: Instant) -> io::Result<Option<Completion>> {
        loop {
            // Read first, so that a thread that was held up looks once more.
            let left = Some(deadline - Instant::now()).filter(|left| !left.is_zero());
            self.pair.arm()?;
            match (self.pair.poll()?, left) {
                (None, Some(left)) => {
                    Poller::default().watch(&self.pair, Interest::Read).sleep(left)?;
                }
                (completion, _) => return Ok(completion),
            }
        }
    }
}
