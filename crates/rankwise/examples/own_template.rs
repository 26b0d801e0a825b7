//! A template from outside the library: written, proved, priced and run.

use rankwise::schedule::Place::{Local, Peer};
use rankwise::schedule::{Outline, Steps, Task, Template, Volume, verify};
use rankwise::{Collective, Config, Op, Query, Topology};

const FAN_OUT: usize = 4;

/// An all-reduce up and down a tree that is half as deep as a binary one.
struct WideTree;

impl Template for WideTree {
    fn name(&self) -> &str {
        "wide-tree"
    }

    fn outline(&self, task: &Task) -> Option<Outline> {
        matches!(task.collective(), Collective::AllReduce | Collective::Barrier)
            .then(Outline::whole)
    }

    fn steps(&self, s: &mut Steps) {
        reduce_to_rank_0(s);
        s.backwards(reduce_to_rank_0);
    }
}

fn reduce_to_rank_0(s: &mut Steps) {
    let children = (s.rank() * FAN_OUT + 1..s.size()).take(FAN_OUT);
    s.reduce([0], children.map(Peer).chain([Local]), [Local]);
    if s.rank() > 0 {
        s.send([0], (s.rank() - 1) / FAN_OUT);
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let calls = verify(&WideTree, 1..=33)?;
    println!("proved for {calls} calls");

    let mut config = Config::default();
    config.register(WideTree);

    // The selector prices it like the others, here for a cluster that needn't exist.
    let query = Query::new(Collective::AllReduce, Volume::new(256, size_of::<f32>()));
    let candidates = config.selector("21x1".parse()?)?.candidates(&query)?;
    for candidate in &candidates {
        println!("{:>8.1} µs  {}", candidate.time_ns / 1e3, candidate.label);
    }
    assert!(candidates.iter().any(|candidate| candidate.label == "wide-tree"));

    // It runs wherever it is the cheapest, or where it is forced.
    config.template = Some("all_reduce=wide-tree".into());
    let sums = rankwise::spawn_with(&config, &Topology::one_host(7), |comm| {
        let mut value = [comm.rank() as u32];
        comm.all_reduce(&mut value, Op::Sum)?;
        Ok(value[0])
    })?;
    assert_eq!(sums, [21; 7]);
    Ok(())
}
