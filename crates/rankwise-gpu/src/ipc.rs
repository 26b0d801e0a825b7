//! Device memory that other threads and processes read.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUresult};
use parking_lot::Mutex;
use rankwise_platform::above_stdio;

use crate::error::Result;
use crate::memory::Memory;

/// What names an [`ExportedMemory`] to another process.
pub type IpcHandle = [u8; 64];

/// This process's exported allocations, by their addresses.
static EXPORTED: Mutex<BTreeMap<u64, Weak<Memory>>> = Mutex::new(BTreeMap::new());

/// Those that another process may still have mapped.
static RETIRED: Mutex<Vec<Arc<Memory>>> = Mutex::new(Vec::new());

/// Device memory that peers may map, and only ever read.
///
/// To free what another process has mapped is undefined. So unless it is known to be
/// [unmapped](Self::note_unmapped), dropping it keeps the allocation for a later one, and a peer
/// that still reads it finds other data. Drop it only when this process's streams are done with it.
#[derive(Debug)]
pub struct ExportedMemory {
    memory: Arc<Memory>,
    /// Whether a peer of an earlier owner may have it mapped.
    was_retired: bool,
    is_unmapped: bool,
}

impl ExportedMemory {
    /// At least `len` bytes.
    pub fn new(context: &Arc<CudaContext>, len: usize) -> Result<Self> {
        let lengths = len..=len.saturating_mul(2);
        let suits = |it: &mut Arc<Memory>| is_of(it, context) && lengths.contains(&it.span().len);
        let retired = RETIRED.lock().extract_if(.., suits).next();
        let was_retired = retired.is_some();
        let memory = match retired {
            Some(memory) => memory,
            None => Arc::new(Memory::on_device(context, len)?),
        };
        let mut exported = EXPORTED.lock();
        exported.retain(|_, memory| memory.strong_count() > 0);
        exported.insert(memory.address(), Arc::downgrade(&memory));
        Ok(Self { memory, was_retired, is_unmapped: false })
    }

    /// The allocation. Threads [find](Memory::of_thread) it by its address.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// What processes [map](Memory::of_process) it by. Where the driver has no IPC it is all zeros,
    /// which none can map.
    pub fn handle(&self) -> Result<IpcHandle> {
        self.memory.context().bind_to_thread()?;
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: it writes the handle, or fails and leaves it.
        _ = above_stdio(|| unsafe { sys::cuIpcGetMemHandle(&mut handle, self.memory.address()) });
        Ok(bytemuck::cast(handle.reserved))
    }

    /// Lets a drop free it.
    ///
    /// # Safety
    /// No process that has been given its handle has it mapped, or ever will.
    pub unsafe fn note_unmapped(&mut self) {
        self.is_unmapped = true;
    }
}

impl Drop for ExportedMemory {
    fn drop(&mut self) {
        if self.was_retired || !self.is_unmapped {
            RETIRED.lock().push(self.memory.clone());
        }
    }
}

impl Memory {
    /// Maps another process's [`ExportedMemory`]. It fails where the two GPUs have no peer access.
    ///
    /// # Safety
    /// That has at least `len` bytes.
    pub unsafe fn of_process(
        context: &Arc<CudaContext>,
        handle: IpcHandle,
        len: usize,
    ) -> Result<Self> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: it writes the address, and refuses a handle that is none.
        unsafe {
            let open = |address: &mut u64| sys::cuIpcOpenMemHandle_v2(address, handle, flags);
            Self::acquire(context, len, open, sys::cuIpcCloseMemHandle)
        }
    }

    /// Shares this process's [`ExportedMemory`] at `address`, if `context` can reach it.
    pub fn of_thread(context: &CudaContext, address: u64) -> Option<Arc<Self>> {
        use CUresult::{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, CUDA_SUCCESS};

        let memory = EXPORTED.lock().get(&address)?.upgrade()?;
        if is_of(&memory, context) {
            return Some(memory);
        }
        context.bind_to_thread().ok()?;
        // SAFETY: both contexts are alive.
        let status =
            above_stdio(|| unsafe { sys::cuCtxEnablePeerAccess(memory.context().cu_ctx(), 0) });
        matches!(status, CUDA_SUCCESS | CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED).then_some(memory)
    }
}

fn is_of(memory: &Memory, context: &CudaContext) -> bool {
    memory.context().cu_ctx() == context.cu_ctx()
}
