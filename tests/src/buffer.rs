//! Buffers that notice a stray write.

use std::ops::{DerefMut, Range};

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use rankwise::{Communicator, Element};

use crate::{Memory, Style};

/// Elements on each side of a buffer: at least the widest store.
const GUARD: usize = 64;
const POISON: u8 = 0xa5;

/// A poisoned slice between two guards, and a private copy of what all that should hold.
pub(crate) struct Guarded<T> {
    memory: Box<dyn DerefMut<Target = [T]>>,
    expected: Vec<T>,
    start: usize,
}

impl<T: Element> Guarded<T> {
    pub(crate) fn new(comm: &Communicator, style: Style, len: usize) -> Self {
        let start = GUARD + usize::from(style.odd);
        let mut expected = vec![T::zeroed(); start + len + GUARD];
        cast_slice_mut(&mut expected).fill(POISON);
        let mut memory: Box<dyn DerefMut<Target = [T]>> = match style.memory {
            Memory::Shared => Box::new(comm.alloc(expected.len()).unwrap()),
            _ => Box::new(vec![T::zeroed(); expected.len()]),
        };
        memory.copy_from_slice(&expected);
        Self { memory, expected, start }
    }

    pub(crate) fn holding(mut self, at: usize, values: &[T]) -> Self {
        self.slice()[at..][..values.len()].copy_from_slice(values);
        self.expecting(at, values)
    }

    pub(crate) fn expecting(mut self, at: usize, values: &[T]) -> Self {
        self.expected[self.start + at..][..values.len()].copy_from_slice(values);
        self
    }

    pub(crate) fn slice(&mut self) -> &mut [T] {
        let range = self.range();
        &mut self.with_guards()[range]
    }

    pub(crate) fn with_guards(&mut self) -> &mut [T] {
        &mut self.memory
    }

    /// Where the slice lies between its guards.
    pub(crate) fn range(&self) -> Range<usize> {
        self.start..self.expected.len() - GUARD
    }

    /// Compares bits, and then scribbles, so that a peer which still reads here gets a wrong result.
    pub(crate) fn verify(mut self, name: &str) -> Result<(), String> {
        if cast_slice::<T, u8>(&self.memory) == cast_slice::<T, u8>(&self.expected) {
            cast_slice_mut(&mut self.memory).fill(!POISON);
            return Ok(());
        }
        let differs = |&at: &usize| bytes_of(&self.memory[at]) != bytes_of(&self.expected[at]);
        let wrong: Vec<usize> = (0..self.expected.len()).filter(differs).collect();
        let (found, expected) = (self.memory[wrong[0]], self.expected[wrong[0]]);
        let (index, len) = (wrong[0] as isize - self.start as isize, self.slice().len());
        let untouched = bytes_of(&found).iter().all(|&byte| byte == POISON);
        let found = if untouched { "unwritten".into() } else { format!("{found:?}") };
        Err(format!("{name}[{index}] is {found}, not {expected:?}; {} of {len} wrong", wrong.len()))
    }
}
