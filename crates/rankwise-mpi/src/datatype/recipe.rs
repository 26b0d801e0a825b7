//! The arguments with which a datatype was made, so that a program can take it apart.

use std::ffi::c_int;
use std::sync::Arc;

use super::{Datatype, Shape};
use crate::abi::*;
use crate::count::Count;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::pointer::Out;

const LASTING: [c_int; 4] =
    [COMBINER_NAMED, COMBINER_F90_INTEGER, COMBINER_F90_REAL, COMBINER_F90_COMPLEX];

#[derive(Default)]
pub(crate) struct Recipe {
    pub(crate) combiner: c_int,
    integers: Vec<c_int>,
    addresses: Vec<i64>,
    large_counts: Vec<i64>,
    pub(crate) types: Vec<Arc<Shape>>,
    /// For each of those, its handle if that can't be freed.
    lasting: Vec<Option<Handle<Datatype>>>,
}

impl Recipe {
    pub(super) fn named() -> Self {
        Self { combiner: COMBINER_NAMED, ..Self::default() }
    }

    pub(crate) fn new(
        combiner: c_int,
        handles: impl IntoIterator<Item = Handle<Datatype>>,
    ) -> Outcome<Self> {
        let mut recipe = Self { combiner, ..Self::default() };
        for handle in handles {
            let shape = handle.shape()?;
            recipe.lasting.push(LASTING.contains(&shape.recipe.combiner).then_some(handle));
            recipe.types.push(shape);
        }
        Ok(recipe)
    }

    pub(crate) fn integers(mut self, integers: &[c_int]) -> Self {
        self.integers.extend(integers);
        self
    }

    pub(crate) fn counts<C: Count>(mut self, counts: &[C]) -> Self {
        let counts = counts.iter().map(|&count| count.into());
        if C::IS_LARGE {
            self.large_counts.extend(counts);
        } else {
            self.integers.extend(counts.map(|count: i64| count as c_int));
        }
        self
    }

    /// Those of a constructor whose counts are `C`.
    pub(crate) fn addresses<C: Count>(mut self, addresses: &[i64]) -> Self {
        if C::IS_LARGE { &mut self.large_counts } else { &mut self.addresses }.extend(addresses);
        self
    }

    pub(crate) fn lengths(&self) -> [usize; 4] {
        [self.integers.len(), self.addresses.len(), self.large_counts.len(), self.types.len()]
    }

    pub(crate) fn check_small(&self) -> Outcome {
        ensure!(self.large_counts.is_empty(), ERR_TYPE, "it has large counts; use the `_c` form");
        Ok(())
    }

    pub(crate) fn write(
        &self,
        room: [i64; 4],
        integers: Out<c_int>,
        wide: [Out<i64>; 2],
        types: Out<Handle<Datatype>>,
    ) -> Outcome {
        ensure!(self.combiner != COMBINER_NAMED, ERR_TYPE, "a predefined datatype has no contents");
        let fits = self.lengths().into_iter().zip(room).all(|(len, room)| len as i64 <= room);
        ensure!(fits, ERR_ARG, "the arrays need the lengths {:?}", self.lengths());
        integers.fill(self.integers.iter().copied())?;
        wide[0].fill(self.addresses.iter().copied())?;
        wide[1].fill(self.large_counts.iter().copied())?;
        types.fill(self.handles())
    }

    /// A handle for each of its types. Those of derived ones are new.
    pub(crate) fn handles(&self) -> impl Iterator<Item = Handle<Datatype>> {
        let fresh = |shape: &Arc<Shape>| Handle::of(Datatype::new(shape.clone(), true));
        self.types.iter().zip(&self.lasting).map(move |(it, own)| own.unwrap_or_else(|| fresh(it)))
    }
}
