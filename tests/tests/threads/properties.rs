//! Random jobs that make random sequences of calls.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use rankwise::{Collective, DataType, Topology, Transport};
use rankwise_tests::{Case, Job, Style, ops_of};

fn job() -> impl Strategy<Value = Job> {
    let templates = rankwise::templates::built_in();
    let names: Vec<_> = templates.iter().map(|template| template.name().to_owned()).collect();
    let template = proptest::option::of(select(names));
    let hosts = (1..=4usize).prop_flat_map(|hosts| vec(0..hosts, 1..=8));
    let transport = select(&[Transport::Auto, Transport::Auto, Transport::Tcp][..]);
    (hosts, 1..=2usize, transport, template, any::<bool>()).prop_map(
        |(hosts, pods, transport, template, single_copy)| {
            let topology = Topology::from_places(&hosts).with_pods(|rank| hosts[rank] % pods);
            let mut job = Job::new(topology).over(transport);
            (job.config.template, job.config.single_copy) = (template, Some(single_copy));
            job
        },
    )
}

/// Spread over the orders of magnitude, since each way of sending has its own.
fn count(tile: usize) -> impl Strategy<Value = usize> + Clone {
    (0..=tile.ilog2() + 1).prop_flat_map(|magnitude| 0..=1usize << magnitude)
}

fn case(size: usize, tile: usize) -> impl Strategy<Value = Case> {
    let even = (select(Collective::ALL), count(tile)).prop_map(|(it, count)| Case::new(it, count));
    let uneven = (select(Case::UNEVEN.to_vec()), vec(count(tile), size))
        .prop_map(|(collective, counts)| Case::uneven(collective, counts));
    let styles = vec(select(Style::all().to_vec()), 1..=size);
    (
        prop_oneof![2 => even, 1 => uneven],
        0..size,
        select(DataType::ALL.to_vec()),
        any::<Index>(),
        styles,
    )
        .prop_map(|(case, root, data_type, op, styles)| {
            case.rooted_at(root).of(data_type, *op.get(&ops_of(data_type))).styled(styles)
        })
}

fn job_and_cases() -> impl Strategy<Value = (Job, Vec<Case>)> {
    job().prop_flat_map(|job| (Just(job.clone()), vec(case(job.size(), job.tile(4)), 1..30)))
}

proptest! {
    #![proptest_config(Config {
        cases: 150,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_time: 60_000,
        ..Config::default()
    })]

    #[test]
    fn any_sequence_of_calls_agrees_with_the_reference((job, cases) in job_and_cases()) {
        job.check(&cases);
    }
}
