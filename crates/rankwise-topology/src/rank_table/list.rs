//! A table's long lists, which are given up as soon as they hold more ranks than a job may have.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

use crate::MAX_RANKS;

pub(super) struct List<T>(Box<[T]>);

pub(super) trait Entry {
    /// The fewest ranks that it stands for.
    fn ranks(&self) -> usize {
        1
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Entry + Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Entries(PhantomData))
    }
}

struct Entries<T>(PhantomData<T>);

impl<'de, T: Entry + Deserialize<'de>> Visitor<'de> for Entries<T> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a sequence")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<List<T>, A::Error> {
        let mut entries = Vec::new();
        let mut ranks = 0;
        while let Some(entry) = sequence.next_element::<T>()? {
            ranks += entry.ranks().max(1);
            if ranks > MAX_RANKS {
                return Err(Error::custom(format_args!("a job has at most {MAX_RANKS} ranks")));
            }
            entries.push(entry);
        }
        Ok(List(entries.into()))
    }
}
