//! The timeline of `RANKWISE_TRACE`.

use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rankwise::schedule::{Outline, Steps, Task, Template};
use rankwise::{Communicator, Error, Op, Operation, Transport};
use rankwise_tests::{Case, Job, Timeline};
use serde_json::{Value, json};

const NAP: Duration = Duration::from_millis(250);

fn args<const N: usize>(slices: &[&Value], names: [&str; N]) -> Value {
    slices.iter().map(|slice| Value::from_iter(names.map(|it| slice["args"][it].clone()))).collect()
}

fn names(slices: &[&Value]) -> Value {
    slices.iter().map(|slice| slice["name"].clone()).collect()
}

fn total(slices: &[&Value], name: &str) -> u64 {
    slices.iter().map(|slice| slice["args"][name].as_u64().unwrap()).sum()
}

/// An all-reduce. A rank with a `nap` takes that once all the others at `gate` have entered.
fn sum_after(comm: &Communicator, gate: &Barrier, nap: Option<&dyn Fn()>) -> rankwise::Result<()> {
    if let Some(nap) = nap {
        gate.wait();
        nap();
        return comm.all_reduce(&mut [1u32], Op::Sum);
    }
    let before = comm.latest_call();
    thread::scope(|scope| {
        let call = scope.spawn(|| comm.all_reduce(&mut [1u32], Op::Sum));
        while comm.latest_call() == before && !call.is_finished() {
            thread::sleep(Duration::from_millis(1));
        }
        gate.wait();
        call.join().unwrap()
    })
}

#[test]
fn calls_hold_their_steps_and_bytes() {
    let (job, file) = Job::on("2,1").forcing("ring").traced();
    job.run(|comm| comm.all_reduce(&mut [1f32; 300], Op::Sum));
    let timeline = file.read();
    for rank in 0..3 {
        let (calls, steps) = (timeline.of(rank, "call"), timeline.of(rank, "step"));
        assert_eq!(names(&calls), json!(["all_reduce"]));
        assert_eq!(
            args(&calls, ["signature", "template", "bytes", "bytes_sent", "bytes_received"]),
            json!([["call 1, all_reduce(300 f32, sum)", "ring", 1200, 1600, 1600]])
        );
        assert_eq!([total(&steps, "bytes_sent"), total(&steps, "bytes_received")], [1600; 2]);
        let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
        assert_eq!(
            args(&steps[..2], ["from", "to"]),
            json!([[null, [next]], [[previous], [next]]])
        );
        let (start, end) = Timeline::span(calls[0]);
        assert!(steps.iter().map(|it| Timeline::span(it)).all(|it| start < it.0 && it.1 < end));
    }
}

#[test]
fn every_form_stays_right_and_its_bytes_are_those_of_the_counters() {
    let (job, file) = Job::on("2,2").forcing("pipeline").traced();
    let cases = [Case::every_form(4, 3), Case::every_form(4, job.tile(4) + 1)].concat();
    let counted = job.run(|comm| {
        let sent = || comm.counters().iter().map(|link| link.sent.bytes).sum::<u64>();
        rankwise_tests::check(comm, &cases);
        Ok(sent())
    });
    let timeline = file.read();
    for (rank, counted) in counted.into_iter().enumerate() {
        assert_eq!(total(&timeline.of(rank, "call"), "bytes_sent"), counted);
    }
    let is_strand = |it: &Value| it["args"]["name"] == "calls, strand 1";
    assert!(timeline.0.iter().any(is_strand));
}

