//! A channel's paths: their health, the choice of the active one, and the timeout when there is none.
//!
//! Often only one side can tell that a path has failed. So each side names its paths to the other and
//! passes on what it learns of them, and both move at once.

mod futility;
mod stripe;

use std::time::{Duration, Instant};

use weftline_link::{Link, LinkId, PathEvent, PathId, PathInfo, Protection, Span};
use weftline_trace::hook::record_moment;

use self::futility::Futility;
use super::{Channel, Phase};
use crate::changes::{Change, PathChange, PathCounters};
use crate::common::Common;
use crate::frame::{Frame, Health};

/// The peer's timeout is counted in this many steps, so that time we spend away can be left out.
const TIMEOUT_STEPS: u32 = 8;
/// A peer in the middle of a message has stalled once it has been silent for this long, and four round trips.
const SILENCE: Duration = Duration::from_millis(100);

/// One path of a channel.
#[derive(Debug)]
struct Rail {
    path: PathId,
    info: PathInfo,
    /// Of equally quick paths, the lowest is made active.
    rank: u8,
    /// Our name for it, whether the peer has been sent that, and the peer's name for it.
    name: u64,
    named: bool,
    peer_name: Option<u64>,
    stalled: bool,
    /// The peer finds it stalled. It is used only if there is no other.
    doubted: bool,
    /// It is about to be closed for being idle.
    is_resting: bool,
    /// Why it died. It is closed at the next pump.
    down: Option<String>,
}

impl Rail {
    fn is_usable(&self) -> bool {
        !self.stalled && self.down.is_none()
    }

    fn is_sound(&self) -> bool {
        self.is_usable() && !self.doubted
    }
}

/// How long a channel has had no active path.
#[derive(Clone, Copy, Debug)]
struct Pathless {
    counted: Duration,
    counted_at: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct Paths {
    /// Every path that has come up and has not been closed. There are as many as rails, so they are scanned.
    rails: Vec<Rail>,
    /// The latency first measured on each rail, by link and rank. A path that replaces another
    /// inherits it, so that noise cannot keep traffic from going back.
    latencies: Vec<((LinkId, u8), u32)>,
    /// Each kind of protection that a path has had, by link.
    protections: Vec<(LinkId, Protection)>,
    /// The path that frames take. It is one of `rails`.
    active: Option<PathId>,
    /// Paths have come, gone or stalled since `active` was chosen.
    rails_changed: bool,
    /// Bulk may have been lost, and the peer has not been told.
    rewind_due: bool,
    /// The timeout so far. It runs only while there is no active path.
    pathless: Option<Pathless>,
    futility: Futility,
    /// Our name for the active path that failed, until another takes over.
    failed_active: Option<u64>,
    /// One count for each change that has been announced.
    counters: PathCounters,
}

impl Paths {
    #[inline]
    pub fn active(&self) -> Option<PathId> {
        self.active
    }

    /// The link that frames take.
    #[inline]
    pub fn active_link(&self) -> LinkId {
        self.active.or_else(|| self.all().next()).map_or(LinkId::SELF, PathId::link)
    }

    pub fn count(&self) -> usize {
        self.rails.len()
    }

    pub fn all(&self) -> impl Iterator<Item = PathId> {
        self.rails.iter().map(|rail| rail.path)
    }

    pub fn usable(&self) -> impl Iterator<Item = PathId> {
        self.rails.iter().filter(|rail| rail.is_usable()).map(|rail| rail.path)
    }

    /// The usable paths, the active one first.
    pub fn describe(&self) -> Vec<(LinkId, &PathInfo)> {
        let mut rails: Vec<_> = self.rails.iter().filter(|rail| rail.is_usable()).collect();
        rails.sort_by_key(|rail| Some(rail.path) != self.active);
        rails.iter().map(|rail| (rail.path.link(), &rail.info)).collect()
    }

