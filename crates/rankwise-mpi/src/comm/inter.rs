//! Making and merging intercommunicators.

use std::ffi::c_int;
use std::hash::Hash;

use rankwise::{Communicator, Message};

use super::{Comm, CommOut};
use crate::abi::*;
use crate::errhandler::Errhandler;
use crate::error::{Error, Outcome};
use crate::group::Group;
use crate::handle::Handle;
use crate::info::Info;
use crate::message;
use crate::pointer::{Out, Text};

impl Comm {
    /// The link has one side's ranks first, and those among `ours` are this rank's side.
    pub(super) fn between(link: Communicator, ours: &Group) -> Option<Self> {
        let both = Group::of(link.job_ranks().iter().copied());
        let [group, peers] = [true, false].map(|is_ours| Group::of(both.filter(ours, is_ours)));
        let first_peer = both.rank_of(*peers.members.first()?)?;
        let comm = Self::new(group.clone(), group.own_rank()?);
        Some(Self { peers, first_peer, link: link.into(), ..comm })
    }

    /// All ranks of both groups call it.
    fn joining(ours: &Group, theirs: &Group, tag: impl Hash) -> Outcome<Self> {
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

/// The leaders swap their groups.
fn meet(ours: &Group, bridge: &Comm, other_leader: c_int, tag: u32) -> Outcome<Vec<usize>> {
    let peer = bridge.first_peer + bridge.peers.check(other_leader, ERR_RANK)?;
    let mut theirs = vec![0; Handle::<Comm>::at(COMM_WORLD).get()?.group.size()];
    let both = [Message::receive(&mut theirs, peer, tag), Message::send(&ours.members, peer, tag)];
    let len = bridge.link()?.batch(both)?[0].count::<usize>();
    theirs.truncate(len);
    Ok(theirs)
}

export!(
    fn MPI_Intercomm_create(
        local: Handle<Comm>,
        leader: c_int,
        bridge: Handle<Comm>,
        other_leader: c_int,
        tag: c_int,
        out: CommOut,
    ) -> Outcome {
        let local = local.get()?;
        let (link, leader) = (local.intra()?.link()?, local.group.check(leader, ERR_RANK)?);
        let met = match local.rank == leader {
            true => bridge
                .get()
                .and_then(|it| meet(&local.group, &it, other_leader, message::tag(tag)?)),
            false => Ok(Vec::new()),
        };
        // After an error the others hear of an empty group, and don't wait.
        let mut head = [met.as_ref().map_or(0, Vec::len), tag as usize];
        link.broadcast(&mut head, leader)?;
        let mut theirs = met.clone().unwrap_or_default();
        theirs.resize(head[0], 0);
        link.broadcast(&mut theirs, leader)?;
        local.give(
            Some(met.and_then(|_| Comm::joining(&local.group, &Group::of(theirs), head[1]))?),
            out,
        )
    }

    fn MPI_Intercomm_create_from_groups(
        ours: Handle<Group>,
        _leader: c_int,
        theirs: Handle<Group>,
        _other_leader: c_int,
        tag: Text,
        info: Handle<Info>,
        errhandler: Handle<Errhandler>,
        out: CommOut,
    ) -> Outcome {
        let (ours, theirs, errhandler, _) =
            (ours.get()?, theirs.get()?, errhandler.get()?, info.optional()?);
        if ours.size() == 0 || theirs.size() == 0 {
            return out.set(Handle::NULL);
        }
        out.set(Comm::joining(&ours, &theirs, tag.bytes()?)?.register(errhandler.into_owned()))
    }

    fn MPI_Intercomm_merge(comm: Handle<Comm>, is_high: c_int, out: CommOut) -> Outcome {
        let comm = comm.get()?;
        comm.give(comm.inter()?.link()?.split(0, (is_high != 0).into())?.map(Comm::over), out)
    }

    fn MPI_Comm_test_inter(comm: Handle<Comm>, flag: Out<c_int>) -> Outcome {
        flag.set(comm.get()?.is_inter().into())
    }

    fn MPI_Comm_remote_size(comm: Handle<Comm>, size: Out<c_int>) -> Outcome {
        size.set(comm.get()?.inter()?.peers.size() as c_int)
    }

    fn MPI_Comm_remote_group(comm: Handle<Comm>, group: Out<Handle<Group>>) -> Outcome {
        group.create(comm.get()?.inter()?.peers.clone())
    }
);
