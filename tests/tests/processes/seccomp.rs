//! Containers often forbid `process_vm_readv`. Large messages must then go through slots.

use std::env::consts::ARCH;

use rankwise::{Communicator, Op};
use rankwise_tests::{Job, as_rank};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::collectives::check_every_way;

/// From now on `process_vm_readv` gives EPERM, in this thread and those that it starts.
fn forbid_single_copy() {
    let rules = [(libc::SYS_process_vm_readv, Vec::new())].into();
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, ARCH.try_into().unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();

    let nothing = nix::sys::uio::process_vm_readv(nix::unistd::Pid::this(), &mut [], &[]);
    assert_eq!(nothing, Err(nix::Error::EPERM), "the filter doesn't bite");
}

fn falls_back(is_confined: fn(usize) -> bool) {
    as_rank(|config| {
        if is_confined(config.rank) {
            forbid_single_copy();
        }
        check_every_way(&Communicator::new(&config)?);
        Ok(())
    });
    Job::on(3).launch().succeed();
}

#[test]
fn when_all_ranks_are_confined() {
    falls_back(|_| true);
}

#[test]
fn when_one_rank_is_confined() {
    falls_back(|rank| rank == 1);
}

#[test]
fn with_single_copy_off_the_call_is_never_needed() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        // The link opens while the call is allowed, so no probe can be what saves it.
        comm.all_reduce(&mut [0], Op::Sum)?;
        forbid_single_copy();
        check_every_way(&comm);
        Ok(())
    });
    let mut job = Job::on(2);
    job.config.single_copy = Some(false);
    job.launch().succeed();
}
