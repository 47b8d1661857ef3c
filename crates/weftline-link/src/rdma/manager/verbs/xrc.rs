//! XRC: a process has one sending queue pair for each host, and names the process in each request.
//!
//! The first process that we meet on a host makes the receiving pair there, in the domain that the user's
//! processes share. Later ones take a share in that pair, so it lasts as long as any of them needs it.

use std::io;

use zerocopy::IntoBytes;

use crate::rdma::Rdma;
use crate::rdma::setup::out_of_turn;
use crate::rdma::transmit::Host;
use crate::rdma::verbs::ib::{QueuePair, sys};
use crate::rdma::verbs::pairs::Way;
use crate::rdma::wire::{PairEnd, message};

impl Rdma {
    /// Finds or makes the sender for a path's host, and offers it to the peer.
    pub fn advance_xrc(&mut self, slot: usize) -> io::Result<()> {
        let path = &mut self.paths[slot];
        if path.connection.offer.is_some() {
            self.answer_xrc_offer(slot)?;
        }
        let path = &mut self.paths[slot];
        let rail = &mut self.rails[path.rail.ok_or_else(out_of_turn)?];
        if path.sender.is_none() {
            let way = (path.peer.domain.get(), path.route.own.address, path.route.yours.address);
            let known = rail
                .transmitter
                .senders
                .iter()
                .find(|(_, sender)| sender.host.is_some_and(|host| host.way == way));
            path.sender = known.map(|(index, _)| index);
            if path.sender.is_none() {
                let pair = rail.create_pair(sys::QPT_XRC_SEND)?;
                let setup = path.setup()?;
                (setup.own.pair.number, setup.begun) = (pair.number.into(), true);
                let offer = setup.own.pair;
                path.sender = Some(rail.transmitter.add(pair, Some(Host { way, receiver: None })));
                path.tell(message::OFFER, offer.as_bytes())?;
            }
        }
        // Otherwise the path that made the sender is still waiting for its answer.
        let receiver = path.sender.and_then(|sender| rail.transmitter.senders[sender].host?.receiver);
        if let (false, Some(receiver)) = (path.setup()?.begun, receiver) {
            path.setup()?.begun = true;
            path.tell(
                message::OFFER,
                PairEnd { receiver: receiver.into(), ..PairEnd::default() }.as_bytes(),
            )?;
        }
        path.setup()?.connected = path.connection.answered && path.connection.xrc_receiver.is_some();
        Ok(())
    }

    fn answer_xrc_offer(&mut self, slot: usize) -> io::Result<()> {
        let path = &mut self.paths[slot];
        let rail = &self.rails[path.rail.ok_or_else(out_of_turn)?];
        let offer = path
            .connection
            .offer
            .take()
            .filter(|_| path.connection.xrc_receiver.is_none())
            .ok_or_else(out_of_turn)?;
        let shared = rail.receiver.shared.as_ref().ok_or_else(out_of_turn)?;
        let receiver = if offer.receiver == 0 {
            let receiver =
                QueuePair::new(sys::QPT_XRC_RECV, &rail.completions, Some(shared), sys::QpCap::default())?;
            Way::of(path, rail, &self.settings)?.connect(
                &receiver,
                sys::QPT_XRC_RECV,
                PairEnd::default(),
                offer,
            )?;
            receiver
        } else {
            QueuePair::open(shared, offer.receiver.get())?
        };
        (path.inbound, path.connection.xrc_receiver) = (receiver.number, Some(receiver));
        path.tell(message::ANSWER, &path.inbound.to_le_bytes())
    }

    pub fn take_xrc_answer(&mut self, slot: usize, receiver: u32) -> io::Result<()> {
        let path = &mut self.paths[slot];
        let (rail, sender) = path.rail.zip(path.sender).ok_or_else(out_of_turn)?;
        let way = Way::of(path, &self.rails[rail], &self.settings)?;
        let was_answered = std::mem::replace(&mut path.connection.answered, true);
        let setup = path.setup()?;
        if !setup.begun || was_answered {
            return Err(out_of_turn());
        }
        let ours = &mut self.rails[rail].transmitter.senders[sender];
        let Some(host) = ours.host.as_mut().filter(|host| host.receiver.is_none()) else { return Ok(()) };
        way.connect(
            &ours.pair,
            sys::QPT_XRC_SEND,
            setup.own.pair,
            PairEnd { number: receiver.into(), ..PairEnd::default() },
        )?;
        host.receiver = Some(receiver);
        let waiting = self
            .paths
            .iter()
            .filter(|(other, path)| *other != slot && (path.rail, path.sender) == (Some(rail), Some(sender)));
        for other in waiting.map(|(other, _)| other).collect::<Vec<_>>() {
            let outcome = self.advance(other);
            self.check(other, outcome);
        }
        Ok(())
    }
}
