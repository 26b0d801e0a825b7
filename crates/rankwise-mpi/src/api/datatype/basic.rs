//! The calls that find a predefined datatype by its properties.

use std::ffi::c_int;
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::TypeOut;
use crate::abi::*;
use crate::datatype::Basic::{self, *};
use crate::datatype::Element::{self, Pair, Single};
use crate::datatype::Format::{self, *};
use crate::datatype::basic::{LONG_DOUBLE, predefined};
use crate::datatype::{Datatype, Recipe, Shape};
use crate::error::{Error, Outcome};
use crate::handle::Handle;

/// The last in the table is Fortran's, whose name gives its size.
fn sized(wanted: impl Fn(Basic) -> bool) -> Outcome<Handle<Datatype>> {
    let row = predefined().rfind(|it| matches!(it.1, Single(basic) if wanted(basic)));
    row.map(|it| Handle::at(it.0)).ok_or_else(no_such_type)
}

fn no_such_type() -> Error {
    Error::new(ERR_ARG, "there is no such type")
}

/// The first of gfortran's kinds with so many digits and such a range of decimal exponents.
fn real_kind(digits: c_int, range: c_int) -> Outcome<Format> {
    let kinds = [(Float, 6, 37), (Double, 15, 307), (LONG_DOUBLE, 18, 4931), (Quad, 33, 4931)];
    let kind = kinds.into_iter().find(|it| digits <= it.1 && range <= it.2);
    kind.map(|it| it.0).ok_or_else(no_such_type)
}

/// These count as predefined: the same arguments give the same handle, and no one frees it.
fn fortran_90(combiner: c_int, arguments: &[c_int], basic: Basic, out: TypeOut) -> Outcome {
    type Known = Vec<((c_int, Vec<c_int>), Handle<Datatype>)>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    let mut known = KNOWN.lock();
    let key = (combiner, arguments.to_vec());
    if let Some((_, handle)) = known.iter().find(|it| it.0 == key) {
        return out.set(*handle);
    }
    let recipe = Recipe::new(combiner, [])?.integers(arguments);
    out.create(Datatype::new(Shape::basic(basic, basic.size()).made_by(recipe), true))?;
    known.push((key, out.get()?));
    Ok(())
}

export!(
    fn MPI_Type_match_size(class: c_int, size: c_int, out: TypeOut) -> Outcome {
        let is_of_class = |basic| match basic {
            Signed(_) => class == TYPECLASS_INTEGER,
            Logical(_) => class == TYPECLASS_LOGICAL,
            Real(_) => class == TYPECLASS_REAL,
            Complex(_) => class == TYPECLASS_COMPLEX,
            Unsigned(_) | Byte => false,
        };
        out.set(sized(|basic| is_of_class(basic) && basic.size() == size as usize)?)
    }

    fn MPI_Type_get_value_index(
        value: Handle<Datatype>,
        index: Handle<Datatype>,
        out: TypeOut,
    ) -> Outcome {
        let elements = [value.shape()?.element, index.shape()?.element];
        let is_it = |row: &(usize, Element)| matches!(row.1, Pair(a, b @ Signed(_)) if elements == [Some(Single(a)), Some(Single(b))]);
        let row =
            predefined().find(is_it).filter(|_| value.is_predefined() && index.is_predefined());
        out.set(row.map_or(Handle::null(), |it| Handle::at(it.0)))
    }

    fn MPI_Type_create_f90_integer(range: c_int, out: TypeOut) -> Outcome {
        let kind = [(1, 2), (2, 4), (4, 9), (8, 18), (16, 38)].into_iter().find(|it| range <= it.1);
        fortran_90(COMBINER_F90_INTEGER, &[range], Signed(kind.ok_or_else(no_such_type)?.0), out)
    }

    fn MPI_Type_create_f90_real(digits: c_int, range: c_int, out: TypeOut) -> Outcome {
        fortran_90(COMBINER_F90_REAL, &[digits, range], Real(real_kind(digits, range)?), out)
    }

    fn MPI_Type_create_f90_complex(digits: c_int, range: c_int, out: TypeOut) -> Outcome {
        fortran_90(COMBINER_F90_COMPLEX, &[digits, range], Complex(real_kind(digits, range)?), out)
    }
);
