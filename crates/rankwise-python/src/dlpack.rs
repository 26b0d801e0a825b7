//! Arrays that come as DLPack capsules.

use std::ffi::c_void;
use std::slice;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error;
use crate::memory::Memory;

/// `DLTensor`, with which an unversioned capsule starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`, which only its first field may be read of before that is known to be 1.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

const READ_ONLY: u64 = 1;
/// A write to it would not reach the array.
const IS_COPIED: u64 = 2;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// The capsule is never consumed, and so frees the array when the result has let go of it. An
/// unversioned one can't tell of an array that never changes, such as JAX's, and so is read-only
/// unless it `is_writable`.
#[pyfunction]
pub(crate) fn read_dlpack(
    capsule: Bound<PyCapsule>,
    is_writable: Option<bool>,
) -> PyResult<Memory> {
    let versioned = Some(c"dltensor_versioned");
    // SAFETY: a capsule of either name holds such a structure while it lives.
    let (tensor, is_writable) = unsafe {
        if capsule.is_valid_checked(versioned) {
            let managed = capsule.pointer_checked(versioned)?;
            if managed.cast::<u32>().read() != 1 {
                return Err(error::argument("an array has a DLPack version other than 1"));
            }
            let managed = managed.cast::<Versioned>().as_ref();
            (
                &managed.tensor,
                is_writable != Some(false) && managed.flags & (READ_ONLY | IS_COPIED) == 0,
            )
        } else {
            (
                capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(),
                is_writable == Some(true),
            )
        }
    };
    let gpu = match tensor.device_type {
        CPU | CUDA_HOST => None,
        CUDA | CUDA_MANAGED => Some(tensor.device_id as usize),
        _ => return Err(error::argument("an array is neither on the host nor on an NVIDIA GPU")),
    };
    let element = tensor.element()?;
    let axes = |list: *const i64, unit: usize| match tensor.ndim {
        0 => Vec::new(),
        // SAFETY: it has an item for each axis.
        ndim => Vec::from_iter(
            unsafe { slice::from_raw_parts(list, ndim as usize) }
                .iter()
                .map(|&it| it as isize * unit as isize),
        ),
    };
    let shape = axes(tensor.shape, 1);
    let strides = (!tensor.strides.is_null()).then(|| axes(tensor.strides, element.0));
    let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
    Memory::at(capsule.into_any().unbind(), address, shape, strides, element, !is_writable, gpu)
}

impl Tensor {
    /// Its size, and the name that NumPy gives its type.
    fn element(&self) -> PyResult<(usize, String)> {
        let &Self { code, bits, lanes, .. } = self;
        let name = match (code, lanes) {
            _ if bits % 8 != 0 => {
                return Err(error::argument("an array's elements are no whole bytes"));
            }
            (0, 1) => format!("int{bits}"),
            (1, 1) => format!("uint{bits}"),
            (2, 1) => format!("float{bits}"),
            (4, 1) => format!("bfloat{bits}"),
            (5, 1) => format!("complex{bits}"),
            (6, 1) => "bool".into(),
            (10, 1) => "float8_e4m3fn".into(),
            (12, 1) => "float8_e5m2".into(),
            _ => format!("DLPack's {code} with {lanes} lanes of {bits} bits"),
        };
        Ok((usize::from(bits / 8) * usize::from(lanes), name))
    }
}
