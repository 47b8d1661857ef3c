//! The sentences that a report opens with.

use std::collections::BTreeMap;

use weftline::status::Snapshot;
use weftline::status::words::listed;

use super::summary::Summary;
use super::waiting::Account;
use crate::diagnosis::{self, Kind, Observed, capitalized, runs};
use crate::output::duration;

/// An endpoint's last two snapshots are half a second apart.
const LEAST_STUCK_S: f64 = 0.4;
/// Less waiting than this share of all the processes' time is not worth a cause.
const NOTABLE: f64 = 0.05;
/// A straggler causes this many times the waiting that the median process does, and stragglers together cause this share.
const STRAGGLERS_FACTOR: u64 = 3;
const STRAGGLERS_SHARE: f64 = 0.5;
const MOST_STRAGGLERS: usize = 4;

pub fn all(summary: &Summary, accounts: &[Account]) -> Vec<String> {
    let mut sentences = at_the_end(&summary.snapshots);
    let is_stuck = !sentences.is_empty();
    sentences.push(match summary.unended.iter().map(|it| it.count).fold(0, u64::saturating_add) {
        0 if summary.snapshots.is_empty() => {
            "The trace has no `status` records, so it cannot say what never ended.".into()
        }
        0 => "No operation was left unfinished.".into(),
        1 => "One operation or message was left unfinished.".into(),
        count => format!("{count} operations or messages were left unfinished."),
    });
    sentences.extend(waiting(summary, accounts, is_stuck));
    sentences
}

/// What `weftline why` would have said as the trace ended.
fn at_the_end(snapshots: &[Snapshot]) -> Vec<String> {
    let mut by_endpoint = BTreeMap::<_, Vec<_>>::new();
    snapshots.iter().for_each(|it| by_endpoint.entry(&it.endpoint).or_default().push(it.clone()));
    let observed = by_endpoint.into_values().filter_map(|mut own| {
        Some(match own.pop()? {
            last if last.is_last && last.waits.is_empty() => {
                Observed::silent(last, "has closed its endpoint")
            }
            last => Observed::new(own.pop(), last),
        })
    });
    let jobs = diagnosis::jobs(observed.collect(), LEAST_STUCK_S);
    let mut findings =
        Vec::from_iter(jobs.iter().filter(|job| job.is_stuck()).flat_map(|job| job.findings()));
    findings.retain(|finding| ![Kind::Silent, Kind::Straggler].contains(&finding.kind));
    let mut sentences = diagnosis::sentences(findings, None);
    if let Some(first) = sentences.first_mut() {
        *first = format!("The job is stuck as the trace ends. {first}");
    }
    sentences
}

fn names(summary: &Summary, processes: &[usize]) -> String {
    match processes.iter().map(|&index| summary.processes[index].rank).collect::<Option<Vec<_>>>() {
        Some(ranks) => runs(ranks),
        None if processes.len() > MOST_STRAGGLERS => format!("{} processes", processes.len()),
        None => listed(&Vec::from_iter(processes.iter().map(|&index| summary.label(Some(index)).into()))),
    }
}

fn waiting(summary: &Summary, accounts: &[Account], is_stuck: bool) -> Vec<String> {
    let waited_ns = accounts.iter().map(|it| it.waited_ns).fold(0, u64::saturating_add);
    let share =
        waited_ns as f64 / summary.processes.iter().map(|it| it.length_ns() as f64).sum::<f64>().max(1.0);
    let mut text = format!("The processes spent {:.0}% of their time waiting for each other.", 100.0 * share);
    let mut order = Vec::from_iter(0..accounts.len());
    order.sort_by_key(|&index| std::cmp::Reverse(accounts[index].caused_ns));
    let (Some(&median), true) = (order.get(order.len() / 2), share >= NOTABLE) else { return vec![text] };
    let least_ns = accounts[median]
        .caused_ns
        .saturating_mul(STRAGGLERS_FACTOR)
        .max(accounts[order[0]].caused_ns / STRAGGLERS_FACTOR);
    let stragglers =
        Vec::from_iter(order.iter().copied().take_while(|&index| accounts[index].caused_ns > least_ns));
    let caused_ns = stragglers.iter().map(|&index| accounts[index].caused_ns).fold(0, u64::saturating_add);
    if stragglers.len() > MOST_STRAGGLERS.max(accounts.len() / 4)
        || (caused_ns as f64) < STRAGGLERS_SHARE * waited_ns as f64
    {
        return vec![if is_stuck { text } else { text + " No one of them is the cause." }];
    }
    let (who, is_one) = (names(summary, &stragglers), stragglers.len() == 1);
    text = format!(
        "{} {}: {} of the {} that the others waited is due to {}. {text}",
        capitalized(&who),
        if is_one { "is the straggler" } else { "are the stragglers" },
        duration(caused_ns),
        duration(waited_ns),
        if is_one { "it" } else { "them" }
    );
    let passes_on = |index: &usize| {
        let Account { caused_ns, passed_on_ns, waited_ns, .. } = accounts[*index];
        passed_on_ns > caused_ns && passed_on_ns > waited_ns / 10
    };
    let late = Vec::from_iter((0..accounts.len()).filter(passes_on));
    let verb =
        if late.len() == 1 { "is late only because it waits" } else { "are late only because they wait" };
    let excuse =
        (!late.is_empty()).then(|| format!("{} {verb} for {who}.", capitalized(&names(summary, &late))));
    [text].into_iter().chain(excuse).collect()
}
