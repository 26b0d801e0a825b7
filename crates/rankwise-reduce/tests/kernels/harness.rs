//! Runs a kernel on guarded buffers, and compares what it leaves with the model.

use rankwise_reduce::{Destination, Form, Kernel, Path, Source};

use crate::reference::Model;

/// A source, whose first byte lies `offset` past a cache line.
#[derive(Clone, Debug)]
pub(crate) struct Read {
    pub(crate) form: Form,
    pub(crate) offset: usize,
    pub(crate) values: Vec<u128>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Write {
    pub(crate) form: Form,
    pub(crate) place: Place,
    pub(crate) streaming: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Offset(usize),
    OnSource(usize),
}

impl Read {
    pub(crate) fn new(form: Form, values: impl IntoIterator<Item = u128>) -> Self {
        Self { form, offset: 0, values: values.into_iter().collect() }
    }
}

impl Write {
    pub(crate) fn new(form: Form) -> Self {
        Self { form, place: Place::Offset(0), streaming: false }
    }
}

const GUARD: u8 = 0xa5;
const GUARD_LEN: usize = 256;

/// Elements between two runs of guard bytes.
struct Buffer {
    bytes: Vec<u8>,
    elements: std::ops::Range<usize>,
    size: usize,
}

impl Buffer {
    fn new(offset: usize, size: usize, count: usize) -> Self {
        let bytes = vec![GUARD; GUARD_LEN + 64 + offset + size * count + GUARD_LEN];
        let start = GUARD_LEN + bytes.as_ptr().align_offset(64) + offset;
        Self { bytes, elements: start..start + size * count, size }
    }

    fn holding(offset: usize, size: usize, values: &[u128]) -> Self {
        let mut buffer = Self::new(offset, size, values.len());
        for (to, value) in buffer.bytes[buffer.elements.clone()].chunks_mut(size).zip(values) {
            to.copy_from_slice(&value.to_le_bytes()[..size]);
        }
        buffer
    }

    fn ptr(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(self.elements.start)
    }

    fn assert_holds(&self, expected: &[u128], what: std::fmt::Arguments) {
        let elements = self.bytes[self.elements.clone()].chunks(self.size);
        for (i, (bytes, &expected)) in elements.zip(expected).enumerate() {
            let found = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u128::from(byte));
            assert!(found == expected, "{what}, element {i}: {found:#x}, not {expected:#x}");
        }
        let guards = [&self.bytes[..self.elements.start], &self.bytes[self.elements.end..]];
        assert!(guards.concat().iter().all(|&byte| byte == GUARD), "{what}: guard overwritten");
    }
}

/// Checks every destination, every source and the bytes round them, on every path.
pub(crate) fn check(model: Model, sources: &[Read], destinations: &[Write]) {
    let count = sources[0].values.len();
    let mut column = Vec::new();
    let mut element = |i: usize, to: Form| {
        column.clear();
        column.extend(sources.iter().map(|from| (from.form, from.values[i])));
        model.element(&column, to)
    };
    let results: Vec<Vec<u128>> =
        destinations.iter().map(|to| (0..count).map(|i| element(i, to.form)).collect()).collect();

    let kernel = Kernel::new(model.data_type, model.op, model.contributions).unwrap();
    for form in [Form::Input, Form::Partial, Form::Result] {
        assert_eq!(kernel.size(form), model.size(form), "{model:?}, {form:?}");
    }
    for path in Path::available() {
        let (mut buffers, mut raw_sources, mut raw_destinations) = (vec![], vec![], vec![]);
        for from in sources {
            let mut buffer = Buffer::holding(from.offset, model.size(from.form), &from.values);
            raw_sources.push(Source { ptr: buffer.ptr(), form: from.form });
            buffers.push((buffer, &from.values));
        }
        for (&Write { form, place, streaming }, result) in destinations.iter().zip(&results) {
            let index = match place {
                Place::OnSource(index) => index,
                Place::Offset(offset) => {
                    buffers.push((Buffer::new(offset, model.size(form), count), result));
                    buffers.len() - 1
                }
            };
            buffers[index].1 = result;
            raw_destinations
                .push(Destination::new(buffers[index].0.ptr(), form).with_streaming(streaming));
        }
        // SAFETY: each buffer has `count` elements of its form, and tests share one only between
        // a source and a destination of the same size.
        unsafe { kernel.with_path(path).unwrap().run(&raw_sources, &raw_destinations, count) };
        for (i, (buffer, expected)) in buffers.iter().enumerate() {
            buffer.assert_holds(expected, format_args!("{model:?} on {path:?}, buffer {i}"));
        }
    }
}
