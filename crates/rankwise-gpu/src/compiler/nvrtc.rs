//! The few calls of NVRTC that are needed.
//!
//! cudarc's binding loads only from the library path, and only the version that it was built for.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::{mem, ptr};

use libloading::Library;

use super::Unit;
use crate::{Error, Result};

type Handle = *mut c_void;
type Text = *const c_char;
/// Zero is success.
type Status = c_int;

/// The pair of calls that fetch one of a compilation's outputs.
#[derive(Clone, Copy)]
struct Output {
    size: unsafe extern "C" fn(Handle, *mut usize) -> Status,
    copy: unsafe extern "C" fn(Handle, *mut u8) -> Status,
}

pub(super) struct Nvrtc {
    version: (i32, i32),
    architectures: Vec<c_int>,
    create:
        unsafe extern "C" fn(*mut Handle, Text, Text, c_int, *const Text, *const Text) -> Status,
    compile: unsafe extern "C" fn(Handle, c_int, *const Text) -> Status,
    destroy: unsafe extern "C" fn(*mut Handle) -> Status,
    log: Output,
    cubin: Output,
    ptx: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    /// Machine code for this architecture.
    Cubin(u32),
    /// For a GPU that NVRTC doesn't know: code for an older one, which the driver translates.
    Ptx(u32),
}

impl Target {
    /// The best for a GPU of `architecture` among the `known` ones, if any will do.
    pub(super) fn choose(known: impl Iterator<Item = u32>, architecture: u32) -> Option<Self> {
        let nearest = known.filter(|it| (OLDEST_ARCHITECTURE..=architecture).contains(it)).max()?;
        Some(if nearest == architecture { Self::Cubin(nearest) } else { Self::Ptx(nearest) })
    }

    pub(super) fn option(self) -> String {
        match self {
            Self::Cubin(architecture) => format!("--gpu-architecture=sm_{architecture}"),
            Self::Ptx(architecture) => format!("--gpu-architecture=compute_{architecture}"),
        }
    }
}

/// The kernels rely on Volta's scheduling and memory model.
const OLDEST_ARCHITECTURE: u32 = 70;

impl Nvrtc {
    /// Loads the library for good, or says why not.
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: loading NVIDIA's library runs only its own initialisers.
        let library = unsafe { Library::new(path) }.map_err(|error| error.to_string())?;
        // SAFETY: the library is never unloaded once it is bound.
        let nvrtc = unsafe { Self::bind(&library) }.map_err(|error| error.to_string())?;
        mem::forget(library);

        // NVRTC opens this by its bare name, which works off the library path only if it is loaded.
        let (major, minor) = nvrtc.version;
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: as for the library itself.
        mem::forget(unsafe { Library::new(builtins) }.ok());
        Ok(nvrtc)
    }

    /// # Safety
    ///
    /// The result must not outlive the library.
    unsafe fn bind(library: &Library) -> Result<Self, libloading::Error> {
        type OneNumber = unsafe extern "C" fn(*mut c_int) -> Status;
        type TwoNumbers = unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status;
        // SAFETY: the types are those of nvrtc.h, and the list has the length that NVRTC gave.
        unsafe {
            let mut major = 0;
            let mut minor = 0;
            let mut known = 0;
            library.get::<TwoNumbers>(b"nvrtcVersion")?(&mut major, &mut minor);
            library.get::<OneNumber>(b"nvrtcGetNumSupportedArchs")?(&mut known);
            let mut architectures = vec![0; known as usize];
            library.get::<OneNumber>(b"nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            let output = |name: &str| {
                let size = *library.get(format!("nvrtcGet{name}Size").as_bytes())?;
                Ok(Output { size, copy: *library.get(format!("nvrtcGet{name}").as_bytes())? })
            };
            Ok(Self {
                version: (major, minor),
                architectures,
                create: *library.get(b"nvrtcCreateProgram")?,
                compile: *library.get(b"nvrtcCompileProgram")?,
                destroy: *library.get(b"nvrtcDestroyProgram")?,
                log: output("ProgramLog")?,
                cubin: output("CUBIN")?,
                ptx: output("PTX")?,
            })
        }
    }

    pub(super) fn version(&self) -> (i32, i32) {
        self.version
    }

    /// The architectures that it can build for.
    pub(super) fn architectures(&self) -> impl Iterator<Item = u32> {
        self.architectures.iter().map(|&it| it as u32)
    }

    pub(super) fn compile(&self, unit: &Unit, options: &[&str], target: Target) -> Result<Vec<u8>> {
        let main = Texts::of([unit.main.text, unit.main.name]);
        let headers = Texts::of(unit.headers.iter().map(|it| it.text));
        let names = Texts::of(unit.headers.iter().map(|it| it.name));
        let options = Texts::of(options.iter().copied());
        let failure = |log| Error::Compile { file: unit.main.name, log };
        let mut handle = ptr::null_mut();
        // SAFETY: the texts outlive the calls, and the handle is used only until it is destroyed.
        unsafe {
            let text = main.pointers[0];
            let name = main.pointers[1];
            let status =
                (self.create)(&mut handle, text, name, names.len(), headers.ptr(), names.ptr());
            if status != 0 {
                return Err(failure(format!("status {status}")));
            }
            let status = (self.compile)(handle, options.len(), options.ptr());
            let output = if let Target::Cubin(_) = target { self.cubin } else { self.ptx };
            let image = output.fetch(handle).filter(|_| status == 0).ok_or_else(|| {
                let log = self.log.fetch(handle).unwrap_or_default();
                let log = String::from_utf8_lossy(&log);
                failure(format!("status {status}\n{}", log.trim_end_matches('\0')))
            });
            (self.destroy)(&mut handle);
            image
        }
    }
}

impl Output {
    /// # Safety
    ///
    /// The handle is of a live compilation.
    unsafe fn fetch(self, handle: Handle) -> Option<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe {
            if (self.size)(handle, &mut size) != 0 || size == 0 {
                return None;
            }
            let mut bytes = vec![0; size];
            ((self.copy)(handle, bytes.as_mut_ptr()) == 0).then_some(bytes)
        }
    }
}

/// An array of C strings.
struct Texts {
    pointers: Vec<Text>,
    _owners: Vec<CString>,
}

impl Texts {
    fn of<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let owned = texts.into_iter().map(|it| CString::new(it).expect("the sources hold no zero"));
        let owners: Vec<_> = owned.collect();
        Self { pointers: owners.iter().map(|it| it.as_ptr()).collect(), _owners: owners }
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn ptr(&self) -> *const Text {
        self.pointers.as_ptr()
    }
}
