//! Turns a call into work for a stream, and steps for the proxy.

use std::collections::HashMap;
use std::ops::ControlFlow::Continue;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use rankwise_reduce::{self as kernel, Destination, Kernel, Source};
use rankwise_schedule::{Collective, Form, Operand, Plan};
use rankwise_transport::progress::{Task, wait_until};
use rankwise_transport::{self as transport, Lane, Span};

use super::pending::Pending;
use super::proxy::{Proxy, Watchdog};
use super::step::{Counters, ProxyOp, SLOTS, SharedCounters, Step};
use crate::binding::for_kernel;
use crate::engine::{BoundCall, CachedPlan, Pass};
use crate::error::{Error, Result};

/// A queue of work that runs in order, some time after it is given.
pub(crate) trait Stream {
    /// Holds back later work until `counter` is at least `value`.
    ///
    /// # Safety
    /// The counter stays until the stream has passed this.
    unsafe fn wait(&mut self, counter: &AtomicU64, value: u64) -> Result<()>;

    /// Sets `counter`, once all earlier work has ended and its writes can be seen.
    ///
    /// # Safety
    /// As for [`wait`](Self::wait).
    unsafe fn write(&mut self, counter: &AtomicU64, value: u64) -> Result<()>;

    /// # Safety
    /// As for [`Kernel::run`], until the stream has passed this.
    unsafe fn fold(
        &mut self,
        kernel: &Kernel,
        from: &[Source],
        to: &[Destination],
        count: usize,
    ) -> Result<()>;
}

/// The slots between this rank and a peer: [`SLOTS`] each way, which the stream can reach.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    pub(crate) send: Span,
    pub(crate) receive: Span,
    /// Whether they are host memory, whose bytes the proxy sends and receives. Otherwise this rank
    /// receives from the peer's own send slots, and the proxy only tells when one is full or free.
    pub(crate) staged: bool,
}

struct Route {
    slots: Slots,
    sent: usize,
    received: usize,
}

/// One communicator's calls on streams. Dropping it does what [`finish`](Self::finish) does.
pub(crate) struct Enqueuer {
    pub(super) proxy: Task<Proxy>,
    counters: SharedCounters,
    failure: Arc<OnceLock<Error>>,
    routes: HashMap<usize, Route>,
    steps: u64,
    latest: Option<Pending>,
    holds_streams: bool,
    /// Streams may share a hardware queue, and much that a thread does, such as freeing memory, waits
    /// for all GPUs that its own has peer access with. So where ranks share a process, a stream that
    /// waited for a peer could hold up that very peer, and the calling thread waits in its place.
    pub(crate) waits_on_host: bool,
}

impl Enqueuer {
    pub(crate) fn new(lane: Lane, counters: SharedCounters, watchdog: Watchdog) -> Self {
        let failure = Arc::<OnceLock<Error>>::default();
        Self {
            proxy: Proxy::start(lane, counters.clone(), failure.clone(), watchdog.handler),
            counters,
            failure,
            routes: HashMap::new(),
            steps: 0,
            latest: None,
            holds_streams: watchdog.holds_streams,
            waits_on_host: false,
        }
    }

    /// Why the calls have ended, once they have.
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Ends all calls under way with `cause`, and aborts the communicator.
    pub(crate) fn abort(&self, cause: Error) {
        self.proxy.lock().abort(cause);
    }

    /// Does the same from any thread, whatever the worker is busy with.
    pub(crate) fn aborter(&self) -> impl Fn(Error) + Send + Sync + use<> {
        let proxy = self.proxy.handle().clone();
        move |cause| {
            if let Some(mut proxy) = proxy.lock() {
                proxy.abort(cause);
            }
        }
    }

    /// Waits until the calls are over.
    pub(crate) fn wait(&mut self) {
        if let Some(latest) = self.latest.take() {
            _ = latest.wait();
        }
    }

    /// Waits until the calls are over, and the peers have read this rank's slots. Unless something
    /// has failed, it gives the lane for the [teardown](super::teardown()). No call may follow.
    pub(crate) fn finish(&mut self) -> Option<Lane> {
        if thread::panicking() {
            self.abort(transport::Error::Aborted("it panicked".into()).into());
        }
        self.wait();
        let pipeline = self.proxy.lock().stop()?;
        pipeline.drain()
    }

