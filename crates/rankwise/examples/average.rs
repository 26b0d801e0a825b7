//! Averages a vector over all ranks.
//!
//! `rankwise run -n 4 -- target/debug/examples/average` starts four; alone, it is a group of one.

use rankwise::{Communicator, Op};

fn main() -> rankwise::Result<()> {
    let comm = Communicator::from_env()?;
    let mut gradients = vec![comm.rank() as f32; 1 << 20];
    comm.all_reduce(&mut gradients, Op::Avg)?;
    println!("rank {} of {} has {}", comm.rank(), comm.size(), gradients[0]);
    Ok(())
}
