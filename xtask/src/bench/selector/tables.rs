//! The parts of the selector's report, as Markdown.

use std::iter;

use super::field::{Entrant, Field, Planning, median};
use crate::bench::report::{Row, factor, microseconds, table};

/// The most that the automatic choice may take, over the best forced template.
const CHOICE_TARGET: f64 = 1.15;
const PLAN_TARGET_MS: f64 = 100.0;

type Layout<'a> = (&'a str, Vec<Field>);

pub(super) fn times(layout: &str, fields: &[Field]) -> String {
    let cell = |it: &Entrant| format!("{} ({})", microseconds(it.time()), factor(it.bias()));
    let row = |name: &str, cell: &dyn Fn(&Field) -> String| -> Row {
        iter::once(name.to_owned()).chain(fields.iter().map(cell)).collect()
    };
    let header = row("µs (simulated over measured)", &|field| field.size.to_string());
    let forced = fields[0].forced.iter().enumerate();
    let forced = forced.map(|(index, it)| row(&it.name, &|field| cell(&field.forced[index])));
    let rows = iter::once(row("**automatic**", &|field| cell(&field.automatic))).chain(forced);
    section(&format!("All-reduce, {layout}: median times"), header, rows)
}

pub(super) fn choices(layouts: &[Layout<'_>]) -> String {
    let row = |layout: &str, field: &Field| {
        let (best, ratio) = field.best();
        vec![
            layout.to_owned(),
            field.size.to_string(),
            field.automatic.label.clone(),
            best.label.clone(),
            factor(ratio),
            met(ratio <= CHOICE_TARGET),
        ]
    };
    let target = format!("Within {}", factor(CHOICE_TARGET));
    let header = ["Layout", "Size", "Choice", "Best forced", "Ratio", &target].map(String::from);
    let rows = layouts.iter().flat_map(|(name, fields)| fields.iter().map(|it| row(name, it)));
    section("The choice's time over the best template's: median of paired rounds", header, rows)
}

pub(super) fn simulator(layouts: &[Layout<'_>]) -> String {
    let error = |it: &Entrant| it.bias().max(it.bias().recip());
    let row = |(layout, fields): &Layout<'_>| {
        let all = || fields.iter().flat_map(|field| field.forced.iter().map(|it| (field.size, it)));
        let (size, worst) = all().max_by(|a, b| error(a.1).total_cmp(&error(b.1)))?;
        Some(vec![
            layout.to_string(),
            factor(median(all().map(|(_, it)| it.bias()))),
            factor(median(all().map(|(_, it)| error(it)))),
            factor(error(worst)),
            format!("{} at {size}", worst.name),
        ])
    };
    let header = ["Layout", "Simulated over measured", "Off by: median", "Worst", "Where"];
    let rows = layouts.iter().filter_map(row);
    section("The simulator, over all templates and sizes", header.map(String::from), rows)
}

pub(super) fn plans(hosts: &str, plans: &[Planning]) -> String {
    let row = |plan: &Planning| {
        vec![
            plan.collective.clone(),
            if plan.size.0 > 0 { plan.size.to_string() } else { String::new() },
            plan.label.clone(),
            format!("{:.1}", plan.milliseconds),
            met(plan.milliseconds < PLAN_TARGET_MS),
        ]
    };
    let target = format!("Under {PLAN_TARGET_MS} ms");
    let header = ["Collective", "Size", "Choice", "ms", &target].map(String::from);
    let title = format!("Selecting and lowering rank 0's plan on hosts {hosts}");
    section(&title, header, plans.iter().map(row))
}

fn section(title: &str, header: impl Into<Row>, rows: impl Iterator<Item = Row>) -> String {
    let rows: Vec<_> = iter::once(header.into()).chain(rows).collect();
    format!("\n### {title}\n\n{}", table(&rows))
}

fn met(is_met: bool) -> String {
    if is_met { "yes" } else { "**no**" }.to_owned()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::bench::size::Size;

    #[test]
    fn the_report_shows_times_and_which_targets_are_met() {
        let output = "8,auto,mesh,1,2.2\n8,mesh,mesh,1,2\n8,ring,ring,5,4\n\
                      64,auto,mesh,2,8\n64,mesh,mesh,2,8\n64,ring,ring,6,4\n";
        let fields = [8, 64].map(|size| Field::parse(Size(size), output).unwrap());
        let layouts = [("2 ranks", Vec::from(fields))];
        let planned = Planning::parse("all_reduce,8,nhr,2.5\nscan,1024,ring,250\n").unwrap();
        let parts = [
            times("2 ranks", &layouts[0].1),
            choices(&layouts),
            simulator(&layouts),
            plans("8x8", &planned),
        ];
        expect![[r#"

            ### All-reduce, 2 ranks: median times

            | µs (simulated over measured) |          8 B |         64 B |
            | ---------------------------- | -----------: | -----------: |
            | **automatic**                | 2.20 (0.45×) | 8.00 (0.25×) |
            | mesh                         | 2.00 (0.50×) | 8.00 (0.25×) |
            | ring                         | 4.00 (1.25×) | 4.00 (1.50×) |

            ### The choice's time over the best template's: median of paired rounds

            | Layout  | Size | Choice | Best forced | Ratio | Within 1.15× |
            | ------- | ---: | -----: | ----------: | ----: | -----------: |
            | 2 ranks |  8 B |   mesh |        mesh | 1.10× |          yes |
            | 2 ranks | 64 B |   mesh |        ring | 2.00× |       **no** |

            ### The simulator, over all templates and sizes

            | Layout  | Simulated over measured | Off by: median | Worst |        Where |
            | ------- | ----------------------: | -------------: | ----: | -----------: |
            | 2 ranks |                   0.88× |          1.75× | 4.00× | mesh at 64 B |

            ### Selecting and lowering rank 0's plan on hosts 8x8

            | Collective |  Size | Choice |    ms | Under 100 ms |
            | ---------- | ----: | -----: | ----: | -----------: |
            | all_reduce |   8 B |    nhr |   2.5 |          yes |
            | scan       | 1 KiB |   ring | 250.0 |       **no** |
        "#]]
        .assert_eq(&parts.concat());
    }
}
