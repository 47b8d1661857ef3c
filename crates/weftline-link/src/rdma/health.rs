//! Notices a path that has gone silent, long before the adapter gives up on it.
//!
//! Most sends ask for no completion, so a path that makes no progress is asked for one, with a small read.
//! The peer's adapter answers that by itself, so a busy peer never looks dead.

use std::time::{Duration, Instant};

use super::path::Stage;
use super::pending::Purpose;
use super::{Rdma, path_id};
use crate::{IDLE_PULSE, IDLE_PULSES, PathEvent, Sink};

/// How often paths with requests in flight are looked at.
const CHECK: Duration = Duration::from_millis(50);
/// So many checks with an unanswered read are a stall.
const CHECKS_TO_STALL: u32 = 7;

pub struct Schedule {
    pub next_check: Instant,
    next_pulse: Instant,
}

impl Schedule {
    pub fn starting(now: Instant) -> Self {
        Self { next_check: now, next_pulse: now + IDLE_PULSE }
    }

    #[cfg(test)]
    pub fn pulse_now(&mut self) {
        (self.next_check, self.next_pulse) = (Instant::now(), Instant::now());
    }
}

impl Rdma {
    /// Looks after paths, devices and the cache if that is due. Returns when a sleeper should wake for it.
    pub(super) fn keep_up(&mut self, now: Instant, sink: &mut dyn Sink) -> Option<Instant> {
        let is_busy =
            |link: &Self| link.rails.iter().any(|(_, rail)| rail.transmitter.has_requests_in_flight());
        let is_pulse = now >= self.schedule.next_pulse;
        if now >= self.schedule.next_check {
            self.schedule.next_check = now + CHECK;
            if is_pulse {
                self.schedule.next_pulse = now + IDLE_PULSE;
            }
            self.check_presence();
            for (_, rail) in &mut self.rails {
                rail.pinner.sweep();
                rail.gpu_pins.sweep();
            }
            self.run(true, sink);
            (0..self.paths.capacity()).for_each(|slot| self.check_health(slot, is_pulse));
            self.news.report_events(sink);
        }
        let Schedule { next_check, next_pulse } = self.schedule;
        (!self.rails.is_empty()).then(|| if is_busy(self) { next_check } else { next_pulse.max(next_check) })
    }

    fn check_health(&mut self, slot: usize, is_pulse: bool) {
        let Some(lane) = self.lane(slot).filter(|lane| lane.path.stage == Stage::Up) else { return };
        let (health, (completed, in_flight)) =
            (&mut lane.path.health, lane.rail.transmitter.senders[lane.sender].counts());
        let has_moved = std::mem::replace(&mut health.completed, completed) != completed;
        // The peer's adapter could be using a region without our knowing.
        health.idle_pulses =
            if lane.path.shared.is_empty() { health.idle_pulses.saturating_add(is_pulse.into()) } else { 0 };
        let has_exposures = || lane.rail.exposures.live.values().any(|exposed| exposed.path == slot);
        if is_pulse && health.idle_pulses > IDLE_PULSES && !has_exposures() {
            self.news.push(path_id(slot), PathEvent::Idle);
        }
        let health = &mut self.paths[slot].health;
        match &mut health.unanswered {
            Some(checks) if has_moved => *checks = 0,
            Some(checks) => {
                *checks += 1;
                if *checks >= CHECKS_TO_STALL && !std::mem::replace(&mut health.stalled, true) {
                    self.news.push(path_id(slot), PathEvent::Stalled);
                }
            }
            None if (in_flight > 0 && !has_moved) || (in_flight == 0 && is_pulse) => {
                health.unanswered = Some(0);
                self.probe(slot, Purpose::Pulse);
            }
            None => {}
        }
    }

    pub(super) fn take_pulse(&mut self, slot: usize) {
        let health = &mut self.paths[slot].health;
        health.unanswered = None;
        if std::mem::take(&mut health.stalled) {
            self.news.push(path_id(slot), PathEvent::Healed);
        }
    }
}
