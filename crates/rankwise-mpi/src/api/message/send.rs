//! Sends.

use std::ffi::c_int;

use rankwise::{Message, raw};

use crate::abi::*;
use crate::comm::Comm;
use crate::data::{Buffer, Bytes, Data, Values};
use crate::datatype::Datatype;
use crate::error::Outcome;
use crate::handle::{Handle, Held};
use crate::request::Task;
use crate::work::Work;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Standard,
    Synchronous,
    Buffered,
    /// From a copy, since a receive will replace the data.
    Copied,
}

pub(crate) struct Outgoing {
    comm: Held<Comm>,
    data: Data,
    /// A rank of the link, unless it is `MPI_PROC_NULL`.
    to: Option<usize>,
    tag: u32,
    mode: Mode,
}

impl Outgoing {
    #[inline(always)]
    pub(crate) fn new(
        comm: Held<Comm>,
        data: Data,
        to: c_int,
        tag: c_int,
        mode: Mode,
    ) -> Outcome<Self> {
        let to = if to == PROC_NULL {
            None
        } else {
            Some(comm.first_peer + comm.peers.check(to, ERR_RANK)?)
        };
        Ok(Self { comm, data, to, tag: super::tag(tag)?, mode })
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> Outcome<Bytes> {
        match self.mode {
            _ if self.to.is_none() => Ok(Bytes::NONE),
            Mode::Standard | Mode::Synchronous => self.data.contents(),
            Mode::Buffered | Mode::Copied => self.data.copied(),
        }
    }

    /// # Safety
    /// `bytes` are kept until the message has gone.
    #[inline(always)]
    pub(super) unsafe fn message(&self, bytes: &mut Bytes) -> Option<Message<'static>> {
        // SAFETY: see `Buffer`, and the caller keeps a copy.
        let message = unsafe { raw::send(bytes.span(), self.to?, self.tag) };
        Some(if self.mode == Mode::Synchronous { message.synchronous() } else { message })
    }

    pub(super) fn shift_tag(&mut self, by: u32) {
        self.tag = self.tag.wrapping_add(by);
    }

    #[inline(always)]
    pub(super) fn launch(&self, mut bytes: Bytes) -> Outcome<Work> {
        let link = self.comm.link()?;
        // SAFETY: the request keeps a copy.
        let request = unsafe { self.message(&mut bytes).map(|it| raw::start_message(link, it)) };
        let Some(request) = request else { return Ok(Work::NONE) };
        if let Some(copy) = bytes.into_copy() {
            request.keep(copy);
        }
        Ok(Work::of(request, None))
    }
}

impl Task for Outgoing {
    fn comm(&self) -> &Held<Comm> {
        &self.comm
    }

    #[inline(always)]
    fn run(&self) -> Outcome {
        if self.mode == Mode::Buffered && self.to.is_some() {
            return super::buffered::send(&self.comm, self.data.len(), || {
                self.launch(self.bytes()?)
            });
        }
        let mut bytes = self.bytes()?;
        // SAFETY: they outlive the call.
        if let Some(message) = unsafe { self.message(&mut bytes) } {
            self.comm.link()?.post(message)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn start(&self) -> Outcome<Work> {
        if self.mode == Mode::Buffered {
            return self.run().map(|()| Work::NONE);
        }
        self.launch(self.bytes()?)
    }
}

macro_rules! sends {
    ($($name:ident $nonblocking:ident $mode:ident;)*) => {
        export!($(
            #[form(send, $nonblocking)]
            fn $name<C>(
                buffer: Buffer, count: C, datatype: Handle<Datatype>,
                to: c_int, tag: c_int, comm: Handle<Comm>,
            ) -> Outcome<Outgoing> {
                Outgoing::new(comm.get()?, Data::new(buffer, count, datatype)?, to, tag, Mode::$mode)
            }
        )*);
    };
}

sends! {
    MPI_Send MPI_Isend Standard;
    MPI_Rsend MPI_Irsend Standard;
    MPI_Ssend MPI_Issend Synchronous;
    MPI_Bsend MPI_Ibsend Buffered;
}
