//! The flags of `rankwise bench`, and the sweep that they ask for.

use std::iter;

use anyhow::{Result, anyhow, bail, ensure};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{ValueEnum, value_parser};
use rankwise::{Collective, Op, Transport};
use serde::Serialize;

use super::case::Case;
use super::element::{self, ElementType};
use super::subject::{BARRIER, Subject};
use crate::hosts::{self, Hosts};
use crate::size;

const DEFAULT_MAX_BYTES: usize = 64 << 20;

/// The operators, each with the spellings that it has besides its name.
pub(super) const OPS: [(Op, &[&str]); 9] = [
    (Op::Sum, &[]),
    (Op::Product, &["product"]),
    (Op::Min, &[]),
    (Op::Max, &[]),
    (Op::Avg, &["average"]),
    // Doubling is exact in every type.
    (Op::ScaledSum(2.0), &["mulsum"]),
    (Op::And, &[]),
    (Op::Or, &[]),
    (Op::Xor, &[]),
];

/// Times and checks a collective, with the flags and the table of nccl-tests
#[derive(clap::Args)]
pub(crate) struct Args {
    /// all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce, gather, scatter,
    /// scan, exclusive_scan, barrier or send_recv
    #[arg(value_name = "COLLECTIVE")]
    pub(super) subject: Subject,

    /// The number of ranks [default: 2]
    #[arg(long, value_name = "N", value_parser = hosts::rank_count())]
    pub(super) ranks: Option<usize>,

    /// Pretend hosts, which talk over loopback: 2,3 or 4x8, with / between pods
    #[arg(long)]
    pub(super) hosts: Option<Hosts>,

    /// How ranks talk, in place of RANKWISE_TRANSPORT
    #[arg(long, value_parser = transport())]
    pub(super) transport: Option<Transport>,

    /// The algorithm, such as ring or pipeline:host=mesh:pod=ring, in place of RANKWISE_TEMPLATE
    #[arg(long, value_name = "NAME")]
    pub(super) template: Option<String>,

    /// Print one JSON object in place of the table
    #[arg(long)]
    pub(super) json: bool,

    #[command(flatten, next_help_heading = "What to measure")]
    range: Range,

    #[command(flatten, next_help_heading = "How to measure")]
    pub(super) method: Method,
}

#[derive(clap::Args)]
struct Range {
    /// The first size, such as 8, 64k or 1.5G [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size::parse)]
    minbytes: Option<usize>,

    /// The size not to exceed [default: 64M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size::parse)]
    maxbytes: Option<usize>,

    /// Add this to each size to get the next
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = size::parse)]
    stepbytes: Option<usize>,

    /// Multiply each size by this to get the next
    #[arg(short = 'f', long, value_name = "N", default_value_t = 2, conflicts_with = "stepbytes")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(2..))]
    stepfactor: usize,

    /// sum, prod, min, max, avg, scaled_sum, and, or, xor, or all
    #[arg(short, long, default_value = "sum", value_parser = one_or_all(parse_op))]
    op: Choice<Op>,

    /// i8 to i64, u8 to u64, f16, bf16, f32, f64, f8e4m3, f8e5m2, or all
    #[arg(short, long, value_name = "TYPE", default_value = "f32")]
    #[arg(value_parser = one_or_all(parse_type))]
    datatype: Choice<&'static ElementType>,

    /// The root's rank, or all
    #[arg(short, long, default_value = "0", value_parser = one_or_all(parse_root))]
    root: Choice<usize>,
}

#[derive(Clone, Copy, clap::Args, Serialize)]
pub(super) struct Method {
    /// Where the data lives
    #[arg(long, value_enum, value_name = "KIND", default_value_t = Buffers::Private)]
    pub(super) buffers: Buffers,

    /// Timed calls at each size
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub(super) iters: u32,

    /// Untimed calls before them
    #[arg(short, long = "warmup_iters", alias = "warmup-iters", value_name = "N")]
    #[arg(default_value_t = 5)]
    pub(super) warmup_iters: u32,

    /// Checked calls after them, each on new data
    #[arg(short, long = "check", value_name = "N", default_value_t = 1)]
    pub(super) checks: u32,

    /// Which time to report; 0 to 3 mean these in order
    #[arg(short, long, value_enum, value_name = "WHICH", default_value_t = Average::Mean)]
    pub(super) average: Average,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Buffers {
    /// In ordinary vectors
    Private,
    /// In memory from the communicator, which ranks on the host read in place
    Shared,
    /// On a GPU, in a build with the feature cuda
    Cuda,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Average {
    /// Rank 0's
    #[value(alias = "0")]
    Rank0,
    /// The mean over the ranks
    #[value(aliases = ["1", "avg"])]
    Mean,
    /// The fastest rank's
    #[value(alias = "2")]
    Min,
    /// The slowest rank's
    #[value(alias = "3")]
    Max,
}

#[derive(Clone, Copy)]
enum Choice<T> {
    One(T),
    All,
}

impl<T> Choice<T> {
    fn among(self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::All => all.into_iter().collect(),
        }
    }
}

fn transport() -> impl TypedValueParser<Value = Transport> {
    PossibleValuesParser::new(["auto", "shm", "tcp", "rdma"]).map(|name| match name.as_str() {
        "shm" => Transport::Shm,
        "tcp" => Transport::Tcp,
        "rdma" => Transport::Rdma,
        _ => Transport::Auto,
    })
}

fn one_or_all<T>(parse: fn(&str) -> Result<T>) -> impl Fn(&str) -> Result<Choice<T>> + Clone {
    move |text| match text.to_ascii_lowercase().as_str() {
        "all" => Ok(Choice::All),
        text => parse(text).map(Choice::One),
    }
}

fn parse_op(text: &str) -> Result<Op> {
    match OPS.iter().find(|(op, aliases)| op.name() == text || aliases.contains(&text)) {
        Some(&(op, _)) => Ok(op),
        None => bail!("write {} or all", OPS.map(|(op, _)| op.name()).join(", ")),
    }
}

fn parse_type(text: &str) -> Result<&'static ElementType> {
    element::parse(text).map_err(|advice| anyhow!("{advice} or all"))
}

