//! For a layer above that takes every message of a space itself, and for receives that are given up
//! after they have completed.

use weftline_link::{Glance, PathId, Reader, Span, Transport};
use weftline_mem::device::DeviceError;
use weftline_trace::{hook, is_on};

use crate::engine::channel_of;
use crate::frame::Label;
use crate::limits::SPACES;
use crate::receive::{Body, Incoming, Message};
use crate::{ClaimId, Engine, Envelope, Pattern, Peer, Target};

/// Where a receive stands in the order of arrival, for [`Engine::put_back`].
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    space: u8,
    arrival: u64,
}

impl Engine {
    /// Whether a message waits in `space`.
    #[inline(always)]
    pub fn has_waiting(&self, space: u8) -> bool {
        !self.common.inbox.waiting[usize::from(space) % SPACES].is_empty()
    }

    /// Whether [`Engine::send_short`] can fail for this peer only until the peer has read some more.
    #[inline(always)]
    pub fn is_express(&self, peer: Peer) -> bool {
        self.channel(peer).is_some_and(|channel| channel.express.is_some())
    }

    /// Offers `take` the next message, if it is short and in `space`, where none may be waiting. It
    /// may spin for it `spins` times.
    #[inline(always)]
    pub fn take_brief<T>(
        &mut self,
        path: PathId,
        reader: &mut Reader<'_>,
        (space, spins): (u8, u32),
        take: impl FnOnce(Envelope, Span<'_>) -> Option<T>,
    ) -> Glance<T> {
        let Some((channel, common)) = self.caught_up(path) else { return Glance::More };
        let peer = channel.peer;
        reader.await_frame(spins);
        reader.take(
            #[inline(always)]
            |brief| {
                let label @ Label { tag, data, .. } =
                    Label::of_brief(brief).filter(|label| label.space == space)?;
                let len = brief.payload.len();
                let taken = take(Envelope { peer, tag, data, len }, brief.payload)?;
                if is_on() {
                    common.inbox.tracer.taken(channel, None, label, len, 0);
                }
                channel.took(common, path, 1, len);
                Some(taken)
            },
        )
    }

    /// Takes the oldest message that waits in `space`. Its bytes replace those of `bytes`, unless they
    /// are still at the sender: then it is claimed.
    pub fn take_oldest(
        &mut self,
        links: &mut impl Transport,
        space: u8,
        bytes: &mut Vec<u8>,
    ) -> Option<(Envelope, Option<ClaimId>)> {
        let (waiting, any) =
            (self.common.inbox.waiting.get_mut(usize::from(space))?, Pattern::new(None, 0, u64::MAX));
        let slot = waiting.find(any)?;
        if matches!(waiting.get(slot).body, Body::Remote(_)) {
            let (claim, envelope) = self.claim(links, space, any).ok()??;
            return Some((envelope, Some(claim)));
        }
        let Message { incoming, body } = self.take_waiting(space.into(), slot);
        if is_on() {
            self.common.inbox.trace_received(None, hook::now(), &incoming);
        }
        if let Some(channel) = channel_of(&mut self.channels, incoming.peer) {
            channel.consumed(&mut self.common, &incoming);
        }
        match body {
            Body::Inline(inline) => {
                bytes.clear();
                bytes.extend_from_slice(&inline[..incoming.len]);
            }
            Body::Stored(stored) | Body::Returned(stored) | Body::Remote(stored) => {
                self.common.inbox.recycle(std::mem::replace(bytes, stored));
            }
        }
        Some((incoming.envelope(), None))
    }

    /// The standing of a receive that is about to be posted.
    #[inline]
    pub fn standing(&mut self, space: u8, pattern: Pattern) -> Standing {
        let waiting = &mut self.common.inbox.waiting[usize::from(space) % SPACES];
        let found = if waiting.is_empty() { None } else { waiting.find(pattern) };
        let arrival = found.map(|slot| waiting.get(slot).incoming.arrival);
        Standing { space, arrival: arrival.unwrap_or_else(|| self.common.next_serial()) }
    }

    /// The standing of a receive for a claimed message, unless the claim is not ours.
    pub fn standing_of(&self, claim: ClaimId) -> Option<Standing> {
        let Incoming { label, arrival, .. } = self.common.inbox.claimed.get(&claim.0)?.incoming;
        Some(Standing { space: label.space, arrival })
    }

    /// Undoes a receive: its message goes to another, or waits ahead of all that came after it.
    pub fn put_back(&mut self, Standing { space, arrival }: Standing, envelope: Envelope, bytes: Vec<u8>) {
        let Envelope { peer, tag, data, .. } = envelope;
        let incoming = Incoming { peer, label: Label { space, tag, data }, len: bytes.len(), id: 0, arrival };
        let (message, common) = (Message { incoming, body: Body::Returned(bytes) }, &mut self.common);
        match common.inbox.find_receive(&mut common.completions, &incoming) {
            Some(receive) => common.give(None, message, receive),
            None => {
                common.inbox.waiting[usize::from(space)].insert(peer, tag, arrival, message);
                common.news += 1;
            }
        }
    }

    /// How many channels have ended so far.
    #[inline(always)]
    pub fn endings(&self) -> u64 {
        self.common.endings
    }
}

impl Target {
    /// Copies `bytes`, which fit, to its start. On a GPU it waits for the program's stream and the copy.
    pub fn write_now(&mut self, bytes: &[u8]) -> Result<(), DeviceError> {
        match self.device() {
            Some(device) => {
                device.memory.wait_until_ready()?;
                device.memory.write_now(0, bytes)?;
            }
            None => _ = self.write(0, bytes.into()),
        }
        Ok(())
    }

    /// A copy of its first `len` bytes, which it has.
    pub fn read_now(&mut self, len: usize) -> Result<Vec<u8>, DeviceError> {
        let mut bytes = Vec::with_capacity(len);
        if let Some(device) = self.device() {
            bytes.resize(len, 0);
            device.memory.read_now(0, &mut bytes)?;
        }
        self.range(0, len).for_each(|part| part.span().append_to(&mut bytes));
        Ok(bytes)
    }
}
