//! Runs plans in the order of a stream, which is given all of a call's work at once.
//!
//! No kernel ever waits. Before each pass that has messages the stream waits for a counter in host
//! memory, `go`, and after it writes another, `done`. A thread, the *proxy*, raises `go` when the
//! pass's messages are there and its sends have room, and passes the sends on when it sees `done`.
//! The proxy makes no call of the device's driver, so nothing that the caller does can block it. On
//! a failure it raises `go` for good.
//!
//! Nothing here depends on CUDA, so the tests run it with a thread in place of the stream.

mod outcome;
mod post;
mod proxy;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rankwise_reduce::{self as kernel, Destination, Kernel, Source};
use rankwise_schedule::{Form, Operand, Plan};
use rankwise_transport::{Lane, Span};

use self::outcome::Outcomes;
pub use self::outcome::Pending;
use self::proxy::{Parcel, Proxy, Step};
use crate::cache::Prepared;
use crate::job::{Job, Pass, for_kernel};
use crate::{Error, Result};

/// The messages that may be under way to a peer, as the checker assumes.
pub(crate) const SLOTS: usize = 2;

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

/// The numbers of the last step that may run, and of the last that has.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Counters {
    go: AtomicU64,
    /// The two have different writers, so they get different cache lines.
    _gap: [u64; 15],
    done: AtomicU64,
}

pub(crate) type SharedCounters = Arc<dyn AsRef<Counters> + Send + Sync>;

/// The slots between this rank and a peer: [`SLOTS`] each way, which the stream can reach.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    pub(crate) outbox: Span,
    pub(crate) inbox: Span,
    /// Whether they are host memory, whose bytes the proxy sends and receives. Otherwise the
    /// inbox is the peer's outbox, and the proxy only tells when a slot is full or free.
    pub(crate) staged: bool,
}

struct Route {
    slots: Slots,
    sent: usize,
    received: usize,
}

/// One rank's calls on streams.
pub(crate) struct Relay {
    proxy: Proxy,
    counters: SharedCounters,
    outcomes: Arc<Outcomes>,
    routes: HashMap<usize, Route>,
    steps: u64,
}

impl Relay {
    pub(crate) fn start(lane: Lane, counters: SharedCounters) -> Result<Self> {
        let outcomes = Arc::<Outcomes>::default();
        let proxy = Proxy::start(lane, counters.clone(), outcomes.clone())?;
        Ok(Self { proxy, counters, outcomes, routes: HashMap::new(), steps: 0 })
    }

