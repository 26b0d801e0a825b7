//! Operators. All work on packed elements.

mod number;
mod predefined;

use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::ptr;
use std::sync::{Arc, LazyLock};

use rankwise::Reduction;

use crate::abi::*;
use crate::data::{Buffer, Data, Values};
use crate::datatype::{Datatype, Shape};
use crate::error::{Error, Outcome};
use crate::handle::{Handle, object};
use crate::pointer::Out;

type Function<C> = unsafe extern "C" fn(*const u8, *mut u8, *mut C, *mut Handle<Datatype>);
/// Applies a program's function to so many elements at two addresses.
type Apply = dyn Fn(usize, usize, usize, Handle<Datatype>) + Send + Sync;

pub(crate) struct Op {
    commutes: bool,
    apply: Option<Arc<Apply>>,
}

object!(Op, "operator", OP_NULL, ERR_OP, "MPI_Op", find);

fn find(handle: usize) -> Option<&'static Arc<Op>> {
    static BOTH: LazyLock<[Arc<Op>; 2]> =
        LazyLock::new(|| [true, false].map(|commutes| Arc::new(Op { commutes, apply: None })));
    match handle {
        SUM..=PROD | BAND..=BXOR | LAND..=LXOR | MINLOC | MAXLOC => Some(&BOTH[0]),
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
        predefined::native(self.0, shape.element?)
    }

    fn made_for(self, datatype: Handle<Datatype>, shape: &Arc<Shape>) -> Outcome<Reduction> {
        let (op, shape) = (self.get()?, shape.clone());
        let Some(size) = NonZeroUsize::new(shape.size) else {
            return Ok(Reduction::of_bytes(NonZeroUsize::MIN, true, |_, _| {}));
        };
        let Some(apply) = op.apply.clone() else {
            let made = shape.element.and_then(|element| predefined::made(self.0, element));
            return made
                .ok_or_else(|| Error::new(ERR_OP, "the operator isn't defined on the datatype"));
        };
        Ok(Reduction::of_bytes(size, op.commutes, move |left, right| {
            laid_out(&shape, left, right, |left, right, count| apply(left, right, count, datatype));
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
    let (low, high) = (shape.lower.min(shape.true_lower), shape.true_lower + shape.true_extent);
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
            shape.unpack(first, batch, left);
            shape.unpack(second, batch, right);
            apply(first, second, batch);
            shape.pack(second, batch, right);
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

export!(
    fn MPI_Op_create<C>(
        function: Option<Function<C>>,
        commutes: c_int,
        out: Out<Handle<Op>>,
    ) -> Outcome {
        let function = function.ok_or_else(|| Error::new(ERR_ARG, "the function is null"))?;
        let apply = move |left: usize, right: usize, count, mut datatype| {
            let (left, right) =
                (ptr::with_exposed_provenance(left), ptr::with_exposed_provenance_mut(right));
            // SAFETY: the program has given it for this, and both have so many of the datatype.
            unsafe { function(left, right, &mut C::or_undefined(count), &mut datatype) }
        };
        out.create(Op { commutes: commutes != 0, apply: Some(Arc::new(apply)) })
    }

    fn MPI_Op_free(op: Out<Handle<Op>>) -> Outcome {
        op.free()
    }

    fn MPI_Op_commutative(op: Handle<Op>, flag: Out<c_int>) -> Outcome {
        flag.set(op.get()?.commutes.into())
    }

    fn MPI_Reduce_local<C>(
        left: Buffer,
        right: Buffer,
        count: C,
        datatype: Handle<Datatype>,
        op: Handle<Op>,
    ) -> Outcome {
        let (left, right) = (Data::new(left, count, datatype)?, Data::new(right, count, datatype)?);
        let (reduction, mut result) = (op.on(datatype, left.shape())?, right.contents()?);
        combine(&reduction, &left.contents_apart_from(&result)?, &mut result)?;
        right.store(&result, result.len());
        Ok(())
    }
);
