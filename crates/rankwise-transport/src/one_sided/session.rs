//! The server's side of the channel with one peer.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use bytemuck::Zeroable;
use rankwise_platform::Span;
use rankwise_platform::host::clock::Instant;

use super::lock::Attempt;
use super::status::Status;
use super::wire::{self, Grant, Request, Run, Verdict, abandon};
use crate::direct::{Direction, Reach};
use crate::error::{Error, Result};
use crate::lane::{Lane, Port};
use crate::memory::{Heap, Import};
use crate::progress::Completions;
use crate::rights::Rights;

/// One peer, and what it has imported.
pub(super) struct Session {
    pub(super) peer: usize,
    /// The number of the peer's lane.
    lane: u32,
    port: Option<Port>,
    /// By region, an entry for each import.
    imports: HashMap<u64, Vec<Import>>,
    /// Whether it maps the regions that lie in our heap.
    maps: bool,
    has_lock: bool,
    reserved_since: Option<Instant>,
    status: Arc<Status>,
}

impl Session {
    pub(super) fn new(peer: usize, lane: u32, status: Arc<Status>) -> Self {
        Self {
            peer,
            lane,
            port: None,
            imports: HashMap::new(),
            maps: false,
            has_lock: false,
            reserved_since: None,
            status,
        }
    }

    /// Fails if it still imports a scope that has ended.
    pub(super) fn check_imports(&self) -> Result<()> {
        unless_gone(self.imports.values().flatten().all(|import| import.is_alive()))
    }

