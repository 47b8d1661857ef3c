//! A channel's paths: their health, the choice of the lead, and the timeout when there is none.
//!
//! Often only one side can tell that a path has failed. So each side names its paths to the other and
//! passes on what it learns of them, and both move at once.

use std::time::{Duration, Instant};

use weftline_link::{Link, PathEvent, PathId, PathInfo, Span};
use weftline_trace::{Op, hook::record_moment};

use super::Channel;
use crate::Change;
use crate::engine::Common;
use crate::frame::{Frame, Health};

/// The peer's timeout is counted in this many steps, so that time we spend away can be left out.
const TIMEOUT_STEPS: u32 = 8;

/// One path of a channel.
#[derive(Debug)]
pub(crate) struct Rail {
    pub path: PathId,
    pub info: PathInfo,
    /// Of equally quick paths, the lowest leads.
    rank: u8,
    /// Our name for it, whether the peer has been sent that, and the peer's name for it.
    name: u64,
    named: bool,
    peer_name: Option<u64>,
    stalled: bool,
    /// The peer finds it stalled. It is used only if there is no other.
    pub doubted: bool,
    /// Why it died. It is closed at the next pump.
    down: Option<String>,
}

impl Rail {
    pub fn is_usable(&self) -> bool {
        !self.stalled && self.down.is_none()
    }

    fn is_sound(&self) -> bool {
        self.is_usable() && !self.doubted
    }
}

/// How long a channel has had no lead.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pathless {
    counted: Duration,
    counted_at: Instant,
}

impl Channel {
    pub fn on_path_event(&mut self, common: &mut Common, path: PathId, event: PathEvent) {
        let index = self.rails.iter().position(|rail| rail.path == path && rail.down.is_none());
        match (event, index) {
            (PathEvent::Up(mut info), None) => {
                let (rank, name, named) =
                    (common.paths[path.index()].rank, common.next_serial(), info.durable);
                match self.latencies.iter().find(|(rail, _)| *rail == (path.link(), rank)) {
                    Some(&(_, first_ns)) => info.latency_ns = first_ns,
                    None => self.latencies.push(((path.link(), rank), info.latency_ns)),
                }
                let rail = Rail {
                    path,
                    info,
                    rank,
                    name,
                    named,
                    peer_name: None,
                    stalled: false,
                    doubted: false,
                    down: None,
                };
                self.rails.push(rail);
                self.record(common, self.rails.len() - 1, Change::Up, "");
            }
            (PathEvent::Stalled, Some(index)) => self.set_stalled(common, index, true),
            (PathEvent::Healed, Some(index)) => self.set_stalled(common, index, false),
            (PathEvent::Down(reason), Some(index)) => {
                self.tell_peer(common, index, Health::Down);
                self.set_down(common, index, reason);
            }
            (PathEvent::Finished { token, ok }, _) => self.on_flight_end(common, token, ok),
            (PathEvent::Shared(key), _) => self.accesses.on_shared(key, path),
            (PathEvent::Unshared(key), _) => self.accesses.on_unshared(key),
            _ => {}
        }
    }

    pub fn on_name(&mut self, path: PathId, name: u64) {
        self.rails.iter_mut().filter(|rail| rail.path == path).for_each(|rail| rail.peer_name = Some(name));
    }

    /// The peer has passed on what its link says of a path.
    pub fn on_verdict(&mut self, common: &mut Common, name: u64, health: Health) {
        let open = |rail: &Rail| rail.peer_name == Some(name) && rail.down.is_none() && !rail.info.durable;
        let Some(index) = self.rails.iter().position(open) else { return };
        if health == Health::Down {
            return self.set_down(common, index, "the peer found it dead".into());
        }
        let was_sound = self.rails[index].is_sound();
        self.rails[index].doubted = health == Health::Stalled;
        self.health_changed(common, index, was_sound, "the peer gets no answer on it");
    }

    fn set_stalled(&mut self, common: &mut Common, index: usize, stalled: bool) {
        let was_sound = self.rails[index].is_sound();
        self.rails[index].stalled = stalled;
        self.tell_peer(common, index, if stalled { Health::Stalled } else { Health::Good });
        self.health_changed(common, index, was_sound, "nothing gets through");
    }

    fn health_changed(&mut self, common: &mut Common, index: usize, was_sound: bool, why_stalled: &str) {
        let is_sound = self.rails[index].is_sound();
        self.rewind_due |= !is_sound;
        match (was_sound, is_sound) {
            (true, false) => self.record(common, index, Change::Stalled, why_stalled),
            (false, true) => self.record(common, index, Change::Healed, ""),
            _ => self.review_soon(common),
        }
    }

    fn set_down(&mut self, common: &mut Common, index: usize, reason: String) {
        self.record(common, index, Change::Down, &reason);
        (self.rails[index].down, self.rewind_due) = (Some(reason), true);
    }

    fn tell_peer(&mut self, common: &mut Common, index: usize, health: Health) {
        // Once we have said goodbye, another frame would only be one more to wait for.
        if !self.durable && !matches!(self.phase, super::Phase::SaidBye(_)) {
            self.queue(common, Frame::Verdict { name: self.rails[index].name, health }, Span::EMPTY);
        }
    }

    fn record(&mut self, common: &mut Common, index: usize, change: Change, reason: &str) {
        let rail = &self.rails[index];
        self.counters.count(change);
        let change = crate::PathChange::new(self.peer, rail.path.link(), &rail.info, change, reason);
        self.trace_path(common, rail.path.link(), &change);
        common.announce_path(change);
        self.review_soon(common);
    }

