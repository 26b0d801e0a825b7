//! Sends.

use std::ffi::c_int;
use std::sync::Arc;

use rankwise::{Message, Operation};

use super::buffered;
use crate::abi::*;
use crate::comm::Comm;
use crate::data::{Buffer, Bytes, Data, Values};
use crate::datatype::Datatype;
use crate::error::Outcome;
use crate::handle::{Handle, Held};
use crate::request::{Completion, Task, Work, underway};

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

    #[inline(always)]
    pub(super) fn message<'a>(&self, bytes: &'a [u8]) -> Option<Message<'a>> {
        let message = Message::send(bytes, self.to?, self.tag);
        Some(if self.mode == Mode::Synchronous { message.synchronous() } else { message })
    }

    pub(super) fn shift_tag(&mut self, by: u32) {
        self.tag = self.tag.wrapping_add(by);
    }

    pub(super) fn launch(&self, bytes: Bytes) -> Outcome<Box<dyn Work>> {
        let Some(to) = self.to else { return Ok(Box::new(Completion::EMPTY)) };
        let send = Operation::send(bytes, to, self.tag);
        let send = if self.mode == Mode::Synchronous { send.synchronous() } else { send };
        Ok(underway(self.comm.link()?.start(send), |it| it.map(drop).map_err(Into::into).into()))
    }
}

impl Task for Outgoing {
    fn comm(&self) -> &Arc<Comm> {
        &self.comm
    }

    #[inline(always)]
    fn run(&self) -> Outcome {
        if self.mode == Mode::Buffered && self.to.is_some() {
            return buffered::send(&self.comm, self.data.len(), || self.launch(self.bytes()?));
        }
        if let Some(message) = self.message(&self.bytes()?) {
            self.comm.link()?.post(message)?;
        }
        Ok(())
    }

    fn start(self: Arc<Self>) -> Outcome<Box<dyn Work>> {
        if self.mode == Mode::Buffered {
            return self.run().map(|()| Box::new(Completion::EMPTY) as _);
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
