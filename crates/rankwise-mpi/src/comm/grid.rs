//! Cartesian topologies. Ranks keep their order, and the last dimension varies fastest.

use std::ffi::c_int;
use std::sync::Arc;

use super::Comm;
use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::pointer::Out;

pub(crate) struct Grid {
    pub(crate) axes: Vec<Axis>,
    /// A hidden duplicate, whose messages no receive of the program's can take.
    pub(crate) neighbours: Arc<Comm>,
}

#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub(crate) len: c_int,
    pub(crate) is_periodic: bool,
}

impl Grid {
    fn new(axes: Vec<Axis>, comm: &Comm) -> Self {
        Self { axes, neighbours: Comm::new(comm.group.clone(), comm.rank).into() }
    }

    pub(super) fn unlinked(&self) -> Self {
        Self::new(self.axes.clone(), &self.neighbours)
    }

    pub(crate) fn coordinates(&self, rank: usize) -> Vec<c_int> {
        let stride = |axis: usize| self.axes[axis + 1..].iter().map(|it| it.len).product::<c_int>();
        self.axes
            .iter()
            .enumerate()
            .map(|(axis, it)| rank as c_int / stride(axis) % it.len)
            .collect()
    }

    pub(crate) fn rank_at(&self, coordinates: impl Iterator<Item = i64>) -> Option<c_int> {
        self.axes.iter().zip(coordinates).try_fold(0, |rank, (axis, place)| {
            let wrapped = place.rem_euclid(axis.len.into());
            (axis.is_periodic || wrapped == place).then_some(rank * axis.len + wrapped as c_int)
        })
    }

    /// The ranks so many steps before and after this one.
    pub(crate) fn shift(&self, axis: usize, steps: c_int) -> [c_int; 2] {
        [-1, 1].map(|sign| {
            let mut place =
                Vec::from_iter(self.coordinates(self.neighbours.rank).into_iter().map(i64::from));
            place[axis] += sign * i64::from(steps);
            self.rank_at(place.into_iter()).unwrap_or(PROC_NULL)
        })
    }

    /// The two neighbours in each dimension.
    pub(crate) fn adjacent(&self) -> Vec<c_int> {
        (0..self.axes.len()).flat_map(|axis| self.shift(axis, 1)).collect()
    }
}

impl Comm {
    pub(crate) fn grid(&self) -> Outcome<&Grid> {
        self.grid.as_ref().ok_or_else(|| Error::new(ERR_TOPOLOGY, "the communicator is no grid"))
    }

    pub(crate) fn split_into_grids(
        &self,
        colour: Option<usize>,
        axes: Vec<Axis>,
        out: Out<Handle<Self>>,
    ) -> Outcome {
        let child =
            self.split(colour, 0)?.map(|it| Self { grid: Some(Grid::new(axes, &it)), ..it });
        if let Some(child) = &child {
            child.connect(&child.grid()?.neighbours)?;
        }
        self.give(child, out)
    }

    /// Whether this rank has a place in such a grid.
    pub(crate) fn is_within(&self, lengths: &[c_int]) -> Outcome<bool> {
        ensure!(lengths.iter().all(|&len| len > 0), ERR_DIMS, "the dimensions are {lengths:?}");
        let cells = lengths.iter().fold(1usize, |all, &len| all.saturating_mul(len as usize));
        let size = self.intra()?.group.size();
        ensure!(cells <= size, ERR_DIMS, "a grid of {lengths:?} needs more than {size} ranks");
        Ok(self.rank < cells)
    }
}
