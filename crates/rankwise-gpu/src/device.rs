//! Finds the driver and its GPUs.

use std::fmt::{self, Display};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};
use rankwise_platform::above_stdio;
use rankwise_platform::thread::without_signals;

use crate::{Error, Result};

const OLDEST_CUDA: i32 = 12;

/// A GPU, as the driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The number that [`Gpu::open`](crate::Gpu::open) takes.
    pub ordinal: usize,
    /// The product's name.
    pub name: String,
    /// The compute capability, such as 90 for 9.0.
    pub architecture: u32,
    /// The size of its memory in bytes.
    pub memory: usize,
}

impl Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gibibytes = self.memory as f64 / f64::from(1 << 30);
        write!(f, "{} (sm_{}, {gibibytes:.1} GiB)", self.name, self.architecture)
    }
}

/// The GPUs that this process can see, which may be none. It makes no context.
///
/// # Errors
///
/// If there is no usable driver.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    (0..count()?).map(describe).collect()
}

pub(crate) fn describe(ordinal: usize) -> Result<DeviceInfo> {
    let device = result::device::get(ordinal as i32)?;
    // SAFETY: the driver has just named this device.
    let attribute = |which| unsafe { result::device::get_attribute(device, which) };
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    // SAFETY: likewise.
    let memory = unsafe { result::device::total_mem(device) }?;
    let name = result::device::get_name(device)?;
    Ok(DeviceInfo { ordinal, name, architecture: (10 * major + minor) as u32, memory })
}

/// Starts the driver, and counts its GPUs.
pub(crate) fn count() -> Result<usize> {
    driver_major()?;
    match isolated(result::init) {
        Ok(()) => Ok(result::device::get_count()? as usize),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        Err(DriverError(code)) => Err(no_driver(format!("it fails to start with {code:?}"))),
    }
}

/// The newest major version of CUDA that the driver runs.
pub(crate) fn driver_major() -> Result<i32> {
    // Any other call of cudarc panics if the library is missing.
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !isolated(|| unsafe { sys::is_culib_present() }) {
        return Err(no_driver("libcuda.so.1 is not on the library path".into()));
    }
    let mut version = 0;
    // SAFETY: the pointer is to a local, and the call needs no initialised driver.
    let status = isolated(|| unsafe { sys::cuDriverGetVersion(&mut version) });
    status.result().map_err(|_| no_driver(format!("it answers {status:?}")))?;
    match version / 1000 {
        major @ OLDEST_CUDA.. => Ok(major),
        major => Err(no_driver(format!("it is for CUDA {major}"))),
    }
}

/// For calls in which NVIDIA's libraries open descriptors and start threads. One that may wait for
/// the GPU gets only [`above_stdio`], since the program's signals would wait too.
pub(crate) fn isolated<T>(call: impl FnOnce() -> T) -> T {
    above_stdio(|| without_signals(call))
}

fn no_driver(reason: String) -> Error {
    Error::NoDriver { reason }
}
