//! The safe interface.

use crate::{Destination, Element, Error, Form, Kernel, Op, Source};

/// Reduces the sources, element by element and from left to right, into `output`.
///
/// With no sources, the output is the operator's [identity](Op::identity).
///
/// # Errors
///
/// If a source is not as long as the output, or the operator does not apply to `T`.
pub fn reduce<T: Element>(op: Op, sources: &[&[T]], output: &mut [T]) -> Result<(), Error> {
    let kernel = Kernel::new(T::TYPE, op, sources.len().max(1))?;
    let expected = output.len();
    if let Some(index) = sources.iter().position(|source| source.len() != expected) {
        let found = sources[index].len();
        return Err(Error::Length { op, data_type: T::TYPE, index, found, expected });
    }
    if sources.is_empty() {
        output.fill(op.identity());
        return Ok(());
    }
    let sources: Vec<_> = sources
        .iter()
        .map(|source| Source { ptr: source.as_ptr().cast(), form: Form::Input })
        .collect();
    let to = Destination::new(output.as_mut_ptr().cast(), Form::Result);
    // SAFETY: the slices are equally long, and the exclusive borrow overlaps none of the others.
    unsafe { kernel.run(&sources, &[to], expected) };
    Ok(())
}
