//! The start and the end of MPI in a process.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;
use std::{env, thread};

use rankwise::{CallError, Communicator, Config, TransportError, raw};

use crate::abi::*;
use crate::comm::{self, Comm};
use crate::error::Outcome;
use crate::handle::{Handle, Object};
use crate::matched::Matched;
use crate::pointer::Out;
use crate::process::{IS_FINALIZED, START, Start};
use crate::{abort, request};

const NO_TIMEOUT: Duration = Duration::from_secs(1 << 30);

fn start(level: c_int) -> Outcome {
    ensure!(START.get().is_none(), ERR_OTHER, "MPI has been started before");
    let mut config = Config::from_env()?;
    abort::RANK.get_or_init(|| config.rank);
    // MPI lets a rank wait for any length of time. One that waits long is still warned of.
    if env::var_os("RANKWISE_TIMEOUT").is_none_or(|it| it.is_empty()) {
        config.timeout = NO_TIMEOUT;
    }
    _ = tracing_subscriber::fmt()
        .with_max_level(config.log)
        .with_writer(std::io::stderr)
        .try_init();
    let link = Communicator::new(&config)?;
    let alone = link.subgroup(&[link.rank()])?;
    Comm::table().put(COMM_SELF, Comm::predefined(COMM_SELF, "MPI_COMM_SELF", alone));
    if config.size > 1 {
        raw::on_fault(&link, abort::follow);
    }
    let world = Comm::predefined(COMM_WORLD, "MPI_COMM_WORLD", link);
    let rank = world.rank;
    comm::set_world(world);
    START.get_or_init(|| Start { main_thread: thread::current().id(), thread_level: level, rank });
    Ok(())
}

/// Closes the world after the last barrier.
fn close(link: &Communicator) -> Outcome {
    match link.close() {
        // Without a fault, that rank has got through the barrier and wanted no more.
        Err(rankwise::Error::Message {
            cause: CallError::Transport(TransportError::Lost { .. }),
            ..
        }) => Ok(()),
        outcome => Ok(outcome?),
    }
}

fn started() -> Outcome<&'static Start> {
    Handle::<Comm>::at(COMM_WORLD).get()?;
    Ok(START.wait())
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
        let world = Handle::<Comm>::at(COMM_WORLD).get()?;
        for comm in [Handle::<Comm>::at(COMM_SELF).get()?, world.clone()] {
            comm.attributes.clear(comm.handle.0)?;
        }
        // Until all are here, a rank may yet receive what this one has sent.
        let link = world.link()?;
        link.barrier()?;
        request::end_all();
        Matched::table().drain();
        close(link)?;

        Comm::table().drain();
        drop(world);
        // SAFETY: the requests and messages that borrowed it are gone, and no call overlaps this
        // one.
        unsafe { comm::drop_world() };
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
