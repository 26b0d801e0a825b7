//! Datatypes for parts of arrays, which are built one dimension at a time.

use std::ffi::c_int;
use std::sync::Arc;

use super::TypeOut;
use super::create::{give, scaled};
use crate::abi::*;
use crate::count::Count;
use crate::datatype::{Datatype, Piece, Recipe, Shape};
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::pointer::Array;

/// Of `size` indices, those in blocks of `len` that begin at `start` and each `period` from there.
struct Dimension {
    size: usize,
    start: usize,
    len: usize,
    period: usize,
}

impl Dimension {
    fn over(&self, inner: &Arc<Shape>) -> Outcome<Shape> {
        let &Self { size, start, len, period } = self;
        let bytes = |index: usize| scaled(index.min(size) as isize, inner.extent);
        let blocks =
            size.checked_sub(start.saturating_add(len)).map_or(0, |room| room / period + 1);
        let whole =
            Piece { blocks, stride: bytes(period)?, ..Piece::block(bytes(start)?, len, inner) };
        let last = start.saturating_add(blocks.saturating_mul(period));
        let cut = Piece::block(bytes(last)?, size.saturating_sub(last), inner);
        Ok(Shape::of([whole, cut])?.resized(0, bytes(size)?))
    }
}

fn array(recipe: Recipe, mut dimensions: Vec<Dimension>, order: c_int, out: TypeOut) -> Outcome {
    ensure!([ORDER_C, ORDER_FORTRAN].contains(&order), ERR_ARG, "{order} is no order");
    if order == ORDER_C {
        dimensions.reverse();
    }
    let element = recipe.types[0].repeated(1)?;
    give(dimensions.iter().try_fold(element, |inner, it| it.over(&inner.into()))?, recipe, out)
}

/// The indices of the process at `place` of `processes`.
fn distributed(
    size: usize,
    kind: c_int,
    len: c_int,
    place: usize,
    processes: usize,
) -> Outcome<Dimension> {
    let least = size.div_ceil(processes).max(1);
    let given = usize::try_from(len).unwrap_or(0);
    let len = match (kind, len) {
        (DISTRIBUTE_NONE, _) | (DISTRIBUTE_BLOCK, DISTRIBUTE_DFLT_DARG) => least,
        (DISTRIBUTE_CYCLIC, DISTRIBUTE_DFLT_DARG) => 1,
        (DISTRIBUTE_BLOCK, _) if given >= least => given,
        (DISTRIBUTE_CYCLIC, 1..) => given,
        _ => {
            return Err(Error::new(
                ERR_ARG,
                format!("distribution {kind} can't have blocks of {len}"),
            ));
        }
    };
    Ok(Dimension { size, start: place * len, len, period: processes * len })
}

export!(
    fn MPI_Type_create_subarray<C>(
        rank: c_int,
        sizes: Array<C>,
        lengths: Array<C>,
        starts: Array<C>,
        order: c_int,
        old: Handle<Datatype>,
        out: TypeOut,
    ) -> Outcome {
        let count = rank.count()?;
        let sizes = sizes.first(count)?;
        let lengths = lengths.first(count)?;
        let starts = starts.first(count)?;
        let dimension = |axis: usize| {
            let [size, len, start] = [&sizes, &lengths, &starts].map(|it| it[axis].count());
            let size = size?;
            let len = len?;
            let start = start?;
            ensure!(start + len <= size, ERR_ARG, "dimension {axis} reaches past its {size}");
            Ok(Dimension { size, start, len, period: usize::MAX })
        };
        let recipe = Recipe::new(COMBINER_SUBARRAY, [old])?.integers(&[rank]);
        let recipe = recipe.counts(&sizes).counts(&lengths).counts(&starts).integers(&[order]);
        array(recipe, (0..count).map(dimension).collect::<Outcome<_>>()?, order, out)
    }

    fn MPI_Type_create_darray<C>(
        processes: c_int,
        process: c_int,
        rank: c_int,
        sizes: Array<C>,
        kinds: Array<c_int>,
        lengths: Array<c_int>,
        grid: Array<c_int>,
        order: c_int,
        old: Handle<Datatype>,
        out: TypeOut,
    ) -> Outcome {
        let count = rank.count()?;
        let sizes = sizes.first(count)?;
        let kinds = kinds.first(count)?;
        let lengths = lengths.first(count)?;
        let grid = grid.first(count)?;
        let cells =
            grid.iter().try_fold(1, |all: c_int, &it| all.checked_mul(it).filter(|_| it > 0));
        ensure!(cells == Some(processes), ERR_ARG, "the grid hasn't {processes} processes");
        ensure!((0..processes).contains(&process), ERR_RANK, "there is no rank {process}");
        // The grid is in C's order, whatever the array's.
        let dimension = |axis: usize| {
            let place = process / grid[axis + 1..].iter().product::<c_int>() % grid[axis];
            distributed(
                sizes[axis].count()?,
                kinds[axis],
                lengths[axis],
                place as usize,
                grid[axis] as usize,
            )
        };
        let recipe = Recipe::new(COMBINER_DARRAY, [old])?.integers(&[processes, process, rank]);
        let recipe =
            recipe.counts(&sizes).integers(&[&kinds[..], &lengths, &grid, &[order]].concat());
        array(recipe, (0..count).map(dimension).collect::<Outcome<_>>()?, order, out)
    }
);
