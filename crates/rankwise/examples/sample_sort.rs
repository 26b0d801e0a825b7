//! Sorts numbers that are spread over four ranks, which here are threads.

use rankwise::{Communicator, Op, Result};

/// Afterwards each rank's keys are sorted, and none is above any of the next rank's.
fn sort(comm: &Communicator, mut keys: Vec<u32>) -> Result<Vec<u32>> {
    let size = comm.size();
    keys.sort_unstable();

    let samples: Vec<u32> = (0..size).map(|at| keys[at * keys.len() / size]).collect();
    let mut all_samples = vec![0; size * size];
    comm.all_gather(&samples, &mut all_samples)?;
    all_samples.sort_unstable();
    let splitters: Vec<u32> = all_samples.into_iter().step_by(size).skip(1).collect();

    let mut send_counts = vec![0; size];
    for key in &keys {
        send_counts[splitters.partition_point(|splitter| splitter <= key)] += 1;
    }
    let mut receive_counts = vec![0; size];
    comm.all_to_all(&send_counts, &mut receive_counts)?;
    let mut mine = vec![0; receive_counts.iter().sum()];
    comm.all_to_all_v(&keys, &send_counts, &mut mine, &receive_counts)?;
    mine.sort_unstable();
    Ok(mine)
}

fn main() -> Result<()> {
    let parts = rankwise::spawn(4, |comm| {
        let scrambled = |at: u32| (4 * at + comm.rank() as u32).wrapping_mul(2_654_435_761);
        let keys = sort(comm, (0..100_000).map(scrambled).collect())?;
        let mut first = [keys.len()];
        comm.exclusive_scan(&mut first, Op::Sum)?;
        println!("rank {} holds {} keys, from position {}", comm.rank(), keys.len(), first[0]);
        Ok(keys)
    })?;
    assert!(parts.concat().is_sorted());
    Ok(())
}
