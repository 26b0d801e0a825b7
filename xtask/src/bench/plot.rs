//! The results as a picture: the first case in full, and below it each case's speed-up at each size.

use std::time::Duration;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::size::Size;
use super::standings::{Curve, Rounds, Standings, fastest};

const WIDTH: u32 = 1000;
const ROW_HEIGHT: u32 = 290;
const CASE_HEIGHT: u32 = 22;
const FONT: &str = "sans-serif";

// Warm colours for us, cool ones for the peers.
const OURS: [RGBColor; 2] = [RGBColor(213, 94, 0), RGBColor(100, 40, 0)];
const PEERS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(86, 180, 233), RGBColor(0, 158, 115), RGBColor(130, 100, 200)];
const FLOOR: RGBColor = RGBColor(150, 150, 150);
const GRID: RGBColor = RGBColor(232, 232, 232);

const SPEED_UP: Axis = Axis {
    title: "fastest peer ÷ rankwise",
    base: 2.0,
    label: |ratio| format!("{ratio}×"),
    headroom: 1,
    mark: Some(1.0),
};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct Line {
    label: String,
    colour: RGBColor,
    curve: Curve,
}

/// Returns an SVG document.
pub(super) fn draw(standings: &[Standings<'_>]) -> Result<String> {
    let cases: Vec<_> = standings.chunk_by(|a, b| a.race.case.name == b.race.case.name).collect();
    let mut svg = String::new();
    {
        let size = (WIDTH, ROW_HEIGHT + CASE_HEIGHT * (cases.len() as u32 + 4));
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (top, bottom) = page.split_vertically(ROW_HEIGHT);
        let title = (FONT, 20, FontStyle::Bold);
        if let Some(races) = cases.first() {
            let row = top.margin(12, 0, 0, 0).titled(races[0].race.case.title, title)?;
            let (left, right) = row.split_horizontally(WIDTH / 2);
            draw_times(&left, &races[0])?;
            draw_speed_ups(&right, races)?;
        }
        draw_cells(&bottom.margin(12, 0, 0, 0).titled("Every case, a dot a size", title)?, &cases)?;
        page.present()?;
    }
    Ok(svg)
}

fn draw_times(area: &Area<'_>, standings: &Standings<'_>) -> Result<()> {
    let line = |label: &str, colour, curve| Line { label: label.into(), colour, curve };
    let best = |entry| fastest([entry], Rounds::best);
    let peers = standings.peers.iter().zip(PEERS.into_iter().cycle());
    let mut lines = vec![line(standings.ours.name, OURS[0], best(&standings.ours))];
    lines.extend(peers.map(|(peer, colour)| line(peer.name, colour, best(peer))));
    lines.push(line("Hand-written floor", FLOOR, fastest(&standings.floors, Rounds::best)));
    let title = &format!("time a call, buffers {}", standings.race.buffers);
    draw_panel(area, &lines, &Axis { title, base: 10.0, label: duration, headroom: 0, mark: None })
}

fn draw_speed_ups(area: &Area<'_>, races: &[Standings<'_>]) -> Result<()> {
    let line = |(standings, colour): (&Standings<'_>, _)| Line {
        label: format!("Buffers {}", standings.race.buffers),
        colour,
        curve: standings.speed_up(Rounds::best),
    };
    let lines: Vec<_> = races.iter().zip(OURS).map(line).collect();
    draw_panel(area, &lines, &SPEED_UP)
}

fn draw_cells(area: &Area<'_>, cases: &[&[Standings<'_>]]) -> Result<()> {
    let mut dots = Vec::new();
    for (row, races) in cases.iter().enumerate() {
        for standings in *races {
            let kind = standings.race.buffers as usize;
            let height = -(row as f64) + [0.14, -0.14][kind];
            let ratios = standings.speed_up(Rounds::best).into_values();
            dots.extend(ratios.map(|ratio| ((ratio, height), OURS[kind])));
        }
    }
    let ticks = SPEED_UP.ticks(dots.iter().map(|((ratio, _), _)| *ratio));
    let title_at = |height: &f64| {
        let races = cases.get(-height as usize).filter(|_| height.fract() == 0.0);
        races.map_or("", |it| it[0].race.case.title).to_owned()
    };
    let heights = 0.5 - cases.len() as f64..0.5;
    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .margin_right(30)
        .x_label_area_size(40)
        .y_label_area_size(430)
        .build_cartesian_2d(
            (ticks[0] * 0.9..ticks[ticks.len() - 2]).log_scale().with_key_points(ticks),
            heights.clone(),
        )?;
    chart
        .configure_mesh()
        .bold_line_style(GRID)
        .label_style((FONT, 14))
        .x_label_formatter(&|&ratio| (SPEED_UP.label)(ratio))
        .y_labels(cases.len() + 1)
        .y_label_formatter(&title_at)
        .x_desc(SPEED_UP.title)
        .draw()?;
    chart.draw_series(LineSeries::new([(1.0, heights.start), (1.0, heights.end)], BLACK))?;
    chart.draw_series(dots.into_iter().map(|(at, colour)| Circle::new(at, 3, colour.filled())))?;
    Ok(())
}

