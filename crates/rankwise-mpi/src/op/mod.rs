//! Operators. All work on packed elements.

mod number;
mod predefined;

use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use rankwise::Reduction;
use rankwise::raw::Span;
use rankwise::raw::window::Combine;

use crate::abi::*;
use crate::datatype::{Datatype, Shape};
use crate::error::{Error, Outcome};
use crate::handle::{Handle, object};

/// Applies a program's function to so many elements at two addresses.
pub(crate) type Apply = dyn Fn(usize, usize, usize, Handle<Datatype>) + Send + Sync;

pub(crate) struct Op {
    pub(crate) commutes: bool,
    pub(crate) apply: Option<Arc<Apply>>,
}

object!(Op, "operator", OP_NULL, ERR_OP, find);

fn find(handle: usize) -> Option<&'static Arc<Op>> {
    static BOTH: LazyLock<[Arc<Op>; 2]> =
        LazyLock::new(|| [true, false].map(|commutes| Arc::new(Op { commutes, apply: None })));
    match handle {
        SUM | PROD | MIN | MAX | BAND | BOR | BXOR | LAND | LOR | LXOR | MINLOC | MAXLOC => {
            Some(&BOTH[0])
        }
        REPLACE | NO_OP => Some(&BOTH[1]),
        _ => None,
    }
}

impl Handle<Op> {
    /// The operator on a datatype, whose size is a multiple of the reduction's elements.
    #[inline]
    pub(crate) fn on(self, datatype: Handle<Datatype>, shape: &Arc<Shape>) -> Outcome<Reduction> {
        self.native(shape).map_or_else(|| self.made_for(datatype, shape), Ok)
    }

    /// The same, if `rankwise` has a kernel for it.
    #[inline(always)]
    pub(crate) fn native(self, shape: &Shape) -> Option<Reduction> {
        predefined::native(self.number(), shape.element?)
    }

    /// The same for a window, if it has been used there before.
    #[inline(always)]
    pub(crate) fn prepared_on(self, shape: &Shape) -> Option<&Combine> {
        let all = shape.operators.get()?;
        let (number, combine) = all[self.number() % all.len()].get()?;
        (*number == self.number()).then_some(combine)
    }

    /// A window takes no operator of the program's.
    pub(crate) fn prepare_on(self, shape: &Shape) -> Outcome<&Combine> {
        if let Some(combine) = self.prepared_on(shape) {
            return Ok(combine);
        }
        let reduction = self.native(shape).map_or_else(|| self.emulated(shape), Ok)?;
        let combine = Combine::new(reduction).map_err(|why| Error::new(ERR_OP, why))?;
        let all = shape.operators.get_or_init(Box::default);
        Ok(&all[self.number() % all.len()].get_or_init(|| (self.number(), combine)).1)
    }

    fn emulated(self, shape: &Shape) -> Outcome<Reduction> {
        ensure!(self.get()?.apply.is_none(), ERR_OP, "it takes only predefined operators");
        let made = shape.element.and_then(|element| predefined::made(self.number(), element));
        made.map(|it| it.named((self.number(), shape.element)))
            .ok_or_else(|| Error::new(ERR_OP, "the operator isn't defined on the datatype"))
    }

    fn made_for(self, datatype: Handle<Datatype>, shape: &Arc<Shape>) -> Outcome<Reduction> {
        let op = self.get()?;
        let Some(size) = NonZeroUsize::new(shape.size).filter(|_| !datatype.is_null()) else {
            return Ok(Reduction::of_bytes(NonZeroUsize::MIN, true, |_, _| {}));
        };
        let Some(apply) = op.apply.clone() else {
            return self.emulated(shape);
        };
        // The function gets the handle, which lasts as long as the object does.
        let object = datatype.get()?;
        Ok(Reduction::of_bytes(size, op.commutes, move |left, right| {
            let apply = |left, right, count| apply(left, right, count, datatype);
            laid_out(&object.shape, left, right, apply);
        }))
    }
}

/// Shows a program's function packed elements as their datatype has them, and aligned.
fn laid_out(shape: &Shape, left: &[u8], right: &mut [u8], apply: impl Fn(usize, usize, usize)) {
    const ALIGNMENT: usize = align_of::<u128>();
    let count = left.len() / shape.size;
    let origin =
        |start: *const u8| start.expose_provenance().wrapping_sub(shape.true_lower as usize);
    let origins = [origin(left.as_ptr()), origin(right.as_mut_ptr())];
    let lacks_padding = shape.is_dense(2) && shape.lower == shape.true_lower;
    if lacks_padding && origins.iter().all(|it| it.is_multiple_of(ALIGNMENT)) {
        return apply(origins[0], origins[1], count);
    }
    // A function may assign whole structs, with their padding. Copies that overlap go one by one.
    let low = shape.lower.min(shape.true_lower);
    let high = shape.true_lower + shape.true_extent;
    let span = (high.max(shape.lower + shape.extent) - low) as usize;
    let batch = if shape.extent as usize == span { count.max(1) } else { 1 };
    let mut rooms = [(); 2].map(|()| vec![0u128; (batch * span).div_ceil(ALIGNMENT) + 1]);
    let [first, second] = rooms.each_mut().map(|room| {
        let start =
            room.as_mut_ptr().expose_provenance() + low.rem_euclid(ALIGNMENT as isize) as usize;
        start.wrapping_sub(low as usize)
    });
    for (left, right) in left.chunks(batch * shape.size).zip(right.chunks_mut(batch * shape.size)) {
        // SAFETY: each room holds the bounds of a batch.
        unsafe {
            shape.unpack(first, batch, Span::of(left));
            shape.unpack(second, batch, Span::of(right));
            apply(first, second, batch);
            shape.pack(second, batch, Span::of_mut(right));
        }
    }
}

/// Folds `left` into `right`.
pub(crate) fn combine(reduction: &Reduction, left: &[u8], right: &mut [u8]) -> Outcome {
    // So that a count fits a function that takes an `int`.
    let step = reduction.element_size().saturating_mul(c_int::MAX as usize);
    let mut pieces = left.chunks(step).zip(right.chunks_mut(step));
    let outcome = pieces.try_for_each(|(left, right)| reduction.combine(left, right));
    outcome.map_err(|why| Error::new(ERR_OP, why))
}
