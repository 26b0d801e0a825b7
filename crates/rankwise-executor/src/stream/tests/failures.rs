//! What ends calls, and who hears of it before the stream goes on.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rankwise_reduce::Op;
use rankwise_schedule::Collective;
use rankwise_templates::MeshOneShot;
use rankwise_transport as transport;

use super::rig::{DEADLINE, Rank, endpoints, eventually, ranks, ranks_on, ranks_with, warm};
use crate::error::Error;
use crate::stream::{FailureHandler, StreamFailure};

#[test]
fn a_lost_peer_or_an_abort_lets_the_stream_go_and_spares_earlier_calls() {
    for (hosts, aborts) in [("2", false), ("2", true), ("1,1", false), ("1,1", true)] {
        let mut ranks = ranks(hosts);
        let earlier = warm(&mut ranks);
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
        assert_eq!(ranks[0].enqueuer.submitter.failure().unwrap().to_string(), error);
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
        for rank in &ranks {
            rank.stream.synchronize();
        }
    }
}

/// Rank 1's slot is announced, and its abandoned stream has later calls for that slot.
#[test]
fn a_failed_peer_leaves_its_slots_alone() {
    let mut ranks = ranks("2");
    let resume = ranks[0].stream.pause();
    let (_, sums) = ranks[0].all_reduce(&MeshOneShot, Op::Sum, vec![1u32; 100]).unwrap();
    let add = |value| ranks[1].all_reduce(&MeshOneShot, Op::Sum, vec![value; 100]).unwrap().0;
    let [failing, ..] = [2u32, 30, 400].map(add);
    eventually(|| ranks[0].counters.go.load(Acquire) >= 2);
    ranks[1].abort.raise("enough");
    failing.wait().unwrap_err();
    ranks[1].stream.synchronize();
    drop(resume);
    ranks[0].stream.synchronize();
    // SAFETY: the buffer is leaked, and the stream is done.
    let sums = unsafe { &*sums };
    assert!(sums == [3; 100] || sums == [u32::MAX; 100], "{sums:?}");
}

/// Ranks of which the first has a handler that passes its failure on.
struct Watched {
    /// First, so that a failed test lets the stream go.
    failures: mpsc::Receiver<StreamFailure>,
    ranks: Vec<Rank>,
}

impl Watched {
    fn on(hosts: &str) -> Self {
        let (tell, failures) = mpsc::channel();
        let handler: FailureHandler = Arc::new(move |failure| _ = tell.send(failure));
        let watchdog = |rank| (rank == 0).then(|| handler.clone());
        Self { failures, ranks: ranks_with(hosts, watchdog) }
    }

    /// Gives the failure's cause and collective, and checks that the stream waits for its hold.
    #[track_caller]
    fn held_failure(&self) -> (Error, Option<Collective>) {
        let passed = self.ranks[0].stream.mark();
        let StreamFailure { cause, call, hold } = self.failures.recv_timeout(DEADLINE).unwrap();
        assert!(passed.recv_timeout(Duration::from_millis(100)).is_err(), "the stream went on");
        drop(hold);
        passed.recv_timeout(DEADLINE).unwrap();
        (cause, call.unwrap().collective())
    }
}

#[test]
fn the_handler_hears_of_a_failure_before_the_stream_goes_on() {
    for hosts in ["2", "1,1"] {
        let mut bound = Watched::on(hosts);
        warm(&mut bound.ranks);
        bound.ranks[0].add(100);
        bound.ranks.pop();
        let (cause, collective) = bound.held_failure();
        assert!(cause.to_string().starts_with("rank 1 lost"), "{cause}");
        assert_eq!(collective, Some(Collective::AllReduce));
    }
}

#[test]
fn a_fault_between_calls_reaches_the_handler_and_refuses_later_calls() {
    let mut bound = Watched::on("2");
    let calls = warm(&mut bound.ranks);
    let abort = bound.ranks[0].enqueuer.submitter.aborter();
    thread::spawn(move || abort(Error::InOperator));
    let failure = bound.failures.recv_timeout(DEADLINE).unwrap();
    assert!(
        matches!(failure, StreamFailure { cause: Error::InOperator, call: None, .. }),
        "{failure:?}"
    );
    assert!(calls[0].test().unwrap());
    assert!(bound.ranks[0].abort.check().is_err());
    // The handler has spared the process, so a stream must not be let through a call now.
    let late = bound.ranks[0].all_reduce(&rankwise_templates::Mesh, Op::Sum, vec![1u32]);
    assert!(matches!(late, Err(Error::InOperator)), "{late:?}");
}

#[test]
fn a_fault_reaches_the_handler_while_the_worker_is_busy() {
    let mut bound = Watched::on("2");
    warm(&mut bound.ranks);
    let _busy = bound.ranks[0].occupy_worker();
    let pending = bound.ranks[0].add(100);
    let abort = bound.ranks[0].enqueuer.submitter.aborter();
    thread::spawn(move || abort(Error::InOperator));
    assert_eq!(bound.held_failure().1, Some(Collective::AllReduce));
    assert!(matches!(pending.wait(), Err(Error::InOperator)));
}

#[test]
fn the_time_limit_tells_an_absent_peer_from_a_stream_that_stands_still() {
    let ranks =
        |hosts, millis| ranks_on(endpoints(hosts, Duration::from_millis(millis)), hosts, |_| None);
    let without_a_peer = |millis| {
        let mut pair = ranks("2", millis);
        let pending = pair[0].add(100);
        pair[0].stream.synchronize();
        pending.wait().unwrap_err()
    };
    // On a busy machine the stream's thread may really stand still for a short limit.
    let mut errors = [200, 2_000, 20_000].into_iter().map(without_a_peer);
    let error = errors.find(|it| !matches!(it, Error::Stalled { .. })).expect("it always stalled");
    let names_it = matches!(&error, Error::Transport(transport::Error::Timeout { peers, .. }) if peers == &[1]);
    assert!(names_it, "{error}");

    let mut alone = ranks("1", 200);
    let _paused = alone[0].stream.pause();
    assert!(matches!(alone[0].add(100).wait(), Err(Error::Stalled { .. })));
}

#[test]
fn a_replay_after_a_peers_loss_gives_nans_once_the_handler_has_heard() {
    for hosts in ["2", "1,1"] {
        let mut bound = Watched::on(hosts);
        warm(&mut bound.ranks);
        let add =
            |rank: &mut Rank| rank.all_reduce(&MeshOneShot, Op::Sum, vec![1u32; 9]).unwrap().1;
        let (graph, sums) = bound.ranks[0].capture(add);
        bound.ranks.pop();
        bound.ranks[0].stream.replay(&graph);
        assert!(bound.held_failure().0.to_string().starts_with("rank 1 lost"));
        // SAFETY: the buffer is leaked, and the stream is done.
        assert_eq!(unsafe { &*sums }, [u32::MAX; 9]);
        bound.ranks[0].stream.replay(&graph);
        bound.ranks[0].stream.synchronize();
    }
}

#[test]
fn a_message_of_another_length_is_a_mismatch() {
    for hosts in ["2", "1,1"] {
        let mut ranks = ranks(hosts);
        ranks[0].transfer(vec![(1, true, vec![0; 5])]);
        let error =
            ranks[1].transfer(vec![(0, false, vec![0; 6])]).0.wait().unwrap_err().to_string();
        let expected = "rank 0 made a message of 5 bytes, but this rank made a message of 6 bytes";
        assert!(error.starts_with(expected), "{error}");
    }
}
