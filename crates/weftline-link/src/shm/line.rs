//! How one end of a pair wakes the other, and learns that it has gone.
//!
//! A pair keeps the socket that set it up while descriptors are plentiful. Past that it does without: each endpoint
//! then has one name at which all such peers wake it, and they look now and then whether that name is still there.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use weftline_sys::fork::ParentOnly;
use weftline_sys::net::{Pager, Socket};

use super::notice::Notice;
use crate::descriptors::Counted;
use crate::{Interest, Poller, Watched};

/// The token under which an endpoint's name is watched. No slot has it.
pub(super) const PAGED: u32 = u32::MAX;
/// So that a flood of pages cannot keep a look from ending.
const PAGES_PER_LOOK: usize = 64;

pub(super) enum Line {
    Socket { socket: Watched<Socket>, _counted: Counted },
    Name(Arc<Exchange>, u64),
}

impl Line {
    pub fn socket(&self) -> Option<&Socket> {
        if let Self::Socket { socket, .. } = self { Some(socket) } else { None }
    }

    pub fn wake(&self) {
        match self {
            // A full socket wakes the peer already, and a broken one is noticed by reading it.
            Self::Socket { socket, .. } => _ = Notice::Wake.send(socket, &[]),
            Self::Name(exchange, name) => exchange.page(*name),
        }
    }

    /// Whether the peer's endpoint has ended.
    pub fn is_dead(&self) -> bool {
        match self {
            Self::Socket { socket, .. } => socket.has_hung_up(),
            Self::Name(exchange, name) => exchange.is_vacant(*name),
        }
    }
}

fn text(name: u64) -> String {
    format!("weftline-pager-{name:016x}")
}

/// What serves all the pairs of an endpoint that have no socket.
pub(super) struct Exchange {
    name: u64,
    incoming: Watched<Pager>,
    outgoing: Mutex<Outgoing>,
}

struct Outgoing {
    pager: ParentOnly<Pager>,
    /// The names that could not be paged for want of a descriptor.
    owed: BTreeSet<u64>,
}

impl Exchange {
    pub fn open(name: u64, poller: &Poller) -> io::Result<Self> {
        let incoming = poller.watch(Pager::bind(&text(name))?, PAGED, Interest::Read)?;
        let outgoing = Outgoing { pager: ParentOnly::new(Pager::new()?), owed: BTreeSet::new() };
        Ok(Self { name, incoming, outgoing: outgoing.into() })
    }

    fn outgoing(&self) -> MutexGuard<'_, Outgoing> {
        self.outgoing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn page(&self, name: u64) {
        let (mut outgoing, text) = (self.outgoing(), text(name));
        if outgoing.pager.page(&text).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            // Peers that are slow may hold all its room. If a new one has none either, this peer has been paged.
            match Pager::new() {
                Ok(fresh) => {
                    let _ = fresh.page(&text);
                    outgoing.pager = ParentOnly::new(fresh);
                }
                Err(_) => _ = outgoing.owed.insert(name),
            }
        }
    }

    pub fn page_owed(&self) {
        let owed = std::mem::take(&mut self.outgoing().owed);
        owed.into_iter().for_each(|name| self.page(name));
    }

    fn is_vacant(&self, name: u64) -> bool {
        // A thread in another network namespace would see no name at all.
        let pager = &self.outgoing().pager;
        pager.is_vacant(&text(name)) && !pager.is_vacant(&text(self.name))
    }

    pub fn clear(&self) {
        (0..PAGES_PER_LOOK).take_while(|_| self.incoming.take()).for_each(drop);
    }
}
