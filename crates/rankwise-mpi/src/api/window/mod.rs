//! The calls that make, describe and free windows.

mod access;
mod epoch;

use std::ffi::c_int;

use super::errhandler::recipient;
use crate::abi::*;
use crate::comm::Comm;
use crate::count::Count;
use crate::error::{Error, Outcome};
use crate::group::Group;
use crate::handle::Handle;
use crate::info::Info;
use crate::pointer::Out;
use crate::window::{Flavor, Win};

type WinOut = Out<Handle<Win>>;

const APART: &str = "alloc_shared_noncontig";

fn check_size(size: isize) -> Outcome<usize> {
    size.try_into().map_err(|_| Error::new(ERR_SIZE, format!("the size is {size}")))
}

/// An argument that is wrong on one rank fails the call on all.
fn open(
    flavor: Flavor,
    (size, unit): (isize, impl Count),
    info: Handle<Info>,
    comm: Handle<Comm>,
    base: Option<Out<usize>>,
    out: WinOut,
) -> Outcome {
    let own = || {
        info.optional()?;
        out.cleared()?;
        base.map(Out::checked).transpose()?;
        let unit = unit.offset();
        ensure!(unit > 0, ERR_DISP, "the unit of displacements is {unit}");
        ensure!(size <= 0 || !matches!(flavor, Flavor::Created(0)), ERR_BASE, "the base is null");
        Ok([check_size(size)?, unit as usize])
    };
    let win = Win::open(&*comm.get()?, flavor, own())?;
    base.map_or(Ok(()), |base| base.set(win.base))?;
    out.set(win.register())
}

export!(
    fn MPI_Win_create<C>(
        base: usize,
        size: isize,
        unit: C,
        info: Handle<Info>,
        comm: Handle<Comm>,
        out: WinOut,
    ) -> Outcome {
        open(Flavor::Created(base), (size, unit), info, comm, None, out)
    }

    fn MPI_Win_allocate<C>(
        size: isize,
        unit: C,
        info: Handle<Info>,
        comm: Handle<Comm>,
        base: Out<usize>,
        out: WinOut,
    ) -> Outcome {
        open(Flavor::Allocated, (size, unit), info, comm, Some(base), out)
    }

    fn MPI_Win_allocate_shared<C>(
        size: isize,
        unit: C,
        info: Handle<Info>,
        comm: Handle<Comm>,
        base: Out<usize>,
        out: WinOut,
    ) -> Outcome {
        let hint = info.optional().ok().flatten().and_then(|it| it.get(APART.as_bytes()));
        let mut all_allow = [u8::from(hint.is_some_and(|it| it == b"true"))];
        comm.get()?.intra()?.link()?.all_reduce(&mut all_allow, rankwise::Op::Min)?;
        open(Flavor::Shared { apart: all_allow == [1] }, (size, unit), info, comm, Some(base), out)
    }

    fn MPI_Win_create_dynamic(info: Handle<Info>, comm: Handle<Comm>, out: WinOut) -> Outcome {
        open(Flavor::Dynamic, (0, 1), info, comm, None, out)
    }

    fn MPI_Win_attach(win: Handle<Win>, base: usize, size: isize) -> Outcome {
        win.get()?.attach(base, check_size(size)?)
    }

    fn MPI_Win_detach(win: Handle<Win>, base: usize) -> Outcome {
        win.get()?.detach(base)
    }

    /// A part that can't be reached by loads and stores is given as empty.
    fn MPI_Win_shared_query<C>(
        win: Handle<Win>,
        rank: c_int,
        size: Out<usize>,
        unit: Out<C>,
        base: Out<usize>,
    ) -> Outcome {
        let win = win.get()?;
        ensure!(win.flavor != WIN_FLAVOR_DYNAMIC, ERR_RMA_FLAVOR, "the window is dynamic");
        let rank = match rank {
            PROC_NULL => win.parts().iter().position(|part| part.len > 0).unwrap_or(0),
            _ => win.comm.group.check(rank, ERR_RANK)?,
        };
        let part = &win.parts()[rank];
        let address = if rank == win.comm.rank { Some(win.base) } else { win.address_of(rank)? };
        size.set(address.map_or(0, |_| part.len))?;
        unit.set(C::or_undefined(part.unit)).and(base.set(address.unwrap_or(0)))
    }

    fn MPI_Win_free(out: WinOut) -> Outcome {
        let handle = out.get()?;
        let recipient = recipient(handle)?;
        let free = || {
            handle.get()?.check_idle()?;
            handle.get()?.attributes.clear(handle.number())?;
            out.set(Handle::null())?;
            Win::free(handle)
        };
        free().map_err(|error| error.to(recipient))
    }

    fn MPI_Win_get_group(win: Handle<Win>, out: Out<Handle<Group>>) -> Outcome {
        out.create(win.get()?.comm.group.clone())
    }

    /// No hint is used.
    fn MPI_Win_set_info(win: Handle<Win>, info: Handle<Info>) -> Outcome {
        win.get().and(info.optional().map(drop))
    }

    fn MPI_Win_get_info(win: Handle<Win>, out: Out<Handle<Info>>) -> Outcome {
        win.get()?;
        out.create(Info::of([
            ("no_locks", "false"),
            ("accumulate_ordering", "rar,raw,war,waw"),
            ("accumulate_ops", "same_op_no_op"),
            ("same_size", "false"),
            ("same_disp_unit", "false"),
        ]))
    }
);
