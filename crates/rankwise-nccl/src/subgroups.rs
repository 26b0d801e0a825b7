//! Communicators that are made from another.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use rankwise::{Communicator, JobId};

use crate::abi::*;
use crate::comm::Comm;
use crate::error::{Error, Result, below, required};
use crate::export::export;
use crate::group::{self, Task};
use crate::settings;
use crate::start::{Plan, create, is_blocking, list};

/// Of the only messages that are sent on the host.
const SHRINK_TAG: u32 = 0;
pub(crate) const GROW_TAG: u32 = 1;
/// How long the news of a fault may take, after another rank has acted on it.
const NEWS_DELAY: Duration = Duration::from_secs(5);

export!(
    fn ncclCommSplit(
        comm: ncclComm_t,
        color: c_int,
        key: c_int,
        newcomm: Out<ncclComm_t>,
        config: Option<&ncclConfig_t>,
    ) -> Result {
        if color == NCCL_SPLIT_NOCOLOR {
            return group::submit_task(|| {
                required("newcomm", newcomm)?.write(ptr::null_mut());
                stand_by(parent(comm, config)?)
            });
        }
        create(newcomm, || {
            let colour = below("color", color, c_int::MAX as usize + 1)?;
            Ok(child(parent(comm, config)?, move |parent| {
                Ok(parent.ready()?.split(colour, key.into())?.expect("it has a colour"))
            }))
        })
    }

    fn ncclCommShrink(
        comm: ncclComm_t,
        excludeRanksList: *mut c_int,
        excludeRanksCount: c_int,
        newcomm: Out<ncclComm_t>,
        config: Option<&ncclConfig_t>,
        shrinkFlags: c_int,
    ) -> Result {
        create(newcomm, || {
            let parent = parent(comm, config)?;
            // SAFETY: the program vouches for the list.
            let excluded =
                unsafe { list("excludeRanksList", excludeRanksList, excludeRanksCount) }?;
            let kept = kept(parent.ready()?.rank(), parent.ready()?.size(), excluded)?;
            let ends_calls = match shrinkFlags {
                NCCL_SHRINK_DEFAULT => false,
                NCCL_SHRINK_ABORT => true,
                _ => return Err(Error::argument("shrinkFlags", "has an unknown flag")),
            };
            Ok(child(parent, move |parent| shrink(parent, &kept, ends_calls)))
        })
    }
);

pub(crate) fn parent(handle: ncclComm_t, config: Option<&ncclConfig_t>) -> Result<Arc<Comm>> {
    is_blocking(config)?;
    let parent = Comm::of(handle)?;
    parent.ready()?;
    Ok(parent)
}

/// It waits, which a non-blocking `config` allows.
pub(crate) fn child(
    parent: Arc<Comm>,
    make: impl FnOnce(&Arc<Comm>) -> Result<Communicator> + Send + 'static,
) -> Plan {
    let (gpu, own) = (parent.gpu.clone(), parent.clone());
    Plan { gpu, parent: Some(parent), is_blocking: true, join: Box::new(move || make(&own)) }
}

/// A split's part for a rank without a colour.
fn stand_by(parent: Arc<Comm>) -> Result<Task> {
    let queue = Arc::as_ptr(&parent).addr();
    let work = Box::new(move |go: Result| {
        go?;
        parent.enter()?.inner.split(None, 0)?;
        Ok(())
    });
    Ok(Task { queue, is_detached: false, work })
}

fn kept(own: usize, size: usize, excluded: &[c_int]) -> Result<Vec<usize>> {
    let mut is_kept = vec![true; size];
    for &rank in excluded {
        is_kept[below("excludeRanksList", rank, size)?] = false;
    }
    if !is_kept[own] {
        return Err(Error::argument("excludeRanksList", "has this rank; only the others call"));
    }
    Ok((0..size).filter(|&rank| is_kept[rank]).collect())
}

/// A subgroup would break with its parent. So the ranks start a new job, or else, if the parent can no longer carry that one's id, agree as its survivors.
fn shrink(parent: &Arc<Comm>, kept: &[usize], ends_calls: bool) -> Result<Communicator> {
    let old = parent.ready()?;
    if old.fault().is_none() {
        let watched = parent.clone();
        match settings::unless(move || watched.has_fault(), || start_anew(old, kept)) {
            Ok(new) if ends_calls => {
                // No rank is then still joining, which the fault would end.
                new.barrier()?;
                parent.end_calls("it called ncclCommShrink with NCCL_SHRINK_ABORT")?;
                return Ok(new);
            }
            Err(_) if awaits_fault(old) => {}
            outcome => return outcome,
        }
    }
    parent.hold.end();
    let excluded: Vec<_> = (0..old.size()).filter(|rank| !kept.contains(rank)).collect();
    let shrunk = old.shrink_without(&excluded)?;
    let survivors: Vec<_> = (0..old.size()).filter(|rank| !shrunk.lost.contains(rank)).collect();
    if survivors != kept {
        let text = format!("ranks {kept:?} were to be kept, but the survivors are {survivors:?}");
        return Err(Error::new(ncclRemoteError, text));
    }
    Ok(shrunk.communicator)
}

fn start_anew(old: &Communicator, kept: &[usize]) -> Result<Communicator> {
    let mut config = settings::config()?;
    (config.rank, config.size) = (kept.partition_point(|&it| it < old.rank()), kept.len());
    let id = if config.rank == 0 {
        let id = config.new_job_id()?;
        let told =
            kept[1..].iter().try_for_each(|&rank| old.send(&id.to_bytes(), rank, SHRINK_TAG));
        told.inspect_err(|_| id.withdraw())?;
        id
    } else {
        let mut bytes = [0; JobId::BYTES];
        old.receive(&mut bytes, kept[0], SHRINK_TAG)?;
        JobId::from_bytes(&bytes)
            .ok_or_else(|| Error::new(ncclInternalError, "an id is damaged"))?
    };
    Ok(Communicator::from_id(&config, &id)?)
}

fn awaits_fault(comm: &Communicator) -> bool {
    let start = Instant::now();
    while comm.fault().is_none() && start.elapsed() < NEWS_DELAY {
        thread::sleep(Duration::from_millis(10));
    }
    comm.fault().is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_excluded_may_come_in_any_order_but_must_be_other_ranks() {
        assert_eq!(kept(2, 5, &[4, 1, 4]).unwrap(), [0, 2, 3]);
        assert!(kept(2, 5, &[2]).unwrap_err().text.contains("has this rank"));
        assert!(kept(2, 5, &[5]).unwrap_err().text.ends_with("is 5, and not from 0 to 4"));
    }
}
