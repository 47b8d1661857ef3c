//! Sets a path up over its socket: the choice of ports, the exchange of terms, and the proof that it works.
//!
//! `wire::message` has the order. The middle, which connects the queue pairs, is the `system`'s.

use std::io;
use std::time::Duration;

use hashbrown::HashMap;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::path::{Path, SLOT_BITS, Sealing, Setup, Stage};
use super::pending::Purpose;
use super::rail::Rail;
use super::system::{Port, QueuePair, RAISE_THE_LIMIT};
use super::wire::{Choice, MAX_PORT_ADDRESSES, PairEnd, PortAddress, Terms, fabric, message};
use super::{Rdma, Source, path_id, ports, route};
use crate::cipher::Sequence;
use crate::records::{Control, Rejected};
use crate::{Greeted, Interest, PathEvent, PathId};

/// Long enough for a peer that is busy setting up a thousand others.
const SETUP_TIME: Duration = Duration::from_secs(30);

/// How often each route to each peer has failed to come up, so that others get their turn.
#[derive(Default)]
pub struct Failures(HashMap<(u64, [u8; 16], [u8; 16], u8), u32>);

impl Failures {
    pub fn note(&mut self, peer: u64, route: &Choice) {
        if self.0.len() >= 4096 {
            self.0.clear();
        }
        *self.0.entry((peer, route.own.address, route.yours.address, route.own.fabric)).or_default() += 1;
    }

    /// A route gets two tries to each of the next one's, since a peer's mishap counts against it too.
    fn rank(&self, peer: u64, route: &Choice) -> u32 {
        self.0
            .get(&(peer, route.own.address, route.yours.address, route.own.fabric))
            .map_or(0, |count| count / 2)
    }
}

pub fn out_of_turn() -> io::Error {
    io::Error::other("the peer sent a set-up message that is malformed or out of turn")
}

pub fn parse<T: FromBytes>(body: &[u8]) -> io::Result<T> {
    T::read_from_bytes(body).map_err(|_| out_of_turn())
}

impl Path {
    /// Sends a message on the socket.
    pub fn tell(&mut self, kind: u8, body: &[u8]) -> io::Result<()> {
        self.control.as_mut().ok_or(io::ErrorKind::NotConnected)?.send(&[&[kind], body].concat())
    }

    /// The next whole message on the socket.
    fn hear(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.control.as_mut().map_or(Ok(None), |control| control.receive())
    }

    pub fn setup(&mut self) -> io::Result<&mut Setup> {
        self.setup.as_deref_mut().ok_or_else(out_of_turn)
    }
}

fn addresses_of(ports: &[Port]) -> Vec<PortAddress> {
    // A port with very many addresses must not crowd out the others.
    let mut port_addresses: Vec<_> =
        ports.iter().flat_map(|port| port.addresses().iter().rev().enumerate()).collect();
    port_addresses.sort_by_key(|(place, port_address)| (port_address.fabric == fabric::ROCE_V1, *place));
    port_addresses.into_iter().take(MAX_PORT_ADDRESSES).map(|(_, port_address)| *port_address).collect()
}

impl Rdma {
    pub(super) fn begin_path(&mut self, greeted: Greeted) -> io::Result<PathId> {
        let slot = self.paths.vacant_key();
        if slot >> SLOT_BITS != 0 {
            return Err(io::Error::other("too many RDMA paths"));
        }
        greeted.socket.set_no_delay()?;
        self.reopen_devices();
        let ports = self.survey();
        let usable = ports::check_usable(&ports).map_err(io::Error::other);
        self.surveyed.take_if(|_| usable.is_err());
        let greeting = [self.identity.to_le_bytes().as_slice(), addresses_of(&ports).as_bytes()].concat();
        self.paths_made = self.paths_made.wrapping_add(1);
        let description = greeted.route();
        let socket = self.poller.watch(greeted.socket, Source::Socket.token(slot), Interest::Read)?;
        let sealing = greeted.keys.map(|keys| {
            let (sending, receiving) = (Sequence::new(keys.sending), Sequence::new(keys.receiving));
            Box::new(Sealing { protection: greeted.protection, sending, receiving })
        });
        self.paths.insert(Path {
            token: self.paths_made << SLOT_BITS | slot as u32,
            description,
            dialled: greeted.dialed,
            place: greeted.rail,
            control: Some(Box::new(Control::new(socket, greeted.setup_keys))),
            sealing,
            setup: Some(Box::new(Setup { ports, ..Setup::default() })),
            ..Path::default()
        });
        self.set_deadline(slot, SETUP_TIME);
        let outcome = usable.and_then(|()| {
            if greeted.dialed { Ok(()) } else { self.paths[slot].tell(message::GREETING, &greeting) }
        });
        self.check(slot, outcome);
        Ok(path_id(slot))
    }

