//! Asking about the library and a communicator, and ending one.

use std::ffi::c_int;

use crate::abi::*;
use crate::comm::Comm;
use crate::error::{self, Error, Result, required};
use crate::export::{export, symbols};
use crate::hold::Recovery;

export!(
    fn ncclGetVersion(version: Out<c_int>) -> Result {
        answer("version", version, NCCL_VERSION_CODE)
    }

    fn ncclCommCount(comm: ncclComm_t, count: Out<c_int>) -> Result {
        answer("count", count, Comm::of(comm)?.ready()?.size() as c_int)
    }

    fn ncclCommUserRank(comm: ncclComm_t, rank: Out<c_int>) -> Result {
        answer("rank", rank, Comm::of(comm)?.ready()?.rank() as c_int)
    }

    fn ncclCommCuDevice(comm: ncclComm_t, device: Out<c_int>) -> Result {
        answer("device", device, Comm::of(comm)?.gpu.context().ordinal() as c_int)
    }

    fn ncclCommGetAsyncError(comm: ncclComm_t, asyncError: Out<ncclResult_t>) -> Result {
        let state = Comm::of(comm)?.state();
        let code = state.map_or_else(|it| it.record("ncclCommGetAsyncError"), |()| ncclSuccess);
        answer("asyncError", asyncError, code)
    }

    /// It is of NCCL 2.29, and XLA asks it whatever the version.
    fn ncclCommQueryProperties(comm: ncclComm_t, props: *mut ncclCommProperties_t) -> Result {
        let comm = Comm::of(comm)?;
        let inner = comm.ready()?;
        // SAFETY: the program vouches for it.
        let head = &required("props", unsafe { props.as_ref() })?.head;
        let rest = head.size.checked_sub(size_of::<ncclCommProperties_t>());
        let Some(rest) = rest.filter(|_| head.magic == CONFIG_MAGIC) else {
            return Err(Error::argument("props", "is not from NCCL_COMM_PROPERTIES_INITIALIZER"));
        };
        // SAFETY: it has that size. Zeros say that a feature is missing.
        let props = unsafe {
            props.add(1).cast::<u8>().write_bytes(0, rest);
            &mut *props
        };
        (props.rank, props.nRanks) = (inner.rank() as c_int, inner.size() as c_int);
        (props.cudaDev, props.nvmlDev) = (comm.gpu.context().ordinal() as c_int, -1);
        Ok(())
    }

    fn ncclCommFinalize(comm: ncclComm_t) -> Result {
        if comm.is_null() {
            return Ok(());
        }
        let _recovery = Comm::of(comm)?.has_fault().then(Recovery::begin);
        Comm::of(comm)?.close()
    }

    fn ncclCommDestroy(comm: ncclComm_t) -> Result {
        if comm.is_null() {
            return Ok(());
        }
        let _recovery = Comm::of(comm)?.has_fault().then(Recovery::begin);
        // Its handle stays meanwhile, so that another thread can abort the wait.
        let own = Comm::of(comm)?;
        let closed = own.close().inspect_err(|_| own.abort());
        _ = Comm::remove(comm);
        closed
    }

    fn ncclCommAbort(comm: ncclComm_t) -> Result {
        if !comm.is_null() {
            let _recovery = Recovery::begin();
            Comm::remove(comm)?.abort();
        }
        Ok(())
    }
);

symbols!(ncclGetErrorString(result: ncclResult_t) -> Text { error::meaning(result).as_ptr() });
symbols!(ncclGetLastError(_comm: ncclComm_t) -> Text { error::last() });

fn answer(name: &str, place: Out<c_int>, value: c_int) -> Result {
    required(name, place)?.write(value);
    Ok(())
}
