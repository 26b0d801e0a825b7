//! The first call on a device, in which ranks show one another their slots.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use bytemuck::{Pod, Zeroable};
use rankwise_gpu::cudarc::driver::{CudaContext, CudaStream, sys};
use rankwise_gpu::{ExportedMemory, FaultWatch, Gpu, IpcHandle, Memory, PeerAccessTest};
use rankwise_platform::above_stdio;
use rankwise_topology::Topology;

use crate::cache::Cache;
use crate::device::{Device, Neighbours, PinnedCounters, Settings};
use crate::stream::{Enqueuer, SLOTS, Slots};
use crate::{Executor, Result};

/// Tells ranks that are threads of one process.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// The ranks of a larger host stage through host memory.
const MOST_NEIGHBOURS: usize = u64::BITS as usize;

/// What a rank says of itself first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PeerInfo {
    process: u64,
    /// Zero unless it allows that.
    peer_access: u64,
}

/// A rank's send slots, for each neighbour in turn.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Export {
    len: u64,
    address: u64,
    handle: IpcHandle,
    /// That of the nonce at their start.
    seed: u64,
}

/// Processes take turns on a GPU, and each message costs a turn. So on one host slots are as large
/// as 256 MiB in all allows. Between hosts they are small, so that copying overlaps sending.
fn slot_size(topology: &Topology, peer_access: bool) -> usize {
    let peers = (topology.size() - 1).max(1);
    let is_local = peer_access && topology.hosts().len() == 1 && peers < MOST_NEIGHBOURS;
    let budget = if is_local { 256 << 20 } else { 64 << 20 };
    let most = if is_local { 64 << 20 } else { 4 << 20 };
    1 << (budget / SLOTS / peers).clamp(1 << 20, most).ilog2()
}

impl Executor {
    /// Blocks until all ranks are here. `number` is that of the call.
    #[cold]
    pub(super) fn set_up_device(
        &mut self,
        gpu: Gpu,
        stream: &CudaStream,
        settings: Settings,
        number: u64,
    ) -> Result<Device> {
        let rank = self.rank;
        let topology = self.selector.model().topology.clone();
        let context = gpu.context();
        check_stream_operations(context)?;
        let info = PeerInfo { process: *PROCESS, peer_access: settings.peer_access.into() };
        let peers = self.gather_own(number, info)?;

        let allows = |rank: &usize| peers[*rank].peer_access != 0;
        let slot_size = slot_size(&topology, (0..topology.size()).all(|it| allows(&it)));
        let ring = SLOTS * slot_size;
        let mut host = topology.hosts()[topology.host_of(rank)].clone();
        host.retain(allows);
        if !settings.peer_access || host.len() > MOST_NEIGHBOURS {
            host = vec![rank];
        }
        let mut test = PeerAccessTest::new(&gpu)?;
        let neighbours = self.meet_neighbours(number, &mut test, &gpu, &host, &peers, ring)?;

        let mut lane = self.lane.endpoint().lane(settings.lane, self.lane.abort_cell().clone())?;
        lane.set_timeout(self.lane.timeout());
        let counters = Arc::new(PinnedCounters::new(&gpu)?);
        let mut enqueuer = Enqueuer::new(lane, counters, self.devices.watchdog.clone());
        enqueuer.waits_on_host = peers.iter().filter(|it| it.process == *PROCESS).count() > 1;
        // No rank has slots for itself.
        let place = |owner: usize, reader: usize| {
            host.iter().filter(|&&it| it != owner).take_while(|&&it| it != reader).count()
        };
        for (peer, theirs) in &neighbours.imported {
            let send = neighbours.exported.memory().part(place(rank, *peer), ring);
            let receive = theirs.part(place(*peer, rank), ring);
            // SAFETY: the device keeps both until its drop has waited for the streams.
            unsafe { enqueuer.connect(*peer, Slots { send, receive, staged: false }) };
        }
        tracing::debug!(slot_size, mapped = neighbours.imported.len(), "the GPU is set up");

        let abort = enqueuer.aborter();
        Ok(Device {
            enqueuer,
            last_call: above_stdio(|| context.new_event(None))?,
            _faults: FaultWatch::new(stream, move |fault| abort(fault.into()))?,
            neighbours,
            _access_test: test,
            pinned: Vec::new(),
            scratch: None,
            gpu: gpu.clone(),
            selector: self.selector.on_devices(slot_size),
            cache: Cache::default(),
        })
    }

