//! Adds up a trace's events.

use std::collections::{BTreeMap, HashMap};

use weftline::status::Snapshot;
use weftline_trace::{Domain, Op, printable};

use super::waiting::Waits;

/// The timeline's columns.
pub const BINS: usize = 400;
/// Past this many names, an operation's further ones are added up together.
const MAX_NAMES: usize = 10_000;
/// The timeline shows ranges this deep, and at most this many of a process.
pub const RANGE_DEPTHS: usize = 3;
const MAX_RANGES: usize = 2000;

/// One call, activity, range or message.
pub struct Item<'a> {
    pub op: Op,
    pub name: &'a str,
    pub process: usize,
    /// How many others on its track it lies inside.
    pub depth: usize,
    pub begin_ns: u64,
    pub took_ns: u64,
    /// How many operations it stands for.
    pub count: u64,
    pub bytes: Option<u64>,
    pub link: &'a str,
    pub peer: Option<usize>,
    pub failed: bool,
    pub message: Option<u64>,
}

/// How many there were, their sum and the greatest.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub count: u64,
    pub sum: u64,
    pub most: u64,
}

impl Tally {
    fn add(&mut self, value: u64) {
        *self =
            Self { count: self.count + 1, sum: self.sum.saturating_add(value), most: self.most.max(value) };
    }
}

/// Bucket 0 has zero, and bucket `n` the values from `2^(n-1)` to below `2^n`.
#[derive(Default)]
pub struct Histogram(pub BTreeMap<u32, Tally>);

impl Histogram {
    fn add(&mut self, value: u64) {
        self.0.entry(value.checked_ilog2().map_or(0, |log| log + 1)).or_default().add(value);
    }

    pub fn least_in(bucket: u32) -> u64 {
        bucket.checked_sub(1).map_or(0, |log| 1 << log)
    }
}

#[derive(Default)]
pub struct Operation {
    pub time_ns: Tally,
    pub bytes: u64,
    pub failed: u64,
}

#[derive(Default)]
pub struct Traffic {
    pub messages: Tally,
    pub accesses: Tally,
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.messages.sum.saturating_add(self.accesses.sum)
    }
}

/// By how long a pair's sends came after their receives, and its receives after their sends.
#[derive(Default)]
pub struct Lateness {
    pub sender_ns: Tally,
    pub receiver_ns: Tally,
}

pub struct Range {
    pub name: String,
    pub depth: usize,
    pub begin_ns: u64,
    pub took_ns: u64,
}

pub struct Process {
    pub label: String,
    pub rank: Option<u32>,
    /// The start of its first event, and the end of its last.
    span_ns: [u64; 2],
    /// For each of the timeline's columns.
    pub calling_ns: Vec<u64>,
    pub bytes_sent: Vec<u64>,
    pub ranges: Vec<Range>,
}

impl Process {
    pub fn length_ns(&self) -> u64 {
        self.span_ns[1].saturating_sub(self.span_ns[0])
    }
}

/// Operations that never ended, or messages that were never received.
pub struct Unended {
    pub process: usize,
    pub words: String,
    pub count: u64,
    pub took_ns: u64,
}

/// A process, or `None` for one that was not traced.
pub type End = Option<usize>;

#[derive(Default)]
pub struct Summary {
    pub length_ns: u64,
    pub warnings: Vec<String>,
    pub processes: Vec<Process>,
    pub operations: BTreeMap<Op, BTreeMap<String, Operation>>,
    pub sizes: Histogram,
    /// From a send's posting to its receive's end.
    pub flights_ns: Histogram,
    /// By where the bytes came from and went, and then by link.
    pub traffic: BTreeMap<(End, End), BTreeMap<String, Traffic>>,
    pub lateness: BTreeMap<(usize, usize), Lateness>,
    pub waits: Waits,
    pub unended: Vec<Unended>,
    /// The last two of each endpoint.
    pub snapshots: Vec<Snapshot>,
    /// The process, begin and end of each send or receive whose other half has not come.
    halves: HashMap<u64, (usize, u64, u64)>,
}

/// The entry for `key`, made if need be. Unlike `entry`, it allocates only then.
fn slot<'a, T: Default>(map: &'a mut BTreeMap<String, T>, key: &str) -> &'a mut T {
    if !map.contains_key(key) {
        map.insert(key.into(), T::default());
    }
    map.get_mut(key).expect("it is there by now")
}

impl Summary {
    pub fn new(length_ns: u64) -> Self {
        Self { length_ns, ..Self::default() }
    }

    pub fn add_process(&mut self, pid: u32, name: &str) -> usize {
        let (label, bins) = (format!("{} [{pid}]", printable(name.as_bytes())), vec![0; BINS]);
        self.processes.push(Process {
            label,
            rank: name.strip_prefix("rank ").and_then(|rest| rest.split_once(':')?.0.parse().ok()),
            span_ns: [u64::MAX, 0],
            calling_ns: bins.clone(),
            bytes_sent: bins,
            ranges: Vec::new(),
        });
        self.processes.len() - 1
    }

