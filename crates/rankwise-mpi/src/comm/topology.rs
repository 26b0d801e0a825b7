//! A communicator's topology: a grid or a graph. Ranks keep their order in both.

use std::ffi::c_int;
use std::sync::Arc;

use super::{Comm, Grid};
use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::pointer::Out;

pub(crate) struct Topology {
    pub(crate) layout: Layout,
    /// A hidden duplicate, whose messages no receive of the program's can take.
    pub(crate) neighbours: Arc<Comm>,
}

#[derive(Clone)]
pub(crate) enum Layout {
    Grid(Grid),
    /// Each rank's neighbours.
    Graph(Vec<Vec<c_int>>),
    Distributed(Adjacency),
}

/// One rank's edges in a distributed graph: the rank at the other end of each, and its weight.
#[derive(Clone)]
pub(crate) struct Adjacency {
    pub(crate) sources: Vec<[c_int; 2]>,
    pub(crate) destinations: Vec<[c_int; 2]>,
    pub(crate) is_weighted: bool,
}

impl Topology {
    /// One whose hidden duplicate still lacks its link.
    pub(super) fn new(layout: Layout, comm: &Comm) -> Self {
        Self { layout, neighbours: Comm::new(comm.group.clone(), comm.rank).into() }
    }

    /// This rank's sources and destinations, each with the tag of its messages.
    pub(crate) fn edges(&self) -> [Vec<(c_int, c_int)>; 2] {
        let rank = self.neighbours.rank;
        match &self.layout {
            // The tag is the direction, since both neighbours may be one rank.
            Layout::Grid(grid) => [1, 0].map(|back| {
                grid.adjacent(rank).into_iter().zip((0..).map(|way| way ^ back)).collect()
            }),
            // Edges between the same two ranks pair up in their order, as messages do.
            Layout::Graph(all) => [(); 2].map(|()| all[rank].iter().map(|&it| (it, 0)).collect()),
            Layout::Distributed(own) => [&own.sources, &own.destinations]
                .map(|edges| edges.iter().map(|&[it, _]| (it, 0)).collect()),
        }
    }

    /// How many tags those have, on any rank.
    pub(crate) fn tags(&self) -> u32 {
        if let Layout::Grid(grid) = &self.layout { 2 * grid.axes.len() as u32 } else { 1 }
    }
}

impl Comm {
    pub(crate) fn topology(&self) -> Outcome<&Topology> {
        let refusal = || Error::new(ERR_TOPOLOGY, "the communicator has no topology");
        self.topology.as_ref().ok_or_else(refusal)
    }

    pub(crate) fn grid(&self) -> Outcome<&Grid> {
        let Layout::Grid(grid) = &self.topology()?.layout else { return Err(is_no("grid")) };
        Ok(grid)
    }

    pub(crate) fn graph(&self) -> Outcome<&[Vec<c_int>]> {
        let Layout::Graph(graph) = &self.topology()?.layout else { return Err(is_no("graph")) };
        Ok(graph)
    }

    pub(crate) fn adjacency(&self) -> Outcome<&Adjacency> {
        match &self.topology()?.layout {
            Layout::Distributed(own) => Ok(own),
            _ => Err(is_no("distributed graph")),
        }
    }

    pub(crate) fn split_with_topology(
        &self,
        colour: Option<usize>,
        layout: Layout,
        out: Out<Handle<Self>>,
    ) -> Outcome {
        let child = self.split(colour, 0)?;
        let child = child.map(|it| Self { topology: Some(Topology::new(layout, &it)), ..it });
        if let Some(child) = &child {
            child.connect(&child.topology()?.neighbours)?;
        }
        self.give(child, out)
    }
}

fn is_no(kind: &str) -> Error {
    Error::new(ERR_TOPOLOGY, format!("the communicator is no {kind}"))
}
