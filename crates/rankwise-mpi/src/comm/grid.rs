//! Cartesian topologies. Ranks keep their order, and the last dimension varies fastest.

use std::ffi::c_int;
use std::sync::Arc;

use super::{Comm, CommOut};
use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::export::Count;
use crate::handle::Handle;
use crate::pointer::{Array, Out};

pub(crate) struct Grid {
    axes: Vec<Axis>,
    /// A hidden duplicate, whose messages no receive of the program's can take.
    pub(crate) neighbours: Arc<Comm>,
}

#[derive(Clone, Copy)]
struct Axis {
    len: c_int,
    is_periodic: bool,
}

impl Grid {
    fn new(axes: Vec<Axis>, comm: &Comm) -> Self {
        Self { axes, neighbours: Comm::new(comm.group.clone(), comm.rank).into() }
    }

    pub(super) fn unlinked(&self) -> Self {
        Self::new(self.axes.clone(), &self.neighbours)
    }

    fn coordinates(&self, rank: usize) -> Vec<c_int> {
        let stride = |axis: usize| self.axes[axis + 1..].iter().map(|it| it.len).product::<c_int>();
        self.axes
            .iter()
            .enumerate()
            .map(|(axis, it)| rank as c_int / stride(axis) % it.len)
            .collect()
    }

    fn rank_at(&self, coordinates: impl Iterator<Item = i64>) -> Option<c_int> {
        self.axes.iter().zip(coordinates).try_fold(0, |rank, (axis, place)| {
            let wrapped = place.rem_euclid(axis.len.into());
            (axis.is_periodic || wrapped == place).then_some(rank * axis.len + wrapped as c_int)
        })
    }

