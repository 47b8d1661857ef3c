//! Telling a peer's present channel from those that have ended.
//!
//! Each contact has a number, its *epoch*, and a later one has a higher. Every call for a path says the caller's, and
//! once it has had a path, which of the other side's that was with.

use std::time::Instant;

use super::handshake::Epochs;
use super::{Connector, Order};
use crate::{Address, EndpointId};

/// What becomes of a call for a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Admission {
    Path,
    /// It belongs to a channel that has ended here, as our epoch in the answer tells its caller.
    AnswerOnly,
    /// It is out of date, or must come again once the engine has ended the old channel.
    Hangup,
}

impl Connector {
    pub(super) fn check_call(&mut self, address: &Address, theirs: Epochs, now: Instant) -> Admission {
        let id = address.id();
        if self.lost.contains(&id) {
            return Admission::Hangup;
        }
        let contact = self.contact(address, now);
        if theirs.own < contact.epochs.peer {
            Admission::Hangup
        } else if theirs.peer == 0 || theirs.peer == contact.epochs.own {
            if contact.is_stale && theirs.own != contact.epochs.peer {
                self.renew(id, now);
            }
            if self.follow_epoch(id, theirs.own) { Admission::Path } else { Admission::Hangup }
        } else if contact.wanted && !contact.is_stale {
            Admission::AnswerOnly
        } else {
            // On a path the engine can repeat its last acknowledgement, which the caller's close may wait for.
            self.renew(id, now);
            let stand_in = self.contact(address, now);
            (stand_in.epochs, stand_in.is_stale) = (Epochs { own: theirs.peer, peer: theirs.own }, true);
            Admission::Path
        }
    }

    /// Takes note of the epoch that a peer has given. Returns whether the present channel can go on with it.
    pub(super) fn follow_epoch(&mut self, id: EndpointId, epoch: u64) -> bool {
        let Some(contact) = self.contacts.get_mut(&id).filter(|contact| epoch >= contact.epochs.peer) else {
            return false;
        };
        if epoch != contact.epochs.peer && contact.has_had_path {
            self.lose(id, Some("it has given this endpoint up, and begun again"));
            return false;
        }
        if std::mem::replace(&mut contact.epochs.peer, epoch) != epoch {
            self.orders.extend(contact.paths.drain(..).map(|live| Order::Retire(live.path)));
        }
        true
    }

    /// Replaces a contact by one of a new epoch. What its introductions showed stays.
    pub(super) fn renew(&mut self, id: EndpointId, now: Instant) {
        let Some(old) = self.remove_contact(id) else { return };
        self.orders.extend(old.paths.iter().filter(|live| !live.up).map(|live| Order::Retire(live.path)));
        let new = self.contact(&old.address, now);
        (new.found_at, new.listeners) = (old.found_at, old.listeners);
        self.contacts.entry(id).and_modify(|new| new.plan(&self.own, now));
    }
}
