//! Times how long one rank of a large cluster takes to select a template and lower its plan.

use std::time::{Duration, Instant};

use anyhow::Result;
use rankwise::schedule::Volume;
use rankwise::{Collective, Config, Query, Topology};

const TRIES: usize = 3;
/// Beyond this, noise is not what makes a try slow.
const PATIENCE: Duration = Duration::from_millis(500);

pub(crate) fn run(topology: Topology) -> Result<()> {
    let ranks = topology.size();
    let selector = Config::from_env()?.selector(topology)?;
    for &collective in Collective::ALL {
        let sizes: &[usize] = match collective {
            Collective::AllReduce => &[8, 1 << 20, 1 << 30],
            Collective::Barrier => &[0],
            _ => &[1 << 20],
        };
        for &bytes in sizes {
            // As in nccl-tests, the bytes are those of a rank's larger buffer.
            let block_len = bytes / size_of::<f32>() / collective.blocks(ranks).min(ranks);
            let query = Query::new(collective, Volume::new(block_len, size_of::<f32>()));
            let mut times = Vec::new();
            while times.len() < TRIES && times.iter().sum::<Duration>() < PATIENCE {
                let start = Instant::now();
                // The root has the most to do.
                let _plan = selector.plan(&query, 0, false)?;
                times.push(start.elapsed());
            }
            let best = times.iter().min().expect("there is a first try").as_secs_f64();
            println!("{collective},{bytes},{},{:.3}", selector.select(&query)?.label, best * 1e3);
        }
    }
    Ok(())
}
