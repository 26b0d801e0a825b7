//! Runs the simulations, on all cores.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rankwise::schedule::{Simulation, Volume};
use rankwise::{Candidate, Selector};
use rayon::prelude::*;

use crate::output;
use crate::scenario::Scenario;

/// A column for each size, from the smallest up.
pub(super) struct Forecast {
    pub(super) columns: Vec<Column>,
}

pub(super) struct Column {
    pub(super) bytes: usize,
    /// One for each template that can do the call, with the selector's choice first.
    cells: Vec<Cell>,
}

pub(super) struct Cell {
    pub(super) candidate: Candidate,
    /// `None` if the template is too large to simulate.
    simulated_ns: Option<f64>,
}

impl Forecast {
    pub(super) fn new(
        scenario: &Scenario,
        selector: &Selector,
        volumes: &[Volume],
    ) -> Result<Self> {
        let bar = output::progress("choosing levels", volumes.len());
        let columns = volumes.par_iter().map(|&volume| Column::priced(scenario, selector, volume));
        let mut columns: Vec<_> = columns.inspect(|_| bar.inc(1)).collect::<Result<_>>()?;
        drop(bar);

        // Lowering costs the most, and holds for all sizes at which a template has the same levels.
        let mut by_label = BTreeMap::<_, Vec<_>>::new();
        for (column, &volume) in columns.iter_mut().zip(volumes) {
            for cell in &mut column.cells {
                by_label.entry(cell.candidate.label.clone()).or_default().push((cell, volume));
            }
        }
        let bar = output::progress("simulating", by_label.values().map(Vec::len).sum());
        by_label.into_par_iter().try_for_each(|(label, cells)| -> Result<()> {
            let (first, volume) = &cells[0];
            let task = selector.task(&scenario.query(*volume));
            let simulation = Simulation::new(selector.model(), &*first.candidate.template, task)
                .with_context(|| format!("{label} is flawed"))?;
            cells.into_par_iter().try_for_each(|(cell, volume)| {
                let time =
                    |it: &Simulation| it.time_ns(volume).context(format!("{label} deadlocks"));
                cell.simulated_ns = simulation.as_ref().map(time).transpose()?;
                bar.inc(1);
                Ok(())
            })
        })?;
        Ok(Self { columns })
    }

    /// The templates' names, from the fastest at the largest size to the slowest.
    pub(super) fn templates(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for column in self.columns.iter().rev() {
            for name in column.ranking().into_iter().map(Cell::template) {
                if !names.contains(&name) {
                    names.push(name);
                }
            }
        }
        names
    }

    pub(super) fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.columns.iter().flat_map(|column| &column.cells)
    }
}

impl Column {
    /// The candidates for a call, with nothing simulated yet.
    fn priced(scenario: &Scenario, selector: &Selector, volume: Volume) -> Result<Self> {
        let query = scenario.query(volume);
        // The choice stands for its template, since its levels may be forced.
        let choice = selector.select(&query)?;
        let mut others = selector.candidates(&query)?;
        others.retain(|other| other.template.name() != choice.template.name());
        let candidates = [choice].into_iter().chain(others);
        let cells = candidates.map(|candidate| Cell { candidate, simulated_ns: None }).collect();
        Ok(Self { bytes: scenario.bytes(volume), cells })
    }

    pub(super) fn cell(&self, template: &str) -> Option<&Cell> {
        self.cells.iter().find(|cell| cell.template() == template)
    }

    /// What a job would run.
    pub(super) fn choice(&self) -> &Cell {
        &self.cells[0]
    }

    pub(super) fn fastest(&self) -> &Cell {
        self.ranking()[0]
    }

    fn ranking(&self) -> Vec<&Cell> {
        let mut cells: Vec<_> = self.cells.iter().collect();
        // Whole nanoseconds, so that rounding doesn't unseat the selector's choice.
        cells.sort_by_key(|cell| cell.time_ns().round() as u128);
        cells
    }
}

impl Cell {
    pub(super) fn template(&self) -> &str {
        self.candidate.template.name()
    }

    pub(super) fn is_estimate(&self) -> bool {
        self.simulated_ns.is_none()
    }

    pub(super) fn time_ns(&self) -> f64 {
        self.simulated_ns.unwrap_or(self.candidate.time_ns)
    }
}
