//! The manual's plots: latency and bandwidth over sizes for each link, and the speed-up of each application's rows.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::cases::{CLEAR_TCP, COLLECTIVES, KV, KV_TCP, PATTERNS, PERFTEST, TORCH, TORCH_TCP, size_label};
use super::contenders::{WEFTLINE, family_of};
use super::report::names;
use super::results::{Results, Role, Row};
use super::units::figure;

const PANEL: (u32, u32) = (440, 340);
const FONT: &str = "sans-serif";
const OURS: RGBColor = RGBColor(213, 64, 0);
const OTHERS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(200, 160, 0),
    RGBColor(110, 70, 160),
    RGBColor(120, 80, 40),
];

struct Line {
    name: String,
    style: ShapeStyle,
    /// The logarithm of the size, and the figure.
    points: Vec<(i32, f64)>,
}

/// A panel's title, and the links whose rows it has.
const APPLICATIONS: [(&str, &[&str]); 6] = [
    ("PyTorch on one host, against Gloo", &[TORCH]),
    ("PyTorch between hosts, against Gloo", &[TORCH_TCP]),
    ("MPI patterns, against the same MPI", &[PATTERNS]),
    ("Collectives from C, against the best MPI", &[COLLECTIVES]),
    ("ucx_perftest, against UCX", &[PERFTEST]),
    ("KV caches, against NIXL and Mooncake", &[KV, KV_TCP]),
];

pub fn draw_applications(results: &Results, file: &Path) -> Result<()> {
    let page = SVGBackend::new(file, (3 * PANEL.0, 1060)).into_drawing_area();
    page.fill(&WHITE)?;
    let (upper, lower) = page.split_vertically(660);
    let areas = [upper, lower].into_iter().flat_map(|half| half.split_evenly((1, 3)));
    areas.zip(APPLICATIONS).try_for_each(|(area, (title, links))| speed_ups(&area, title, results, links))?;
    Ok(page.present()?)
}

/// A line for each row that has a peer, with a dot for each of our contenders.
fn speed_ups(
    area: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    results: &Results,
    links: &[&str],
) -> Result<()> {
    let speed = |row: &Row, name: &str| Some(row.speed(row.best_peer(row.named(name)?, family_of(name))?.1));
    let ours = names(results, links[0], |role| role == Role::Ours);
    let rows = results.rows.iter().filter(|row| links.contains(&&*row.case.link));
    let rows = Vec::from_iter(rows.filter(|row| ours.iter().any(|name| speed(row, name).is_some())).rev());
    let dots =
        |name: &str| Vec::from_iter((1..).zip(&rows).filter_map(|(at, row)| Some((at, speed(row, name)?))));
    let line = |(name, colour): (&&str, &RGBColor)| Line {
        name: name.to_string(),
        style: colour.filled(),
        points: dots(name),
    };
    let mut lines = Vec::from_iter(ours.iter().zip([OURS].iter().chain(&OTHERS)).map(line));
    lines.retain(|line| !line.points.is_empty());
    let speeds = || lines.iter().flat_map(|line| &line.points).map(|point| point.1);
    let span = speeds().fold(0.5, f64::min) / 1.2..speeds().fold(2.0, f64::max) * 1.2;
    // The legend gets empty rows, so that it hides no dot.
    let (last, legend_rows) = (rows.len() as i32, if lines.len() > 1 { lines.len() as i32 } else { 0 });
    let top = last + legend_rows + 1;
    let ticks = [0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0]
        .into_iter()
        .filter(|tick| span.contains(tick))
        .collect();
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 17))
        .margin(12)
        .x_label_area_size(24)
        .y_label_area_size(160)
        .build_cartesian_2d(
            span.log_scale().with_key_points(ticks),
            (0..top).with_key_points((1..=last).collect()),
        )?;
    let label = |&at: &i32| {
        let case = &rows[at as usize - 1].case;
        if links.len() > 1 { format!("{}: {case}", case.link) } else { case.to_string() }
    };
    let mut mesh = chart.configure_mesh();
    mesh.bold_line_style(BLACK.mix(0.08)).label_style((FONT, 13));
    mesh.x_label_formatter(&|ratio| format!("{ratio}×")).y_label_formatter(&label).draw()?;
    chart.draw_series(LineSeries::new([(1.0, 0), (1.0, top)], BLACK))?;
    for Line { name, style, points } in &lines {
        let series =
            chart.draw_series(points.iter().map(|&(at, speed)| Circle::new((speed, at), 4, *style)))?;
        series.label(name).legend(|(x, y)| Circle::new((x + 8, y), 4, *style));
    }
    if lines.len() > 1 {
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperRight)
            .label_font((FONT, 12))
            .background_style(WHITE.mix(0.8))
            .draw()?;
    }
    Ok(())
}

