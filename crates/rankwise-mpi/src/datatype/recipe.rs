//! The arguments with which a datatype was made, so that a program can take it apart.

use std::ffi::c_int;
use std::sync::Arc;

use super::{Datatype, Shape, TypeOut};
use crate::abi::*;
use crate::error::Outcome;
use crate::export::Count;
use crate::handle::Handle;
use crate::pointer::Out;

const LASTING: [c_int; 4] =
    [COMBINER_NAMED, COMBINER_F90_INTEGER, COMBINER_F90_REAL, COMBINER_F90_COMPLEX];

#[derive(Default)]
pub(super) struct Recipe {
    pub(super) combiner: c_int,
    integers: Vec<c_int>,
    addresses: Vec<i64>,
    large_counts: Vec<i64>,
    pub(super) types: Vec<Arc<Shape>>,
    /// For each of those, its handle if that can't be freed.
    lasting: Vec<Option<Handle<Datatype>>>,
}

impl Recipe {
    pub(super) fn named() -> Self {
        Self { combiner: COMBINER_NAMED, ..Self::default() }
    }

    pub(super) fn new(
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

    pub(super) fn integers(mut self, integers: &[c_int]) -> Self {
        self.integers.extend(integers);
        self
    }

    pub(super) fn counts<C: Count>(mut self, counts: &[C]) -> Self {
        let counts = counts.iter().map(|&count| count.into());
        if C::IS_LARGE {
            self.large_counts.extend(counts);
        } else {
            self.integers.extend(counts.map(|count: i64| count as c_int));
        }
        self
    }

    /// Those of a constructor whose counts are `C`.
    pub(super) fn addresses<C: Count>(mut self, addresses: &[i64]) -> Self {
        if C::IS_LARGE { &mut self.large_counts } else { &mut self.addresses }.extend(addresses);
        self
    }

    fn lengths(&self) -> [usize; 4] {
        [self.integers.len(), self.addresses.len(), self.large_counts.len(), self.types.len()]
    }

    fn check_small(&self) -> Outcome {
        ensure!(self.large_counts.is_empty(), ERR_TYPE, "it has large counts; use the `_c` form");
        Ok(())
    }

    fn write(
        &self,
        room: [i64; 4],
        integers: Out<c_int>,
        wide: [Out<i64>; 2],
        types: TypeOut,
    ) -> Outcome {
        ensure!(self.combiner != COMBINER_NAMED, ERR_TYPE, "a predefined datatype has no contents");
        let fits = self.lengths().into_iter().zip(room).all(|(len, room)| len as i64 <= room);
        ensure!(fits, ERR_ARG, "the arrays need the lengths {:?}", self.lengths());
        integers.fill(self.integers.iter().copied())?;
        wide[0].fill(self.addresses.iter().copied())?;
        wide[1].fill(self.large_counts.iter().copied())?;
        let fresh = |shape: &Arc<Shape>| Handle::of(Datatype::new(shape.clone(), true));
        types.fill(
            self.types.iter().zip(&self.lasting).map(|(it, own)| own.unwrap_or_else(|| fresh(it))),
        )
    }
}

export!(
    fn MPI_Type_get_envelope(
        datatype: Handle<Datatype>,
        integers: Out<c_int>,
        addresses: Out<c_int>,
        types: Out<c_int>,
        combiner: Out<c_int>,
    ) -> Outcome {
        let recipe = &datatype.shape()?.recipe;
        let lengths = recipe.check_small().map(|()| recipe.lengths().map(c_int::or_undefined))?;
        integers.set(lengths[0]).and(addresses.set(lengths[1])).and(types.set(lengths[3]))?;
        combiner.set(recipe.combiner)
    }

    fn MPI_Type_get_envelope_c(
        datatype: Handle<Datatype>,
        integers: Out<usize>,
        addresses: Out<usize>,
        counts: Out<usize>,
        types: Out<usize>,
        combiner: Out<c_int>,
    ) -> Outcome {
        let (recipe, outs) = (&datatype.shape()?.recipe, [integers, addresses, counts, types]);
        outs.into_iter().zip(recipe.lengths()).try_for_each(|(out, len)| out.set(len))?;
        combiner.set(recipe.combiner)
    }

    fn MPI_Type_get_contents(
        datatype: Handle<Datatype>,
        most_integers: c_int,
        most_addresses: c_int,
        most_types: c_int,
        integers: Out<c_int>,
        addresses: Out<i64>,
        types: TypeOut,
    ) -> Outcome {
        let (recipe, room) =
            (&datatype.shape()?.recipe, [most_integers, most_addresses, 0, most_types]);
        recipe.check_small()?;
        recipe.write(room.map(i64::from), integers, [addresses; 2], types)
    }

    fn MPI_Type_get_contents_c(
        datatype: Handle<Datatype>,
        most_integers: i64,
        most_addresses: i64,
        most_counts: i64,
        most_types: i64,
        integers: Out<c_int>,
        addresses: Out<i64>,
        counts: Out<i64>,
        types: TypeOut,
    ) -> Outcome {
        let room = [most_integers, most_addresses, most_counts, most_types];
        datatype.shape()?.recipe.write(room, integers, [addresses, counts], types)
    }
);
