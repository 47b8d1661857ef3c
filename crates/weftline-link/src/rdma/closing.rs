//! A path's end: its failure or closing, and the release of its buffers.

use std::net::Shutdown;
use std::time::{Duration, Instant};

use super::path::Stage;
use super::pending::{PendingRdma, Purpose};
use super::transmit::Ends;
use super::wire::{message, method};
use super::{Rdma, path_id};
use crate::PathEvent;

/// How long a closed path waits for the peer's adapter to take its last frames.
pub const LINGER: Duration = Duration::from_millis(500);
/// Under XRC a peer's packets still get in after we close, until it has noticed.
const XRC_GRACE: Duration = Duration::from_millis(250);

impl Rdma {
    pub(super) fn set_deadline(&mut self, slot: usize, after: Duration) {
        let due = Instant::now() + after;
        self.paths[slot].deadline = Some(due);
        self.deadlines.insert((due, slot));
    }

    /// Ends a path for a reason, which both ends then report.
    #[cold]
    pub(super) fn fail(&mut self, slot: usize, reason: &str) {
        let path = &mut self.paths[slot];
        match path.stage {
            Stage::SettingUp | Stage::Up => {}
            Stage::Lingering => return self.finish_closing(slot),
            _ => return,
        }
        if path.stage == Stage::SettingUp && path.dialled {
            self.failures.note(path.peer_link, &path.route);
            self.surveyed = None;
        }
        (path.stage, path.deadline) = (Stage::Failed, None);
        let _ = path.tell(message::REFUSAL, &reason.as_bytes()[..reason.floor_char_boundary(600)]);
        self.news.push_death(path_id(slot), format!("{}: {reason}", path.description));
        self.disconnect(slot, reason);
    }

    /// Ends an idle path, and tells the peer that this is no failure.
    pub(super) fn rest_path(&mut self, slot: usize) {
        if let Some(path) = self.paths.get_mut(slot).filter(|path| path.stage == Stage::Up) {
            let _ = path.tell(message::REST, &[]);
            self.news.push(path_id(slot), PathEvent::Resting);
            self.fail(slot, crate::RESTING);
        }
    }

    /// Ends a sender, and with it every path that uses it.
    pub(super) fn fail_sender(&mut self, rail: usize, sender: usize, reason: &str) {
        let users =
            self.paths.iter_mut().filter(|(_, path)| (path.rail, path.sender) == (Some(rail), Some(sender)));
        let users: Vec<_> = users
            .map(|(slot, path)| {
                path.sender = None;
                slot
            })
            .collect();
        self.rails[rail].destroy_sender(sender, &mut self.work);
        for slot in users {
            self.fail(slot, reason);
        }
    }

    fn operations_of(&self, slot: usize) -> impl Iterator<Item = &PendingRdma> {
        let all = self.paths[slot].rail.into_iter().flat_map(|rail| &self.rails[rail].operations);
        all.map(|(_, operation)| operation).filter(move |operation| operation.path == slot)
    }

    /// Whether the device may be touching the user's memory for it.
    fn has_operations(&self, slot: usize) -> bool {
        self.operations_of(slot).any(PendingRdma::is_the_engines)
    }

    /// Cuts a path off from its peer and from the device.
    fn disconnect(&mut self, slot: usize, reason: &str) {
        let has_operations = self.has_operations(slot);
        let path = &mut self.paths[slot];
        path.connection.stop_receiving(!path.shared.is_empty());
        let (rail, sender, open, queue) =
            (path.rail, path.sender.take(), path.open.take(), path.peer.queue.get());
        if let (Some(rail), Some(open)) = (rail, open) {
            self.rails[rail].transmitter.return_buffer(open.buffer);
        }
        if let (Some(rail), Some(sender)) = (rail, sender) {
            let mut others = self
                .paths
                .iter()
                .filter(|(_, other)| (other.rail, other.sender) == (Some(rail), Some(sender)));
            let transmitter = &mut self.rails[rail].transmitter;
            let is_connected = transmitter.senders[sender].host.is_some_and(|host| host.receiver.is_some());
            if has_operations || !is_connected || others.clone().next().is_none() {
                self.fail_sender(
                    rail,
                    sender,
                    &format!("another path through its XRC queue pair ended ({reason})"),
                );
            } else if others.all(|(_, other)| other.peer.queue != queue) {
                // A packet for a process that has gone would break the pair for all.
                let packets = std::mem::take(&mut transmitter.senders[sender].packets);
                for packet in packets {
                    match packet.ends {
                        Ends::Buffer(buffer) if packet.queue == queue => transmitter.return_buffer(buffer),
                        _ => transmitter.senders[sender].packets.push_back(packet),
                    }
                }
            }
        }
        let path = &mut self.paths[slot];
        if let Some(control) = path.control.take() {
            // A forked child may hold the socket too.
            let _ = control.socket.shutdown(Shutdown::Both);
        }
        (path.setup, path.connection) = Default::default();
        (path.notices, path.regions, path.shared) = Default::default();
    }

    pub(super) fn close_path(&mut self, slot: usize) {
        let Some(stage @ (Stage::SettingUp | Stage::Up | Stage::Failed | Stage::Down)) =
            self.paths.get(slot).map(|path| path.stage)
        else {
            return;
        };
        self.settle(slot);
        if stage == Stage::Up && self.paths[slot].shared.is_empty() && !self.has_operations(slot) {
            self.paths[slot].stage = Stage::Lingering;
            self.lingering.insert(slot);
            self.set_deadline(slot, LINGER);
            self.probe(slot, Purpose::Farewell);
        } else {
            self.finish_closing(slot);
        }
        self.news.forget(path_id(slot));
    }

    pub(super) fn finish_closing(&mut self, slot: usize) {
        self.lingering.remove(&slot);
        let path = &mut self.paths[slot];
        path.stage = Stage::Closed;
        let grace = if path.route.own.method == method::XRC { XRC_GRACE } else { Duration::ZERO };
        self.disconnect(slot, "it was closed");
        self.set_deadline(slot, grace);
    }

    /// Acts on a path whose deadline has passed. No arrival may be waiting.
    pub(super) fn expire(&mut self, slot: usize) {
        match self.paths[slot].stage {
            Stage::Lingering => self.finish_closing(slot),
            // Under XRC a probe can outlive its path, and must not end on the slot's next one.
            Stage::Closed if self.operations_of(slot).next().is_some() => self.set_deadline(slot, XRC_GRACE),
            Stage::Closed => {
                let path = self.paths.remove(slot);
                self.unsettled.retain(|&listed| listed != slot);
                if let Some(rail) = path.rail {
                    self.rails[rail].receiver.release(&path.credits, path.inbound);
                    self.rails[rail].binder.iter_mut().for_each(|binder| binder.forget(path.peer_link));
                }
            }
            _ => self.fail(slot, "the peer did not finish setting up in time"),
        }
    }
}
