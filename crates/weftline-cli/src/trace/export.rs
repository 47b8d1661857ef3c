//! Turns records into Perfetto's packets, one at a time, so that memory does not grow with the trace.
//!
//! A thread's track has its calls, its nested ranges, and a moment for each message, where an arrow
//! starts or ends. All that may overlap goes on lanes of its process.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Write};

use prost::Message;
use weftline::status::Snapshot;
use weftline_trace::file::{Recording, Thread};
use weftline_trace::{Domain, Op, Record, Value, printable};

use super::describe::{
    self, COUNT, Describer, POSTED_NS, RECEIVE_POSTED, SEND_QUEUED, SNAPSHOT, annotation, interned, named,
};
use super::lanes::Lanes;
use super::perfetto::{self as pf, BEGIN, COUNTER, END, Event, INSTANT, Packet, Track};
use super::survey::{Survey, message_id};

/// No kernel gives out a pid this high, so from here on they can stand in for those that clash.
const SPARE_IDS: u32 = 1 << 22;
/// An endpoint that was killed took its last snapshot a moment before. Younger waits may have ended after all.
const LEAST_UNENDED_S: f64 = 0.4;

/// Writes the trace. Returns how many records and processes it has.
pub fn export(mut recordings: Vec<Recording>, out: &mut dyn Write) -> io::Result<(u64, usize)> {
    recordings.sort_by_cached_key(|it| {
        (it.process.rank.unwrap_or(u64::MAX), it.process.host.clone(), it.process.pid)
    });
    Recording::share_clocks(&mut recordings);
    let survey = Survey::new(&recordings)?;
    let mut trace = Trace { out, buffer: Vec::new(), error: None, last_uuid: 0, ids: Ids::default() };
    trace.track(Track { name: format!("{} {}", pf::FIRST_TRACK, survey.length_ns), ..Track::default() });

    let (mut processes, mut pids) = (HashMap::new(), Vec::new());
    for ((recording, &host), rank) in recordings.iter().zip(&survey.hosts).zip(&survey.ranks) {
        let (about, namespace) = (&recording.process, (host, recording.process.pid_namespace));
        let pid = trace.ids.unique(namespace, about.pid);
        pids.push(pid);
        processes.entry(pid).or_insert_with(|| {
            let rank = rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
            let process =
                Some(pf::Process { pid, name: format!("{rank}{} on {}", about.program, about.host) });
            let uuid = trace.track(Track { process, ..Track::default() });
            Process { pid, uuid, namespace, ..Process::default() }
        });
    }
    let mut records = 0;
    for (index, recording) in recordings.iter().enumerate() {
        let process = processes.get_mut(&pids[index]).expect("each has been added");
        let (trace, describer, shift_ns) =
            (&mut trace, Describer::new(&survey, &pids), survey.shifts_ns[index]);
        let (open, snapshots, latest) = Default::default();
        let mut file = FileExport {
            trace,
            process,
            describer,
            shift_ns,
            open,
            snapshots,
            latest,
            sequence: 0,
            last_ns: 0,
        };
        let is_whole = recording.for_each(|thread, record| {
            file.record(thread, record);
            records += 1;
        })?;
        file.finish(recording, is_whole);
    }
    trace.track(Track { name: pf::LAST_TRACK.into(), ..Track::default() });
    trace.error.map_or(Ok((records, processes.len())), Err)
}

/// A host, and a pid namespace there.
type Namespace = (usize, u64);

/// Numbers for processes and threads: their own, unless another namespace has had that one.
#[derive(Default)]
struct Ids {
    given: HashMap<(Namespace, u32), u32>,
    used: HashSet<u32>,
}

impl Ids {
    fn unique(&mut self, namespace: Namespace, id: u32) -> u32 {
        let spare = SPARE_IDS + self.given.len() as u32;
        *self.given.entry((namespace, id)).or_insert_with(|| if self.used.insert(id) { id } else { spare })
    }
}

