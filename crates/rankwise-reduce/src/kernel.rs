//! A type, an operator and a path, ready to run.

use std::{ptr, slice};

use crate::arithmetic::Scalars;
use crate::combiner::{Combiner, MAX_ELEMENT_SIZE};
use crate::fold::Operands;
use crate::isa::fence;
use crate::mode::DefaultFloatMode;
use crate::table::{COPY, Entry, USERS};
use crate::{DataType, Destination, Form, Op, Path, Source, Unsupported, op};

const CACHE_LINE: usize = 64;

/// The bytes from which a run repays some setting up: aligning its stores, or fusing its copies.
const LONG_RUN: usize = 4096;

/// Reduces any number of sources into any number of destinations in one pass over memory.
///
/// Two ranks average their `f16`s. The first hands on a partial, and the second finishes it:
///
/// ```
/// use rankwise_reduce::{DataType, Destination, Form, Kernel, Op, Source, f16};
///
/// let kernel = Kernel::new(DataType::F16, Op::Avg, 2)?;
/// let (first, mut second) = ([f16::MAX; 3], [f16::MAX; 3]);
/// let mut message = vec![0u8; 3 * kernel.size(Form::Partial)];
///
/// let input = Source { ptr: first.as_ptr().cast(), form: Form::Input };
/// let sent = Destination::new(message.as_mut_ptr(), Form::Partial);
/// // SAFETY: both buffers hold three elements of their form.
/// unsafe { kernel.run(&[input], &[sent], 3) };
///
/// let ptr = second.as_mut_ptr().cast::<u8>();
/// let received = Source { ptr: message.as_ptr(), form: Form::Partial };
/// let input = Source { ptr, form: Form::Input };
/// let output = Destination::new(ptr, Form::Result);
/// // SAFETY: likewise, and the output lies exactly on an input.
/// unsafe { kernel.run(&[received, input], &[output], 3) };
///
/// assert_eq!(second, [f16::MAX; 3]);
/// # Ok::<(), rankwise_reduce::Unsupported>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    entry: &'static Entry,
    scalars: Scalars,
    /// Always one that the processor has.
    path: Path,
    data_type: DataType,
    op_code: u8,
    /// Of an element and of a partial.
    sizes: [u16; 2],
}

/// Whether `to` lies a few bytes further into its page than `from`, as the blocks of an odd count
/// do. On Zen 3 and 4 that slows the `rep movsb` of a long `memcpy` twentyfold.
#[inline]
fn stalls_memcpy(from: *const u8, to: *mut u8) -> bool {
    (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096))
}

impl Kernel {
    /// The most contributions to an average, 2²⁴. Up to here the divisor is exact as an `f32`, and
    /// no integer accumulator can overflow.
    pub const MAX_AVERAGED: usize = op::MAX_AVERAGED;

    /// The kernel for `op` on `data_type`, on the best path. This is a table look-up.
    ///
    /// `contributions` is the divisor of [`Op::Avg`]; the other operators ignore it.
    ///
    /// # Errors
    ///
    /// If the type lacks the operator, or the operator's factor or divisor is out of range.
    #[inline]
    pub fn new(data_type: DataType, op: Op, contributions: usize) -> Result<Self, Unsupported> {
        let entry = Entry::find(data_type, op).ok_or(Unsupported::Operator { op, data_type })?;
        let scalars = match op {
            Op::ScaledSum(factor) if data_type.is_integer() && !is_i64(factor) => {
                return Err(Unsupported::Factor { factor, data_type });
            }
            Op::Avg if !(1..=Self::MAX_AVERAGED).contains(&contributions) => {
                return Err(Unsupported::Contributions { contributions, data_type });
            }
            Op::ScaledSum(factor) => Scalars { factor, ..Scalars::NONE },
            Op::Avg => Scalars {
                // Only a power of two is divided by this way, and that is exact in any mode.
                factor: 1.0 / contributions.next_power_of_two() as f64,
                divisor: contributions as u32,
                combiner: 0,
            },
            _ => Scalars::NONE,
        };
        let sizes = [entry.element_size, entry.partial_size].map(u16::from);
        Ok(Self { entry, scalars, path: Path::best(), data_type, op_code: op.code(), sizes })
    }

