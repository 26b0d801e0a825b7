//! What a program attaches to communicators and datatypes: attributes and names.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;

use parking_lot::Mutex;

use crate::abi::*;
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::{Error, Outcome};
use crate::error_code::LAST_USED_CLASS;
use crate::handle::{Handle, Table};
use crate::pointer::{Out, Text};

type Copier = unsafe extern "C" fn(usize, c_int, usize, usize, *mut usize, *mut c_int) -> c_int;
type Deleter = unsafe extern "C" fn(usize, c_int, usize, usize) -> c_int;

static COMM_KEYS: Table<Key> = Table::new();
static TYPE_KEYS: Table<Key> = Table::new();

struct Key {
    number: c_int,
    /// It may be the constant that stands for a plain copy.
    copy: Option<Copier>,
    delete: Option<Deleter>,
    state: usize,
}

/// Keys and values, oldest first. No callback runs under the lock, since it may come back here.
#[derive(Default)]
pub(crate) struct Attributes(Mutex<Vec<(Arc<Key>, usize)>>);

impl Attributes {
    fn find(&self, number: c_int) -> Option<(Arc<Key>, usize)> {
        self.0.lock().iter().find(|it| it.0.number == number).cloned()
    }

    /// A key that was freed still serves its attributes.
    fn key(&self, keys: &Table<Key>, number: c_int) -> Outcome<Arc<Key>> {
        let key = keys.get(number as usize).or_else(|| Some(self.find(number)?.0));
        key.ok_or_else(|| no_key(number))
    }

    fn get(&self, keys: &Table<Key>, number: c_int, out: Out<usize>, flag: Out<c_int>) -> Outcome {
        self.key(keys, number)?;
        give(self.find(number).map(|it| it.1), out, flag)
    }

    fn set(&self, keys: &Table<Key>, owner: usize, number: c_int, value: Option<usize>) -> Outcome {
        let key = self.key(keys, number)?;
        self.delete(owner, number)?;
        self.0.lock().extend(value.map(|value| (key, value)));
        Ok(())
    }

    fn delete(&self, owner: usize, number: c_int) -> Outcome {
        if let Some((key, value)) = self.find(number)
            && let Some(delete) = key.delete
        {
            // SAFETY: the program has given it for this.
            Error::of_callback(unsafe { delete(owner, number, value, key.state) })?;
        }
        self.0.lock().retain(|it| it.0.number != number);
        Ok(())
    }

    /// Deletes all, the newest first.
    pub(crate) fn clear(&self, owner: usize) -> Outcome {
        let newest = || self.0.lock().last().map(|it| it.0.number);
        std::iter::from_fn(newest).try_for_each(|number| self.delete(owner, number))
    }

    /// Gives a duplicate of `owner` what the keys' callbacks say.
    pub(crate) fn copy_to(&self, owner: usize, duplicate: &Self) -> Outcome {
        let all = self.0.lock().clone();
        for (key, value) in all {
            let (mut copy, mut flag) = (value, c_int::from(key.copy.is_some()));
            if let Some(function) = key.copy.filter(|&it| it as usize != COMM_DUP_FN) {
                // SAFETY: the program has given it for this.
                let code =
                    unsafe { function(owner, key.number, key.state, value, &mut copy, &mut flag) };
                Error::of_callback(code)?;
            }
            duplicate.0.lock().extend((flag != 0).then_some((key, copy)));
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Name(Mutex<Vec<u8>>);

impl Name {
    pub(crate) fn new(name: impl Into<Vec<u8>>) -> Self {
        Self(Mutex::new(name.into()))
    }

    fn set(&self, name: Text) -> Outcome {
        name.bytes().map(|name| *self.0.lock() = name.trim_ascii_end().into())
    }

    fn get(&self, out: Out<u8>, len: Out<c_int>) -> Outcome {
        len.set(out.set_text(&self.0.lock(), MAX_OBJECT_NAME)? as c_int)
    }
}

fn give(value: Option<usize>, out: Out<usize>, flag: Out<c_int>) -> Outcome {
    flag.set(value.is_some().into())?;
    value.map_or(Ok(()), |value| out.set(value))
}

fn no_key(number: c_int) -> Error {
    Error::new(ERR_KEYVAL, format!("{number} is no key of the program's for such an object"))
}

fn create(
    keys: &Table<Key>,
    copy: Option<Copier>,
    delete: Option<Deleter>,
    out: Out<c_int>,
    state: usize,
) -> Outcome {
    let make = |number| Arc::new(Key { number: number as c_int, copy, delete, state });
    out.checked()?.set(keys.insert(make) as c_int)
}

fn free(keys: &Table<Key>, key: Out<c_int>) -> Outcome {
    let number = key.get()?;
    keys.remove(number as usize).ok_or_else(|| no_key(number))?;
    key.set(KEYVAL_INVALID)
}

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
        create(&COMM_KEYS, copy, delete, out, state)
    }

    #[form(alias, MPI_Keyval_free)]
    fn MPI_Comm_free_keyval(key: Out<c_int>) -> Outcome {
        free(&COMM_KEYS, key)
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
        create(&TYPE_KEYS, copy, delete, out, state)
    }

    fn MPI_Type_free_keyval(key: Out<c_int>) -> Outcome {
        free(&TYPE_KEYS, key)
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