fn parse_root(text: &str) -> Result<usize> {
    text.parse().or_else(|_| bail!("write a rank's number or all"))
}

/// Every case to measure.
pub(super) struct Sweep {
    /// The cases at no size yet.
    series: Vec<Case>,
    min_bytes: usize,
    max_bytes: usize,
    step: Step,
}

#[derive(Clone, Copy)]
enum Step {
    Add(usize),
    Multiply(usize),
}

impl Args {
    /// The sweep for a job of this size, or what is wrong with the flags.
    pub(super) fn sweep(&self, ranks: usize) -> Result<Sweep> {
        let range = &self.range;
        let [min_bytes, max_bytes] =
            size::range(range.minbytes, range.maxbytes, DEFAULT_MAX_BYTES)?;
        ensure!(range.stepbytes != Some(0), "--stepbytes must be at least one byte");
        let step = range.stepbytes.map_or(Step::Multiply(range.stepfactor), Step::Add);

        let series = self.series(ranks)?;
        Ok(match self.subject {
            BARRIER => Sweep { series, min_bytes: 0, max_bytes: 0, step },
            _ => Sweep { series, min_bytes, max_bytes, step },
        })
    }

    /// Each combination of type, operator and root, leaving out those that the collective lacks.
    fn series(&self, ranks: usize) -> Result<Vec<Case>> {
        let Self { subject, range: Range { datatype, op, root, .. }, .. } = *self;
        if let Choice::One(root) = root {
            ensure!(root < ranks, "--root {root} is not a rank: they are 0 to {}", ranks - 1);
        }
        let mut types = datatype.among(&element::ALL);
        if subject == BARRIER {
            types.truncate(1);
        }
        let collective = subject.collective();
        let ops =
            if_used(collective.is_some_and(Collective::reduces), op.among(OPS.map(|(op, _)| op)));
        let roots = if_used(collective.is_some_and(Collective::has_root), root.among(0..ranks));

        let mut series = Vec::new();
        for &ty in &types {
            for &op in ops.iter().filter(|op| op.is_none_or(|op| ty.has(op))) {
                let case = |&root| Case { subject, ranks, ty, op, root, count: 0 };
                series.extend(roots.iter().map(case));
            }
        }
        if let ([], [Some(op)]) = (&series[..], &ops[..]) {
            bail!("--op {op} is for integers, and --datatype is {}", types[0].name());
        }
        Ok(series)
    }
}

fn if_used<T>(used: bool, values: Vec<T>) -> Vec<Option<T>> {
    if used { values.into_iter().map(Some).collect() } else { vec![None] }
}

impl Sweep {
    /// No case needs a larger buffer than this.
    pub(super) fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    pub(super) fn cases(&self) -> impl Iterator<Item = Case> {
        self.series.iter().flat_map(|case| self.sizes().map(|bytes| case.with_bytes(bytes)))
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        let next = |&bytes: &usize| match self.step {
            Step::Add(step) => bytes.checked_add(step),
            Step::Multiply(factor) => bytes.checked_mul(factor).map(|bytes| bytes.max(1)),
        };
        iter::successors(Some(self.min_bytes), next).take_while(|&bytes| bytes <= self.max_bytes)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::Command;

    fn sweep(words: &str) -> Sweep {
        match Command::parse_from(format!("rankwise bench {words}").split_whitespace()) {
            Command::Bench(args) => args.sweep(3).unwrap(),
            _ => unreachable!(),
        }
    }

    #[test]
    fn sizes_follow_the_flags() {
        let sizes = |flags| sweep(&format!("all_reduce {flags}")).sizes().collect::<Vec<_>>();
        assert_eq!(sizes(""), (3..=26).map(|power| 1 << power).collect::<Vec<_>>());
        assert_eq!(sizes("-b 0 -e 20 -f 4"), [0, 1, 4, 16]);
        assert_eq!(sizes("--minbytes 1k --maxbytes 2k --stepbytes .5k"), [1024, 1536, 2048]);
        assert_eq!(sizes("-b 1G"), [1 << 30]);
        assert_eq!(sizes("-e 4"), [4]);
        assert_eq!(sizes("-f 18446744073709551615"), [8]);
    }

    #[test]
    fn all_means_every_combination_that_the_collective_has() {
        let series = |name| sweep(&format!("{name} -d all -o all -r all")).series.len();
        let reductions = 8 * 9 + 6 * 6;
        let counts = ["reduce", "all_reduce", "gather", "all_gather", "barrier"].map(series);
        assert_eq!(counts, [3 * reductions, reductions, 3 * 14, 14, 1]);
    }

    #[test]
    fn nccl_spellings_are_understood() {
        let types = ["int8", "uint64", "half", "bfloat16", "float", "double"];
        let names = types.map(|text| parse_type(text).unwrap().name());
        assert_eq!(names, ["i8", "u64", "f16", "bf16", "f32", "f64"]);
        assert_eq!(sweep("all_reduce -o MulSum").series[0].op, Some(Op::ScaledSum(2.0)));
    }
}