struct Trace<'a> {
    out: &'a mut dyn Write,
    buffer: Vec<u8>,
    /// The first, after which nothing is written.
    error: Option<io::Error>,
    last_uuid: u64,
    ids: Ids,
}

impl Trace<'_> {
    fn packet(&mut self, packet: &Packet) {
        if self.error.is_none() {
            self.buffer.clear();
            self.buffer.push(pf::PACKET_KEY);
            packet.encode_length_delimited(&mut self.buffer).expect("a vector grows");
            self.error = self.out.write_all(&self.buffer).err();
        }
    }

    fn track(&mut self, track: Track) -> u64 {
        self.last_uuid += 1;
        let track = Some(Box::new(Track { uuid: self.last_uuid, ..track }));
        self.packet(&Packet { track, sequence: 1, ..Packet::default() });
        self.last_uuid
    }
}

#[derive(Default)]
struct Process {
    pid: u32,
    uuid: u64,
    namespace: Namespace,
    /// The track of each thread, which is also the number of the sequence that has its events.
    threads: HashMap<u32, u64>,
    lanes: HashMap<String, Lanes>,
    /// By thread and stack.
    stacks: HashMap<(u32, u64), u64>,
    /// By endpoint.
    counters: HashMap<u64, [u64; 3]>,
}

/// The halves of ranges whose other halves have not come.
#[derive(Default)]
struct OpenRanges {
    /// By track.
    depths: HashMap<u64, u64>,
    starts: HashMap<u64, (u64, String)>,
    stops: HashMap<u64, u64>,
}

struct FileExport<'a, 'b> {
    trace: &'a mut Trace<'b>,
    process: &'a mut Process,
    describer: Describer<'a>,
    /// What to add to its times.
    shift_ns: i64,
    open: OpenRanges,
    /// By endpoint, its last two and their times.
    snapshots: BTreeMap<u64, Vec<(u64, Vec<u8>)>>,
    /// The thread of the last record, and its sequence.
    latest: Option<u32>,
    sequence: u64,
    last_ns: u64,
}

impl FileExport<'_, '_> {
    fn emit(&mut self, kind: i32, at_ns: u64, track: Option<u64>, event: Event) {
        self.trace.packet(&Packet {
            timestamp: Some(at_ns),
            sequence: self.sequence as u32,
            sequence_flags: if kind == END { 0 } else { pf::NEEDS_STATE },
            event: Some(Event { kind, track, ..event }),
            ..Packet::default()
        });
    }

    fn slice(&mut self, [begin_ns, end_ns]: [u64; 2], track: Option<u64>, event: Event) {
        self.emit(BEGIN, begin_ns, track, event);
        self.emit(END, end_ns, track, Event::default());
    }

    /// The viewer shows a process's lanes of one name as one track.
    fn on_lane(&mut self, lane: &str, times: [u64; 2], event: Event) {
        if !self.process.lanes.contains_key(lane) {
            self.process.lanes.insert(lane.into(), Lanes::default());
        }
        let (parent, lanes) =
            (self.process.uuid, self.process.lanes.get_mut(lane).expect("it was just added"));
        let new = || self.trace.track(Track { name: lane.into(), parent, ..Track::default() });
        let track = lanes.take(times[0]).unwrap_or_else(new);
        lanes.occupy(track, times[1] + 1);
        if times[0] == times[1] {
            self.emit(INSTANT, times[0], Some(track), event)
        } else {
            self.slice(times, Some(track), event)
        }
    }

    fn thread_track(&mut self, id: u32, name: &str) -> u64 {
        let Process { pid, namespace, threads, .. } = self.process;
        *threads.entry(id).or_insert_with(|| {
            let thread =
                pf::Thread { pid: *pid, tid: self.trace.ids.unique(*namespace, id), name: name.into() };
            let track = self.trace.track(Track { thread: Some(thread), ..Track::default() });
            self.trace.packet(&Packet {
                sequence: track as u32,
                sequence_flags: pf::STATE_CLEARED | pf::NEEDS_STATE,
                interned: Some(interned().into()),
                defaults: Some(pf::Defaults { event: Some(pf::EventDefaults { track }) }),
                ..Packet::default()
            });
            track
        })
    }

