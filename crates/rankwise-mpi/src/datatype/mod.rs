//! Datatypes. The object that a handle names has a [`Shape`], which never changes.

pub(crate) mod basic;
mod external;
pub(crate) mod pack;
mod recipe;
pub(crate) mod runs;
mod shape;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use self::basic::{Basic, Element, Format};
pub(crate) use self::recipe::Recipe;
pub(crate) use self::shape::{Piece, Shape, too_large};
use crate::abi::*;
use crate::attribute::{Attributes, Name};
use crate::error::{Error, Outcome};
use crate::handle::{Handle, Held, object};

pub(crate) struct Datatype {
    pub(crate) shape: Arc<Shape>,
    pub(crate) is_committed: AtomicBool,
    pub(crate) name: Name,
    pub(crate) attributes: Attributes,
}

pub(crate) type Type = Handle<Datatype>;

object!(Datatype, "datatype", DATATYPE_NULL, ERR_TYPE, basic::find);

impl Datatype {
    pub(crate) fn byte() -> Held<Self> {
        Held::Borrowed(basic::find(BYTE).expect("it is predefined"))
    }

    pub(crate) fn new(shape: impl Into<Arc<Shape>>, is_committed: bool) -> Self {
        Self {
            shape: shape.into(),
            is_committed: is_committed.into(),
            name: Name::default(),
            attributes: Attributes::default(),
        }
    }
}

impl Handle<Datatype> {
    /// The datatype for a transfer of `count` copies. An empty one needs none.
    #[inline(always)]
    pub(crate) fn committed_for(self, count: usize) -> Outcome<Held<Datatype>> {
        match self.get() {
            Ok(datatype) if count == 0 || datatype.is_committed.load(Relaxed) => Ok(datatype),
            Ok(_) => Err(Error::new(ERR_TYPE, "the datatype isn't committed")),
            Err(_) if count == 0 => Ok(Datatype::byte()),
            Err(error) => Err(error),
        }
    }

    /// Its shape, if it is predefined and has no gaps.
    #[inline(always)]
    pub(crate) fn plain(self) -> Option<&'static Shape> {
        Some(&*basic::find(self.number())?.shape).filter(|it| it.is_dense(2))
    }

    pub(crate) fn shape(self) -> Outcome<Arc<Shape>> {
        Ok(self.get()?.shape.clone())
    }
}
