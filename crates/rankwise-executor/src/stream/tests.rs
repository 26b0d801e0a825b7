//! The relay and the proxy, with a thread for a stream and host memory for a device's.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rankwise_reduce::{Element, Op, bf16};
use rankwise_schedule::{Collective, Steps, Task, Template};
use rankwise_topology::Topology;
use rankwise_transport::{self as transport, Abort, Endpoint, InProcess, Options};

use super::*;
use crate::{Buffers, Call};

const SLOT_SIZE: usize = 16 << 10;

type Chore = Box<dyn FnOnce() + Send>;

struct Worker(mpsc::Sender<Chore>);

/// The memory outlives the worker's use of it, as the trait's callers promise.
struct Unchecked<T>(T);
// SAFETY: see above.
unsafe impl<T> Send for Unchecked<T> {}

impl Worker {
    fn start() -> Self {
        let (sender, tasks) = mpsc::channel::<Chore>();
        thread::spawn(move || tasks.into_iter().for_each(|task| task()));
        Self(sender)
    }

    fn run<T: 'static>(&self, with: T, task: impl FnOnce(T) + Send + 'static) -> Result<()> {
        let with = Unchecked(with);
        self.0.send(Box::new(move || task({ with }.0))).unwrap();
        Ok(())
    }

    fn synchronize(&self) {
        let (sender, passed) = mpsc::channel();
        self.run((), move |()| sender.send(()).unwrap()).unwrap();
        passed.recv_timeout(Duration::from_secs(60)).expect("the stream was never let go");
    }
}

impl Stream for Worker {
    unsafe fn wait(&mut self, counter: &AtomicU64, value: u64) -> Result<()> {
        self.run(&raw const *counter, move |counter| {
            // SAFETY: the caller vouches for the counter.
            while unsafe { &*counter }.load(Acquire) < value {
                thread::sleep(Duration::from_micros(20));
            }
        })
    }

    unsafe fn write(&mut self, counter: &AtomicU64, value: u64) -> Result<()> {
        // SAFETY: the caller vouches for the counter.
        self.run(&raw const *counter, move |counter| unsafe { &*counter }.store(value, Release))
    }

    unsafe fn fold(
        &mut self,
        kernel: &Kernel,
        from: &[Source],
        to: &[Destination],
        count: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        self.run((*kernel, from.to_vec(), to.to_vec()), move |(kernel, from, to)| unsafe {
            kernel.run(&from, &to, count)
        })
    }
}

impl AsRef<Counters> for &'static Counters {
    fn as_ref(&self) -> &Counters {
        self
    }
}

/// All its memory is leaked, so that a failed call's stream can't outlive it.
struct Rank {
    rank: usize,
    topology: Topology,
    relay: Relay,
    stream: Worker,
    abort: Abort,
    calls: u64,
}

fn leaked(bytes: usize) -> Span {
    Span::of_mut(vec![0u128; bytes.div_ceil(16)].leak())
}

/// Ranks of a host read one another's slots, and those of different hosts stage over TCP.
fn ranks(hosts: &str) -> Vec<Rank> {
    let topology: Topology = hosts.parse().unwrap();
    let (size, places) = (topology.size(), topology.clone());
    let is_far = move |a, b| places.host_of(a) != places.host_of(b);
    let ring = || leaked(SLOTS * SLOT_SIZE);
    let outboxes: Vec<_> = (0..size * size).map(|_| ring()).collect();
    let routes = [transport::Route::Shm, transport::Route::Network];
    let connectors = InProcess::connectors(size, {
        let is_far = is_far.clone();
        move |a, b| routes[usize::from(is_far(a, b))]
    });
    let rank = |(rank, connector)| {
        let (mut options, abort) = (Options::default(), Abort::new().unwrap());
        (options.slot_size, options.crowded, options.timeout) =
            (8192, true, Duration::from_secs(60));
        let lane = Endpoint::new(connector, options).unwrap().lane(0, abort.clone()).unwrap();
        let counters: &'static Counters = Box::leak(Box::default());
        let mut relay = Relay::start(lane, Arc::new(counters)).unwrap();
        for peer in 0..size {
            let staged = is_far(rank, peer);
            let inbox = if staged { ring() } else { outboxes[peer * size + rank] };
            // SAFETY: the slots are leaked.
            unsafe {
                relay.connect(peer, Slots { outbox: outboxes[rank * size + peer], inbox, staged })
            };
        }
        Rank { rank, topology: topology.clone(), relay, stream: Worker::start(), abort, calls: 0 }
    };
    connectors.into_iter().enumerate().map(rank).collect()
}

impl Rank {
    /// Gives the pending call, and a way to read its result later.
    fn all_reduce<T: Element>(
        &mut self,
        template: &dyn Template,
        op: Op,
        input: Vec<T>,
    ) -> (Pending, *const [T]) {
        let (rank, size, buffer) = (self.rank, self.topology.size(), input.leak());
        let task = Task::new(Collective::AllReduce, &self.topology);
        let plan = |rank, in_place| {
            Plan::lower(&Steps::of(template, task, rank).unwrap(), in_place).unwrap()
        };
        let mut prepared = Prepared::new(plan(rank, true));
        let senders: Vec<_> = prepared.plan.peers().iter().map(|&peer| plan(peer, false)).collect();
        prepared.received_forms = received_forms(&prepared.plan, rank, &senders);
        let mut call = Call::reducing(Collective::AllReduce, op, Buffers::InPlace(buffer))
            .check(rank, size)
            .unwrap();
        self.calls += 1;
        call.signature.number = self.calls;
        prepared.bind(&call, (rank, size), SLOT_SIZE);
        let job = Job::new(&call, leaked(prepared.scratch_size()).ptr);
        // SAFETY: all memory is leaked, and the plan is bound for the slots.
        let pending = unsafe { self.relay.enqueue(&job, &prepared, &mut self.stream, |_| Ok(())) };
        (pending.unwrap(), std::ptr::slice_from_raw_parts(call.output.cast(), buffer.len()))
    }

