//! The report as one page: markup and inline drawings, with no script and nothing to fetch.

use std::collections::BTreeMap;

use super::summary::{BINS, Histogram, RANGE_DEPTHS, Summary};
use super::tables::Table;
use super::waiting::{Account, COLUMNS};
use crate::output::{duration, size};

const WIDTH: f64 = 1000.0;
/// The timeline's width for names.
const LABELS: f64 = 200.0;
/// Past these, the matrix groups processes and the timeline leaves the rest out.
const MATRIX_SIDE: usize = 64;
const TIMELINE_ROWS: usize = 16;
/// The picture of waiting has every process in this height, and this many strengths of each colour.
const WAITING_HEIGHT: f64 = 512.0;
const SHADES: f32 = 4.0;

/// Text, made safe for an element or a quoted attribute.
fn escaped(text: &str) -> String {
    html_escape::encode_quoted_attribute(&weftline_trace::printable(text.as_bytes())).into()
}

/// At most `letters` of it.
fn shortened(text: &str, letters: usize) -> String {
    match text.char_indices().nth(letters) {
        Some(_) => text.chars().take(letters.saturating_sub(1)).chain(['…']).collect(),
        None => text.into(),
    }
}

/// A drawing under way. Every text passes through it, and is escaped.
#[derive(Default)]
struct Drawing(String);

impl Drawing {
    fn rectangle(&mut self, class: &str, [x, y, width, height]: [f64; 4], strength: f64, tip: &str) {
        self.0 += &format!(
            r#"<rect class="{class}" x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill-opacity="{strength:.2}">"#
        );
        self.0 += &format!("<title>{}</title></rect>", escaped(tip));
    }

