//! Completing the requests at the front of a list, which then move to their lane as one piece.

use super::{List, Record, RequestId, Requests, Stage};
use crate::completion::Lane;
use crate::limits::CONTEXTS;

/// The receives from the front of a list up to `next`, which are complete, and have one context and one lane.
pub(crate) struct Run {
    list: List,
    next: RequestId,
    context: u16,
    lane: Lane,
}

/// The three as they lie in a record, so that one comparison checks them.
#[inline(always)]
fn packed(context: u16, lane: Lane, stage: Stage) -> u32 {
    u32::from(context) | (lane as u32) << 16 | (stage as u32) << 24
}

impl Run {
    #[inline(always)]
    pub fn context(&self) -> u16 {
        self.context
    }

    /// The request that would join it next, if it may.
    #[inline(always)]
    pub fn next<'a>(&self, requests: &'a mut Requests) -> Option<&'a mut Record> {
        let wanted = packed(self.context, self.lane, Stage::Posted);
        Some(&mut requests[self.next]).filter(|next| packed(next.context_id, next.lane, next.stage) == wanted)
    }

    /// Has that request join. Returns whether there is another; if not, the run must be ended.
    #[inline(always)]
    pub fn advance(&mut self, requests: &mut Requests) -> bool {
        requests[self.next].stage = Stage::Complete;
        self.next = requests.after(self.next);
        self.next != self.list.0
    }
}

impl Requests {
    /// An empty run, unless the list is empty or completing its first request takes more than filing it.
    #[inline(always)]
    pub(crate) fn start_run(&self, list: List) -> Option<Run> {
        let next = self.front(list)?;
        let (context, lane) = (self[next].context_id % CONTEXTS, self[next].lane);
        matches!(lane, Lane::Raw | Lane::Owned | Lane::Caller).then_some(Run { list, next, context, lane })
    }

    /// Ends a run.
    #[inline(always)]
    pub(crate) fn complete_run(&mut self, Run { list, next, lane, .. }: Run) {
        let (first, last) = (self.after(list.0), self[next].previous);
        if first == next {
            return;
        }
        self.join(list.0, next);
        if lane.is_listed() {
            let ends = self.list(lane).0;
            self.join(self[ends].previous, first);
            self.join(last, ends);
        }
    }
}
