//! Probes, and the receives of what a matched probe has set aside.

use std::ffi::c_int;

use rankwise::raw;

use super::receive::{self, Filter};
use crate::abi::*;
use crate::comm::Comm;
use crate::data::{Buffer, Data};
use crate::datatype::Datatype;
use crate::error::{Error, Outcome};
use crate::handle::{Handle, Held};
use crate::matched::Matched;
use crate::pointer::Out;
use crate::request::{Request, RequestOut};
use crate::status::{Completion, Status};
use crate::work::Work;

type MatchedOut = Out<Handle<Matched>>;

/// Starts the receive, and ends the handle.
fn start(handle: MatchedOut, data: &Data) -> Outcome<(Option<Held<Comm>>, Work)> {
    if handle.get()?.number() == MESSAGE_NO_PROC {
        handle.set(Handle::null())?;
        return Ok((None, Work::Over(Completion::of(Status::OF_NO_PROCESS))));
    }
    let matched = handle.freeable()?;
    handle.free()?;
    let message = matched.message.lock().take();
    let message = message.ok_or_else(|| Error::new(ERR_ARG, "the message has been received"))?;
    // SAFETY: the receive borrows nothing.
    let begin = |receive| unsafe { raw::start_matched(message, receive) };
    let work = receive::start(&matched.comm, data, Filter { source: None, tag: None }, begin);
    Ok((Some(matched.comm.clone()), work.map_err(|error| error.on(Some(&matched.comm)))?))
}

/// Without a flag it waits. With a handle it sets the message aside.
fn probe(
    source: c_int,
    tag: c_int,
    comm: Handle<Comm>,
    flag: Option<Out<c_int>>,
    handle: Option<MatchedOut>,
    status: Out<Status>,
) -> Outcome {
    let comm = comm.get()?;
    flag.map_or(Ok(()), |it| it.set(1))
        .and(handle.map_or(Ok(()), |it| it.set(Handle::at(MESSAGE_NO_PROC))))?;
    let Some(Filter { source, tag }) = Filter::new(&comm, source, tag)? else {
        status.report(Status::OF_NO_PROCESS);
        return Ok(());
    };
    let link = comm.link()?;
    let set_aside =
        |it: Option<rankwise::Matched>| it.map(|it| (it.status(), Some(it.into_owned())));
    let found = match (flag, handle) {
        (None, None) => link.probe(source, tag).map(|it| Some((it, None))),
        (Some(_), None) => link.try_probe(source, tag).map(|it| it.zip(Some(None))),
        (None, Some(_)) => link.matched_probe(source, tag).map(Some).map(set_aside),
        (Some(_), Some(_)) => link.try_matched_probe(source, tag).map(set_aside),
    };
    let Some((found, message)) = found? else {
        return flag
            .map_or(Ok(()), |it| it.set(0))
            .and(handle.map_or(Ok(()), |it| it.set(Handle::null())));
    };
    status.report(Status::of(found, comm.first_peer));
    handle.map_or(Ok(()), |it| it.create(Matched { message: message.into(), comm }))
}

export!(
    fn MPI_Probe(source: c_int, tag: c_int, comm: Handle<Comm>, status: Out<Status>) -> Outcome {
        probe(source, tag, comm, None, None, status)
    }

    fn MPI_Iprobe(
        source: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        flag: Out<c_int>,
        status: Out<Status>,
    ) -> Outcome {
        probe(source, tag, comm, Some(flag), None, status)
    }

    fn MPI_Mprobe(
        source: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        out: MatchedOut,
        status: Out<Status>,
    ) -> Outcome {
        probe(source, tag, comm, None, Some(out), status)
    }

    fn MPI_Improbe(
        source: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        flag: Out<c_int>,
        out: MatchedOut,
        status: Out<Status>,
    ) -> Outcome {
        probe(source, tag, comm, Some(flag), Some(out), status)
    }

    fn MPI_Mrecv<C>(
        buffer: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        message: MatchedOut,
        status: Out<Status>,
    ) -> Outcome {
        let (comm, mut work) = start(message, &Data::new(buffer, count, datatype)?)?;
        work.wait();
        work.finish().on(comm.as_deref()).report(status)
    }

    fn MPI_Imrecv<C>(
        buffer: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        message: MatchedOut,
        out: RequestOut,
    ) -> Outcome {
        let out = out.checked()?;
        let (comm, work) = start(message, &Data::new(buffer, count, datatype)?)?;
        Request::give(comm, work, out)
    }
);
