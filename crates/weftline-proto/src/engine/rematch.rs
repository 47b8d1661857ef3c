//! Freeing a receive from anyone whose sender has stopped halfway, when another sender's message waits for it.
//!
//! Only the newest receive is watched. For an older one, a later message might already have been received out of turn.

use std::time::Instant;

use weftline_link::Transport;

use super::Engine;
use crate::inbox::Watch;
use crate::request::{OtherRoom, RequestId, Stage};

impl Engine {
    /// The watched receive, while it is still filling and still the newest.
    fn watched_request(&mut self) -> Option<RequestId> {
        let (inbox, requests) = (&mut self.common.inbox, &self.common.requests);
        let op = inbox.watch.as_ref()?.op;
        let request = requests
            .resolve(op)
            .filter(|&request| requests[request].stage == Stage::Active && op.serial == inbox.newest_receive);
        if request.is_none() || self.common.follows_mpi {
            inbox.watch = None;
            return None;
        }
        request
    }

    /// Sees whether its sender has fallen silent. Returns when to look again.
    pub(super) fn check_watch(&mut self, now: Instant) -> Option<Instant> {
        self.watched_request()?;
        let watch = self.common.inbox.watch.as_mut()?;
        let channel = self.channels.get_mut(watch.peer)?;
        let bytes = channel.total_traffic().bytes_received;
        let (_, since) =
            *watch.heard.insert(watch.heard.filter(|heard| heard.0 == bytes).unwrap_or((bytes, now)));
        let due = since + channel.paths().silence_limit();
        let could_leave = std::mem::replace(&mut watch.may_leave, watch.is_stored || due <= now);
        if watch.may_leave && !could_leave {
            channel.mark(&mut self.common);
        }
        (due > now).then_some(due)
    }

    /// Moves it to another sender's message, if one waits.
    #[cold]
    pub(super) fn rematch(&mut self, links: &mut impl Transport) -> Option<()> {
        let request = self.watched_request()?;
        let Watch { op, context, pattern, allocates, peer, id, .. } = self.common.inbox.watch?;
        self.common.inbox.find_passing(context, pattern, Some(peer))?;
        self.common.inbox.watch = None;
        let receive = self.channels.get_mut(peer)?.take_back(&mut self.common, links, id, op.serial)?;
        let room = allocates.map_or(OtherRoom::Given(receive.target), OtherRoom::Allocated);
        self.common.requests[request].repost(pattern, room);
        self.match_or_post(links, request, context, pattern);
        Some(())
    }
}
