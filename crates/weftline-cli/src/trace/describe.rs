//! Gives each record its name and annotations: peers as ranks, and tags as the program wrote them.

use std::collections::HashMap;

use weftline::status::{Dialect, Wait};
use weftline_trace::{Arg, Domain, Op, Record, Value, printable};

use super::perfetto::{self as pf, Annotation, Event};
use super::survey::Survey;

/// An annotation's name is its argument's number plus 1, or one of these.
const CORRELATION: u64 = 100;
const PROCESS: u64 = 101;
pub const POSTED_NS: u64 = 102;
pub const COUNT: u64 = 103;
const RANK: u64 = 104;
const PART_OF: u64 = 105;
const SCOPE: u64 = 106;
pub const SNAPSHOT: u64 = 107;
/// An event's name is its operation's number, or one of these.
pub const SEND_QUEUED: u64 = 100;
pub const RECEIVE_POSTED: u64 = 101;

fn words() -> impl Iterator<Item = &'static str> {
    Arg::LINKS.iter().chain(&["any"]).chain(Arg::ERRORS).copied()
}

pub fn interned() -> pf::Interned {
    fn names(all: impl Iterator<Item = (u64, &'static str)>) -> Vec<pf::Name> {
        let unique: std::collections::BTreeMap<_, _> = all.collect();
        unique.into_iter().map(|(iid, text)| pf::Name { iid, text: text.into() }).collect()
    }
    let lanes = [(SEND_QUEUED, "send queued"), (RECEIVE_POSTED, "receive posted")];
    let ops = || Op::ALL.iter().map(|&op| (op as u64, op.name())).chain(lanes);
    let args = Op::ALL.iter().flat_map(|op| op.args()).map(|&arg| (arg as u64 + 1, arg.name()));
    let extras = [
        (CORRELATION, pf::CORRELATION),
        (PROCESS, pf::PROCESS),
        (POSTED_NS, pf::POSTED_NS),
        (COUNT, "count"),
        (RANK, pf::RANK),
        (PART_OF, pf::PART_OF),
        (SCOPE, pf::SCOPE),
        (SNAPSHOT, pf::SNAPSHOT),
    ];
    pf::Interned {
        categories: names(ops()),
        event_names: names(ops()),
        annotation_names: names(args.chain(extras)),
        words: names((1..).zip(words())),
    }
}

pub fn annotation(name_iid: u64, value: Value) -> Annotation {
    let named = Annotation { name_iid, ..Annotation::default() };
    match value {
        Value::Number(number) => Annotation { number: Some(number), ..named },
        Value::Bits(bits) => Annotation { bits: Some(bits), ..named },
        Value::Word(word) => {
            Annotation { word_iid: words().position(|it| it == word).map(|at| at as u64 + 1), ..named }
        }
    }
}

/// An event that the program named, in its operation's category.
pub fn named(op: Op, name: String) -> Event {
    Event { category_iid: Some(op as u64), name: Some(name), ..Event::default() }
}

pub fn text(name_iid: u64, text: String) -> Annotation {
    Annotation { name_iid, text: Some(text), ..Annotation::default() }
}

/// The collective, stream or call that an event's message is part of.
pub fn part_of(event: &Event) -> Option<String> {
    event.annotations.iter().find(|it| it.name_iid == PART_OF)?.text.clone()
}

/// Describes the records of one file.
pub struct Describer<'a> {
    survey: &'a Survey,
    /// Of every recording.
    pids: &'a [u32],
    /// By an endpoint and its number for a peer, that peer's recording, once a record has named both.
    peers: HashMap<[u64; 2], usize>,
    latest: Option<([u64; 2], usize)>,
}

impl<'a> Describer<'a> {
    pub fn new(survey: &'a Survey, pids: &'a [u32]) -> Self {
        Self { survey, pids, peers: HashMap::new(), latest: None }
    }

