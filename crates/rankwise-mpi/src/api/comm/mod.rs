//! The calls on communicators.

mod create;
mod graph;
mod grid;
mod inter;

use std::ffi::c_int;

use crate::abi::*;
use crate::comm::Comm;
use crate::error::{Error, Outcome};
use crate::group::Group;
use crate::handle::Handle;
use crate::info::Info;
use crate::pointer::Out;

type CommOut = Out<Handle<Comm>>;

export!(
    fn MPI_Comm_rank(comm: Handle<Comm>, rank: Out<c_int>) -> Outcome {
        rank.set(comm.get()?.rank as c_int)
    }

    fn MPI_Comm_size(comm: Handle<Comm>, size: Out<c_int>) -> Outcome {
        size.set(comm.get()?.group.size() as c_int)
    }

    fn MPI_Comm_group(comm: Handle<Comm>, group: Out<Handle<Group>>) -> Outcome {
        group.create(comm.get()?.group.clone())
    }

    fn MPI_Comm_compare(first: Handle<Comm>, second: Handle<Comm>, out: Out<c_int>) -> Outcome {
        let a = first.get()?;
        let b = second.get()?;
        // The constants rise with the difference.
        let worst = a.group.compare(&b.group).max(a.peers.compare(&b.peers));
        out.set(if first.number() == second.number() { IDENT } else { worst.max(CONGRUENT) })
    }

    /// No hint is used.
    fn MPI_Comm_set_info(comm: Handle<Comm>, info: Handle<Info>) -> Outcome {
        comm.get().and(info.optional().map(drop))
    }

    fn MPI_Comm_get_info(comm: Handle<Comm>, info: Out<Handle<Info>>) -> Outcome {
        comm.get().and_then(|_| info.create(Info::default()))
    }

    /// No process here was spawned.
    fn MPI_Comm_get_parent(parent: CommOut) -> Outcome {
        parent.set(Handle::null())
    }

    fn MPI_Comm_free(out: CommOut) -> Outcome {
        let comm = out.freeable()?;
        comm.attributes.clear(comm.handle.number()).map_err(|error| error.on(Some(&comm)))?;
        out.free()
    }

    fn MPI_Comm_disconnect(out: CommOut) -> Outcome {
        let comm = out.freeable()?;
        comm.link()?.barrier().map_err(|error| Error::from(error).on(Some(&comm)))?;
        MPI_Comm_free(out)
    }
);
