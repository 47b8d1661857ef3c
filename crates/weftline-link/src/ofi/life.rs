//! A path's set-up over its socket, the checks on its health, and its end.

use std::io;
use std::net::Shutdown;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::path::{Path, Peer, Sealing, Stage};
use super::rail::{LEAST_PACKET_BYTES, Rail, Request, SEND_BUFFERS};
use super::wire::{Hello, SLOT_BITS, message};
use super::{Ofi, Source, choice, path_id};
use crate::cipher::Sequence;
use crate::records::{Control, Rejected};
use crate::{Greeted, IDLE_PULSES, Interest, PathEvent, PathId};

const SETUP_TIME: Duration = Duration::from_secs(10);
/// How long a closed path waits for the peer to take its last frames.
pub const LINGER: Duration = Duration::from_millis(500);
/// How often paths are looked at while any has something under way. No acknowledgement waits longer.
pub const CHECK: Duration = Duration::from_millis(25);
/// A provider says nothing of a dead peer, so after so many checks with no acknowledgement a path is in doubt.
const CHECKS_TO_DOUBT: u32 = 20;

fn out_of_turn() -> io::Error {
    io::Error::other("the peer sent a set-up message that is malformed or out of turn")
}

impl Ofi {
    pub(super) fn begin_path(&mut self, greeted: Greeted) -> io::Result<PathId> {
        let slot = self.paths.vacant_key();
        if slot >> SLOT_BITS != 0 {
            return Err(io::Error::other("too many ofi paths"));
        }
        greeted.keep_watch()?;
        let rail = choice::for_path(&self.offers, greeted.ends().map(|(ours, _)| ours.ip()), greeted.rail);
        let offer = &self.offers[rail];
        let description = format!("{} {} ({})", offer.domain(), greeted.route(), offer.label());
        let socket = self.poller.watch(greeted.socket, Source::Socket.token(slot), Interest::Read)?;
        self.paths.insert(Path {
            token: getrandom::u64().map_err(io::Error::other)? << SLOT_BITS | slot as u64,
            rail,
            description,
            dialled: greeted.dialed,
            protection: Some(greeted.protection),
            sealing: greeted.keys.map(|keys| {
                Box::new(Sealing {
                    sending: Sequence::new(keys.sending),
                    receiving: Sequence::new(keys.receiving),
                })
            }),
            control: Some(Box::new(Control::new(socket, greeted.setup_keys))),
            deadline: Some(Instant::now() + SETUP_TIME),
            ..Path::default()
        });
        self.is_stirred = true;
        if greeted.dialed {
            let outcome = self.say_hello(slot);
            self.check(slot, outcome);
        }
        Ok(path_id(slot))
    }

    /// A rail is opened for its first path, so an endpoint that has no ofi peer pins nothing and polls nothing.
    fn open_rail(&mut self, index: usize) -> io::Result<&mut Rail> {
        let rail = match self.rails[index].take() {
            Some(rail) => rail,
            None => Rail::open(&self.offers[index], &self.settings)?,
        };
        Ok(self.rails[index].insert(rail))
    }

    fn say_hello(&mut self, slot: usize) -> io::Result<()> {
        let Path { token, rail: index, .. } = self.paths[slot];
        let label = self.offers[index].label();
        let rail = self.open_rail(index)?;
        let hello = Hello {
            token: token.into(),
            packet_bytes: (rail.packet_bytes as u32).into(),
            label_len: label.len() as u8,
        };
        let body = [hello.as_bytes(), label.as_bytes(), &rail.port.name].concat();
        self.paths[slot].tell(message::HELLO, &body)
    }

    /// Each end knows the other's address before a packet goes, which efa-direct needs. The first answer proves the path.
    fn take_hello(&mut self, slot: usize, body: &[u8]) -> io::Result<()> {
        let (hello, rest) = Hello::read_from_prefix(body).map_err(|_| out_of_turn())?;
        let (label, name) = rest.split_at_checked(hello.label_len.into()).ok_or_else(out_of_turn)?;
        let (index, theirs) = (self.paths[slot].rail, String::from_utf8_lossy(label));
        let ours = self.offers[index].label();
        if theirs != ours {
            return Err(io::Error::other(format!(
                "one end has the provider {ours:?} and the other {theirs:?}; set WEFTLINE_LIBFABRIC_PROVIDER"
            )));
        }
        let rail = self.open_rail(index)?;
        let packet_bytes = rail.packet_bytes.min(hello.packet_bytes.get() as usize);
        if packet_bytes < LEAST_PACKET_BYTES {
            return Err(out_of_turn());
        }
        let peer =
            Peer { address: rail.meet(name)?, name: name.into(), token: hello.token.get(), packet_bytes };
        let path = &mut self.paths[slot];
        (path.peer, path.outgoing.is_urgent) = (Some(peer), path.dialled);
        if path.dialled {
            self.list(slot);
            return Ok(());
        }
        self.say_hello(slot)
    }

