//! The kernels against the CPU's, and what a caller can rely on around them.

mod gpu_errors;
mod gpu_floats;
mod gpu_fold;
mod gpu_huge;
mod gpu_streams;
mod gpu_totals;
mod reference;
mod rig;

use rankwise_gpu::{Error, Gpu, devices};

#[test]
fn a_missing_driver_or_device_is_an_error() {
    let error = Gpu::open(usize::MAX).unwrap_err();
    match devices() {
        Ok(all) => assert_eq!(error, Error::NoDevice { ordinal: usize::MAX, count: all.len() }),
        Err(same) => {
            assert!(error.to_string().starts_with("no usable NVIDIA driver: "), "{error}");
            assert_eq!(error, same);
        }
    }
}
