//! What the tests on a GPU share.

use std::sync::{Arc, PoisonError, RwLock};

use rankwise_gpu::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use rankwise_gpu::{DataType, Gpu, Op, Queue};
use rankwise_reduce::Kernel;

pub(crate) const POISON: u8 = 0xa5;
/// The poisoned bytes after an output.
const GUARD: usize = 48;

static TURNS: RwLock<()> = RwLock::new(());

/// A GPU with a stream of the test's own.
pub(crate) struct Rig {
    pub(crate) gpu: Gpu,
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) queue: Queue,
    _turn: Box<dyn std::any::Any>,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(Box::new(TURNS.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// For a test that another's module loads or allocations would disturb.
    pub(crate) fn alone() -> Self {
        Self::with(Box::new(TURNS.write().unwrap_or_else(PoisonError::into_inner)))
    }

    fn with(turn: Box<dyn std::any::Any>) -> Self {
        let gpu = Gpu::open(0).unwrap();
        // SAFETY: each buffer is used on one stream. A capture cannot wait for cudarc's events.
        unsafe { gpu.context().disable_event_tracking() };
        let stream = gpu.context().new_stream().unwrap();
        Self { queue: gpu.queue(&stream).unwrap(), gpu, stream, _turn: turn }
    }

    /// Ends where its allocation does, so that memcheck sees any read past it.
    pub(crate) fn input(&self, offset: usize, bytes: &[u8]) -> Buffer {
        self.buffer(offset, bytes, usize::from(bytes.is_empty()))
    }

    pub(crate) fn output(&self, offset: usize, length: usize) -> Buffer {
        self.in_place(offset, &vec![POISON; length])
    }

    pub(crate) fn in_place(&self, offset: usize, bytes: &[u8]) -> Buffer {
        self.buffer(offset, bytes, GUARD)
    }

    fn buffer(&self, offset: usize, bytes: &[u8], guard: usize) -> Buffer {
        let whole = [&vec![POISON; offset], bytes, &vec![POISON; guard]].concat();
        let whole = self.stream.clone_htod(&whole).unwrap();
        let address = whole.device_ptr(&self.stream).0 + offset as u64;
        Buffer { whole, address, offset, length: bytes.len() }
    }
}

/// Device memory at an offset from an aligned address, with poison round it.
pub(crate) struct Buffer {
    whole: CudaSlice<u8>,
    pub(crate) address: u64,
    offset: usize,
    length: usize,
}

impl Buffer {
    #[track_caller]
    pub(crate) fn read(&self) -> Vec<u8> {
        let mut whole = self.whole.stream().clone_dtoh(&self.whole).unwrap();
        let bytes = whole.drain(self.offset..self.offset + self.length).collect();
        assert!(whole.iter().all(|&byte| byte == POISON), "something wrote outside the buffer");
        bytes
    }

    #[track_caller]
    pub(crate) fn assert_holds(&self, expected: &[u8], case: &str) {
        let found = self.read();
        assert_eq!(found.len(), expected.len(), "{case}");
        if found != expected {
            let at = (0..).find(|&at| found[at] != expected[at]).unwrap() / 16 * 16;
            let near = at..found.len().min(at + 16);
            panic!(
                "{case}: from byte {at}, {:x?} is not {:x?}",
                &found[near.clone()],
                &expected[near]
            );
        }
    }
}

/// Lengths round each power of two up to `most_bytes`. Every vector, warp, block and tile is one.
pub(crate) fn lengths(data_type: DataType, most_bytes: usize) -> Vec<usize> {
    let powers = (0..=(most_bytes / data_type.size()).ilog2()).map(|power| 1 << power);
    let mut lengths: Vec<usize> = powers.flat_map(|n| [n - 1, n, n + 1]).collect();
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}

/// The operators that apply to a type.
pub(crate) fn ops(data_type: DataType, factor: f64) -> impl Iterator<Item = Op> {
    use Op::*;
    let all = [Sum, Product, Min, Max, Avg, ScaledSum(factor), And, Or, Xor];
    all.into_iter().filter(move |&op| Kernel::new(data_type, op, 1).is_ok())
}

pub(crate) fn is_float(data_type: DataType) -> bool {
    Kernel::new(data_type, Op::Xor, 1).is_err()
}

/// Makes a test for each type from a function of a `DataType`.
macro_rules! for_each_type {
    ($test:ident) => {
        for_each_type!($test: i8 I8, i16 I16, i32 I32, i64 I64, u8 U8, u16 U16, u32 U32, u64 U64,
            f16 F16, bf16 Bf16, f32 F32, f64 F64, f8e4m3 F8E4M3, f8e5m2 F8E5M2);
    };
    ($test:ident: $($name:ident $variant:ident),*) => {
        mod $test {$(
            #[test]
            #[ignore = "needs a GPU: cargo xtask gpu"]
            fn $name() {
                super::$test(rankwise_gpu::DataType::$variant);
            }
        )*}
    };
}

pub(crate) use for_each_type;