    /// Finds the ranks of `host` with which this one can read in place, both ways. Each has send slots
    /// of `ring` bytes for each other.
    fn meet_neighbours(
        &mut self,
        number: u64,
        test: &mut PeerAccessTest,
        gpu: &Gpu,
        host: &[usize],
        peers: &[PeerInfo],
        ring: usize,
    ) -> Result<Neighbours> {
        let rank = self.rank;
        let len = ((host.len() - 1) * ring).max(PeerAccessTest::LEN);
        let exported = ExportedMemory::new(gpu.context(), len)?;
        // SAFETY: the memory is of this context, and no stream has been given it.
        let seed = unsafe { test.mark(exported.memory())? };
        #[cfg(test)]
        let seed = seed ^ u64::from(self.devices.spoils_nonce);
        let address = exported.memory().address();
        let handle = exported.handle()?;
        let exports = self.gather_own(number, Export { len: len as u64, address, handle, seed })?;

        let is_foreign = |peer: usize| peers[peer].process != *PROCESS;
        let bit = |rank: usize| 1u64 << host.iter().take_while(|&&it| it != rank).count();
        let mut imported = Vec::new();
        for &peer in host.iter().filter(|&&it| it != rank && exports[it].len == len as u64) {
            let Some(theirs) = reach(gpu.context(), &exports[peer], is_foreign(peer)) else {
                continue;
            };
            // SAFETY: it has just been mapped for this context.
            if unsafe { test.finds(&theirs, exports[peer].seed)? } {
                imported.push((peer, theirs));
            } else {
                tracing::warn!(
                    "rank {rank} reads wrong data from the GPU of rank {peer}, as when an IOMMU is \
                     on, so their data goes through host memory; see RANKWISE_GPU_PEER_ACCESS"
                );
            }
        }
        let reached = self.gather_own(number, imported.iter().map(|it| bit(it.0)).sum::<u64>())?;

        let reaches_us = |peer: usize| reached[peer] & bit(rank) != 0;
        let exporters = imported.iter().map(|it| it.0).filter(|&it| is_foreign(it)).collect();
        let importers =
            host.iter().copied().filter(|&it| is_foreign(it) && reaches_us(it)).collect();
        imported.retain(|it| reaches_us(it.0));
        Ok(Neighbours { imported, exporters, importers, exported })
    }

    /// Each rank's `own`, in their order.
    fn gather_own<T: Pod>(&mut self, number: u64, own: T) -> Result<Vec<T>> {
        let mut all = vec![own; self.size()];
        self.gather_within(number, &mut all).map(|()| all)
    }
}

fn check_stream_operations(context: &CudaContext) -> Result<()> {
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS;
    if context.attribute(attribute)? == 0 {
        return Err(rankwise_gpu::Error::NoStreamOperations { ordinal: context.ordinal() }.into());
    }
    Ok(())
}

fn reach(context: &Arc<CudaContext>, export: &Export, is_foreign: bool) -> Option<Arc<Memory>> {
    if !is_foreign {
        return Memory::of_thread(context, export.address);
    }
    // SAFETY: its owner has given the length.
    match unsafe { Memory::of_process(context, export.handle, export.len as usize) } {
        Ok(mapped) => Some(Arc::new(mapped)),
        Err(cause) => {
            tracing::info!(?cause, "no CUDA IPC; staging");
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_shrink_with_more_peers_and_across_hosts() {
        let mebibytes =
            |hosts: &str, peer_access| slot_size(&hosts.parse().unwrap(), peer_access) >> 20;
        assert_eq!(
            ["1", "2", "4", "8", "2,2", "512x8"].map(|it| mebibytes(it, true)),
            [64, 64, 32, 16, 4, 1]
        );
        assert_eq!(mebibytes("2", false), 4);
    }
}
