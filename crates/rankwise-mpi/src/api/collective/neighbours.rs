//! Collectives among the neighbours of a topology, which are messages.

use std::borrow::Cow;
use std::sync::Arc;

use super::moving::{Whole, even, listed, typed};
use crate::api::message::{Exchange, Incoming, Mode, Outgoing};
use crate::comm::Comm;
use crate::count::Count;
use crate::data::{Blocks, Buffer, Data};
use crate::datatype::Type;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::pointer::Array;

fn exchange(sent: impl Whole, received: impl Whole, comm: Handle<Comm>) -> Outcome<Exchange> {
    let comm = comm.get()?;
    let topology = comm.topology()?;
    let carrier = Cow::<Arc<Comm>>::Owned(topology.neighbours.clone());
    let [sources, destinations] = topology.edges();
    let sends =
        sent(destinations.len())?.into_list(destinations.len()).into_iter().zip(destinations);
    let sends = sends
        .map(|(data, (to, tag))| Outgoing::new(carrier.clone(), data, to, tag, Mode::Standard))
        .collect::<Outcome<_>>()?;
    let receives = received(sources.len())?.into_list(sources.len()).into_iter().zip(sources);
    let receives = receives
        .map(|(data, (from, tag))| Incoming::new(carrier.clone(), data, from, tag))
        .collect::<Outcome<_>>()?;
    Ok(Exchange { comm, carrier, receives, sends })
}

fn same(buffer: Buffer, count: impl Count, datatype: Type) -> impl Whole {
    move |ranks| Ok(Blocks::Listed(vec![Data::new(buffer, count, datatype)?; ranks]))
}

export!(
    #[form(collective, MPI_Ineighbor_allgather)]
    fn MPI_Neighbor_allgather<C>(
        input: Buffer,
        input_count: C,
        input_type: Type,
        output: Buffer,
        count: C,
        datatype: Type,
        comm: Handle<Comm>,
    ) -> Outcome<Exchange> {
        exchange(same(input, input_count, input_type), even(output, count, datatype), comm)
    }

    #[form(collective, MPI_Ineighbor_allgatherv)]
    fn MPI_Neighbor_allgatherv<C>(
        input: Buffer,
        input_count: C,
        input_type: Type,
        output: Buffer,
        counts: Array<C>,
        offsets: Array<C>,
        datatype: Type,
        comm: Handle<Comm>,
    ) -> Outcome<Exchange> {
        exchange(
            same(input, input_count, input_type),
            listed(output, counts, offsets, datatype),
            comm,
        )
    }

    #[form(collective, MPI_Ineighbor_alltoall)]
    fn MPI_Neighbor_alltoall<C>(
        input: Buffer,
        input_count: C,
        input_type: Type,
        output: Buffer,
        count: C,
        datatype: Type,
        comm: Handle<Comm>,
    ) -> Outcome<Exchange> {
        exchange(even(input, input_count, input_type), even(output, count, datatype), comm)
    }

    #[form(collective, MPI_Ineighbor_alltoallv)]
    fn MPI_Neighbor_alltoallv<C>(
        input: Buffer,
        input_counts: Array<C>,
        input_offsets: Array<C>,
        input_type: Type,
        output: Buffer,
        counts: Array<C>,
        offsets: Array<C>,
        datatype: Type,
        comm: Handle<Comm>,
    ) -> Outcome<Exchange> {
        let sent = listed(input, input_counts, input_offsets, input_type);
        exchange(sent, listed(output, counts, offsets, datatype), comm)
    }

    /// Its offsets are `MPI_Aint` in both forms.
    #[form(collective, MPI_Ineighbor_alltoallw)]
    fn MPI_Neighbor_alltoallw<C>(
        input: Buffer,
        input_counts: Array<C>,
        input_offsets: Array<i64>,
        input_types: Array<Type>,
        output: Buffer,
        counts: Array<C>,
        offsets: Array<i64>,
        types: Array<Type>,
        comm: Handle<Comm>,
    ) -> Outcome<Exchange> {
        let sent = typed(input, input_counts, input_offsets, input_types);
        exchange(sent, typed(output, counts, offsets, types), comm)
    }
);
