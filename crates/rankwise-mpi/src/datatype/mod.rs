//! Datatypes. The object that a handle names has a [`Shape`], which never changes.

mod arrays;
mod basic;
mod create;
mod external;
mod pack;
mod recipe;
mod shape;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(test)]
pub(crate) use self::basic::predefined;
pub(crate) use self::basic::{Basic, Element, Format};
use self::recipe::Recipe;
pub(crate) use self::shape::Shape;
use crate::abi::*;
use crate::attribute::{Attributes, Name};
use crate::error::Outcome;
use crate::handle::{Handle, Held, Object, object};
use crate::pointer::Out;

pub(crate) struct Datatype {
    pub(crate) shape: Arc<Shape>,
    is_committed: AtomicBool,
    pub(crate) name: Name,
    pub(crate) attributes: Attributes,
}

type TypeOut = Out<Handle<Datatype>>;

object!(Datatype, "datatype", DATATYPE_NULL, ERR_TYPE, "MPI_Type", basic::find);

impl Datatype {
    pub(crate) fn byte() -> Held<Self> {
        Held::Borrowed(basic::find(BYTE).expect("it is predefined"))
    }

    fn new(shape: impl Into<Arc<Shape>>, is_committed: bool) -> Self {
        let (name, attributes) = Default::default();
        Self { shape: shape.into(), is_committed: is_committed.into(), name, attributes }
    }
}

impl Handle<Datatype> {
    #[inline(always)]
    pub(crate) fn committed(self) -> Outcome<Held<Datatype>> {
        let datatype = self.get()?;
        ensure!(datatype.is_committed.load(Relaxed), ERR_TYPE, "the datatype isn't committed");
        Ok(datatype)
    }

    fn shape(self) -> Outcome<Arc<Shape>> {
        Ok(self.get()?.shape.clone())
    }
}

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
        let shape = original.shape.repeated(1)?.made_by(Recipe::new(COMBINER_DUP, [old])?);
        let duplicate = Datatype::new(shape, original.is_committed.load(Relaxed));
        original.attributes.copy_to(old.0, &duplicate.attributes)?;
        out.create(duplicate)
    }

    fn MPI_Type_free(datatype: TypeOut) -> Outcome {
        let (object, number) = (datatype.freeable()?, datatype.get()?.0);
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
