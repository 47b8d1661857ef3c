//! Running [series](crate::series): issuing their segments, a few at a time, and ending them.
//!
//! A series has an op of its own, which the peer never hears of. Flushes and fences count that op alone.

use std::collections::{BTreeMap, BTreeSet};

use weftline_link::{Link, Span};

use crate::access::{AccessOptions, Place, QueuedAccess, Segment, Series};
use crate::channel::Channel;
use crate::channel::ops::Op;
use crate::common::Common;
use crate::completion::{Fault, Lane, Level, Report};
use crate::frame::Frame;
use crate::limits::MAX_ACCESSES;
use crate::request::RequestId;

/// No segment is issued while this many bytes of others are open.
const WINDOW_BYTES: usize = 32 << 20;

#[derive(Debug)]
struct Running {
    series: Box<Series>,
    /// Its segments that have ops.
    open: BTreeSet<u64>,
    /// How it will end once they have.
    fault: Option<Fault>,
}

/// A channel's series, by id.
#[derive(Debug, Default)]
pub(super) struct SeriesTable {
    running: BTreeMap<u64, Running>,
    /// Those that have more to issue. The oldest goes first.
    due: BTreeSet<u64>,
    open_bytes: usize,
}

impl Channel {
    pub(super) fn start_series(
        &mut self,
        common: &mut Common,
        id: u64,
        record: Option<RequestId>,
        series: Box<Series>,
    ) {
        let mut op = Op::new(series.kind, record, series.len);
        op.series = id;
        self.ops.insert(id, op);
        let accesses = &mut self.accesses;
        accesses.open += 1;
        accesses.flushes.on_start();
        // Its notification's place is taken now, and given back if it fails.
        accesses.notifications_sent += u64::from(series.notice.is_some());
        accesses.series.running.insert(id, Running { series, open: BTreeSet::new(), fault: None });
        accesses.series.due.insert(id);
        self.mark(common);
    }

    /// Whether a segment waits for nothing but the link. Half of the peer's limit is left to other accesses.
    #[inline]
    pub(in crate::channel) fn has_segment_due(&self) -> bool {
        let SeriesTable { due, open_bytes, .. } = &self.accesses.series;
        !due.is_empty() && *open_bytes < WINDOW_BYTES && self.accesses.open_weight < MAX_ACCESSES / 2
    }

    /// Issues the segments that can go now. Returns whether any could.
    #[inline(never)]
    pub(in crate::channel) fn issue_segments(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let mut moved = false;
        while self.has_segment_due() && self.takes_frames() {
            moved = true;
            let SeriesTable { running, due, .. } = &mut self.accesses.series;
            let id = *due.first().expect("one is due");
            let series = &mut running.get_mut(&id).expect("it is running").series;
            let segment = (!series.is_spent()).then(|| series.next_segment(common));
            if series.is_spent() {
                due.remove(&id);
            }
            let was_copied = match segment {
                Some(Ok(segment)) => self.issue_segment(common, links, id, segment),
                Some(Err(fault)) => {
                    self.stop_series(common, id, Some(fault));
                    false
                }
                None => false,
            };
            self.settle_series(common, id);
            // Other work gets its turn between copies.
            if was_copied {
                break;
            }
        }
        moved
    }

    /// Returns whether it was done in a mapped region.
    fn issue_segment(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        series: u64,
        segment: Segment,
    ) -> bool {
        let Segment { key, mut request, pieces } = segment;
        let place = Place::List(pieces);
        if self.shared_path(key).is_some_and(|path| self.apply_on(links, (path, key), &mut request, &place)) {
            return true;
        }
        let (id, table) = (common.next_serial(), &mut self.accesses.series);
        table.open_bytes += request.len();
        let running = table.running.get_mut(&series).expect("it is running");
        running.open.insert(id);
        let total = running.series.len;
        let report = Report::new(Lane::Nobody, 0);
        let options = AccessOptions { key, level: Level::Delivered, inject: false, fence: false, report };
        let access = QueuedAccess { id, request, place, options, record: None, held: false, framed: true };
        self.access_by_frames(common, links, access, total);
        self.ops.get_mut(id).expect("a list awaits its answer").series = series;
        false
    }

