//! Element types and reduction operators.

use std::ffi::c_void;
use std::iter;

use bytemuck::pod_read_unaligned as read;
use rankwise::gpu::cudarc::driver::sys::{self, CUstreamCaptureStatus};
use rankwise::raw::{Span, device};
use rankwise::{DataType, F8E4M3, F8E5M2, Op, bf16, f16};

use crate::abi::*;
use crate::comm::{Comm, PreMulSum, Scalar, on_streams};
use crate::device::SavedContext;
use crate::error::{Error, Result, required};
use crate::export::export;

export!(
    fn ncclRedOpCreatePreMulSum(
        op: Out<ncclRedOp_t>,
        scalar: *mut c_void,
        datatype: ncclDataType_t,
        residence: ncclScalarResidence_t,
        comm: ncclComm_t,
    ) -> Result {
        let (place, data_type, comm) = (required("op", op)?, data_type(datatype)?, Comm::of(comm)?);
        required("scalar", std::ptr::NonNull::new(scalar))?;
        let bytes = Span { ptr: scalar.cast(), len: data_type.size() };
        let scalar = match residence {
            ncclScalarHostImmediate => {
                // SAFETY: the program vouches for one element.
                let bytes = unsafe { std::slice::from_raw_parts(bytes.ptr, bytes.len) };
                Scalar::Known(factor(data_type, bytes)?)
            }
            ncclScalarDevice => Scalar::OnDevice(bytes),
            _ => return Err(Error::argument("residence", format_args!("is {residence}"))),
        };
        let mut operators = comm.operators.lock();
        let index = operators.iter().position(Option::is_none).unwrap_or_else(|| {
            operators.push(None);
            operators.len() - 1
        });
        operators[index] = Some(PreMulSum { data_type, scalar });
        place.write(ncclNumOps + index as ncclRedOp_t);
        Ok(())
    }

    fn ncclRedOpDestroy(op: ncclRedOp_t, comm: ncclComm_t) -> Result {
        with_place(&*Comm::of(comm)?, op, Option::take).map(drop)
    }
);

pub(crate) fn data_type(code: ncclDataType_t) -> Result<DataType> {
    Ok(match code {
        ncclInt8 => DataType::I8,
        ncclUint8 => DataType::U8,
        ncclInt32 => DataType::I32,
        ncclUint32 => DataType::U32,
        ncclInt64 => DataType::I64,
        ncclUint64 => DataType::U64,
        ncclFloat16 => DataType::F16,
        ncclFloat32 => DataType::F32,
        ncclFloat64 => DataType::F64,
        ncclBfloat16 => DataType::Bf16,
        ncclFloat8e4m3 => DataType::F8E4M3,
        ncclFloat8e5m2 => DataType::F8E5M2,
        _ => return Err(Error::argument("datatype", format_args!("is {code}, which is no type"))),
    })
}

/// What `code` stands for in a call that is now made on `stream`.
pub(crate) fn op(
    comm: &Comm,
    code: ncclRedOp_t,
    data_type: DataType,
    stream: cudaStream_t,
) -> Result<Op> {
    Ok(match code {
        ncclSum => Op::Sum,
        ncclProd => Op::Product,
        ncclMax => Op::Max,
        ncclMin => Op::Min,
        ncclAvg => Op::Avg,
        _ => match with_place(comm, code, |place| *place)? {
            PreMulSum { data_type: its, .. } if its != data_type => {
                return Err(Error::argument("op", format_args!("is for {its}, not {data_type}")));
            }
            PreMulSum { scalar: Scalar::Known(factor), .. } => Op::ScaledSum(factor),
            PreMulSum { scalar: Scalar::OnDevice(bytes), .. } => {
                Op::ScaledSum(factor(data_type, &fetch(comm, bytes, stream)?[..bytes.len])?)
            }
        },
    })
}

fn with_place(
    comm: &Comm,
    code: ncclRedOp_t,
    get: fn(&mut Option<PreMulSum>) -> Option<PreMulSum>,
) -> Result<PreMulSum> {
    let index = code.checked_sub(ncclNumOps).and_then(|it| usize::try_from(it).ok());
    let found = index.and_then(|index| get(comm.operators.lock().get_mut(index)?));
    found.ok_or_else(|| Error::argument("op", format_args!("is {code}, which `comm` has not made")))
}

/// A scalar as it is when the stream has done its earlier work.
fn fetch(comm: &Comm, scalar: Span, stream: cudaStream_t) -> Result<[u8; 8]> {
    let (_entered, _saved) = (comm.enter()?, SavedContext::new()?);
    comm.gpu.check_span("scalar", scalar.ptr.addr() as u64, scalar.len)?;
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the program vouches for the stream.
    unsafe { sys::cuStreamIsCapturing(stream, &mut status) }.result()?;
    if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        return Err(Error::usage("a PreMulSum whose scalar is on the device can't be captured"));
    }
    let mut bytes = [0; 8];
    on_streams(iter::once(comm), || {
        // SAFETY: the span has been checked, and no type is wider.
        Ok(unsafe { device::copy(scalar, bytes.as_mut_ptr(), &comm.gpu, stream) }?)
    })?;
    Ok(bytes)
}

fn factor(data_type: DataType, bytes: &[u8]) -> Result<f64> {
    use DataType::{Bf16, F16, F32, F64, I8, I32, U8, U32};
    // Integers wrap, so their signs make no difference.
    Ok(match data_type {
        I8 | U8 => read::<i8>(bytes).into(),
        I32 | U32 => read::<i32>(bytes).into(),
        F16 => read::<f16>(bytes).into(),
        Bf16 => read::<bf16>(bytes).into(),
        F32 => read::<f32>(bytes).into(),
        F64 => read(bytes),
        DataType::F8E4M3 => read::<F8E4M3>(bytes).to_f64(),
        DataType::F8E5M2 => read::<F8E5M2>(bytes).to_f64(),
        _ => match read::<i64>(bytes) {
            whole if whole as f64 as i128 == whole.into() => whole as f64,
            _ => return Err(Error::argument("scalar", "has more than 53 significant bits")),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scalar_is_read_in_its_type_and_never_rounded() {
        let of = |code, bytes: &[u8]| factor(data_type(code).unwrap(), bytes);
        assert_eq!(of(ncclFloat16, &0x3800u16.to_ne_bytes()).unwrap(), 0.5);
        assert_eq!(of(ncclBfloat16, &0x3f00u16.to_ne_bytes()).unwrap(), 0.5);
        assert_eq!(of(ncclFloat8e4m3, &[0x30]).unwrap(), 0.5);
        assert_eq!(of(ncclFloat8e5m2, &[0x38]).unwrap(), 0.5);
        assert_eq!(of(ncclUint64, &u64::MAX.to_ne_bytes()).unwrap(), -1.0);
        assert!(of(ncclInt64, &i64::MAX.to_ne_bytes()).is_err());
    }
}