    /// Why a call failed, once one has.
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.outcomes.failure()
    }

    /// Ends all calls under way with `failure`, and tells the peers.
    pub(crate) fn fail(&self, failure: Error) {
        self.outcomes.fail(failure);
        self.proxy.wake();
    }

    pub(crate) fn reaches(&self, peer: usize) -> bool {
        self.routes.contains_key(&peer)
    }

    /// # Safety
    /// The slots stay until the relay is dropped and the streams have passed its work.
    pub(crate) unsafe fn connect(&mut self, peer: usize, slots: Slots) {
        self.routes.insert(peer, Route { slots, sent: 0, received: 0 });
    }

    /// Gives `stream` the whole of a call, and then whatever `epilogue` does. After an error, which
    /// leaves some of it undone, call [`fail`](Self::fail).
    ///
    /// # Safety
    /// The job's memory is the stream's to use until it has passed the call. The call comes after
    /// all earlier ones. The plan is bound for the slots' size, and all its peers are connected.
    pub(crate) unsafe fn enqueue<S: Stream>(
        &mut self,
        job: &Job,
        prepared: &Prepared,
        stream: &mut S,
        epilogue: impl FnOnce(&mut S) -> Result<()>,
    ) -> Result<Pending> {
        let work: Vec<_> = passes(job, prepared).filter_map(|it| self.address(it)).collect();
        // The proxy comes first, since a stream that is full takes no more until it has moved on.
        let steps = work.iter().map(|(_, step)| step).filter(|step| step.has_messages());
        self.proxy.order(steps.cloned().collect());

        let Counters { go, done, .. } = (*self.counters).as_ref();
        // SAFETY: the counters last as the slots do, and the caller vouches for the rest.
        unsafe {
            for (pass, step) in &work {
                if step.has_messages() {
                    self.steps += 1;
                    stream.wait(go, self.steps)?;
                }
                enqueue_pass(pass, step, stream)?;
                if step.has_messages() {
                    stream.write(done, self.steps)?;
                }
            }
            epilogue(stream)?;
            self.steps += 1;
            stream.write(done, self.steps)?;
        }
        Ok(Pending::new(self.outcomes.clone(), self.steps))
    }

    /// Gives a pass's messages their slots.
    fn address<'a>(&mut self, (index, pass): (usize, Pass<'a>)) -> Option<(Pass<'a>, Step)> {
        let (count, signature) = (pass.elements()?, pass.signature());
        let Pass { prepared, action, job, .. } = pass;
        let mut parcel = |peer: usize, form, outward| {
            let peer = prepared.plan.peers()[peer];
            let Route { slots, sent, received } =
                self.routes.get_mut(&peer).expect("it's connected");
            let (ring, number) =
                if outward { (slots.outbox, sent) } else { (slots.inbox, received) };
            let turn = std::mem::replace(number, *number + 1) % SLOTS;
            let form = if needs_forms(&job.kernel) { pass.on_the_way(form) } else { Form::Partial };
            let bytes = Span { len: count * pass.size(form), ..ring.skip(ring.len / SLOTS * turn) };
            Parcel { peer, signature, form, bytes, staged: slots.staged }
        };
        let form_of =
            |nth: usize| prepared.received_forms.get(index).map_or(Form::Partial, |it| it[nth]);
        let receives = action.receives().iter().enumerate();
        let receives = receives.map(|(nth, &peer)| parcel(peer, form_of(nth), false)).collect();
        let sends = action.sends().iter().map(|&peer| parcel(peer, action.form, true)).collect();
        Some((pass, Step::new(receives, sends)))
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
fn passes<'a>(job: &'a Job, prepared: &'a Prepared) -> impl Iterator<Item = (usize, Pass<'a>)> {
    let (plan, tiles) = (&prepared.plan, prepared.binding.tiles);
    let rounds = tiles + plan.strands().last().map_or(0, |last| last.lag);
    (0..rounds).flat_map(move |round| plan.strands().iter().map(move |it| (round, it))).flat_map(
        move |(round, strand)| {
            let tile = round.checked_sub(strand.lag).filter(|&tile| tile < tiles);
            strand.actions.clone().filter_map(move |index| {
                Some((index, Pass { job, prepared, action: &plan.actions()[index], tile: tile? }))
            })
        },
    )
}

/// # Safety
/// As for [`Relay::enqueue`].
unsafe fn enqueue_pass(pass: &Pass, step: &Step, stream: &mut impl Stream) -> Result<()> {
    let mut passed = 0;
    for segment in pass.action.segments() {
        let within = |parcel: &Parcel| {
            (parcel.bytes.skip(passed * pass.size(parcel.form)).ptr, for_kernel(parcel.form))
        };
        let place = |&operand: &Operand| match operand {
            Operand::Received(index) => within(&step.receives[index as usize]),
            local => pass.locate(segment, local),
        };
        let sources = segment.sources().iter().map(place).map(|(ptr, form)| Source { ptr, form });
        let places = segment.destinations().iter().map(place).chain(step.sends.iter().map(within));
        let destinations = places.map(|(ptr, form)| Destination::new(ptr, form));
        let (sources, destinations): (Vec<_>, Vec<_>) = (sources.collect(), destinations.collect());
        let count = pass.count(segment);
        if count > 0 && !destinations.is_empty() {
            // SAFETY: each operand has `count` elements here, as on the host, and the proxy has
            // the stream wait until the slots are ours.
            unsafe { stream.fold(&pass.job.kernel, &sources, &destinations, count)? };
        }
        passed += count;
    }
    Ok(())
}
