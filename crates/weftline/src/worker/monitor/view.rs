//! Gathers what waits in the engine and in the service above it, and puts names to it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use weftline_proto::{Identity, Kind, Peer, Pending, Step};
use weftline_trace::Arg;

use crate::status::{Dialect, Job, LinkTotals, Party, Reading, Snapshot, Standing, Totals, Wait, What};
use crate::worker::core::Core;
use crate::worker::sighting::{Detail, Sighting, Wanted};
use crate::worker::waiters::Topic;

/// What the service knows of why its endpoint waits.
pub(crate) trait Witness {
    /// Adds up to `most` of each kind of thing that waits in it.
    fn list_waits(&self, core: &Core, most: usize, found: &mut Vec<Sighting>);

    /// Its groups, the busy ones first.
    fn standings(&self, core: &Core) -> Vec<Standing>;

    /// The name that one of those has in its standing, by its number here.
    fn group_name(&self, core: &Core, id: u32) -> Option<String>;

    /// The rank and host of a peer that is in one of those, if any is.
    fn fellow(&self, peer: Peer) -> Option<crate::status::Who>;
}

/// What does not change.
pub struct Profile {
    pub identity: Identity,
    pub program: String,
    pub job: Option<Job>,
    pub dialect: Dialect,
}

/// How much of each queue is looked at, and how many waits and peers are named.
#[derive(Clone, Copy)]
pub struct Extent {
    visited: usize,
    waits: usize,
    peers: usize,
}

impl Extent {
    pub const WHOLE: Self = Self { visited: usize::MAX, waits: 1024, peers: 0 };
    pub const BRIEF: Self = Self { visited: 4096, waits: 16, peers: 8 };
    const EXPIRY: Self = Self { visited: 64, waits: 8, peers: 0 };
}

/// The sightings that want one thing.
#[derive(Clone, Copy)]
struct Tally {
    count: u64,
    bytes: u64,
    oldest: u64,
    blocks: bool,
}

pub struct View<'a> {
    core: &'a Core,
    profile: &'a Profile,
    witness: Option<&'a dyn Witness>,
    now: Instant,
}

fn sighting_of(Pending { step, peer, tag, len, serial, request }: Pending) -> Sighting {
    let what = match step {
        Step::Posted => What::Receive,
        Step::Unexpected => What::Unexpected,
        Step::QueuedSend => What::QueuedSend,
        Step::Arriving => What::Arriving,
        Step::Unanswered(Kind::Put) => What::Put,
        Step::Unanswered(Kind::Get) => What::Get,
        Step::Unanswered(Kind::Atomic) => What::Atomic,
        Step::Unanswered(Kind::Flush) => What::Flush,
        Step::Unanswered(_) => What::Send,
    };
    let detail = tag.map_or(Detail::None, |(context, tag, mask)| Detail::Tag(context, tag, mask));
    Sighting { len, ..Sighting::new((what, peer, detail), serial, request.map(Topic::Request)) }
}

impl<'a> View<'a> {
    pub fn new(core: &'a Core, profile: &'a Profile, witness: Option<&'a dyn Witness>) -> Self {
        Self { core, profile, witness, now: Instant::now() }
    }

    /// It says who this is, and nothing more.
    pub fn refusal(&self) -> Snapshot {
        let endpoint = format!("{:016x}", self.core.name);
        Snapshot { endpoint, who: (&self.profile.identity).into(), refuses: true, ..Snapshot::default() }
    }

    pub fn snapshot(&self, extent: Extent) -> Snapshot {
        let Core { engine, presence, waiters, .. } = self.core;
        let look = self
            .core
            .last_look()
            .filter(|_| waiters.blocks_on(Topic::News) || waiters.is_awaited_by_others(Topic::News));
        let (waits, more) =
            self.waits(extent, look, |sighting| sighting.topic.is_some_and(|it| waiters.blocks_on(it)));
        let traffic = engine.total_traffic().into_iter().map(|(_, it)| it);
        let counts =
            traffic.flat_map(|it| [it.messages_sent, it.messages_received, it.bytes_sent, it.bytes_received]);
        Snapshot {
            refuses: false,
            program: self.profile.program.clone(),
            job: self.profile.job.clone(),
            dialect: self.profile.dialect,
            uptime_s: seconds(self.now - presence.opened),
            idle_s: seconds(presence.idle(self.now)),
            away_s: seconds(presence.away(self.now)),
            moved: counts.fold(0, u64::wrapping_add),
            waits,
            more,
            groups: self.witness.map_or(Vec::new(), |witness| witness.standings(self.core)),
            peers: self.next_peers(extent.peers),
            ..self.refusal()
        }
    }

    /// With the one that has run out marked as blocking: it is given, or else it has this topic.
    pub fn waits_at_expiry(&self, this: Result<Sighting, Topic>) -> Vec<Wait> {
        let look = self.core.last_look().filter(|_| this.is_err_and(|topic| topic == Topic::News));
        let topic = this.map_or_else(Some, |sighting| sighting.topic);
        self.waits(Extent::EXPIRY, this.ok().or(look), |sighting| sighting.topic == topic).0
    }

