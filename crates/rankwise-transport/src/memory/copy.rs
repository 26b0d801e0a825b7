/// Copies `len` bytes that others may be reading or writing at the same time.
///
/// Each byte is a relaxed atomic access, so a race gives a mixture of old and new bytes and no
/// undefined behaviour.
///
/// # Safety
/// `from` is readable and `to` is writable, and whoever else uses either does so through this
/// function or is a NIC.
pub(crate) unsafe fn copy_racy(from: *const u8, to: *mut u8, len: usize) {
    cfg_select! {
        target_arch = "x86_64" => {
            // SAFETY: the caller vouches for the bytes, and the direction flag is clear.
            unsafe {
                std::arch::asm!(
                    "rep movsb",
                    inout("rsi") from => _,
                    inout("rdi") to => _,
                    inout("rcx") len => _,
                    options(nostack, preserves_flags),
                );
            }
        }
        _ => {
            use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
            for at in 0..len {
                // SAFETY: the caller vouches for the bytes, and a relaxed load may be of read-only
                // memory.
                unsafe {
                    let byte = AtomicU8::from_ptr(from.add(at).cast_mut()).load(Relaxed);
                    AtomicU8::from_ptr(to.add(at)).store(byte, Relaxed);
                }
            }
        }
    }
}
