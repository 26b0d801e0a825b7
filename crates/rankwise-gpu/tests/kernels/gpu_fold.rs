//! The element-wise fold gives the bits of the CPU's.

use std::slice;

use fastrand::Rng;
use rankwise_gpu::cudarc::driver::{result, sys};
use rankwise_gpu::{DataType, Op};
use rankwise_reduce::{Form, Kernel};

use crate::reference::{any_bits, destination, source};
use crate::rig::{POISON, Rig, for_each_type, is_float, lengths, ops};

/// An operand's form, and its offset in elements from an aligned address.
type Placed = (Form, usize);

#[derive(Debug)]
struct Case {
    sources: Vec<Placed>,
    destinations: Vec<Placed>,
    /// The form of a further destination, which lies on the last source.
    in_place: Option<Form>,
    count: usize,
}

impl Case {
    fn random(random: &mut Rng, kernel: &Kernel, shape: (usize, usize), count: usize) -> Self {
        // Aligned operands have kernels of their own, with a head or without.
        let shared_offset = [Some(0), Some(random.usize(..40)), None][random.usize(..3)];
        let mut place = |forms: [Form; 2]| {
            (forms[random.usize(..2)], shared_offset.unwrap_or_else(|| random.usize(..40)))
        };
        let sources: Vec<_> = (0..shape.0).map(|_| place([Form::Input, Form::Partial])).collect();
        let mut destinations: Vec<_> =
            (0..shape.1).map(|_| place([Form::Partial, Form::Result])).collect();
        let fits = kernel.size(sources[shape.0 - 1].0) == kernel.size(destinations[0].0);
        let in_place = (fits && random.bool()).then(|| destinations.remove(0).0);
        Self { sources, destinations, in_place, count }
    }

    fn check(&self, rig: &Rig, random: &mut Rng, kernel: &Kernel) {
        let inputs = self.sources.iter().map(|it| any_bits(random, self.count, kernel.size(it.0)));
        self.check_on(rig, kernel, inputs.collect());
    }

    fn check_on(&self, rig: &Rig, kernel: &Kernel, mut host: Vec<Vec<u8>>) {
        let size = |placed: &Placed| kernel.size(placed.0);
        host.extend(self.destinations.iter().map(|it| vec![POISON; self.count * size(it)]));
        let placed = self.sources.iter().chain(&self.destinations);
        let written = self.sources.len() - usize::from(self.in_place.is_some());
        let device = placed.zip(&host).enumerate().map(|(index, (placed, bytes))| {
            let upload = if index < written { Rig::input } else { Rig::in_place };
            upload(rig, placed.1 * size(placed), bytes)
        });
        let device: Vec<_> = device.collect();

        let operands = |addresses: Vec<u64>| {
            let from = self.sources.iter().zip(&addresses).map(|(it, &at)| source(at, it.0));
            let forms = self.in_place.into_iter().chain(self.destinations.iter().map(|it| it.0));
            let to = forms.zip(&addresses[written..]).map(|(form, &at)| destination(at, form));
            (from.collect::<Vec<_>>(), to.collect::<Vec<_>>())
        };
        let (from, to) = operands(host.iter_mut().map(|it| it.as_mut_ptr() as u64).collect());
        // SAFETY: the buffers hold `count` elements, and the one used twice has one element size.
        unsafe { kernel.run(&from, &to, self.count) };
        let (from, to) = operands(device.iter().map(|it| it.address).collect());
        // SAFETY: likewise.
        unsafe { rig.gpu.fold_raw(&rig.stream, kernel, &from, &to, self.count) }.unwrap();

        let case = format!("{} of {}, {self:?}", kernel.op(), kernel.data_type());
        device
            .iter()
            .zip(&host)
            .for_each(|(buffer, expected)| buffer.assert_holds(expected, &case));
    }
}

