//! Jobs with retry on, in which nothing breaks. `rankwise-cli` has the tests that cut links.

use std::time::Duration;

use rankwise::{Communicator, Transport};
use rankwise_tests::{Job, as_rank};

use crate::allocations::live_bytes;
use crate::{collectives, forks};

#[test]
fn every_collective_is_right_with_nothing_lent() {
    as_rank(|mut config| {
        config.retries = 1;
        collectives::check_every_way(&Communicator::new(&config)?);
        Ok(())
    });
    Job::on("1,2").launch().succeed();
}

#[test]
fn a_sender_keeps_few_frames_however_many_it_sends() {
    as_rank(|mut config| {
        // So that no receipt is sent by the clock.
        config.retries = 1;
        config.retry_wait = Duration::from_secs(3600);
        let comm = Communicator::new(&config)?;
        let mut bytes = vec![0u8; 1 << 20];
        comm.barrier()?;
        let before = live_bytes();
        // Were they kept, either kind would take 80 MiB. A window and spare buffers take several.
        for (count, len) in [(80, bytes.len()), (20_000, 8)] {
            (0..count).try_for_each(|_| comm.broadcast(&mut bytes[..len], 0))?;
        }
        assert!(live_bytes() < before + (40 << 20), "from {before} to {}", live_bytes());
        Ok(())
    });
    Job::on(2).over(Transport::Tcp).launch().succeed();
}

#[test]
fn a_forked_child_may_drop_what_it_inherits() {
    as_rank(|mut config| {
        config.retries = 1;
        forks::fork_between_calls(config)
    });
    Job::on(2).over(Transport::Tcp).launch().succeed();
}