    pub fn silence_limit(&self) -> Duration {
        let slowest_ns = self.rails.iter().map(|rail| rail.info.latency_ns).max().unwrap_or(0);
        SILENCE + 8 * Duration::from_nanos(slowest_ns.into())
    }

    pub fn have_changed(&self) -> bool {
        self.rails_changed
    }

    pub fn is_timing_out(&self) -> bool {
        self.pathless.is_some()
    }

    pub fn counters(&self) -> PathCounters {
        self.counters
    }

    pub fn protections(&self) -> &[(LinkId, Protection)] {
        &self.protections
    }

    pub fn on_name(&mut self, path: PathId, name: u64) {
        for rail in self.rails.iter_mut().filter(|rail| rail.path == path) {
            rail.peer_name = Some(name);
        }
    }
}

fn tampering(rejected: u64) -> String {
    format!(
        "records have been tampered with or damaged on the way, and failed their integrity check ({rejected} so far)"
    )
}

impl Channel {
    pub fn on_path_event(&mut self, common: &mut Common, path: PathId, event: PathEvent) {
        let index = self.paths.rails.iter().position(|rail| rail.path == path && rail.down.is_none());
        match (event, index) {
            (PathEvent::Up(mut info), None) => {
                let (rank, name) = (common.paths[path.index()].rank, common.next_serial());
                match self.paths.latencies.iter().find(|(rail, _)| *rail == (path.link(), rank)) {
                    Some(&(_, first_ns)) => info.latency_ns = first_ns,
                    None => self.paths.latencies.push(((path.link(), rank), info.latency_ns)),
                }
                if !self.paths.protections.contains(&(path.link(), info.protection)) {
                    self.paths.protections.push((path.link(), info.protection));
                }
                let rail = Rail {
                    path,
                    info,
                    rank,
                    name,
                    named: false,
                    peer_name: None,
                    stalled: false,
                    doubted: false,
                    is_resting: false,
                    down: None,
                };
                self.paths.rails.push(rail);
                self.record(common, self.paths.rails.len() - 1, Change::Up, "");
            }
            (PathEvent::Stalled, Some(index)) => self.set_stalled(common, index, true),
            (PathEvent::Healed, Some(index)) => self.set_stalled(common, index, false),
            (PathEvent::Down(reason), Some(index)) => {
                if !self.paths.rails[index].is_resting {
                    self.tell_peer(common, index, Health::Down);
                }
                self.set_down(common, index, reason);
            }
            (PathEvent::Resting, Some(index)) => self.paths.rails[index].is_resting = true,
            (PathEvent::Rejected(count), Some(index)) => self.count_rejected(index, count),
            (PathEvent::Finished { token, ok }, _) => self.on_rdma_end(common, token, ok),
            (PathEvent::Shared(key), _) => self.accesses.on_shared(key, path),
            (PathEvent::Unshared(key), _) => self.accesses.on_unshared(key),
            _ => {}
        }
    }

    fn count_rejected(&mut self, index: usize, count: u64) {
        let before = self.paths.counters.rejected;
        self.paths.counters.rejected = before.saturating_add(count);
        let Paths { counters, rails, .. } = &self.paths;
        // Whoever sends them must not be able to fill the log.
        if counters.rejected.leading_zeros() != before.leading_zeros() {
            let (link, route) = (rails[index].path.link().name(), &rails[index].info.route);
            weftline_trace::log_later!(
                WARN,
                "{}: {link} {route}: {}",
                self.title(),
                tampering(counters.rejected)
            );
        }
    }

    /// The peer has passed on what its link says of a path.
    pub(super) fn on_verdict(&mut self, common: &mut Common, name: u64, health: Health) {
        let open = |rail: &Rail| rail.peer_name == Some(name) && rail.down.is_none() && !rail.info.durable;
        let Some(index) = self.paths.rails.iter().position(open) else { return };
        if health == Health::Down {
            return self.set_down(common, index, "the peer found it dead".into());
        }
        let was_sound = self.paths.rails[index].is_sound();
        self.paths.rails[index].doubted = health == Health::Stalled;
        self.health_changed(common, index, was_sound, "the peer gets no answer on it");
    }

