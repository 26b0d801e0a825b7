//! Sends and receives that go at once, so that none can block another.

use std::ffi::c_int;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{Incoming, Mode, Outgoing};
use crate::comm::Comm;
use crate::data::{Buffer, Bytes, Data};
use crate::datatype::Datatype;
use crate::error::Outcome;
use crate::handle::{Handle, Held};
use crate::pointer::Out;
use crate::request::{All, Completion, Request, RequestOut, Task, Work};
use crate::status::Status;

type List<T> = SmallVec<[T; 1]>;

pub(crate) struct Exchange {
    /// The program's, and the one that the messages go by.
    pub(crate) comm: Held<Comm>,
    pub(crate) carrier: Held<Comm>,
    pub(crate) receives: List<Incoming>,
    pub(crate) sends: List<Outgoing>,
}

impl Exchange {
    /// Without data to send, it sends what the receive replaces.
    fn pair(
        comm: Handle<Comm>,
        sent: Option<Data>,
        to: [c_int; 2],
        received: Data,
        from: [c_int; 2],
    ) -> Outcome<Self> {
        let comm = comm.get()?;
        let (sent, mode) =
            sent.map_or_else(|| (received.clone(), Mode::Copied), |it| (it, Mode::Standard));
        let sends = smallvec![Outgoing::new(comm.clone(), sent, to[0], to[1], mode)?];
        let receives = smallvec![Incoming::new(comm.clone(), received, from[0], from[1])?];
        Ok(Self { carrier: comm.clone(), comm, receives, sends })
    }

    fn contents(&self) -> Outcome<List<Bytes>> {
        self.sends.iter().map(Outgoing::bytes).collect()
    }

    /// It has the status of the first receive.
    fn complete(&self) -> Outcome<Completion> {
        let contents = self.contents()?;
        let mut rooms = self.receives.iter().map(Incoming::room).collect::<Outcome<List<_>>>()?;
        let receives =
            self.receives.iter().zip(&mut rooms).filter_map(|(it, room)| it.message(room));
        let sends = self.sends.iter().zip(&contents).filter_map(|(it, bytes)| it.message(bytes));
        let mut found = match self.carrier.link()?.batch(receives.chain(sends)) {
            Ok(found) => found.into_iter(),
            Err(error) => return Ok(self.carrier.receive_failed(error)),
        };
        let statuses =
            self.receives.iter().zip(&rooms).map(|(it, room)| it.store(room, || found.next()));
        Ok(Completion::of(statuses.reduce(|first, _| first).unwrap_or(Status::EMPTY)))
    }
}

impl Task for Exchange {
    fn comm(&self) -> &Arc<Comm> {
        &self.comm
    }

    fn run(&self) -> Outcome {
        self.complete()?.outcome
    }

    fn isolate(&mut self) -> Outcome {
        // The tags below it are the directions.
        let first =
            self.carrier.next_number().wrapping_add(1).wrapping_mul(self.sends.len() as u32);
        self.sends.iter_mut().for_each(|it| it.shift_tag(first));
        self.receives.iter_mut().for_each(|it| it.shift_tag(first));
        Ok(())
    }

    fn start(self: Arc<Self>) -> Outcome<Box<dyn Work>> {
        // Before a receive can replace them.
        let contents = self.contents()?;
        let receives = self.receives.iter().map(|it| Arc::new(it.clone()).start());
        let sends = self.sends.iter().zip(contents).map(|(it, bytes)| it.launch(bytes));
        Ok(Box::new(All(receives.chain(sends).collect::<Outcome<_>>()?)))
    }
}

export!(
    fn MPI_Sendrecv<C>(
        input: Buffer,
        input_count: C,
        input_type: Handle<Datatype>,
        to: c_int,
        to_tag: c_int,
        output: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        from: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        status: Out<Status>,
    ) -> Outcome {
        let (sent, received) =
            (Data::new(input, input_count, input_type)?, Data::new(output, count, datatype)?);
        Exchange::pair(comm, Some(sent), [to, to_tag], received, [from, tag])?
            .complete()?
            .report(status)
    }

    fn MPI_Isendrecv<C>(
        input: Buffer,
        input_count: C,
        input_type: Handle<Datatype>,
        to: c_int,
        to_tag: c_int,
        output: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        from: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        out: RequestOut,
    ) -> Outcome {
        let (sent, received) =
            (Data::new(input, input_count, input_type)?, Data::new(output, count, datatype)?);
        Request::started(
            Exchange::pair(comm, Some(sent), [to, to_tag], received, [from, tag])?,
            out,
        )
    }

    fn MPI_Sendrecv_replace<C>(
        buffer: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        to: c_int,
        to_tag: c_int,
        from: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        status: Out<Status>,
    ) -> Outcome {
        let data = Data::new(buffer, count, datatype)?;
        Exchange::pair(comm, None, [to, to_tag], data, [from, tag])?.complete()?.report(status)
    }

    fn MPI_Isendrecv_replace<C>(
        buffer: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        to: c_int,
        to_tag: c_int,
        from: c_int,
        tag: c_int,
        comm: Handle<Comm>,
        out: RequestOut,
    ) -> Outcome {
        let data = Data::new(buffer, count, datatype)?;
        Request::started(Exchange::pair(comm, None, [to, to_tag], data, [from, tag])?, out)
    }
);
