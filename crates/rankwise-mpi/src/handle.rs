//! Handles: numbers that are looked up, so that a wrong or stale one is an error and no crash.

use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::abi::{ERR_ERRHANDLER, ERRHANDLER_NULL};
use crate::errhandler::Errhandler;
use crate::error::{Error, Outcome};
use crate::pointer::Out;
use crate::process::IS_RUNNING;

/// The standard interface has its predefined objects below these, and MPICH's above.
pub(crate) const NUMBERS: Range<usize> = 4096..1 << 26;

/// An object in use. A predefined one costs no reference count.
pub(crate) type Held<T> = Cow<'static, Arc<T>>;

/// Something that C names by a handle.
pub(crate) trait Object: Sized + Send + Sync + 'static {
    /// Its handle as C has it.
    type Word: Number;

    const NULL: usize;
    /// The error class of a bad handle.
    const CLASS: c_int;
    const NOUN: &str;

    fn table() -> &'static Table<Self>;

    fn predefined(_handle: usize) -> Option<&'static Arc<Self>> {
        None
    }
}

pub(crate) trait Number: Copy + Send + Sync + 'static {
    fn of(number: usize) -> Self;
    fn widen(self) -> usize;
}

macro_rules! numbers {
    ($($type:ty)*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn of(number: usize) -> Self {
                number as Self
            }

            #[inline(always)]
            fn widen(self) -> usize {
                self as usize
            }
        }
    )*};
}

numbers!(u32 usize);

/// Implements [`Object`].
macro_rules! object {
    ($type:ident, $($rest:tt)*) => {
        $crate::handle::object!($type as $crate::abi::Word, $($rest)*);
    };
    ($type:ident as $word:ty, $noun:literal, $null:expr, $class:expr $(, $predefined:expr)?) => {
        impl $crate::handle::Object for $type {
            type Word = $word;

            const NULL: usize = $null;
            const CLASS: std::ffi::c_int = $class;
            const NOUN: &str = $noun;

            fn table() -> &'static $crate::handle::Table<Self> {
                static TABLE: $crate::handle::Table<$type> = $crate::handle::Table::new();
                &TABLE
            }

            $(#[inline(always)]
            fn predefined(handle: usize) -> Option<&'static std::sync::Arc<Self>> {
                $predefined(handle)
            })?
        }
    };
}

pub(crate) use object;

// An `Error` carries its handler, so that type alone lies below this module.
object!(Errhandler, "error handler", ERRHANDLER_NULL, ERR_ERRHANDLER, Errhandler::predefined);

/// The live objects of one kind.
pub(crate) struct Table<T> {
    objects: RwLock<FxHashMap<usize, Arc<T>>>,
    lingering: Mutex<FxHashMap<usize, Weak<T>>>,
}

impl<T> Table<T> {
    pub(crate) const fn new() -> Self {
        let objects = RwLock::new(FxHashMap::with_hasher(FxBuildHasher));
        Self { objects, lingering: Mutex::new(FxHashMap::with_hasher(FxBuildHasher)) }
    }

    /// Gives an object a number that fits an `int`. All kinds count together, and use a number again
    /// only after 67 million others.
    pub(crate) fn insert(&self, make: impl FnOnce(usize) -> Arc<T>) -> usize {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let mut objects = self.objects.write();
        loop {
            let number = NUMBERS.start + COUNT.fetch_add(1, Relaxed) % NUMBERS.len();
            if let Entry::Vacant(place) = objects.entry(number) {
                place.insert(make(number));
                return number;
            }
        }
    }

    pub(crate) fn put(&self, number: usize, object: Arc<T>) {
        self.objects.write().insert(number, object);
    }

    pub(crate) fn get(&self, number: usize) -> Option<Arc<T>> {
        let live = self.objects.read().get(&number).cloned();
        live.or_else(|| self.lingering.lock().get(&number)?.upgrade())
    }

    pub(crate) fn find_any(&self, suits: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        self.objects.read().values().find(|it| suits(it)).cloned()
    }

