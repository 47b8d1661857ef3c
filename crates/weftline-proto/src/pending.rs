//! What an endpoint is waiting for, for a person who wants to know why it hangs.

use crate::frame::Label;
use crate::transfer::{Purpose, SERVED};
use crate::{Engine, Kind, Pattern, Peer};

/// One operation or message that waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pending {
    /// What it is, as one word.
    pub what: &'static str,
    /// `None` for a receive from anyone.
    pub peer: Option<Peer>,
    /// Its space, its tag, and the bits of that which count. An access has none.
    pub tag: Option<(u8, u64, u64)>,
}

impl Pending {
    fn message(what: &'static str, peer: Peer, Label { space, tag, .. }: Label) -> Self {
        Self { what, peer: Some(peer), tag: Some((space, tag, u64::MAX)) }
    }

    fn receive(space: u8, pattern: Pattern) -> Self {
        let (tag, mask) = pattern.tag_and_mask();
        Self { what: "receive", peer: pattern.source(), tag: Some((space, tag, mask)) }
    }

    fn access(peer: Peer, kind: Kind) -> Self {
        Self { what: kind.name(), peer: Some(peer), tag: None }
    }
}

impl Engine {
    /// How many receives are posted, messages wait for one, and sends have not completed.
    pub fn depths(&self) -> [usize; 3] {
        let [posted, unexpected] = self.common.inbox.depths();
        let channels = self.channels.iter().flatten();
        [posted, unexpected, channels.map(|channel| channel.sends.len() + channel.sends_open).sum()]
    }

    /// Visits all that waits, each with its length.
    pub fn for_each_pending(&self, mut visit: impl FnMut(Pending, usize)) {
        let inbox = &self.common.inbox;
        for (space, posted) in (0..).zip(&inbox.posted) {
            posted.iter().for_each(|(pattern, it)| visit(Pending::receive(space, pattern), it.target.len()));
        }
        for incoming in
            inbox.waiting.iter().flat_map(|waiting| waiting.iter()).map(|message| message.incoming)
        {
            visit(Pending::message("unexpected", incoming.peer, incoming.label), incoming.len);
        }
        for channel in self.channels.iter().flatten() {
            let peer = channel.peer;
            for send in &channel.sends {
                visit(Pending::message("queued-send", peer, send.options.label()), send.source.len());
            }
            for (_, op) in channel.ops.iter().filter(|(id, op)| *id & SERVED == 0 && !op.abandoned) {
                let send = op
                    .tag
                    .map(|(space, tag)| Pending::message("send", peer, Label { space, tag, data: None }));
                visit(send.unwrap_or(Pending::access(peer, op.kind)), op.len);
            }
            channel.accesses.queued().for_each(|(kind, len)| visit(Pending::access(peer, kind), len));
            for landing in channel.landings.values() {
                if let Purpose::Receive(_, incoming) = &landing.purpose {
                    visit(Pending::message("arriving", peer, incoming.label), landing.len);
                }
            }
        }
    }
}
