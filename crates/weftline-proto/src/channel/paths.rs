//! A channel's paths, and the choice of its lead.

use weftline_link::{Link, PathEvent, PathId, PathInfo, Span};

use super::Channel;
use crate::engine::Common;
use crate::frame::Frame;

/// One path of a channel.
#[derive(Debug)]
pub(crate) struct Rail {
    pub path: PathId,
    pub info: PathInfo,
    pub stalled: bool,
    /// Why it died. It is closed at the next pump.
    pub down: Option<String>,
}

impl Rail {
    pub fn is_usable(&self) -> bool {
        !self.stalled && self.down.is_none()
    }
}

impl Channel {
    pub fn on_path_event(&mut self, common: &mut Common, path: PathId, event: PathEvent) {
        let rail = self.rails.iter_mut().find(|rail| rail.path == path);
        match (event, rail) {
            (PathEvent::Up(info), None) => self.rails.push(Rail { path, info, stalled: false, down: None }),
            (PathEvent::Stalled, Some(rail)) => (rail.stalled, self.rewind_due) = (true, true),
            (PathEvent::Healed, Some(rail)) => rail.stalled = false,
            (PathEvent::Down(reason), Some(rail)) => (rail.down, self.rewind_due) = (Some(reason), true),
            (PathEvent::Finished { token, ok }, _) => return self.on_flight_end(common, token, ok),
            (PathEvent::Shared(key), _) => return self.accesses.on_shared(key, path),
            _ => return,
        }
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
        self.rails_changed = false;
        while let Some(index) = self.rails.iter().position(|rail| rail.down.is_some()) {
            let Rail { path, info, down, .. } = self.rails.remove(index);
            let reason = down.unwrap_or_default();
            common.close_path(links, path);
            self.forget_path(common, path);
            // Its number may be another path's by the next look.
            self.lead.take_if(|lead| *lead == path);
            if info.durable {
                self.condemn(common, reason, false);
            } else {
                tracing::info!(peer = ?self.peer, link = path.link().name(), route = info.route, "path down: {reason}");
            }
        }
        if !self.durable {
            self.choose_lead(common);
        }
        if std::mem::take(&mut self.rewind_due) && !self.ops.is_empty() {
            self.queue(common, Frame::Rewind, Span::EMPTY);
        }
    }

    fn choose_lead(&mut self, common: &mut Common) {
        let usable = self.rails.iter().filter(|rail| rail.is_usable());
        let best = usable
            .min_by_key(|rail| (!rail.info.durable, rail.info.latency_ns, Some(rail.path) != self.lead));
        let Some(best) = best else {
            self.lead = None;
            return self.start_timers(common);
        };
        self.pathless_since = None;
        if self.lead != Some(best.path) {
            (self.lead, self.durable) = (Some(best.path), best.info.durable);
            self.resume = Some(self.log.rewind());
            // The last acknowledgement may have died with the old lead, and bulk may now overtake a header.
            (self.ack_due, self.rewind_due) = (true, true);
        }
    }

    /// Drops all that depended on a path that is now closed.
    pub fn forget_path(&mut self, common: &mut Common, path: PathId) {
        self.offered.retain(|offer| offer.0 != path);
        self.to_offer.retain(|offer| offer.0 != path);
        self.accesses.forget_path(path);
        let mut lost: Vec<_> =
            self.flights.iter().filter(|(_, flight)| flight.path == path).map(|(&token, _)| token).collect();
        lost.sort_unstable();
        lost.into_iter().for_each(|token| self.on_flight_end(common, token, false));
    }
}