    /// The kernel for a user's operator. It runs only on the CPU, and only while `combiner` lives.
    ///
    /// # Panics
    ///
    /// If its elements are over
    /// [`Reduction::MAX_ELEMENT_SIZE`](crate::Reduction::MAX_ELEMENT_SIZE).
    pub fn of_user(combiner: &Combiner) -> Self {
        let scalars =
            Scalars { combiner: ptr::from_ref(combiner).expose_provenance(), ..Scalars::NONE };
        assert!(combiner.size <= MAX_ELEMENT_SIZE, "its elements are too large");
        Self { entry: &USERS, scalars, sizes: [combiner.size as u16; 2], ..Self::bytes() }
    }

    /// Whether it is that of a user's operator. Its type and operator then mean nothing.
    #[inline]
    pub fn is_user_op(&self) -> bool {
        self.scalars.combiner != 0
    }

    /// The kernel for calls that don't reduce. Its elements are bytes, and it copies one source.
    #[inline]
    pub fn bytes() -> Self {
        Self::copier(Path::best())
    }

    #[inline]
    fn copier(path: Path) -> Self {
        let data_type = DataType::U8;
        let op_code = Op::Or.code();
        Self { entry: &COPY, scalars: Scalars::NONE, path, data_type, op_code, sizes: [1; 2] }
    }

    /// The same kernel on another path.
    ///
    /// # Errors
    ///
    /// If the path is not among [`Path::available`].
    pub fn with_path(self, path: Path) -> Result<Self, Unsupported> {
        if path.is_available() { Ok(Self { path, ..self }) } else { Err(Unsupported::Path(path)) }
    }

    /// The type of the elements. For [`bytes`](Self::bytes) it is `u8`.
    #[inline]
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The operator, with its factor. For [`bytes`](Self::bytes) it is [`Op::Or`].
    #[inline]
    pub fn op(&self) -> Op {
        use Op::*;
        let scaled_sum = ScaledSum(self.scalars.factor);
        [Sum, Product, Min, Max, Avg, scaled_sum, And, Or, Xor][usize::from(self.op_code)]
    }

    /// The divisor of an average, and 1 for the other operators.
    #[inline]
    pub fn contributions(&self) -> usize {
        self.scalars.divisor as usize
    }

    /// The size in bytes of an element in this form.
    #[inline]
    pub fn size(&self, form: Form) -> usize {
        self.sizes[usize::from(form == Form::Partial)].into()
    }

    /// Whether reading an input applies this kernel's factor. If so, only the rank that owns an
    /// input may read it as one.
    #[inline]
    pub fn scales_inputs(&self) -> bool {
        self.op_code == Op::ScaledSum(0.0).code()
    }

    /// Whether moving a single source between these forms is a plain copy of its bytes.
    ///
    /// It is between equal forms, and between all forms if the kernel neither widens, scales nor
    /// divides.
    #[inline]
    pub fn is_verbatim(&self, from: Form, to: Form) -> bool {
        self.entry.verbatim || from == to
    }

    /// Folds `count` elements of the sources from left to right, and writes them to every
    /// destination. It allocates nothing, and does nothing if there is no source.
    ///
    /// Sources are inputs or partials, and destinations partials or results, in any mix. A single
    /// source may also be copied to any form for which that [is verbatim](Self::is_verbatim).
    /// Other uses of forms write unspecified values.
    ///
    /// # Safety
    ///
    /// - Each source is valid for reads, and each destination for writes, of `count` elements of
    ///   the [size](Self::size) of its form. No alignment is needed.
    /// - A destination overlaps no other destination. It overlaps a source only if both have the
    ///   same address and element size.
    /// - A user's operator is still alive.
    #[inline]
    pub unsafe fn run(&self, sources: &[Source], destinations: &[Destination], count: usize) {
        // SAFETY: the contracts are the same.
        unsafe {
            match *sources {
                [] => {}
                [source] => self.transfer(source, destinations, count),
                [first, ref rest @ ..] => self.fold(first, rest, destinations, count),
            }
        }
    }