    fn set_stalled(&mut self, common: &mut Common, index: usize, stalled: bool) {
        let was_sound = self.paths.rails[index].is_sound();
        self.paths.rails[index].stalled = stalled;
        self.tell_peer(common, index, if stalled { Health::Stalled } else { Health::Good });
        self.health_changed(common, index, was_sound, "nothing gets through");
    }

    fn health_changed(&mut self, common: &mut Common, index: usize, was_sound: bool, why_stalled: &str) {
        let is_sound = self.paths.rails[index].is_sound();
        self.paths.rewind_due |= !is_sound;
        match (was_sound, is_sound) {
            (true, false) => self.record(common, index, Change::Stalled, why_stalled),
            (false, true) => self.record(common, index, Change::Healed, ""),
            _ => self.review_soon(common),
        }
    }

    fn set_down(&mut self, common: &mut Common, index: usize, reason: String) {
        self.record(common, index, Change::Down, &reason);
        (self.paths.rails[index].down, self.paths.rewind_due) = (Some(reason), true);
    }

    fn tell_peer(&mut self, common: &mut Common, index: usize, health: Health) {
        // Once we have said goodbye, another frame would only be one more to wait for.
        if !self.replay.needs_no_replay() && !matches!(self.phase, Phase::SaidBye(_)) {
            self.queue(common, Frame::Verdict { name: self.paths.rails[index].name, health }, Span::EMPTY);
        }
    }

    fn record(&mut self, common: &mut Common, index: usize, change: Change, reason: &str) {
        let rail = &self.paths.rails[index];
        self.paths.counters.count(change);
        let change = PathChange::new((self.peer, self.title()), rail.path.link(), &rail.info, change, reason);
        self.trace_path(common, rail.path.link(), &change);
        common.announce_path(change);
        self.review_soon(common);
    }

    fn review_soon(&mut self, common: &mut Common) {
        (self.paths.rails_changed, self.inline_limit) = (true, 0);
        self.mark(common);
    }

    /// Closes a path now, so that no device touches memory by way of it. The connector replaces it.
    pub fn cut(&mut self, common: &mut Common, links: &mut impl Link, path: PathId) {
        self.on_path_event(common, path, PathEvent::Down("an operation on it was given up".into()));
        self.review_rails(common, links);
    }

    /// Closes the paths that died, and makes the best that is left active.
    pub(super) fn review_rails(&mut self, common: &mut Common, links: &mut impl Link) {
        if let Some(active) = self.paths.rails.iter().find(|rail| Some(rail.path) == self.paths.active) {
            let has_failed = !active.is_sound() && !active.is_resting;
            if has_failed && self.paths.failed_active.is_none() {
                self.trace_lost_active_path(common, active.name);
            }
            self.paths.failed_active = has_failed.then_some(active.name);
        }
        // What a device has in hand can move to another path only once its own is closed.
        if self.paths.rails.iter().any(Rail::is_usable) {
            let holds_work = |rail: &&Rail| rail.stalled && self.rdma.count_on(rail.path) > 0;
            let stuck: Vec<_> = self.paths.rails.iter().filter(holds_work).map(|rail| rail.path).collect();
            for path in stuck {
                self.on_path_event(common, path, PathEvent::Down("it stalled with transfers in hand".into()));
            }
        }
        while let Some(index) = self.paths.rails.iter().position(|rail| rail.down.is_some()) {
            let Rail { path, info, down, .. } = self.paths.rails.remove(index);
            common.close_path(links, path);
            self.forget_path(common, path);
            // Its number may be another path's by the next look.
            self.paths.active.take_if(|active| *active == path);
            if info.durable {
                self.close(common, down.unwrap_or_default(), false);
            }
        }
        // A new path has room. Were the name refused, the peer would only be slower to move.
        for rail in self.paths.rails.iter_mut().filter(|rail| !rail.named) {
            let name = Frame::Name { name: rail.name }.encode();
            rail.named = links.send(rail.path, name.head(), common.identity[..].into(), true);
        }
        if !self.replay.needs_no_replay() {
            self.choose_active_path(common);
        }
        if std::mem::take(&mut self.paths.rewind_due) && !self.ops.is_empty() {
            self.queue(common, Frame::Rewind, Span::EMPTY);
        }
        self.paths.rails_changed = false;
    }

