//! The results as Markdown, for the terminal and for the manual.

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};

use super::cases::{CLEAR_TCP, COLLECTIVES};
use super::contenders::{MPICH_ON_WEFTLINE, OPEN_MPI_ON_WEFTLINE, WEFTLINE, WEFTLINE_FROM_C, family_of};
use super::results::{Results, Role, Row, Series};
use super::targets;
use super::units::{figure, times};

fn table(headings: &[&str], numeric: &[usize], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(headings).add_rows(rows);
    for column in table.column_iter_mut().filter(|column| numeric.contains(&column.index)) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    format!("{table}\n")
}

/// Each target, met or missed.
pub fn target_table(results: &Results) -> String {
    let rows = targets::judge(results).into_iter().map(|verdict| {
        let outcome = if verdict.met { "met" } else { "**missed**" };
        vec![verdict.link, verdict.row, verdict.goal, verdict.aim, verdict.measured, outcome.into()]
    });
    table(&["link", "row", "target", "aim", "measured", ""], &[], rows)
}

/// A table for each link and each contender of ours: its figures beside the best peer's and the baseline.
pub fn figure_tables(results: &Results) -> String {
    let headings = ["row", "figure", "best peer", "its figure", "ratio", "baseline", "its figure", "ratio"];
    let mut text = String::new();
    for link in results.links() {
        for name in names(results, link, |role| role == Role::Ours) {
            let rows = results.rows_of(link).filter_map(|row| Some(line(row, row.named(name)?)));
            text += &format!("\n### {name} on {link}\n\n{}", table(&headings, &[1, 3, 4, 6, 7], rows));
        }
    }
    text
}

fn line(row: &Row, ours: &Series) -> Vec<String> {
    let mut own = median(row, Some(ours));
    if let Some(tail) = row.with_role(Role::Tail).next().filter(|_| ours.name == WEFTLINE && row.unit == "ns")
    {
        own += &format!(" (p99 {})", median(row, Some(tail)));
    }
    let is_ours = |(baseline, _): &(&Series, f64)| {
        (ours.name != WEFTLINE_FROM_C || row.case.link == COLLECTIVES)
            && family_of(&baseline.name) == family_of(&ours.name)
    };
    let beside =
        [row.best_peer(ours, family_of(&ours.name)), row.baseline(ours).filter(is_ours)].map(|other| {
            other
                .map(|(other, ratio)| [other.name.clone(), median(row, Some(other)), times(ratio)])
                .unwrap_or_default()
        });
    [vec![row.case.to_string(), own], beside.concat()].concat()
}

/// A table for each link, with every contender's median on the rows that `keep` chooses.
pub fn contender_tables(results: &Results, keep: fn(&Row) -> bool) -> String {
    let mut text = String::new();
    for link in results.links() {
        let names = names(results, link, |role| matches!(role, Role::Ours | Role::Peer));
        if !results.rows_of(link).any(keep) {
            continue;
        }
        let rows = results.rows_of(link).filter(|row| keep(row)).map(|row| {
            [row.case.to_string()]
                .into_iter()
                .chain(names.iter().map(|name| median(row, row.named(name))))
                .collect()
        });
        let numeric: Vec<_> = (1..=names.len()).collect();
        text += &format!("\n{}", table(&[&[link], &names[..]].concat(), &numeric, rows));
    }
    text
}

fn median(row: &Row, series: Option<&Series>) -> String {
    series.and_then(Series::median).map(|value| figure(value, &row.unit)).unwrap_or_default()
}

/// The contenders on a link, ours first.
pub fn names<'a>(results: &'a Results, link: &'a str, keep: fn(Role) -> bool) -> Vec<&'a str> {
    let mut series: Vec<_> =
        results.rows_of(link).flat_map(|row| &row.series).filter(|s| keep(s.role)).collect();
    series
        .sort_by_key(|series| (!series.name.starts_with(WEFTLINE), series.role != Role::Ours, &series.name));
    series.dedup_by_key(|series| &series.name);
    series.iter().map(|series| series.name.as_str()).collect()
}

