//! Files, on a POSIX file system. Each rank has its own descriptor.
//!
//! A *position* counts the bytes that a rank's [`View`] shows, and an *offset* those of the file.

mod collective;
mod independent;
mod pointer;
mod posix;
mod transfer;
mod view;

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rankwise::Op;

use self::pointer::SharedPointer;
pub(crate) use self::pointer::{Pointer, check_element};
use self::posix::Descriptor;
pub(crate) use self::posix::{delete, path_of};
pub(crate) use self::transfer::{Direction, Manner};
pub(crate) use self::view::{View, register_representation};
use crate::abi::*;
use crate::comm::Comm;
use crate::errhandler::Errhandler;
use crate::error::Outcome;
use crate::handle::object;
use crate::status::Status;

/// That of `MPI_FILE_NULL`, which new files inherit.
pub(crate) static DEFAULT_HANDLER: LazyLock<Mutex<Arc<Errhandler>>> = LazyLock::new(|| {
    Mutex::new(Errhandler::predefined(ERRORS_RETURN).expect("it is predefined").clone())
});

pub(crate) struct File {
    descriptor: Descriptor,
    shared: SharedPointer,
    pub(crate) comm: Comm,
    pub(crate) mode: c_int,
    view: Mutex<Arc<View>>,
    /// The individual pointer, in the view's elements.
    individual: Mutex<u64>,
    pub(crate) is_atomic: AtomicBool,
    /// Whether several hosts have it by NFS, whose caches only locks keep in step.
    is_cached_apart: bool,
    /// What the split collective that has begun is to give at its end.
    pub(crate) split: Mutex<Option<Status>>,
    pub(crate) errhandler: Mutex<Arc<Errhandler>>,
}

object!(File as usize, "file", FILE_NULL, ERR_FILE);

fn check_mode(mode: c_int) -> Outcome {
    const ACCESS: c_int = MODE_RDONLY | MODE_WRONLY | MODE_RDWR;
    const MAKING: c_int = MODE_CREATE | MODE_EXCL;
    const OTHERS: c_int = MODE_APPEND | MODE_DELETE_ON_CLOSE | MODE_SEQUENTIAL | MODE_UNIQUE_OPEN;
    let has = |flags| mode & flags != 0;
    ensure!(!has(!(ACCESS | MAKING | OTHERS)), ERR_AMODE, "{mode} is no mode");
    ensure!(
        (mode & ACCESS).count_ones() == 1,
        ERR_AMODE,
        "it needs one of RDONLY, WRONLY and RDWR"
    );
    ensure!(!has(MODE_RDONLY) || !has(MAKING), ERR_AMODE, "a read-only file can't be created");
    ensure!(!has(MODE_RDWR) || !has(MODE_SEQUENTIAL), ERR_AMODE, "RDWR can't be sequential");
    Ok(())
}

impl File {
    /// All ranks of `parent` call it. It succeeds on all or on none.
    pub(crate) fn open(parent: &Comm, path: Outcome<PathBuf>, mode: c_int) -> Outcome<Self> {
        let comm = parent.intra()?.private_twin()?;
        let link = comm.link()?;
        let mut first = [mode];
        link.broadcast(&mut first, 0)?;
        let path = comm.agree(check_mode(mode).and_then(|()| {
            ensure!([mode] == first, ERR_NOT_SAME, "the mode differs from rank 0's");
            path
        }))?;
        // One rank makes it, since a second could not do so exclusively.
        let made =
            comm.agree((comm.rank == 0).then(|| Descriptor::open(&path, mode)).transpose())?;
        let open = || Descriptor::open(&path, mode & !(MODE_CREATE | MODE_EXCL));
        let descriptor = made.map_or_else(open, Ok);
        let (descriptor, start) = comm.agree(descriptor.and_then(|descriptor| {
            let start = if mode & MODE_APPEND == 0 { 0 } else { descriptor.size()? };
            Ok((descriptor, start as u64))
        }))?;
        let mut is_on_nfs = [u8::from(descriptor.is_on_nfs())];
        link.all_reduce(&mut is_on_nfs, Op::Max)?;
        Ok(Self {
            is_cached_apart: is_on_nfs == [1] && link.topology().hosts().len() > 1,
            descriptor,
            shared: SharedPointer::open(link, start)?,
            comm,
            mode,
            view: Mutex::new(View::of_bytes().into()),
            individual: Mutex::new(start),
            is_atomic: AtomicBool::new(false),
            split: Mutex::default(),
            errhandler: Mutex::new(DEFAULT_HANDLER.lock().clone()),
        })
    }

    /// All ranks call it. Some file systems report a failed write only now.
    pub(crate) fn close(self) -> Outcome {
        let Self { descriptor, shared, comm, mode, .. } = self;
        let path = descriptor.path.clone();
        let closed = descriptor.close();
        shared.close(comm.link()?)?;
        let deletes = mode & MODE_DELETE_ON_CLOSE != 0 && comm.rank == 0;
        comm.agree(closed.and(if deletes { delete(&path) } else { Ok(()) }))
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.view.lock().clone()
    }

    /// All ranks call it. Both pointers go to the view's start.
    pub(crate) fn set_view(&self, view: Outcome<View>) -> Outcome {
        *self.view.lock() = self.comm.agree(view)?.into();
        *self.individual.lock() = 0;
        self.move_shared(|_| Ok(0))
    }

    pub(crate) fn size(&self) -> Outcome<usize> {
        self.descriptor.size()
    }

    /// All ranks call it. A file that is only to have `room` keeps what lies beyond.
    pub(crate) fn resize(&self, size: i64, is_room: bool) -> Outcome {
        let mut first = [size];
        self.comm.link()?.broadcast(&mut first, 0)?;
        self.comm.agree(self.check_direction(Direction::Write).and_then(|()| {
            ensure!(size >= 0, ERR_ARG, "the size is {size}");
            ensure!([size] == first, ERR_NOT_SAME, "the size differs from rank 0's");
            Ok(())
        }))?;
        self.comm.agree(match (self.comm.rank, is_room) {
            (0, true) => self.descriptor.allocate(size),
            (0, false) => self.descriptor.truncate(size),
            _ => Ok(()),
        })
    }

    /// All ranks call it.
    pub(crate) fn sync(&self) -> Outcome {
        self.comm.agree(if self.mode & MODE_RDONLY == 0 { self.descriptor.sync() } else { Ok(()) })
    }

    fn needs_locks(&self) -> bool {
        self.is_cached_apart || self.is_atomic.load(Relaxed)
    }

    fn check_direction(&self, direction: Direction) -> Outcome {
        let (barring, class, text) = match direction {
            Direction::Read => (MODE_WRONLY, ERR_ACCESS, "writing"),
            Direction::Write => (MODE_RDONLY, ERR_READ_ONLY, "reading"),
        };
        ensure!(self.mode & barring == 0, class, "the file is open for {text} alone");
        Ok(())
    }
}
