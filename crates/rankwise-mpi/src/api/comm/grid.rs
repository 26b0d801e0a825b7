//! The calls on Cartesian topologies.

use std::ffi::c_int;

use super::CommOut;
use crate::abi::*;
use crate::comm::{Axis, Comm, Grid, Layout};
use crate::count::Count;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::pointer::{Array, Out};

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
        let given = out.as_array().first(dimensions(count)?)?;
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
        let comm = comm.get()?;
        let out = out.cleared()?;
        let count = dimensions(count)?;
        let lengths = lengths.first(count)?;
        let periods = periods.first(count)?;
        let axes = lengths.iter().zip(periods).map(|(&len, it)| Axis { len, is_periodic: it != 0 });
        let cells = Grid::cells(&lengths, comm.intra()?.group.size())?;
        let layout = Layout::Grid(Grid { axes: axes.collect() });
        comm.split_with_topology((comm.rank < cells).then_some(0), layout, out)
    }

    fn MPI_Cart_sub(comm: Handle<Comm>, remains: Array<c_int>, out: CommOut) -> Outcome {
        let comm = comm.get()?;
        let grid = comm.grid()?;
        let remains = remains.first(grid.axes.len())?;
        let place = grid.coordinates(comm.rank).into_iter().zip(&remains);
        let corner = grid.rank_at(place.map(|(place, &it)| if it == 0 { place.into() } else { 0 }));
        let axes = grid.axes.iter().zip(&remains).filter(|it| *it.1 != 0).map(|it| *it.0);
        let layout = Layout::Grid(Grid { axes: axes.collect() });
        comm.split_with_topology(corner.map(|rank| rank as usize), layout, out)
    }

    fn MPI_Cart_map(
        comm: Handle<Comm>,
        count: c_int,
        lengths: Array<c_int>,
        _periods: Array<c_int>,
        rank: Out<c_int>,
    ) -> Outcome {
        let comm = comm.get()?;
        let cells = Grid::cells(&lengths.first(dimensions(count)?)?, comm.intra()?.group.size())?;
        rank.set(c_int::or_undefined((comm.rank < cells).then_some(comm.rank)))
    }

    fn MPI_Topo_test(comm: Handle<Comm>, kind: Out<c_int>) -> Outcome {
        kind.set(comm.get()?.topology.as_ref().map_or(UNDEFINED, |it| match it.layout {
            Layout::Grid(_) => CART,
            Layout::Graph(_) => GRAPH,
            Layout::Distributed(_) => DIST_GRAPH,
        }))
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
        let [before, after] = comm.grid()?.shift(comm.rank, axis as usize, steps);
        source.set(before).and(destination.set(after))
    }
);