    fn record(&mut self, thread: &Thread, record: Record<'_>) {
        if self.latest.replace(thread.id) != Some(thread.id) {
            self.sequence = self.thread_track(thread.id, &thread.name);
        }
        let times =
            [record.begin_ns, record.end_ns].map(|ns| self.shift_ns.wrapping_add(ns as i64).max(0) as u64);
        self.last_ns = self.last_ns.max(times[1]);
        match record.op {
            Op::Sent | Op::Received => self.message(&record, times),
            Op::Queues => self.queues(&record, times[0]),
            Op::Span => self.span(&record, times),
            Op::Push | Op::Pop => self.nested_range(thread, &record, times[0]),
            Op::Start | Op::Stop => self.free_range(&record, times[0]),
            Op::Status => self.keep_snapshot(&record, times[0]),
            op => {
                let event =
                    self.describer.event(&record, if op.domain() == Domain::Api { &[] } else { record.text });
                match op {
                    Op::Mark | Op::External => self.emit(INSTANT, times[0], None, event),
                    _ if op.domain() == Domain::Api => self.slice(times, None, event),
                    _ => self.on_lane(op.name(), times, event),
                }
            }
        }
    }

    /// Any thread may have taken it, so they come in no order.
    fn keep_snapshot(&mut self, record: &Record<'_>, at_ns: u64) {
        let kept = self.snapshots.entry(record.values[0]).or_default();
        kept.push((at_ns, record.text.into()));
        kept.sort_unstable();
        kept.drain(..kept.len().saturating_sub(2));
    }

    /// Writes an endpoint's last snapshots, and a slice for each thing that the very last finds waiting.
    fn last_snapshots(&mut self, kept: &[(u64, Vec<u8>)]) {
        for (at_ns, json) in kept {
            let annotations = vec![describe::text(SNAPSHOT, String::from_utf8_lossy(json).into())];
            let event = Event { name_iid: Some(Op::Status as u64), annotations, ..Event::default() };
            self.on_lane(Op::Status.name(), [*at_ns; 2], event);
        }
        let Some((at_ns, last)) =
            kept.last().and_then(|(at_ns, json)| Some((*at_ns, Snapshot::parse(json).next()?)))
        else {
            return;
        };
        for wait in last.waits.iter().filter(|wait| last.is_last || wait.age_s >= LEAST_UNENDED_S) {
            let began_ns = at_ns.saturating_sub((wait.age_s * 1e9) as u64);
            self.on_lane("never ended", [began_ns, at_ns], self.describer.unended(wait));
        }
    }

    fn message(&mut self, record: &Record<'_>, times @ [begin_ns, end_ns]: [u64; 2]) {
        let (mut event, id) = (self.describer.event(record, &[]), Some(message_id(record)));
        let name = describe::part_of(&event);
        event
            .annotations
            .extend((begin_ns < end_ns).then(|| annotation(POSTED_NS, Value::Number(end_ns - begin_ns))));
        let (lane, name_iid) = if record.op == Op::Sent {
            // A nanosecond on, it lies inside the call that began with it.
            self.emit(INSTANT, begin_ns + 1, None, Event { flow: id, ..event });
            ("queued sends", SEND_QUEUED)
        } else {
            self.emit(INSTANT, end_ns, None, Event { ended_flow: id, ..event });
            ("receives", RECEIVE_POSTED)
        };
        if begin_ns < end_ns {
            self.on_lane(
                lane,
                times,
                Event {
                    name_iid: name.is_none().then_some(name_iid),
                    name,
                    category_iid: Some(name_iid),
                    ..Event::default()
                },
            );
        }
    }

