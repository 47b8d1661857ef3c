//! Fetching a message into the engine's own memory, ahead of its receive.
//!
//! A sender that is closing asks for that, so that it need not wait for its reader. It is also done once a receive
//! has given a message up halfway, or a loop of short receives would start it again for ever. Meanwhile the message
//! keeps its place, and a receive that takes it waits for the rest.

use weftline_link::{Flow, Span};

use super::{Purpose, RendezvousReceive};
use crate::channel::Channel;
use crate::common::Common;
use crate::completion::Fault;
use crate::frame::Frame;
use crate::inbox::Reservation;
use crate::memory::Target;
use crate::message::{Body, Incoming, Message, Mode, Receive};

#[derive(Debug)]
pub(in crate::channel) struct Store {
    pub incoming: Incoming,
    /// The receive that has taken the message meanwhile.
    pub receive: Option<Receive>,
    reservation: Reservation,
}

impl Channel {
    /// The peer wants to be done with a message, whether or not it has been received.
    pub(in crate::channel) fn on_keep(&mut self, common: &mut Common, id: u64) {
        if let Some(transfer) = self.rendezvous.receives.get_mut(&id) {
            transfer.is_kept = true;
        } else if self.unreceived(common, id).is_some_and(|message| message.body.is_here()) {
            self.release_sender(common, id);
        } else {
            self.start_storing(common, id, true, false);
        }
    }

    /// Fetches a message that has no receive and whose bytes are at its sender, if there is room.
    pub(super) fn start_storing(
        &mut self,
        common: &mut Common,
        id: u64,
        is_kept: bool,
        may_be_outsize: bool,
    ) {
        let Some(&mut Message { incoming, body: Body::Remote(_) }) = self.unreceived(common, id) else {
            return;
        };
        let Some(reservation) = common.inbox.budget.reserve(incoming.len, may_be_outsize) else { return };
        let Some(target) = Target::allocate(incoming.len) else {
            return common.inbox.budget.release(reservation);
        };
        let Some(Body::Remote(ticket)) = self.replace_body(common, id, Body::Fetching) else { return };
        let purpose = Purpose::Store(Store { incoming, receive: None, reservation });
        let transfer = RendezvousReceive { is_kept, ..RendezvousReceive::new(purpose, target, incoming.len) };
        self.start_rendezvous_receive(common, id, transfer, ticket, 0);
    }

    /// Has a receive wait for a message that is being fetched.
    pub(in crate::channel) fn await_store(&mut self, common: &mut Common, id: u64, receive: Receive) {
        let Some(RendezvousReceive { purpose: Purpose::Store(store), len, .. }) =
            self.rendezvous.receives.get_mut(&id)
        else {
            return common.inbox.fail(&mut common.requests, receive.request, Fault::PeerFailed);
        };
        receive.start_filling(&mut common.requests, &store.incoming);
        if receive.mode == Mode::Discard {
            *len = 0;
        }
        store.receive = Some(receive);
        self.settle(common, id);
    }

    /// Takes that receive away again, if `chosen` picks it. The message goes back to its place.
    pub(super) fn leave_store(
        &mut self,
        common: &mut Common,
        id: u64,
        chosen: impl Fn(&Receive) -> bool,
    ) -> Option<Receive> {
        let transfer = self.rendezvous.receives.get_mut(&id)?;
        let Purpose::Store(store) = &mut transfer.purpose else { return None };
        let (receive, incoming) = (store.receive.take_if(|receive| chosen(receive))?, store.incoming);
        if std::mem::replace(&mut transfer.len, incoming.len) != incoming.len {
            self.pull_again(common, id);
        }
        let incoming = Incoming { is_interrupted: true, ..incoming };
        self.place(common, Message { incoming, body: Body::Fetching });
        Some(receive)
    }

    pub(super) fn end_store(
        &mut self,
        common: &mut Common,
        Store { incoming, receive, reservation }: Store,
        (target, is_kept): (Target, bool),
        outcome: Result<(), Fault>,
    ) -> Flow {
        common.inbox.budget.release(reservation);
        let (id, body) = (incoming.id, Body::Stored(target.into_allocated().unwrap_or_default()));
        match (receive, outcome) {
            (Some(receive), Ok(())) => common.give(Some(self), Message { incoming, body }, receive),
            (None, Ok(())) => {
                self.replace_body(common, id, body);
                if is_kept {
                    self.release_sender(common, id);
                }
            }
            (Some(receive), Err(fault)) => {
                self.queue(common, Frame::Done { id, outcome: Err(fault.for_sender()) }, Span::EMPTY);
                common.inbox.finish(&mut common.requests, receive, &incoming, outcome);
            }
            (None, Err(fault)) => self.lose_message(common, id, fault),
        }
        self.flow(common)
    }
}
