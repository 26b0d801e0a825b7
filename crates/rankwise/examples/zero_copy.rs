//! Reduces the layers of a model one by one, out of a buffer that the peers read in place.

use rankwise::{Op, bf16};

const LAYER: usize = 1 << 18;

fn main() -> rankwise::Result<()> {
    rankwise::spawn(2, |comm| {
        let mut model = comm.alloc::<bf16>(8 * LAYER)?;
        model.fill(bf16::from_f32(comm.rank() as f32 + 1.0));
        for layer in model.chunks_mut(LAYER) {
            comm.all_reduce(layer, Op::Sum)?;
        }
        assert!(model.iter().all(|weight| weight.to_f32() == 3.0));
        Ok(())
    })?;
    println!("both ranks have the sums");
    Ok(())
}
