//! Collectives on device memory, with all ranks on one GPU.

mod kernel_faults;
mod memory;
mod process_state;
mod raw;
mod watchdog;

use std::thread;
use std::time::Duration;

use rankwise::Collective::AllReduce;
use rankwise::gpu::cudarc::driver::sys::CUgraphInstantiate_flags;
use rankwise::gpu::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use rankwise::{CallError, Communicator, Config, DataType, Error, Op, Result, Transport};
use rankwise_tests::{Case, Job, Memory, Style, as_rank, check, report, stream};

/// Ranks differ in whether they work in place and where their slices start.
fn on_device(cases: impl IntoIterator<Item = Case>) -> Vec<Case> {
    let styles = Style::all().map(|style| Style { memory: Memory::Device, ..style });
    let styled = |(turn, case): (usize, Case)| {
        case.styled(styles.into_iter().cycle().skip(turn % 8).take(8))
    };
    cases.into_iter().enumerate().map(styled).collect()
}

fn check_every_collective(comm: &Communicator) {
    for count in [0, 5, 70_001] {
        check(comm, &on_device(Case::every_collective(comm.size(), count)));
    }
    let reducing = || {
        Case::every_collective(comm.size(), 1031).into_iter().filter(|it| it.collective.reduces())
    };
    let arithmetic = [
        (DataType::I8, Op::Avg),
        (DataType::I64, Op::Avg),
        (DataType::F16, Op::ScaledSum(0.25)),
        (DataType::Bf16, Op::Sum),
        (DataType::F8E4M3, Op::Avg),
        (DataType::F64, Op::Min),
    ];
    for (data_type, op) in arithmetic {
        check(comm, &on_device(reducing().map(|case| case.of(data_type, op))));
        // Calls on the host and on the device may alternate.
        check(comm, &[Case::new(AllReduce, 3)]);
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn every_collective_is_right_between_processes() {
    as_rank(|config| Communicator::new(&config).map(|comm| check_every_collective(&comm)));
    let staged = Job::on(2).over(Transport::Tcp);
    let running = [Job::on(1), Job::on(2), Job::on(3), Job::on(4), Job::on("2,2"), staged]
        .map(|job| job.launch());
    for ranks in running {
        ranks.succeed();
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn every_collective_is_right_between_threads() {
    for job in [Job::on(3), Job::on("2,2")] {
        job.run(|comm| {
            check_every_collective(comm);
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn every_template_is_right_over_several_tiles() {
    as_rank(|mut config| {
        let topology = Communicator::new(&config)?.topology().clone();
        let mut cases = Case::every_collective(topology.size(), 1031);
        cases.push(Case::new(AllReduce, 1031).of(DataType::Bf16, Op::Sum));
        // Between hosts a slot holds a million of these.
        cases.push(Case::new(AllReduce, 4_500_007));
        for template in config.templates().to_vec() {
            let (forcing, cases) = Case::forced(&cases, &*template, template.name(), &topology);
            assert!(!cases.is_empty(), "{}", template.name());
            config.template = Some(forcing);
            check(&Communicator::new(&config)?, &on_device(cases));
        }
        Ok(())
    });
    Job::on("2,2").launch().succeed();
}

/// A communicator that has made its first call on the GPU, and so is set up.
fn warm(config: &Config) -> Result<Communicator> {
    let comm = Communicator::new(config)?;
    check(&comm, &on_device([Case::new(AllReduce, 1000)]));
    Ok(comm)
}

fn both_ways() -> [Job; 2] {
    [Job::on(2), Job::on("1,1")]
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn calls_return_before_the_peer_has_made_them_and_keep_their_order_across_streams() {
    as_rank(|config| {
        let comm = warm(&config)?;
        let aside = Communicator::new(&config)?;
        let first = stream();
        let streams = [first.context().new_stream().unwrap(), first];
        let mut buffers = [0, 1].map(|it| streams[it].clone_htod(&[it as i32 + 1; 1000]).unwrap());
        if comm.rank() == 1 {
            aside.barrier()?;
        }
        let mut call =
            |turn: usize| comm.on(&streams[turn % 2]).all_reduce(&mut buffers[turn % 2], Op::Sum);
        let pending = (0..10).map(&mut call).collect::<Result<Vec<_>>>()?;
        if comm.rank() == 0 {
            assert!(!pending[0].test()?);
            aside.barrier()?;
        }
        for it in 0..2 {
            assert_eq!(streams[it].clone_dtoh(&buffers[it]).unwrap(), [32 * (it as i32 + 1); 1000]);
        }
        pending.iter().try_for_each(|call| call.wait())
    });
    for job in both_ways() {
        job.launch().succeed();
    }
}

/// Rank 0's stream waits for a call that rank 1 never makes. Gives how that ends.
fn wait_in_vain(config: Config, meanwhile: fn(&Communicator)) -> Result<()> {
    let comm = warm(&config)?;
    let stream = stream();
    let mut buffer = stream.alloc_zeros::<i32>(1000).unwrap();
    if comm.rank() == 1 {
        report("running");
        thread::sleep(Job::TIME_LIMIT);
    }
    let pending = comm.on(&stream).all_reduce(&mut buffer, Op::Sum)?;
    thread::sleep(Duration::from_millis(100));
    assert!(!pending.test()?);
    report("running");
    thread::scope(|scope| {
        scope.spawn(|| meanwhile(&comm));
        stream.synchronize().unwrap();
    });
    let error = pending.wait().unwrap_err();
    assert_eq!(
        comm.on(&stream).all_reduce(&mut buffer, Op::Sum).unwrap_err().fault(),
        error.fault()
    );
    assert_eq!(comm.all_reduce(&mut [0], Op::Sum).unwrap_err().fault(), error.fault());
    report(error);
    Ok(())
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn a_killed_peer_releases_the_stream() {
    as_rank(|config| wait_in_vain(config, |_| ()));
    for job in both_ways() {
        let mut ranks = job.launch();
        assert_eq!([0, 1].map(|rank| ranks.next_report(rank)), ["running"; 2]);
        ranks.kill(1);
        let error = ranks.next_report(0);
        assert!(error.starts_with("all_reduce failed on rank 0: rank 1 lost"), "{error}");
        assert_eq!(ranks.next_report(0), "done");
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn an_abort_releases_the_stream() {
    as_rank(|config| wait_in_vain(config, |comm| comm.abort("enough")));
    let mut ranks = Job::on(2).launch();
    let reports = [(); 3].map(|()| ranks.next_report(0));
    assert_eq!(reports, ["running", "all_reduce failed on rank 0: rank 0 aborted: enough", "done"]);
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn calls_that_differ_fail_on_both_ranks() {
    as_rank(|config| {
        let comm = warm(&config)?;
        let stream = stream();
        let mut buffer = stream.alloc_zeros::<i32>(1000 + comm.rank()).unwrap();
        report(comm.on(&stream).all_reduce(&mut buffer, Op::Sum)?.wait().unwrap_err());
        stream.synchronize().unwrap();
        Ok(())
    });
    for job in both_ways() {
        let mut ranks = job.launch();
        let errors = [0, 1].map(|rank| ranks.next_report(rank));
        assert!(errors.iter().all(|it| it.contains("all_reduce(1001 i32, sum)")), "{errors:?}");
        ranks.succeed();
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn a_host_pointer_a_wrong_length_or_a_capture_is_refused_and_does_no_harm() {
    as_rank(|config| {
        let comm = warm(&config)?;
        let stream = stream();
        let (on, mut host) = (comm.on(&stream), [0i32; 10]);
        // SAFETY: it is only passed to a call that refuses it, and is leaked.
        let mut impostor =
            unsafe { stream.upgrade_device_ptr::<i32>(host.as_mut_ptr() as u64, 10) };
        let refusal = on.all_reduce(&mut impostor, Op::Sum).unwrap_err();
        assert!(matches!(&refusal, Error::Call { cause: CallError::Gpu(_), .. }), "{refusal}");
        assert!(refusal.to_string().contains("is not device memory"), "{refusal}");
        impostor.leak();

        let [input, mut output] = [10; 2].map(|len| stream.alloc_zeros::<i32>(len).unwrap());
        let refusal = on.all_gather(&input, &mut output).unwrap_err().to_string();
        assert!(refusal.contains("`output` has 10 elements but needs 20"), "{refusal}");

        stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        let refusal = on.barrier().unwrap_err().to_string();
        assert!(refusal.contains("is being captured"), "{refusal}");
        stream.end_capture(CUgraphInstantiate_flags(0)).unwrap();

        check(&comm, &on_device([Case::new(AllReduce, 1000)]));
        Ok(())
    });
    Job::on(2).launch().succeed();
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn the_trace_shows_calls_as_enqueued() {
    as_rank(|config| {
        Communicator::new(&config).map(|comm| check(&comm, &on_device([Case::new(AllReduce, 5)])))
    });
    let (job, file) = Job::on(2).traced();
    job.launch().succeed();
    let timeline = file.read();
    let call = &timeline.of(1, "call").into_iter().find(|it| it["name"] == "all_reduce").unwrap();
    let args = &call["args"];
    assert!(args["enqueued"] == true && args["bytes"] != 0 && args["template"] != "", "{call}");
}
