//! The calls that make and merge intercommunicators.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::CommOut;
use crate::abi::*;
use crate::api::errhandler::with_given;
use crate::api::message;
use crate::comm::Comm;
use crate::errhandler::Errhandler;
use crate::error::Outcome;
use crate::group::Group;
use crate::handle::Handle;
use crate::info::Info;
use crate::pointer::{Out, Text};

/// What the leaders tell their groups.
#[derive(Default)]
struct Agreement {
    remote: Vec<usize>,
    /// No other intercommunicator has it, whatever other threads make meanwhile.
    name: [usize; 2],
}

/// The leaders swap their groups, on a link of their own, where no receive of the program's can match.
fn meet(ours: &Group, bridge: &Comm, other_leader: c_int, tag: u32) -> Outcome<Agreement> {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    let own = bridge.link()?.rank();
    let peer = bridge.first_peer + bridge.peers.check(other_leader, ERR_RANK)?;
    ensure!(peer != own, ERR_GROUP, "the remote leader is the local one");
    let pair = bridge.link_among(&[own.min(peer), own.max(peer)], ("leaders", tag))?;
    let mut heads = [[ours.size(), MADE.fetch_add(1, Relaxed)]; 2];
    pair.all_gather_in_place(&mut heads)?;
    let sizes = heads.map(|[size, _]| size);
    let mut both = vec![0; sizes[0] + sizes[1]];
    pair.all_gather_v(&ours.members, &mut both, &sizes)?;
    let (first, second) = both.split_at(sizes[0]);
    let remote = if own < peer { second } else { first };
    Ok(Agreement { remote: remote.into(), name: [pair.job_ranks()[0], heads[0][1]] })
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
        let out = out.cleared()?;
        let link = local.intra()?.link()?;
        let leader = local.group.check(leader, ERR_RANK)?;
        let met = if local.rank == leader {
            bridge.get().and_then(|it| meet(&local.group, &it, other_leader, message::tag(tag)?))
        } else {
            Ok(Agreement::default())
        };
        // After an error the others hear of an empty group, and don't wait.
        let refusal = met.as_ref().err().cloned();
        let Agreement { mut remote, name } = met.unwrap_or_default();
        let mut head = [remote.len(), name[0], name[1]];
        link.broadcast(&mut head, leader)?;
        remote.resize(head[0], 0);
        link.broadcast(&mut remote, leader)?;
        refusal.map_or(Ok(()), Err)?;
        local.give(Some(Comm::joining(&local.group, &Group::of(remote), &head[1..])?), out)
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
        with_given::<Comm>(errhandler, |errhandler| {
            let ours = ours.get()?;
            let theirs = theirs.get()?;
            info.optional()?;
            if ours.size() == 0 || theirs.size() == 0 {
                return out.set(Handle::null());
            }
            out.set(Comm::joining(&ours, &theirs, tag.bytes()?)?.register(errhandler))
        })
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
