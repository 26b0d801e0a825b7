//! The calls on graph topologies.

use std::ffi::c_int;

use super::CommOut;
use crate::abi::*;
use crate::comm::{Adjacency, Comm, Layout};
use crate::count::Count;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::info::Info;
use crate::pointer::{Array, Out};

type Ints = Array<c_int>;

/// Each node's neighbours. `ends` says where in `edges` those of each end.
fn graph(comm: &Comm, nodes: c_int, ends: Ints, edges: Ints) -> Outcome<Vec<Vec<c_int>>> {
    let size = comm.intra()?.group.size();
    ensure!(nodes as usize <= size, ERR_ARG, "a graph of {nodes} needs more than {size} ranks");
    let ends = ends.first(nodes as usize)?;
    let starts = || [0].into_iter().chain(ends.iter().copied());
    ensure!(starts().is_sorted(), ERR_ARG, "the index falls");
    let edges = edges.first(ends.last().map_or(0, |&it| it as usize))?;
    ensure!(edges.iter().all(|it| (0..nodes).contains(it)), ERR_RANK, "an edge leaves the graph");
    Ok(starts()
        .zip(&ends)
        .map(|(start, &end)| edges[start as usize..end as usize].into())
        .collect())
}

/// The ranks at the ends of so many edges, each with its weight.
fn weighted(comm: &Comm, count: usize, ranks: Ints, weights: Ints) -> Outcome<Vec<[c_int; 2]>> {
    let is_given = !weights.is_at(UNWEIGHTED) && count > 0;
    ensure!(!is_given || !weights.is_at(WEIGHTS_EMPTY), ERR_ARG, "there are edges but no weights");
    let weights = if is_given { weights.first(count)? } else { vec![1; count] };
    let edge = |(rank, weight)| comm.group.check(rank, ERR_RANK).map(|_| [rank, weight]);
    ranks.values(count)?.zip(weights).map(edge).collect()
}

/// Tells both ends of each edge of it, and gives this rank's sources and destinations.
fn distribute(comm: &Comm, edges: Vec<(c_int, [c_int; 2])>) -> Outcome<[Vec<[c_int; 2]>; 2]> {
    let link = comm.link()?;
    // Each says which of the two lists it belongs in.
    let mut notices = vec![Vec::new(); link.size()];
    for (from, [to, weight]) in edges {
        notices[to as usize].push([0, from, weight]);
        notices[from as usize].push([1, to, weight]);
    }
    let sent = Vec::from_iter(notices.iter().map(Vec::len));
    let mut counts = vec![0; sent.len()];
    link.all_to_all(&sent, &mut counts)?;
    let mut own = vec![[0; 3]; counts.iter().sum()];
    link.all_to_all_v(&notices.concat(), &sent, &mut own, &counts)?;
    let list = |side| own.iter().filter(|it| it[0] == side).map(|it| [it[1], it[2]]).collect();
    Ok([0, 1].map(list))
}

fn give_edges(
    edges: &[[c_int; 2]],
    room: c_int,
    ranks: Out<c_int>,
    weights: Out<c_int>,
) -> Outcome {
    let edges = &edges[..edges.len().min(room.count()?)];
    ranks.fill(edges.iter().map(|it| it[0]))?;
    let is_wanted = ![0, UNWEIGHTED, WEIGHTS_EMPTY].iter().any(|&it| weights.as_array().is_at(it));
    if is_wanted { weights.fill(edges.iter().map(|it| it[1])) } else { Ok(()) }
}

