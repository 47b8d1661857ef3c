//! Bytes that arrive on a GPU.

use weftline_link::{Direct, Fetch, Flow, Link, PathId, Span, SpanMut};

use super::{Device, GPU_TICKET, MAX_TICKET_BYTES, fault};
use crate::channel::{Channel, Violation};
use crate::engine::{Common, channel_of};
use crate::frame::Frame;
use crate::receive::{Body, Message, Receive};
use crate::transfer::Landing;
use crate::{Engine, Fault, Peer};

/// What a landing on a GPU waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Bytes, as any landing does.
    Open,
    /// The program's stream, before it asks for any.
    Unasked,
    /// A copy from the sender's GPU memory.
    Fetching,
    /// The sender's word that it still had that memory.
    Confirming,
    /// The last staged bytes to become visible.
    Settling,
}

impl Device {
    /// Has a network card fetch into this memory, from `fetch.offset` up to `end`.
    ///
    /// # Safety
    /// As for [`Link::fetch`].
    pub unsafe fn fetch_by_link(
        &self,
        links: &mut impl Link,
        path: PathId,
        fetch: Fetch<'_>,
        end: usize,
    ) -> Direct {
        let (Some(block), Some(link)) = (self.memory.as_block(), links.for_gpus(path.link())) else {
            return Direct::Declined;
        };
        let from = fetch.offset as usize;
        // SAFETY: the link takes the span as a name for part of the block, which the caller vouches for.
        unsafe {
            let into = [SpanMut::from_raw((block.start + from) as *mut u8, end - from)];
            link.fetch(path, &block, Fetch { into: &into, ..fetch })
        }
    }
}

impl Landing {
    /// Whether a landing on a GPU, which has all its bytes or has failed, may end.
    #[cold]
    pub fn is_visible(&mut self, common: &mut Common) -> bool {
        let Some(device) = self.target.device().filter(|_| self.fault.is_none()) else { return true };
        common.devices.note_use(&device.memory);
        let outcome = device.settle();
        self.fault = outcome.err();
        outcome != Ok(false)
    }
}

impl Channel {
    /// Moves along what waits for a GPU. Returns whether anything moved, or is about to.
    #[inline(never)]
    pub fn pump_devices(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let mut moved = self.stream_devices(common, links);
        for id in std::mem::take(&mut self.devices.landings) {
            let Some(landing) = self.landings.get_mut(&id) else { continue };
            let Some(device) = landing.target.device() else { continue };
            moved |= !device.is_busy();
            match std::mem::replace(&mut landing.stage, Stage::Open) {
                Stage::Unasked => self.ask(common, id),
                Stage::Settling => _ = self.settle(common, id),
                Stage::Fetching => match device.settle() {
                    Ok(true) => {
                        landing.stage = Stage::Confirming;
                        self.queue(common, Frame::Fetched { id }, Span::EMPTY);
                    }
                    Ok(false) => self.watch(common, id, Stage::Fetching),
                    Err(fault) => self.fail_landing(common, id, fault),
                },
                stage => landing.stage = stage,
            }
        }
        common.devices.waits |= self.devices.is_busy();
        moved
    }

    /// Has a landing looked at again in each pump.
    pub fn watch(&mut self, common: &mut Common, id: u64, stage: Stage) {
        let Some(landing) = self.landings.get_mut(&id) else { return };
        if matches!(std::mem::replace(&mut landing.stage, stage), Stage::Open | Stage::Confirming) {
            self.devices.landings.push(id);
        }
        common.devices.waits = true;
        self.mark(common);
    }

