//! The calls that synchronise a window.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use crate::abi::*;
use crate::error::Outcome;
use crate::group::Group;
use crate::handle::Handle;
use crate::pointer::Out;
use crate::window::Win;

/// Whether a call's assertions lack `mode`.
fn lacks(assertions: c_int, mode: c_int) -> Outcome<bool> {
    let known = MODE_NOCHECK | MODE_NOPRECEDE | MODE_NOPUT | MODE_NOSTORE | MODE_NOSUCCEED;
    ensure!(assertions & !known == 0, ERR_ASSERT, "{assertions} are no assertions");
    Ok(assertions & mode == 0)
}

/// Makes a call on one rank, unless that is `MPI_PROC_NULL`.
#[inline(always)]
fn on_rank(win: Handle<Win>, rank: c_int, call: impl FnOnce(&Win, usize) -> Outcome) -> Outcome {
    let win = win.get()?;
    if rank == PROC_NULL { Ok(()) } else { call(&win, win.comm.group.check(rank, ERR_RANK)?) }
}

export!(
    fn MPI_Win_fence(assertions: c_int, win: Handle<Win>) -> Outcome {
        win.get()?.fence(lacks(assertions, MODE_NOSUCCEED)?)
    }

    fn MPI_Win_post(group: Handle<Group>, assertions: c_int, win: Handle<Win>) -> Outcome {
        let win = win.get()?;
        win.post(win.comm.group.ranks_of(&*group.get()?)?, lacks(assertions, MODE_NOCHECK)?)
    }

    fn MPI_Win_start(group: Handle<Group>, assertions: c_int, win: Handle<Win>) -> Outcome {
        let win = win.get()?;
        win.start(win.comm.group.ranks_of(&*group.get()?)?, lacks(assertions, MODE_NOCHECK)?)
    }

    fn MPI_Win_complete(win: Handle<Win>) -> Outcome {
        win.get()?.complete()
    }

    fn MPI_Win_wait(win: Handle<Win>) -> Outcome {
        win.get()?.end_post(true).map(drop)
    }

    fn MPI_Win_test(win: Handle<Win>, flag: Out<c_int>) -> Outcome {
        flag.checked()?.set(win.get()?.end_post(false)?.into())
    }

    fn MPI_Win_lock(kind: c_int, rank: c_int, assertions: c_int, win: Handle<Win>) -> Outcome {
        ensure!([LOCK_EXCLUSIVE, LOCK_SHARED].contains(&kind), ERR_LOCKTYPE, "{kind} is no lock");
        let is_checked = lacks(assertions, MODE_NOCHECK)?;
        on_rank(win, rank, |win, rank| win.lock(rank, kind == LOCK_EXCLUSIVE, is_checked))
    }

    fn MPI_Win_unlock(rank: c_int, win: Handle<Win>) -> Outcome {
        on_rank(win, rank, Win::unlock)
    }

    fn MPI_Win_lock_all(assertions: c_int, win: Handle<Win>) -> Outcome {
        win.get()?.lock_all(lacks(assertions, MODE_NOCHECK)?)
    }

    fn MPI_Win_unlock_all(win: Handle<Win>) -> Outcome {
        win.get()?.unlock_all()
    }

    fn MPI_Win_flush(rank: c_int, win: Handle<Win>) -> Outcome {
        on_rank(win, rank, Win::flush)
    }

    fn MPI_Win_flush_all(win: Handle<Win>) -> Outcome {
        win.get()?.flush_all()
    }

    fn MPI_Win_flush_local(rank: c_int, win: Handle<Win>) -> Outcome {
        on_rank(win, rank, |win, rank| win.flush_local(Some(rank)))
    }

    fn MPI_Win_flush_local_all(win: Handle<Win>) -> Outcome {
        win.get()?.flush_local(None)
    }

    fn MPI_Win_sync(win: Handle<Win>) -> Outcome {
        win.get().map(|_| fence(SeqCst))
    }
);