export!(
    fn MPI_Graph_create(
        comm: Handle<Comm>,
        nodes: c_int,
        ends: Ints,
        edges: Ints,
        _may_reorder: c_int,
        out: CommOut,
    ) -> Outcome {
        let comm = comm.get()?;
        let graph = comm.intra()?.agree(graph(&comm, nodes, ends, edges))?;
        comm.split_with_topology((comm.rank < graph.len()).then_some(0), Layout::Graph(graph), out)
    }

    fn MPI_Graph_map(
        comm: Handle<Comm>,
        nodes: c_int,
        ends: Ints,
        edges: Ints,
        rank: Out<c_int>,
    ) -> Outcome {
        let comm = comm.get()?;
        let nodes = graph(&comm, nodes, ends, edges)?.len();
        rank.set(c_int::or_undefined((comm.rank < nodes).then_some(comm.rank)))
    }

    fn MPI_Graphdims_get(comm: Handle<Comm>, nodes: Out<c_int>, edges: Out<c_int>) -> Outcome {
        let comm = comm.get()?;
        nodes.set(comm.graph()?.len() as c_int)?;
        edges.set(comm.graph()?.iter().map(|it| it.len() as c_int).sum())
    }

    fn MPI_Graph_get(
        comm: Handle<Comm>,
        most_nodes: c_int,
        most_edges: c_int,
        ends: Out<c_int>,
        edges: Out<c_int>,
    ) -> Outcome {
        let comm = comm.get()?;
        let sums = comm.graph()?.iter().scan(0, |sum, own| {
            *sum += own.len() as c_int;
            Some(*sum)
        });
        ends.fill(sums.take(most_nodes.count()?))?;
        edges.fill(comm.graph()?.iter().flatten().copied().take(most_edges.count()?))
    }

    fn MPI_Graph_neighbors_count(comm: Handle<Comm>, rank: c_int, count: Out<c_int>) -> Outcome {
        let comm = comm.get()?;
        count.set(comm.graph()?[comm.group.check(rank, ERR_RANK)?].len() as c_int)
    }

    fn MPI_Graph_neighbors(
        comm: Handle<Comm>,
        rank: c_int,
        room: c_int,
        out: Out<c_int>,
    ) -> Outcome {
        let comm = comm.get()?;
        let own = &comm.graph()?[comm.group.check(rank, ERR_RANK)?];
        out.fill(own.iter().copied().take(room.count()?))
    }

    fn MPI_Dist_graph_create_adjacent(
        comm: Handle<Comm>,
        incoming: c_int,
        sources: Ints,
        source_weights: Ints,
        outgoing: c_int,
        destinations: Ints,
        weights: Ints,
        info: Handle<Info>,
        _may_reorder: c_int,
        out: CommOut,
    ) -> Outcome {
        let comm = comm.get()?;
        let own = comm.intra()?.agree(info.optional().and_then(|_| {
            Ok(Adjacency {
                sources: weighted(&comm, incoming.count()?, sources, source_weights)?,
                destinations: weighted(&comm, outgoing.count()?, destinations, weights)?,
                is_weighted: !source_weights.is_at(UNWEIGHTED) || !weights.is_at(UNWEIGHTED),
            })
        }))?;
        comm.split_with_topology(Some(0), Layout::Distributed(own), out)
    }

    fn MPI_Dist_graph_create(
        comm: Handle<Comm>,
        count: c_int,
        sources: Ints,
        degrees: Ints,
        destinations: Ints,
        weights: Ints,
        info: Handle<Info>,
        _may_reorder: c_int,
        out: CommOut,
    ) -> Outcome {
        let comm = comm.get()?;
        let edges = comm.intra()?.agree(info.optional().and_then(|_| {
            let count = count.count()?;
            let mut starts = Vec::new();
            for (source, degree) in sources.values(count)?.zip(degrees.values(count)?) {
                comm.group.check(source, ERR_RANK)?;
                starts.extend(std::iter::repeat_n(source, degree.count()?));
            }
            let ends = weighted(&comm, starts.len(), destinations, weights)?;
            Ok(starts.into_iter().zip(ends).collect())
        }))?;
        let [sources, destinations] = distribute(&comm, edges)?;
        let own = Adjacency { sources, destinations, is_weighted: !weights.is_at(UNWEIGHTED) };
        comm.split_with_topology(Some(0), Layout::Distributed(own), out)
    }

    fn MPI_Dist_graph_neighbors_count(
        comm: Handle<Comm>,
        incoming: Out<c_int>,
        outgoing: Out<c_int>,
        is_weighted: Out<c_int>,
    ) -> Outcome {
        let comm = comm.get()?;
        let own = comm.adjacency()?;
        incoming.set(own.sources.len() as c_int)?;
        outgoing.set(own.destinations.len() as c_int)?;
        is_weighted.set(own.is_weighted.into())
    }

    fn MPI_Dist_graph_neighbors(
        comm: Handle<Comm>,
        most_incoming: c_int,
        sources: Out<c_int>,
        source_weights: Out<c_int>,
        most_outgoing: c_int,
        destinations: Out<c_int>,
        weights: Out<c_int>,
    ) -> Outcome {
        let comm = comm.get()?;
        let own = comm.adjacency()?;
        let if_weighted = |weights| if own.is_weighted { weights } else { Out::NULL };
        give_edges(&own.sources, most_incoming, sources, if_weighted(source_weights))?;
        give_edges(&own.destinations, most_outgoing, destinations, if_weighted(weights))
    }
);
