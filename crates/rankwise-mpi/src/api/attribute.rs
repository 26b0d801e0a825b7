//! The calls on attributes and names.

use std::ffi::c_int;
use std::sync::atomic::AtomicI32;

use crate::abi::*;
use crate::attribute::{COMM_KEYS, Copier, Deleter, Name, TYPE_KEYS, create_key, free_key, give};
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::Outcome;
use crate::error_code::LAST_USED_CLASS;
use crate::handle::Handle;
use crate::pointer::{Out, Text};

/// A predefined attribute of communicators, whose value is the address of an `int`.
fn predefined(key: c_int) -> Option<Option<usize>> {
    static VALUES: [AtomicI32; 4] = [
        AtomicI32::new(c_int::MAX),
        AtomicI32::new(ANY_SOURCE),
        AtomicI32::new(PROC_NULL),
        AtomicI32::new(0),
    ];
    let value = match key {
        TAG_UB => &VALUES[0],
        IO => &VALUES[1],
        HOST => &VALUES[2],
        WTIME_IS_GLOBAL => &VALUES[3],
        LASTUSEDCODE => &LAST_USED_CLASS,
        APPNUM | UNIVERSE_SIZE => return Some(None),
        _ => return None,
    };
    Some(Some(value.as_ptr().expose_provenance()))
}

export!(
    #[form(alias, MPI_Keyval_create)]
    fn MPI_Comm_create_keyval(
        copy: Option<Copier>,
        delete: Option<Deleter>,
        out: Out<c_int>,
        state: usize,
    ) -> Outcome {
        create_key(&COMM_KEYS, copy, delete, out, state)
    }

    #[form(alias, MPI_Keyval_free)]
    fn MPI_Comm_free_keyval(key: Out<c_int>) -> Outcome {
        free_key(&COMM_KEYS, key)
    }

    #[form(alias, MPI_Attr_put)]
    fn MPI_Comm_set_attr(comm: Handle<Comm>, key: c_int, value: usize) -> Outcome {
        comm.get()?.attributes.set(&COMM_KEYS, comm.0, key, Some(value))
    }

    #[form(alias, MPI_Attr_get)]
    fn MPI_Comm_get_attr(
        comm: Handle<Comm>,
        key: c_int,
        out: Out<usize>,
        flag: Out<c_int>,
    ) -> Outcome {
        let comm = comm.get()?;
        match predefined(key) {
            Some(value) => give(value, out, flag),
            None => comm.attributes.get(&COMM_KEYS, key, out, flag),
        }
    }

    #[form(alias, MPI_Attr_delete)]
    fn MPI_Comm_delete_attr(comm: Handle<Comm>, key: c_int) -> Outcome {
        comm.get()?.attributes.set(&COMM_KEYS, comm.0, key, None)
    }

    fn MPI_Comm_set_name(comm: Handle<Comm>, name: Text) -> Outcome {
        comm.get()?.name.set(name)
    }

    fn MPI_Comm_get_name(comm: Handle<Comm>, out: Out<u8>, len: Out<c_int>) -> Outcome {
        comm.optional()?
            .map_or_else(|| Name::new("MPI_COMM_NULL").get(out, len), |it| it.name.get(out, len))
    }

    fn MPI_Type_create_keyval(
        copy: Option<Copier>,
        delete: Option<Deleter>,
        out: Out<c_int>,
        state: usize,
    ) -> Outcome {
        create_key(&TYPE_KEYS, copy, delete, out, state)
    }

    fn MPI_Type_free_keyval(key: Out<c_int>) -> Outcome {
        free_key(&TYPE_KEYS, key)
    }

    fn MPI_Type_set_attr(datatype: Handle<Datatype>, key: c_int, value: usize) -> Outcome {
        datatype.get()?.attributes.set(&TYPE_KEYS, datatype.0, key, Some(value))
    }

    fn MPI_Type_get_attr(
        datatype: Handle<Datatype>,
        key: c_int,
        out: Out<usize>,
        flag: Out<c_int>,
    ) -> Outcome {
        datatype.get()?.attributes.get(&TYPE_KEYS, key, out, flag)
    }

    fn MPI_Type_delete_attr(datatype: Handle<Datatype>, key: c_int) -> Outcome {
        datatype.get()?.attributes.set(&TYPE_KEYS, datatype.0, key, None)
    }

    fn MPI_Type_set_name(datatype: Handle<Datatype>, name: Text) -> Outcome {
        datatype.get()?.name.set(name)
    }

    fn MPI_Type_get_name(datatype: Handle<Datatype>, out: Out<u8>, len: Out<c_int>) -> Outcome {
        let null = || Name::new("MPI_DATATYPE_NULL").get(out, len);
        datatype.optional()?.map_or_else(null, |it| it.name.get(out, len))
    }
);
