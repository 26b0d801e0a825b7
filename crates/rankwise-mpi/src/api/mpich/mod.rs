//! What only MPICH's interface has.

mod bindings;
mod removed;

use std::ffi::c_int;

use super::tools;
use crate::abi::*;
use crate::comm::Comm;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::pointer::Out;
use crate::request::RequestHandle;

#[unsafe(export_name = "MPI_UNWEIGHTED")]
static NO_WEIGHTS: usize = UNWEIGHTED;
#[unsafe(no_mangle)]
static MPI_WEIGHTS_EMPTY: usize = WEIGHTS_EMPTY;
#[unsafe(no_mangle)]
static MPI_T_PVAR_ALL_HANDLES: usize = tools::ALL_HANDLES;

/// `MPI_COMM_DUP_FN` and its like.
#[unsafe(no_mangle)]
extern "C" fn MPIR_Dup_fn(
    _owner: Word,
    _key: c_int,
    _state: usize,
    value: usize,
    copy: Out<usize>,
    flag: Out<c_int>,
) -> c_int {
    copy.set(value).and(flag.set(1)).map_or(ERR_ARG, |()| SUCCESS)
}

// Buffers are in host memory.
symbols!("MPIX_Query_cuda_support", () -> c_int { 0 });
symbols!("MPIX_Query_hip_support", () -> c_int { 0 });
symbols!("MPIX_Query_ze_support", () -> c_int { 0 });
// There is always a progress thread.
symbols!("MPIX_Start_progress_thread", () -> c_int { SUCCESS });
symbols!("MPIX_Stop_progress_thread", () -> c_int { SUCCESS });
symbols!("MPIX_Stream_progress", () -> c_int { SUCCESS });

symbols!("MPIX_Request_is_complete", (request: RequestHandle) -> c_int {
    let slot = request.optional().ok().flatten();
    slot.is_none_or(|it| it.value.read_recursive().work.as_ref().is_none_or(|it| it.is_over())).into()
});

export!(
    fn MPIX_GPU_query_support(_kind: c_int, flag: Out<c_int>) -> Outcome {
        flag.set(0)
    }

    fn MPIX_Comm_test_threadcomm(comm: Handle<Comm>, flag: Out<c_int>) -> Outcome {
        comm.get().and_then(|_| flag.set(0))
    }
);
