//! The start and the end of MPI in a process.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;

use crate::abi::*;
use crate::comm::Comm;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::pointer::Out;
use crate::process::{IS_FINALIZED, START, Start};
use crate::{abort, job};

fn start(level: c_int) -> Outcome {
    ensure!(START.get().is_none(), ERR_OTHER, "MPI has been started before");
    job::enter()?;
    START.get_or_init(|| Start { main_thread: thread::current().id(), thread_level: level });
    Ok(())
}

fn started() -> Outcome<&'static Start> {
    let start = START.get().filter(|_| !IS_FINALIZED.load(Acquire));
    start.ok_or_else(|| Error::new(ERR_OTHER, "it comes before MPI_Init or after MPI_Finalize"))
}

export!(
    fn MPI_Init(_argc: usize, _argv: usize) -> Outcome {
        start(THREAD_SINGLE)
    }

    fn MPI_Init_thread(_argc: usize, _argv: usize, level: c_int, provided: Out<c_int>) -> Outcome {
        let levels = [THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE];
        ensure!(levels.contains(&level), ERR_ARG, "{level} is no level of thread support");
        provided.set(level).and_then(|()| start(level))
    }

    fn MPI_Finalize() -> Outcome {
        started()?;
        for comm in [COMM_SELF, COMM_WORLD] {
            Handle::<Comm>::at(comm).get()?.attributes.clear(comm)?;
        }
        job::finalize()?;
        IS_FINALIZED.store(true, Release);
        Ok(())
    }

    fn MPI_Abort(_comm: Handle<Comm>, code: c_int) -> Outcome {
        abort::abort(code)
    }

    fn MPI_Initialized(flag: Out<c_int>) -> Outcome {
        flag.set(START.get().is_some().into())
    }

    fn MPI_Finalized(flag: Out<c_int>) -> Outcome {
        flag.set(IS_FINALIZED.load(Acquire).into())
    }

    fn MPI_Query_thread(level: Out<c_int>) -> Outcome {
        level.set(started()?.thread_level)
    }

    fn MPI_Is_thread_main(flag: Out<c_int>) -> Outcome {
        flag.set((started()?.main_thread == thread::current().id()).into())
    }
);
