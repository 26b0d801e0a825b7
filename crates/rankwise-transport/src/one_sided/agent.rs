//! The thread that answers peers' requests for this rank's regions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::thread::{self, JoinHandle};

use bytemuck::Zeroable;
use rankwise_platform::Span;

use super::wire::{self, Grant, Request, Verdict};
use super::{News, abandon};
use crate::channel::Reach;
use crate::memory::Import;
use crate::{Endpoint, Error, Lane, Port, Progress, Result, Rights};

/// Stops the thread on drop.
pub(super) struct Agent {
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
    waker: Waker,
    endpoint: Endpoint,
}

impl Agent {
    /// `guests` are the peers, each with the number of the lane on which it calls.
    pub(super) fn start(
        mut lane: Lane,
        guests: impl Iterator<Item = (usize, u32)>,
        news: Arc<News>,
    ) -> Result<Self> {
        lane.wait_in_background();
        let guests = guests.map(|(peer, lane)| Guest::new(peer, lane)).collect();
        let (waker, endpoint) = (lane.waker(), lane.endpoint().clone());
        let stop = Arc::<AtomicBool>::default();
        let stopped = stop.clone();
        let thread = thread::Builder::new()
            .name("rankwise agent".into())
            .spawn(move || serve(lane, guests, &news, &stopped))
            .map_err(Error::system("start a thread"))?;
        Ok(Self { thread: Some(thread), stop, waker, endpoint })
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.endpoint.is_inherited() {
            // The thread is the parent's.
            return std::mem::forget(thread);
        }
        self.stop.store(true, Relaxed);
        self.waker.wake_by_ref();
        thread.map(JoinHandle::join);
    }
}

fn serve(mut lane: Lane, mut guests: Vec<Guest>, news: &News, stop: &AtomicBool) {
    let eviction = lane.endpoint().registry().exports.watch_evictions(lane.waker());
    let outcome = lane.drive(|lane| {
        lane.abort_cell().check()?;
        let must_look = eviction.take();
        let mut moved = false;
        guests.retain_mut(|guest| {
            // Its queue pair must go, or the key that it holds could one day open other memory.
            let overstays = must_look && !guest.imports.values().flatten().all(|it| it.is_alive());
            let served = if overstays { Err(evicted()) } else { guest.serve(lane, news) };
            let served = served.map(|served| moved |= served);
            served.map_err(|failure| guest.dismiss(lane, news, failure)).is_ok()
        });
        lane.push();
        Ok(match (stop.load(Relaxed), moved) {
            (true, _) => Progress::Done(()),
            (false, true) => Progress::Moved,
            (false, false) => Progress::Stuck,
        })
    });
    news.tell(|failures| failures.of_agent = outcome.err());
    // Queue pairs stop before the imports' memory may be freed.
    drop(lane);
}

/// One peer, and what it has imported.
struct Guest {
    peer: usize,
    lane: u32,
    port: Option<Port>,
    /// By region, an entry for each import.
    imports: HashMap<u64, Vec<Import>>,
    /// Whether it maps the regions that lie in our heap.
    maps: bool,
}

impl Guest {
    fn new(peer: usize, lane: u32) -> Self {
        Self { peer, lane, port: None, imports: HashMap::new(), maps: false }
    }

    /// Deals with one request, and returns whether it could.
    fn serve(&mut self, lane: &mut Lane, news: &News) -> Result<bool> {
        if self.port.is_none() {
            self.port = lane.open_as(self.peer, self.lane)?;
        }
        let Some(port) = self.port else { return Ok(false) };
        let Some(message) = lane.peek(port)? else { return Ok(false) };
        let Some(payload) = lane.channel(port).fetch()? else { return Ok(false) };
        let request = Request::unseal(message.envelope);
        let request = request.ok_or_else(|| self.protocol("it sent an unknown request"))?;
        // Room comes first, so that nothing is done twice.
        let mut reply = Span::EMPTY;
        if let Some(len) = request.reply_len() {
            let Some(slot) = lane.channel(port).reserve(len)? else { return Ok(false) };
            reply = Span { ptr: slot.ptr, len };
        }
        let payload = Span { ptr: payload.cast_mut(), len: message.len };
        // SAFETY: the payload lives until the release, and the slot is ours until it is posted.
        let verdict = unsafe { self.perform(request, payload, reply, lane, port, news)? };
        lane.release(port)?;
        if request.reply_len().is_some() {
            lane.channel(port).post(wire::seal(verdict))?;
        }
        Ok(true)
    }

