//! What a program attaches to communicators, datatypes and windows: attributes and names.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::handle::Table;
use crate::pointer::{Out, Text};

pub(crate) type Copier =
    unsafe extern "C" fn(Word, c_int, usize, usize, *mut usize, *mut c_int) -> c_int;
pub(crate) type Deleter = unsafe extern "C" fn(Word, c_int, usize, usize) -> c_int;

/// MPICH's bindings for Fortran and C++ have these call a key's functions, which come first.
pub(crate) struct Proxies {
    pub(crate) copy: CopyProxy,
    pub(crate) delete: DeleteProxy,
}

pub(crate) type CopyProxy =
    unsafe extern "C" fn(Copier, Word, c_int, usize, Form, usize, *mut usize, *mut c_int) -> c_int;
pub(crate) type DeleteProxy =
    unsafe extern "C" fn(Deleter, Word, c_int, Form, usize, usize) -> c_int;

/// How a language has an attribute: C as a pointer, and Fortran as an integer of either width.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct Form(c_int);

impl Form {
    pub(crate) const POINTER: Self = Self(0);
}

/// An attribute as each language gets it.
#[derive(Clone, Copy)]
pub(crate) struct Value {
    pub(crate) pointer: usize,
    pub(crate) integer: isize,
}

pub(crate) struct Key {
    number: c_int,
    /// It may be the constant that stands for a plain copy.
    copy: Option<Copier>,
    delete: Option<Deleter>,
    state: usize,
    pub(crate) proxies: OnceLock<Proxies>,
}

#[derive(Clone)]
struct Attribute {
    key: Arc<Key>,
    form: Form,
    /// It stays in place, since C gets the address of what Fortran has set.
    word: Arc<usize>,
}

impl Attribute {
    fn value(&self) -> Value {
        let address = Arc::as_ptr(&self.word).expose_provenance();
        let pointer = if self.form == Form::POINTER { *self.word } else { address };
        Value { pointer, integer: *self.word as isize }
    }

    fn delete(&self, owner: Word) -> Outcome {
        let Key { number, delete: Some(delete), state, .. } = *self.key else { return Ok(()) };
        // SAFETY: the program has given them for this.
        Error::of_callback(unsafe {
            match self.key.proxies.get() {
                Some(it) => (it.delete)(delete, owner, number, self.form, *self.word, state),
                None => delete(owner, number, self.value().pointer, state),
            }
        })
    }

    fn copy(&self, owner: Word) -> Outcome<Option<Self>> {
        let Key { number, copy: Some(copy), state, .. } = *self.key else { return Ok(None) };
        if copy as usize == COMM_DUP_FN {
            return Ok(Some(self.clone()));
        }
        let (mut word, mut flag) = (*self.word, 0);
        let pointer = self.value().pointer;
        let proxies = self.key.proxies.get();
        // SAFETY: the program has given them for this.
        Error::of_callback(unsafe {
            match proxies {
                Some(it) => {
                    (it.copy)(copy, owner, number, state, self.form, word, &mut word, &mut flag)
                }
                None => copy(owner, number, state, pointer, &mut word, &mut flag),
            }
        })?;
        Ok(match proxies {
            _ if flag == 0 => None,
            None if word == pointer => Some(self.clone()),
            None => Some(Self { form: Form::POINTER, word: word.into(), ..self.clone() }),
            Some(_) => Some(Self { word: word.into(), ..self.clone() }),
        })
    }
}

/// Oldest first. No callback runs under the lock, since it may come back here.
#[derive(Default)]
pub(crate) struct Attributes(Mutex<Vec<Attribute>>);

impl Attributes {
    fn find(&self, number: c_int) -> Option<Attribute> {
        self.0.lock().iter().find(|it| it.key.number == number).cloned()
    }

    pub(crate) fn get(&self, key: &Key) -> Option<Value> {
        self.find(key.number).map(|it| it.value())
    }

    pub(crate) fn set(&self, owner: usize, key: Arc<Key>, word: usize, form: Form) -> Outcome {
        self.delete(owner, &key)?;
        self.0.lock().push(Attribute { key, form, word: word.into() });
        Ok(())
    }

    pub(crate) fn delete(&self, owner: usize, key: &Key) -> Outcome {
        self.find(key.number).map_or(Ok(()), |it| it.delete(owner as Word))?;
        self.0.lock().retain(|it| it.key.number != key.number);
        Ok(())
    }

    /// Deletes all, the newest first.
    pub(crate) fn clear(&self, owner: usize) -> Outcome {
        let newest = || self.0.lock().last().map(|it| it.key.clone());
        std::iter::from_fn(newest).try_for_each(|key| self.delete(owner, &key))
    }

    /// Gives a duplicate of `owner` what the keys' callbacks say.
    pub(crate) fn copy_to(&self, owner: usize, duplicate: &Self) -> Outcome {
        let all = self.0.lock().clone();
        for attribute in all {
            let copy = attribute.copy(owner as Word)?;
            duplicate.0.lock().extend(copy);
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

/// The keys for one kind of object. One that was freed is still known while an attribute has it.
impl Table<Key> {
    pub(crate) fn find(&self, number: c_int) -> Outcome<Arc<Key>> {
        let refusal = || format!("{number} is no key of the program's for such an object");
        self.get(number as usize).ok_or_else(|| Error::new(ERR_KEYVAL, refusal()))
    }

    pub(crate) fn create(
        &self,
        copy: Option<Copier>,
        delete: Option<Deleter>,
        state: usize,
    ) -> c_int {
        let proxies = OnceLock::new();
        let make = |number| Arc::new(Key { number: number as c_int, copy, delete, state, proxies });
        self.insert(make) as c_int
    }

    pub(crate) fn free(&self, number: c_int) -> Outcome {
        self.let_linger(number as usize, &self.find(number)?);
        self.remove(number as usize);
        Ok(())
    }
}
