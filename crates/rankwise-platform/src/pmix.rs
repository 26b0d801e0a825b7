//! A client of the launcher's PMIx server, through a `libpmix` that is loaded at run time.
//!
//! The library counts its users, so a program's MPI may be one before, beside or after us.

use std::ffi::{CStr, c_char, c_int};
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{io, ptr};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::above_stdio;
use crate::thread::without_signals;

/// The name that all versions since PMIx 2 have.
pub const SONAME: &str = "libpmix.so.2";

const SUCCESS: c_int = 0;
const ERR_UNREACH: c_int = -25;
const ERR_NOT_FOUND: c_int = -46;
const ERR_NOT_SUPPORTED: c_int = -47;
const ERR_LOST_CONNECTION: c_int = -61;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;
const GLOBAL: u8 = 3;
const RANK_WILDCARD: u32 = u32::MAX - 1;

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Proc {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *const c_char,
    uint32: u32,
    _largest: [usize; 3],
}

impl Value {
    /// # Safety
    /// The library has filled it in, and nothing has freed its string.
    unsafe fn string(&self) -> Option<Vec<u8>> {
        if self.kind != STRING {
            return None;
        }
        // SAFETY: its kind says which field is set.
        let string = unsafe { self.data.string };
        // SAFETY: the caller vouches for it.
        (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_bytes().to_vec())
    }

    /// # Safety
    /// As above, and the library has handed it over.
    unsafe fn take_string(self) -> Option<Vec<u8>> {
        // SAFETY: the string is ours, and from `malloc`.
        unsafe { self.string().inspect(|_| libc::free(self.data.string.cast_mut().cast())) }
    }
}

/// `pmix_key_t`.
type Key = [u8; 512];

/// What doesn't fit before the final zero is cut off.
fn key(name: &CStr) -> Key {
    let mut key = [0; 512];
    key[..511].iter_mut().zip(name.to_bytes()).for_each(|(ours, theirs)| *ours = *theirs);
    key
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: Key,
    flags: u32,
    value: Value,
}

impl Info {
    fn new(name: &CStr, kind: u16, data: Data) -> Self {
        Self { key: key(name), flags: 0, value: Value { kind, data } }
    }
}

/// `pmix_pdata_t`.
#[repr(C)]
struct Published {
    owner: Proc,
    key: Key,
    value: Value,
}

/// Set by the library's thread. It is never freed, since that may happen at any time or never.
pub type Outcome<T> = &'static OnceLock<T>;

type Fence = unsafe extern "C" fn(
    *const Proc,
    usize,
    *const Info,
    usize,
    extern "C" fn(c_int, Outcome<bool>),
    Outcome<bool>,
) -> c_int;
type Request = unsafe extern "C" fn(
    *const Proc,
    *const c_char,
    *const Info,
    usize,
    extern "C" fn(c_int, Option<&Value>, Outcome<Option<Vec<u8>>>),
    Outcome<Option<Vec<u8>>>,
) -> c_int;
type Get =
    unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;

/// A `libpmix`. Dropping it unloads it, since an MPI that is loaded later would be bound to this
/// copy, and may need a newer one.
pub struct Pmix {
    init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: Fence,
    get: Get,
    request: Request,
    publish: unsafe extern "C" fn(*const Info, usize) -> c_int,
    unpublish: unsafe extern "C" fn(*mut *const c_char, *const Info, usize) -> c_int,
    lookup: unsafe extern "C" fn(*mut Published, usize, *const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

impl Pmix {
    /// The copy that the process already has, or else the first of `candidates` that loads.
    pub fn load(candidates: impl FnOnce() -> Vec<PathBuf>) -> io::Result<Self> {
        if let Ok(present) = Self::open(SONAME.into(), libc::RTLD_NOLOAD) {
            return Ok(present);
        }
        let mut failures = Vec::new();
        for path in candidates() {
            match as_guest(|| Self::open(path, 0)) {
                Ok(loaded) => return Ok(loaded),
                Err(cause) => failures.push(cause.to_string()),
            }
        }
        Err(io::Error::new(io::ErrorKind::NotFound, failures.join("; ")))
    }

    fn open(path: PathBuf, flags: c_int) -> Result<Self, libloading::Error> {
        // SAFETY: it is a PMIx library, whose initialisers ask nothing of us. The fields have the
        // types of `pmix.h`, and the library is kept beside them.
        unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags)?;
            Ok(Self {
                init: *library.get(b"PMIx_Init\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                fence: *library.get(b"PMIx_Fence_nb\0")?,
                request: *library.get(b"PMIx_Get_nb\0")?,
                publish: *library.get(b"PMIx_Publish\0")?,
                unpublish: *library.get(b"PMIx_Unpublish\0")?,
                lookup: *library.get(b"PMIx_Lookup\0")?,
                error_string: *library.get(b"PMIx_Error_string\0")?,
                _library: library,
            })
        }
    }

    /// Connects to the server that the environment names.
    pub fn connect(self) -> io::Result<Client> {
        let mut own = Proc { namespace: [0; 256], rank: 0 };
        // SAFETY: `own` is writable, and there are no attributes.
        let status = as_guest(|| unsafe { (self.init)(&mut own, ptr::null_mut(), 0) });
        // After a failure its thread may still run, so it must stay loaded.
        let pmix = ManuallyDrop::new(self);
        pmix.check("PMIx_Init", status).map(|()| Client { pmix, own })
    }

    fn check(&self, function: &str, status: c_int) -> io::Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) };
        let kind = match status {
            ERR_NOT_SUPPORTED => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::Other,
        };
        Err(io::Error::new(kind, format!("{function} failed with {}", text.to_string_lossy())))
    }
}

