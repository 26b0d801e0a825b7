//! What is refused, and that the context survives it.

use std::process::Command;
use std::sync::Arc;
use std::{env, thread};

use rankwise_gpu::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DeviceSlice, SyncOnDrop, result,
};
use rankwise_gpu::{DataType, Error, Gpu, Op, Scan, devices};
use rankwise_reduce::{Form, Kernel};

use crate::reference::{destination, source};
use crate::rig::Rig;

/// Runs the calling test again in a process where `variable` is `value`, and there calls `test`.
fn with_variable(variable: &str, value: &str, test: impl FnOnce()) {
    if env::var(variable).is_ok_and(|it| it == value) {
        return test();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--exact", thread::current().name().unwrap()])
        .env(variable, value)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn no_visible_device() {
    with_variable("CUDA_VISIBLE_DEVICES", "-1", || {
        assert_eq!(devices(), Ok(vec![]));
        assert_eq!(Gpu::open(0).unwrap_err(), Error::NoDevice { ordinal: 0, count: 0 });
    });
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn no_nvrtc() {
    with_variable("RANKWISE_NVRTC", "/nowhere/libnvrtc.so", || {
        let message = Gpu::open(0).unwrap_err().to_string();
        assert!(message.starts_with("no usable NVRTC: RANKWISE_NVRTC is /nowhere/"), "{message}");
    });
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn too_little_memory() {
    let rig = Rig::alone();
    let device = &devices().unwrap()[0];
    assert!(device.to_string().contains(&format!("(sm_{}, ", device.architecture)));
    let error = rig.stream.alloc_zeros::<u8>(2 * device.memory).unwrap_err();
    assert_eq!(Error::from(error), Error::OutOfMemory);
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn spans_must_lie_in_one_device_allocation() {
    let rig = Rig::alone();
    let check = |ptr, bytes| rig.gpu.check_span("x", ptr, bytes);
    let (heap, pooled) = (vec![0u8; 1000], rig.input(0, &[0; 1000]));
    // SAFETY: the memory is never used.
    let (plain, pinned) =
        unsafe { (result::malloc_sync(1000).unwrap(), result::malloc_host(1000, 0).unwrap()) };
    for ptr in [0, heap.as_ptr() as u64, pinned as u64, u64::MAX] {
        assert_eq!(check(ptr, 8), Err(Error::NotDeviceMemory { name: "x", ptr }));
        assert_eq!(check(ptr, 0), Ok(()));
    }
    for ptr in [plain, pooled.address] {
        assert_eq!(check(ptr + 100, 900), Ok(()));
        for bytes in [901, usize::MAX] {
            let error = Error::PastAllocation { name: "x", bytes, available: 900 };
            assert_eq!(check(ptr + 100, bytes), Err(error));
        }
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn bad_pointers_are_refused_before_anything_runs() {
    let mut rig = Rig::new();
    let (host, device) = (vec![0u32; 8], rig.in_place(0, &[1; 64]));
    let host = host.as_ptr() as u64;
    let at = device.address;
    let mut scan = |from, to, count| {
        // SAFETY: each call is refused.
        unsafe { rig.queue.scan_raw(Scan::Inclusive, DataType::U32, Op::Sum, from, to, count) }
    };
    assert_eq!(scan(host, at, 8), Err(Error::NotDeviceMemory { name: "input", ptr: host }));
    assert_eq!(scan(at, host, 8), Err(Error::NotDeviceMemory { name: "output", ptr: host }));
    assert_eq!(scan(at, at + 28, 8), Err(Error::Overlap));
    assert!(matches!(scan(at, at + 34, 1), Err(Error::Misaligned { name: "output", .. })));
    assert!(matches!(scan(at, at, usize::MAX), Err(Error::PastAllocation { .. })));

    let kernel = Kernel::new(DataType::U32, Op::Sum, 1).unwrap();
    let from = [source(at + 1, Form::Input)];
    let to = [destination(at + 32, Form::Result)];
    // SAFETY: likewise.
    let (reduced, folded) = unsafe {
        let reduced = rig.queue.reduce_raw(DataType::U32, Op::Sum, at, host, 8);
        (reduced, rig.gpu.fold_raw(&rig.stream, &kernel, &from, &to, 1))
    };
    assert_eq!(reduced, Err(Error::NotDeviceMemory { name: "output", ptr: host }));
    assert_eq!(folded, Err(Error::Misaligned { name: "source", ptr: at + 1, alignment: 4 }));
    device.assert_holds(&[1; 64], "refused calls");
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn bad_lengths_operators_and_streams_are_refused() {
    let Rig { gpu, stream, queue, .. } = &mut Rig::alone();
    let three = stream.alloc_zeros::<f32>(3).unwrap();
    let mut two = stream.alloc_zeros(2).unwrap();
    let length = |name, found, expected| Err(Error::Length { name, found, expected });
    assert_eq!(queue.fold(Op::Sum, &[&three], &mut two), length("source", 3, 2));
    assert_eq!(queue.fold(Op::Sum, &[] as &[&CudaSlice<f32>], &mut two), length("sources", 0, 1));
    assert_eq!(queue.reduce(Op::Sum, &three, &mut two), length("output", 2, 1));
    assert_eq!(queue.scan(Scan::Inclusive, Op::Sum, &three, &mut two), length("output", 2, 3));
    let xor = queue.scan_in_place(Scan::Inclusive, Op::Xor, &mut two);
    assert!(matches!(xor, Err(Error::Unsupported(_))));

    assert_eq!(gpu.queue(&gpu.context().per_thread_stream()).unwrap_err(), Error::PerThreadStream);
    let other = CudaContext::new_non_primary(0, 0).unwrap();
    assert_eq!(gpu.queue(&other.default_stream()).unwrap_err(), Error::OtherContext);
}

/// Safe code may implement cudarc's traits as it likes.
struct Claim {
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
}

impl DeviceSlice<u32> for Claim {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl DevicePtr<u32> for Claim {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn a_slice_is_not_taken_at_its_word() {
    let Rig { stream, queue, .. } = &mut Rig::alone();
    let claim = |address, len| Claim { address, len, stream: stream.clone() };
    let host = [0u32; 8];
    let ptr = host.as_ptr() as u64;
    let mut device = stream.alloc_zeros::<u32>(9).unwrap();
    let address = device.device_ptr(stream).0;

    let of_host = queue.fold(Op::Sum, &[&claim(ptr, 8)], &mut device.slice_mut(..8));
    assert_eq!(of_host, Err(Error::NotDeviceMemory { name: "source", ptr }));
    let too_long = queue.reduce(Op::Sum, &claim(address, 1 << 40), &mut device.slice_mut(..1));
    assert!(matches!(too_long, Err(Error::PastAllocation { .. })), "{too_long:?}");
    let shifted = claim(address + 4, 8);
    let overlapping = queue.scan(Scan::Inclusive, Op::Sum, &shifted, &mut device.slice_mut(..8));
    assert_eq!(overlapping, Err(Error::Overlap));
    stream.synchronize().unwrap();
}
