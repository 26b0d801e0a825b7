//! What can go wrong.

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use rankwise_reduce::Unsupported;

/// The result of a call to this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// NVIDIA's driver is missing or too old.
    #[error("no usable NVIDIA driver: {reason}; install one for CUDA 12 or later")]
    NoDriver {
        /// What was found instead.
        reason: String,
    },
    /// NVRTC, which compiles the kernels, is missing or doesn't suit the driver.
    #[error(
        "no usable NVRTC: {reason}; install the CUDA toolkit or the pip package \
         nvidia-cuda-nvrtc, or set RANKWISE_NVRTC to the path of libnvrtc.so"
    )]
    NoNvrtc {
        /// What was tried.
        reason: String,
    },
    /// There is no GPU with this number.
    #[error("there is no GPU {ordinal}: the driver shows {count}; check CUDA_VISIBLE_DEVICES")]
    NoDevice {
        /// The number asked for.
        ordinal: usize,
        /// How many GPUs there are.
        count: usize,
    },
    /// The GPU's streams can't wait for a counter in memory, which collectives need.
    #[error("GPU {ordinal} or its driver lacks 64-bit stream memory operations; use host buffers")]
    NoStreamOperations {
        /// The GPU.
        ordinal: usize,
    },
    /// The thread that watches for faults could not be started.
    #[error("cannot start a thread: {reason}")]
    NoThread {
        /// What the system said.
        reason: String,
    },
    /// An allocation failed.
    #[error("the GPU is out of memory")]
    OutOfMemory,
    /// A pointer is not to device memory.
    #[error("`{name}` at {ptr:#x} is not device memory; copy it to the GPU first")]
    NotDeviceMemory {
        /// The argument.
        name: &'static str,
        /// Its address.
        ptr: u64,
    },
    /// A buffer is on another GPU.
    #[error("`{name}` is on GPU {found}, but the call is on GPU {expected}")]
    OtherDevice {
        /// The argument.
        name: &'static str,
        /// The GPU that holds it.
        found: usize,
        /// The GPU of the call.
        expected: usize,
    },
    /// A stream belongs to another context.
    #[error("the stream belongs to another CUDA context; make it from `Gpu::context`")]
    OtherContext,
    /// A [`Queue`](crate::Queue) was asked for on the per-thread default stream.
    #[error("a queue needs one stream, but the per-thread default stream is one for each thread")]
    PerThreadStream,
    /// A buffer runs past the end of its allocation.
    #[error("`{name}` needs {bytes} bytes, but its allocation ends after {available}")]
    PastAllocation {
        /// The argument.
        name: &'static str,
        /// The bytes that the call would touch.
        bytes: usize,
        /// The bytes from the pointer to the end of the allocation.
        available: usize,
    },
    /// A pointer is not aligned to its elements.
    #[error("`{name}` at {ptr:#x} is not aligned to {alignment} bytes")]
    Misaligned {
        /// The argument.
        name: &'static str,
        /// Its address.
        ptr: u64,
        /// The alignment of its elements.
        alignment: usize,
    },
    /// A slice has the wrong length.
    #[error("`{name}` has {found} elements, but the call needs {expected}")]
    Length {
        /// The argument.
        name: &'static str,
        /// Its length.
        found: usize,
        /// The length that the other arguments imply.
        expected: usize,
    },
    /// An output overlaps an input without being the same.
    #[error("the output overlaps the input; they must be apart or the same")]
    Overlap,
    /// The operator does not apply.
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    /// The kernel is that of a user's operator.
    #[error("a user's operator runs only on the CPU")]
    UserOp,
    /// NVRTC refused a kernel.
    #[error("NVRTC cannot compile {file}: {log}")]
    Compile {
        /// The kernel's source file.
        file: &'static str,
        /// The compiler's messages.
        log: String,
    },
    /// Any other failure of the driver, which may stem from earlier work in the context.
    #[error("the CUDA driver reports {:?}", .0.0)]
    Driver(DriverError),
}

impl Error {
    /// Whether a call was refused for its buffers, its stream or its operator.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::NotDeviceMemory { .. }
                | Self::OtherDevice { .. }
                | Self::OtherContext
                | Self::PerThreadStream
                | Self::PastAllocation { .. }
                | Self::Misaligned { .. }
                | Self::Length { .. }
                | Self::Overlap
                | Self::Unsupported(_)
                | Self::UserOp
        )
    }

    /// Whether it has ruined the context, as a kernel's fault or an ECC error does.
    pub fn is_sticky(&self) -> bool {
        use CUresult::*;
        matches!(
            self,
            Self::Driver(DriverError(
                CUDA_ERROR_ASSERT
                    | CUDA_ERROR_ECC_UNCORRECTABLE
                    | CUDA_ERROR_EXTERNAL_DEVICE
                    | CUDA_ERROR_HARDWARE_STACK_ERROR
                    | CUDA_ERROR_ILLEGAL_ADDRESS
                    | CUDA_ERROR_ILLEGAL_INSTRUCTION
                    | CUDA_ERROR_INVALID_ADDRESS_SPACE
                    | CUDA_ERROR_INVALID_PC
                    | CUDA_ERROR_LAUNCH_FAILED
                    | CUDA_ERROR_LAUNCH_TIMEOUT
                    | CUDA_ERROR_MISALIGNED_ADDRESS
                    | CUDA_ERROR_NVLINK_UNCORRECTABLE
            ))
        )
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::OutOfMemory,
            _ => Self::Driver(error),
        }
    }
}
