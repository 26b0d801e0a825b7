//! `rankwise doctor`, and asking for RDMA where there is none.

use crate::support::{finish, rankwise};

#[test]
fn each_topic_gets_a_verdict() {
    let lines = finish(rankwise("doctor").env("RANKWISE_RDMA_DEVICE", "nonesuch")).success();
    let verdicts: Vec<_> = lines.iter().filter_map(|line| line.split_once("; ")).collect();
    let verdicts: Vec<_> =
        verdicts.iter().map(|it| it.0).filter(|it| !it.starts_with(' ')).collect();
    let ["shared memory: yes", reads, "RDMA: no", cuda] = verdicts[..] else {
        panic!("{lines:#?}")
    };
    assert!(reads.starts_with("cross-process reads: ") && cuda.starts_with("CUDA: "), "{lines:#?}");
    assert!(lines.iter().any(|line| line.starts_with("  locked memory: ")), "{lines:#?}");
}

#[test]
fn a_malformed_setting_is_refused() {
    finish(rankwise("doctor").env("RANKWISE_RDMA_RETRIES", "8")).assert_refused("from 0 to 7");
}

#[test]
fn a_job_that_needs_rdma_fails_without_it() {
    let mut bench = rankwise("bench all_reduce --transport rdma");
    let finished = finish(bench.env("RANKWISE_RDMA_DEVICE", "nonesuch"));
    let complaint = "RANKWISE_TRANSPORT: it is rdma, but on rank 0, RDMA is unavailable: ";
    assert!(finished.stderr.iter().any(|line| line.contains(complaint)), "{finished:#?}");
    assert_eq!((finished.code, finished.stdout.len()), (Some(1), 0));
}