    fn text(&mut self, class: &str, [x, y]: [f64; 2], text: &str) {
        self.0 += &format!(r#"<text class="{class}" x="{x:.1}" y="{y:.1}">{}</text>"#, escaped(text));
    }

    /// Times along the top, from the names to the right edge.
    fn time_axis(&mut self, length_ns: u64) {
        for tick in 0..=4 {
            let x = LABELS + (WIDTH - LABELS) * tick as f64 / 4.0;
            self.text(if tick == 4 { "end" } else { "middle" }, [x, 13.0], &duration(length_ns / 4 * tick));
        }
    }

    fn figure(self, title: &str, caption: &str, [width, height]: [f64; 2]) -> String {
        let svg = format!(
            r#"<svg role="img" aria-label="{title}" width="{width}" viewBox="0 0 {width} {height}">"#
        );
        format!("<section><h2>{title}</h2><p>{caption}</p>{svg}{}</svg></section>", self.0)
    }
}

pub fn page(
    name: &str,
    (headline, findings): (&str, &[String]),
    summary: &Summary,
    accounts: &[Account],
    tables: &[Table],
) -> String {
    let (name, style) = (escaped(name), include_str!("page.css"));
    let warnings = summary.warnings.iter().map(|text| format!(r#"<p class="warning">{}</p>"#, escaped(text)));
    let drawings = [
        timeline(summary),
        matrix(summary),
        histogram("Message sizes", "Messages from each size up to the next.", &summary.sizes, size),
        histogram(
            "Message times",
            "From a send's posting to its receive's end.",
            &summary.flights_ns,
            duration,
        ),
    ];
    let items: String = findings.iter().map(|text| format!("<li>{}</li>", escaped(text))).collect();
    let (causes, details) =
        tables.split_at(tables.iter().take_while(|table| table.explains_findings()).count());
    let opening = [format!(r#"<ul class="findings">{items}</ul>"#), waiting(summary, accounts)];
    let opening = warnings.chain(opening).chain(causes.iter().map(table));
    let body: String = opening.chain(drawings).chain(details.iter().map(table)).collect();
    format!(
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: Weftline report</title><style>{style}</style>
<header><h1>{name}</h1><p>{headline}</p></header><main>{body}</main></html>
"#
    )
}

fn table(table: &Table) -> String {
    let row = |tag: &str, cells: &mut dyn Iterator<Item = &str>| {
        let class = |column| if column < table.first_figure { "" } else { r#" class="figure""# };
        let cells = cells
            .enumerate()
            .map(|(column, cell)| format!("<{tag}{}>{}</{tag}>", class(column), escaped(cell)));
        format!("<tr>{}</tr>", cells.collect::<String>())
    };
    let head = row("th", &mut table.headings.iter().copied());
    let rows: String =
        table.rows.iter().map(|cells| row("td", &mut cells.iter().map(String::as_str))).collect();
    let more = if table.more > 0 { format!("<p>And {} more.</p>", table.more) } else { String::new() };
    format!("<section><h2>{}</h2><table>{head}{rows}</table>{more}</section>", table.title)
}

fn waiting(summary: &Summary, accounts: &[Account]) -> String {
    let Some(worst) = (0..accounts.len()).max_by_key(|&index| accounts[index].caused_ns) else {
        return String::new();
    };
    let (mut drawing, height) = (Drawing::default(), (WAITING_HEIGHT / accounts.len() as f64).min(22.0));
    let (width, rows_per_name) = ((WIDTH - LABELS) / COLUMNS as f64, (26.0 / height) as usize);
    // One path for each shade, since a rectangle for each cell of each rank would make a page of megabytes.
    let mut paths = BTreeMap::<_, String>::new();
    for (process, account) in accounts.iter().enumerate() {
        let (y, label) = (20.0 + height * process as f64, summary.label(Some(process)));
        let tip = format!(
            "{label} waited {}, and made others wait {}",
            duration(account.waited_ns),
            duration(account.caused_ns)
        );
        drawing.rectangle("row", [LABELS, y, WIDTH - LABELS, height], 1.0, &tip);
        if process == worst || (process % rows_per_name == 0 && process.abs_diff(worst) >= rows_per_name / 2)
        {
            drawing.text("end", [LABELS - 6.0, y + height / 2.0 + 4.0], &shortened(label, 30));
        }
        let shade = |&[waits, delays]: &[f32; 2]| {
            let (class, share) = if delays > waits { ("delays", delays) } else { ("waits", waits) };
            (class, (share * SHADES).round() as u8)
        };
        let (mut x, thickness) = (LABELS, if height > 6.0 { height - 2.0 } else { height });
        for run in account.picture.chunk_by(|one, next| shade(one) == shade(next)) {
            let length = width * run.len() as f64;
            if let shade @ (_, 1..) = shade(&run[0]) {
                *paths.entry(shade).or_default() +=
                    &format!("M{x} {y:.2}h{length}v{thickness:.2}h-{length}z");
            }
            x += length;
        }
    }
    for ((class, shade), path) in paths {
        let strength = f32::from(shade) / SHADES;
        drawing.0 += &format!(r#"<path class="{class} inside" fill-opacity="{strength}" d="{path}"/>"#);
    }
    drawing.time_axis(summary.length_ns);
    let caption =
        r#"<i class="waits"></i>waits for another <i class="delays"></i>is what the others wait for"#;
    drawing.figure("Who waits", caption, [WIDTH, 28.0 + height * accounts.len() as f64])
}

fn timeline(summary: &Summary) -> String {
    let (mut drawing, mut y, bin_ns) = (Drawing::default(), 20.0, summary.bin_ns());
    let bin_width = (WIDTH - LABELS) / BINS as f64;
    let x_of = |ns: f64| LABELS + ns / bin_ns as f64 * bin_width;
    let most_bytes =
        summary.processes.iter().flat_map(|process| &process.bytes_sent).copied().max().unwrap_or(0);
    for process in summary.processes.iter().take(TIMELINE_ROWS) {
        let depths = process.ranges.iter().map(|range| range.depth + 1).max().unwrap_or(0).min(RANGE_DEPTHS);
        let strip = y + 16.0 * depths as f64;
        drawing.rectangle("row", [0.0, y, WIDTH, strip - y + 36.0], 1.0, &process.label);
        drawing.text("", [6.0, y + 14.0], &shortened(&process.label, 30));
        for range in &process.ranges {
            let (x, top) = (x_of(range.begin_ns as f64), y + 16.0 * range.depth as f64);
            let width = x_of(range.took_ns as f64) - LABELS;
            let tip = format!("{}: {}", range.name, duration(range.took_ns));
            drawing.rectangle("range", [x, top, width, 15.0], 1.0, &tip);
            if width > 24.0 {
                drawing.text(
                    "inside",
                    [x + 3.0, top + 11.5],
                    &shortened(&range.name, (width / 7.0) as usize),
                );
            }
        }
        for (bin, (&calling, &bytes)) in process.calling_ns.iter().zip(&process.bytes_sent).enumerate() {
            let (x, share) = (LABELS + bin as f64 * bin_width, (calling as f64 / bin_ns as f64).min(1.0));
            let at = duration(bin as u64 * bin_ns);
            if calling > 0 {
                let tip = format!("{at}: {:.0}% in calls", 100.0 * share);
                drawing.rectangle("calls", [x, strip, bin_width, 10.0], 0.15 + 0.85 * share, &tip);
            }
            if bytes > 0 {
                let height = 1.0 + 23.0 * bytes as f64 / most_bytes as f64;
                let tip = format!("{at}: {} sent", size(bytes));
                drawing.rectangle("bytes", [x, strip + 36.0 - height, bin_width, height], 1.0, &tip);
            }
        }
        y = strip + 40.0;
    }
    drawing.time_axis(summary.length_ns);
    let mut caption = format!(
        r#"<i class="range"></i>ranges <i class="calls"></i>share of time in calls <i class="bytes"></i>bytes sent, up to {} in {}"#,
        size(most_bytes),
        duration(bin_ns)
    );
    if summary.processes.len() > TIMELINE_ROWS {
        caption += &format!(". These are the first {TIMELINE_ROWS} processes.");
    }
    drawing.figure("Timeline", &caption, [WIDTH, y])
}

fn matrix(summary: &Summary) -> String {
    let (count, mut cells) = (summary.processes.len(), BTreeMap::<_, u64>::new());
    let group = count.div_ceil(MATRIX_SIDE).max(1);
    for (way, links) in &summary.traffic {
        if let (Some(from), Some(to)) = way {
            let cell = cells.entry((from / group, to / group)).or_default();
            *cell = links.values().fold(*cell, |sum, traffic| sum.saturating_add(traffic.bytes()));
        }
    }
    let Some(&most) = cells.values().max() else { return String::new() };
    let (side, mut drawing) = (count.div_ceil(group), Drawing::default());
    let cell = ((WIDTH - LABELS - 30.0) / side as f64).min(68.0);
    let name = |index: usize| match group {
        1 => summary.label(Some(index)).to_owned(),
        _ => format!("processes {} to {}", index * group, count.min((index + 1) * group) - 1),
    };
    let (left, top) = (LABELS + 30.0, 20.0);
    drawing.rectangle("row", [left, top, cell * side as f64, cell * side as f64], 1.0, "no traffic");
    for index in 0..side {
        let (along, label) =
            ((index as f64 + 0.5) * cell, format!("{} · {index}", shortened(&name(index), 30)));
        drawing.text("end", [left - 6.0, top + along + 4.0], &label);
        if cell >= 20.0 || index % 4 == 0 {
            drawing.text("middle", [left + along, 13.0], &index.to_string());
        }
    }
    for (&(from, to), &bytes) in &cells {
        let (x, y) = (left + to as f64 * cell, top + from as f64 * cell);
        let (tip, share) =
            (format!("{} to {}: {}", name(from), name(to), size(bytes)), bytes as f64 / most.max(1) as f64);
        drawing.rectangle("bytes", [x, y, cell - 1.0, cell - 1.0], 0.1 + 0.65 * share, &tip);
        if cell > 55.0 {
            drawing.text("middle inside", [x + cell / 2.0, y + cell / 2.0 + 4.0], &size(bytes));
        }
    }
    let caption = format!("Bytes from each row to each column, up to {}.", size(most));
    drawing.figure("Traffic matrix", &caption, [left + cell * side as f64, top + cell * side as f64])
}

fn histogram(title: &str, caption: &str, histogram: &Histogram, unit: fn(u64) -> String) -> String {
    let (Some(&first), Some(&last)) = (histogram.0.keys().next(), histogram.0.keys().last()) else {
        return String::new();
    };
    let (most, mut drawing) =
        (histogram.0.values().map(|tally| tally.count).max().unwrap_or(1), Drawing::default());
    for bucket in first..=last {
        let (y, from) = (17.0 * f64::from(bucket - first), unit(Histogram::least_in(bucket)));
        drawing.text("end", [64.0, y + 12.0], &from);
        if let Some(tally) = histogram.0.get(&bucket) {
            let width = 1.0 + 320.0 * tally.count as f64 / most as f64;
            drawing.rectangle("bytes", [70.0, y, width, 15.0], 1.0, &format!("{} from {from}", tally.count));
            drawing.text("", [74.0 + width, y + 12.0], &tally.count.to_string());
        }
    }
    drawing.figure(title, caption, [470.0, 17.0 * f64::from(last - first + 1)])
}
