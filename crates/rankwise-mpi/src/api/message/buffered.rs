//! The calls on the buffers of buffered sends.

use crate::comm::Comm;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::pointer::Out;
use crate::request::{Request, RequestOut};
use crate::send_buffer::{OF_PROCESS, finish};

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
        let out = out.checked()?;
        Request::give(None, OF_PROCESS.take_sends(), out)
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
        let comm = comm.get()?;
        let out = out.checked()?;
        let sends = comm.buffer.take_sends();
        Request::give(Some(comm), sends, out)
    }
);
