//! Connects a path's queue pairs, by the method of its route: directly, by `xrc` or by `rdmacm`.

mod attributes;
mod events;
mod rdmacm;
mod xrc;

use std::io;

use zerocopy::little_endian::U32;

use crate::rdma::Rdma;
use crate::rdma::rail::Rail;
use crate::rdma::settings::ServiceLevel;
use crate::rdma::setup::{out_of_turn, parse};
use crate::rdma::verbs::ib::{QueuePair, sys};
use crate::rdma::verbs::pairs::Way;
use crate::rdma::wire::{Terms, fabric, message, method};

impl Rail {
    /// Creates a queue pair that sends, of the type `kind`.
    pub fn create_pair(&mut self, kind: u32) -> io::Result<QueuePair> {
        let (shared, sizes) = (self.receiver.shared.as_ref(), self.connections.inline_sizes);
        let mut outcome = Err(io::ErrorKind::Unsupported.into());
        for (place, &inline_bytes) in sizes.iter().enumerate() {
            outcome = QueuePair::new(kind, &self.completions, shared, self.pair_sizes(inline_bytes));
            if outcome.is_ok() {
                self.connections.inline_sizes = &sizes[place..];
                break;
            }
        }
        outcome
    }
}

impl Rdma {
    /// Makes what the peer must know of before the two can connect, and writes it into our terms.
    pub fn prepare_connection(&mut self, slot: usize, index: usize, own: &mut Terms) -> io::Result<()> {
        let (address, rail) = (self.paths[slot].route.own, &mut self.rails[index]);
        own.queue = rail.receiver.shared.as_ref().map_or(0, |shared| shared.number).into();
        own.domain = rail.connections.domain.as_ref().map_or(0, |(_, name)| *name).into();
        if address.method != method::XRC {
            let pair = rail.create_pair(sys::QPT_RC)?;
            own.pair.number = pair.number.into();
            self.attach(slot, index, pair);
        }
        if address.method == method::RDMACM && !self.paths[slot].dialled {
            own.listener = self.listener(index, &address)?.into();
        }
        self.paths[slot].connection.service_level = match self.settings.service_level {
            ServiceLevel::Fixed(level) => Some(level),
            ServiceLevel::PathRecord
                if address.fabric == fabric::INFINIBAND && address.method != method::RDMACM =>
            {
                self.ask_for_service_level(slot, index)?
            }
            _ => Some(0),
        };
        Ok(())
    }

    /// Takes the steps that have become possible, once both sides have the other's terms.
    pub fn advance_connection(&mut self, slot: usize) -> io::Result<()> {
        let path = &mut self.paths[slot];
        let is_connected = path.setup()?.connected;
        match path.route.own.method {
            _ if path.connection.service_level.is_none() => {}
            method::XRC => self.advance_xrc(slot)?,
            method::RDMACM => self.advance_rdmacm(slot)?,
            _ if is_connected => {}
            _ => {
                let (rail, sender) = path.rail.zip(path.sender).ok_or_else(out_of_turn)?;
                let (own, rail) = (path.setup()?.own.pair, &self.rails[rail]);
                let way = Way::of(path, rail, &self.settings)?;
                way.connect(&rail.transmitter.senders[sender].pair, sys::QPT_RC, own, path.peer.pair)?;
                path.setup()?.connected = true;
            }
        }
        Ok(())
    }

    pub fn take_connection_message(&mut self, slot: usize, kind: u8, body: &[u8]) -> io::Result<()> {
        let path = &mut self.paths[slot];
        match (path.route.own.method, kind) {
            (method::XRC, message::OFFER) => path.connection.offer = Some(parse(body)?),
            (method::XRC, message::ANSWER) => self.take_xrc_answer(slot, parse::<U32>(body)?.get())?,
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }
}