/// Some rows of one link, through one of our contenders. With no tests named, they are the headlines.
type Excerpt = (&'static str, &'static str, &'static [&'static str]);

const MESSAGES: [Excerpt; 3] = [("shm", WEFTLINE, &[]), ("tcp", WEFTLINE, &[]), (CLEAR_TCP, WEFTLINE, &[])];
const MPI: [Excerpt; 4] = [
    ("shm", OPEN_MPI_ON_WEFTLINE, &[]),
    ("shm", MPICH_ON_WEFTLINE, &[]),
    ("tcp", OPEN_MPI_ON_WEFTLINE, &[]),
    ("tcp", MPICH_ON_WEFTLINE, &[]),
];
const SERVICES: &[&str] = &["stream-latency", "stream-bandwidth", "rpc", "rpc-rate"];
const OTHERS: [Excerpt; 3] = [
    ("shm", WEFTLINE, &["threads", "traced-latency", "python-latency", "python-bandwidth"]),
    ("shm", WEFTLINE, SERVICES),
    (CLEAR_TCP, WEFTLINE, SERVICES),
];

/// Our figure beside the best peer's, or with no peer beside the baseline's; and how many times as fast ours is.
fn excerpt_table(results: &Results, excerpts: &[Excerpt]) -> String {
    let mut lines = Vec::new();
    for &(link, name, tests) in excerpts {
        let is_chosen = |row: &&Row| {
            if tests.is_empty() { row.case.is_headline() } else { tests.contains(&&*row.case.test) }
        };
        lines.extend(results.rows_of(link).filter(is_chosen).filter_map(|row| {
            let ours = row.named(name)?;
            let (other, ratio) = row.best_peer(ours, family_of(name)).or_else(|| row.baseline(ours))?;
            let place = if name == WEFTLINE { link.into() } else { format!("{link}, {}", family_of(name)) };
            let [own, theirs] = [ours, other].map(|series| median(row, Some(series)));
            Some(vec![place, row.case.to_string(), own, other.name.clone(), theirs, times(row.speed(ratio))])
        }));
    }
    table(&["link", "test", "Weftline", "compared with", "its figure", "speed-up"], &[2, 4, 5], lines)
}

/// Puts the results between the page's `<!-- compare:NAME -->` and `<!-- /compare:NAME -->` lines.
pub fn fill_page(page: &str, results: &Results) -> Result<String> {
    let rounds = results.rows.iter().flat_map(|row| &row.series).map(|series| series.rounds.len()).max();
    let machine = format!(
        "The figures were measured on {}, in up to {} rounds.\nThe other libraries were {}.",
        results.machine,
        rounds.unwrap_or(0),
        results.peers.join(", ")
    );
    let sections = [
        ("machine", machine),
        ("messages", excerpt_table(results, &MESSAGES)),
        ("mpi", excerpt_table(results, &MPI)),
        ("others", excerpt_table(results, &OTHERS)),
    ];
    sections.iter().try_fold(page.to_owned(), |page, (name, text)| replace_section(&page, name, text))
}

fn replace_section(page: &str, name: &str, text: &str) -> Result<String> {
    let (open, close) = (format!("<!-- compare:{name} -->"), format!("<!-- /compare:{name} -->"));
    let (before, rest) = page.split_once(&open).with_context(|| format!("the page has no {open}"))?;
    let (_, after) = rest.split_once(&close).with_context(|| format!("the page has no {close}"))?;
    Ok(format!("{before}{open}\n{}\n\n{close}{after}", text.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_marked_section_changes() {
        let page = "a\n<!-- compare:x -->\nold\n<!-- /compare:x -->\nb\n";
        assert_eq!(replace_section(page, "x", "new\n").unwrap(), page.replace("old", "new\n"));
        assert!(replace_section(page, "y", "new").is_err());
    }

    #[test]
    fn manual_has_every_section() {
        let page = include_str!("../../../docs/performance.md");
        let filled = fill_page(page, &Results::new("an abacus".into(), Vec::new(), Vec::new())).unwrap();
        assert!(filled.contains("measured on an abacus"));
    }
}