/// Keeps `value` until the process ends, in a way that a leak checker can follow.
fn for_good<T>(value: T) -> &'static T {
    static KEPT: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let kept = Box::leak(Box::new(value));
    KEPT.lock().unwrap_or_else(PoisonError::into_inner).push(ptr::from_ref(kept).addr());
    kept
}

/// The library opens sockets and files, and starts a thread.
fn as_guest<T>(call: impl FnOnce() -> T) -> T {
    above_stdio(|| without_signals(call))
}

/// A connection to the server. Launchers take a process that ends with one open for a crash.
pub struct Client {
    pmix: ManuallyDrop<Pmix>,
    own: Proc,
}

impl Client {
    /// The number of the job's ranks.
    pub fn job_size(&self) -> io::Result<u32> {
        self.count(c"pmix.job.size")
    }

    /// The number of the job's ranks on this host.
    pub fn local_size(&self) -> io::Result<u32> {
        self.count(c"pmix.local.size")
    }

    /// Has the launcher's name service keep `text`. Without one, the error is `Unsupported`.
    pub fn publish(&self, name: &CStr, text: &CStr) -> io::Result<()> {
        let entry = Info::new(name, STRING, Data { string: text.as_ptr() });
        // SAFETY: the entry and its string outlive the call, which copies them.
        self.pmix.check("PMIx_Publish", unsafe { (self.pmix.publish)(&entry, 1) })
    }

    /// Withdraws what this rank has published under `name`, if anything.
    pub fn unpublish(&self, name: &CStr) {
        let mut names = [name.as_ptr(), ptr::null()];
        // SAFETY: the list ends with null, and is only read.
        unsafe { (self.pmix.unpublish)(names.as_mut_ptr(), ptr::null(), 0) };
    }

    /// What is [published](Self::publish) under `name` now.
    pub fn lookup(&self, name: &CStr) -> io::Result<Option<Vec<u8>>> {
        let value = Value { kind: 0, data: Data { _largest: [0; 3] } };
        let mut entry = Published { owner: self.own, key: key(name), value };
        // SAFETY: there is one entry, which outlives the call.
        match unsafe { (self.pmix.lookup)(&mut entry, 1, ptr::null(), 0) } {
            ERR_NOT_FOUND => Ok(None),
            // SAFETY: on success the value is ours.
            status => self
                .pmix
                .check("PMIx_Lookup", status)
                .map(|()| unsafe { entry.value.take_string() }),
        }
    }

    /// Offers `text` to all ranks as one of this rank's values. It waits for none of them.
    pub fn put(&self, name: &CStr, text: &CStr) -> io::Result<()> {
        let mut value = Value { kind: STRING, data: Data { string: text.as_ptr() } };
        // SAFETY: both strings outlive the call, which copies them.
        let status = unsafe { (self.pmix.put)(GLOBAL, name.as_ptr(), &mut value) };
        self.pmix.check("PMIx_Put", status)?;
        // SAFETY: the library is initialised.
        self.pmix.check("PMIx_Commit", unsafe { (self.pmix.commit)() })
    }

    /// Enters a barrier of all ranks, which spreads what they have put. Tells if it succeeded.
    pub fn fence(&self) -> Outcome<bool> {
        extern "C" fn done(status: c_int, outcome: Outcome<bool>) {
            outcome.get_or_init(|| status == SUCCESS);
        }
        let outcome: Outcome<bool> = for_good(OnceLock::new());
        let collect = for_good(Info::new(c"pmix.collect", BOOL, Data { flag: true }));
        // SAFETY: no list stands for all ranks, and the other arguments are never freed.
        let status = unsafe { (self.pmix.fence)(ptr::null(), 0, collect, 1, done, outcome) };
        if status != SUCCESS {
            done(status, outcome);
        }
        outcome
    }

    /// What `rank` has put under `name` before a [fence](Self::fence). `refresh` passes over what
    /// this process has fetched earlier.
    pub fn get(&self, rank: u32, name: &CStr, refresh: bool) -> io::Result<Option<Vec<u8>>> {
        let attributes = [Info::new(c"pmix.get.refresh", BOOL, Data { flag: refresh })];
        let value = self.fetch(rank, name, &attributes[..usize::from(refresh)])?;
        // SAFETY: the value has just been fetched.
        Ok(value.and_then(|value| unsafe { value.take_string() }))
    }

