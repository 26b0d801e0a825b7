//! Memory that the driver gives, and that of peers.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::{process, ptr};

use parking_lot::Mutex;
use rankwise_gpu::cudarc::driver::{CudaContext, DriverError, sys};
use rankwise_transport::Span;

use crate::stream::Counters;

/// What names an allocation to another process.
pub(super) type Handle = [u8; 64];

type Release = unsafe fn(u64) -> sys::CUresult;

/// The allocations that ranks of this process have shown, by their addresses.
static SHOWN: Mutex<BTreeMap<u64, Weak<Memory>>> = Mutex::new(BTreeMap::new());

/// Bytes that kernels can reach. Pinned ones have the same address on the host.
pub(super) struct Memory {
    address: u64,
    len: usize,
    release: Release,
    context: Arc<CudaContext>,
    process: u32,
}

pub(super) fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Memory {
    /// Not from a stream-ordered pool, whose memory CUDA IPC can't share.
    pub(super) fn on_device(context: &Arc<CudaContext>, len: usize) -> Result<Self, DriverError> {
        // SAFETY: it writes the address.
        let allocate = |address: &mut u64| unsafe { sys::cuMemAlloc_v2(address, len.max(1)) };
        Self::new(context, len, allocate, sys::cuMemFree_v2)
    }

    pub(super) fn pinned(context: &Arc<CudaContext>, len: usize) -> Result<Self, DriverError> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: it writes the address, and CUDA runs only where that has 64 bits.
        let allocate = |address: &mut u64| unsafe {
            sys::cuMemHostAlloc(ptr::from_mut(address).cast(), len, flags)
        };
        // SAFETY: as for any release.
        Self::new(context, len, allocate, |address| unsafe {
            sys::cuMemFreeHost(pointer(address).cast())
        })
    }

    /// Maps another process's allocation. It fails where the two GPUs have no peer access.
    pub(super) fn of_process(
        context: &Arc<CudaContext>,
        handle: Handle,
        len: usize,
    ) -> Result<Self, DriverError> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: it writes the address, and refuses a handle that is none.
        let open =
            |address: &mut u64| unsafe { sys::cuIpcOpenMemHandle_v2(address, handle, flags) };
        Self::new(context, len, open, sys::cuIpcCloseMemHandle)
    }

    /// Shares what another thread has [shown](Self::show), if `context` can reach it.
    pub(super) fn of_thread(context: &CudaContext, address: u64) -> Option<Arc<Self>> {
        let memory = SHOWN.lock().get(&address)?.upgrade()?;
        if memory.context.cu_ctx() == context.cu_ctx() {
            return Some(memory);
        }
        context.bind_to_thread().ok()?;
        // SAFETY: both contexts are alive.
        let status = unsafe { sys::cuCtxEnablePeerAccess(memory.context.cu_ctx(), 0) };
        use sys::CUresult::{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, CUDA_SUCCESS};
        matches!(status, CUDA_SUCCESS | CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED).then_some(memory)
    }

    fn new(
        context: &Arc<CudaContext>,
        len: usize,
        acquire: impl FnOnce(&mut u64) -> sys::CUresult,
        release: Release,
    ) -> Result<Self, DriverError> {
        let mut address = 0;
        context.bind_to_thread()?;
        acquire(&mut address).result()?;
        Ok(Self { address, len, release, context: context.clone(), process: process::id() })
    }

    /// Lets peers find it: threads by its address, and processes by the handle, which is all zeros
    /// where the driver has no IPC.
    pub(super) fn show(self: &Arc<Self>) -> (u64, Handle) {
        let mut shown = SHOWN.lock();
        shown.retain(|_, memory| memory.strong_count() > 0);
        shown.insert(self.address, Arc::downgrade(self));
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: it writes the handle, or fails and leaves it.
        let _ = unsafe { sys::cuIpcGetMemHandle(&mut handle, self.address) };
        (self.address, bytemuck::cast(handle.reserved))
    }

    pub(super) fn span(&self) -> Span {
        Span { ptr: pointer(self.address), len: self.len }
    }

    /// The `index`-th part of `len` bytes.
    pub(super) fn part(&self, index: usize, len: usize) -> Span {
        Span { len, ..self.span().skip(index * len) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // A forked child has no context.
        if self.process == process::id() && self.context.bind_to_thread().is_ok() {
            // SAFETY: the memory is ours, and its owner has waited for the work on it.
            let _ = unsafe { (self.release)(self.address) };
        }
    }
}

/// Counters that a stream can wait for and write.
pub(super) struct PinnedCounters(Memory);

impl PinnedCounters {
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        let memory = Memory::pinned(context, size_of::<Counters>())?;
        // SAFETY: the memory is new, aligned to a page, and long enough.
        unsafe { memory.span().ptr.cast::<Counters>().write(Counters::default()) };
        Ok(Self(memory))
    }
}

impl AsRef<Counters> for PinnedCounters {
    fn as_ref(&self) -> &Counters {
        // SAFETY: `new` wrote them, and only their atomics change.
        unsafe { &*self.0.span().ptr.cast() }
    }
}
