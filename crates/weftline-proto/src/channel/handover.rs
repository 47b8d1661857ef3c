//! Handing sends over to their receiver, which keeps them until they are received. So a sender that leaves need
//! not wait for a late reader.

use std::collections::VecDeque;

use weftline_link::{Link, Span};

use super::Channel;
use super::ops::Op;
use crate::common::Common;
use crate::completion::Kind;
use crate::frame::Frame;

/// The most that the receiver is asked to fetch at once. It leaves unanswered those that it has no room for.
const MAX_OPEN: usize = 256;

/// Which sends are handed over. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    #[default]
    Nothing,
    /// Our copies of injected sends, which their user takes for complete.
    Copies,
    /// All that do not wait to be matched.
    Unmatched,
    /// Those too, which then end as cancelled though their messages stay.
    Everything,
}

#[derive(Debug, Default)]
pub(super) struct Handover {
    scope: Scope,
    /// The sends to ask about, oldest first. Some may have ended.
    queue: VecDeque<u64>,
    /// How many ops are `handed_over`.
    open: usize,
}

impl Handover {
    fn covers(&self, op: &Op) -> bool {
        let least = match (op.needs_match, op.held) {
            (true, _) => Scope::Everything,
            (false, true) => Scope::Copies,
            (false, false) => Scope::Unmatched,
        };
        self.scope >= least && op.kind == Kind::Send && !op.handed_over && !op.is_abandoned()
    }

    pub fn note_end(&mut self, op: &Op) {
        self.open -= usize::from(op.handed_over);
    }

    pub fn is_due(&self) -> bool {
        !self.queue.is_empty() && self.open < MAX_OPEN
    }
}

impl Channel {
    /// Hands over the sends in `scope`, now and from now on.
    pub fn hand_over(&mut self, common: &mut Common, scope: Scope) {
        if scope > self.handover.scope {
            self.handover.scope = scope;
            let covered = self.ops.ours().filter(|(_, op)| self.handover.covers(op));
            self.handover.queue = covered.map(|(id, _)| id).collect();
            self.handover.queue.make_contiguous().sort_unstable();
            self.mark(common);
        }
    }

    /// A send has been issued that waits for an answer.
    pub(super) fn note_issue(&mut self, common: &mut Common, id: u64, op: &Op) {
        if self.handover.covers(op) {
            self.handover.queue.push_back(id);
            self.mark(common);
        }
    }

    pub(super) fn ask_to_keep(&mut self, common: &mut Common, links: &mut impl Link) {
        while self.handover.open < MAX_OPEN
            && let Some(id) = self.handover.queue.pop_front()
        {
            if let Some(op) = self.ops.get_mut(id).filter(|op| self.handover.covers(op)) {
                (op.handed_over, self.handover.open) = (true, self.handover.open + 1);
                self.emit(common, links, Frame::Keep { id }, Span::EMPTY, true);
            }
        }
    }
}
