//! What an endpoint is waiting for, for a person who wants to know why it hangs.

use super::Engine;
use crate::channel::Channel;
use crate::frame::Label;
use crate::matching::Pattern;
use crate::peer::Peer;
use crate::request::{ManyRoom, OtherRoom};

/// One operation or message that waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pending {
    /// What it is, as one word.
    pub what: &'static str,
    /// `None` for a receive from anyone.
    pub peer: Option<Peer>,
    /// Its context, its tag, and the bits of that which count. An access has none.
    pub tag: Option<(u16, u64, u64)>,
}

impl Pending {
    fn message(what: &'static str, peer: Peer, Label { context, tag, .. }: Label) -> Self {
        Self { what, peer: Some(peer), tag: Some((context, tag, u64::MAX)) }
    }

    fn receive(context: u16, pattern: Pattern) -> Self {
        let (tag, mask) = pattern.tag_and_mask();
        Self { what: "receive", peer: pattern.source(), tag: Some((context, tag, mask)) }
    }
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
            let address = self.address(peer).map_or(String::new(), |address| format!(" ({address:?})"));
            let presence = if self.channel(peer).is_some() { "" } else { ", which has left" };
            format!("{count} in {} KiB from {peer:?}{address}{presence}", bytes >> 10)
        });
        let others = senders.len().saturating_sub(NAMED);
        let others = (others > 0).then(|| format!("the rest from {others} more"));
        format!(
            "messages that have no receive fill the {} KiB of WEFTLINE_EAGER_BUDGET, so senders now wait: {}",
            self.common.inbox.budget.size() >> 10,
            Vec::from_iter(named.chain(others)).join("; ")
        )
    }

    /// Visits all that waits, each with its length.
    pub fn for_each_pending(&self, mut visit: impl FnMut(Pending, usize)) {
        let inbox = &self.common.inbox;
        let queues = self.channels.iter().map(|channel| channel.receives());
        let requests = &self.common.requests;
        for request in queues.chain([inbox.posted.wildcards()]).flat_map(|queue| queue.iter(requests)) {
            let record = &requests[request];
            let len = match record.other_room.as_deref() {
                Some(OtherRoom::Given(target) | OtherRoom::Many(ManyRoom { rest: target, .. })) => {
                    target.len()
                }
                _ => record.completion.len,
            };
            visit(Pending::receive(record.context_id, record.pattern()), len);
        }
        for incoming in inbox.all_waiting().map(|message| message.incoming) {
            visit(Pending::message("unexpected", incoming.peer, incoming.label), incoming.len);
        }
        for channel in self.channels.iter().flat_map(Channel::lineage) {
            channel.for_each_pending(|what, tag, len| {
                let tag = tag.map(|(context, tag)| (context, tag, u64::MAX));
                visit(Pending { what, peer: Some(channel.peer()), tag }, len);
            });
        }
    }
}