    pub(super) fn read_socket(&mut self, slot: usize) -> io::Result<()> {
        while let Some(path) = self.paths.get_mut(slot)
            && let Some(told) = path.control.as_mut().map_or(Ok(None), |control| control.receive())?
        {
            match (told.split_first().ok_or_else(out_of_turn)?, path.stage) {
                ((&message::HELLO, body), Stage::SettingUp) if path.peer.is_none() => {
                    self.take_hello(slot, body)?
                }
                ((&message::REFUSAL, reason), _) => {
                    let reason = String::from_utf8_lossy(reason).replace(char::is_control, " ");
                    return Err(io::Error::other(format!("the peer reports: {reason}")));
                }
                ((&message::REJECTION, _), Stage::Up) => {
                    self.news.push(path_id(slot), PathEvent::Rejected(1));
                    return Err(Rejected::There.into());
                }
                ((&message::REST, _), Stage::Up) => self.news.push(path_id(slot), PathEvent::Resting),
                _ => return Err(out_of_turn()),
            }
        }
        Ok(())
    }

    /// Fails the path if a step did.
    #[inline]
    pub(super) fn check(&mut self, slot: usize, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            self.fail(slot, &error.to_string());
        }
    }

    /// Ends a path for a reason, which both ends then report.
    #[cold]
    pub(super) fn fail(&mut self, slot: usize, reason: &str) {
        let path = &mut self.paths[slot];
        match path.stage {
            Stage::SettingUp | Stage::Up => {
                (path.stage, path.deadline) = (Stage::Failed, None);
                let _ = path.tell(message::REFUSAL, &reason.as_bytes()[..reason.floor_char_boundary(600)]);
                self.news.push_death(path_id(slot), format!("{}: {reason}", path.description));
            }
            Stage::Lingering => path.deadline = Some(Instant::now()),
            Stage::Failed | Stage::Down | Stage::Closed => {}
        }
        hang_up(path);
        self.is_stirred = true;
    }

    pub(super) fn rest_path(&mut self, slot: usize) {
        if let Some(path) = self.paths.get_mut(slot).filter(|path| path.stage == Stage::Up) {
            let _ = path.tell(message::REST, &[]);
            self.news.push(path_id(slot), PathEvent::Resting);
            self.fail(slot, crate::RESTING);
        }
    }

    /// Ends a rail and its paths. On return the provider touches no memory for them. The next path starts a new one.
    #[cold]
    pub(super) fn lose_rail(&mut self, index: usize, reason: &str) {
        for slot in
            Vec::from_iter(self.paths.iter().filter(|(_, path)| path.rail == index).map(|(slot, _)| slot))
        {
            self.fail(slot, reason);
            self.review_ahead(Some(slot));
            let path = &mut self.paths[slot];
            (path.peer, path.outgoing, path.fetches, path.leases) = Default::default();
        }
        self.rails[index] = None;
    }

    pub(super) fn close_path(&mut self, slot: usize) {
        let Some(path) = self.paths.get_mut(slot).filter(|path| path.stage != Stage::Lingering) else {
            return;
        };
        let (was_up, index) = (path.stage == Stage::Up, path.rail);
        (path.stage, path.deadline) = (Stage::Lingering, Some(Instant::now() + LINGER));
        for request in path.outgoing.requests.iter() {
            if let Request::Read { fetch, .. } = request {
                path.fetches.entry(*fetch).and_modify(|fetch| fetch.reads -= 1);
            }
        }
        path.outgoing.requests.retain(|request| matches!(request, Request::Send { .. }));
        path.outgoing.is_urgent = was_up && !path.outgoing.is_flushed();
        self.review_ahead(Some(slot));
        self.list(slot);
        self.reclaim(index, |link| link.paths[slot].lends_memory());
        self.flush_all();
        self.news.forget(path_id(slot));
        if !was_up || self.paths[slot].outgoing.is_flushed() {
            self.free_path(slot);
        }
    }

    fn free_path(&mut self, slot: usize) {
        let mut path = self.paths.remove(slot);
        hang_up(&mut path);
        self.unsettled.retain(|&listed| listed != slot);
        let Some(rail) = &mut self.rails[path.rail] else { return };
        if let Some(peer) = &path.peer {
            let waiting = path.outgoing.requests.iter().filter_map(|request| match request {
                Request::Send { buffer, .. } => Some(*buffer),
                Request::Read { .. } => None,
            });
            let unposted = Vec::from_iter(waiting.chain(path.outgoing.open.map(|(buffer, _)| buffer)));
            rail.orphans += path.outgoing.buffers - unposted.len();
            unposted.into_iter().for_each(|buffer| rail.return_buffer(buffer));
            path.fetches.keys().for_each(|fetch| _ = rail.sinks.remove(fetch));
            rail.leave(&peer.name);
        }
        // A new endpoint is also the one sure cure for a provider that has given a peer up.
        let is_wanted = |other: &Path| other.rail == path.rail && other.stage == Stage::SettingUp;
        if rail.orphans > SEND_BUFFERS / 4
            || (rail.is_unused() && !self.paths.iter().any(|(_, other)| is_wanted(other)))
        {
            self.lose_rail(path.rail, "its endpoint was closed, to take back what was sent to lost peers");
        }
    }

    /// Looks after every path. Returns whether any has something under way.
    pub(super) fn check_paths(&mut self, now: Instant, is_pulse: bool) -> bool {
        let mut is_busy = false;
        for slot in 0..self.paths.capacity() {
            let Some(path) = self.paths.get(slot) else { continue };
            let is_late = path.deadline.is_some_and(|deadline| deadline <= now);
            match path.stage {
                Stage::SettingUp if is_late => self.fail(slot, "no packet crossed the fabric in time"),
                Stage::Lingering if is_late || path.outgoing.is_flushed() => self.free_path(slot),
                Stage::Up | Stage::Lingering => is_busy |= self.check_health(slot, is_pulse),
                Stage::SettingUp => is_busy = true,
                Stage::Failed | Stage::Down | Stage::Closed => {}
            }
        }
        is_busy
    }

    fn check_health(&mut self, slot: usize, is_pulse: bool) -> bool {
        let Path { outgoing, incoming, health, fetches, leases, stage, .. } = &mut self.paths[slot];
        let has_moved =
            std::mem::replace(&mut health.acknowledged, outgoing.acknowledged) != outgoing.acknowledged;
        let was_doubted = health.silent >= CHECKS_TO_DOUBT;
        health.silent = if has_moved || outgoing.is_flushed() { 0 } else { health.silent.saturating_add(1) };
        if is_pulse {
            let is_same =
                std::mem::replace(&mut health.at_pulse, [outgoing.next, incoming.next]) == health.at_pulse;
            health.idle_pulses =
                if is_same && leases.is_empty() { health.idle_pulses.saturating_add(1) } else { 0 };
        }
        let doubt =
            (was_doubted != (health.silent >= CHECKS_TO_DOUBT)).then_some(PathEvent::Doubted(!was_doubted));
        let idleness = (is_pulse && health.idle_pulses > IDLE_PULSES).then_some(PathEvent::Idle);
        for event in doubt.into_iter().chain(idleness).filter(|_| *stage == Stage::Up) {
            self.news.push(path_id(slot), event);
        }
        incoming.must_answer |= incoming.next != incoming.told;
        let (needs_probe, must_answer) = (outgoing.is_flushed() && !fetches.is_empty(), incoming.must_answer);
        let is_busy = !(outgoing.is_flushed() && fetches.is_empty());
        // Reads and notices are not acknowledged, so an empty packet stands in for them.
        if needs_probe {
            self.lane(slot).map(|mut lane| lane.open());
        }
        if needs_probe || must_answer {
            self.list(slot);
        }
        is_busy
    }
}

fn hang_up(path: &mut Path) {
    // A forked child may hold the socket too.
    path.control.take().map(|control| control.socket.shutdown(Shutdown::Both));
}
