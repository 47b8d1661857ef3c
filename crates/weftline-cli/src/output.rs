//! Writes tables and JSON to stdout.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, ContentArrangement, Table, presets};
use serde::Serialize;

/// The reader closed the pipe, as `head` does. That is no failure.
#[derive(Debug)]
pub struct ReaderGone;

impl Display for ReaderGone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stdout is closed")
    }
}

/// Prints a line. Unlike `println!`, it does not panic.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(error).context(ReaderGone),
        outcome => outcome.context("cannot write to stdout"),
    }
}

/// Another process's text, with no character that a terminal would act on.
pub fn plain(text: &str) -> String {
    weftline_trace::printable(text.as_bytes())
}

/// One item of a list, ending in a newline. Only a terminal's lines are broken, so that scripts can search the rest.
pub fn wrapped(item: &str) -> String {
    let width = Table::new().width().filter(|&width| width > 0).map_or(usize::MAX, usize::from);
    textwrap::fill(item, textwrap::Options::new(width).initial_indent("- ").subsequent_indent("  ")) + "\n"
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Plain columns that fit the terminal. Those numbered in `numeric` are set to the right.
pub fn table(headings: &[&str], numeric: &[usize], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    // A serial console, or a container's terminal, may say that it has no columns.
    if table.width() != Some(0) {
        table.set_content_arrangement(ContentArrangement::Dynamic);
    }
    table.set_header(headings.iter().map(|heading| heading.to_uppercase())).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
        if numeric.contains(&column.index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Three figures, in the greatest of `units` that fits. Each is `step` times the last.
fn rounded(value: u64, step: f64, units: &[&str]) -> String {
    let power = (1..units.len()).take_while(|&power| value as f64 >= step.powi(power as i32)).count();
    let scaled = value as f64 / step.powi(power as i32);
    let decimals =
        if scaled.fract() == 0.0 { 0 } else { usize::from(scaled < 100.0) + usize::from(scaled < 10.0) };
    format!("{scaled:.decimals$} {}", units[power])
}

pub fn duration(ns: u64) -> String {
    rounded(ns, 1000.0, &["ns", "µs", "ms", "s"])
}

pub fn size(bytes: u64) -> String {
    rounded(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

#[test]
fn quantities_have_three_figures() {
    assert_eq!(
        [0, 999, 1234, 56_780_000, 4_000_000_000_000].map(duration).join(","),
        "0 ns,999 ns,1.23 µs,56.8 ms,4000 s"
    );
    assert_eq!([1023, 1024, 3 << 19].map(size).join(","), "1023 B,1 KiB,1.50 MiB");
}