fn duration(microseconds: f64) -> String {
    format!("{:?}", Duration::from_secs_f64(microseconds / 1e6))
}

/// A logarithmic y axis.
struct Axis<'a> {
    title: &'a str,
    /// There is a tick at each power of this.
    base: f64,
    label: fn(f64) -> String,
    /// Further ticks at the top, to keep the legend off the lines.
    headroom: i32,
    /// A level that is always in view, and ruled.
    mark: Option<f64>,
}

impl Axis<'_> {
    /// At least two ticks, which enclose the values.
    fn ticks(&self, values: impl Iterator<Item = f64>) -> Vec<f64> {
        let powers = values.chain(self.mark).map(|value| value.log(self.base).floor() as i32);
        let (low, high) = powers.fold((i32::MAX, i32::MIN), |(a, b), it| (a.min(it), b.max(it)));
        (low..=high + 1 + self.headroom).map(|power| self.base.powi(power)).collect()
    }
}

/// The last size, and those before it whose labels have room on a logarithmic axis.
fn spaced(mut sizes: Vec<f64>) -> Vec<f64> {
    let least_step = (sizes[sizes.len() - 1] / sizes[0]).powf(1.0 / 7.0);
    sizes.reverse();
    sizes.dedup_by(|size, kept| *kept / *size < least_step);
    sizes
}

fn draw_panel(area: &Area<'_>, lines: &[Line], axis: &Axis<'_>) -> Result<()> {
    let lines: Vec<_> = lines.iter().filter(|line| !line.curve.is_empty()).collect();
    let Some(first) = lines.first() else { return Ok(()) };
    let sizes: Vec<_> = first.curve.keys().map(|size| size.0 as f64).collect();
    let (left, right) = (sizes[0] / 2.0, sizes[sizes.len() - 1] * 2.0);
    let ticks = axis.ticks(lines.iter().flat_map(|line| line.curve.values().copied()));
    let (bottom, top) = (ticks[0], ticks[ticks.len() - 1]);

    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .margin_right(20)
        .x_label_area_size(24)
        .y_label_area_size(72)
        .build_cartesian_2d(
            (left..right).log_scale().with_key_points(spaced(sizes)),
            (bottom..top).log_scale().with_key_points(ticks),
        )?;
    chart
        .configure_mesh()
        .bold_line_style(GRID)
        .label_style((FONT, 14))
        .x_label_formatter(&|&bytes| Size(bytes as u64).to_string())
        .y_label_formatter(&|&value| (axis.label)(value))
        .y_desc(axis.title)
        .draw()?;
    if let Some(mark) = axis.mark {
        chart.draw_series(LineSeries::new([(left, mark), (right, mark)], BLACK))?;
    }
    for line in lines {
        let style = line.colour.filled().stroke_width(2);
        let points = line.curve.iter().map(|(size, &value)| (size.0 as f64, value));
        chart
            .draw_series(LineSeries::new(points, style).point_size(3))?
            .label(&line.label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 14)).draw()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::standings::tests::sample;

    #[test]
    fn ticks_enclose_the_values_and_the_mark() {
        let axis = Axis { title: "", base: 2.0, label: duration, headroom: 0, mark: None };
        assert_eq!(axis.ticks([3.0].into_iter()), [2.0, 4.0]);
        let axis = Axis { mark: Some(1.0), ..axis };
        assert_eq!(axis.ticks([3.0, 5.0].into_iter()), [1.0, 2.0, 4.0, 8.0]);
        assert_eq!(axis.ticks([0.3].into_iter()), [0.25, 0.5, 1.0, 2.0]);
    }

    #[test]
    fn crowded_sizes_lose_their_labels() {
        assert_eq!(spaced(vec![1.0, 1e3, 5e6, 1e7]), [1e7, 1e3, 1.0]);
        assert_eq!(spaced(vec![8.0]), [8.0]);
    }

    #[test]
    fn the_plot_names_its_contenders_and_sizes() {
        let (race, results) = sample();
        let svg = draw(&[Standings::of(&race, &results)]).unwrap();
        for text in
            [race.case.title, race.case.peers[1].name, "Hand-written floor", "16 MiB", "8×", "10ms"]
        {
            assert!(svg.contains(text), "{text}");
        }
    }
}