    pub fn label(&self, end: End) -> &str {
        end.map_or("not traced", |process| &self.processes[process].label)
    }

    pub fn bin_ns(&self) -> u64 {
        self.length_ns / BINS as u64 + 1
    }

    fn add_wait(&mut self, item: &Item<'_>) {
        let times = [item.begin_ns, item.begin_ns.saturating_add(item.took_ns)];
        let span = &mut self.processes[item.process].span_ns;
        *span = [span[0].min(times[0]), span[1].max(times[1])];
        let waits = self.waits.sized(self.processes.len(), self.length_ns);
        match item.op {
            Op::Away => waits.add_absence(item.process, times),
            Op::Status if item.name.starts_with("holds") => {}
            Op::Status
            | Op::Rendezvous
            | Op::Rpc
            | Op::Read
            | Op::Write
            | Op::Get
            | Op::Atomic
            | Op::Flush => waits.add(item.process, item.peer, times),
            _ => {}
        }
    }

    pub fn add(&mut self, item: &Item<'_>) {
        self.add_wait(item);
        if item.op == Op::Status {
            let &Item { process, count, took_ns, .. } = item;
            return self.unended.push(Unended {
                process,
                words: printable(item.name.as_bytes()),
                count,
                took_ns,
            });
        }
        let names = self.operations.entry(item.op).or_default();
        // A path's text is a sentence, and would give each a row of its own.
        let name = if item.op == Op::Path { "" } else { item.name };
        let is_kept = names.len() < MAX_NAMES || names.contains_key(name);
        let (operation, bytes) =
            (slot(names, if is_kept { name } else { "(others)" }), item.bytes.unwrap_or(0));
        operation.time_ns.add(item.took_ns);
        operation.bytes = operation.bytes.saturating_add(if item.failed { 0 } else { bytes });
        operation.failed += u64::from(item.failed);

        let (bin_ns, end_ns) = (self.bin_ns(), item.begin_ns.saturating_add(item.took_ns));
        let bin = |ns: u64| ((ns / bin_ns) as usize).min(BINS - 1);
        let (own, process) = (Some(item.process), &mut self.processes[item.process]);
        match item.op {
            Op::Sent | Op::Access if !item.failed && item.name != "flush" => {
                let way = if item.name == "get" { (item.peer, own) } else { (own, item.peer) };
                let traffic = slot(self.traffic.entry(way).or_default(), item.link);
                if item.op == Op::Sent { &mut traffic.messages } else { &mut traffic.accesses }.add(bytes);
                let sent = way.0.map(|from| &mut self.processes[from].bytes_sent[bin(item.begin_ns)]);
                sent.into_iter().for_each(|sent| *sent = sent.saturating_add(bytes));
            }
            Op::Received if item.peer.is_none() => {
                slot(self.traffic.entry((None, own)).or_default(), item.link).messages.add(bytes)
            }
            Op::Push
                if item.depth < RANGE_DEPTHS
                    && item.took_ns >= bin_ns / 2
                    && process.ranges.len() < MAX_RANGES =>
            {
                let &Item { depth, begin_ns, took_ns, .. } = item;
                process.ranges.push(Range { name: item.name.into(), depth, begin_ns, took_ns });
            }
            op if op.domain() == Domain::Api => {
                for index in bin(item.begin_ns)..=bin(end_ns) {
                    let (start, calling) = (index as u64 * bin_ns, &mut process.calling_ns[index]);
                    let inside =
                        end_ns.min(start.saturating_add(bin_ns)).saturating_sub(item.begin_ns.max(start));
                    *calling = calling.saturating_add(inside);
                }
            }
            _ => {}
        }
        if item.op == Op::Sent {
            self.sizes.add(bytes);
        }
        if let (Op::Sent | Op::Received, Some(id), Some(_)) = (item.op, item.message, item.peer) {
            self.pair(item.op, id, (item.process, item.begin_ns, end_ns));
        }
    }

    fn pair(&mut self, op: Op, id: u64, half: (usize, u64, u64)) {
        let Some(other) = self.halves.remove(&id) else {
            self.halves.insert(id, half);
            return;
        };
        let ((from, sent_ns, _), (to, posted_ns, received_ns)) =
            if op == Op::Sent { (half, other) } else { (other, half) };
        self.flights_ns.add(received_ns.saturating_sub(sent_ns));
        self.waits.add(to, Some(from), [posted_ns, sent_ns]);
        let late = self.lateness.entry((from, to)).or_default();
        if sent_ns > posted_ns { &mut late.sender_ns } else { &mut late.receiver_ns }
            .add(sent_ns.abs_diff(posted_ns));
    }
}