#[test]
fn a_rank_that_sleeps_is_named_and_waited_for() {
    let (job, file) = Job::on("2,1").forcing("mesh").traced();
    let gate = Barrier::new(3);
    job.run(|comm| {
        let nap: &dyn Fn() = &|| thread::sleep(NAP);
        (0..4).try_for_each(|_| sum_after(comm, &gate, (comm.rank() == 1).then_some(nap)))
    });
    let (timeline, nap) = (file.read(), NAP.as_micros() as f64);
    let (verdict, found) =
        (timeline.verdict()["name"].as_str().unwrap(), &timeline.verdict()["args"]);
    assert!(verdict.starts_with("straggler: rank 1 entered "), "{verdict}");
    assert_eq!([&found["rank"], &found["calls"]], [1, 4]);
    assert!(found["delay_us"].as_f64().unwrap() > 1.5 * nap, "{found}");
    assert!(timeline.of(1, "late").iter().any(|it| it["args"]["call"] == 4));
    for rank in [0, 2] {
        assert_eq!(args(&timeline.of(rank, "call"), ["call"]), json!([[1], [2], [3], [4]]));
        let mut waits = timeline.of(rank, "wait");
        waits.retain(|it| it["args"]["for"] == "message" && it["args"]["peer"] == 1);
        assert!(waits.iter().map(|it| it["dur"].as_f64().unwrap()).sum::<f64>() > 1.5 * nap);
    }
}

#[test]
fn subgroups_name_ranks_as_the_job_does_and_reuse_their_rows() {
    let (job, file) = Job::on(4).traced();
    let gate = Barrier::new(4);
    let start = Instant::now();
    job.run(|comm| {
        (0..20).try_for_each(|_| comm.duplicate()?.barrier())?;
        let column = comm.split(comm.rank() % 2, 0)?.unwrap();
        // Longer than any other rank can have been late in all.
        let nap: &dyn Fn() = &|| thread::sleep(start.elapsed() + NAP);
        sum_after(&column, &gate, (comm.rank() == 3).then_some(nap))
    });
    let timeline = file.read();
    assert_eq!(timeline.verdict()["args"]["rank"], 3);
    let last = timeline.of(1, "call").pop().unwrap();
    assert_eq!(args(&[last], ["call", "group"]), json!([[1, "ranks 1, 3"]]));
    assert_eq!(timeline.of(1, "step").pop().unwrap()["args"]["from"], json!([3]));
    let rows = timeline.0.iter().filter(|it| it["pid"] == 1 && it["name"] == "thread_name");
    assert_eq!(args(&Vec::from_iter(rows), ["name"]), json!([["calls"], ["subgroup 1"]]));
}

#[test]
fn messages_and_requests_show() {
    let (job, file) = Job::on(2).traced();
    job.run(|comm| {
        if comm.rank() == 0 {
            comm.send(&[1u32; 5], 1, 7)?;
            comm.start(Operation::send(vec![0u8; 3], 1, 8)).wait()?;
        } else {
            comm.probe(0, 7)?;
            comm.receive(&mut [0u32; 9], None, None)?;
            comm.matched_probe(None, 8)?.receive(&mut [0u8; 3])?;
        }
        comm.send_recv(&[0u8], 1 - comm.rank(), &mut [0], None, 9)?;
        Ok(comm.start(Operation::all_reduce(vec![1], Op::Sum)).wait().map(drop)?)
    });
    // The progress thread may end a request, and is then the one to write the rank's last slices.
    let start = Instant::now();
    let is_end = |it: &&Value| it["cat"] == "request" && it["ph"] == "e";
    while file.read().0.iter().filter(is_end).count() < 2 {
        assert!(start.elapsed() < Job::TIME_LIMIT, "the requests never ended in the file");
        thread::sleep(Duration::from_millis(10));
    }
    let timeline = file.read();
    let [first, second] = [0, 1].map(|rank| timeline.of(rank, "message"));
    assert_eq!(names(&first), json!(["send", "send", "receive", "send"]));
    let fields = ["peer", "tag", "bytes"];
    assert_eq!(args(&first, fields), json!([[1, 7, 20], [1, 8, 3], [1, 9, 1], [1, 9, 1]]));
    assert_eq!(names(&second[..4]), json!(["probe", "receive", "probe", "receive"]));
    assert_eq!(args(&second[..4], fields), json!([[0, 7, 20], [0, 7, 20], [0, 8, 3], [0, 8, 3]]));
    assert_eq!([timeline.of(0, "request").len(), timeline.of(0, "call").len()], [1, 1]);
    let count = |phase: &str| timeline.0.iter().filter(|it| it["ph"] == phase).count();
    assert_eq!(count("b"), count("e"));
}