    fn queues(&mut self, record: &Record<'_>, at_ns: u64) {
        let Process { uuid: parent, counters, .. } = self.process;
        let which =
            if counters.is_empty() { String::new() } else { format!(" (endpoint {})", counters.len() + 1) };
        let tracks = *counters.entry(record.values[0]).or_insert_with(|| {
            ["posted receives", "unexpected messages", "pending sends"].map(|name| {
                let name = format!("{name}{which}");
                self.trace.track(Track { name, parent: *parent, counter: Some(()), ..Track::default() })
            })
        });
        for (track, &depth) in tracks.into_iter().zip(&record.values[1..]) {
            self.emit(COUNTER, at_ns, Some(track), Event { counter: Some(depth as i64), ..Event::default() });
        }
    }

    fn span(&mut self, record: &Record<'_>, times: [u64; 2]) {
        let [_, track_len, thread, chain, ..] = record.values;
        let (track, name) = record.text.split_at(record.text.len().min(track_len as usize));
        let flow = (chain != 0).then_some(chain ^ u64::from(self.process.pid) << 40);
        let event = Event { flow, ..self.describer.event(record, name) };
        if thread == 0 {
            return self.on_lane(&printable(track), times, event);
        }
        let track = self.thread_track(thread as u32, "");
        self.slice(times, Some(track), event);
    }

    fn nested_range(&mut self, thread: &Thread, record: &Record<'_>, at_ns: u64) {
        let track = match record.values[0] {
            0 => self.sequence,
            stack => *self.process.stacks.entry((thread.id, stack)).or_insert_with(|| {
                let name = format!("ranges of {} {}", thread.name, thread.id);
                self.trace.track(Track { name, parent: self.process.uuid, ..Track::default() })
            }),
        };
        let depth = self.open.depths.entry(track).or_default();
        if record.op == Op::Push {
            *depth += 1;
            let event = self.describer.event(record, record.text);
            self.emit(BEGIN, at_ns, Some(track), event);
        } else if *depth > 0 {
            *depth -= 1;
            self.emit(END, at_ns, Some(track), Event::default());
        }
    }

    /// Its halves may come in either order, from two threads' rings.
    fn free_range(&mut self, record: &Record<'_>, at_ns: u64) {
        let (id, OpenRanges { starts, stops, .. }) = (record.values[0], &mut self.open);
        if record.op == Op::Start {
            starts.insert(id, (at_ns, printable(record.text)));
        } else {
            stops.insert(id, at_ns);
        }
        if starts.contains_key(&id)
            && let Some(end_ns) = stops.remove(&id)
            && let Some((begin_ns, name)) = starts.remove(&id)
        {
            self.on_lane("ranges", [begin_ns, end_ns.max(begin_ns)], named(Op::Start, name));
        }
    }

    /// Ends the ranges that are still open at the file's last record, and tells what the file lacks.
    fn finish(mut self, recording: &Recording, is_whole: bool) {
        std::mem::take(&mut self.snapshots).values().for_each(|kept| self.last_snapshots(kept));
        let OpenRanges { depths, starts, .. } = std::mem::take(&mut self.open);
        for (track, depth) in depths {
            (0..depth).for_each(|_| self.emit(END, self.last_ns, Some(track), Event::default()));
        }
        for (begin_ns, name) in starts.into_values() {
            self.on_lane("ranges", [begin_ns, self.last_ns], named(Op::Start, name));
        }
        let (path, dropped) = (recording.path().display(), recording.dropped());
        if !is_whole {
            eprintln!("weftline: warning: {path} is cut short or damaged; the trace has what it holds");
            self.lack(pf::CUT, None);
        }
        if dropped > 0 {
            let pid = recording.process.pid;
            eprintln!(
                "weftline: warning: process {pid} dropped {dropped} records; raise WEFTLINE_TRACE_BUFFER, or record less"
            );
            self.lack(pf::DROPPED, Some(dropped));
        }
    }

    fn lack(&mut self, name: &str, count: Option<u64>) {
        if self.latest.is_none() {
            self.sequence = self.thread_track(self.process.pid, "");
        }
        let annotations = Vec::from_iter(count.map(|count| annotation(COUNT, Value::Number(count))));
        let event = Event { name: Some(name.into()), annotations, ..Event::default() };
        self.emit(INSTANT, self.last_ns, Some(self.process.uuid), event);
    }
}
