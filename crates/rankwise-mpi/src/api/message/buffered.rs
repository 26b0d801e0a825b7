//! The calls on the buffers of buffered sends.

use crate::comm::Comm;
use crate::error::Outcome;
use crate::handle::{Handle, Object};
use crate::pointer::Out;
use crate::request::{Request, RequestOut};
use crate::send_buffer::OF_PROCESS;
use crate::session::Session;
use crate::work::Work;

/// Has `launch` start a send of `len` bytes, with the first buffer that is attached: the
/// communicator's, the process's, or any session's.
pub(super) fn send(comm: &Comm, len: usize, launch: impl FnOnce() -> Outcome<Work>) -> Outcome {
    if let Some(buffer) = [&comm.buffer, &OF_PROCESS].into_iter().find(|it| it.is_attached()) {
        return buffer.send(len, launch);
    }
    let session = Session::table().find_any(|it| it.buffer.is_attached());
    session.as_ref().map_or(&OF_PROCESS, |it| &it.buffer).send(len, launch)
}

macro_rules! buffers {
    ($(
        ($($owner:ident: $type:ty)?) => $buffer:expr, $comm:expr,
        $attach:ident $detach:ident $flush:ident $start_flush:ident;
    )*) => {$(export!(
        fn $attach<C>($($owner: $type,)? address: usize, size: C) -> Outcome {
            $buffer.attach(address, size)
        }

        fn $detach<C>($($owner: $type,)? address: Out<usize>, size: Out<C>) -> Outcome {
            $buffer.detach(address, size)
        }

        fn $flush($($owner: $type)?) -> Outcome {
            $buffer.flush()
        }

        fn $start_flush($($owner: $type,)? out: RequestOut) -> Outcome {
            let out = out.checked()?;
            Request::give($comm, $buffer.take_sends(), out)
        }
    );)*};
}

buffers! {
    () => OF_PROCESS, None, MPI_Buffer_attach MPI_Buffer_detach MPI_Buffer_flush MPI_Buffer_iflush;
    (comm: Handle<Comm>) => comm.get()?.buffer, Some(comm.get()?),
        MPI_Comm_attach_buffer MPI_Comm_detach_buffer MPI_Comm_flush_buffer MPI_Comm_iflush_buffer;
    (session: Handle<Session>) => session.get()?.buffer, None,
        MPI_Session_attach_buffer MPI_Session_detach_buffer MPI_Session_flush_buffer
        MPI_Session_iflush_buffer;
}
