//! Check data, and what it should reduce to, worked out without the library's kernels.
//!
//! A value is a hash of its rank and position. Values are chosen so that no partial result is ever
//! rounded, in any order and with any number of ranks, so results are compared bit for bit. Where
//! random values from every rank would round, or would drown each other out, only a few ranks are
//! *active* at each position, and the others give a value that changes nothing.

use rankwise::Op;

use super::case::{Case, Content};
use super::element::Number;

/// A block repeats after this many elements, so that it is written and compared at the speed of
/// memory. It is a prime, so that a tile or a chunk in the wrong place still shows.
pub(super) const PERIOD: usize = 8191;

/// The active ranks of a minimum, a maximum, an and or an or: few enough for each to show.
const CONTENDERS: usize = 3;
/// The ranks that double or halve a float product. With an odd factor up to 7 it stays between 2⁻⁴
/// and 112, where 8-bit floats are normal.
const SCALERS: usize = 4;

pub(super) struct Pattern<'a> {
    case: &'a Case,
    seed: u64,
}

/// One rank's chance at one position.
struct Draw {
    bits: u64,
    /// The rank's place in a rotation of the ranks that differs by position. The first are active.
    turn: usize,
}

impl<'a> Pattern<'a> {
    /// Data that no other round, and no case of another size, has left in the library's buffers.
    pub(super) fn new(case: &'a Case, round: u64) -> Self {
        Self { case, seed: mix(mix(0, case.count as u64), round) }
    }

    /// The first period of a block, or all of it if it is shorter.
    pub(super) fn period(&self, content: Content) -> Vec<u8> {
        let ty = self.case.ty;
        let mut bytes = vec![0; self.case.count.min(PERIOD) * ty.size()];
        for (index, element) in bytes.chunks_exact_mut(ty.size()).enumerate() {
            let draw = |rank, block| self.draw(rank, block, index);
            match (self.case.op, content, ty.number) {
                (None, Content::Input { rank, block }, _) => {
                    element.copy_from_slice(&draw(rank, block).bits.to_le_bytes()[..ty.size()]);
                }
                (None, Content::Reduced { .. }, _) => unreachable!("a reduction has an operator"),
                (Some(op), Content::Reduced { ranks: 0, .. }, _) => {
                    (ty.store_identity)(op, element);
                }
                (Some(op), _, Number::Integer { signed, store }) => {
                    let input = |rank, block| integer(op, draw(rank, block), ty.size(), signed);
                    store(content.evaluate(input, |all| reduce_integers(op, all)), element);
                }
                (Some(op), _, Number::Float { precision, store }) => {
                    let ranks = self.case.ranks;
                    let input = |rank, block| float(op, draw(rank, block), precision, ranks);
                    store(content.evaluate(input, |all| reduce_floats(op, all)), element);
                }
            }
        }
        bytes
    }

    fn draw(&self, rank: usize, block: usize, index: usize) -> Draw {
        let position = mix(mix(self.seed, block as u64), index as u64);
        let turn = (rank + position as u32 as usize) % self.case.ranks;
        Draw { bits: mix(position, rank as u64), turn }
    }
}

/// The values of one position, by rank.
type Inputs<'a, T> = &'a mut dyn ExactSizeIterator<Item = T>;

impl Content {
    fn evaluate<T>(self, input: impl Fn(usize, usize) -> T, reduce: impl Fn(Inputs<T>) -> T) -> T {
        match self {
            Self::Input { rank, block } => input(rank, block),
            Self::Reduced { ranks, block } => {
                reduce(&mut (0..ranks).map(|rank| input(rank, block)))
            }
        }
    }
}

/// Integer arithmetic is exact in any order, so inputs take the type's whole range.
fn integer(op: Op, draw: Draw, size: usize, signed: bool) -> i128 {
    let values = 1 << (8 * size);
    let least = if signed { -values / 2 } else { 0 };
    let any = least + (i128::from(draw.bits) & (values - 1));
    let idle = draw.turn >= CONTENDERS;
    match op {
        // Even factors would soon leave nothing but zeros.
        Op::Product => any | 1,
        Op::Min if idle => least + values - 1,
        Op::Max if idle => least,
        Op::And if idle => -1,
        Op::Or if idle => 0,
        _ => any,
    }
}

fn reduce_integers(op: Op, inputs: Inputs<i128>) -> i128 {
    let count = inputs.len() as i128;
    match op {
        Op::Sum => inputs.sum(),
        Op::Avg => inputs.sum::<i128>() / count,
        Op::ScaledSum(factor) => inputs.sum::<i128>() * factor as i128,
        Op::Product => inputs.fold(1, i128::wrapping_mul),
        Op::Min => inputs.fold(i128::MAX, i128::min),
        Op::Max => inputs.fold(i128::MIN, i128::max),
        Op::And => inputs.fold(-1, |a, b| a & b),
        Op::Or => inputs.fold(0, |a, b| a | b),
        Op::Xor => inputs.fold(0, |a, b| a ^ b),
        _ => unreachable!("no flag asks for {op}"),
    }
}

