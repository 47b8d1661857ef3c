//! How links deliver to the engine.

use weftline_link::{
    Address, Chunk, Destination, Flow, Head, PathEvent, PathId, PeerSink, Reach, Sink, Span, SpanMut,
};

use super::Engine;
use crate::channel::{Channel, Violation};
use crate::common::{Common, PathState};
use crate::frame::{Frame, Label};
use crate::peer::Peer;
use crate::tracer;

impl Engine {
    /// Runs a step of the channel that `path` belongs to.
    #[inline(always)]
    fn on_path<R>(
        &mut self,
        path: PathId,
        step: impl FnOnce(&mut Channel, &mut Common) -> Result<R, Violation>,
    ) -> Option<R> {
        let channel = self.channels.get_mut(self.common.paths.get(path.index())?.peer?)?;
        let result = step(channel, &mut self.common);
        if let Err(Violation(what)) = result {
            channel.close(&mut self.common, format!("it broke the protocol: it {what}"), false);
        }
        if channel.is_closed() {
            for path in channel.paths().all() {
                self.common.paths[path.index()].stop_hearing();
            }
        }
        result.ok()
    }

    /// Numbers a frame that may be a repeat, and has `step` handle it if it is new.
    #[inline(always)]
    pub(super) fn on_numbered(
        &mut self,
        path: PathId,
        payload_len: usize,
        step: impl FnOnce(&mut Channel, &mut Common) -> Result<Flow, Violation>,
    ) -> Flow {
        let flow = self.on_path(
            path,
            #[inline(always)]
            |channel, common| {
                let is_new = common.paths[path.index()].unnumbered_peer.is_some()
                    || channel.count_frame(common, path, payload_len);
                if is_new { step(channel, common) } else { Ok(Flow::Continue) }
            },
        );
        flow.unwrap_or(Flow::Continue)
    }

    /// The channel of a path whose frames need no numbers.
    #[inline(always)]
    pub(super) fn unnumbered_channel(&mut self, path: PathId) -> Option<(&mut Channel, &mut Common)> {
        let peer = self.common.paths.get(path.index())?.unnumbered_peer?;
        // A path is heard only while its channel lasts, so this is that one.
        Some((self.channels.slot(peer).as_deref_mut()?, &mut self.common))
    }

    /// The peer that a path leads to, if it has or may have the channel that the path is for.
    fn welcome(&mut self, Destination { address, epoch, is_stale, .. }: Destination) -> Option<Peer> {
        // A new channel would take the frames that it sends again for new ones.
        let peer = (!is_stale).then(|| self.caller(&address))?;
        if self.peers.past(peer).is_some_and(|past| epoch > past.epoch) {
            self.peers.revive(peer);
        }
        self.begin_channel(peer).filter(|channel| !channel.is_closed())?.meet(address.id(), epoch);
        Some(peer)
    }

    #[inline(never)]
    fn on_short(&mut self, path: PathId, label: Label, payload: Span<'_>) -> Flow {
        self.on_numbered(
            path,
            payload.len(),
            #[inline(always)]
            |channel, common| {
                channel.check_frame_order(false)?;
                channel.on_short(common, path, label, payload)
            },
        )
    }

    #[inline(never)]
    fn on_other_frame(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>) -> Flow {
        let frame = Frame::decode(head).filter(|_| payload.len() <= Reach::Frame as usize);
        if let Some(frame) = frame.filter(Frame::is_numbered) {
            return self.on_numbered(path, payload.len(), |channel, common| {
                channel.on_frame(common, path, frame, payload)
            });
        }
        self.on_path(path, |channel, common| {
            channel.on_unnumbered(common, path, frame.ok_or(Violation("sent an unknown frame"))?, payload)
        });
        Flow::Continue
    }
}

impl Sink for Engine {
    #[inline(always)]
    fn frame(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>) -> Flow {
        let Some(label) = Label::of_short(head) else {
            std::hint::cold_path();
            return head.copied(|head| self.on_other_frame(path, head, payload));
        };
        self.on_short(path, label, payload)
    }

    fn bulk(&mut self, path: PathId, chunk: Chunk, bytes: Span<'_>) -> Flow {
        self.on_path(path, |channel, common| channel.on_bulk(common, path, chunk, bytes))
            .unwrap_or(Flow::Continue)
    }

    fn land(
        &mut self,
        path: PathId,
        chunk: Chunk,
        len: usize,
        fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Flow> {
        let mut flow = None;
        self.on_path(path, |channel, common| {
            let began = tracer::begin();
            let Some(landed) = channel.land(chunk, len, fill) else { return Ok(()) };
            common.inbox.tracer.copied(channel.peer(), began, path.link(), chunk.offset, landed.len());
            flow = Some(Flow::Continue);
            flow = Some(channel.on_landed(common, path, chunk.transfer, landed)?);
            Ok(())
        });
        flow
    }

    fn event(&mut self, path: PathId, mut event: PathEvent) {
        if let (PathEvent::Up(info), Some(state)) = (&mut event, self.common.paths.get_mut(path.index())) {
            info.durable |= self.trusts_paths;
            state.needs_no_replay = info.durable;
        }
        let is_down = matches!(event, PathEvent::Down(_));
        let heard = self.on_path(path, |channel, common| {
            channel.on_path_event(common, path, event);
            Ok(())
        });
        if is_down && heard.is_some() {
            self.common.paths[path.index()].stop_hearing();
        }
    }
}

impl PeerSink for Engine {
    fn introduce(&mut self, path: PathId, to: Destination) {
        let (welcome, rank) = (self.welcome(to), to.rail);
        if welcome.is_none() {
            self.unwelcome.push((path, to));
            self.common.mark_engine();
        }
        let paths = &mut self.common.paths;
        paths.resize(paths.len().max(path.index() + 1), PathState::default());
        paths[path.index()] = PathState { peer: welcome, known: true, rank, ..PathState::default() };
    }

    fn alive(&mut self, address: &Address) {
        let Some(peer) = self.peers.find(address) else { return };
        if let Some(channel) = self.channels.get_mut(peer) {
            channel.restart_timeout(&mut self.common);
        }
    }

    fn knows(&self, path: PathId) -> bool {
        self.common.paths.get(path.index()).is_some_and(|state| state.known)
    }

    fn lost(&mut self, address: &Address, reason: String) {
        let Some(peer) = self.peers.find(address) else { return };
        if let Some(channel) = self.channels.get_mut(peer) {
            channel.close(&mut self.common, reason, false);
        }
    }
}