    /// Counts the end of a series or of a segment, whose op has left the table.
    pub(in crate::channel) fn on_series_op_end(
        &mut self,
        common: &mut Common,
        id: u64,
        op: &Op,
        outcome: Result<(), Fault>,
    ) {
        let accesses = &mut self.accesses;
        if op.series == id {
            accesses.series.running.remove(&id);
            accesses.series.due.remove(&id);
            return accesses.ended(&mut common.requests, id, op, outcome);
        }
        accesses.open -= 1;
        accesses.open_weight -= usize::from(op.weight);
        accesses.series.open_bytes -= op.len;
        let Some(running) = accesses.series.running.get_mut(&op.series) else { return };
        running.open.remove(&id);
        if let (Err(fault), None) = (outcome, running.fault) {
            self.stop_series(common, op.series, Some(fault));
        }
        self.settle_series(common, op.series);
    }

    /// Issues no more of a series, and asks the peer to end its segments early. With no `fault` it is cancelled,
    /// unless all its segments have been issued and succeed.
    fn stop_series(&mut self, common: &mut Common, id: u64, fault: Option<Fault>) {
        let SeriesTable { running, due, .. } = &mut self.accesses.series;
        let Some(running) = running.get_mut(&id) else { return };
        running.fault = running.fault.or(fault).or(due.remove(&id).then_some(Fault::Cancelled));
        for segment in running.open.clone() {
            self.withdraw(common, segment);
        }
    }

    /// Ends a series if nothing of it is left.
    fn settle_series(&mut self, common: &mut Common, id: u64) {
        let SeriesTable { running, due, .. } = &self.accesses.series;
        let Some(Running { series, fault, .. }) =
            running.get(&id).filter(|it| it.open.is_empty() && !due.contains(&id))
        else {
            return;
        };
        let fault = *fault;
        match (series.notice, fault) {
            (Some((extent, data)), None) => {
                self.queue(common, Frame::Notify { extent, data }, Span::EMPTY);
                self.accesses.unanswered = true;
                self.replay.owe();
            }
            (Some(_), Some(_)) => self.accesses.notifications_sent -= 1,
            (None, _) => {}
        }
        self.end_op(common, id, fault.map_or(Ok(()), Err));
    }

    /// Cancels a series. Returns whether `id` was one.
    pub(in crate::channel) fn withdraw_series(&mut self, common: &mut Common, id: u64) -> bool {
        let is_series = self.accesses.series.running.contains_key(&id);
        self.stop_series(common, id, None);
        self.settle_series(common, id);
        is_series
    }

    /// Ends a series now. Its op stays until the peer has answered its segments. Returns whether `id` was one.
    pub(in crate::channel) fn abandon_series(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        id: u64,
        fault: Fault,
    ) -> bool {
        let SeriesTable { running, due, .. } = &mut self.accesses.series;
        let Some(running) = running.get_mut(&id) else { return false };
        due.remove(&id);
        let fault = *running.fault.get_or_insert(fault);
        for segment in running.open.clone() {
            self.abandon(common, links, segment, fault);
        }
        if let Some(mut op) = self.ops.remove(id) {
            self.trace_end(common, id, Err(fault));
            common.requests.end(op.request.take(), Err(fault));
            self.ops.insert(id, op.into_abandoned());
        }
        self.settle_series(common, id);
        true
    }

    /// Ends the series that use one of our regions, which has been closed.
    pub fn abandon_series_in(&mut self, common: &mut Common, links: &mut impl Link, key: u64) {
        let users = self.accesses.series.running.iter().filter(|(_, it)| it.series.regions().contains(&key));
        for id in Vec::from_iter(users.map(|(&id, _)| id)) {
            self.abandon_series(common, links, id, Fault::Cancelled);
        }
    }
}
