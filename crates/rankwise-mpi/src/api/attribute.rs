//! The calls on attributes and names.

use std::env;
use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::*;
use crate::attribute::{Attributes, Copier, Deleter, Form, Key, Name, Value};
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::Outcome;
use crate::error_code::LAST_USED_CLASS;
use crate::handle::{Handle, Object, Table};
use crate::pointer::{Out, Text};
use crate::window::Win;

/// A kind of object that has attributes and a name.
pub(super) trait Attributed: Object {
    /// What its null handle is called.
    const NULL_NAME: &str;

    fn keys() -> &'static Table<Key>;
    fn attributes(&self) -> &Attributes;
    fn name(&self) -> &Name;

    /// If the key is a predefined one, its value, if that is set.
    fn predefined_value(&self, key: c_int) -> Option<Option<Value>>;
}

/// C gets the address of a predefined integer.
fn by_address<T: Copy + TryInto<isize>>(integer: &T) -> Value {
    let pointer = std::ptr::from_ref(integer).expose_provenance();
    Value { pointer, integer: (*integer).try_into().unwrap_or(0) }
}

fn of_comm(_: &Comm, key: c_int) -> Option<Option<Value>> {
    /// Our `mpiexec` sets it.
    static PROGRAM: LazyLock<Option<c_int>> =
        LazyLock::new(|| env::var("MPIEXEC_APPNUM").ok()?.parse().ok());
    let changing = |it: &AtomicI32| Value {
        pointer: it.as_ptr().expose_provenance(),
        integer: it.load(Relaxed) as isize,
    };
    Some(Some(match key {
        TAG_UB => by_address(&c_int::MAX),
        IO => by_address(&ANY_SOURCE),
        HOST => by_address(&PROC_NULL),
        WTIME_IS_GLOBAL => by_address(&0),
        LASTUSEDCODE => changing(&LAST_USED_CLASS),
        APPNUM => return Some(PROGRAM.as_ref().map(by_address)),
        UNIVERSE_SIZE => return Some(None),
        _ => return None,
    }))
}

fn of_window(win: &Win, key: c_int) -> Option<Option<Value>> {
    Some(Some(match key {
        WIN_BASE => Value { pointer: win.base, integer: win.base as isize },
        WIN_SIZE => by_address(&win.own().len),
        WIN_DISP_UNIT => by_address(&win.own().unit),
        WIN_CREATE_FLAVOR => by_address(&win.flavor),
        WIN_MODEL => by_address(&WIN_UNIFIED),
        _ => return None,
    }))
}

pub(super) fn set<T: Attributed>(owner: Handle<T>, key: c_int, word: usize, form: Form) -> Outcome {
    owner.get()?.attributes().set(owner.number(), T::keys().find(key)?, word, form)
}

pub(super) fn get<T: Attributed>(
    owner: Handle<T>,
    key: c_int,
    out: Out<usize>,
    flag: Out<c_int>,
    form: Form,
) -> Outcome {
    let owner = owner.get()?;
    // MPICH's predefined keys are odd, and Fortran has each as the next number.
    let for_c = if cfg!(mpich) { key.wrapping_sub(1) | 1 } else { key };
    let value = match owner.predefined_value(for_c) {
        Some(value) => value,
        None => owner.attributes().get(&*T::keys().find(key)?),
    };
    flag.set(value.is_some().into())?;
    let word = value.map(|it| if form == Form::POINTER { it.pointer } else { it.integer as usize });
    word.map_or(Ok(()), |word| out.set(word))
}

macro_rules! attributes {
    ($(
        $type:ident, $null_name:literal, $predefined:expr;
        $create:ident $(or $old_create:ident)?, $free:ident $(or $old_free:ident)?,
        $set:ident $(or $old_set:ident)?, $get:ident $(or $old_get:ident)?,
        $delete:ident $(or $old_delete:ident)?, $set_name:ident, $get_name:ident;
    )*) => {$(
        impl Attributed for $type {
            const NULL_NAME: &str = $null_name;

            fn keys() -> &'static Table<Key> {
                static KEYS: Table<Key> = Table::new();
                &KEYS
            }

            fn attributes(&self) -> &Attributes {
                &self.attributes
            }

            fn name(&self) -> &Name {
                &self.name
            }

            fn predefined_value(&self, key: c_int) -> Option<Option<Value>> {
                $predefined(self, key)
            }
        }

        export!(
            $(#[form(alias, $old_create)])?
            fn $create(
                copy: Option<Copier>, delete: Option<Deleter>, out: Out<c_int>, state: usize,
            ) -> Outcome {
                out.checked()?.set($type::keys().create(copy, delete, state))
            }

            $(#[form(alias, $old_free)])?
            fn $free(key: Out<c_int>) -> Outcome {
                $type::keys().free(key.get()?).and_then(|()| key.set(KEYVAL_INVALID))
            }

            $(#[form(alias, $old_set)])?
            fn $set(owner: Handle<$type>, key: c_int, value: usize) -> Outcome {
                set(owner, key, value, Form::POINTER)
            }

            $(#[form(alias, $old_get)])?
            fn $get(owner: Handle<$type>, key: c_int, out: Out<usize>, flag: Out<c_int>) -> Outcome {
                get(owner, key, out, flag, Form::POINTER)
            }

            $(#[form(alias, $old_delete)])?
            fn $delete(owner: Handle<$type>, key: c_int) -> Outcome {
                owner.get()?.attributes().delete(owner.number(), &*$type::keys().find(key)?)
            }

            fn $set_name(owner: Handle<$type>, name: Text) -> Outcome {
                owner.get()?.name().set(name)
            }

            fn $get_name(owner: Handle<$type>, out: Out<u8>, len: Out<c_int>) -> Outcome {
                let null = || Name::new($type::NULL_NAME).get(out, len);
                owner.optional()?.map_or_else(null, |it| it.name().get(out, len))
            }
        );
    )*};
}

attributes! {
    Comm, "MPI_COMM_NULL", of_comm;
    MPI_Comm_create_keyval or MPI_Keyval_create, MPI_Comm_free_keyval or MPI_Keyval_free,
    MPI_Comm_set_attr or MPI_Attr_put, MPI_Comm_get_attr or MPI_Attr_get,
    MPI_Comm_delete_attr or MPI_Attr_delete, MPI_Comm_set_name, MPI_Comm_get_name;

    Datatype, "MPI_DATATYPE_NULL", |_, _| None;
    MPI_Type_create_keyval, MPI_Type_free_keyval, MPI_Type_set_attr, MPI_Type_get_attr,
    MPI_Type_delete_attr, MPI_Type_set_name, MPI_Type_get_name;

    Win, "MPI_WIN_NULL", of_window;
    MPI_Win_create_keyval, MPI_Win_free_keyval, MPI_Win_set_attr, MPI_Win_get_attr,
    MPI_Win_delete_attr, MPI_Win_set_name, MPI_Win_get_name;
}