    /// Asks for the same without a fence. The answer may never come.
    pub fn request(&self, rank: u32, name: &'static CStr) -> Outcome<Option<Vec<u8>>> {
        extern "C" fn done(
            status: c_int,
            value: Option<&Value>,
            outcome: Outcome<Option<Vec<u8>>>,
        ) {
            let value = value.filter(|_| status == SUCCESS);
            // SAFETY: on success the library has filled the value in, and lends it for this call.
            let text = value.and_then(|it| unsafe { it.string() });
            outcome.get_or_init(|| text);
        }
        let outcome: Outcome<_> = for_good(OnceLock::new());
        let owner = for_good(Proc { rank, ..self.own });
        // SAFETY: the arguments are never freed.
        let status =
            unsafe { (self.pmix.request)(owner, name.as_ptr(), ptr::null(), 0, done, outcome) };
        if status != SUCCESS {
            done(status, None, outcome);
        }
        outcome
    }

    fn count(&self, name: &CStr) -> io::Result<u32> {
        let value = self.fetch(RANK_WILDCARD, name, &[])?.filter(|value| value.kind == UINT32);
        // SAFETY: its kind says which field is set.
        let count = value.map(|value| unsafe { value.data.uint32 });
        count.ok_or_else(|| io::Error::other(format!("the server has no {name:?}")))
    }

    fn fetch(&self, rank: u32, name: &CStr, attributes: &[Info]) -> io::Result<Option<Value>> {
        let owner = Proc { rank, ..self.own };
        let first = attributes.first().map_or(ptr::null(), |_| attributes.as_ptr());
        let mut fetched = ptr::null_mut();
        // SAFETY: all arguments outlive the call, and `first` leads to so many attributes.
        let get = || unsafe {
            (self.pmix.get)(&owner, name.as_ptr(), first, attributes.len(), &mut fetched)
        };
        match as_guest(get) {
            // SAFETY: the value is ours, and from `malloc`.
            SUCCESS if !fetched.is_null() => unsafe {
                let value = fetched.read();
                libc::free(fetched.cast());
                Ok(Some(value))
            },
            status @ (ERR_UNREACH | ERR_LOST_CONNECTION) => {
                self.pmix.check("PMIx_Get", status).map(|()| None)
            }
            // Servers have many ways to say that the rank hasn't got so far.
            _ => Ok(None),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: it matches the `PMIx_Init` that made this.
        if as_guest(|| unsafe { (self.pmix.finalize)(ptr::null(), 0) }) == SUCCESS {
            // It has left pointers into this one with libevent, which the program may go on using.
            let stays = RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // SAFETY: nothing is loaded, so no initialiser runs.
            drop(unsafe { Library::open(Some("libevent_pthreads-2.1.so.7"), stays) });
            // SAFETY: it is not used again. The library's thread has ended, unless another user
            // has initialised it too, who then keeps it loaded.
            unsafe { ManuallyDrop::drop(&mut self.pmix) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    #[ignore = "needs Debian's libpmix-dev"]
    fn the_layouts_and_numbers_are_those_of_pmix_h() {
        let claims = [
            ("sizeof(pmix_proc_t)", size_of::<Proc>() as i64),
            ("offsetof(pmix_proc_t, rank)", offset_of!(Proc, rank) as i64),
            ("sizeof(pmix_value_t)", size_of::<Value>() as i64),
            ("offsetof(pmix_value_t, data)", offset_of!(Value, data) as i64),
            ("sizeof(pmix_info_t)", size_of::<Info>() as i64),
            ("offsetof(pmix_info_t, flags)", offset_of!(Info, flags) as i64),
            ("offsetof(pmix_info_t, value)", offset_of!(Info, value) as i64),
            ("sizeof(pmix_pdata_t)", size_of::<Published>() as i64),
            ("offsetof(pmix_pdata_t, key)", offset_of!(Published, key) as i64),
            ("offsetof(pmix_pdata_t, value)", offset_of!(Published, value) as i64),
            ("sizeof(pmix_scope_t)", size_of_val(&GLOBAL) as i64),
            ("PMIX_SUCCESS", SUCCESS.into()),
            ("PMIX_ERR_UNREACH", ERR_UNREACH.into()),
            ("PMIX_ERR_NOT_SUPPORTED", ERR_NOT_SUPPORTED.into()),
            ("PMIX_ERR_LOST_CONNECTION", ERR_LOST_CONNECTION.into()),
            ("PMIX_ERR_NOT_FOUND", ERR_NOT_FOUND.into()),
            ("PMIX_BOOL", BOOL.into()),
            ("PMIX_STRING", STRING.into()),
            ("PMIX_UINT32", UINT32.into()),
            ("PMIX_GLOBAL", GLOBAL.into()),
            ("PMIX_RANK_WILDCARD", RANK_WILDCARD.into()),
        ];
        let mut compiler = Command::new("sh")
            .args(["-c", "cc -I/usr/lib/$(cc -print-multiarch)/pmix2/include -fsyntax-only -xc -"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let mut source = compiler.stdin.take().unwrap();
        writeln!(source, "#include <stddef.h>\n#include <pmix.h>").unwrap();
        for (theirs, ours) in claims {
            writeln!(source, "_Static_assert(({theirs}) == {ours}, \"{theirs}\");").unwrap();
        }
        drop(source);
        assert!(compiler.wait().unwrap().success());
    }
}