    /// Fails the path if a step of its set-up did.
    pub(super) fn check(&mut self, slot: usize, outcome: io::Result<()>) {
        match outcome {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                self.fail(slot, &format!("{error}; {RAISE_THE_LIMIT}"))
            }
            Err(error) => self.fail(slot, &error.to_string()),
        }
    }

    pub(super) fn read_socket(&mut self, slot: usize) -> io::Result<()> {
        while let Some(message) = self.paths[slot].hear()? {
            let (&kind, body) = message.split_first().ok_or_else(out_of_turn)?;
            self.take_message(slot, kind, body)?;
            self.advance(slot)?;
        }
        Ok(())
    }

    fn take_message(&mut self, slot: usize, kind: u8, body: &[u8]) -> io::Result<()> {
        let path = &mut self.paths[slot];
        let (dialled, has_route) = (path.dialled, path.rail.is_some());
        let has_terms = path.setup.as_ref().is_some_and(|setup| setup.has_terms);
        match kind {
            message::REFUSAL => {
                let reason = String::from_utf8_lossy(body).replace(char::is_control, " ");
                Err(io::Error::other(format!("the peer reports: {reason}")))
            }
            message::REJECTION if path.stage == Stage::Up => {
                self.news.push(path_id(slot), PathEvent::Rejected(1));
                Err(Rejected::There.into())
            }
            message::REST if path.stage == Stage::Up => {
                self.news.push(path_id(slot), PathEvent::Resting);
                Ok(())
            }
            message::GREETING if dialled && !has_route => self.choose_route(slot, body),
            message::CHOICE if !dialled && !has_route => {
                let (peer, choice) = U64::read_from_prefix(body).map_err(|_| out_of_turn())?;
                let Choice { own: yours, yours: own } = parse(choice)?;
                path.peer_link = peer.get();
                if (own.fabric, own.method) != (yours.fabric, yours.method) {
                    return Err(out_of_turn());
                }
                self.take_route(slot, Choice { own, yours })
            }
            message::TERMS if has_route && !has_terms => {
                path.setup()?.has_terms = true;
                path.peer = parse(body)?;
                Ok(())
            }
            // The dialler's first packet may have overtaken these two.
            message::READY if has_terms || path.stage == Stage::Up => {
                path.credits.earn(parse(body)?);
                if let Some(setup) = &mut path.setup {
                    setup.peer_is_ready = true;
                }
                self.sending_lane(slot);
                Ok(())
            }
            message::PROVEN if !dialled && path.stage == Stage::Up => Ok(()),
            message::PROVEN if !dialled && path.setup()?.said_ready => {
                self.news.push(path_id(slot), path.come_up());
                Ok(())
            }
            _ if has_terms => self.take_connection_message(slot, kind, body),
            _ => Err(out_of_turn()),
        }
    }

    fn choose_route(&mut self, slot: usize, greeting: &[u8]) -> io::Result<()> {
        let (peer, theirs) = U64::read_from_prefix(greeting).map_err(|_| out_of_turn())?;
        let (peer, theirs) =
            (peer.get(), <[PortAddress]>::ref_from_bytes(theirs).map_err(|_| out_of_turn())?);
        let place = self.paths[slot].place;
        let is_sibling = |path: &&Path| path.is_live() && path.peer_link == peer && path.place != place;
        let taken: Vec<_> = self
            .paths
            .iter()
            .map(|(_, path)| path)
            .filter(is_sibling)
            .map(|path| (path.place, path.route))
            .collect();
        let path = &mut self.paths[slot];
        let own = addresses_of(&path.setup()?.ports);
        let route = route::choose_for(place, &own, theirs, &taken, |route| self.failures.rank(peer, route))
            .map_err(io::Error::other)?;
        path.peer_link = peer;
        path.tell(message::CHOICE, &[&self.identity.to_le_bytes(), route.as_bytes()].concat())?;
        self.take_route(slot, route)
    }

    /// Makes what the path needs on its port, and tells the peer.
    fn take_route(&mut self, slot: usize, route: Choice) -> io::Result<()> {
        let path = &mut self.paths[slot];
        let ports = std::mem::take(&mut path.setup()?.ports);
        let port =
            ports.into_iter().find(|port| port.addresses().contains(&route.own)).ok_or_else(out_of_turn)?;
        (path.route, path.description) = (route, port.describe(&route.own, &route.yours));
        let index = self.rail_for(port, &route.own)?;
        let (path, rail) = (&mut self.paths[slot], &mut self.rails[index]);
        path.credits.window = rail.receiver.admit()?;
        path.rail = Some(index);
        let random = getrandom::u64().map_err(io::Error::other)?;
        let mut own = Terms {
            token: path.token.into(),
            pair: PairEnd {
                first_packet: (getrandom::u32().map_err(io::Error::other)? >> 8).into(),
                ..PairEnd::default()
            },
            rail: rail.identity.into(),
            table: (rail.exposures.table.start() as u64).into(),
            table_key: rail.exposures.table.remote_key().into(),
            reads: rail.sizes.reads_served,
            password: random.to_le_bytes(),
            ..Terms::default()
        };
        self.prepare_connection(slot, index, &mut own)?;
        self.paths[slot].setup()?.own = own;
        self.paths[slot].tell(message::TERMS, own.as_bytes())
    }

    /// Gives a path a queue pair of its own.
    pub(super) fn attach(&mut self, slot: usize, rail: usize, pair: QueuePair) {
        let path = &mut self.paths[slot];
        path.inbound = pair.number;
        path.sender = Some(self.rails[rail].transmitter.add(pair, None));
    }

    fn rail_for(&mut self, port: Port, own: &PortAddress) -> io::Result<usize> {
        if let Some((index, rail)) = self.rails.iter_mut().find(|(_, rail)| rail.port.is(&port)) {
            rail.port = port;
            return Ok(index);
        }
        let token = Source::Completions.token(self.rails.vacant_key());
        Ok(self.rails.insert(Rail::open(port, own, &self.settings, &self.poller, token)?))
    }

    /// Takes every step of the set-up that has become possible.
    pub(super) fn advance(&mut self, slot: usize) -> io::Result<()> {
        if self.paths[slot].setup.as_ref().is_none_or(|setup| !setup.has_terms) {
            return Ok(());
        }
        self.advance_connection(slot)?;
        let Some(mut lane) = self.lane(slot) else { return Ok(()) };
        let setup = lane.path.setup()?;
        if setup.connected && !std::mem::replace(&mut setup.said_ready, true) {
            let credits = lane.lend();
            lane.path.tell(message::READY, &[credits])?;
        }
        // On iWARP the dialler must send first. And two fabrics can look alike and not touch.
        let (dialled, setup) = (lane.path.dialled, lane.path.setup()?);
        if dialled && setup.connected && setup.peer_is_ready && !std::mem::replace(&mut setup.probed, true) {
            if lane.rail.port.may_be_iwarp() {
                lane.send_credits();
            }
            self.probe(slot, Purpose::Proof);
        }
        Ok(())
    }

    pub(super) fn proven(&mut self, slot: usize) {
        let path = &mut self.paths[slot];
        self.news.push(path_id(slot), path.come_up());
        let outcome = path.tell(message::PROVEN, &[]);
        self.check(slot, outcome);
    }
}
