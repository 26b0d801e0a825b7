//! The calls that take a datatype apart.

use std::ffi::c_int;

use super::TypeOut;
use crate::count::Count;
use crate::datatype::Datatype;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::pointer::Out;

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
        let recipe = &datatype.shape()?.recipe;
        let outs = [integers, addresses, counts, types];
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
        let recipe = &datatype.shape()?.recipe;
        let room = [most_integers, most_addresses, 0, most_types];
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