#[test]
fn a_failure_is_in_the_file_when_its_call_returns() {
    let (job, file) = Job::on(2).traced();
    job.run(|comm| {
        let error = comm.all_reduce(&mut vec![0u8; 1 + comm.rank()], Op::Sum).unwrap_err();
        let timeline = file.read();
        assert!(timeline.of(comm.rank(), "call")[0]["args"]["error"].is_string());
        let fault = error.fault().unwrap().to_string();
        assert_eq!(args(&timeline.of(comm.rank(), "fault"), ["error"]), json!([[fault]]));
        Ok(())
    });
}

#[test]
fn survivors_go_on_in_the_same_timeline() {
    let (job, file) = Job::on(3).traced();
    job.run(|comm| {
        if comm.rank() == 0 {
            return Ok(());
        }
        comm.barrier().unwrap_err();
        comm.shrink()?.communicator.all_reduce(&mut [1u8], Op::Sum)
    });
    let timeline = file.read();
    assert_eq!(args(&timeline.of(2, "call"), ["group"]), json!([["the job"], ["ranks 1, 2"]]));
    assert_eq!(timeline.of(2, "step").pop().unwrap()["args"]["from"], json!([1]));
}

#[test]
fn dropping_waits_for_no_other_rank() {
    let (job, file) = Job::on(2).traced();
    let mut config = job.config.clone();
    (config.size, config.ifname) = (2, Some("lo".into()));
    let (id, has_dropped) = (config.new_job_id().unwrap(), Barrier::new(2));
    let run = |rank| {
        let mut config = config.clone();
        config.rank = rank;
        let comm = Communicator::from_id(&config, &id).unwrap();
        comm.barrier().unwrap();
        let start = Instant::now();
        let kept = (rank == 1).then_some(comm);
        has_dropped.wait();
        assert!(start.elapsed() < Job::TIME_LIMIT / 2);
        assert_eq!(names(&file.read().of(0, "call")), json!(["barrier"]));
        drop(kept);
    };
    thread::scope(|scope| _ = [0, 1].map(|rank| scope.spawn(move || run(rank))));
}

#[test]
fn an_earlier_file_is_replaced() {
    let (job, file) = Job::on(3).traced();
    fs::write(file.path(), "no trace\n".repeat(10_000)).unwrap();
    for calls in [20, 1] {
        job.run(|comm| (0..calls).try_for_each(|_| comm.barrier()));
        assert_eq!(file.read().of(2, "call").len(), calls);
    }
}

#[test]
fn a_path_that_cannot_be_written_stops_the_start() {
    let (mut job, file) = Job::on(3).over(Transport::Tcp).traced();
    for path in [file.path().join("deeper"), file.path().with_file_name(""), "/dev/null".into()] {
        job.config.trace = Some(path.clone());
        let error = rankwise::spawn_with(&job.config, &job.topology, |_| Ok(())).unwrap_err();
        let expected = format!("RANKWISE_TRACE: rank 0 can't write {}: ", path.display());
        assert!(matches!(error, Error::Setting { .. }), "{error}");
        assert!(error.to_string().starts_with(&expected), "{error}");
    }
}

#[test]
fn names_stay_text() {
    const ODD: &str = "a\"}]\\\n</b>é";
    #[derive(Debug)]
    struct Odd;
    impl Template for Odd {
        fn name(&self) -> &str {
            ODD
        }
        fn outline(&self, task: &Task) -> Option<Outline> {
            rankwise::templates::Star.outline(task)
        }
        fn steps(&self, steps: &mut Steps) {
            rankwise::templates::Star.steps(steps)
        }
    }
    let (mut job, file) = Job::on(2).forcing(ODD).traced();
    job.config.register(Odd);
    job.config.host = ODD.into();
    job.run(|comm| comm.broadcast(&mut [0u8], 0));
    let timeline = file.read();
    assert_eq!(timeline.of(1, "call")[0]["args"]["template"], ODD);
    assert!(timeline.0.iter().any(|it| it["args"]["name"] == format!("rank 1 (host {ODD})")));
}
