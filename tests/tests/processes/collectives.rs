//! Results across address spaces, after a real rendezvous.

use rankwise::{Collective, Communicator, Config, Result, Transport};
use rankwise_tests::{Case, Job, Style, as_rank, check, report};

/// Every collective, at sizes that travel in each way, from private, shared and mixed memory.
pub(crate) fn check_every_way(comm: &Communicator) {
    // That of shared memory and RDMA. Between few ranks, TCP's is up to four times as long.
    let tile = Job::on(2).tile(4);
    for count in [0, 5, 1031, 2 * tile + 1] {
        let cases = Case::every_collective(comm.size(), count);
        for styles in [&[Style::APART][..], &Style::all()[1..2], &Style::all()] {
            let styled = cases.iter().map(|case| case.clone().styled(styles.iter().copied()));
            check(comm, &styled.collect::<Vec<_>>());
        }
    }
}

#[test]
fn every_collective_is_right_on_each_transport() {
    as_rank(|config| {
        let comm = Communicator::new(&config)?;
        report(format_args!("{:?}", comm.topology()));
        check_every_way(&comm);
        Ok(())
    });
    for job in
        [Job::on(1), Job::on(2), Job::on(5), Job::on(3).over(Transport::Tcp), Job::on("2,1/2")]
    {
        let mut ranks = job.launch();
        for rank in 0..job.size() {
            assert_eq!(ranks.next_report(rank), format!("{:?}", job.topology));
        }
        ranks.succeed();
    }
}

pub(crate) fn broadcast_and_leave(config: Config) -> Result<()> {
    let comm = Communicator::new(&config)?;
    comm.barrier()?;
    check(&comm, &[Case::new(Collective::Broadcast, 1_000_003)]);
    Ok(())
}

#[test]
fn a_rank_may_exit_as_soon_as_its_last_call_returns() {
    as_rank(broadcast_and_leave);
    Job::on_each_transport(3).iter().for_each(|job| job.launch().succeed());
}
