//! Receives.

use std::ffi::c_int;

use rankwise::{Message, raw};

use crate::abi::*;
use crate::comm::Comm;
use crate::data::{Buffer, Bytes, Data, Values};
use crate::datatype::Datatype;
use crate::error::Outcome;
use crate::handle::{Handle, Held};
use crate::pointer::Out;
use crate::request::{Request, RequestOut, Task};
use crate::status::{Completion, Status};
use crate::work::{Sequel, Work};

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

    /// # Safety
    /// `room` is kept until the receive is over.
    #[inline(always)]
    unsafe fn receive(self, room: &mut Bytes) -> Message<'static> {
        // SAFETY: see `Buffer`, and the caller keeps a copy.
        unsafe { raw::receive(room.span(), self.source, self.tag) }.dropping_excess()
    }
}

/// Has `begin` start a receive into `data`.
#[inline(always)]
pub(super) fn start(
    comm: &Comm,
    data: &Data,
    filter: Filter,
    begin: impl FnOnce(Message<'static>) -> raw::Request,
) -> Outcome<Work> {
    let mut room = data.room()?;
    // SAFETY: the work keeps a copy.
    let request = begin(unsafe { filter.receive(&mut room) });
    let sequel = room.into_copy().map(|copy| -> Sequel {
        let data = data.clone();
        Box::new(move |found| {
            data.unpack(&copy[..found.map_or(0, |it| it.count::<u8>())]);
            Ok(())
        })
    });
    Ok(Work::receive(request, comm.first_peer, sequel))
}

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

    /// # Safety
    /// `room` is kept until the receive is over.
    #[inline(always)]
    pub(super) unsafe fn message(&self, room: &mut Bytes) -> Option<Message<'static>> {
        // SAFETY: the contracts are the same.
        Some(unsafe { self.filter?.receive(room) })
    }

    pub(super) fn shift_tag(&mut self, by: u32) {
        if let Some(Filter { tag: Some(tag), .. }) = &mut self.filter {
            *tag = tag.wrapping_add(by);
        }
    }

    /// `next` gives the status of its message, if it has one.
    #[inline(always)]
    pub(super) fn store(
        &self,
        room: &Bytes,
        next: impl FnOnce() -> Option<rankwise::Status>,
    ) -> Status {
        let Some(found) = self.filter.and_then(|_| next()) else { return Status::OF_NO_PROCESS };
        if let Bytes::Copy(packed) = room {
            self.data.unpack(&packed[..found.count::<u8>()]);
        }
        Status::of(found, self.comm.first_peer)
    }

    #[inline(always)]
    fn receive(&self) -> Outcome<Completion> {
        let link = self.comm.link()?;
        let mut room = self.room()?;
        // SAFETY: it outlives the call.
        Ok(match unsafe { self.message(&mut room) }.map(|it| link.post(it)).transpose() {
            Ok(found) => Completion::of(self.store(&room, || found)),
            Err(error) => Completion::of_failed_receive(error, self.comm.first_peer),
        })
    }
}

impl Task for Incoming {
    fn comm(&self) -> &Held<Comm> {
        &self.comm
    }

    fn run(&self) -> Outcome {
        self.receive()?.outcome
    }

    #[inline(always)]
    fn start(&self) -> Outcome<Work> {
        let Some(filter) = self.filter else {
            return Ok(Work::Over(Completion::of(Status::OF_NO_PROCESS)));
        };
        let link = self.comm.link()?;
        // SAFETY: the message borrows nothing.
        start(&self.comm, &self.data, filter, |it| unsafe { raw::start_message(link, it) })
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
