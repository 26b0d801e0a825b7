//! The constructors of derived datatypes, but for arrays.

use std::ffi::c_int;

use super::TypeOut;
use crate::abi::*;
use crate::count::Count;
use crate::datatype::{Datatype, Piece, Recipe, Shape, too_large};
use crate::error::Outcome;
use crate::handle::Handle;
use crate::pointer::Array;

pub(super) fn give(shape: Shape, recipe: Recipe, out: TypeOut) -> Outcome {
    out.create(Datatype::new(shape.made_by(recipe), false))
}

pub(super) fn scaled(count: isize, bytes: isize) -> Outcome<isize> {
    count.checked_mul(bytes).ok_or_else(too_large)
}

fn vector<C: Count>(recipe: Recipe, [blocks, len]: [C; 2], stride: isize, out: TypeOut) -> Outcome {
    let block = Piece::block(0, len.count()?, &recipe.types[0]);
    give(Shape::of([Piece { blocks: blocks.count()?, stride, ..block }])?, recipe, out)
}

/// Blocks at `offsets`. The lengths and the recipe's types each have one for all, or one for each.
fn indexed<C: Count>(
    recipe: Recipe,
    lengths: &[C],
    offsets: &[impl Count],
    out: TypeOut,
) -> Outcome {
    let is_in_extents = [COMBINER_INDEXED, COMBINER_INDEXED_BLOCK].contains(&recipe.combiner);
    let blocks = offsets.iter().zip(lengths.iter().cycle()).zip(recipe.types.iter().cycle());
    let pieces = blocks.map(|((offset, len), of)| {
        let offset = scaled(offset.offset(), if is_in_extents { of.extent } else { 1 })?;
        Ok(Piece::block(offset, len.count()?, of))
    });
    let shape = Shape::of(pieces.collect::<Outcome<Vec<_>>>()?)?;
    give(if recipe.combiner == COMBINER_STRUCT { shape.padded()? } else { shape }, recipe, out)
}

fn counted<C: Count>(combiner: c_int, old: Handle<Datatype>, counts: &[C]) -> Outcome<Recipe> {
    Ok(Recipe::new(combiner, [old])?.counts(counts))
}

export!(
    fn MPI_Type_contiguous<C>(count: C, old: Handle<Datatype>, out: TypeOut) -> Outcome {
        give(
            old.shape()?.repeated(count.count()?)?,
            counted(COMBINER_CONTIGUOUS, old, &[count])?,
            out,
        )
    }

    fn MPI_Type_vector<C>(
        count: C,
        len: C,
        stride: C,
        old: Handle<Datatype>,
        out: TypeOut,
    ) -> Outcome {
        let recipe = counted(COMBINER_VECTOR, old, &[count, len, stride])?;
        vector(recipe, [count, len], scaled(stride.offset(), old.shape()?.extent)?, out)
    }

    fn MPI_Type_create_hvector<C>(
        count: C,
        len: C,
        stride: i64,
        old: Handle<Datatype>,
        out: TypeOut,
    ) -> Outcome {
        let recipe = counted(COMBINER_HVECTOR, old, &[count, len])?.addresses::<C>(&[stride]);
        vector(recipe, [count, len], stride.offset(), out)
    }

    fn MPI_Type_indexed<C>(
        count: C,
        lengths: Array<C>,
        offsets: Array<C>,
        old: Handle<Datatype>,
        out: TypeOut,
    ) -> Outcome {
        let lengths = lengths.first(count.count()?)?;
        let offsets = offsets.first(count.count()?)?;
        let recipe = counted(COMBINER_INDEXED, old, &[count])?.counts(&lengths).counts(&offsets);
        indexed(recipe, &lengths, &offsets, out)
    }

    fn MPI_Type_create_hindexed<C>(
        count: C,
        lengths: Array<C>,
        offsets: Array<i64>,
        old: Handle<Datatype>,
        out: TypeOut,
    ) -> Outcome {
        let lengths = lengths.first(count.count()?)?;
        let offsets = offsets.first(count.count()?)?;
        let recipe = counted(COMBINER_HINDEXED, old, &[count])?.counts(&lengths);
        indexed(recipe.addresses::<C>(&offsets), &lengths, &offsets, out)
    }

    fn MPI_Type_create_indexed_block<C>(
        count: C,
        len: C,
        offsets: Array<C>,
        old: Handle<Datatype>,
        out: TypeOut,
    ) -> Outcome {
        let offsets = offsets.first(count.count()?)?;
        let recipe = counted(COMBINER_INDEXED_BLOCK, old, &[count, len])?.counts(&offsets);
        indexed(recipe, &[len], &offsets, out)
    }

    fn MPI_Type_create_hindexed_block<C>(
        count: C,
        len: C,
        offsets: Array<i64>,
        old: Handle<Datatype>,
        out: TypeOut,
    ) -> Outcome {
        let offsets = offsets.first(count.count()?)?;
        let recipe = counted(COMBINER_HINDEXED_BLOCK, old, &[count, len])?.addresses::<C>(&offsets);
        indexed(recipe, &[len], &offsets, out)
    }

    fn MPI_Type_create_struct<C>(
        count: C,
        lengths: Array<C>,
        offsets: Array<i64>,
        types: Array<Handle<Datatype>>,
        out: TypeOut,
    ) -> Outcome {
        let lengths = lengths.first(count.count()?)?;
        let offsets = offsets.first(count.count()?)?;
        let recipe = Recipe::new(COMBINER_STRUCT, types.values(lengths.len())?)?;
        indexed(
            recipe.counts(&[count]).counts(&lengths).addresses::<C>(&offsets),
            &lengths,
            &offsets,
            out,
        )
    }

    fn MPI_Type_create_resized<C>(
        old: Handle<Datatype>,
        lower: i64,
        extent: i64,
        out: TypeOut,
    ) -> Outcome {
        let recipe = Recipe::new(COMBINER_RESIZED, [old])?.addresses::<C>(&[lower, extent]);
        give(old.shape()?.repeated(1)?.resized(lower.offset(), extent.offset()), recipe, out)
    }
);