    /// # Safety
    /// `payload` is readable, and `reply` is writable and has the request's `reply_len`.
    unsafe fn perform(
        &mut self,
        request: Request,
        payload: Span,
        reply: Span,
        lane: &mut Lane,
        port: Port,
        news: &News,
    ) -> Result<Verdict> {
        let unless_gone = |alive: bool| if alive { Ok(()) } else { Err(evicted()) };
        match request {
            Request::Import(descriptor) => {
                let import = lane.endpoint().registry().exports.import(descriptor, self.peer);
                let reach = lane.reach(port);
                self.maps = matches!(reach, Reach::Heap(_));
                let grant = import.as_ref().map_or(Grant::zeroed(), |import| grant(import, &reach));
                // SAFETY: the reply has room for a grant.
                unsafe { reply.ptr.cast::<Grant>().write_unaligned(grant) };
                let imports = &mut self.imports;
                return Ok(import.map(|it| imports.entry(descriptor.number).or_default().push(it)));
            }
            Request::Release { region } => {
                self.imports.get_mut(&region).and_then(Vec::pop);
                self.imports.retain(|_, imports| !imports.is_empty());
            }
            Request::Put { region, offset } => {
                let import = self.admit(region, Rights::Write, offset, payload.len)?;
                // SAFETY: the payload fits.
                unless_gone(unsafe { import.write(offset, payload) })?;
            }
            Request::Get { region, offset, len } => {
                let import = self.admit(region, Rights::Read, offset, len)?;
                // SAFETY: the region has that many bytes there.
                unless_gone(unsafe { import.read(offset, reply) })?;
            }
            Request::Notify { region } => {
                news.notify(self.admit(region, Rights::Write, 0, 0)?, self.peer);
            }
            Request::Flush => {}
        }
        Ok(Ok(()))
    }

    /// A client checks the same before it asks, so only a broken one fails here.
    fn admit(&self, region: u64, wanted: Rights, offset: usize, len: usize) -> Result<&Import> {
        let fits = |import: &&Import| {
            import.rights.allow(wanted)
                && offset.checked_add(len).is_some_and(|end| end <= import.span().len)
        };
        let import = self.imports.get(&region).and_then(|imports| imports.first()).filter(fits);
        import.ok_or_else(|| self.protocol("it reached beyond what it has imported"))
    }

    fn protocol(&self, what: &'static str) -> Error {
        Error::Protocol { peer: self.peer, what }
    }

    fn dismiss(&self, lane: &mut Lane, news: &News, failure: Error) {
        self.port.inspect(|&port| abandon(lane, port, &failure));
        news.tell(|failures| _ = failures.of_peer.insert(self.peer, failure));
    }
}

/// A peer that hasn't released an import may still have it mapped.
impl Drop for Guest {
    fn drop(&mut self) {
        let imports = self.imports.values().flatten();
        imports.filter(|it| self.maps && it.rights != Rights::Local).for_each(|it| it.retire());
    }
}

fn evicted() -> Error {
    Error::Aborted("a peer held on to a region after its scope had ended".into())
}

fn grant(import: &Import, reach: &Reach) -> Grant {
    let (span, rights) = (import.span(), import.rights);
    let (place, key) = match reach {
        _ if rights == Rights::Local || span.len == 0 => (None, 0),
        Reach::Heap(_) => (import.heap_offset(), 0),
        Reach::Direct(_) => (Some(span.ptr.addr()), import.hold.keys.remote),
        Reach::Messages => (None, 0),
    };
    let place = place.map_or(Grant::NOWHERE, |place| place as u64);
    Grant { bytes: span.len as u64, place, key, rights: rights as u32 }
}
