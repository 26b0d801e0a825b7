//! Work that is due when the process ends by `exit`, or by returning from `main`.
//!
//! It runs after all of the program's own exit handlers, which may still use the library.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, Once, PoisonError, Weak};
use std::time::Duration;

use crate::fork::{self, ForkGuard};

/// Something that must not just vanish with the process.
pub trait AtExit: Send + Sync {
    /// Other threads are still running, and this one may have lost its thread-local variables.
    fn at_exit(&self, status: i32);
}

/// It is locked only while no thread can fork.
static HANDLERS: Mutex<Vec<ForkGuard<Weak<dyn AtExit>>>> = Mutex::new(Vec::new());
/// Only glibc tells it. Elsewhere each exit counts as a success.
static STATUS: AtomicI32 = AtomicI32::new(0);

#[used]
#[unsafe(link_section = ".fini_array")]
static FINALIZER: extern "C" fn() = run_handlers;

/// Has `handler` run at this process's exit, if it is still alive then. A forked child won't run it.
pub fn register(handler: Weak<dyn AtExit>) {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(watch_status);
    let handler = ForkGuard::new(handler);
    fork::postponed(|| {
        let mut handlers = HANDLERS.lock().unwrap_or_else(PoisonError::into_inner);
        handlers.retain(|it| !it.is_inherited() && it.strong_count() > 0);
        handlers.push(handler);
    });
}

#[cfg(target_env = "gnu")]
fn watch_status() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn note(status: c_int, _: *mut c_void) {
        STATUS.store(status, Relaxed);
    }
    // SAFETY: zeros are a valid `Dl_info`, and the handler is sound at any time. It can't be taken
    // back, so the object that holds it is first kept from ever being unloaded.
    unsafe {
        let mut object = std::mem::zeroed::<libc::Dl_info>();
        if libc::dladdr((&raw const FINALIZER).cast(), &mut object) != 0 {
            libc::dlopen(
                object.dli_fname,
                libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
            );
        }
        on_exit(note, std::ptr::null_mut());
    }
}

#[cfg(not(target_env = "gnu"))]
fn watch_status() {}

extern "C" fn run_handlers() {
    // Another thread may be registering. A child of `vfork` or `clone` may find it locked for good.
    let attempt = |_| {
        let taken = HANDLERS.try_lock().map(|mut it| std::mem::take(&mut *it));
        taken.map_err(|_| std::thread::sleep(Duration::from_millis(1))).ok()
    };
    let Some(handlers) = (0..100).find_map(attempt) else { return };
    for handler in handlers.iter().filter(|it| !it.is_inherited()).filter_map(|it| it.upgrade()) {
        handler.at_exit(STATUS.load(Relaxed));
        // Its destructor would wait for threads that may never end.
        std::mem::forget(handler);
    }
}
