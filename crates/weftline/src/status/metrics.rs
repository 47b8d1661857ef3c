//! Endpoints' totals in the text format that Prometheus scrapes. Each process has one set of series.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::snapshot::{LinkTotals, Snapshot, Totals, Who};

/// The endpoints of one process, together.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Process {
    pub program: String,
    /// `None` if none of them answered.
    pub totals: Option<Totals>,
    pub endpoints: u64,
    pub uptime_s: f64,
    /// Since it last called any of them.
    pub idle_s: f64,
    /// The age of the oldest operation that waits for a peer.
    pub oldest_wait_s: f64,
}

/// Adds up the snapshots of each process.
pub fn by_process(snapshots: &[Snapshot]) -> BTreeMap<Who, Process> {
    let mut processes = BTreeMap::<Who, Process>::new();
    // An endpoint has no rank until it has joined a group, though another of its process may.
    let ranks = BTreeMap::from_iter(snapshots.iter().filter_map(|it| Some((it.who.pid, it.who.rank?))));
    for snapshot in snapshots {
        let rank = snapshot.who.rank.or_else(|| ranks.get(&snapshot.who.pid).copied());
        let process = processes.entry(Who { rank, ..snapshot.who.clone() }).or_default();
        (process.program, process.endpoints) = (snapshot.program.clone(), process.endpoints + 1);
        let Some(totals) = &snapshot.totals else { continue };
        process.idle_s =
            process.totals.as_ref().map_or(snapshot.idle_s, |_| process.idle_s.min(snapshot.idle_s));
        process.uptime_s = process.uptime_s.max(snapshot.uptime_s);
        let waits = snapshot.waits.iter().filter(|wait| !wait.what.is_held());
        process.oldest_wait_s = waits.map(|wait| wait.age_s).fold(process.oldest_wait_s, f64::max);
        process.totals.get_or_insert_default().add(totals);
    }
    processes
}

/// The text for these snapshots.
pub fn encode(snapshots: &[Snapshot]) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("weftline"), String::new());
    registry.register_collector(Box::new(Processes(by_process(snapshots))));
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

#[derive(Debug)]
struct Processes(BTreeMap<Who, Process>);

/// A value, and the labels that it has beside its process's.
type Series = (Vec<(&'static str, String)>, f64);

fn by_link(totals: &Totals, ways: fn(&LinkTotals) -> [u64; 2]) -> Vec<Series> {
    let of_link = |(link, counts): (&String, &LinkTotals)| {
        let labels = ["sent", "received"].map(|way| vec![("link", link.clone()), ("direction", way.into())]);
        labels.into_iter().zip(ways(counts).map(|count| count as f64))
    };
    totals.links.iter().flat_map(of_link).collect()
}

fn labelled<'a>(label: &'static str, counts: impl IntoIterator<Item = (&'a str, u64)>) -> Vec<Series> {
    counts.into_iter().map(|(value, count)| (vec![(label, value.into())], count as f64)).collect()
}

fn paths(totals: &Totals) -> Vec<Series> {
    let of_kind = |(kind, &count): (&String, &u64)| {
        let (link, protection) = kind.split_once(':')?;
        Some((vec![("link", link.into()), ("protection", protection.into())], count as f64))
    };
    totals.paths.iter().filter_map(of_kind).collect()
}

fn one(value: u64) -> Vec<Series> {
    vec![(Vec::new(), value as f64)]
}

/// A name, its help, and its series.
type Family = (&'static str, &'static str, fn(&Process, &Totals) -> Vec<Series>);

const COUNTERS: [Family; 8] = [
    ("messages", "Messages that have been sent and received.", |_, it| {
        by_link(it, |link| [link.messages_sent, link.messages_received])
    }),
    ("traffic_bytes", "Bytes of messages, puts, gets and atomics.", |_, it| {
        by_link(it, |link| [link.bytes_sent, link.bytes_received])
    }),
    ("accesses", "Accesses to peers' memory that this process has started.", |_, it| {
        labelled("kind", [("put", it.puts), ("get", it.gets), ("atomic", it.atomics)])
    }),
    ("errors", "Operations that have failed.", |_, it| {
        labelled("cause", it.errors.iter().map(|(cause, &count)| (&**cause, count)))
    }),
    ("timeouts", "Calls that have timed out.", |_, it| one(it.timeouts)),
    ("failed_peers", "Peers that have died or could not be reached.", |_, it| one(it.failed_peers)),
    ("failovers", "Moves of traffic from a failed path to another.", |_, it| one(it.failovers)),
    ("rejected_records", "Encrypted records that failed their check.", |_, it| one(it.rejected_records)),
];

const GAUGES: [Family; 8] = [
    ("endpoints", "Endpoints that are open.", |process, _| one(process.endpoints)),
    ("peers", "Peers that are connected.", |_, it| one(it.peers)),
    ("paths", "Paths that are up.", |_, it| paths(it)),
    ("queue_depth", "Receives with no message, messages with no receive, and unfinished sends.", |_, it| {
        labelled("queue", [("posted", it.posted), ("unexpected", it.unexpected), ("sending", it.sending)])
    }),
    ("pool_bytes", "The size of the pool for messages with no receive.", |_, it| one(it.pool_bytes)),
    ("pool_used_bytes", "How much of that pool is in use.", |_, it| one(it.pool_used_bytes)),
    ("oldest_wait_seconds", "The age of the oldest operation that waits for a peer.", |process, _| {
        vec![(Vec::new(), process.oldest_wait_s)]
    }),
    ("idle_seconds", "The time since the program last called Weftline.", |process, _| {
        vec![(Vec::new(), process.idle_s)]
    }),
];

impl Processes {
    fn family(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        (name, help, kind): (&str, &str, MetricType),
        series: impl Fn(&Process) -> Vec<Series>,
    ) -> fmt::Result {
        let mut family = encoder.encode_descriptor(name, help, None, kind)?;
        for (who, process) in &self.0 {
            let mut own = vec![("host", who.host.clone()), ("pid", who.pid.to_string())];
            own.extend(who.rank.map(|rank| ("rank", rank.to_string())));
            own.push(("program", process.program.clone()));
            for (more, value) in series(process) {
                let labels = [&own[..], &more].concat();
                let mut metric = family.encode_family(&labels)?;
                match kind {
                    MetricType::Counter => {
                        metric.encode_counter::<NoLabelSet, _, f64>(&(value as u64), None)?
                    }
                    _ => metric.encode_gauge(&value)?,
                }
            }
        }
        Ok(())
    }
}

impl Collector for Processes {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let answers = ("up", "Whether the process answers.", MetricType::Gauge);
        self.family(&mut encoder, answers, |process| one(process.totals.is_some().into()))?;
        for (kind, families) in [(MetricType::Counter, COUNTERS), (MetricType::Gauge, GAUGES)] {
            for (name, help, series) in families {
                let of =
                    |process: &Process| process.totals.iter().flat_map(|it| series(process, it)).collect();
                self.family(&mut encoder, (name, help, kind), of)?;
            }
        }
        Ok(())
    }
}