for_each_type!(matches_the_cpu);
fn matches_the_cpu(data_type: DataType) {
    const SHAPES: [(usize, usize); 7] = [(1, 1), (2, 1), (1, 3), (2, 2), (3, 1), (8, 2), (9, 2)];
    let rig = Rig::new();
    let mut random = Rng::with_seed(data_type.code().into());
    for op in ops(data_type, if is_float(data_type) { 0.3 } else { -3.0 }) {
        let round_boundaries = lengths(data_type, 16 << 10).into_iter();
        let long = SHAPES.map(|_| random.usize(3000..9000));
        for (count, shape) in round_boundaries.chain(long).zip(SHAPES.into_iter().cycle()) {
            let kernel = Kernel::new(data_type, op, random.usize(1..9)).unwrap();
            Case::random(&mut random, &kernel, shape, count).check(&rig, &mut random, &kernel);
        }
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn narrow_floats_widen_and_round_like_the_cpus_at_every_value_and_tie() {
    let rig = Rig::new();
    for data_type in [DataType::F16, DataType::Bf16, DataType::F8E4M3, DataType::F8E5M2] {
        let kernel = Kernel::new(data_type, Op::Sum, 1).unwrap();
        let convert = |from, to, bytes: Vec<u8>| {
            let count = bytes.len() / kernel.size(from);
            let sources = vec![(from, 0)];
            let destinations = vec![(to, 0)];
            Case { sources, destinations, in_place: None, count }.check_on(
                &rig,
                &kernel,
                vec![bytes],
            );
        };
        convert(Form::Input, Form::Partial, (0..=u16::MAX).flat_map(u16::to_le_bytes).collect());
        let near_ties = (0..1u32 << 20).flat_map(|top| [0, 1, 0xfff].map(|low| top << 12 | low));
        convert(Form::Partial, Form::Result, near_ties.flat_map(u32::to_le_bytes).collect());
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn bytes_are_copied_between_any_alignments() {
    let rig = Rig::new();
    let mut random = Rng::with_seed(1);
    for (from, to) in (0..16).flat_map(|from| (0..16).map(move |to| (from, to))) {
        let destinations = vec![(Form::Result, to), (Form::Partial, random.usize(..200))];
        let count = 2048 + random.usize(..160);
        let case = Case { sources: vec![(Form::Input, from)], destinations, in_place: None, count };
        case.check(&rig, &mut random, &Kernel::bytes());
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn more_operands_than_one_launch_holds() {
    let rig = Rig::new();
    let mut random = Rng::with_seed(2);
    for (data_type, op) in [(DataType::I64, Op::Avg), (DataType::U16, Op::ScaledSum(3.0))] {
        let kernel = Kernel::new(data_type, op, 7).unwrap();
        for shape in [(192, 192), (193, 1), (382, 2), (383, 1), (2000, 2), (1, 400), (3, 193)] {
            Case::random(&mut random, &kernel, shape, 700).check(&rig, &mut random, &kernel);
        }
    }
    // More partials than wait between launches at once.
    let kernel = Kernel::new(DataType::I64, Op::Avg, 193).unwrap();
    let sources = vec![(Form::Input, 1); 193];
    let case = Case { sources, destinations: vec![], in_place: Some(Form::Result), count: 270_000 };
    case.check(&rig, &mut random, &kernel);

    // Finite floats, whose sum shows the order across launches.
    let floats = |_| (0..700).flat_map(|_| random.f32().to_le_bytes()).collect();
    let case = Case { sources: vec![(Form::Input, 0); 500], count: 700, ..case };
    let kernel = Kernel::new(DataType::F32, Op::Sum, 1).unwrap();
    case.check_on(&rig, &kernel, (0..500).map(floats).collect());
}

#[test]
#[ignore = "needs a GPU: cargo xtask gpu"]
fn mapped_host_memory_is_read_and_written_on_the_default_stream() {
    const COUNT: usize = 10_000;
    let rig = Rig::alone();
    let stream = rig.gpu.context().default_stream();
    let kernel = Kernel::new(DataType::U32, Op::Sum, 1).unwrap();
    // SAFETY: the host leaves the memory alone while the GPU works, and frees it last.
    unsafe {
        let host = result::malloc_host(4 * COUNT, sys::CU_MEMHOSTALLOC_DEVICEMAP).unwrap();
        slice::from_raw_parts_mut(host.cast::<u32>(), COUNT).fill(21);
        let from = source(host as u64, Form::Input);
        let to = destination(host as u64, Form::Result);
        rig.gpu.fold_raw(&stream, &kernel, &[from, from], &[to], COUNT).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(slice::from_raw_parts(host.cast::<u32>(), COUNT), [42; COUNT]);
        result::free_host(host).unwrap();
    }
}
