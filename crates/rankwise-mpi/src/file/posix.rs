//! The system's calls on a file, with MPI's error classes.

use std::ffi::{OsStr, c_int};
use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl, posix_fallocate};
use nix::sys::statfs::{NFS_SUPER_MAGIC, fstatfs};
use parking_lot::Mutex;
use rankwise::platform::above_stdio;
use rankwise::raw::Span;

use crate::abi::*;
use crate::error::{Error, Outcome};

/// By these, programs tell MPICH which kind of file system a name is on.
const PREFIXES: [&str; 4] = ["ufs:", "nfs:", "lustre:", "gpfs:"];

pub(super) struct Descriptor {
    file: fs::File,
    pub(super) path: PathBuf,
    /// A lock on a range is the descriptor's, and so keeps out none of this rank's threads.
    turn: Mutex<()>,
}

/// It is absolute, so that the program may change its folder while the file is open.
pub(crate) fn path_of(name: &[u8]) -> Outcome<PathBuf> {
    let bare = PREFIXES.iter().find_map(|it| name.strip_prefix(it.as_bytes())).unwrap_or(name);
    path::absolute(OsStr::from_bytes(bare)).map_err(|why| Error::new(ERR_BAD_FILE, why))
}

pub(crate) fn delete(path: &Path) -> Outcome {
    fs::remove_file(path).map_err(|cause| failure("delete", path, cause))
}

#[cold]
fn failure(verb: &str, path: &Path, cause: io::Error) -> Error {
    let class = match cause.kind() {
        ErrorKind::NotFound => ERR_NO_SUCH_FILE,
        ErrorKind::AlreadyExists => ERR_FILE_EXISTS,
        ErrorKind::PermissionDenied => ERR_ACCESS,
        ErrorKind::ReadOnlyFilesystem => ERR_READ_ONLY,
        ErrorKind::StorageFull => ERR_NO_SPACE,
        ErrorKind::QuotaExceeded => ERR_QUOTA,
        ErrorKind::ExecutableFileBusy => ERR_FILE_IN_USE,
        ErrorKind::InvalidFilename | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
            ERR_BAD_FILE
        }
        _ => ERR_IO,
    };
    Error::new(class, format!("can't {verb} {}: {cause}", path.display()))
}

impl Descriptor {
    pub(super) fn open(path: &Path, mode: c_int) -> Outcome<Self> {
        let has = |flag| mode & flag != 0;
        let mut options = OpenOptions::new();
        options.read(!has(MODE_WRONLY)).write(!has(MODE_RDONLY)).create(has(MODE_CREATE));
        options.custom_flags(if has(MODE_EXCL) && has(MODE_CREATE) { libc::O_EXCL } else { 0 });
        let opened = above_stdio(|| options.open(path)).and_then(|file| {
            if file.metadata()?.is_dir() { Err(Errno::EISDIR.into()) } else { Ok(file) }
        });
        let file = opened.map_err(|cause| failure("open", path, cause))?;
        Ok(Self { file, path: path.into(), turn: Mutex::default() })
    }

    fn check<T>(&self, verb: &str, outcome: Result<T, impl Into<io::Error>>) -> Outcome<T> {
        outcome.map_err(|cause| failure(verb, &self.path, cause.into()))
    }

    pub(super) fn close(self) -> Outcome {
        nix::unistd::close(self.file).map_err(|cause| failure("close", &self.path, cause.into()))
    }

    pub(super) fn is_on_nfs(&self) -> bool {
        fstatfs(&self.file).is_ok_and(|it| it.filesystem_type() == NFS_SUPER_MAGIC)
    }

    pub(super) fn size(&self) -> Outcome<usize> {
        self.check("measure", self.file.metadata()).map(|it| it.len() as usize)
    }

    pub(super) fn truncate(&self, size: i64) -> Outcome {
        self.check("resize", self.file.set_len(size as u64))
    }

    pub(super) fn allocate(&self, size: i64) -> Outcome {
        if size == 0 { Ok(()) } else { self.check("grow", posix_fallocate(&self.file, 0, size)) }
    }

    pub(super) fn sync(&self) -> Outcome {
        // A device such as `/dev/null` has nothing to store.
        let is_needless = |cause: &io::Error| cause.raw_os_error() == Some(libc::EINVAL);
        self.check(
            "store",
            self.file.sync_data().or_else(|it| if is_needless(&it) { Ok(()) } else { Err(it) }),
        )
    }

    /// Fills `bytes` as far as the file goes, and says how far that is.
    ///
    /// # Safety
    /// They are writable and unused.
    pub(super) unsafe fn read(&self, bytes: Span, offset: usize) -> Outcome<usize> {
        let descriptor = self.file.as_raw_fd();
        // SAFETY: the contracts are the same.
        let read =
            |it: Span, offset| unsafe { libc::pread(descriptor, it.ptr.cast(), it.len, offset) };
        self.check("read", repeat(bytes, offset, read))
    }

    /// # Safety
    /// `bytes` are readable.
    pub(super) unsafe fn write(&self, bytes: Span, offset: usize) -> Outcome {
        let descriptor = self.file.as_raw_fd();
        // SAFETY: the contracts are the same.
        let write =
            |it: Span, offset| unsafe { libc::pwrite(descriptor, it.ptr.cast(), it.len, offset) };
        let written = self.check("write", repeat(bytes, offset, write))?;
        if written == bytes.len { Ok(()) } else { self.check("write", Err(ErrorKind::WriteZero)) }
    }

    /// Runs `work` while no other rank or thread that locks writes `range`, or if this one `writes`,
    /// reads it.
    pub(super) fn locked<T>(
        &self,
        range: Range<usize>,
        writes: bool,
        work: impl FnOnce() -> Outcome<T>,
    ) -> Outcome<T> {
        let set = |kind: c_int| {
            let lock = libc::flock {
                l_type: kind as _,
                l_whence: libc::SEEK_SET as _,
                l_start: range.start as _,
                l_len: range.len() as _,
                l_pid: 0,
            };
            let mut attempts =
                std::iter::repeat_with(|| fcntl(&self.file, FcntlArg::F_OFD_SETLKW(&lock)));
            self.check(
                "lock",
                attempts.find(|it| *it != Err(Errno::EINTR)).expect("there is no end"),
            )
        };
        let _turn = self.turn.lock();
        set(if writes { libc::F_WRLCK } else { libc::F_RDLCK })?;
        let outcome = work();
        set(libc::F_UNLCK).and(outcome)
    }
}

/// Makes a call until it has moved all of `bytes`, or moves none. Gives how many it has.
fn repeat(bytes: Span, offset: usize, call: impl Fn(Span, i64) -> isize) -> nix::Result<usize> {
    let mut done = 0;
    while done < bytes.len {
        match Errno::result(call(bytes.skip(done), (offset + done) as i64)) {
            Ok(0) => break,
            Ok(moved) => done += moved as usize,
            Err(Errno::EINTR) => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(done)
}
