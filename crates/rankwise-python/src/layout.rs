//! The order in which an array's elements lie in memory.

use pyo3::prelude::*;

use crate::error;

#[derive(PartialEq)]
pub(crate) enum Order {
    /// At most one axis is longer than 1.
    Flat,
    C,
    Fortran,
    /// The strides of the axes that are.
    Other(Vec<isize>),
}

impl Order {
    /// Refuses an array with gaps, repeats or an axis that runs backwards. Strides are in bytes.
    pub(crate) fn of(shape: &[isize], strides: &[isize], element_size: isize) -> PyResult<Self> {
        let axes = || shape.iter().zip(strides).filter(|(len, _)| **len > 1);
        if shape.contains(&0) {
            return Ok(Self::Flat);
        } else if is_dense(axes().rev(), element_size) {
            return Ok(if axes().count() > 1 { Self::C } else { Self::Flat });
        } else if is_dense(axes(), element_size) {
            return Ok(Self::Fortran);
        }
        let mut sorted = Vec::from_iter(axes());
        sorted.sort_by_key(|(_, stride)| **stride);
        if is_dense(sorted.into_iter(), element_size) {
            return Ok(Self::Other(axes().map(|(_, stride)| *stride).collect()));
        }
        Err(error::argument("a buffer is not contiguous; see `numpy.ascontiguousarray`"))
    }

    /// Between unlike orders, a call would transpose the elements.
    pub(crate) fn check_like(&self, other: &Self) -> PyResult<()> {
        if self == other || [self, other].contains(&&Self::Flat) {
            return Ok(());
        }
        Err(error::argument("the input and the output have their axes in different orders"))
    }
}

/// Whether each of these lengths and strides goes on where the one before it ends.
fn is_dense<'a>(mut axes: impl Iterator<Item = (&'a isize, &'a isize)>, first: isize) -> bool {
    axes.try_fold(first, |next, (len, &stride)| (stride == next).then(|| next * len)).is_some()
}

pub(crate) fn c_strides(shape: &[isize], element_size: isize) -> Vec<isize> {
    (1..=shape.len()).map(|next| shape[next..].iter().product::<isize>() * element_size).collect()
}
