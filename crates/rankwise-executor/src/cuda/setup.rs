//! The first call on a device, in which ranks show one another their slots.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use bytemuck::{Pod, Zeroable};
use rankwise_gpu::Gpu;
use rankwise_gpu::cudarc::driver::CudaContext;
use rankwise_topology::Topology;

use super::memory::{Handle, Memory, PinnedCounters};
use super::{Device, Wiring};
use crate::stream::{Relay, SLOTS, Slots};
use crate::{Error, Executor, Result};

/// Tells ranks that are threads of one process.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// The ranks of a larger host stage through host memory.
const MOST_NEIGHBOURS: usize = u64::BITS as usize;

/// What a rank says of itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    /// Zero if the rank has failed.
    context: u64,
    process: u64,
    /// Its outboxes, one for each neighbour in turn.
    address: u64,
    handle: Handle,
}

/// Processes take turns on a GPU, and each message costs a turn. So on one host slots are as large
/// as 256 MiB in all allows. Between hosts they are small, so that copying overlaps sending.
fn slot_size(topology: &Topology, shares_memory: bool) -> usize {
    let peers = (topology.size() - 1).max(1);
    let is_local = shares_memory && topology.hosts().len() == 1 && peers < MOST_NEIGHBOURS;
    let (budget, most) = if is_local { (256 << 20, 64 << 20) } else { (64 << 20, 4 << 20) };
    1 << (budget / SLOTS / peers).clamp(1 << 20, most).ilog2()
}

impl Executor {
    /// Blocks until all ranks are here. `number` is that of the call.
    #[cold]
    pub(super) fn set_up_device(
        &mut self,
        gpu: Gpu,
        wiring: Wiring,
        number: u64,
    ) -> Result<Device> {
        let (rank, topology) = (self.rank, self.selector.model().topology.clone());
        let (context, slot_size) = (gpu.context(), slot_size(&topology, wiring.shares_memory));
        let host = &topology.hosts()[topology.host_of(rank)];
        let host =
            if wiring.shares_memory && host.len() <= MOST_NEIGHBOURS { &host[..] } else { &[rank] };
        let (ring, place) =
            (SLOTS * slot_size, host.iter().position(|&it| it == rank).unwrap_or(0));

        let own = Memory::on_device(context, (host.len() - 1) * ring)
            .and_then(|outboxes| Ok((Arc::new(outboxes), PinnedCounters::new(context)?)));
        let mut cards = vec![Card::zeroed(); topology.size()];
        if let Ok((outboxes, _)) = &own {
            let (context, (address, handle)) = (context.cu_ctx().addr() as u64, outboxes.show());
            cards[rank] = Card { context, process: *PROCESS, address, handle };
        }
        self.gather_within(number, &mut cards)?;
        let (outboxes, counters) = own?;
        if let Some(peer) = cards.iter().position(|card| card.context == 0) {
            let why = format!("rank {peer} could not set up its GPU; see its error");
            return Err(Error::Transport(rankwise_transport::Error::Aborted(why.into())));
        }

        let reach = |&peer: &usize| reach(context, &cards[peer], outboxes.span().len, peer != rank);
        let theirs: Vec<_> = host.iter().map(reach).collect();
        let mut reached = vec![0u64; topology.size()];
        reached[rank] = theirs.iter().rev().fold(0, |bits, it| bits << 1 | u64::from(it.is_some()));
        self.gather_within(number, &mut reached)?;

        let mut lane = self.lane.endpoint().lane(wiring.lane, self.lane.abort_cell().clone())?;
        lane.set_timeout(self.lane.timeout());
        let mut relay = Relay::start(lane, Arc::new(counters))?;
        let mut memory = vec![outboxes.clone()];
        for (index, (&peer, theirs)) in host.iter().zip(theirs).enumerate() {
            let Some(theirs) = theirs.filter(|_| reached[peer] >> place & 1 == 1) else { continue };
            // No rank has an outbox for itself.
            let outbox = outboxes.part(index - usize::from(index > place), ring);
            let inbox = theirs.part(place - usize::from(place > index), ring);
            // SAFETY: the device keeps both allocations, and drops them last.
            unsafe { relay.connect(peer, Slots { outbox, inbox, staged: false }) };
            memory.push(theirs);
        }
        tracing::debug!(slot_size, mapped = memory.len() - 1, "the GPU is set up");
        let is_ours =
            |card: &&Card| (card.process, card.context) == (*PROCESS, cards[rank].context);
        let shares_context = cards.iter().filter(is_ours).count() > 1;
        Device::new(gpu.clone(), relay, memory, self.selector.on_devices(slot_size), shares_context)
    }
}

fn reach(
    context: &Arc<CudaContext>,
    card: &Card,
    len: usize,
    is_peer: bool,
) -> Option<Arc<Memory>> {
    if !is_peer {
        None
    } else if card.process == *PROCESS {
        Memory::of_thread(context, card.address)
    } else {
        let mapped = Memory::of_process(context, card.handle, len);
        mapped
            .inspect_err(|cause| tracing::info!(?cause, "no CUDA IPC; staging"))
            .ok()
            .map(Arc::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_shrink_with_more_peers_and_across_hosts() {
        let mebibytes =
            |hosts: &str, shares_memory| slot_size(&hosts.parse().unwrap(), shares_memory) >> 20;
        assert_eq!(
            ["1", "2", "4", "8", "2,2", "512x8"].map(|it| mebibytes(it, true)),
            [64, 64, 32, 16, 4, 1]
        );
        assert_eq!(mebibytes("2", false), 4);
    }
}
