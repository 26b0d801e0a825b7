//! What a program attaches to communicators and datatypes: attributes and names.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::handle::Table;
use crate::pointer::{Out, Text};

pub(crate) type Copier =
    unsafe extern "C" fn(usize, c_int, usize, usize, *mut usize, *mut c_int) -> c_int;
pub(crate) type Deleter = unsafe extern "C" fn(usize, c_int, usize, usize) -> c_int;

pub(crate) static COMM_KEYS: Table<Key> = Table::new();
pub(crate) static TYPE_KEYS: Table<Key> = Table::new();

pub(crate) struct Key {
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

    pub(crate) fn get(
        &self,
        keys: &Table<Key>,
        number: c_int,
        out: Out<usize>,
        flag: Out<c_int>,
    ) -> Outcome {
        self.key(keys, number)?;
        give(self.find(number).map(|it| it.1), out, flag)
    }

    pub(crate) fn set(
        &self,
        keys: &Table<Key>,
        owner: usize,
        number: c_int,
        value: Option<usize>,
    ) -> Outcome {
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
            let mut copy = value;
            let mut flag = c_int::from(key.copy.is_some());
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

    pub(crate) fn set(&self, name: Text) -> Outcome {
        name.bytes().map(|name| *self.0.lock() = name.trim_ascii_end().into())
    }

    pub(crate) fn get(&self, out: Out<u8>, len: Out<c_int>) -> Outcome {
        len.set(out.set_text(&self.0.lock(), MAX_OBJECT_NAME)? as c_int)
    }
}

pub(crate) fn give(value: Option<usize>, out: Out<usize>, flag: Out<c_int>) -> Outcome {
    flag.set(value.is_some().into())?;
    value.map_or(Ok(()), |value| out.set(value))
}

fn no_key(number: c_int) -> Error {
    Error::new(ERR_KEYVAL, format!("{number} is no key of the program's for such an object"))
}

pub(crate) fn create_key(
    keys: &Table<Key>,
    copy: Option<Copier>,
    delete: Option<Deleter>,
    out: Out<c_int>,
    state: usize,
) -> Outcome {
    let make = |number| Arc::new(Key { number: number as c_int, copy, delete, state });
    out.checked()?.set(keys.insert(make) as c_int)
}

pub(crate) fn free_key(keys: &Table<Key>, key: Out<c_int>) -> Outcome {
    let number = key.get()?;
    keys.remove(number as usize).ok_or_else(|| no_key(number))?;
    key.set(KEYVAL_INVALID)
}
