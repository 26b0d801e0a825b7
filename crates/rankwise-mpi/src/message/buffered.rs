//! Buffered sends. The copies are on the heap: an attached buffer only bounds the size of each.

use parking_lot::Mutex;

use crate::abi::*;
use crate::comm::Comm;
use crate::error::{Error, Outcome};
use crate::export::Count;
use crate::handle::Handle;
use crate::pointer::Out;
use crate::request::{All, Request, RequestOut, Work};

static OF_PROCESS: SendBuffer = SendBuffer(Mutex::new(None));

#[derive(Default)]
pub(crate) struct SendBuffer(Mutex<Option<Attached>>);

struct Attached {
    address: usize,
    size: usize,
    /// Those that may be under way.
    sends: Vec<Box<dyn Work>>,
}

/// Has `launch` start a send of `len` bytes, if there is room for it.
pub(super) fn send(
    comm: &Comm,
    len: usize,
    launch: impl FnOnce() -> Outcome<Box<dyn Work>>,
) -> Outcome {
    let mut buffers = [&comm.buffer, &OF_PROCESS].into_iter().map(|it| it.0.lock());
    let mut buffer = buffers.find(|it| it.is_some());
    let Attached { address, size, sends } =
        buffer.as_mut().and_then(|it| it.as_mut()).ok_or_else(none_attached)?;
    sends.extract_if(.., |it| it.is_over()).try_for_each(|it| it.release().outcome)?;
    // The others don't count: one may have been received, and not yet be known to be over.
    let fits = *address == BUFFER_AUTOMATIC || len <= *size;
    ensure!(fits, ERR_BUFFER, "the message has {len} bytes, but the attached buffer has {size}");
    launch().map(|work| sends.push(work))
}

fn none_attached() -> Error {
    Error::new(ERR_BUFFER, "no buffer is attached")
}

impl SendBuffer {
    fn attach(&self, address: usize, size: impl Count) -> Outcome {
        let (size, mut buffer) =
            (if address == BUFFER_AUTOMATIC { 0 } else { size.count()? }, self.0.lock());
        ensure!(buffer.is_none(), ERR_BUFFER, "a buffer is attached already");
        *buffer = Some(Attached { address, size, sends: Vec::new() });
        Ok(())
    }

    /// Without a buffer it gives a null one, on which programs rely to swap theirs in.
    fn detach<C: Count>(&self, address: Out<usize>, size: Out<C>) -> Outcome {
        finish(self.take_sends())?;
        let (found, len) = self.0.lock().take().map_or((0, 0), |it| (it.address, it.size));
        address.set(found).and(size.set(C::or_undefined(len)))
    }

    fn take_sends(&self) -> Box<All> {
        Box::new(All(self.0.lock().iter_mut().flat_map(|it| it.sends.drain(..)).collect()))
    }
}

fn finish(sends: Box<All>) -> Outcome {
    sends.settle();
    sends.release().outcome
}

export!(
    fn MPI_Buffer_attach<C>(address: usize, size: C) -> Outcome {
        OF_PROCESS.attach(address, size)
    }

    fn MPI_Buffer_detach<C>(address: Out<usize>, size: Out<C>) -> Outcome {
        OF_PROCESS.detach(address, size)
    }

    fn MPI_Buffer_flush() -> Outcome {
        finish(OF_PROCESS.take_sends())
    }

    fn MPI_Buffer_iflush(out: RequestOut) -> Outcome {
        out.checked()?.create(Request::of(None, OF_PROCESS.take_sends()))
    }

    fn MPI_Comm_attach_buffer<C>(comm: Handle<Comm>, address: usize, size: C) -> Outcome {
        comm.get()?.buffer.attach(address, size)
    }

    fn MPI_Comm_detach_buffer<C>(comm: Handle<Comm>, address: Out<usize>, size: Out<C>) -> Outcome {
        comm.get()?.buffer.detach(address, size)
    }

    fn MPI_Comm_flush_buffer(comm: Handle<Comm>) -> Outcome {
        finish(comm.get()?.buffer.take_sends())
    }

    fn MPI_Comm_iflush_buffer(comm: Handle<Comm>, out: RequestOut) -> Outcome {
        let (comm, out) = (comm.get()?.into_owned(), out.checked()?);
        let sends = comm.buffer.take_sends();
        out.create(Request::of(Some(comm), sends))
    }
);
