//! Which calls on `f32` run as calls on a narrower type.

use rankwise_reduce::{DataType, Kernel, Op, Reduction, WireType};
use rankwise_schedule::Collective::{AllReduce, Reduce, ReduceScatter};

use super::{Call, Checked};
use crate::{Error, Result};

impl Call<'_> {
    /// The narrow type that it asks for, or else that it can take from its executor's `usual` one.
    #[inline(always)]
    pub(crate) fn narrow_type(&self, usual: WireType) -> Result<Option<DataType>> {
        let wire_type = self.wire_type.unwrap_or(usual);
        if wire_type == WireType::F32 {
            return Ok(None);
        }
        let suits = matches!(self.collective, AllReduce | Reduce | ReduceScatter)
            && matches!(self.reduction, Some(Reduction::BuiltIn(DataType::F32, Op::Sum | Op::Avg)));
        if !suits && self.wire_type.is_some() {
            let problem =
                "is only for a sum or average of f32, in all_reduce, reduce or reduce_scatter";
            return Err(Error::argument("wire_type", problem));
        }
        Ok(suits.then_some(wire_type.data_type()))
    }
}

impl Checked<'_> {
    /// The same call with the kernel, and so the plan and messages, of its [`Call::narrow_type`].
    #[cold]
    pub(crate) fn narrowed(self, data_type: DataType) -> Self {
        let kernel = Kernel::new(data_type, self.kernel.op(), self.kernel.contributions());
        let kernel = kernel.expect("all floats have the same operators");
        Self { kernel, signature: self.signature.narrowed(data_type), ..self }
    }
}
