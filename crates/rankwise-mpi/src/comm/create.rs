//! New communicators from old ones.

use std::ffi::c_int;
use std::hash::{BuildHasher, Hash};

use rankwise::Communicator;
use rustc_hash::FxBuildHasher;

use super::{Comm, CommOut};
use crate::abi::*;
use crate::errhandler::Errhandler;
use crate::error::Outcome;
use crate::group::Group;
use crate::handle::Handle;
use crate::info::Info;
use crate::pointer::Text;
use crate::request::{Request, RequestOut, aside};

const RESOURCE_KEY: &[u8] = b"mpi_hw_resource_type";
const SHARED_MEMORY: &[u8] = b"mpi_shared_memory";

impl Comm {
    /// Each part keeps its side of an intercommunicator, and one that lacks a side is none.
    pub(super) fn split(&self, colour: Option<usize>, key: c_int) -> Outcome<Option<Self>> {
        let is_second_side = self.is_inter() && self.first_peer == 0;
        let link =
            self.link()?.split(colour, (i64::from(is_second_side) << 32) + i64::from(key))?;
        Ok(link.and_then(|it| {
            if self.is_inter() { Self::between(it, &self.group) } else { Some(Self::over(it)) }
        }))
    }

    /// The link of some of its link's ranks, which alone call it. `tag` tells calls apart.
    pub(super) fn link_among(&self, ranks: &[usize], tag: impl Hash) -> Outcome<Communicator> {
        Ok(self.link()?.tagged_subgroup(ranks, FxBuildHasher.hash_one(tag))?)
    }

    /// Hands the program a duplicate that still lacks its links.
    fn give_twin(&self, info: Handle<Info>, out: CommOut) -> Outcome {
        info.optional()?;
        let twin = Self {
            peers: self.peers.clone(),
            first_peer: self.first_peer,
            grid: self.grid.as_ref().map(|grid| grid.unlinked()),
            ..Self::new(self.group.clone(), self.rank)
        };
        self.attributes.copy_to(self.handle.0, &twin.attributes)?;
        self.give(Some(twin), out.checked()?)
    }

    /// Gives it each link that it lacks.
    pub(super) fn connect(&self, mut make: impl FnMut() -> Outcome<Communicator>) -> Outcome {
        let links = [&self.link].into_iter().chain(self.grid.iter().map(|it| &it.neighbours.link));
        links
            .map(|link| &link.cell)
            .filter(|cell| cell.get().is_none())
            .try_for_each(|cell| make().map(|it| _ = cell.set(it)))
    }

    fn of_group(&self, group: &Group, tag: impl Hash) -> Outcome<Option<Self>> {
        let ranks = self.intra()?.group.ranks_of(group)?;
        group.own_rank().map(|_| self.link_among(&ranks, tag).map(Self::over)).transpose()
    }
}

export!(
    fn MPI_Comm_dup(comm: Handle<Comm>, out: CommOut) -> Outcome {
        MPI_Comm_dup_with_info(comm, Handle::NULL, out)
    }

    fn MPI_Comm_dup_with_info(comm: Handle<Comm>, info: Handle<Info>, out: CommOut) -> Outcome {
        let comm = comm.get()?;
        comm.give_twin(info, out)?;
        out.get()?.get()?.connect(|| Ok(comm.link()?.duplicate()?))
    }

    fn MPI_Comm_idup(comm: Handle<Comm>, out: CommOut, request: RequestOut) -> Outcome {
        MPI_Comm_idup_with_info(comm, Handle::NULL, out, request)
    }

    /// It goes by messages, and so has no place among the collective calls that follow it.
    fn MPI_Comm_idup_with_info(
        comm: Handle<Comm>,
        info: Handle<Info>,
        out: CommOut,
        request: RequestOut,
    ) -> Outcome {
        let (comm, request) = (comm.get()?.into_owned(), request.checked()?);
        let ranks = Vec::from_iter(0..comm.link()?.size());
        comm.give_twin(info, out)?;
        let (parent, twin) = (comm.clone(), out.get()?.get()?);
        let tag = ("idup", comm.next_number());
        let work = aside(move || twin.connect(|| parent.link_among(&ranks, tag)))?;
        request.create(Request::of(Some(comm), work))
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
        let (comm, info) = (comm.get()?, info.optional()?);
        let (link, resource) = (comm.link()?, info.as_ref().and_then(|it| it.get(RESOURCE_KEY)));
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
        if let (Some(info), true) = (info, is_by_host && kind == COMM_TYPE_HW_UNGUIDED) {
            info.set(RESOURCE_KEY, SHARED_MEMORY);
        }
        comm.give(comm.split(is_by_host.then(|| link.topology().host_of(link.rank())), key)?, out)
    }

    /// Ranks of an intracommunicator may pass different groups, which don't overlap.
    fn MPI_Comm_create(comm: Handle<Comm>, group: Handle<Group>, out: CommOut) -> Outcome {
        let (comm, group) = (comm.get()?, group.get()?);
        let (ranks, own) = (comm.group.ranks_of(&group)?, group.own_rank());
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
        comm.give(comm.of_group(&*group.get()?, crate::message::tag(tag)?)?, out)
    }

    fn MPI_Comm_create_from_group(
        group: Handle<Group>,
        tag: Text,
        info: Handle<Info>,
        errhandler: Handle<Errhandler>,
        out: CommOut,
    ) -> Outcome {
        let (world, errhandler, _) =
            (Handle::<Comm>::at(COMM_WORLD).get()?, errhandler.get()?, info.optional()?);
        let made = world.of_group(&*group.get()?, tag.bytes()?)?;
        out.set(made.map_or(Handle::NULL, |it| it.register(errhandler.into_owned())))
    }
);
