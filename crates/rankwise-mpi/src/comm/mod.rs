//! Communicators. An intercommunicator is one `rankwise` communicator over both of its groups.

mod create;
mod grid;
mod inter;
mod link;
mod topology;
mod world;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rankwise::{Communicator, Op};

pub(crate) use self::grid::{Axis, Grid};
use self::link::Link;
pub(crate) use self::topology::{Adjacency, Layout, Topology};
pub(crate) use self::world::{drop_world, set_world, world};
use crate::abi::*;
use crate::attribute::{Attributes, Name};
use crate::errhandler::Errhandler;
use crate::error::{Error, Outcome, Recipient};
use crate::group::Group;
use crate::handle::{Handle, Object, object};
use crate::pointer::Out;
use crate::send_buffer::SendBuffer;
use crate::status::Completion;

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
    pub(crate) topology: Option<Topology>,
    pub(crate) errhandler: Mutex<Arc<Errhandler>>,
    pub(crate) attributes: Attributes,
    pub(crate) name: Name,
    pub(crate) buffer: SendBuffer,
    /// How many [numbers](Self::next_number) it has given out.
    numbered: AtomicU32,
}

object!(Comm, "communicator", COMM_NULL, ERR_COMM, predefined);

#[inline]
fn predefined(handle: usize) -> Option<&'static Arc<Comm>> {
    world().filter(|_| handle == COMM_WORLD)
}

impl Comm {
    /// An intracommunicator without a handle or a link.
    fn new(group: Arc<Group>, rank: usize) -> Self {
        Self {
            handle: Handle::null(),
            rank,
            peers: group.clone(),
            group,
            first_peer: 0,
            link: Link::default(),
            topology: None,
            errhandler: Mutex::new(Errhandler::initial()),
            attributes: Attributes::default(),
            name: Name::default(),
            buffer: SendBuffer::default(),
            numbered: AtomicU32::new(0),
        }
    }

    pub(crate) fn over(link: Communicator) -> Self {
        let comm = Self::new(Group::of(link.job_ranks().iter().copied()), link.rank());
        Self { link: Link::of(link), ..comm }
    }

    pub(crate) fn predefined(handle: usize, name: &str, link: Communicator) -> Arc<Self> {
        Arc::new(Self { handle: Handle::at(handle), name: Name::new(name), ..Self::over(link) })
    }

    /// Gives it a handle and an error handler.
    pub(crate) fn register(self, errhandler: Arc<Errhandler>) -> Handle<Self> {
        let errhandler = Mutex::new(errhandler);
        Handle::at(
            Self::table()
                .insert(|it| Arc::new(Self { handle: Handle::at(it), errhandler, ..self })),
        )
    }

    /// Hands the program a communicator that was made from this one, if this rank is in any.
    pub(crate) fn give(&self, child: Option<Self>, out: Out<Handle<Self>>) -> Outcome {
        out.set(child.map_or(Handle::null(), |it| it.register(self.errhandler.lock().clone())))
    }

    pub(crate) fn recipient(&self) -> Recipient {
        Recipient { owner: self.handle.number(), handler: self.errhandler.lock().clone() }
    }

    /// Tells a collective call that goes by messages from the others.
    pub(crate) fn next_number(&self) -> u32 {
        self.numbered.fetch_add(1, Relaxed)
    }

    /// One that serves only for collectives on a new link among the same ranks. All of them call it.
    pub(crate) fn private_twin(&self) -> Outcome<Self> {
        Ok(Self::over(self.link()?.duplicate()?))
    }

    /// Gives all its ranks the error of the first that has one.
    pub(crate) fn agree<T>(&self, outcome: Outcome<T>) -> Outcome<T> {
        let link = self.link()?;
        let mut first = [if outcome.is_ok() { u64::MAX } else { self.rank as u64 }];
        link.all_reduce(&mut first, Op::Min)?;
        let [culprit] = first;
        if culprit == u64::MAX {
            return outcome;
        }
        let own = outcome.err();
        let mut class = [own.as_ref().map_or(SUCCESS, |it| it.0.code)];
        let mut text =
            own.as_ref().and_then(|it| it.0.text.clone()).unwrap_or_default().into_bytes();
        text.resize(MAX_ERROR_STRING, b' ');
        link.broadcast(&mut class, culprit as usize)?;
        link.broadcast(&mut text, culprit as usize)?;
        let text = String::from_utf8_lossy(text.trim_ascii_end());
        Err(own.unwrap_or_else(|| Error::new(class[0], format!("on rank {culprit}, {text}"))))
    }

    #[inline]
    pub(crate) fn link(&self) -> Outcome<&Communicator> {
        self.link.get().ok_or_else(|| Error::new(ERR_COMM, "the duplication isn't complete"))
    }

    #[inline]
    pub(crate) fn is_inter(&self) -> bool {
        !Arc::ptr_eq(&self.group, &self.peers)
    }

    pub(crate) fn intra(&self) -> Outcome<&Self> {
        ensure!(!self.is_inter(), ERR_COMM, "it takes no intercommunicator");
        Ok(self)
    }

    pub(crate) fn inter(&self) -> Outcome<&Self> {
        ensure!(self.is_inter(), ERR_COMM, "it takes an intercommunicator");
        Ok(self)
    }
}

impl Error {
    /// Has it go to the handler of `comm`.
    #[cold]
    pub(crate) fn on(mut self, comm: Option<&Arc<Comm>>) -> Self {
        self.0.recipient = comm.map(|it| it.recipient());
        self
    }
}

impl Completion {
    /// Has any error go to the handler of `comm`.
    #[inline(always)]
    pub(crate) fn on(self, comm: Option<&Arc<Comm>>) -> Self {
        Self { outcome: self.outcome.map_err(|error| error.on(comm)), ..self }
    }
}