    /// [`run`](Self::run) for a single source.
    #[inline]
    unsafe fn transfer(&self, from: Source, destinations: &[Destination], count: usize) {
        // SAFETY: the contracts are the same, and a verbatim destination is as long as its source.
        unsafe {
            match *destinations {
                [to] if !self.is_verbatim(from.form, to.form) => {
                    self.fold(from, &[], destinations, count)
                }
                [to] if ptr::eq(from.ptr, to.ptr) => {}
                [to] if !to.streaming => {
                    let bytes = count * self.size(from.form);
                    if bytes > 2048 && stalls_memcpy(from.ptr, to.ptr) {
                        return self.copy_by_vectors(from, destinations, bytes);
                    }
                    ptr::copy_nonoverlapping(from.ptr, to.ptr, bytes);
                }
                _ => self.fan_out(from, destinations, count),
            }
        }
    }

    /// [`run`](Self::run) for a single source, where one `memcpy` won't do.
    unsafe fn fan_out(&self, from: Source, destinations: &[Destination], count: usize) {
        let bytes = count * self.size(from.form);
        let verbatim = |to: &Destination| self.is_verbatim(from.form, to.form);
        let in_place = |to: &Destination| ptr::eq(from.ptr, to.ptr);
        let fuse_copies = (bytes >= LONG_RUN || destinations.iter().any(|to| to.streaming))
            && destinations.iter().all(|to| verbatim(to) && !in_place(to));
        // SAFETY: the contracts are the same, and a verbatim destination is as long as its source.
        unsafe {
            if fuse_copies {
                return self.copy_by_vectors(from, destinations, bytes);
            }
            if !destinations.iter().any(verbatim) {
                return self.fold(from, &[], destinations, count);
            }
            // One at a time, and the one that overwrites the source last.
            let mut last: &[Destination] = &[];
            for to in destinations {
                if in_place(to) {
                    last = slice::from_ref(to);
                } else {
                    self.transfer(from, slice::from_ref(to), count);
                }
            }
            if !last.is_empty() {
                self.transfer(from, last, count);
            }
        }
    }

    #[inline(never)]
    unsafe fn copy_by_vectors(&self, from: Source, destinations: &[Destination], bytes: usize) {
        // SAFETY: the caller's operands have so many bytes.
        unsafe { Self::copier(self.path).fold(from, &[], destinations, bytes) }
    }

    /// [`run`](Self::run), where every element passes through an accumulator.
    #[inline]
    unsafe fn fold(
        &self,
        first: Source,
        rest: &[Source],
        destinations: &[Destination],
        count: usize,
    ) {
        let operands = Operands { first, rest, destinations, scalars: self.scalars };
        let lanes = count * usize::from(self.entry.lanes);
        let streaming = destinations.iter().find(|to| to.streaming);
        let routines = match (rest, destinations, streaming) {
            ([_], [_], None) => &self.entry.pairs[0],
            ([_], [_, _], None) => &self.entry.pairs[1],
            _ => &self.entry.general,
        };
        let routine = routines[self.path as usize];
        let mut head = 0;
        let _mode = self.entry.depends_on_mode.then(DefaultFloatMode::enter);
        // SAFETY: the processor has the path, the operands have the shape, the two ranges split it, and
        // the fence follows.
        unsafe {
            if streaming.is_some() || count * self.size(Form::Input) >= LONG_RUN {
                head = streaming.or(destinations.first()).map_or(0, |to| self.head(to).min(lanes));
                routine(&operands, 0, head);
            }
            routine(&operands, head, lanes);
        }
        if streaming.is_some() {
            fence();
        }
    }

    /// How many lanes come before the destination's first whole cache line.
    fn head(&self, to: &Destination) -> usize {
        let bytes = to.ptr.addr().wrapping_neg() % CACHE_LINE;
        bytes * usize::from(self.entry.lanes) / self.size(to.form)
    }
}

#[inline]
fn is_i64(x: f64) -> bool {
    // 2⁶³ saturates to `i64::MAX`, which rounds back to it.
    x as i64 as f64 == x && x < i64::MAX as f64
}
