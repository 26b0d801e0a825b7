//! A forecast as tables.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::iter::once;

use super::forecast::{Cell, Column, Forecast};
use crate::output::Align::{Left, Right};
use crate::output::{self, Table};
use crate::size;

/// Further sizes go in another table, so that lines don't wrap.
const SIZES_ACROSS: usize = 10;

impl Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for columns in self.columns.chunks(SIZES_ACROSS) {
            writeln!(f, "{}\n", times(&self.templates(), columns))?;
        }
        writeln!(f, "* the fastest")?;
        let estimates = self.cells().filter(|cell| cell.is_estimate());
        let too_large: BTreeSet<_> = estimates.map(|cell| &*cell.candidate.label).collect();
        if !too_large.is_empty() {
            let labels = Vec::from_iter(too_large).join(", ");
            writeln!(f, "~ too large to simulate, so the selector's estimate: {labels}")?;
        }
        write!(f, "\n{}", winners(&self.columns))
    }
}

fn times(templates: &[&str], columns: &[Column]) -> Table {
    let sizes = columns.iter().map(|column| (size::show(column.bytes), Right));
    let mut table = Table::new(once(("template".into(), Left)).chain(sizes));
    for &template in templates {
        let entry = |column: &Column| match column.cell(template) {
            Some(cell) if template == column.fastest().template() => format!("*{}", time(cell)),
            Some(cell) => time(cell),
            None => "-".into(),
        };
        table.add(once(template.into()).chain(columns.iter().map(entry)));
    }
    table
}

/// The fastest template at each size and the selector's choice, both with their levels.
fn winners(columns: &[Column]) -> Table {
    let mut table = Table::new([
        ("size", Right),
        ("fastest", Left),
        ("time", Right),
        ("selector's choice", Left),
        ("time", Right),
    ]);
    for column in columns {
        let both = [column.fastest(), column.choice()];
        let cells = both.into_iter().flat_map(|cell| [cell.candidate.label.clone(), time(cell)]);
        table.add(once(size::show(column.bytes)).chain(cells));
    }
    table
}

fn time(cell: &Cell) -> String {
    format!("{}{}", if cell.is_estimate() { "~" } else { "" }, output::time(cell.time_ns()))
}
