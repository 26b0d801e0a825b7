//! Checks a caller's pointers, since a kernel's fault would ruin the whole context.

use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute as Attribute};

use crate::{Error, Gpu, Result};

impl Gpu {
    /// Checks that `bytes` bytes from `ptr` lie in one allocation of this GPU's memory. An empty
    /// span always passes. `name` is what the error calls it.
    ///
    /// # Errors
    ///
    /// If it is host memory, even pinned, or on another GPU, or runs past its allocation.
    pub fn check_span(&self, name: &'static str, ptr: u64, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        self.context().bind_to_thread()?;
        let mut kind = 0u32;
        let mut ordinal = 0i32;
        let mut start = 0u64;
        let mut size = 0usize;
        let mut attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut answers = [
            (&raw mut kind).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut start).cast(),
            (&raw mut size).cast(),
        ];
        // SAFETY: each answer has its attribute's type. An unknown pointer leaves them zero.
        unsafe {
            sys::cuPointerGetAttributes(4, attributes.as_mut_ptr(), answers.as_mut_ptr(), ptr)
        }
        .result()?;
        if kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 {
            return Err(Error::NotDeviceMemory { name, ptr });
        }
        self.check_ordinal(name, ordinal as usize)?;
        let available = (start + size as u64).saturating_sub(ptr) as usize;
        if bytes > available {
            return Err(Error::PastAllocation { name, bytes, available });
        }
        Ok(())
    }

    fn check_ordinal(&self, name: &'static str, found: usize) -> Result<()> {
        let expected = self.context().ordinal();
        if found == expected { Ok(()) } else { Err(Error::OtherDevice { name, found, expected }) }
    }
}

/// Checks that `ptr` suits elements of `size` bytes. The kernels split wider ones into words of 8.
pub(crate) fn check_alignment(name: &'static str, ptr: u64, size: usize) -> Result<()> {
    let alignment = size.min(8);
    if !ptr.is_multiple_of(alignment as u64) {
        return Err(Error::Misaligned { name, ptr, alignment });
    }
    Ok(())
}

/// Checks that an input and an output of `bytes` each are apart or the same.
pub(crate) fn check_overlap(input: u64, output: u64, bytes: usize) -> Result<()> {
    if (1..bytes as u64).contains(&input.abs_diff(output)) { Err(Error::Overlap) } else { Ok(()) }
}