fn float(op: Op, draw: Draw, precision: u32, ranks: usize) -> f64 {
    // Every integer up to this one is exact.
    let limit = 1_u64 << precision;
    let sign = if draw.bits >> 63 == 0 { 1.0 } else { -1.0 };
    let up_to = |most: u64| sign * (1 + draw.bits % most) as f64;
    match op {
        Op::Product if draw.turn == 0 => up_to(7),
        Op::Product if draw.turn <= SCALERS => sign * [0.5, 2.0][draw.bits as usize % 2],
        Op::Product => sign,
        Op::Min | Op::Max if draw.turn < CONTENDERS => up_to(limit),
        Op::Min => limit as f64,
        Op::Max => -(limit as f64),
        _ => {
            // The magnitudes add up to the limit at most.
            let active = (ranks as u64).min(limit / 2);
            if (draw.turn as u64) < active { up_to(limit / active) } else { 0.0 }
        }
    }
}

fn reduce_floats(op: Op, inputs: Inputs<f64>) -> f64 {
    let count = inputs.len() as f64;
    match op {
        Op::Sum => inputs.sum(),
        // The only rounding, and it comes last. Going by way of f64 never changes an f32 quotient.
        Op::Avg => inputs.sum::<f64>() / count,
        Op::ScaledSum(factor) => inputs.sum::<f64>() * factor,
        Op::Product => inputs.product(),
        Op::Min => inputs.fold(f64::INFINITY, f64::min),
        Op::Max => inputs.fold(f64::NEG_INFINITY, f64::max),
        _ => unreachable!("floats have no {op}"),
    }
}

/// The element with which to time a float reduction in place, where each call works on the last
/// one's result. Check data would grow infinite or shrink to denormals; this stays as it is.
pub(super) fn steady_element(case: &Case) -> Option<Vec<u8>> {
    let (Some(op), Number::Float { store, .. }) = (case.op, case.ty.number) else { return None };
    let mut element = vec![0; case.ty.size()];
    // Not +0, because some processors skip stores of zero bytes.
    store(if op == Op::Product { 1.0 } else { -0.0 }, &mut element);
    Some(element)
}

/// Hashes `value` into `state`, with SplitMix64's finaliser.
fn mix(state: u64, value: u64) -> u64 {
    let mut x = (state ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rankwise::{Collective, F8E4M3, F8E5M2, bf16};

    use super::super::args::OPS;
    use super::super::element::{self, ElementType};
    use super::super::subject::Subject;
    use super::*;

    fn all_reduce(ty: &'static ElementType, op: Op, ranks: usize) -> Case {
        Case {
            subject: Subject::Collective(Collective::AllReduce),
            ranks,
            ty,
            op: Some(op),
            root: None,
            count: 400,
        }
    }

    /// Reduces the inputs in the order that strains the type most, the largest first, and rounds
    /// after every step.
    fn assert_exact<T: bytemuck::Pod>(name: &str, widen: fn(T) -> f32, round: fn(f32) -> T) {
        let sum = |a: f32, b: f32| a + b;
        let product = |a: f32, b: f32| a * b;
        for (op, combine) in [(Op::Sum, sum as fn(_, _) -> _), (Op::Product, product)] {
            for ranks in [1, 2, 3, 7, 16, 300] {
                let case = all_reduce(element::named(name), op, ranks);
                let values = |content| -> Vec<f32> {
                    let bytes = Pattern::new(&case, 0).period(content);
                    let elements = bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned);
                    elements.map(widen).collect()
                };
                let inputs: Vec<_> =
                    (0..ranks).map(|rank| values(Content::Input { rank, block: 0 })).collect();
                for (index, expected) in
                    values(Content::Reduced { ranks, block: 0 }).iter().enumerate()
                {
                    let mut column: Vec<_> = inputs.iter().map(|input| input[index]).collect();
                    column.sort_by(|a, b| b.total_cmp(a));
                    let result = column.into_iter().reduce(|a, b| widen(round(combine(a, b))));
                    assert_eq!(result, Some(*expected), "{name} {op} of {ranks} ranks");
                }
            }
        }
    }

    #[test]
    fn no_order_of_reduction_rounds() {
        assert_exact("f8e5m2", |x: F8E5M2| x.to_f32(), F8E5M2::from_f32);
        assert_exact("f8e4m3", |x: F8E4M3| x.to_f32(), F8E4M3::from_f32);
        assert_exact("bf16", bf16::to_f32, bf16::from_f32);
        assert_exact("f32", |x| x, |x| x);
    }

    #[test]
    fn every_rank_and_every_block_shows_in_the_result() {
        for ty in &element::ALL {
            for op in OPS.map(|(op, _)| op).into_iter().filter(|&op| ty.has(op)) {
                let case = all_reduce(ty, op, 16);
                let pattern = Pattern::new(&case, 0);
                let results: HashSet<_> = (1..=16)
                    .flat_map(|ranks| [0, 1].map(|block| Content::Reduced { ranks, block }))
                    .map(|content| pattern.period(content))
                    .collect();
                assert_eq!(results.len(), 32, "{} {op}", ty.name());
            }
        }
    }
}
