//! Communicators. An intercommunicator is one `rankwise` communicator over both of its groups.

mod create;
mod grid;
mod inter;
mod link;

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rankwise::Communicator;

use self::grid::Grid;
use self::link::Link;
pub(crate) use self::link::end_retired_links;
use crate::abi::*;
use crate::attribute::{Attributes, Name};
use crate::errhandler::Errhandler;
use crate::error::{Error, Outcome};
use crate::group::Group;
use crate::handle::{Handle, Object, object};
use crate::info::Info;
use crate::message::SendBuffer;
use crate::pointer::Out;
use crate::process;

pub(crate) struct Comm {
    pub(crate) handle: Handle<Comm>,
    /// In its own group.
    pub(crate) rank: usize,
    pub(crate) group: Arc<Group>,
    /// The group whose ranks its calls name: the remote one, or else its own.
    pub(crate) peers: Arc<Group>,
    /// Where they begin among the link's ranks.
    pub(crate) first_peer: usize,
    link: Link,
    pub(crate) grid: Option<Grid>,
    pub(crate) errhandler: Mutex<Arc<Errhandler>>,
    pub(crate) attributes: Attributes,
    pub(crate) name: Name,
    pub(crate) buffer: SendBuffer,
    /// How many [numbers](Self::next_number) it has given out.
    numbered: AtomicU32,
}

type CommOut = Out<Handle<Comm>>;

object!(Comm, "communicator", COMM_NULL, ERR_COMM, "MPI_Comm", predefined);

#[inline]
fn predefined(handle: usize) -> Option<&'static Arc<Comm>> {
    process::world().filter(|_| handle == COMM_WORLD)
}

impl Comm {
    /// An intracommunicator without a handle or a link.
    fn new(group: Arc<Group>, rank: usize) -> Self {
        let (link, attributes, name, buffer, numbered) = Default::default();
        Self {
            handle: Handle::NULL,
            rank,
            peers: group.clone(),
            group,
            first_peer: 0,
            link,
            grid: None,
            errhandler: Mutex::new(Errhandler::fatal()),
            attributes,
            name,
            buffer,
            numbered,
        }
    }

    fn over(link: Communicator) -> Self {
        let comm = Self::new(Group::of(link.job_ranks().iter().copied()), link.rank());
        Self { link: link.into(), ..comm }
    }

    pub(crate) fn predefined(handle: usize, name: &str, link: Communicator) -> Arc<Self> {
        Arc::new(Self { handle: Handle::at(handle), name: Name::new(name), ..Self::over(link) })
    }

    /// Gives it a handle and an error handler.
    fn register(self, errhandler: Arc<Errhandler>) -> Handle<Self> {
        let errhandler = Mutex::new(errhandler);
        Handle::at(
            Self::table()
                .insert(|it| Arc::new(Self { handle: Handle::at(it), errhandler, ..self })),
        )
    }

    /// Hands the program a communicator that was made from this one, if this rank is in any.
    fn give(&self, child: Option<Self>, out: CommOut) -> Outcome {
        out.set(child.map_or(Handle::NULL, |it| it.register(self.errhandler.lock().clone())))
    }

    /// Tells a collective call that goes by messages from the others.
    pub(crate) fn next_number(&self) -> u32 {
        self.numbered.fetch_add(1, Relaxed)
    }

    /// One that serves only for collectives on a new link among the same ranks. All of them call it.
    pub(crate) fn private_twin(&self) -> Outcome<Self> {
        let mut twin = Self::over(self.link()?.duplicate()?);
        twin.link.is_private = true;
        Ok(twin)
    }

    #[inline]
    pub(crate) fn link(&self) -> Outcome<&Communicator> {
        self.link.cell.get().ok_or_else(|| Error::new(ERR_COMM, "the duplication isn't complete"))
    }

    #[inline]
    pub(crate) fn is_inter(&self) -> bool {
        !Arc::ptr_eq(&self.group, &self.peers)
    }

    pub(crate) fn intra(&self) -> Outcome<&Self> {
        ensure!(!self.is_inter(), ERR_COMM, "it takes no intercommunicator");
        Ok(self)
    }

    fn inter(&self) -> Outcome<&Self> {
        ensure!(self.is_inter(), ERR_COMM, "it takes an intercommunicator");
        Ok(self)
    }
}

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
        let (a, b) = (first.get()?, second.get()?);
        // The constants rise with the difference.
        let worst = a.group.compare(&b.group).max(a.peers.compare(&b.peers));
        out.set(if first.0 == second.0 { IDENT } else { worst.max(CONGRUENT) })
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
        parent.set(Handle::NULL)
    }

    fn MPI_Comm_free(out: CommOut) -> Outcome {
        let comm = out.freeable()?;
        comm.attributes.clear(comm.handle.0).map_err(|error| error.on(Some(&comm)))?;
        out.free()
    }

    fn MPI_Comm_disconnect(out: CommOut) -> Outcome {
        let comm = out.freeable()?;
        comm.link()?.barrier().map_err(|error| Error::from(error).on(Some(&comm)))?;
        MPI_Comm_free(out)
    }
);
