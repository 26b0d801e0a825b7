//! A forecast as a chart, with both axes logarithmic.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::forecast::{Column, Forecast};
use crate::{output, size};

const CHART: (u32, u32) = (860, 600);
const LEGEND_WIDTH: u32 = 240;
const LEGEND_LINE: i32 = 22;
const FONT: (&str, u32) = ("sans-serif", 16);

/// Those of plotters have too few colours, or some too pale for a line.
const PALETTE: [u32; 14] = [
    0x0072b2, 0xe02020, 0x009e3c, 0x000000, 0xf59b00, 0x8e30c8, 0x20c8e0, 0x8c5020, 0xf060c0,
    0x909090, 0x90d020, 0x102070, 0x007878, 0xb8a8f0,
];

pub(super) fn draw(title: &str, forecast: &Forecast) -> Result<String> {
    let mut svg = String::new();
    let backend = SVGBackend::with_string(&mut svg, (CHART.0 + LEGEND_WIDTH, CHART.1));
    draw_on(backend.into_drawing_area(), title, forecast)?;
    Ok(svg)
}

fn draw_on(sheet: DrawingArea<SVGBackend, Shift>, title: &str, forecast: &Forecast) -> Result<()> {
    sheet.fill(&WHITE)?;
    let (left, legend) = sheet.split_horizontally(CHART.0);

    // The axes count powers of 2 and of 10, which puts their ticks on round sizes and times.
    let x = |column: &Column| (column.bytes.max(1) as f64).log2();
    let y = |time_ns: f64| time_ns.max(1.0).log10();
    let sizes = span(forecast.columns.iter().map(x));
    let times = span(forecast.cells().map(|cell| y(cell.time_ns())));
    let [size_ticks, time_ticks] = [&sizes, &times].map(|it| (it.end - it.start) as usize + 1);
    let mut chart = ChartBuilder::on(&left)
        .caption(title, (FONT.0, 22))
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(80)
        .build_cartesian_2d(sizes, times)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(FONT)
        .x_desc("size")
        .x_labels(size_ticks.min(10))
        .x_label_formatter(&|power| size::show(power.exp2().round() as usize))
        .y_desc("time")
        .y_labels(time_ticks)
        .y_label_formatter(&|&power| output::time(10_f64.powf(power)))
        .draw()?;

    for (index, template) in forecast.templates().into_iter().enumerate() {
        let cells = forecast.columns.iter().filter_map(|it| Some((x(it), it.cell(template)?)));
        let points = cells.clone().map(|(x, cell)| (x, y(cell.time_ns())));
        let stroke = colour(index).stroke_width(2);
        let dot = |estimate| if estimate { stroke } else { stroke.filled() };
        chart.draw_series(LineSeries::new(points.clone(), stroke))?;
        let estimates = cells.map(|(_, cell)| cell.is_estimate());
        let dots = points.zip(estimates.clone()).map(|(at, it)| Circle::new(at, 4, dot(it)));
        chart.draw_series(dots)?;

        let estimated = estimates.clone().any(|it| it);
        let name = if estimated { format!("{template} (estimated)") } else { template.into() };
        let entry = EmptyElement::at((0, 70 + LEGEND_LINE * index as i32))
            + PathElement::new([(0, 0), (24, 0)], stroke)
            + Circle::new((12, 0), 4, dot(estimated))
            + Text::new(name, (32, -6), FONT);
        legend.draw(&entry)?;
    }
    Ok(sheet.present()?)
}

/// The whole numbers around `values`, at least one apart.
fn span(values: impl Iterator<Item = f64>) -> Range<f64> {
    let (low, high) = values.fold((f64::MAX, 0.0), |(low, high), it| (it.min(low), it.max(high)));
    low.floor()..high.ceil().max(low.floor() + 1.0)
}

fn colour(index: usize) -> RGBColor {
    let [_, red, green, blue] = PALETTE[index % PALETTE.len()].to_be_bytes();
    RGBColor(red, green, blue)
}
