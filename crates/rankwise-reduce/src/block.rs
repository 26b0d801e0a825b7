//! Lane-wise operations on a block, an array that the compiler keeps in vector registers.

use bytemuck::Pod;

/// Like `array::map`, but sure to be inlined, without which it would miss the instruction set.
#[inline(always)]
pub(crate) fn map<T: Pod, U: Pod, const N: usize>(block: [T; N], f: impl Fn(T) -> U) -> [U; N] {
    let mut mapped = [U::zeroed(); N];
    let mut lane = 0;
    while lane < N {
        mapped[lane] = f(block[lane]);
        lane += 1;
    }
    mapped
}

#[inline(always)]
pub(crate) fn zip<T: Pod, const N: usize>(
    mut a: [T; N],
    b: [T; N],
    f: impl Fn(T, T) -> T,
) -> [T; N] {
    let mut lane = 0;
    while lane < N {
        a[lane] = f(a[lane], b[lane]);
        lane += 1;
    }
    a
}
