//! What a kernel reads and writes.

/// How far along a reduction the elements of a buffer are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// A caller's untouched elements. A kernel widens and scales them as it reads them.
    Input,
    /// A reduction that awaits more contributions, in the accumulator's type.
    ///
    /// | Elements | Operators | Accumulator |
    /// |---|---|---|
    /// | Floats narrower than `f32` | All but min and max | `f32` |
    /// | 8-bit integers | Average | 32 bits |
    /// | 16- and 32-bit integers | Average | 64 bits |
    /// | 64-bit integers | Average | 128 bits |
    /// | Otherwise | | The element type |
    Partial,
    /// A finished reduction: divided if it is an average, and rounded once to the element type.
    Result,
}

/// Elements that a kernel reads.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The first element, at any alignment.
    pub ptr: *const u8,
    /// The form that the elements are in.
    pub form: Form,
}

/// Elements that a kernel writes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Destination {
    /// The first element, at any alignment.
    pub ptr: *mut u8,
    /// The form that the elements are to be in.
    pub form: Form,
    /// Whether to bypass the cache with non-temporal stores, on the paths that have them.
    ///
    /// The first and last few cache lines may still be stored as usual. The kernel ends with a
    /// fence, so a later release store publishes everything.
    pub streaming: bool,
}

impl Destination {
    /// One that is written through the cache.
    #[inline]
    pub fn new(ptr: *mut u8, form: Form) -> Self {
        Self { ptr, form, streaming: false }
    }

    /// Sets [`streaming`](Self::streaming).
    #[inline]
    pub fn with_streaming(self, streaming: bool) -> Self {
        Self { streaming, ..self }
    }
}
