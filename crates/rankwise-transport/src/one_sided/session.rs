//! The server's side of the channel with one peer.

use std::collections::HashMap;

use bytemuck::Zeroable;
use rankwise_platform::Span;

use super::wire::{self, Grant, Request, Verdict, abandon};
use crate::direct::Reach;
use crate::error::{Error, Result};
use crate::lane::{Lane, Port};
use crate::memory::Import;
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
}

impl Session {
    pub(super) fn new(peer: usize, lane: u32) -> Self {
        Self { peer, lane, port: None, imports: HashMap::new(), maps: false }
    }

    /// Fails if it still imports a scope that has ended.
    pub(super) fn check_imports(&self) -> Result<()> {
        unless_gone(self.imports.values().flatten().all(|import| import.is_alive()))
    }

    /// Deals with one request, and returns whether it could.
    pub(super) fn serve(&mut self, lane: &mut Lane, completions: &mut Completions) -> Result<bool> {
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
                let reach = lane.channel(port).reach();
                self.maps = matches!(reach, Reach::Heap(_));
                let grant = import.as_ref().map_or(Grant::zeroed(), |import| grant(import, &reach));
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
            Request::Notify { region } => {
                self.admit(region, Rights::Write, 0, 0)?.add_notification(self.peer);
                completions.wake_waiters();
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
        for import in self.imports.values().flatten() {
            if self.maps && import.rights != Rights::Local {
                import.retire();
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

fn grant(import: &Import, reach: &Reach) -> Grant {
    let span = import.span();
    let rights = import.rights;
    let (place, key) = match reach {
        _ if rights == Rights::Local || span.len == 0 => (None, 0),
        Reach::Heap(_) => (import.heap_offset(), 0),
        Reach::Direct(_) => (Some(span.ptr.addr()), import.hold.keys.remote),
        Reach::Messages => (None, 0),
    };
    let place = place.map_or(Grant::NOWHERE, |place| place as u64);
    Grant { bytes: span.len as u64, place, key, rights: rights as u32 }
}
