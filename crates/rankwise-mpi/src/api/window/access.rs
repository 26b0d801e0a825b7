//! The calls that access a window.

use std::ffi::c_int;

use rankwise::raw::window::Direction;

use crate::abi::*;
use crate::count::Count;
use crate::data::{Buffer, Data, Values};
use crate::datatype::Type;
use crate::error::Outcome;
use crate::handle::Handle;
use crate::op::Op;
use crate::window::{Accumulation, Local, Place, Win};

#[inline(always)]
fn place(rank: c_int, displacement: isize, count: impl Count, datatype: Type) -> Outcome<Place> {
    Ok(Place { rank, displacement, count: count.count()?, datatype })
}

#[inline(always)]
fn local(buffer: Buffer, count: impl Count, datatype: Type) -> Local {
    Local { buffer, count: count.into(), datatype }
}

#[inline(always)]
fn transfer(win: Handle<Win>, direction: Direction, origin: Local, place: Place) -> Outcome {
    let win = win.get()?;
    if win.transfer_directly(direction, origin, place).is_some() {
        return Ok(());
    }
    win.transfer(direction, origin, place)
}

#[inline(always)]
fn accumulate(
    win: Handle<Win>,
    origin: Local,
    result: Option<Local>,
    place: Place,
    op: Handle<Op>,
) -> Outcome {
    let win = win.get()?;
    if let Some(outcome) = win.accumulate_directly(origin, result, place, op) {
        return outcome;
    }
    win.accumulate(origin, result, place, Accumulation::By(op))
}

export!(
    #[form(immediate, MPI_Rput)]
    fn MPI_Put<C>(
        buffer: Buffer,
        count: C,
        datatype: Type,
        rank: c_int,
        displacement: isize,
        target_count: C,
        target_type: Type,
        win: Handle<Win>,
    ) -> Outcome {
        let target = place(rank, displacement, target_count, target_type)?;
        transfer(win, Direction::Put, local(buffer, count, datatype), target)
    }

    #[form(immediate, MPI_Rget)]
    fn MPI_Get<C>(
        buffer: Buffer,
        count: C,
        datatype: Type,
        rank: c_int,
        displacement: isize,
        target_count: C,
        target_type: Type,
        win: Handle<Win>,
    ) -> Outcome {
        let target = place(rank, displacement, target_count, target_type)?;
        transfer(win, Direction::Get, local(buffer, count, datatype), target)
    }

    #[form(immediate, MPI_Raccumulate)]
    fn MPI_Accumulate<C>(
        buffer: Buffer,
        count: C,
        datatype: Type,
        rank: c_int,
        displacement: isize,
        target_count: C,
        target_type: Type,
        op: Handle<Op>,
        win: Handle<Win>,
    ) -> Outcome {
        let target = place(rank, displacement, target_count, target_type)?;
        accumulate(win, local(buffer, count, datatype), None, target, op)
    }

    #[form(immediate, MPI_Rget_accumulate)]
    fn MPI_Get_accumulate<C>(
        buffer: Buffer,
        count: C,
        datatype: Type,
        result: Buffer,
        result_count: C,
        result_type: Type,
        rank: c_int,
        displacement: isize,
        target_count: C,
        target_type: Type,
        op: Handle<Op>,
        win: Handle<Win>,
    ) -> Outcome {
        let target = place(rank, displacement, target_count, target_type)?;
        let result = local(result, result_count, result_type);
        accumulate(win, local(buffer, count, datatype), Some(result), target, op)
    }

    fn MPI_Fetch_and_op(
        buffer: Buffer,
        result: Buffer,
        datatype: Type,
        rank: c_int,
        displacement: isize,
        op: Handle<Op>,
        win: Handle<Win>,
    ) -> Outcome {
        let [origin, result] = [buffer, result].map(|it| local(it, 1, datatype));
        accumulate(win, origin, Some(result), place(rank, displacement, 1, datatype)?, op)
    }

    fn MPI_Compare_and_swap(
        buffer: Buffer,
        expected: Buffer,
        result: Buffer,
        datatype: Type,
        rank: c_int,
        displacement: isize,
        win: Handle<Win>,
    ) -> Outcome {
        let expected =
            if rank == PROC_NULL { Data::none() } else { Data::new(expected, 1, datatype)? };
        ensure!(expected.shape().basic.is_some(), ERR_TYPE, "it takes one predefined value");
        let bytes = &mut [0; 32][..expected.len()];
        expected.pack(bytes);
        let [origin, result] = [buffer, result].map(|it| local(it, 1, datatype));
        let target = place(rank, displacement, 1, datatype)?;
        win.get()?.accumulate(origin, Some(result), target, Accumulation::ReplaceIf(bytes))
    }
);