    fn add(&mut self, len: usize) -> Pending {
        self.all_reduce(&rankwise_templates::Mesh, Op::Sum, vec![1u32; len]).0
    }
}

/// One thread enqueues all of a rank's calls before the next rank has made any.
#[test]
fn each_template_is_right_and_no_call_waits_for_a_peer() {
    let value = |rank: usize, at: usize| ((rank * 7 + at) % 13) as f32;
    for hosts in ["1", "3", "2,2", "2,1/2"] {
        let mut ranks = ranks(hosts);
        let (size, topology) = (ranks.len(), ranks[0].topology.clone());
        let suits = |it: &Arc<dyn Template>| {
            it.outline(&Task::new(Collective::AllReduce, &topology)).is_some()
        };
        let templates: Vec<_> = rankwise_templates::built_in().into_iter().filter(suits).collect();
        let mut calls = Vec::new();
        for rank in &mut ranks {
            for (template, len) in
                templates.iter().flat_map(|it| [0, 1, 50_021].map(|len| (it, len)))
            {
                let input = (0..len).map(|at| bf16::from_f32(value(rank.rank, at))).collect();
                calls.push((
                    template.name(),
                    rank.all_reduce(&**template, Op::ScaledSum(2.0), input),
                ));
                let input = (0..len).map(|at| bf16::from_f32(2.0 * value(rank.rank, at))).collect();
                calls.push((template.name(), rank.all_reduce(&**template, Op::Sum, input)));
            }
        }
        for (name, (pending, sums)) in calls {
            pending.wait().unwrap_or_else(|error| panic!("{name} on {hosts}: {error}"));
            // SAFETY: the buffer is leaked, and its call is over.
            for (at, sum) in unsafe { &*sums }.iter().enumerate() {
                let expected: f32 = (0..size).map(|rank| 2.0 * value(rank, at)).sum();
                assert_eq!(sum.to_f32(), expected, "{name} on {hosts}, at {at}");
            }
        }
    }
}

/// Each rank's first step only sends, to a peer whose own first step has no use for their channel.
#[test]
fn a_ring_may_be_the_first_call() {
    let mut ranks = ranks("3");
    let ring =
        |rank: &mut Rank| rank.all_reduce(&rankwise_templates::Ring, Op::Sum, vec![1u32; 99]);
    for (pending, sums) in ranks.iter_mut().map(ring).collect::<Vec<_>>() {
        pending.wait().unwrap();
        // SAFETY: the buffer is leaked, and its call is over.
        assert_eq!(unsafe { &*sums }, [3; 99]);
    }
}

#[test]
fn a_lost_peer_or_an_abort_lets_the_stream_go_and_spares_earlier_calls() {
    for (hosts, aborts) in [("2", false), ("2", true), ("1,1", false), ("1,1", true)] {
        let mut ranks = ranks(hosts);
        let earlier: Vec<_> = ranks.iter_mut().map(|rank| rank.add(50_000)).collect();
        earlier.iter().for_each(|pending| pending.wait().unwrap());
        let waiting = ranks[0].add(50_000);
        assert!(!waiting.test().unwrap());

        let expected = if aborts {
            ranks[0].abort.raise("enough");
            "aborted: enough"
        } else {
            ranks.pop();
            "rank 1 lost"
        };
        ranks[0].stream.synchronize();
        let error = waiting.wait().unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
        assert_eq!(ranks[0].relay.failure().unwrap().to_string(), error);
        assert!(earlier[0].test().unwrap());
    }
}

#[test]
fn calls_that_differ_fail_on_both_ranks() {
    for hosts in ["2", "1,1"] {
        let mut ranks = ranks(hosts);
        let pending = [ranks[0].add(100), ranks[1].add(101)];
        let errors = pending.map(|pending| pending.wait().unwrap_err());
        assert!(errors.iter().any(|error| matches!(error, Error::Mismatch { .. })), "{errors:?}");
        ranks.iter().for_each(|rank| rank.stream.synchronize());
    }
}

/// Rank 1's slot is announced, and then overwritten by its abandoned stream before rank 0 reads it.
#[test]
fn what_a_failed_peer_has_left_in_its_slots_is_not_believed() {
    let mut ranks = ranks("2");
    let ones = || vec![1u32; 100];
    let (resume, paused) = mpsc::channel::<()>();
    ranks[0].stream.run((), move |()| _ = paused.recv()).unwrap();
    let template = rankwise_templates::MeshOneShot;
    let [slow, failing] = [0, 1].map(|rank| ranks[rank].all_reduce(&template, Op::Sum, ones()).0);
    let granted = || (*ranks[0].relay.counters).as_ref().go.load(Acquire);
    while granted() < 2 {
        thread::yield_now();
    }
    ranks[1].abort.raise("enough");
    failing.wait().unwrap_err();
    ranks[1].stream.synchronize();
    drop(resume);
    assert!(slow.wait().unwrap_err().to_string().starts_with("rank 1 lost"));
}
