//! Making intercommunicators.

use std::hash::Hash;

use rankwise::Communicator;

use super::Comm;
use super::link::Link;
use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::group::Group;
use crate::handle::Handle;

impl Comm {
    /// The link has one side's ranks first, and those among `ours` are this rank's side.
    pub(super) fn between(link: Communicator, ours: &Group) -> Option<Self> {
        let both = Group::of(link.job_ranks().iter().copied());
        let [group, peers] = [true, false].map(|is_ours| Group::of(both.filter(ours, is_ours)));
        let first_peer = both.rank_of(*peers.members.first()?)?;
        let comm = Self::new(group.clone(), group.own_rank()?);
        Some(Self { peers, first_peer, link: Link::of(link), ..comm })
    }

    /// All ranks of both groups call it.
    pub(crate) fn joining(ours: &Group, theirs: &Group, tag: impl Hash) -> Outcome<Self> {
        let are_apart = theirs.size() > 0 && ours.filter(theirs, true).next().is_none();
        ensure!(are_apart, ERR_GROUP, "the remote group is empty, or overlaps the local one");
        let mut sides = [&ours.members[..], &theirs.members];
        sides.sort();
        let link =
            Handle::<Self>::at(COMM_WORLD).get()?.link_among(&sides.concat(), ("inter", tag))?;
        Self::between(link, ours)
            .ok_or_else(|| Error::new(ERR_GROUP, "this rank is in the remote group"))
    }
}