    /// Part of the ticket with which a sender on a GPU answers our pull.
    pub fn on_ticket(
        &mut self,
        common: &mut Common,
        id: u64,
        more: bool,
        part: Span<'_>,
    ) -> Result<(), Violation> {
        if self.devices.ticket.len() + part.len() > MAX_TICKET_BYTES {
            return Err(Violation("sent too long a ticket"));
        }
        part.append_to(&mut self.devices.ticket);
        if more {
            return Ok(());
        }
        let ticket = std::mem::take(&mut self.devices.ticket);
        let is_open = |landing: &&mut Landing| {
            landing.stage == Stage::Open && landing.flights == 0 && landing.fault.is_none()
        };
        let Some(landing) = self.landings.get_mut(&id).filter(is_open) else { return Ok(()) };
        match (&ticket[..], landing.target.device()) {
            ([GPU_TICKET, ticket @ ..], Some(device)) => {
                common.devices.note_use(&device.memory);
                match device.memory.fetch(ticket, landing.len) {
                    Ok(true) => self.watch(common, id, Stage::Fetching),
                    Ok(false) => self.pull_again(common, id),
                    Err(error) => self.fail_landing(common, id, fault(error)),
                }
            }
            ([GPU_TICKET, ..], None) => self.pull_again(common, id),
            _ => {
                (landing.asked, landing.ticket) =
                    (landing.landed.prefix(), crate::inbound::ticket(ticket[..].into())?);
                self.ask(common, id);
            }
        }
        Ok(())
    }

    pub fn on_intact(&mut self, common: &mut Common, path: PathId, id: u64) -> Result<Flow, Violation> {
        let confirming = self.landings.get_mut(&id).filter(|landing| landing.stage == Stage::Confirming);
        let Some(len) = confirming.map(|landing| landing.len) else { return Ok(Flow::Continue) };
        self.on_landed(common, path, id, 0..len)
    }
}

impl Common {
    /// Gives an eager message to a receive on a GPU, now or once the program's stream has finished.
    #[cold]
    pub fn give_to_device(&mut self, channel: Option<&mut Channel>, message: Message, mut receive: Receive) {
        let Some(device) = receive.target.device() else { return };
        let outcome = device.is_ready();
        if outcome == Ok(false) {
            // No channel has this number, so it only keeps the engine pumping.
            self.marked.extend(self.marked.is_empty().then_some(Peer::from_index(u32::MAX)));
            self.devices.waits = true;
            return self.devices.parked.push((message, receive));
        }
        let Message { incoming, body } = message;
        let bytes = match &body {
            Body::Inline(bytes) => &bytes[..incoming.len],
            Body::Stored(bytes) | Body::Returned(bytes) | Body::Remote(bytes) => bytes,
        };
        let channel = channel.filter(|_| !matches!(body, Body::Returned(_)));
        self.devices.note_use(&device.memory);
        let outcome = outcome
            .and_then(|_| device.memory.write_now(0, &bytes[..bytes.len().min(device.len())]).map_err(fault));
        if let Body::Stored(bytes) = body {
            self.inbox.recycle(bytes);
        }
        channel.into_iter().for_each(|channel| channel.consumed(self, &incoming));
        self.inbox.finish(&mut self.completions, receive, &incoming, outcome);
    }
}

impl Engine {
    /// Finishes the parked receives whose streams have. Returns whether there were any.
    #[cold]
    pub(crate) fn pump_parked(&mut self) -> bool {
        let parked = std::mem::take(&mut self.common.devices.parked);
        let before = parked.len();
        for (message, receive) in parked {
            self.common.give_to_device(
                channel_of(&mut self.channels, message.incoming.peer),
                message,
                receive,
            );
        }
        self.common.devices.parked.len() != before
    }

    /// Cancels the parked receives that `chosen` picks. Their messages wait for others.
    pub(crate) fn abandon_parked(&mut self, chosen: impl Fn(&Receive) -> bool) {
        let common = &mut self.common;
        let cancelled: Vec<_> =
            common.devices.parked.extract_if(.., |(_, receive)| chosen(receive)).collect();
        for (message, receive) in cancelled {
            common.inbox.fail(&mut common.completions, &receive, None, Fault::Cancelled);
            let incoming = message.incoming;
            match (
                channel_of(&mut self.channels, incoming.peer),
                common.inbox.find_receive(&mut common.completions, &incoming),
            ) {
                (channel, Some(next)) => common.give(channel, message, next),
                (Some(channel), None) => channel.keep(common, message),
                (None, None) => {
                    let waiting = &mut common.inbox.waiting[usize::from(incoming.label.space)];
                    waiting.insert(incoming.peer, incoming.label.tag, incoming.arrival, message);
                }
            }
        }
    }
}
