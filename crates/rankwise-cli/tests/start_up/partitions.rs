//! Two hosts lose sight of each other while a job runs.

use std::array;

use rankwise::{Communicator, Op};

use crate::hosts::Host;
use crate::rank::{self, as_rank, report, reports};
use crate::support::Running;

#[test]
#[ignore = "needs root: cargo xtask test launchers"]
fn the_larger_side_goes_on_and_the_smaller_is_told_that_it_is_excluded() {
    as_rank(|| {
        let (comm, mut ones) = (Communicator::from_env()?, vec![1u8; 100_000]);
        comm.barrier()?;
        println!("running");
        let error =
            std::iter::repeat_with(|| comm.all_reduce(&mut ones, Op::Max)).find_map(Result::err);
        let error = error.unwrap();
        assert!(error.to_string().contains("answered no heartbeat for 4s"), "{error}");
        assert!(error.to_string().contains(" listens at 10.77.0."), "{error}");
        assert_ne!(error.fault().unwrap().ranks()[0] % 2, comm.rank() % 2, "{error}");
        match comm.shrink() {
            Ok(shrunk) => shrunk
                .communicator
                .barrier()
                .map(|()| report(format_args!("without {:?}", shrunk.lost)))?,
            Err(refusal) => report(refusal.to_string().split_once(": ").unwrap().1),
        }
        Ok(())
    });
    let hosts = Host::pair();
    let ranks: [Running; 5] = array::from_fn(|rank| {
        let settings =
            format!("RANK={rank} SIZE=5 SECRET=sesame ROOT=10.77.0.1:29500 HEARTBEAT_TIMEOUT=4");
        rank::start(hosts[rank % 2].command(""), &settings)
    });
    ranks.iter().for_each(|rank| while !rank.lines(1)[0].ends_with("running") {});
    hosts[1].run(
        "nft 'table inet cut { chain in { type filter hook input priority 0; iifname lan0 drop; }
              chain out { type filter hook output priority 0; oifname lan0 drop; }; }'",
    );
    let excluded = "it is excluded, since only ranks [1, 3] came together, which is no majority of \
                    the 5 ranks not known to have exited";
    let expected = [[excluded; 2].as_slice(), &["without [1, 3]"; 3]].concat();
    assert_eq!(reports(&ranks.map(Running::finish)), expected);
}

/// Rank 1's end is reset once it has nothing more to send, and it never looks at that link again.
fn assert_a_one_sided_reset_is_reported(packets: &str) {
    as_rank(|| {
        let comm = Communicator::from_env()?;
        let outcome = match comm.rank() {
            0 => comm.receive(&mut [0u8; 777], 1, 0).map(drop),
            _ => comm.send(&[0u8; 777], 0, 0).and_then(|()| comm.probe(1, 0).map(drop)),
        };
        let mut ranks = outcome.unwrap_err().fault().unwrap().ranks().to_vec();
        ranks.sort_unstable();
        report(format_args!("{ranks:?}"));
        Ok(())
    });
    let hosts = Host::pair();
    // On both hosts, since either rank may dial.
    for host in &hosts {
        host.run(&format!(
            "nft 'table inet cut {{ chain in {{ type filter hook input priority 0;
                  iifname lan0 {packets} reject with tcp reset; }}; }}'"
        ));
    }
    let ranks: [Running; 2] = array::from_fn(|rank| {
        let place = format!("RANK={rank} SIZE=2 SECRET=sesame ROOT=10.77.0.1:29500");
        rank::start(hosts[rank].command(""), &format!("{place} IFNAME=lan0 TIMEOUT=40"))
    });
    let cut = std::time::Instant::now();
    assert_eq!(reports(&ranks.map(Running::finish)), ["[0, 1]"; 2]);
    assert!(cut.elapsed().as_secs() < 30, "{:?}", cut.elapsed());
}

#[test]
#[ignore = "needs root: cargo xtask test launchers"]
fn a_receiver_learns_that_the_senders_end_was_reset() {
    assert_a_one_sided_reset_is_reported("meta length 885-960");
}

#[test]
#[ignore = "needs root: cargo xtask test launchers"]
fn a_reset_of_the_handshakes_last_byte_is_reported() {
    // A link's greeting, whose purpose isn't zero, marks the connection. The headers take 52 bytes.
    assert_a_one_sided_reset_is_reported(
        "meta length 108 @ih,0,64 0x72616e6b77697365 @ih,256,64 != 0 ct mark set 1;
         iifname lan0 ct mark 1 meta length { 53, 885-960 }",
    );
}
