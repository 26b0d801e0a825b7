//! The calls on datatypes.

mod arrays;
mod basic;
pub(super) mod create;
mod pack;
mod recipe;

use std::sync::atomic::Ordering::Relaxed;

use crate::abi::*;
use crate::datatype::{Datatype, Recipe};
use crate::error::Outcome;
use crate::handle::{Handle, Object};
use crate::pointer::Out;

type TypeOut = Out<Handle<Datatype>>;

/// Bounds are `MPI_Aint` in one form and `MPI_Count` in the others.
fn bounds(lower: isize, extent: isize, outs: [Out<isize>; 2]) -> Outcome {
    outs[0].set(lower).and(outs[1].set(extent))
}

export!(
    fn MPI_Type_commit(datatype: TypeOut) -> Outcome {
        datatype.get()?.get().map(|it| it.is_committed.store(true, Relaxed))
    }

    fn MPI_Type_dup(old: Handle<Datatype>, out: TypeOut) -> Outcome {
        let original = old.get()?;
        let out = out.cleared()?;
        let shape = original.shape.repeated(1)?.made_by(Recipe::new(COMBINER_DUP, [old])?);
        let duplicate = Datatype::new(shape, original.is_committed.load(Relaxed));
        original.attributes.copy_to(old.number(), &duplicate.attributes)?;
        out.create(duplicate)
    }

    fn MPI_Type_free(datatype: TypeOut) -> Outcome {
        let object = datatype.freeable()?;
        let number = datatype.get()?.number();
        object.attributes.clear(number)?;
        // A pending call passes the handle to the program's operator.
        Datatype::table().let_linger(number, &object);
        datatype.free()
    }

    #[form(alias, MPI_Type_size_x)]
    fn MPI_Type_size<C>(datatype: Handle<Datatype>, size: Out<C>) -> Outcome {
        size.set(C::or_undefined(datatype.get()?.shape.size))
    }

    #[form(alias, MPI_Type_get_extent_x)]
    fn MPI_Type_get_extent<C>(
        datatype: Handle<Datatype>,
        lower: Out<isize>,
        extent: Out<isize>,
    ) -> Outcome {
        datatype.shape().and_then(|it| bounds(it.lower, it.extent, [lower, extent]))
    }

    #[form(alias, MPI_Type_get_true_extent_x)]
    fn MPI_Type_get_true_extent<C>(
        datatype: Handle<Datatype>,
        lower: Out<isize>,
        extent: Out<isize>,
    ) -> Outcome {
        datatype.shape().and_then(|it| bounds(it.true_lower, it.true_extent, [lower, extent]))
    }
);
