//! A fork after start-up harms neither process.

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rankwise::{Communicator, Config, Error, Op, Operation, Result, Rights};
use rankwise_tests::{Job, as_rank};

const LEN: usize = 50_000;

/// The child changes its copy of the memory, is refused each use, and drops all that it has inherited.
pub(crate) fn fork_between_calls(config: Config) -> Result<()> {
    let comm = Communicator::new(&config)?;
    let (rank, size) = (comm.rank(), comm.size());
    let (mut private, mut shared) = (vec![1u32; LEN], comm.alloc::<u32>(LEN)?);
    let window = comm.window::<usize>(1, Rights::Write)?;
    shared.fill(1);
    for round in 1..=3 {
        comm.all_reduce(&mut private, Op::Sum)?;
        comm.all_reduce(&mut shared, Op::Sum)?;
        let expected = size.pow(round) as u32;
        assert!(private.iter().chain(&*shared).all(|&sum| sum == expected));

        let (mut note, previous) = ([0], (rank + size - 1) % size);
        window.put_notify((rank + 1) % size, 0, &[rank + round as usize])?;
        window.wait(previous)?;
        window.read(0, &mut note)?;
        assert_eq!(note, [previous + round as usize]);

        let request = comm.start(Operation::barrier());
        // SAFETY: the child uses only the allocator, which glibc keeps sound across a fork.
        match unsafe { fork() }.unwrap() {
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
                request.wait()?;
            }
            ForkResult::Child => {
                let intact = private.iter().all(|&sum| sum == expected);
                private.fill(0);
                comm.abort("a child can't");
                let uses = [
                    comm.all_reduce(&mut private, Op::Sum),
                    comm.send(&private, previous, 0),
                    comm.start(Operation::barrier()).wait().map(drop).map_err(Error::from),
                    request.wait().map(drop).map_err(Error::from),
                    comm.duplicate().map(drop),
                    comm.alloc::<u8>(1).map(drop),
                    comm.shrink().map(drop),
                    window.put(previous, 0, &[0]),
                ];
                let intact =
                    intact && uses.iter().all(|it| matches!(it, Err(Error::Forked { .. })));
                drop((window, shared, comm));
                // SAFETY: it has no preconditions.
                unsafe { libc::_exit((!intact).into()) };
            }
        }
    }
    comm.barrier()
}

#[test]
fn a_child_may_drop_what_it_inherits_and_can_not_use_it() {
    as_rank(fork_between_calls);
    Job::on("2,1").launch().succeed();
}