    /// Has `number` name `object` after its removal, for as long as anything uses that.
    pub(crate) fn let_linger(&self, number: usize, object: &Arc<T>) {
        let mut lingering = self.lingering.lock();
        // Each sweep leaves as much room as it has kept, which pays for the next.
        if lingering.len() == lingering.capacity() {
            lingering.retain(|_, object| object.strong_count() > 0);
            let kept = lingering.len();
            lingering.reserve(kept);
        }
        lingering.insert(number, Arc::downgrade(object));
    }

    pub(crate) fn remove(&self, number: usize) -> Option<Arc<T>> {
        self.objects.write().remove(&number)
    }

    /// Empties it, and gives the objects with the newest first.
    pub(crate) fn drain(&self) -> Vec<Arc<T>> {
        let mut all: Vec<_> = self.objects.write().drain().collect();
        all.sort_unstable_by_key(|it| std::cmp::Reverse(it.0));
        all.into_iter().map(|it| it.1).collect()
    }
}

#[repr(transparent)]
pub(crate) struct Handle<T: Object>(T::Word, PhantomData<fn() -> T>);

impl<T: Object> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Object> Copy for Handle<T> {}

impl<T: Object> Handle<T> {
    pub(crate) fn null() -> Self {
        Self::at(T::NULL)
    }

    #[inline(always)]
    pub(crate) fn at(number: usize) -> Self {
        Self(T::Word::of(number), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn number(self) -> usize {
        self.0.widen()
    }

    pub(crate) fn of(object: impl Into<Arc<T>>) -> Self {
        Self::at(T::table().insert(|_| object.into()))
    }

    pub(crate) fn is_null(self) -> bool {
        self.number() == T::NULL
    }

    pub(crate) fn is_predefined(self) -> bool {
        !NUMBERS.contains(&self.number())
    }

    #[inline(always)]
    pub(crate) fn get(self) -> Outcome<Held<T>> {
        T::predefined(self.number()).map_or_else(|| self.look_up(), |it| Ok(Cow::Borrowed(it)))
    }

    pub(crate) fn optional(self) -> Outcome<Option<Held<T>>> {
        if self.is_null() { Ok(None) } else { self.get().map(Some) }
    }

    fn look_up(self) -> Outcome<Held<T>> {
        let object = T::table().get(self.number());
        object.map(Cow::Owned).ok_or_else(|| unknown(T::NOUN, T::CLASS, self.number(), T::NULL))
    }
}

/// The error for a handle that names nothing.
#[cold]
pub(crate) fn unknown(noun: &str, class: c_int, handle: usize, null: usize) -> Error {
    let problem = match handle {
        _ if handle == null => "is null".into(),
        _ if !IS_RUNNING.load(Relaxed) => "is unknown, as MPI isn't running".into(),
        _ => format!("{handle:#x} was freed or never made"),
    };
    Error::new(class, format!("the {noun} {problem}"))
}

impl<T: Object> Out<Handle<T>> {
    pub(crate) fn create(self, object: impl Into<Arc<T>>) -> Outcome {
        self.checked()?.set(Handle::of(object))
    }

    /// Sets it to null, which programs expect there if the call fails.
    pub(crate) fn cleared(self) -> Outcome<Self> {
        self.set(Handle::null()).map(|()| self)
    }

    /// The object, if the program may free it.
    pub(crate) fn freeable(self) -> Outcome<Held<T>> {
        let handle = self.get()?;
        let object = self.get()?.get()?;
        ensure!(!handle.is_predefined(), T::CLASS, "a predefined {} can't be freed", T::NOUN);
        Ok(object)
    }

    /// Ends the handle. The object lives on while it is in use.
    pub(crate) fn free(self) -> Outcome {
        let handle = self.get()?;
        if handle.is_predefined() || T::table().remove(handle.number()).is_none() {
            self.freeable()?;
        }
        self.set(Handle::null())
    }
}
