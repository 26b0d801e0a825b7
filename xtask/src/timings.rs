//! Races between programs that time themselves, and print `name,time` for each figure.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use xshell::Cmd;

use crate::process;

const LIMIT: Duration = Duration::from_secs(300);

/// A table with a column for each of `commands`. A cell is the best of `rounds`, which are interleaved.
pub(crate) fn race<'a>(
    title: &str,
    columns: &[&str],
    rounds: usize,
    commands: impl Fn() -> Vec<Cmd<'a>>,
) -> Result<String> {
    let mut names = Vec::new();
    let mut best = BTreeMap::new();
    for _ in 0..rounds {
        for (column, command) in commands().into_iter().enumerate() {
            for line in process::read_within(LIMIT, command)?.lines() {
                let (name, time) = line.rsplit_once(',').with_context(|| format!("`{line}`"))?;
                if !names.iter().any(|known| known == name) {
                    names.push(name.to_owned());
                }
                let cell = best.entry((name.to_owned(), column)).or_insert(f64::INFINITY);
                *cell = cell.min(time.parse()?);
            }
        }
    }
    let rules = "---:|".repeat(columns.len());
    let mut table = format!("| {title} | {} |\n|---|{rules}\n", columns.join(" | "));
    for name in names {
        let cell = |column| best.get(&(name.clone(), column)).map(|time| format!("{time:.3}"));
        let cells = Vec::from_iter((0..columns.len()).map(|it| cell(it).unwrap_or_default()));
        table += &format!("| {name} | {} |\n", cells.join(" | "));
    }
    Ok(table)
}
