//! The calls on operators.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use crate::abi::*;
use crate::data::{Buffer, Data, Values, zeroed};
use crate::datatype::Datatype;
use crate::error::{Error, Outcome};
use crate::handle::Handle;
use crate::op::{Op, combine};
use crate::pointer::Out;

const LOCAL_BLOCK: usize = 8 << 10;

type Function<C> = unsafe extern "C" fn(*const u8, *mut u8, *mut C, *mut Handle<Datatype>);

export!(
    fn MPI_Op_create<C>(
        function: Option<Function<C>>,
        commutes: c_int,
        out: Out<Handle<Op>>,
    ) -> Outcome {
        let function = function.ok_or_else(|| Error::new(ERR_ARG, "the function is null"))?;
        let apply = move |left: usize, right: usize, count, mut datatype| {
            let left = ptr::with_exposed_provenance(left);
            let right = ptr::with_exposed_provenance_mut(right);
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
        let left = Data::new(left, count, datatype)?;
        let right = Data::new(right, count, datatype)?;
        let reduction = op.on(datatype, left.shape())?;
        // It works on copies, which are short enough to stay in the cache.
        let size = left.shape().size;
        let step = (LOCAL_BLOCK / size.max(1)).clamp(1, left.count.max(1));
        let mut operand = zeroed(step * size)?;
        let mut result = zeroed(step * size)?;
        for start in (0..left.count).step_by(step) {
            let count = step.min(left.count - start);
            let operand = &mut operand[..count * size];
            let result = &mut result[..count * size];
            left.part(start, count).pack(operand);
            right.part(start, count).pack(result);
            combine(&reduction, operand, result)?;
            right.part(start, count).unpack(result);
        }
        Ok(())
    }
);
