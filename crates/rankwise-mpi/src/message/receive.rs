//! Receives.

use std::ffi::c_int;
use std::sync::Arc;

use rankwise::{CallError, Message, Operation};

use crate::abi::*;
use crate::comm::Comm;
use crate::data::{Buffer, Bytes, Data, Values};
use crate::datatype::Datatype;
use crate::error::Outcome;
use crate::handle::{Handle, Held};
use crate::pointer::Out;
use crate::request::{Completion, Request, RequestOut, Task, Work, underway};
use crate::status::Status;

/// Which messages a receive or a probe takes. The source is a rank of the link.
#[derive(Clone, Copy)]
pub(super) struct Filter {
    pub(super) source: Option<usize>,
    pub(super) tag: Option<u32>,
}

impl Filter {
    /// `MPI_PROC_NULL` has none.
    #[inline(always)]
    pub(super) fn new(comm: &Comm, source: c_int, tag: c_int) -> Outcome<Option<Self>> {
        let tag = if tag == ANY_TAG { None } else { Some(super::tag(tag)?) };
        Ok(match source {
            PROC_NULL => None,
            ANY_SOURCE => Some(Self { source: None, tag }),
            _ => Some(Self {
                source: Some(comm.first_peer + comm.peers.check(source, ERR_RANK)?),
                tag,
            }),
        })
    }
}

impl Comm {
    #[inline(always)]
    pub(super) fn status(&self, found: rankwise::Status) -> Status {
        Status::new(
            (found.source() - self.first_peer) as c_int,
            found.tag() as c_int,
            found.count::<u8>(),
        )
    }

    #[cold]
    pub(super) fn receive_failed(&self, error: rankwise::Error) -> Completion {
        let cause =
            if let rankwise::Error::Message { cause, .. } = &error { Some(cause) } else { None };
        let status = match cause {
            Some(CallError::Cancelled) => return Completion::of(Status::CANCELLED),
            Some(&CallError::TooLong { peer, tag, .. }) => {
                Status::new((peer - self.first_peer) as c_int, tag as c_int, 0)
            }
            _ => Status::EMPTY,
        };
        Completion { status, outcome: Err(error.into()) }
    }
}

#[derive(Clone)]
pub(crate) struct Incoming {
    comm: Held<Comm>,
    data: Data,
    filter: Option<Filter>,
}

impl Incoming {
    #[inline(always)]
    pub(crate) fn new(comm: Held<Comm>, data: Data, source: c_int, tag: c_int) -> Outcome<Self> {
        Ok(Self { filter: Filter::new(&comm, source, tag)?, comm, data })
    }

    #[inline(always)]
    pub(super) fn room(&self) -> Outcome<Bytes> {
        self.data.room()
    }

    #[inline(always)]
    pub(super) fn message<'a>(&self, room: &'a mut [u8]) -> Option<Message<'a>> {
        self.filter.map(|it| Message::receive(room, it.source, it.tag).dropping_excess())
    }

    pub(super) fn shift_tag(&mut self, by: u32) {
        self.filter.iter_mut().for_each(|it| it.tag = it.tag.map(|tag| tag.wrapping_add(by)));
    }

    /// `next` gives the status of its message, if it has one.
    #[inline(always)]
    pub(super) fn store(
        &self,
        room: &Bytes,
        next: impl FnOnce() -> Option<rankwise::Status>,
    ) -> Status {
        let Some(found) = self.filter.and_then(|_| next()) else { return Status::OF_NO_PROCESS };
        self.data.store(room, found.count::<u8>());
        self.comm.status(found)
    }

    #[inline(always)]
    fn receive(&self) -> Outcome<Completion> {
        let (link, mut room) = (self.comm.link()?, self.room()?);
        Ok(match self.message(&mut room).map(|it| link.post(it)).transpose() {
            Ok(found) => Completion::of(self.store(&room, || found)),
            Err(error) => self.comm.receive_failed(error),
        })
    }
}

impl Task for Incoming {
    fn comm(&self) -> &Arc<Comm> {
        &self.comm
    }

    fn run(&self) -> Outcome {
        self.receive()?.outcome
    }

    fn start(self: Arc<Self>) -> Outcome<Box<dyn Work>> {
        let Some(Filter { source, tag }) = self.filter else {
            return Ok(Box::new(Completion::of(Status::OF_NO_PROCESS)));
        };
        let request = self
            .comm
            .link()?
            .start(Operation::receive(self.room()?, source, tag).dropping_excess());
        Ok(underway(request, move |outcome| match outcome {
            Ok(done) => Completion::of(self.store(done.buffers(), || done.status())),
            Err(error) => self.comm.receive_failed(error),
        }))
    }
}

export!(
    fn MPI_Recv<C>(
        buffer: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        source: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        status: Out<Status>,
    ) -> Outcome {
        Incoming::new(comm.get()?, Data::new(buffer, count, datatype)?, source, tag)?
            .receive()?
            .report(status)
    }

    fn MPI_Irecv<C>(
        buffer: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        source: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        out: RequestOut,
    ) -> Outcome {
        Request::started(
            Incoming::new(comm.get()?, Data::new(buffer, count, datatype)?, source, tag)?,
            out,
        )
    }

    fn MPI_Recv_init<C>(
        buffer: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        source: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        out: RequestOut,
    ) -> Outcome {
        Request::persistent(
            Incoming::new(comm.get()?, Data::new(buffer, count, datatype)?, source, tag)?,
            out,
        )
    }
);