    pub(crate) fn reaches(&self, peer: usize) -> bool {
        self.routes.contains_key(&peer)
    }

    /// # Safety
    /// The slots stay until this is dropped and the streams have passed its work.
    pub(crate) unsafe fn connect(&mut self, peer: usize, slots: Slots) {
        self.routes.insert(peer, Route { slots, sent: 0, received: 0 });
    }

    /// Gives `stream` the whole of a call, and then whatever `epilogue` does. After an error, which
    /// leaves some of it undone, [`abort`](Self::abort).
    ///
    /// # Safety
    /// The call's memory is the stream's to use until it has passed the call. The call comes after
    /// all earlier ones. The plan is bound for the slots' size, and all its peers are connected.
    pub(crate) unsafe fn enqueue<S: Stream>(
        &mut self,
        collective: Collective,
        bound: &BoundCall,
        cached: &CachedPlan,
        stream: &mut S,
        epilogue: impl FnOnce(&mut S) -> Result<()>,
    ) -> Result<Pending> {
        let work: Vec<_> = passes(bound, cached).filter_map(|it| self.address(it)).collect();
        let steps = work.iter().map(|(_, step)| step).filter(|step| step.has_messages());
        // A peer that fails may overwrite a slot while it is read, which shows only afterwards.
        let reads_in_place = |step: &Step| step.receives.iter().any(|op| !op.staged);
        let is_gated = self.holds_streams && steps.clone().any(reads_in_place);
        // The proxy comes first, since a stream that is full takes no more until it has moved on.
        let steps = steps.cloned().chain([Step::last(is_gated)]);
        let completion = self.proxy.lock().submit(collective, steps)?;
        let pending = Pending::new(self.proxy.handle().clone(), completion);
        self.latest = Some(pending.clone());

        let Counters { done, .. } = (*self.counters).as_ref();
        // SAFETY: the counters last as the slots do, and the caller vouches for the rest.
        unsafe {
            for (pass, step) in &work {
                if step.has_messages() {
                    self.steps += 1;
                    self.await_grant(stream)?;
                }
                enqueue_pass(pass, step, stream)?;
                if step.has_messages() {
                    stream.write(done, self.steps)?;
                }
            }
            epilogue(stream)?;
            self.steps += 1;
            if is_gated {
                self.await_grant(stream)?;
            }
            stream.write(done, self.steps)?;
        }
        Ok(pending)
    }

    /// Holds back later work until the proxy has granted the latest step, or released the stream.
    ///
    /// # Safety
    /// The counters stay until the stream has passed this.
    unsafe fn await_grant(&self, stream: &mut impl Stream) -> Result<()> {
        let Counters { go, .. } = (*self.counters).as_ref();
        let is_granted = || go.load(Acquire) >= self.steps;
        if is_granted() {
            return Ok(());
        }
        if !self.waits_on_host {
            // SAFETY: the contracts are the same.
            return unsafe { stream.wait(go, self.steps) };
        }
        let proxy = self.proxy.handle().as_drive();
        _ = wait_until::<()>(&[proxy], is_granted, || Continue(Duration::MAX));
        Ok(())
    }

    /// Gives a pass's messages their slots.
    fn address<'a>(&mut self, (index, pass): (usize, Pass<'a>)) -> Option<(Pass<'a>, Step)> {
        let count = pass.elements()?;
        let signature = pass.signature();
        let Pass { cached, action, bound, .. } = pass;
        let mut op = |peer: usize, form, outward| {
            let peer = cached.plan.peers()[peer];
            let Route { slots, sent, received } =
                self.routes.get_mut(&peer).expect("it's connected");
            let ring = if outward { slots.send } else { slots.receive };
            let number = if outward { sent } else { received };
            let slot = std::mem::replace(number, *number + 1) % SLOTS;
            let form =
                if needs_forms(&bound.kernel) { pass.on_the_way(form) } else { Form::Partial };
            let bytes = Span { len: count * pass.size(form), ..ring.skip(ring.len / SLOTS * slot) };
            assert!(bytes.len <= ring.len / SLOTS, "a message is longer than its slot");
            ProxyOp { peer, signature, form, bytes, staged: slots.staged }
        };
        let form_of =
            |nth: usize| cached.received_forms.get(index).map_or(Form::Partial, |it| it[nth]);
        let receives = action.receives().iter().enumerate();
        let receives = receives.map(|(nth, &peer)| op(peer, form_of(nth), false)).collect();
        let sends = action.sends().iter().map(|&peer| op(peer, action.form, true)).collect();
        Some((pass, Step { receives, sends, is_gate: false }))
    }
}