pub fn draw_sizes(results: &Results, file: &Path) -> Result<()> {
    let links = ["shm", "tcp", CLEAR_TCP, "udp"];
    let page = SVGBackend::new(file, (3 * PANEL.0, links.len() as u32 * PANEL.1)).into_drawing_area();
    page.fill(&WHITE)?;
    for (link, panels) in links.iter().zip(page.split_evenly((links.len(), 3)).chunks(3)) {
        let latency = contender_lines(results, link, "latency");
        panel(&panels[0], &format!("{link}: one-way latency"), &latency, &|ns| tick(*ns, "ns"), None)?;
        let bandwidth = contender_lines(results, link, "bandwidth");
        panel(
            &panels[1],
            &format!("{link}: bandwidth"),
            &bandwidth,
            &|mb| tick(*mb, "MB/s"),
            Some(SeriesLabelPosition::LowerRight),
        )?;
        let title = format!("{link}: Weftline's speed over the best peer's");
        panel(
            &panels[2],
            &title,
            &speed_lines(results, link),
            &|ratio| format!("{ratio}×"),
            Some(SeriesLabelPosition::UpperRight),
        )?;
    }
    Ok(page.present()?)
}

/// A round figure without its trailing zeros.
fn tick(value: f64, unit: &str) -> String {
    let text = figure(value, unit);
    let (number, unit) = text.split_once(' ').unwrap_or((&text, ""));
    format!("{} {unit}", number.parse().unwrap_or(value))
}

fn points(results: &Results, link: &str, test: &str, value: impl Fn(&Row) -> Option<f64>) -> Vec<(i32, f64)> {
    let rows = results.rows_of(link).filter(|row| row.case.test == test);
    rows.filter_map(|row| Some((row.case.size.ilog2() as i32, value(row)?))).collect()
}

fn contender_lines(results: &Results, link: &str, test: &str) -> Vec<Line> {
    let line = |name: &str, style, value: &dyn Fn(&Row) -> Option<f64>| Line {
        name: name.into(),
        style,
        points: points(results, link, test, value),
    };
    let names = names(results, link, |role| matches!(role, Role::Ours | Role::Peer));
    let is_drawn = |name: &str| !points(results, link, test, |row| row.named(name)?.median()).is_empty();
    let others = names.iter().filter(|name| **name != WEFTLINE && is_drawn(name)).zip(OTHERS.iter().cycle());
    let mut lines: Vec<_> = others
        .map(|(name, colour)| line(name, colour.stroke_width(1), &|row| row.named(name)?.median()))
        .collect();
    lines.push(line("plain loop", BLACK.mix(0.3).stroke_width(4), &|row| {
        row.with_role(Role::Baseline).next()?.median()
    }));
    lines.push(line(WEFTLINE, OURS.stroke_width(2), &|row| row.named(WEFTLINE)?.median()));
    lines.retain(|line| !line.points.is_empty());
    lines
}

fn speed_lines(results: &Results, link: &str) -> Vec<Line> {
    let speed = |row: &Row| Some(row.speed(row.best_peer(row.named(WEFTLINE)?, "")?.1));
    let line =
        |test: &str, style| Line { name: test.into(), style, points: points(results, link, test, speed) };
    let parity = points(results, link, "latency", |_| Some(1.0));
    vec![
        Line { name: "best peer".into(), style: BLACK.stroke_width(1), points: parity },
        line("latency", OTHERS[0].stroke_width(2)),
        line("bandwidth", OURS.stroke_width(2)),
    ]
}

/// The span of the figures with some room, and round values inside it.
fn scale(lines: &[Line]) -> Option<(Range<f64>, Vec<f64>)> {
    let values = || lines.iter().flat_map(|line| &line.points).map(|point| point.1);
    let span = values().reduce(f64::min)? / 1.5..values().reduce(f64::max)? * 2.0;
    let steps: &[f64] = if span.end / span.start < 1e3 { &[1.0, 2.0, 5.0] } else { &[1.0] };
    let round =
        (-2..12).flat_map(|power| steps.iter().map(move |step| step * 10_f64.powi(power + 2) / 100.0));
    Some((span.clone(), round.filter(|value| span.contains(value)).collect()))
}

fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    lines: &[Line],
    label: &dyn Fn(&f64) -> String,
    legend: Option<SeriesLabelPosition>,
) -> Result<()> {
    let Some((span, ticks)) = scale(lines) else { return Ok(()) };
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 19))
        .margin(12)
        .margin_right(24)
        .x_label_area_size(24)
        .y_label_area_size(64)
        .build_cartesian_2d(
            (0..26).with_key_points(vec![0, 3, 6, 10, 13, 16, 20, 23, 26]),
            span.log_scale().with_key_points(ticks),
        )?;
    chart
        .configure_mesh()
        .bold_line_style(BLACK.mix(0.08))
        .label_style((FONT, 14))
        .x_label_formatter(&|power| size_label(1_usize << power))
        .y_label_formatter(label)
        .draw()?;
    for Line { name, style, points } in lines {
        // A contender that skips sizes gets no line through the gaps.
        let line = if points.len() > 3 { points.clone() } else { Vec::new() };
        let series = chart.draw_series(LineSeries::new(line, *style))?;
        series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], *style));
        let radius = if points.len() > 3 { 2 } else { 4 };
        chart.draw_series(points.iter().map(|&point| Circle::new(point, radius, style.filled())))?;
    }
    if let Some(position) = legend {
        chart
            .configure_series_labels()
            .position(position)
            .label_font((FONT, 12))
            .background_style(WHITE.mix(0.8))
            .draw()?;
    }
    Ok(())
}
