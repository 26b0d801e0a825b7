//! How a call's elements are shared among launches, blocks and threads.

/// The bytes that a thread loads or stores at once.
pub(crate) const VECTOR: usize = 16;
pub(crate) const WARP: usize = 32;

pub(crate) const FOLD_THREADS: usize = 256;
/// The vectors of each source that a thread has in flight.
const FOLD_VECTORS: usize = 2;
/// The sources, and likewise the destinations, that a small and a large parameter block hold.
pub(crate) const FOLD_FEW: usize = 8;
pub(crate) const FOLD_MANY: usize = 192;

/// What the CUDA sources are told of the above.
pub(crate) const MACROS: &[(&str, usize)] = &[
    ("FOLD_THREADS", FOLD_THREADS),
    ("FOLD_VECTORS", FOLD_VECTORS),
    ("FOLD_FEW", FOLD_FEW),
    ("FOLD_MANY", FOLD_MANY),
];

/// A fold's elements: a head, then *strips* that a warp does in vectors, then a tail. The head and
/// the tail are its *edges*, where a thread does one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct FoldCut {
    pub(crate) head: u64,
    pub(crate) strips: u64,
    pub(crate) edges: u64,
}

impl FoldCut {
    /// Cuts `count` elements whose inputs have `size` bytes.
    ///
    /// A misaligned vector is read as two aligned ones, so unless all is `aligned` after the head,
    /// the strips stop a vector short of the end.
    pub(crate) fn new(count: usize, size: usize, head: usize, aligned: bool) -> Self {
        let head = head.min(count);
        let margin = if aligned { 0 } else { VECTOR / size };
        let strip = WARP * FOLD_VECTORS * VECTOR / size;
        let strips = (count - head).saturating_sub(margin) / strip;
        Self { head: head as u64, strips: strips as u64, edges: (count - strips * strip) as u64 }
    }

    /// The blocks for the edges come first, and those for the strips follow.
    pub(crate) fn blocks(self) -> usize {
        (self.edges as usize).div_ceil(FOLD_THREADS)
            + (self.strips as usize).div_ceil(FOLD_THREADS / WARP)
    }
}

/// How many elements of `size` bytes lie between `ptr` and the next multiple of `alignment`.
pub(crate) fn elements_before(alignment: usize, ptr: u64, size: usize) -> usize {
    ptr.wrapping_neg() as usize % alignment / size
}
