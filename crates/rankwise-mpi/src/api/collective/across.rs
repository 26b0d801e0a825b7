//! Collectives of an intercommunicator. Each is one uneven all-to-all over both groups.

use rankwise::{Arguments, Collective};

use super::{Output, Plan};
use crate::comm::Comm;
use crate::data::{Blocks, Data, Values};
use crate::error::Outcome;
use crate::handle::Held;

impl Comm {
    /// A block for each remote rank, of which only that for `rank` isn't empty.
    pub(super) fn only(&self, rank: usize, data: Data) -> Vec<Data> {
        let mut blocks = vec![Data::none(); self.peers.size()];
        blocks[rank] = data;
        blocks
    }

    pub(super) fn each(&self, data: Data) -> Vec<Data> {
        vec![data; self.peers.size()]
    }
}

impl Plan {
    /// Each list has a block for every remote rank, or is empty.
    pub(super) fn across(comm: Held<Comm>, sent: Vec<Data>, received: Vec<Data>) -> Outcome<Self> {
        let lengths = received.iter().map(Data::len).collect();
        Self::across_into(comm, sent, lengths, Output::Written(Blocks::Listed(received)))
    }

    pub(super) fn across_into(
        comm: Held<Comm>,
        sent: Vec<Data>,
        received: Vec<usize>,
        output: Output,
    ) -> Outcome<Self> {
        let size = comm.link()?.size();
        let [to, from] =
            [sent.iter().map(Data::len).collect(), received].map(|remote: Vec<usize>| {
                let mut all = vec![0; size];
                all[comm.first_peer..][..remote.len()].copy_from_slice(&remote);
                all
            });
        let arguments = Arguments::moving(Collective::AllToAll, 1).with_pair_counts(to, from);
        Ok(Self { comm, arguments, input: Some(Blocks::Listed(sent)), output })
    }
}
