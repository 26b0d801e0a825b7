//! Sends and receives that go at once, so that none can block another.

use std::ffi::c_int;

use smallvec::{SmallVec, smallvec};

use super::receive::Incoming;
use super::send::{Mode, Outgoing};
use crate::comm::Comm;
use crate::data::{Buffer, Bytes, Data};
use crate::datatype::Datatype;
use crate::error::Outcome;
use crate::handle::{Handle, Held};
use crate::pointer::Out;
use crate::request::{Request, RequestOut, Task};
use crate::status::{Completion, Status};
use crate::work::Work;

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
        let mode = if sent.is_some() { Mode::Standard } else { Mode::Copied };
        let sent = sent.unwrap_or_else(|| received.clone());
        let sends = smallvec![Outgoing::new(comm.clone(), sent, to[0], to[1], mode)?];
        let receives = smallvec![Incoming::new(comm.clone(), received, from[0], from[1])?];
        Ok(Self { carrier: comm.clone(), comm, receives, sends })
    }

    fn contents(&self) -> Outcome<List<Bytes>> {
        self.sends.iter().map(Outgoing::bytes).collect()
    }

    /// It has the status of the first receive.
    fn complete(&self) -> Outcome<Completion> {
        let mut contents = self.contents()?;
        let mut rooms = self.receives.iter().map(Incoming::room).collect::<Outcome<List<_>>>()?;
        let receives = self.receives.iter().zip(&mut rooms);
        // SAFETY: the rooms outlive the batch.
        let receives = receives.filter_map(|(it, room)| unsafe { it.message(room) });
        let sends = self.sends.iter().zip(&mut contents);
        // SAFETY: so do the contents.
        let sends = sends.filter_map(|(it, bytes)| unsafe { it.message(bytes) });
        let mut found = match self.carrier.link()?.batch(receives.chain(sends)) {
            Ok(found) => found.into_iter(),
            Err(error) => return Ok(Completion::of_failed_receive(error, self.carrier.first_peer)),
        };
        let statuses =
            self.receives.iter().zip(&rooms).map(|(it, room)| it.store(room, || found.next()));
        Ok(Completion::of(statuses.reduce(|first, _| first).unwrap_or(Status::EMPTY)))
    }
}

impl Task for Exchange {
    fn comm(&self) -> &Held<Comm> {
        &self.comm
    }

    fn run(&self) -> Outcome {
        self.complete()?.outcome
    }

    fn isolate(&mut self) -> Outcome {
        let tags = self.comm.topology()?.tags();
        let first = self.carrier.next_number().wrapping_add(1).wrapping_mul(tags);
        for send in &mut self.sends {
            send.shift_tag(first);
        }
        for receive in &mut self.receives {
            receive.shift_tag(first);
        }
        Ok(())
    }

    fn start(&self) -> Outcome<Work> {
        // Before a receive can replace them.
        let contents = self.contents()?;
        let receives = self.receives.iter().map(Incoming::start);
        let sends = self.sends.iter().zip(contents).map(|(it, bytes)| it.launch(bytes));
        receives.chain(sends).collect::<Outcome<_>>().map(Work::All)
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
        let sent = Data::new(input, input_count, input_type)?;
        let received = Data::new(output, count, datatype)?;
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
        let sent = Data::new(input, input_count, input_type)?;
        let received = Data::new(output, count, datatype)?;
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
