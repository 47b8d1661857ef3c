//! What an endpoint is waiting for, for a person who wants to know why it hangs.

use super::Engine;
use crate::channel::{Channel, Unfinished};
use crate::completion::{FAULTS, Step};
use crate::message::{Incoming, Message};
use crate::peer::Peer;
use crate::request::{ManyRoom, OtherRoom, RequestId};

/// One operation or message that waits.
#[derive(Clone, Copy, Debug)]
pub struct Pending {
    /// What for.
    pub step: Step,
    /// `None` for a receive from anyone.
    pub peer: Option<Peer>,
    /// Its context, its tag, and the bits of that which count. An access has none.
    pub tag: Option<(u16, u64, u64)>,
    /// Its length, or a receive's room.
    pub len: usize,
    /// Orders it in time, among all that the engine numbers.
    pub serial: u64,
    /// What its caller may be waiting on.
    pub request: Option<RequestId>,
}

/// What an engine has counted since it was made, beside its traffic.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Totals {
    /// Puts, gets and atomics that it has started.
    pub accesses: [u64; 3],
    /// Operations that have ended in a fault, by its number.
    pub faults: [u64; FAULTS],
    pub failed_peers: u64,
    pub failovers: u64,
    pub rejected: u64,
    /// The pool for messages that have no receive, and how much of it is in use.
    pub pool_bytes: usize,
    pub pool_used_bytes: usize,
}

impl Engine {
    /// How many receives are posted, messages wait for one, and sends have not completed.
    pub fn depths(&self) -> [usize; 3] {
        let [posted, unexpected] = self.common.inbox.depths();
        let channels = self.channels.iter().flat_map(Channel::lineage);
        [posted, unexpected, channels.map(|channel| channel.unfinished_sends()).sum()]
    }

    /// Whether some send has not completed.
    pub fn is_sending(&self) -> bool {
        self.channels.iter().any(|channel| channel.unfinished_sends() > 0)
    }

    /// Whose messages fill the eager budget.
    #[cold]
    pub(super) fn describe_full_budget(&self) -> String {
        const NAMED: usize = 3;
        let mut senders = Vec::from_iter(self.common.inbox.senders());
        senders.sort_unstable_by_key(|&(peer, (bytes, _))| (std::cmp::Reverse(bytes), peer));
        let named = senders.iter().take(NAMED).map(|&(peer, (bytes, count))| {
            let presence = if self.channel(peer).is_some() { "" } else { ", which has left" };
            format!("{count} in {} KiB from {}{presence}", bytes >> 10, self.title(peer))
        });
        let others = senders.len().saturating_sub(NAMED);
        let others = (others > 0).then(|| format!("the rest from {others} more"));
        format!(
            "messages that have no receive fill the {} KiB of WEFTLINE_EAGER_BUDGET, so senders now wait: {}",
            self.common.inbox.budget.size() >> 10,
            Vec::from_iter(named.chain(others)).join("; ")
        )
    }

    /// The receives that no message has matched.
    pub fn posted(&self) -> impl Iterator<Item = Pending> {
        let (requests, wildcards) = (&self.common.requests, self.common.inbox.posted.wildcards());
        let queues = self.channels.iter().map(Channel::receives).chain([wildcards]).chain(self.unanswerable);
        queues.flat_map(|queue| queue.iter(requests)).map(|request| {
            let record = &requests[request];
            let len = match record.other_room.as_deref() {
                Some(OtherRoom::Given(target) | OtherRoom::Many(ManyRoom { rest: target, .. })) => {
                    target.len()
                }
                _ => record.completion.len,
            };
            let (peer, (tag, mask)) = (record.pattern().source(), record.pattern().tag_and_mask());
            let tag = Some((record.context_id, tag, mask));
            Pending { step: Step::Posted, peer, tag, len, serial: record.serial, request: Some(request) }
        })
    }

    /// The messages that no receive has matched.
    pub fn unexpected(&self) -> impl Iterator<Item = Pending> {
        self.common.inbox.all_waiting().map(|&Message { incoming, .. }| {
            let Incoming { peer, label, len, arrival, .. } = incoming;
            let tag = Some((label.context, label.tag, u64::MAX));
            Pending { step: Step::Unexpected, peer: Some(peer), tag, len, serial: arrival, request: None }
        })
    }

    /// The sends, accesses and long receives that have not ended.
    pub fn under_way(&self) -> impl Iterator<Item = Pending> {
        self.channels.iter().flat_map(Channel::lineage).flat_map(|channel| {
            channel.pending().map(|Unfinished { step, tag, len, serial, request }| {
                let tag = tag.map(|(context, tag)| (context, tag, u64::MAX));
                Pending { step, peer: Some(channel.peer()), tag, len, serial, request }
            })
        })
    }

    /// Whether a request has its completion.
    pub fn has_ended(&self, request: RequestId) -> bool {
        self.common.requests[request].completion().is_some()
    }

    /// The newest serial, and how many receives are posted. It changes when anything much is started or matched.
    #[inline]
    pub fn fingerprint(&self) -> (u64, usize) {
        (self.last_serial(), self.common.inbox.depths()[0])
    }

    /// The newest serial that has been given out.
    pub fn last_serial(&self) -> u64 {
        self.common.requests.last_serial()
    }

    /// Its counters.
    pub fn totals(&self) -> Totals {
        let Self { common, past, .. } = self;
        let paths = || self.channels.iter().map(|channel| channel.paths().counters());
        Totals {
            accesses: common.accesses,
            faults: common.requests.faults,
            failed_peers: past.failed,
            failovers: paths().fold(past.failovers, |sum, it| sum + it.failovers),
            rejected: paths().fold(past.rejected, |sum, it| sum.saturating_add(it.rejected)),
            pool_bytes: common.inbox.budget.size(),
            pool_used_bytes: common.inbox.budget.used(),
        }
    }
}
