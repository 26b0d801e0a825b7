//! The description of a collective call.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use bytemuck::CheckedBitPattern;
use rankwise::raw::Placement;
use rankwise::{Arguments, Collective, Communicator, DataType, Op};

use self::rankwise_collective::*;
use self::rankwise_op::*;
use self::rankwise_type::*;
use crate::error::{Error, Result};
use crate::pointer;

#[repr(u32)]
#[derive(Clone, Copy, CheckedBitPattern)]
pub enum rankwise_collective {
    RANKWISE_ALL_REDUCE = 1,
    RANKWISE_REDUCE,
    RANKWISE_BROADCAST,
    RANKWISE_ALL_GATHER,
    RANKWISE_REDUCE_SCATTER,
    RANKWISE_ALL_TO_ALL,
    RANKWISE_GATHER,
    RANKWISE_SCATTER,
    RANKWISE_SCAN,
    RANKWISE_EXCLUSIVE_SCAN,
    RANKWISE_BARRIER,
}

#[repr(u32)]
#[derive(Clone, Copy, CheckedBitPattern)]
pub enum rankwise_type {
    /// Bytes of anything, which can only be moved.
    RANKWISE_BYTE = 0,
    RANKWISE_I8,
    RANKWISE_I16,
    RANKWISE_I32,
    RANKWISE_I64,
    RANKWISE_U8,
    RANKWISE_U16,
    RANKWISE_U32,
    RANKWISE_U64,
    RANKWISE_F16,
    RANKWISE_BF16,
    RANKWISE_F32,
    RANKWISE_F64,
    RANKWISE_F8E4M3,
    RANKWISE_F8E5M2,
}

#[repr(u32)]
#[derive(Clone, Copy, CheckedBitPattern)]
#[expect(dead_code, reason = "C makes them")]
pub enum rankwise_op {
    RANKWISE_SUM = 0,
    RANKWISE_PRODUCT,
    RANKWISE_MIN,
    RANKWISE_MAX,
    RANKWISE_AVG,
    /// The sum of the inputs, each times its rank's `factor`.
    RANKWISE_SCALED_SUM,
    RANKWISE_AND,
    RANKWISE_OR,
    RANKWISE_XOR,
}

/// A collective call. Start from zeros, and set what it needs. Counts are of elements.
///
/// It works in place if its buffers are the same, or if one is this rank's block of the other. A buffer
/// that only the root uses is ignored on the other ranks.
#[repr(C)]
pub struct rankwise_call {
    pub collective: MaybeUninit<rankwise_collective>,
    pub r#type: MaybeUninit<rankwise_type>,
    pub op: MaybeUninit<rankwise_op>,
    pub root: c_int,
    pub input: *const c_void,
    pub input_count: usize,
    pub output: *mut c_void,
    pub output_count: usize,
    /// Where a buffer has a block for each rank: null if all are as long, or else the length of each.
    /// In an all-to-all they are the input's.
    pub counts: *const usize,
    /// With `counts` in an all-to-all, those of the output.
    pub output_counts: *const usize,
    pub factor: f64,
}

impl rankwise_call {
    /// # Safety
    /// Its lists of counts have an item for each rank.
    #[inline]
    pub(crate) unsafe fn read(&self, comm: &Communicator) -> Result<(Arguments, Placement)> {
        let collective = pointer::choice("collective", &self.collective)?.into();
        let data_type: Option<DataType> = pointer::choice("type", &self.r#type)?.into();
        let size = data_type.map_or(1, DataType::size);
        let mut arguments = match data_type {
            _ if !Collective::reduces(collective) => Arguments::moving(collective, size),
            Some(data_type) => Arguments::reducing(collective, data_type, self.operator()?),
            None => {
                return Err(Error::argument("type", format_args!("is needed for {collective}")));
            }
        };
        arguments = arguments.with_root(pointer::rank("root", self.root)?);
        if !self.counts.is_null() || !self.output_counts.is_null() {
            // SAFETY: the caller vouches for them.
            let list = |name, first| unsafe { pointer::slice(name, first, comm.size()) };
            let counts = list("counts", self.counts)?.to_vec();
            arguments = match collective {
                Collective::AllToAll => {
                    let received = list("output_counts", self.output_counts)?.to_vec();
                    arguments.with_pair_counts(counts, received)
                }
                _ => arguments.with_counts(counts),
            };
        }
        let is_root = self.root as usize == comm.rank();
        let (input_count, output_count) = match collective {
            Collective::Broadcast | Collective::Scatter if !is_root => (0, self.output_count),
            Collective::Reduce | Collective::Gather if !is_root => (self.input_count, 0),
            _ => (self.input_count, self.output_count),
        };
        let input = pointer::span("input", self.input, input_count, size)?;
        let output = pointer::span("output", self.output, output_count, size)?;
        let placement = Placement::of(comm, &arguments, input, output)?;
        Ok((arguments, placement))
    }

    fn operator(&self) -> Result<Op> {
        Ok(match pointer::choice("op", &self.op)? {
            RANKWISE_SUM => Op::Sum,
            RANKWISE_PRODUCT => Op::Product,
            RANKWISE_MIN => Op::Min,
            RANKWISE_MAX => Op::Max,
            RANKWISE_AVG => Op::Avg,
            RANKWISE_SCALED_SUM => Op::ScaledSum(self.factor),
            RANKWISE_AND => Op::And,
            RANKWISE_OR => Op::Or,
            RANKWISE_XOR => Op::Xor,
        })
    }
}

impl From<rankwise_collective> for Collective {
    fn from(collective: rankwise_collective) -> Self {
        match collective {
            RANKWISE_ALL_REDUCE => Self::AllReduce,
            RANKWISE_REDUCE => Self::Reduce,
            RANKWISE_BROADCAST => Self::Broadcast,
            RANKWISE_ALL_GATHER => Self::AllGather,
            RANKWISE_REDUCE_SCATTER => Self::ReduceScatter,
            RANKWISE_ALL_TO_ALL => Self::AllToAll,
            RANKWISE_GATHER => Self::Gather,
            RANKWISE_SCATTER => Self::Scatter,
            RANKWISE_SCAN => Self::Scan,
            RANKWISE_EXCLUSIVE_SCAN => Self::ExclusiveScan,
            RANKWISE_BARRIER => Self::Barrier,
        }
    }
}

impl From<rankwise_type> for Option<DataType> {
    fn from(element: rankwise_type) -> Self {
        Some(match element {
            RANKWISE_BYTE => return None,
            RANKWISE_I8 => DataType::I8,
            RANKWISE_I16 => DataType::I16,
            RANKWISE_I32 => DataType::I32,
            RANKWISE_I64 => DataType::I64,
            RANKWISE_U8 => DataType::U8,
            RANKWISE_U16 => DataType::U16,
            RANKWISE_U32 => DataType::U32,
            RANKWISE_U64 => DataType::U64,
            RANKWISE_F16 => DataType::F16,
            RANKWISE_BF16 => DataType::Bf16,
            RANKWISE_F32 => DataType::F32,
            RANKWISE_F64 => DataType::F64,
            RANKWISE_F8E4M3 => DataType::F8E4M3,
            RANKWISE_F8E5M2 => DataType::F8E5M2,
        })
    }
}
