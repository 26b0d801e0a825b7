//! An all-reduce among three threads, with the executor and the transport alone.

use rankwise_executor::{Buffers, Call, Executor, Result, Selector};
use rankwise_reduce::Op;
use rankwise_schedule::{Collective, Model};
use rankwise_topology::Topology;
use rankwise_transport::{Abort, Endpoint, InProcess, Options, Route};

const SIZE: usize = 3;

fn sum_of_ranks(rank: usize, connector: InProcess) -> Result<[u64; 1]> {
    let endpoint = Endpoint::new(connector, Options::default())?;
    let model = Model::new(Topology::one_host(SIZE), endpoint.options().slot_size);
    let selector = Selector::new(model, rankwise_templates::built_in());
    let mut executor = Executor::new(rank, endpoint.lane(0, Abort::new()?)?, selector)?;

    let mut sum = [rank as u64];
    executor.run(&mut Call::reducing(
        Collective::AllReduce,
        Op::Sum,
        Buffers::InPlace(&mut sum),
    ))?;
    Ok(sum)
}

fn main() -> Result<()> {
    let connectors = InProcess::connectors(SIZE, |_, _| Route::Shm);
    let threads: Vec<_> = (connectors.into_iter().enumerate())
        .map(|(rank, connector)| std::thread::spawn(move || sum_of_ranks(rank, connector)))
        .collect();
    for thread in threads {
        assert_eq!(thread.join().expect("a rank panicked")?, [3]);
    }
    println!("each of {SIZE} ranks has the sum 3");
    Ok(())
}
