//! Cartesian topologies. Ranks keep their order, and the last dimension varies fastest.

use std::ffi::c_int;

use crate::abi::*;
use crate::error::Outcome;

#[derive(Clone)]
pub(crate) struct Grid {
    pub(crate) axes: Vec<Axis>,
}

#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub(crate) len: c_int,
    pub(crate) is_periodic: bool,
}

impl Grid {
    /// The number of its places, if so many `ranks` can fill them.
    pub(crate) fn cells(lengths: &[c_int], ranks: usize) -> Outcome<usize> {
        ensure!(lengths.iter().all(|&len| len > 0), ERR_DIMS, "the dimensions are {lengths:?}");
        let cells = lengths.iter().fold(1usize, |all, &len| all.saturating_mul(len as usize));
        ensure!(cells <= ranks, ERR_DIMS, "a grid of {lengths:?} needs more than {ranks} ranks");
        Ok(cells)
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

    /// The ranks so many steps before and after `rank`.
    pub(crate) fn shift(&self, rank: usize, axis: usize, steps: c_int) -> [c_int; 2] {
        [-1, 1].map(|sign| {
            let mut place = Vec::from_iter(self.coordinates(rank).into_iter().map(i64::from));
            place[axis] += sign * i64::from(steps);
            self.rank_at(place.into_iter()).unwrap_or(PROC_NULL)
        })
    }

    /// The two neighbours in each dimension.
    pub(crate) fn adjacent(&self, rank: usize) -> Vec<c_int> {
        (0..self.axes.len()).flat_map(|axis| self.shift(rank, axis, 1)).collect()
    }
}
