//! What `contender templates` and `contender plans` print, and what follows from it.

use anyhow::{Context, Result, bail};

use crate::bench::size::Size;

/// All entrants at one size on one layout.
pub(super) struct Field {
    pub size: Size,
    pub automatic: Entrant,
    /// At least one.
    pub forced: Vec<Entrant>,
}

/// Times are in microseconds.
pub(super) struct Entrant {
    pub name: String,
    /// What ran, with its levels.
    pub label: String,
    pub simulated: f64,
    pub rounds: Vec<f64>,
}

impl Field {
    /// Reads the lines `bytes,name,label,simulated,round,round…` of one size.
    pub(super) fn parse(size: Size, output: &str) -> Result<Self> {
        let start = format!("{},", size.0);
        let lines = output.lines().filter_map(|line| line.strip_prefix(&start));
        let mut forced = lines.map(Entrant::parse).collect::<Option<Vec<_>>>().unwrap_or_default();
        match &forced[..] {
            [first, _, ..] if first.name == "auto" => {
                Ok(Self { size, automatic: forced.remove(0), forced })
            }
            _ => bail!("no race at {size} in:\n{output}"),
        }
    }

    /// The template that beats the automatic choice by the most, and the choice's time over its.
    ///
    /// Times are compared within each round, so a drift of the machine's speed cancels.
    pub(super) fn best(&self) -> (&Entrant, f64) {
        let against = |rival: &Entrant| {
            median(self.automatic.rounds.iter().zip(&rival.rounds).map(|(ours, its)| ours / its))
        };
        let ratios = self.forced.iter().map(|rival| (rival, against(rival)));
        ratios.max_by(|a, b| a.1.total_cmp(&b.1)).expect("a field has a forced entrant")
    }
}

impl Entrant {
    fn parse(line: &str) -> Option<Self> {
        let mut cells = line.split(',');
        let (name, label) = (cells.next()?.to_owned(), cells.next()?.to_owned());
        let time = |cell: &str| cell.parse().ok().filter(|&it: &f64| it.is_finite() && it > 0.0);
        let simulated = time(cells.next()?)?;
        let rounds: Vec<_> = cells.map(time).collect::<Option<_>>()?;
        (!rounds.is_empty()).then_some(Self { name, label, simulated, rounds })
    }

    pub(super) fn time(&self) -> f64 {
        median(self.rounds.iter().copied())
    }

    /// The simulated time over the measured one.
    pub(super) fn bias(&self) -> f64 {
        self.simulated / self.time()
    }
}

/// The making of one plan.
pub(super) struct Planning {
    pub collective: String,
    pub size: Size,
    pub label: String,
    pub milliseconds: f64,
}

impl Planning {
    /// Reads lines of `collective,bytes,label,milliseconds`.
    pub(super) fn parse(output: &str) -> Result<Vec<Self>> {
        let line = |line: &str| {
            let [collective, size, label, time] = line.split(',').collect::<Vec<_>>()[..] else {
                return None;
            };
            let (size, milliseconds) = (Size(size.parse().ok()?), time.parse().ok()?);
            Some(Self { collective: collective.into(), size, label: label.into(), milliseconds })
        };
        let plans = output.lines().map(line).collect::<Option<Vec<_>>>();
        plans.filter(|it| !it.is_empty()).with_context(|| format!("no plans in:\n{output}"))
    }
}

pub(super) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_is_found_round_by_round() {
        // The machine is five times as fast from the middle of the second round on, which gives
        // the ring the lowest median.
        let output = "8,auto,mesh,1,10,10,2\n8,star,star,1,8,8,1.6\n8,ring,ring,1,15,3,3\n";
        let field = Field::parse(Size(8), output).unwrap();
        let (best, ratio) = field.best();
        assert_eq!((&*best.name, ratio), ("star", 1.25));
    }

    #[test]
    fn a_race_needs_the_choice_a_rival_and_their_times() {
        let parse = |lines: [&str; 2]| Field::parse(Size(8), &lines.join("\n"));
        let (automatic, ring) = ("8,auto,mesh,1,2", "8,ring,ring,1,2");
        assert!(parse([automatic, ring]).is_ok());
        assert!(parse([ring, ring]).is_err());
        for rival in ["", "80,ring,ring,1,2", "8,ring,ring,1", "8,ring,ring,1,0.000"] {
            assert!(parse([automatic, rival]).is_err(), "{rival}");
        }
    }
}
