//! The calls that make communicators from old ones.

use std::ffi::c_int;
use std::sync::Arc;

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
use crate::pointer::Text;
use crate::request::{Request, RequestOut};
use crate::work::Work;

const RESOURCE_KEY: &[u8] = b"mpi_hw_resource_type";
const SHARED_MEMORY: &[u8] = b"mpi_shared_memory";

export!(
    fn MPI_Comm_dup(comm: Handle<Comm>, out: CommOut) -> Outcome {
        MPI_Comm_dup_with_info(comm, Handle::null(), out)
    }

    fn MPI_Comm_dup_with_info(comm: Handle<Comm>, info: Handle<Info>, out: CommOut) -> Outcome {
        let comm = comm.get()?;
        let out = out.cleared()?;
        let twin = comm.twin(info)?;
        comm.connect(&twin)?;
        if let Some(topology) = &twin.topology {
            comm.connect(&topology.neighbours)?;
        }
        comm.give(Some(twin), out)
    }

    fn MPI_Comm_idup(comm: Handle<Comm>, out: CommOut, request: RequestOut) -> Outcome {
        MPI_Comm_idup_with_info(comm, Handle::null(), out, request)
    }

    fn MPI_Comm_idup_with_info(
        comm: Handle<Comm>,
        info: Handle<Info>,
        out: CommOut,
        request: RequestOut,
    ) -> Outcome {
        let comm = comm.get()?;
        let request = request.checked()?;
        let out = out.cleared()?;
        comm.give(Some(comm.twin(info)?), out)?;
        let twin = out.get()?.get()?.into_owned();
        let neighbours = twin.topology.as_ref().map(|it| it.neighbours.clone());
        let start = |unlinked| Comm::start_connecting(Arc::clone(&comm), unlinked);
        let parts = [twin].into_iter().chain(neighbours).map(start).collect::<Outcome<_>>()?;
        Request::give(Some(comm), Work::All(parts), request)
    }

    fn MPI_Comm_split(comm: Handle<Comm>, colour: c_int, key: c_int, out: CommOut) -> Outcome {
        let comm = comm.get()?;
        ensure!(colour >= 0 || colour == UNDEFINED, ERR_ARG, "the colour is {colour}");
        comm.give(comm.split(colour.try_into().ok(), key)?, out)
    }

    fn MPI_Comm_split_type(
        comm: Handle<Comm>,
        kind: c_int,
        key: c_int,
        info: Handle<Info>,
        out: CommOut,
    ) -> Outcome {
        let comm = comm.get()?;
        let info = info.optional()?;
        let link = comm.link()?;
        let resource = info.as_ref().and_then(|it| it.get(RESOURCE_KEY));
        let is_known =
            kind == UNDEFINED || (COMM_TYPE_SHARED..=COMM_TYPE_RESOURCE_GUIDED).contains(&kind);
        ensure!(is_known, ERR_ARG, "{kind} is no type to split by");
        let is_by_host = match kind {
            COMM_TYPE_HW_GUIDED | COMM_TYPE_RESOURCE_GUIDED => {
                resource.as_deref() == Some(SHARED_MEMORY)
            }
            // It asks for parts that are smaller than the whole.
            COMM_TYPE_HW_UNGUIDED => link.topology().hosts().len() > 1,
            _ => kind == COMM_TYPE_SHARED,
        };
        if is_by_host
            && kind == COMM_TYPE_HW_UNGUIDED
            && let Some(info) = info
        {
            info.set(RESOURCE_KEY, SHARED_MEMORY);
        }
        let host = link.topology().host_of(link.rank());
        comm.give(comm.split(is_by_host.then_some(host), key)?, out)
    }

    /// Ranks of an intracommunicator may pass different groups, which don't overlap.
    fn MPI_Comm_create(comm: Handle<Comm>, group: Handle<Group>, out: CommOut) -> Outcome {
        let comm = comm.get()?;
        let group = group.get()?;
        let ranks = comm.group.ranks_of(&group)?;
        let own = group.own_rank();
        let colour = own.map(|_| if comm.is_inter() { 0 } else { ranks[0] });
        comm.give(comm.split(colour, own.unwrap_or(0) as c_int)?, out)
    }

    fn MPI_Comm_create_group(
        comm: Handle<Comm>,
        group: Handle<Group>,
        tag: c_int,
        out: CommOut,
    ) -> Outcome {
        let comm = comm.get()?;
        comm.give(comm.of_group(&*group.get()?, message::tag(tag)?)?, out)
    }

    fn MPI_Comm_create_from_group(
        group: Handle<Group>,
        tag: Text,
        info: Handle<Info>,
        errhandler: Handle<Errhandler>,
        out: CommOut,
    ) -> Outcome {
        with_given::<Comm>(errhandler, |errhandler| {
            let world = Handle::<Comm>::at(COMM_WORLD).get()?;
            info.optional()?;
            let made = world.of_group(&*group.get()?, tag.bytes()?)?;
            out.set(made.map_or(Handle::null(), |it| it.register(errhandler)))
        })
    }
);
