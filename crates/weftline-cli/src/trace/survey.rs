//! What must be known of all the files before any is exported: who is who, and how hosts' clocks differ.

use std::collections::{BTreeMap, HashMap};
use std::io;

use weftline::status::{Dialect, Snapshot};
use weftline_trace::file::Recording;
use weftline_trace::{Op, Record};

pub struct Survey {
    /// The index of each endpoint's recording.
    pub owners: HashMap<u64, usize>,
    /// Who makes each endpoint's tags.
    pub dialects: HashMap<u64, Dialect>,
    /// Each recording's rank, from its launcher or from a group.
    pub ranks: Vec<Option<u64>>,
    /// For each recording, the index of its host, and what to add to its times.
    pub hosts: Vec<usize>,
    pub shifts_ns: Vec<i64>,
    pub length_ns: u64,
}

/// For each ordered pair of hosts, the least time that a message seems to have taken.
type Flights = BTreeMap<(usize, usize), i64>;

/// The same number for a message's `sent` record and its `received` one.
pub fn message_id(record: &Record<'_>) -> u64 {
    let [own, remote, .., number] = record.values;
    let (from, to) = if record.op == Op::Sent { (own, remote) } else { (remote, own) };
    // Both names are random, so two pairs' runs of numbers all but never meet.
    from.wrapping_mul(3).wrapping_add(to).wrapping_add(number)
}

pub fn snapshot_in(record: &Record<'_>) -> Option<Snapshot> {
    (record.op == Op::Status).then(|| Snapshot::parse(record.text).next())?
}

impl Survey {
    pub fn new(recordings: &[Recording]) -> io::Result<Self> {
        let (mut boots, mut epochs_ns) = (HashMap::new(), Vec::new());
        let hosts: Vec<_> = (recordings.iter().map(|recording| &recording.process))
            .map(|process| {
                *boots.entry(&process.boot_id).or_insert_with(|| {
                    epochs_ns.push(process.epoch_ns as i64);
                    epochs_ns.len() - 1
                })
            })
            .collect();
        let (mut owners, mut dialects, mut extents) = (HashMap::new(), HashMap::new(), Vec::new());
        let mut ranks = Vec::from_iter(recordings.iter().map(|recording| recording.process.rank));
        for (index, recording) in recordings.iter().enumerate() {
            let (mut first, mut last, mut latest_endpoint) = (u64::MAX, 0, None);
            recording.for_each(|_, record| {
                (first, last) = (first.min(record.begin_ns), last.max(record.end_ns));
                if let Some(snapshot) = snapshot_in(&record) {
                    dialects.insert(record.values[0], snapshot.dialect);
                    ranks[index] = ranks[index].or(snapshot.who.rank.map(Into::into));
                }
                let endpoint = record.get(weftline_trace::Arg::Endpoint);
                if endpoint.is_some() && std::mem::replace(&mut latest_endpoint, endpoint) != endpoint {
                    owners.extend(endpoint.map(|endpoint| (endpoint, index)));
                }
            })?;
            extents.extend((first <= last).then_some((hosts[index], first as i64, last as i64)));
        }
        let mut survey = Self { owners, dialects, ranks, hosts, shifts_ns: Vec::new(), length_ns: 0 };
        let flights =
            if epochs_ns.len() > 1 { survey.flights(recordings, &epochs_ns)? } else { Flights::new() };
        let by_host: Vec<_> = align(epochs_ns.len(), &flights)
            .iter()
            .zip(epochs_ns)
            .map(|(more, ns)| ns.wrapping_add(*more))
            .collect();
        let start =
            extents.iter().map(|&(host, first, _)| first.wrapping_add(by_host[host])).min().unwrap_or(0);
        survey.shifts_ns = survey.hosts.iter().map(|&host| by_host[host].wrapping_sub(start)).collect();
        let ends =
            extents.iter().map(|&(host, _, last)| last.wrapping_add(by_host[host]).wrapping_sub(start));
        survey.length_ns = ends.max().unwrap_or(0) as u64;
        Ok(survey)
    }

    /// By the hosts' own wall clocks.
    fn flights(&self, recordings: &[Recording], epochs_ns: &[i64]) -> io::Result<Flights> {
        let (mut halves, mut flights) = (HashMap::new(), Flights::new());
        for (recording, &host) in recordings.iter().zip(&self.hosts) {
            recording.for_each(|_, record| {
                let (is_send, time) = match record.op {
                    Op::Sent => (true, record.begin_ns),
                    Op::Received => (false, record.end_ns),
                    _ => return,
                };
                let remote = self.owners.get(&record.values[1]).map(|&owner| self.hosts[owner]);
                let Some(remote) = remote.filter(|&remote| remote != host) else { return };
                let (id, time) = (message_id(&record), epochs_ns[host].wrapping_add(time as i64));
                let Some(other) = halves.remove(&id) else {
                    halves.insert(id, time);
                    return;
                };
                let (way, took) = match is_send {
                    true => ((host, remote), i64::wrapping_sub(other, time)),
                    false => ((remote, host), time.wrapping_sub(other)),
                };
                flights.entry(way).and_modify(|least| *least = took.min(*least)).or_insert(took);
            })?;
        }
        Ok(flights)
    }
}

/// What to add to each host's wall clock. The quickest message is taken to be as quick each way.
fn align(hosts: usize, flights: &Flights) -> Vec<i64> {
    let (mut shifts, mut placed) = (vec![0i64; hosts], vec![false; hosts]);
    for root in 0..hosts {
        let mut reached = Vec::from_iter((!std::mem::replace(&mut placed[root], true)).then_some(root));
        while let Some(from) = reached.pop() {
            for (&(_, to), there) in flights.range((from, 0)..(from + 1, 0)) {
                if let (Some(back), false) = (flights.get(&(to, from)), placed[to]) {
                    (shifts[to], placed[to]) = (shifts[from].saturating_add(back / 2 - there / 2), true);
                    reached.push(to);
                }
            }
        }
    }
    // No message may arrive before it was sent. If clocks drifted, no shifts may achieve that.
    let mut mended = shifts.clone();
    for _ in 0..=hosts {
        let before = mended.clone();
        for (&(from, to), &least) in flights {
            mended[to] = mended[to].max(mended[from].saturating_sub(least));
        }
        if mended == before {
            return mended;
        }
    }
    eprintln!("weftline: warning: the hosts' clocks drifted apart, so some arrows may point backwards");
    shifts
}

#[test]
fn clocks_are_aligned_by_the_quickest_messages() {
    // Messages take 10. Host 1 is 500 ahead, and host 2, which only receives, 300 behind.
    let flights = Flights::from([((0, 1), 510), ((1, 0), -490), ((1, 2), -790)]);
    assert_eq!(align(4, &flights), [0, -500, 290, 0]);
    assert_eq!(align(2, &Flights::from([((0, 1), 100), ((1, 0), -120)])), [0, -110]);
}