impl Drop for Enqueuer {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Whether a kernel tells the forms apart.
pub(crate) fn needs_forms(kernel: &Kernel) -> bool {
    !kernel.is_verbatim(kernel::Form::Input, kernel::Form::Partial)
}

/// For each action of `rank`'s plan, the forms of the messages that it receives.
///
/// A message says its form, but a stream's work is fixed before any has come. So this reads them
/// from the `senders`' plans, which are in the order of [`Plan::peers`].
pub(crate) fn received_forms(plan: &Plan, rank: usize, senders: &[Plan]) -> Vec<Vec<Form>> {
    let sent_by = |sender: &Plan| -> Vec<Form> {
        let us = sender.peers().iter().position(|&peer| peer == rank);
        let to_us =
            sender.actions().iter().filter(|it| us.is_some_and(|us| it.sends().contains(&us)));
        to_us.rev().map(|action| action.form).collect()
    };
    let mut sent: Vec<_> = senders.iter().map(sent_by).collect();
    // A template that lacks a send is left to the time limit, as on the host.
    let mut next_from = |&peer: &usize| sent[peer].pop().unwrap_or(Form::Partial);
    plan.actions().iter().map(|it| it.receives().iter().map(&mut next_from).collect()).collect()
}

/// Round by round, and within a round strand by strand. All ranks keep this order, and a message is
/// received in the stage that sent it, so none waits for what a peer has further down its stream.
fn passes<'a>(
    bound: &'a BoundCall,
    cached: &'a CachedPlan,
) -> impl Iterator<Item = (usize, Pass<'a>)> {
    let plan = &cached.plan;
    let tiles = cached.binding.tiles;
    let rounds = tiles + plan.strands().last().map_or(0, |last| last.lag);
    (0..rounds).flat_map(move |round| plan.strands().iter().map(move |it| (round, it))).flat_map(
        move |(round, strand)| {
            let tile = round.checked_sub(strand.lag).filter(|&tile| tile < tiles);
            strand.actions.clone().filter_map(move |index| {
                let tile = tile?;
                let action = &plan.actions()[index];
                Some((index, Pass { bound, cached, action, tile, share: tile % plan.window() }))
            })
        },
    )
}

/// # Safety
/// As for [`Enqueuer::enqueue`].
unsafe fn enqueue_pass(pass: &Pass, step: &Step, stream: &mut impl Stream) -> Result<()> {
    let mut passed = 0;
    for segment in pass.action.segments() {
        let within =
            |op: &ProxyOp| (op.bytes.skip(passed * pass.size(op.form)).ptr, for_kernel(op.form));
        let place = |&operand: &Operand| match operand {
            Operand::Received(index) => within(&step.receives[index as usize]),
            local => pass.locate(segment, local),
        };
        let sources = segment.sources().iter().map(place).map(|(ptr, form)| Source { ptr, form });
        let places = segment.destinations().iter().map(place).chain(step.sends.iter().map(within));
        let destinations = places.map(|(ptr, form)| Destination::new(ptr, form));
        let sources: Vec<_> = sources.collect();
        let destinations: Vec<_> = destinations.collect();
        let count = pass.count(segment);
        if count > 0 && !destinations.is_empty() {
            // SAFETY: each operand has `count` elements here, as on the host, and the proxy has
            // the stream wait until the slots are ours.
            unsafe { stream.fold(&pass.bound.kernel, &sources, &destinations, count)? };
        }
        passed += count;
    }
    Ok(())
}