    /// The ranks so many steps before and after this one.
    fn shift(&self, axis: usize, steps: c_int) -> [c_int; 2] {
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

    fn split_into_grids(&self, colour: Option<usize>, axes: Vec<Axis>, out: CommOut) -> Outcome {
        let child =
            self.split(colour, 0)?.map(|it| Self { grid: Some(Grid::new(axes, &it)), ..it });
        child.iter().try_for_each(|it| it.connect(|| Ok(it.link()?.duplicate()?)))?;
        self.give(child, out)
    }

    /// Whether this rank has a place in such a grid.
    fn is_within(&self, lengths: &[c_int]) -> Outcome<bool> {
        ensure!(lengths.iter().all(|&len| len > 0), ERR_DIMS, "the dimensions are {lengths:?}");
        let cells = lengths.iter().fold(1usize, |all, &len| all.saturating_mul(len as usize));
        let size = self.intra()?.group.size();
        ensure!(cells <= size, ERR_DIMS, "a grid of {lengths:?} needs more than {size} ranks");
        Ok(self.rank < cells)
    }
}

fn dimensions(count: c_int) -> Outcome<usize> {
    count.count().map_err(|error| error.with_class(ERR_DIMS))
}

/// The falling factors of `number`, none above `most`, whose largest are as small as can be.
fn balanced(number: c_int, factors: usize, most: c_int, divisors: &[c_int]) -> Option<Vec<c_int>> {
    if number == 1 || factors == 0 {
        return (number == 1).then(|| vec![1; factors]);
    }
    let suits = |it: c_int| number % it == 0 && it.saturating_pow(factors.min(32) as u32) >= number;
    divisors.iter().take_while(|&&it| it <= most).filter(|&&it| suits(it)).find_map(|&first| {
        Some([vec![first], balanced(number / first, factors - 1, first, divisors)?].concat())
    })
}

export!(
    fn MPI_Dims_create(ranks: c_int, count: c_int, out: Out<c_int>) -> Outcome {
        let given = out.as_array().first(dimensions(count)?)?.to_vec();
        let divide = |rest: c_int, &len: &c_int| (len > 0 && rest % len == 0).then(|| rest / len);
        let rest =
            given.iter().filter(|&&len| len != 0).try_fold(ranks, divide).filter(|&it| it > 0);
        let factors = rest.and_then(|rest| {
            let small = (1..=rest.isqrt()).filter(|it| rest % it == 0);
            let divisors = Vec::from_iter(small.clone().chain(small.rev().map(|it| rest / it)));
            balanced(rest, given.iter().filter(|&&len| len == 0).count(), rest, &divisors)
        });
        let refusal = || Error::new(ERR_DIMS, format!("{given:?} can't make a grid of {ranks}"));
        let mut factors = factors.ok_or_else(refusal)?.into_iter();
        out.fill(given.iter().filter_map(|&len| if len == 0 { factors.next() } else { Some(len) }))
    }

    fn MPI_Cart_create(
        comm: Handle<Comm>,
        count: c_int,
        lengths: Array<c_int>,
        periods: Array<c_int>,
        _may_reorder: c_int,
        out: CommOut,
    ) -> Outcome {
        let (comm, count) = (comm.get()?, dimensions(count)?);
        let (lengths, periods) = (lengths.first(count)?, periods.first(count)?);
        let axes =
            lengths.iter().zip(periods).map(|(&len, &it)| Axis { len, is_periodic: it != 0 });
        comm.split_into_grids(comm.is_within(lengths)?.then_some(0), axes.collect(), out)
    }

    fn MPI_Cart_sub(comm: Handle<Comm>, remains: Array<c_int>, out: CommOut) -> Outcome {
        let comm = comm.get()?;
        let grid = comm.grid()?;
        let remains = remains.first(grid.axes.len())?;
        let place = grid.coordinates(comm.rank).into_iter().zip(remains);
        let corner = grid.rank_at(place.map(|(place, &it)| if it == 0 { place.into() } else { 0 }));
        let axes = grid.axes.iter().zip(remains).filter(|it| *it.1 != 0).map(|it| *it.0);
        comm.split_into_grids(corner.map(|rank| rank as usize), axes.collect(), out)
    }

    fn MPI_Cart_map(
        comm: Handle<Comm>,
        count: c_int,
        lengths: Array<c_int>,
        _periods: Array<c_int>,
        rank: Out<c_int>,
    ) -> Outcome {
        let comm = comm.get()?;
        rank.set(c_int::or_undefined(
            comm.is_within(lengths.first(dimensions(count)?)?)?.then_some(comm.rank),
        ))
    }

    fn MPI_Topo_test(comm: Handle<Comm>, kind: Out<c_int>) -> Outcome {
        kind.set(if comm.get()?.grid.is_some() { CART } else { UNDEFINED })
    }

    fn MPI_Cartdim_get(comm: Handle<Comm>, count: Out<c_int>) -> Outcome {
        count.set(comm.get()?.grid()?.axes.len() as c_int)
    }

    fn MPI_Cart_get(
        comm: Handle<Comm>,
        room: c_int,
        lengths: Out<c_int>,
        periods: Out<c_int>,
        place: Out<c_int>,
    ) -> Outcome {
        let grid = comm.get()?;
        MPI_Cart_coords(comm, grid.rank as c_int, room, place)?;
        lengths.fill(grid.grid()?.axes.iter().map(|axis| axis.len))?;
        periods.fill(grid.grid()?.axes.iter().map(|axis| axis.is_periodic.into()))
    }

    fn MPI_Cart_coords(comm: Handle<Comm>, rank: c_int, room: c_int, out: Out<c_int>) -> Outcome {
        let comm = comm.get()?;
        let place = comm.grid()?.coordinates(comm.group.check(rank, ERR_RANK)?);
        ensure!(
            place.len() <= dimensions(room)?,
            ERR_DIMS,
            "the grid has {} dimensions",
            place.len()
        );
        out.fill(place)
    }

    fn MPI_Cart_rank(comm: Handle<Comm>, place: Array<c_int>, out: Out<c_int>) -> Outcome {
        let comm = comm.get()?;
        let place = place.first(comm.grid()?.axes.len())?;
        let rank = comm.grid()?.rank_at(place.iter().map(|&it| it.into()));
        out.set(rank.ok_or_else(|| Error::new(ERR_ARG, format!("{place:?} is off the grid")))?)
    }

    fn MPI_Cart_shift(
        comm: Handle<Comm>,
        axis: c_int,
        steps: c_int,
        source: Out<c_int>,
        destination: Out<c_int>,
    ) -> Outcome {
        let comm = comm.get()?;
        ensure!(
            (axis as usize) < comm.grid()?.axes.len(),
            ERR_DIMS,
            "there is no dimension {axis}"
        );
        let [before, after] = comm.grid()?.shift(axis as usize, steps);
        source.set(before).and(destination.set(after))
    }
);
