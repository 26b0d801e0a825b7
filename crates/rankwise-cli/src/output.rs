//! What the reports have in common: tables, quantities and progress bars.

use std::fmt::{self, Display};
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Prints lines on stdout. A reader that has left early, as `head` does, is no error.
pub(crate) fn print(lines: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{lines}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("can't write the report"),
    }
}

pub(crate) fn save(path: &Path, contents: &str) -> Result<()> {
    fs::write(path, contents).with_context(|| format!("can't write {}", path.display()))
}

/// A bar on stderr, if that is a terminal. It goes away when it is dropped.
pub(crate) fn progress(activity: &'static str, length: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {elapsed}");
    let bar = ProgressBar::new(length as u64)
        .with_style(style.expect("the template is well-formed"))
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(250));
    bar
}

#[derive(Clone, Copy)]
pub(crate) enum Align {
    Left,
    Right,
}

/// Columns that are as wide as their cells.
pub(crate) struct Table {
    aligns: Vec<Align>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub(crate) fn new(columns: impl IntoIterator<Item = (impl Into<String>, Align)>) -> Self {
        let (titles, aligns) = columns.into_iter().map(|(title, it)| (title.into(), it)).unzip();
        Self { aligns, rows: vec![titles] }
    }

    pub(crate) fn add(&mut self, row: impl IntoIterator<Item = String>) {
        self.rows.push(row.into_iter().collect());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..self.aligns.len()).filter_map(width).collect();
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&self.aligns).zip(&widths);
            let padded = cells.map(|((cell, align), &width)| match align {
                Align::Left => format!("{cell:<width$}  "),
                Align::Right => format!("{cell:>width$}  "),
            });
            padded.collect::<String>().trim_end().to_owned()
        };
        f.write_str(&self.rows.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}

/// A time to three digits, as in `12.5 us`.
pub(crate) fn time(ns: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "us")];
    // The thresholds are where rounding carries into another digit.
    let (scale, unit) = units.into_iter().find(|it| ns >= 0.9995 * it.0).unwrap_or((1.0, "ns"));
    let value = ns / scale;
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

/// As in `1 host` or `2 hosts`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Numbers with their runs joined up, as in `0-3,8`.
pub(crate) fn runs(numbers: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_three_digits_where_rounding_carries() {
        let shown = [87.0, 999.4, 999.6, 9_996.0, 12_540.0, 2.5e12].map(time);
        assert_eq!(shown, ["87.0 ns", "999 ns", "1.00 us", "10.0 us", "12.5 us", "2500 s"]);
    }

    #[test]
    fn only_rising_neighbours_make_a_run() {
        assert_eq!(runs(&[0, 1, 2, 8, 5, 4, 5]), "0-2,8,5,4-5");
    }
}
