//! The report's tables, which the text and the page both show.

use std::cmp::Reverse;

use weftline_trace::{Domain, Op, printable};

use super::summary::{Histogram, Lateness, Summary, Tally, Unended};
use super::waiting::Account;
use crate::output::{duration, size};

pub struct Table {
    pub title: &'static str,
    pub headings: &'static [&'static str],
    /// The columns before this hold text, and the rest figures.
    pub first_figure: usize,
    pub rows: Vec<Vec<String>>,
    /// How many lesser rows were left out.
    pub more: usize,
}

const UNENDED: &str = "Never ended";
const WAITING: &str = "Waiting";

impl Table {
    pub fn explains_findings(&self) -> bool {
        [UNENDED, WAITING].contains(&self.title)
    }
}

/// Each table that has rows, with at most `limit` of them.
pub fn all(summary: &Summary, accounts: &[Account], limit: usize) -> Vec<Table> {
    let table = |title, headings, first_figure, mut rows: Vec<(u64, Vec<String>)>| {
        rows.sort_by_key(|row| Reverse(row.0));
        let more = rows.len().saturating_sub(limit);
        Table {
            title,
            headings,
            first_figure,
            rows: rows.into_iter().take(limit).map(|row| row.1).collect(),
            more,
        }
    };
    let timed = &["name", "count", "total", "mean", "longest", "bytes", "failed"];
    let late = &["sender", "receiver", "messages", "total", "mean", "longest"];
    let traffic_headings = &["from", "to", "link", "messages", "accesses", "bytes"];
    let tables = [
        table(UNENDED, &["process", "what", "count", "for"], 2, unended(summary)),
        table(
            WAITING,
            &["process", "waited", "share", "made others wait", "passed on"],
            1,
            waiting(summary, accounts),
        ),
        table("Calls", timed, 1, operations(summary, Domain::Api)),
        table("Activity", timed, 1, operations(summary, Domain::Activity)),
        table("Ranges and marks", &timed[..5], 1, operations(summary, Domain::Marker)),
        table("Message sizes", &["from", "messages", "bytes"], 0, sizes(&summary.sizes)),
        table("Traffic", traffic_headings, 3, traffic(summary)),
        table(
            "Late senders: the receive was posted first, by",
            late,
            2,
            lateness(summary, |it| it.sender_ns),
        ),
        table(
            "Late receivers: the send was posted first, by",
            late,
            2,
            lateness(summary, |it| it.receiver_ns),
        ),
    ];
    tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
}

fn unended(summary: &Summary) -> Vec<(u64, Vec<String>)> {
    let row = |it: &Unended| {
        (
            it.took_ns,
            vec![
                summary.label(Some(it.process)).into(),
                it.words.clone(),
                it.count.to_string(),
                duration(it.took_ns),
            ],
        )
    };
    summary.unended.iter().map(row).collect()
}

fn waiting(summary: &Summary, accounts: &[Account]) -> Vec<(u64, Vec<String>)> {
    let row = |(process, it): (usize, &Account)| {
        let share = format!(
            "{:.0}%",
            100.0 * it.waited_ns as f64 / summary.processes[process].length_ns().max(1) as f64
        );
        let [waited, caused, passed_on] = [it.waited_ns, it.caused_ns, it.passed_on_ns].map(duration);
        (it.caused_ns, vec![summary.label(Some(process)).into(), waited, share, caused, passed_on])
    };
    accounts.iter().enumerate().filter(|(_, it)| it.waited_ns > 0 || it.caused_ns > 0).map(row).collect()
}

fn times(Tally { count, sum, most }: Tally) -> [String; 4] {
    [count.to_string(), duration(sum), duration(sum / count.max(1)), duration(most)]
}

fn operations(summary: &Summary, domain: Domain) -> Vec<(u64, Vec<String>)> {
    let mut rows = Vec::new();
    for (&op, names) in summary.operations.iter().filter(|(op, _)| op.domain() == domain) {
        for (name, operation) in names {
            let name = match (op, printable(name.as_bytes())) {
                (Op::Push | Op::Start | Op::Mark | Op::Span | Op::Collective, name) => name,
                (op, name) if name.is_empty() => op.name().into(),
                (op, name) => format!("{}: {name}", op.name()),
            };
            let mut row = Vec::from_iter([name].into_iter().chain(times(operation.time_ns)));
            if domain != Domain::Marker {
                row.extend([size(operation.bytes), operation.failed.to_string()]);
            }
            rows.push((operation.time_ns.sum, row));
        }
    }
    rows
}

fn sizes(sizes: &Histogram) -> Vec<(u64, Vec<String>)> {
    let row = |bucket, tally: &Tally| {
        vec![size(Histogram::least_in(bucket)), tally.count.to_string(), size(tally.sum)]
    };
    sizes.0.iter().map(|(&bucket, tally)| (0, row(bucket, tally))).collect()
}

fn traffic(summary: &Summary) -> Vec<(u64, Vec<String>)> {
    let mut rows = Vec::new();
    for (&(from, to), links) in &summary.traffic {
        for (link, traffic) in links {
            let ends = [summary.label(from).into(), summary.label(to).into(), printable(link.as_bytes())];
            let figures = [
                traffic.messages.count.to_string(),
                traffic.accesses.count.to_string(),
                size(traffic.bytes()),
            ];
            rows.push((traffic.bytes(), [ends, figures].concat()));
        }
    }
    rows
}

fn lateness(summary: &Summary, side: fn(&Lateness) -> Tally) -> Vec<(u64, Vec<String>)> {
    let pairs =
        summary.lateness.iter().map(|(&pair, late)| (pair, side(late))).filter(|(_, late)| late.count > 0);
    let row = |(from, to), late| {
        [from, to].map(|end| summary.label(Some(end)).into()).into_iter().chain(times(late))
    };
    pairs.map(|(pair, late)| (late.sum, row(pair, late).collect())).collect()
}
