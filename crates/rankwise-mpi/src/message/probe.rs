//! Probes, and the receives of what a matched probe has set aside.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise::Communicator;

use super::receive::Filter;
use crate::abi::*;
use crate::comm::Comm;
use crate::data::{Buffer, Bytes, Data, Values};
use crate::datatype::Datatype;
use crate::error::{Error, Outcome};
use crate::handle::{Handle, object};
use crate::pointer::Out;
use crate::request::{Completion, Request, RequestOut};
use crate::status::Status;

pub(crate) struct Matched {
    /// It borrows from the communicator, so it is dropped first.
    message: Mutex<Option<rankwise::Matched<'static>>>,
    comm: Arc<Comm>,
}

type MatchedOut = Out<Handle<Matched>>;

object!(Matched, "message", MESSAGE_NULL, ERR_ARG, "MPI_Message");

impl Matched {
    fn receive(&self, data: &Data) -> Outcome<Completion> {
        let message = self.message.lock().take();
        let message =
            message.ok_or_else(|| Error::new(ERR_ARG, "the message has been received"))?;
        let (len, room) = (message.status().count::<u8>(), data.len());
        // One that is too long must be consumed all the same.
        let mut bytes = if len > room { Bytes::zeroed(len)? } else { data.room()? };
        let status = self.comm.status(message.receive(&mut bytes)?);
        data.store(&bytes, len.min(room));
        let truncated = || {
            Error::new(
                ERR_TRUNCATE,
                format!("the message has {len} bytes, but the buffer has {room}"),
            )
        };
        Ok(Completion { status, ..if len > room { Err(truncated()) } else { Ok(()) }.into() })
    }
}

/// The sender is known to be sending, and goes on in the background, so this ends by itself.
fn receive(handle: MatchedOut, data: Data) -> Outcome<(Option<Arc<Comm>>, Completion)> {
    if handle.get()?.0 == MESSAGE_NO_PROC {
        return handle.set(Handle::NULL).map(|()| (None, Completion::of(Status::OF_NO_PROCESS)));
    }
    let matched = handle.freeable()?;
    handle.free()?;
    Ok((Some(matched.comm.clone()), matched.receive(&data).unwrap_or_else(|it| Err(it).into())))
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
    // SAFETY: what borrows it is kept only beside a count of the communicator.
    let link: &'static Communicator = unsafe { &*std::ptr::from_ref(comm.link()?) };
    let set_aside = |it: Option<rankwise::Matched<'static>>| it.map(|it| (it.status(), Some(it)));
    let found = match (flag, handle) {
        (None, None) => link.probe(source, tag).map(|it| Some((it, None))),
        (Some(_), None) => link.try_probe(source, tag).map(|it| it.zip(Some(None))),
        (None, Some(_)) => link.matched_probe(source, tag).map(Some).map(set_aside),
        (Some(_), Some(_)) => link.try_matched_probe(source, tag).map(set_aside),
    };
    match (found.map_err(|error| comm.receive_failed(error)), flag) {
        (Ok(Some((found, message))), _) => {
            status.report(comm.status(found));
            handle.map_or(Ok(()), |it| {
                it.create(Matched { message: message.into(), comm: comm.into_owned() })
            })
        }
        (Ok(None), Some(flag)) => flag.set(0).and(handle.map_or(Ok(()), |it| it.set(Handle::NULL))),
        (other, _) => other.map_or_else(|failure| failure.outcome, |_| Ok(())),
    }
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
        let (comm, completion) = receive(message, Data::new(buffer, count, datatype)?)?;
        completion.report(status).map_err(|error| error.on(comm.as_ref()))
    }

    fn MPI_Imrecv<C>(
        buffer: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        message: MatchedOut,
        out: RequestOut,
    ) -> Outcome {
        let (comm, completion) =
            out.checked().and_then(|_| receive(message, Data::new(buffer, count, datatype)?))?;
        out.create(Request::of(comm, Box::new(completion)))
    }
);