    fn peer_of(&mut self, record: &Record<'_>) -> Option<usize> {
        let key = [record.get(Arg::Endpoint)?, record.get(Arg::Peer)?];
        if self.latest.is_none_or(|latest| latest.0 != key) {
            let named = record.get(Arg::Remote).and_then(|remote| self.survey.owners.get(&remote));
            self.peers.extend(named.map(|&owner| (key, owner)));
            self.latest = Some((key, *self.peers.get(&key)?));
        }
        self.latest.map(|latest| latest.1)
    }

    fn process(&self, recording: usize) -> impl Iterator<Item = Annotation> + use<> {
        let numbers = [(PROCESS, Some(self.pids[recording].into())), (RANK, self.survey.ranks[recording])];
        numbers.into_iter().filter_map(|(name, number)| Some(annotation(name, Value::Number(number?))))
    }

    /// What stands for a record's space, tag and mask, unless those are the program's own.
    fn translated_tag(&self, record: &Record<'_>) -> Option<impl Iterator<Item = Annotation> + use<>> {
        let (tag, space) = (record.get(Arg::Tag)?, record.get(Arg::Space).unwrap_or(0));
        let dialect = self.survey.dialects.get(&record.values[0]).copied().unwrap_or_default();
        let is_own = match dialect {
            Dialect::Services => space < weftline::limits::BODY_SPACE.into(),
            dialect => !dialect.is_mpi(),
        };
        let reading =
            (!is_own).then(|| dialect.read(space as u16, tag, record.get(Arg::Mask).unwrap_or(u64::MAX)))?;
        let tag = reading.tag.map(|tag| annotation(Arg::Tag as u64 + 1, Arg::Tag.value(tag)));
        let scope = (!reading.scope.is_empty()).then(|| text(SCOPE, reading.scope));
        Some([tag.unwrap_or_else(|| text(PART_OF, reading.name))].into_iter().chain(scope))
    }

    /// The record's name and values, less those that say nothing or that its place shows.
    pub fn event(&mut self, record: &Record<'_>, name: &[u8]) -> Event {
        let (mut annotations, tag) = (Vec::with_capacity(10), self.translated_tag(record));
        annotations.extend(self.peer_of(record).into_iter().flat_map(|peer| self.process(peer)));
        for (arg, value) in record.args() {
            match (arg, value) {
                (Arg::Endpoint, _) if !matches!(record.op, Op::Open | Op::Close) => {}
                (Arg::Error | Arg::Space, 0) | (Arg::Mask, u64::MAX) => {}
                (Arg::Space | Arg::Tag | Arg::Mask, _) if tag.is_some() => {}
                (Arg::Remote | Arg::Number | Arg::Stack | Arg::TrackLen | Arg::Thread | Arg::Chain, _) => {}
                _ => annotations.push(annotation(arg as u64 + 1, arg.value(value))),
            }
        }
        annotations.extend(tag.into_iter().flatten());
        annotations.extend(
            (record.correlation != 0).then(|| annotation(CORRELATION, Value::Number(record.correlation))),
        );
        match name.is_empty() && record.op.domain() != Domain::Marker {
            true => Event { annotations, name_iid: Some(record.op as u64), ..Event::default() },
            false => Event { annotations, ..named(record.op, printable(name)) },
        }
    }

    /// An operation that never ended, or a message that was never received.
    pub fn unended(&self, wait: &Wait) -> Event {
        let by_name =
            || self.survey.owners.get(&u64::from_str_radix(&wait.peer.as_ref()?.endpoint, 16).ok()?).copied();
        let by_rank = || {
            wait.rank_in_tag()
                .and_then(|rank| self.survey.ranks.iter().position(|it| *it == Some(rank.into())))
        };
        let mut annotations = vec![annotation(COUNT, Value::Number(wait.count))];
        let name = if wait.what.is_held() {
            format!("holds {} from {}", wait.holding(), wait.whom())
        } else {
            annotations.extend(by_name().or_else(by_rank).into_iter().flat_map(|peer| self.process(peer)));
            format!("waits for {} {}", wait.whom(), wait.occasion())
        };
        Event { annotations, ..named(Op::Status, printable(name.as_bytes())) }
    }
}
