//! The results, as the table of nccl-tests or as JSON.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};

use rankwise::{Config, Topology};
use serde::Serialize;

use super::args::{Args, Buffers, Method};
use super::case::Case;
use super::subject::BARRIER;

const COLUMNS: &str = "\
#                                                                 out-of-place                        in-place
#       size         count      type       redop    root      time   algbw   busbw  #wrong      time   algbw   busbw  #wrong
#        (B)    (elements)                                    (us)  (GB/s)  (GB/s)              (us)  (GB/s)  (GB/s)";

/// Rank 0's output. The table grows as rows come in, and JSON is written at the end.
pub(super) struct Report {
    setup: Setup,
    rows: Vec<Row>,
    json: bool,
    /// Once this is an error, nothing more is written.
    written: io::Result<()>,
}

impl Report {
    pub(super) fn new(args: &Args, config: &Config, topology: &Topology) -> Self {
        let setup = Setup {
            collective: args.subject.name(),
            ranks: topology.size(),
            hosts: topology.hosts().len(),
            transport: format!("{:?}", config.transport).to_lowercase(),
            template: args.template.clone().or_else(|| config.template.clone()),
            method: args.method,
        };
        let written = if args.json { Ok(()) } else { print(&setup) };
        Self { setup, rows: Vec::new(), json: args.json, written }
    }

    /// Adds a row, and says whether there is any use in more.
    pub(super) fn add(&mut self, row: Row) -> bool {
        if !self.json && self.written.is_ok() {
            self.written = print(&row);
        }
        self.rows.push(row);
        self.written.is_ok()
    }

    /// Writes the rest. A reader that has left early is no error.
    pub(super) fn finish(self) -> io::Result<()> {
        let summary = Summary::of(&self.rows);
        let written = self.written.and_then(|()| {
            if self.json {
                let document = Document { setup: self.setup, rows: self.rows, summary };
                print(serde_json::to_string_pretty(&document)?)
            } else {
                print(summary)
            }
        });
        written.or_else(
            |error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
        )
    }
}

fn print(lines: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{lines}")
}

#[derive(Serialize)]
struct Document {
    #[serde(flatten)]
    setup: Setup,
    rows: Vec<Row>,
    #[serde(flatten)]
    summary: Summary,
}

#[derive(Serialize)]
struct Setup {
    collective: &'static str,
    ranks: usize,
    hosts: usize,
    transport: String,
    template: Option<String>,
    #[serde(flatten)]
    method: Method,
}

impl Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, ranks, hosts, transport, .. } = self;
        let Method { warmup_iters, iters, checks, .. } = self.method;
        let template = self.template.as_deref().unwrap_or("auto");
        let buffers = match self.method.buffers {
            Buffers::Private => "private",
            Buffers::Shared => "shared",
            Buffers::Cuda => "cuda",
        };
        writeln!(f, "# rankwise {} {collective}", env!("CARGO_PKG_VERSION"))?;
        write!(f, "# ranks: {ranks}  hosts: {hosts}  transport: {transport}  ")?;
        writeln!(f, "template: {template}  buffers: {buffers}")?;
        writeln!(f, "# warmup iters: {warmup_iters}  iters: {iters}  validation: {checks}")?;
        write!(f, "#\n{COLUMNS}")
    }
}

#[derive(Serialize)]
pub(super) struct Row {
    size: usize,
    count: usize,
    r#type: Option<&'static str>,
    redop: Option<&'static str>,
    root: Option<usize>,
    out_of_place: Measurement,
    in_place: Measurement,
}

impl Row {
    pub(super) fn new(case: &Case, out_of_place: Measurement, in_place: Measurement) -> Self {
        Self {
            size: case.bytes(),
            count: case.count,
            r#type: (case.subject != BARRIER).then(|| case.ty.name()),
            redop: case.op.map(|op| op.name()),
            root: case.root,
            out_of_place,
            in_place,
        }
    }

    pub(super) fn wrong(&self) -> u64 {
        [self.out_of_place.wrong, self.in_place.wrong].into_iter().flatten().sum()
    }
}

impl Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size, count, out_of_place, in_place, .. } = self;
        let [ty, op] = [self.r#type, self.redop].map(|name| name.unwrap_or("none"));
        let root = self.root.map_or(-1, usize::cast_signed);
        write!(f, "{size:12}  {count:12}  {ty:>8}  {op:>10}  {root:6}  {out_of_place}  {in_place}")
    }
}

#[derive(Serialize)]
pub(super) struct Measurement {
    time_us: f64,
    /// In GB/s, as is `busbw`.
    algbw: f64,
    busbw: f64,
    /// `None` if nothing was checked.
    wrong: Option<u64>,
}

impl Measurement {
    pub(super) fn new(case: &Case, seconds: f64, wrong: Option<u64>) -> Self {
        // A coarse clock may see no time pass, and JSON has no infinity.
        let algbw = if seconds > 0.0 { case.bytes() as f64 / seconds / 1e9 } else { 0.0 };
        Self { time_us: seconds * 1e6, algbw, busbw: algbw * case.bus_factor(), wrong }
    }
}

impl Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { time_us, algbw, busbw, wrong } = *self;
        let decimals = match time_us {
            ..1.0 => 3,
            ..100.0 => 2,
            ..10_000.0 => 1,
            _ => 0,
        };
        let wrong = wrong.map_or("N/A".to_owned(), |wrong| wrong.to_string());
        write!(f, "{time_us:8.decimals$}  {algbw:6.2}  {busbw:6.2}  {wrong:>6}")
    }
}

#[derive(Serialize)]
struct Summary {
    wrong: u64,
    avg_busbw: f64,
}

impl Summary {
    fn of(rows: &[Row]) -> Self {
        let busbw: f64 = rows.iter().map(|row| row.out_of_place.busbw + row.in_place.busbw).sum();
        Self {
            wrong: rows.iter().map(Row::wrong).sum(),
            avg_busbw: busbw / (2 * rows.len()) as f64,
        }
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.wrong == 0 { "OK" } else { "FAILED" };
        writeln!(f, "# Out of bounds values : {} {verdict}", self.wrong)?;
        write!(f, "# Avg bus bandwidth    : {:.4}", self.avg_busbw)
    }
}