    fn review_soon(&mut self, common: &mut Common) {
        (self.rails_changed, self.express) = (true, None);
        self.mark(common);
    }

    /// Closes a path now, so that no device touches memory by way of it. The connector replaces it.
    pub fn cut(&mut self, common: &mut Common, links: &mut impl Link, path: PathId) {
        self.on_path_event(common, path, PathEvent::Down("an operation on it was given up".into()));
        self.review_rails(common, links);
    }

    /// Closes the paths that died, and moves the lead to the best that is left.
    pub(super) fn review_rails(&mut self, common: &mut Common, links: &mut impl Link) {
        if let Some(lead) = self.rails.iter().find(|rail| Some(rail.path) == self.lead) {
            if !lead.is_sound() && self.failed_lead.is_none() {
                self.trace_lost_lead(common, lead.name);
            }
            self.failed_lead = (!lead.is_sound()).then_some(lead.name);
        }
        // What a device has in hand can move to another path only once its own is closed.
        let holds_work =
            |rail: &&Rail| rail.stalled && self.flights.values().any(|flight| flight.path == rail.path);
        let stuck: Vec<_> = self.rails.iter().filter(holds_work).map(|rail| rail.path).collect();
        for path in stuck.into_iter().filter(|_| self.rails.iter().any(Rail::is_usable)).collect::<Vec<_>>() {
            self.on_path_event(common, path, PathEvent::Down("it stalled with transfers in hand".into()));
        }
        while let Some(index) = self.rails.iter().position(|rail| rail.down.is_some()) {
            let Rail { path, info, down, .. } = self.rails.remove(index);
            common.close_path(links, path);
            self.forget_path(common, path);
            // Its number may be another path's by the next look.
            self.lead.take_if(|lead| *lead == path);
            if info.durable {
                self.condemn(common, down.unwrap_or_default(), false);
            }
        }
        // A new path has room. Were the name refused, the peer would only be slower to move.
        for rail in self.rails.iter_mut().filter(|rail| !rail.named) {
            rail.named =
                links.send(rail.path, Frame::Name { name: rail.name }.encode().head(), Span::EMPTY, true);
        }
        if !self.durable {
            self.choose_lead(common);
        }
        if std::mem::take(&mut self.rewind_due) && !self.ops.is_empty() {
            self.queue(common, Frame::Rewind, Span::EMPTY);
        }
        self.rails_changed = false;
    }

    fn choose_lead(&mut self, common: &mut Common) {
        let usable = self.rails.iter().enumerate().filter(|(_, rail)| rail.is_usable());
        let best = usable.min_by_key(|(_, rail)| {
            (!rail.info.durable, rail.doubted, rail.info.latency_ns, rail.rank, Some(rail.path) != self.lead)
        });
        let Some((index, best)) = best else {
            self.lead = None;
            return self.start_timers(common);
        };
        self.pathless = None;
        if self.lead == Some(best.path) {
            return;
        }
        if let Some(failed) = self.failed_lead.take().filter(|&failed| failed != best.name) {
            self.trace_failover(common, failed, best.path.link());
            self.counters.failovers += 1;
            let (link, route) = (best.path.link().name(), &best.info.route);
            tracing::warn!("{:?}: a path failed, and traffic has moved to {link} {route}", self.peer);
        }
        (self.lead, self.durable) = (Some(best.path), best.info.durable);
        let unsent = self.log.unsent_bytes();
        self.resume = Some(self.log.rewind());
        let again = self.log.unsent_bytes().saturating_sub(unsent) as u64;
        if weftline_trace::is_on() && again > 0 {
            record_moment(Op::Retransmit, [self.lead_link().index() as u64, again]);
        }
        // The last acknowledgement may have died with the old lead, and bulk may now overtake a header.
        (self.ack_due, self.rewind_due) = (true, true);
        self.record(common, index, Change::Leads, "");
    }

    /// Fails a peer that has had no path for too long. Returns when to look again.
    pub fn check_timeout(&mut self, common: &mut Common, now: Instant) -> Option<Instant> {
        let timeout = common.settings.peer_timeout.filter(|_| self.lead.is_none())?;
        let step = (timeout / TIMEOUT_STEPS).max(Duration::from_millis(1));
        let pathless = self.pathless.get_or_insert(Pathless { counted: Duration::ZERO, counted_at: now });
        // While this process was stopped or busy, nobody was dialling.
        pathless.counted +=
            (now - std::mem::replace(&mut pathless.counted_at, now)).min(step.saturating_mul(2));
        let left = timeout.saturating_sub(pathless.counted);
        if left.is_zero() {
            self.condemn(common, format!("it had no path for {timeout:?} (WEFTLINE_PEER_TIMEOUT)"), false);
            return None;
        }
        now.checked_add(left.min(step))
    }

    /// Drops all that depended on a path that is now closed.
    pub fn forget_path(&mut self, common: &mut Common, path: PathId) {
        self.offered.retain(|offer| offer.0 != path);
        self.to_offer.retain(|offer| offer.0 != path);
        self.accesses.forget_path(path);
        let lost = self.flights.iter().filter(|(_, flight)| flight.path == path);
        let mut lost: Vec<_> = lost.map(|(&token, _)| token).collect();
        lost.sort_unstable();
        lost.into_iter().for_each(|token| self.on_flight_end(common, token, false));
    }
}
