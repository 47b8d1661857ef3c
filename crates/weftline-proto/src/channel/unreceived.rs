//! The peer's messages that have no receive yet, and whose sends wait for an answer.

use hashbrown::HashMap;
use weftline_link::Span;

use super::Channel;
use crate::common::Common;
use crate::completion::Fault;
use crate::frame::Frame;
use crate::inbox::Position;
use crate::message::{Body, Message};

/// Where each is in the inbox, by its id.
pub(super) type Unreceived = HashMap<u64, Position>;

impl Channel {
    /// Notes where such a message is now, or that a receive has it.
    pub fn locate(&mut self, id: u64, position: Option<Position>) {
        match position.filter(|_| id != 0) {
            Some(position) => self.unreceived.insert(id, position),
            None => self.unreceived.remove(&id),
        };
    }

    pub(super) fn unreceived<'a>(&self, common: &'a mut Common, id: u64) -> Option<&'a mut Message> {
        common.inbox.message_at(*self.unreceived.get(&id)?)
    }

    pub(super) fn replace_body(&self, common: &mut Common, id: u64, body: Body) -> Option<Body> {
        common.inbox.replace_body(*self.unreceived.get(&id)?, body)
    }

    /// Completes the send of one whose bytes are here. It then outlasts its channel.
    pub(super) fn release_sender(&mut self, common: &mut Common, id: u64) {
        if let Some(message) = self.unreceived(common, id) {
            message.incoming.id = 0;
        }
        self.unreceived.remove(&id);
        self.queue(common, Frame::Done { id, outcome: Ok(()) }, Span::EMPTY);
    }

    /// Drops one and tells its sender.
    pub(super) fn lose_message(&mut self, common: &mut Common, id: u64, fault: Fault) {
        self.drop_message(common, id, fault);
        self.queue(common, Frame::Done { id, outcome: Err(fault.for_sender()) }, Span::EMPTY);
    }

    /// A claim stays, and its receive fails unless the bytes are here.
    fn drop_message(&mut self, common: &mut Common, id: u64, fault: Fault) {
        match self.unreceived.remove(&id) {
            Some(Position::Waiting(context, slot)) => {
                let message = common.inbox.remove_waiting(context, slot as usize);
                common.inbox.tracer.forget(message.incoming.arrival);
            }
            Some(claim) => {
                if let Some(message) = common.inbox.message_at(claim).filter(|it| !it.body.is_here()) {
                    message.body = Body::Lost(fault);
                }
            }
            None => {}
        }
    }

    /// Loses one, unless it has been claimed. Returns whether it was still waiting.
    pub(super) fn turn_away(&mut self, common: &mut Common, id: u64, fault: Fault) -> bool {
        let is_waiting = matches!(self.unreceived.get(&id), Some(Position::Waiting(..)));
        if is_waiting && self.rendezvous.is_receiving(id) {
            // Its sender is told once no device reads it.
            self.drop_message(common, id, fault);
            self.fail_rendezvous_receive(common, id, fault);
        } else if is_waiting {
            self.lose_message(common, id, fault);
        }
        is_waiting
    }

    /// Their ids, in an order that does not depend on hashing.
    pub(super) fn unreceived_ids(&self) -> Vec<u64> {
        let mut ids: Vec<_> = self.unreceived.keys().copied().collect();
        ids.sort_unstable();
        ids
    }
}