    /// Deals with one request, and returns whether it could or is to try again at once.
    pub(super) fn serve(&mut self, lane: &mut Lane, completions: &mut Completions) -> Result<bool> {
        if self.port.is_none() {
            self.port = lane.open_as(self.peer, self.lane)?;
        }
        let Some(port) = self.port else { return Ok(false) };
        let Some(message) = lane.peek(port)? else { return Ok(false) };
        let Some(payload) = lane.channel(port).fetch()? else { return Ok(false) };
        let request = Request::unseal(message.envelope);
        let request = request.ok_or_else(|| self.protocol("it sent an unknown request"))?;
        if request == Request::Lock && !self.has_lock {
            match self.status.lock.try_for_session(&mut self.reserved_since) {
                Attempt::Taken => (self.has_lock, self.reserved_since) = (true, None),
                // That one's end is a request too, after which all sessions are looked at again.
                Attempt::HeldBySession => return Ok(false),
                // Nothing tells when a thread lets go.
                Attempt::HeldByThread => {
                    thread::yield_now();
                    return Ok(true);
                }
            }
        }
        // Room comes first, so that nothing is done twice.
        let mut reply = Span::EMPTY;
        if let Some(len) = request.reply_len() {
            let Some(slot) = lane.channel(port).reserve(len)? else { return Ok(false) };
            reply = Span { ptr: slot.ptr, len };
        }
        let payload = Span { ptr: payload.cast_mut(), len: message.len };
        // SAFETY: the payload lives until the release, and the slot is ours until it is posted.
        let verdict = unsafe { self.perform(request, payload, reply, lane, port, completions)? };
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
        completions: &mut Completions,
    ) -> Result<Verdict> {
        match request {
            Request::Import(descriptor) => {
                let import = lane.endpoint().exports().import(descriptor, self.peer);
                let heap = lane.endpoint().heap().clone();
                let reach = lane.channel(port).reach();
                self.maps = matches!(reach, Reach::Host(..));
                let grant =
                    import.as_ref().map_or(Grant::zeroed(), |it| self.grant(it, &reach, &heap));
                // SAFETY: the reply has room for a grant.
                unsafe { reply.ptr.cast::<Grant>().write_unaligned(grant) };
                let imports = &mut self.imports;
                return Ok(import.map(|it| imports.entry(descriptor.number).or_default().push(it)));
            }
            Request::Release { region } => {
                if let Some(imports) = self.imports.get_mut(&region) {
                    imports.pop();
                    if imports.is_empty() {
                        self.imports.remove(&region);
                    }
                }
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
            Request::Scatter { region, runs } => {
                let len = runs.saturating_mul(size_of::<Run>()).min(payload.len);
                let list = Span { len, ..payload };
                // SAFETY: both are parts of the payload.
                unsafe { self.copy_runs(region, Direction::Put, list, payload.skip(len))? };
            }
            Request::Gather { region, .. } => {
                // SAFETY: the contracts are the same.
                unsafe { self.copy_runs(region, Direction::Get, payload, reply)? };
            }
            Request::Notify { region } => {
                self.admit(region, Rights::Write, 0, 0)?.add_notification(self.peer);
                completions.wake_waiters();
            }
            Request::Unlock => self.unlock(),
            Request::Flush | Request::Lock => {}
        }
        Ok(Ok(()))
    }

    /// # Safety
    /// `list` and `data` are readable, and for gets `data` is writable.
    unsafe fn copy_runs(
        &self,
        region: u64,
        direction: Direction,
        list: Span,
        mut data: Span,
    ) -> Result<()> {
        let import = self.admit(region, direction.rights(), 0, 0)?;
        let limit = import.span().len;
        for index in 0..list.len / size_of::<Run>() {
            // SAFETY: it lies in the list.
            let run = unsafe { list.ptr.cast::<Run>().add(index).read_unaligned() };
            let [offset, len] = run.map(|word| word as usize);
            if len > data.len || offset.saturating_add(len) > limit {
                return Err(self.protocol("it reached beyond what it has imported"));
            }
            let local = Span { len, ..data };
            // SAFETY: the run lies within both.
            unless_gone(unsafe {
                match direction {
                    Direction::Put => import.write(offset, local),
                    Direction::Get => import.read(offset, local),
                }
            })?;
            data = data.skip(len);
        }
        Ok(())
    }

    fn unlock(&mut self) {
        if std::mem::take(&mut self.has_lock) {
            self.status.lock.release_for_session();
        }
    }

    fn grant(&self, import: &Import, reach: &Reach, heap: &Heap) -> Grant {
        let span = import.span();
        let rights = import.rights;
        // Foreign memory may be a buffer of the heap's.
        let offset = if import.is_foreign() { heap.offset_of(span) } else { import.heap_offset() };
        let offset = offset.filter(|_| self.maps);
        let place = match reach {
            _ if rights == Rights::Local || span.len == 0 => None,
            Reach::Host(..) if import.is_foreign() => offset.or(Some(span.ptr.addr())),
            Reach::Host(..) => offset,
            Reach::Direct(_) if import.is_pinned() => Some(span.ptr.addr()),
            Reach::Direct(_) | Reach::Messages => None,
        };
        Grant {
            bytes: span.len as u64,
            place: place.map_or(Grant::NOWHERE, |place| place as u64),
            lock: self.status.lock.heap_offset() as u64,
            key: place.map_or(0, |_| import.hold.keys.remote),
            rights: rights as u16,
            is_in_heap: offset.is_some().into(),
        }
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

    pub(super) fn abandon(&self, lane: &mut Lane, failure: &Error) {
        if let Some(port) = self.port {
            abandon(lane, port, failure);
        }
        // The peer may be waiting for a channel that will never open, and this rank for the peer.
        if let Some(shortage) = failure.shortage() {
            lane.abort_cell().raise(&shortage);
        }
    }
}

/// A peer that hasn't released an import may still have it mapped.
impl Drop for Session {
    fn drop(&mut self) {
        self.unlock();
        for import in self.imports.values().flatten() {
            if self.maps && import.rights != Rights::Local {
                import.retire();
                self.status.lock.retire();
            }
        }
    }
}

fn unless_gone(is_alive: bool) -> Result<()> {
    if is_alive {
        return Ok(());
    }
    Err(Error::Aborted("a peer held on to a region after its scope had ended".into()))
}