    fn waits(
        &self,
        extent: Extent,
        extra: Option<Sighting>,
        blocks: impl Fn(&Sighting) -> bool,
    ) -> (Vec<Wait>, u64) {
        let (engine, most, mut above) = (&self.core.engine, extent.visited, Vec::from_iter(extra));
        self.witness.inspect(|witness| witness.list_waits(self.core, most, &mut above));
        let own = engine
            .posted()
            .take(most)
            .chain(engine.under_way().take(most))
            .chain(engine.unexpected().take(most));
        let is_shown = |it: &Pending| {
            !it.tag.is_some_and(|(context, ..)| self.profile.dialect.hides(context, it.step == Step::Posted))
        };
        let mut tallies = BTreeMap::<Wanted, Tally>::new();
        for sighting in own.filter(is_shown).map(sighting_of).chain(above) {
            let first = Tally { count: 0, bytes: 0, oldest: sighting.serial, blocks: false };
            let tally = tallies.entry(sighting.wanted).or_insert(first);
            tally.count += 1;
            tally.bytes = tally.bytes.saturating_add(sighting.len as u64);
            tally.oldest = tally.oldest.min(sighting.serial);
            tally.blocks |= blocks(&sighting);
        }
        // A program that polls is likeliest to be waiting for what it started last.
        let mut all = Vec::from_iter(tallies);
        all.sort_by_key(|(_, tally)| (!tally.blocks, std::cmp::Reverse(tally.oldest)));
        let (held, awaited): (Vec<_>, Vec<_>) = all.iter().partition(|(wanted, _)| wanted.what.is_held());
        // They take turns, so that many of one kind never crowd out the other.
        let mut chosen = Vec::from_iter(awaited.into_iter().enumerate().chain(held.into_iter().enumerate()));
        chosen.sort_by_key(|&(place, _)| place);
        let waits = Vec::from_iter(chosen.into_iter().take(extent.waits).map(|(_, it)| self.wait(it)));
        let more = (all.len() - waits.len()) as u64;
        (waits, more)
    }

    fn wait(&self, &(Wanted { what, peer, detail }, tally): &(Wanted, Tally)) -> Wait {
        let subject = match detail {
            Detail::None => Reading::default(),
            Detail::Tag(context, tag, mask) => self.profile.dialect.read(context, tag, mask),
            Detail::Port(port) => Reading::named(format!("port {port}")),
            Detail::Data(None) => Reading::named("a notification"),
            Detail::Data(Some(data)) => Reading::named(format!("notification {}", Arg::Tag.value(data))),
            Detail::Collective(name, group, number) => Reading {
                is_collective: true,
                group: self
                    .witness
                    .and_then(|witness| witness.group_name(self.core, group))
                    .unwrap_or_default(),
                number,
                ..Reading::named(format!("{name} {number}"))
            },
        };
        let Tally { count, bytes, oldest, blocks } = tally;
        let age_s = seconds(self.core.ages.of(oldest, self.now));
        Wait { what, peer: peer.map(|peer| self.party(peer)), subject, count, bytes, age_s, blocks }
    }

    fn party(&self, peer: Peer) -> Party {
        let engine = &self.core.engine;
        let link = engine.paths(peer).first().map(|(link, _)| link.name());
        let trouble = match (engine.is_connected(peer), engine.ending(peer)) {
            (None, Some(ending)) if ending.orderly => Some("has closed its endpoint".into()),
            (None, Some(ending)) => Some(format!("is gone: {}", ending.reason)),
            (Some(true), _) if link.is_none() => {
                Some("cannot be reached: every path to it has failed".into())
            }
            (Some(false), _) => Some("has not accepted a connection".into()),
            _ => None,
        };
        Party {
            endpoint: engine.address(peer).map_or(String::new(), |address| address.id().to_string()),
            who: engine.identity(peer).map(Into::into).or_else(|| self.witness?.fellow(peer)),
            link: link.unwrap_or_default().into(),
            trouble,
        }
    }

    /// The peers whose ranks follow ours most closely.
    fn next_peers(&self, most: usize) -> Vec<Party> {
        let (engine, own) = (&self.core.engine, self.profile.identity.rank.unwrap_or(0));
        if most == 0 {
            return Vec::new();
        }
        let distance =
            |peer| Some((engine.identity(peer)?.rank.map_or(u32::MAX, |rank| rank.wrapping_sub(own)), peer));
        let mut peers =
            Vec::from_iter(engine.known_peers().into_iter().filter_map(distance).filter(|it| it.0 != 0));
        peers.sort_unstable();
        peers.into_iter().take(most).map(|(_, peer)| self.party(peer)).collect()
    }

    pub fn totals(&self) -> Totals {
        let engine = &self.core.engine;
        let (counts, [posted, unexpected, sending]) =
            (engine.totals(), engine.depths().map(|depth| depth as u64));
        let link = |(link, it): (weftline_link::LinkId, crate::Traffic)| {
            let crate::Traffic { messages_sent, bytes_sent, messages_received, bytes_received, .. } = it;
            (link.name().into(), LinkTotals { messages_sent, bytes_sent, messages_received, bytes_received })
        };
        let mut paths = BTreeMap::new();
        for (link, info) in engine.open_peers().flat_map(|peer| engine.paths(peer)) {
            *paths.entry(format!("{}:{}", link.name(), info.protection)).or_default() += 1;
        }
        // Cancelling is no error.
        let errors = Arg::ERRORS.iter().zip(counts.faults).skip(2).filter(|&(_, count)| count > 0);
        let [puts, gets, atomics] = counts.accesses;
        Totals {
            links: engine.total_traffic().into_iter().map(link).collect(),
            paths,
            puts,
            gets,
            atomics,
            errors: errors.map(|(&cause, count)| (cause.into(), count)).collect(),
            timeouts: self.core.timeouts.load(Relaxed),
            failed_peers: counts.failed_peers,
            failovers: counts.failovers,
            rejected_records: counts.rejected,
            peers: engine.open_peers().count() as u64,
            posted,
            unexpected,
            sending,
            pool_bytes: counts.pool_bytes as u64,
            pool_used_bytes: counts.pool_used_bytes as u64,
        }
    }
}

/// To the millisecond, which keeps the JSON short.
fn seconds(time: std::time::Duration) -> f64 {
    time.as_millis() as f64 / 1e3
}
