//! Containers often forbid `process_vm_readv`. Large messages must then go through slots.

use std::env::consts::ARCH;

use rankwise::{Communicator, Operation};
use rankwise_tests::{Job, as_rank};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::collectives::check_every_way;

/// From now on `process_vm_readv` has this effect, in all threads.
fn filter_single_copy(action: SeccompAction) {
    let rules = [(libc::SYS_process_vm_readv, Vec::new())].into();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, ARCH.try_into().unwrap());
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

fn forbid_single_copy(errno: nix::Error) {
    filter_single_copy(SeccompAction::Errno(errno as u32));
    let nothing = nix::sys::uio::process_vm_readv(nix::unistd::Pid::this(), &mut [], &[]);
    assert_eq!(nothing, Err(errno), "the filter doesn't bite");
}

fn falls_back(is_confined: fn(usize) -> bool) {
    as_rank(|config| {
        if is_confined(config.rank) {
            forbid_single_copy(nix::Error::EPERM);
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
fn unless_single_copy_is_on_collectives_never_make_the_call() {
    as_rank(|config| {
        filter_single_copy(SeccompAction::KillProcess);
        check_every_way(&Communicator::new(&config)?);
        Ok(())
    });
    for single_copy in [None, Some(false)] {
        let mut job = Job::on(3);
        job.config.single_copy = single_copy;
        job.launch().succeed();
    }
}

#[test]
fn when_ranks_are_confined_after_their_links_have_opened() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        comm.all_to_all_in_place(&mut [0u8; 3])?;
        match comm.rank() {
            0 => forbid_single_copy(nix::Error::EPERM),
            1 => forbid_single_copy(nix::Error::ENOSYS),
            _ => {}
        }
        check_every_way(&comm);
        Ok(())
    });
    let mut job = Job::on(3);
    job.config.single_copy = Some(true);
    job.launch().succeed();
}

#[test]
fn windows_of_a_rank_s_own_memory_are_served_instead() {
    as_rank(|config| {
        if config.rank == 1 {
            forbid_single_copy(nix::Error::EPERM);
        }
        crate::windows::use_windows(&Communicator::new(&config)?)
    });
    Job::on(3).launch().succeed();
}

#[test]
fn a_message_that_was_lent_before_arrives_while_its_sender_waits_for_something_else() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        let words: Vec<u32> = (0..1_000_003).collect();
        comm.send_recv(&[0u8], 1 - comm.rank(), &mut [0], None, 0)?;
        if comm.rank() == 0 {
            let sending = comm.start(Operation::send(words, 1, 1));
            comm.barrier().and_then(|()| comm.barrier())?;
            return Ok(sending.wait().map(drop)?);
        }
        comm.barrier()?;
        forbid_single_copy(nix::Error::EPERM);
        let mut received = vec![0; words.len()];
        comm.receive(&mut received, 0, 1)?;
        assert!(received == words);
        comm.barrier()
    });
    let mut job = Job::on(2);
    job.config.single_copy = Some(true);
    job.launch().succeed();
}