    fn choose_active_path(&mut self, common: &mut Common) {
        let usable = self.paths.rails.iter().enumerate().filter(|(_, rail)| rail.is_usable());
        let best = usable.min_by_key(|(_, rail)| {
            (
                !rail.info.durable,
                rail.doubted,
                rail.info.latency_ns,
                rail.rank,
                Some(rail.path) != self.paths.active,
            )
        });
        let Some((index, best)) = best else {
            self.paths.active = None;
            return self.start_timers(common);
        };
        self.paths.pathless = None;
        if self.paths.active == Some(best.path) {
            return;
        }
        if let Some(failed) = self.paths.failed_active.take().filter(|&failed| failed != best.name) {
            self.trace_failover(common, failed, best.path.link());
            self.paths.counters.failovers += 1;
            let (link, route) = (best.path.link().name(), &best.info.route);
            weftline_trace::log_later!(
                WARN,
                "{}: a path failed, and traffic has moved to {link} {route}",
                self.title()
            );
        }
        self.paths.active = Some(best.path);
        let again = self.replay.restart(best.info.durable) as u64;
        self.note_takeover(common);
        if weftline_trace::is_on() && again > 0 {
            record_moment(weftline_trace::Op::Retransmit, [self.paths.active_link().index() as u64, again]);
        }
        // Bulk may now overtake a header.
        self.paths.rewind_due = true;
        self.record(common, index, Change::Leads, "");
    }

    /// Fails a peer that has had no path for too long. Returns when to look again.
    pub(super) fn check_timeout(&mut self, common: &mut Common, now: Instant) -> Option<Instant> {
        let timeout = common.settings.peer_timeout.filter(|_| self.paths.active.is_none())?;
        let step = (timeout / TIMEOUT_STEPS).max(Duration::from_millis(1));
        let pathless =
            self.paths.pathless.get_or_insert(Pathless { counted: Duration::ZERO, counted_at: now });
        // While this process was stopped or busy, nobody was dialling.
        pathless.counted +=
            (now - std::mem::replace(&mut pathless.counted_at, now)).min(step.saturating_mul(2));
        let left = timeout.saturating_sub(pathless.counted);
        if left.is_zero() {
            let mut reason = format!("it had no path for {timeout:?} (WEFTLINE_PEER_TIMEOUT)");
            if self.paths.counters.rejected > 0 {
                reason = format!("{reason}; {}", tampering(self.paths.counters.rejected));
            }
            self.close(common, reason, false);
            return None;
        }
        now.checked_add(left.min(step))
    }

    /// The peer has shown that it lives.
    pub fn restart_timeout(&mut self, common: &mut Common) {
        self.paths.pathless = None;
        self.start_timers(common);
    }

    /// Closes every path of a channel that has ended.
    pub(super) fn close_paths(&mut self, common: &mut Common, links: &mut impl Link) {
        for rail in std::mem::take(&mut self.paths.rails) {
            common.close_path(links, rail.path);
            self.forget_path(common, rail.path);
        }
    }

    /// Drops all that depended on a path that is now closed.
    fn forget_path(&mut self, common: &mut Common, path: PathId) {
        self.accesses.forget_path(path);
        for token in self.rdma.tokens_on(path) {
            self.on_rdma_end(common, token, false);
        }
    }
}
