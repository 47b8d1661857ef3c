//! Remote memory access, from the side that owns the memory: checks and answers.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use smallvec::SmallVec;
use weftline_link::{Link, MAX_PAYLOAD, PathId, Rights, Share, Span, SpanMut};

use super::Accesses;
use crate::atomic::Operation;
use crate::channel::ops::Op;
use crate::channel::rendezvous::{Purpose, RendezvousReceive};
use crate::channel::{Channel, Violation, checked_ticket};
use crate::common::Common;
use crate::completion::{Fault, Kind};
use crate::frame::{Extent, Frame, SERVED};
use crate::limits::{MAX_ACCESSES, MAX_ATOMIC_BYTES, MAX_NOTIFICATIONS, MAX_SENT_PIECES, access_weight};
use crate::memory::{Source, Target};
use crate::region::{Notification, Region, locate};

/// The peer's accesses to our regions.
#[derive(Debug, Default)]
pub(super) struct Served {
    /// The paths along which each region has been shared, or is about to be. Just these regions list
    /// the peer among their users.
    regions: HashMap<u64, SmallVec<[PathId; 2]>>,
    /// The shares that the next pump makes, unless their regions have been revoked.
    to_offer: Vec<(PathId, u64)>,
    /// The region's key and the transfer's id, for each long put or get under way.
    transfers: BTreeSet<(u64, u64)>,
    /// Their weight, which never exceeds [`MAX_ACCESSES`].
    weight: usize,
    /// The key of each get in `transfers`, by its id.
    get_keys: HashMap<u64, u64>,
    /// The gets that the next pump starts, unless they have ended.
    to_serve: Vec<u64>,
    /// The list for the peer's next access, within [`MAX_SENT_PIECES`].
    pieces: Vec<[u64; 2]>,
    /// How many notifications the peer has sent. It stays within [`MAX_NOTIFICATIONS`] of those taken.
    notifications_received: u64,
    /// How many of those our user has taken, or their puts have failed.
    notifications_taken: u64,
}

impl Served {
    pub fn forget_path(&mut self, path: PathId) {
        for paths in self.regions.values_mut() {
            paths.retain(|shared| *shared != path);
        }
        self.to_offer.retain(|offer| offer.0 != path);
    }

    fn start_transfer(&mut self, key: u64, id: u64, weight: usize) {
        self.transfers.insert((key, id));
        self.weight += weight;
    }
}

impl Accesses {
    pub fn notifications_taken(&self) -> u64 {
        self.served.notifications_taken
    }

    /// A long put or get of the peer's has ended.
    pub fn end_transfer(&mut self, key: u64, id: u64, weight: usize) {
        self.served.transfers.remove(&(key, id));
        self.served.weight -= weight;
    }
}

fn writable(bytes: Span<'static>) -> SpanMut<'static> {
    // SAFETY: a region's bytes came from a `SpanMut`.
    unsafe { SpanMut::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) }
}

impl Channel {
    /// Strikes the peer from the users of our regions.
    pub(in crate::channel) fn leave_regions(&mut self, common: &mut Common) {
        for (key, _) in self.accesses.served.regions.drain() {
            if let Some(region) = common.regions.get_mut(&key) {
                region.peers.remove(&self.peer);
            }
        }
    }

    /// Fails the peer's transfers in a region that has been closed.
    pub fn revoke(&mut self, common: &mut Common, links: &mut impl Link, key: u64) {
        let served = &mut self.accesses.served;
        served.regions.remove(&key);
        let ids: Vec<_> = served.transfers.range((key, 0)..=(key, u64::MAX)).map(|&(_, id)| id).collect();
        for id in ids {
            if id & SERVED == 0 {
                self.fail_rendezvous_receive(common, id, Fault::BadKey);
                self.stop_rdma(common, links, id, true);
            } else {
                self.stop_serving(common, id);
                self.answer(common, id & !SERVED, Err(Fault::BadKey));
            }
        }
    }

    /// Has a region shared along the active path.
    pub fn share(&mut self, common: &mut Common, key: u64) {
        if let Some(path) = self.paths.active() {
            let _ = self.region(common, path, key, Rights::READ);
        }
    }

    /// The region for an access that needs `right`. Its first use along a path has it shared there.
    fn region<'a>(
        &mut self,
        common: &'a mut Common,
        path: PathId,
        key: u64,
        right: Rights,
    ) -> Result<&'a Region, Fault> {
        let region = common.regions.get_mut(&key).ok_or(Fault::BadKey)?;
        let paths = self.accesses.served.regions.entry(key).or_default();
        if !paths.contains(&path) {
            paths.push(path);
            region.peers.insert(self.peer);
            // Only what we serve ourselves can be stopped at once, or counted.
            if region.parent.is_none() && !region.is_counted {
                self.accesses.served.to_offer.push((path, key));
                self.mark(common);
            }
        }
        common.has_served = true;
        let region = &common.regions[&key];
        if region.rights.contains(right) { Ok(region) } else { Err(Fault::Forbidden) }
    }

    fn bytes(
        &mut self,
        common: &mut Common,
        path: PathId,
        extent: Extent,
        right: Rights,
    ) -> Result<Span<'static>, Fault> {
        let region = self.region(common, path, extent.key, right)?;
        locate(region.bytes, region.base, extent.offset, extent.len)
    }

    /// The parts of a region that an access concerns, and the weight of that access.
    fn parts(
        &mut self,
        common: &mut Common,
        path: PathId,
        extent: Extent,
        right: Rights,
    ) -> Result<(Result<Vec<Span<'static>>, Fault>, usize), Violation> {
        let mut pieces = std::mem::take(&mut self.accesses.served.pieces);
        let weight = access_weight(pieces.len());
        if !extent.listed {
            pieces.push([extent.offset, extent.len]);
        }
        if pieces.iter().try_fold(0u64, |sum, piece| sum.checked_add(piece[1])) != Some(extent.len)
            || extent.len > isize::MAX as u64
        {
            return Err(Violation("sent pieces that do not add up"));
        }
        if self.accesses.served.weight + weight > MAX_ACCESSES {
            return Err(Violation("started more accesses than may be open"));
        }
        let region = self.region(common, path, extent.key, right);
        Ok((
            region.and_then(|region| {
                // `collect` cannot tell the length of what may fail, and would grow the vector step by step.
                let mut parts = Vec::with_capacity(pieces.len());
                for &[offset, len] in &pieces {
                    parts.push(locate(region.bytes, region.base, offset, len)?);
                }
                Ok(parts)
            }),
            weight,
        ))
    }

    /// Ends an access with what it read. Id 0 is told only of failure.
    fn answer(&mut self, common: &mut Common, id: u64, outcome: Result<Span<'_>, Fault>) {
        if id != 0 || outcome.is_err() {
            let payload = outcome.unwrap_or(Span::EMPTY);
            self.active_traffic().bytes_sent += payload.len() as u64;
            self.queue(common, Frame::Done { id, outcome: outcome.map(|_| ()) }, payload);
        }
    }

    pub(in crate::channel) fn serve(
        &mut self,
        common: &mut Common,
        path: PathId,
        frame: Frame,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        if let Frame::Put { notify: Some(_), .. }
        | Frame::PutHeader { notify: Some(_), .. }
        | Frame::Notify { .. } = frame
        {
            self.accesses.served.notifications_received += 1;
            if self.accesses.served.notifications_received
                > self.accesses.served.notifications_taken + MAX_NOTIFICATIONS
            {
                return Err(Violation("sent more notifications than may wait"));
            }
        }
        match frame {
            Frame::Put { key, offset, id, notify } => {
                let extent = Extent { key, offset, len: payload.len() as u64, listed: false };
                let written = self.bytes(common, path, extent, Rights::WRITE).and_then(|bytes| {
                    if common.devices.has_region(key) {
                        return common.devices.write(key, bytes, payload);
                    }
                    writable(bytes).copy_from(payload);
                    Ok(())
                });
                self.traffic[path.link().index()].bytes_received += extent.len;
                self.end_put(common, extent, notify, written.is_ok());
                self.answer(common, id, written.map(|_| Span::EMPTY));
            }
            Frame::Notify { extent, data } => {
                let open = self.region(common, path, extent.key, Rights::WRITE).is_ok();
                self.notify(common, extent, Some(data), open);
            }
            Frame::PutHeader { extent, id, notify, pushed, total } => {
                let (ticket, id) = (checked_ticket(payload)?, self.check_new(id)?);
                let (parts, weight) = self.parts(common, path, extent, Rights::WRITE)?;
                let target = parts.and_then(|parts| match common.devices.has_region(extent.key) {
                    true => common.devices.target(extent.key, &parts),
                    false => Ok(Target::scatter(parts.into_iter().map(writable))),
                });
                match target {
                    Ok(target) => {
                        self.accesses.served.start_transfer(extent.key, id, weight);
                        let receive = RendezvousReceive::new(
                            Purpose::Put { extent, notify, weight },
                            target,
                            extent.len as usize,
                        )
                        .part_of(total as usize);
                        self.start_rendezvous_receive(common, id, receive, ticket, pushed as usize);
                    }
                    Err(fault) => {
                        self.end_put(common, extent, notify, false);
                        self.answer(common, id, Err(fault));
                    }
                }
            }
            Frame::Get { extent, id } if !extent.listed && extent.len <= MAX_PAYLOAD as u64 => {
                let bytes = self.bytes(common, path, extent, Rights::READ);
                if bytes.is_ok() {
                    common.count_access(extent.key, |counts| counts.reads += 1);
                }
                match bytes {
                    Ok(bytes) if common.devices.has_region(extent.key) => {
                        let copy = common.devices.read(extent.key, bytes);
                        self.answer(common, id, copy.as_deref().map(Span::from).map_err(|fault| *fault));
                    }
                    bytes => self.answer(common, id, bytes),
                }
            }
            Frame::Get { extent, id } => self.serve_long_get(common, path, extent, id)?,
            Frame::Pieces => {
                let bytes = payload.to_vec();
                let (words, rest) = bytes.as_chunks();
                if !rest.is_empty()
                    || words.len() % 2 != 0
                    || self.accesses.served.pieces.len() + words.len() / 2 > MAX_SENT_PIECES
                {
                    return Err(Violation("sent a malformed list of pieces, or too long a one"));
                }
                self.accesses
                    .served
                    .pieces
                    .extend(words.as_chunks().0.iter().map(|piece| piece.map(u64::from_le_bytes)));
            }
            Frame::Atomic { extent, id, operation } => {
                self.serve_atomic(common, path, (extent, id, operation), payload)?
            }
            Frame::Flush { id } => self.answer(common, id, Ok(Span::EMPTY)),
            _ => return Err(Violation("sent a frame out of place")),
        }
        Ok(())
    }

    fn serve_long_get(
        &mut self,
        common: &mut Common,
        path: PathId,
        extent: Extent,
        id: u64,
    ) -> Result<(), Violation> {
        if self.ops.get(id | SERVED).is_some() {
            return Err(Violation("used one number twice"));
        }
        let (parts, weight) = self.parts(common, path, extent, Rights::READ)?;
        let source = parts.and_then(|parts| match common.devices.has_region(extent.key) {
            true => common.devices.source(extent.key, &parts),
            false => Ok(Source::gather(parts.into_iter())),
        });
        match source {
            Ok(_) if extent.len == 0 => self.answer(common, id, Ok(Span::EMPTY)),
            Ok(source) => {
                let mut op = Op::new(Kind::Get, None, extent.len as usize);
                (op.source, op.weight) = (source, weight as u16);
                self.accesses.served.start_transfer(extent.key, id | SERVED, weight);
                self.accesses.served.get_keys.insert(id | SERVED, extent.key);
                self.ops.insert(id | SERVED, op);
                self.accesses.served.to_serve.push(id | SERVED);
                self.mark(common);
            }
            Err(fault) => self.answer(common, id, Err(fault)),
        }
        Ok(())
    }

    fn serve_atomic(
        &mut self,
        common: &mut Common,
        path: PathId,
        head: (Extent, u64, u64),
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        let (extent, id, operation) = head;
        let valid = |&(operation, _): &(Operation, bool)| {
            extent.len <= MAX_ATOMIC_BYTES as u64 && operation.fits(extent.len as usize, payload.len())
        };
        let (operation, fetch) =
            Operation::from_wire(operation).filter(valid).ok_or(Violation("sent a malformed atomic"))?;
        self.traffic[path.link().index()].bytes_received += payload.len() as u64;
        let mut scratch = std::mem::take(&mut common.scratch);
        scratch.clear();
        payload.append_to(&mut scratch);
        scratch.resize(payload.len() + extent.len as usize, 0);
        let (operands, old) = scratch.split_at_mut(payload.len());
        let applied = self.bytes(common, path, extent, Rights::ATOMIC).and_then(|bytes| {
            let mut apply = |elements: SpanMut<'_>| {
                operation.apply(elements, operands, |offset, value| {
                    old[offset..][..value.len()].copy_from_slice(value)
                })
            };
            if common.devices.has_region(extent.key) {
                return common.devices.modify(extent.key, bytes, apply);
            }
            apply(writable(bytes));
            Ok(())
        });
        match (applied, fetch, operation.only_reads()) {
            (Err(_), ..) => {}
            (_, _, true) => common.count_access(extent.key, |counts| counts.reads += 1),
            (_, true, _) => common.count_access(extent.key, |counts| counts.updates += 1),
            (_, false, _) => common.count_access(extent.key, |counts| counts.writes += 1),
        }
        self.answer(common, id, applied.map(|()| if fetch { Span::from(&*old) } else { Span::EMPTY }));
        common.scratch = scratch;
        Ok(())
    }

    pub(in crate::channel) fn end_put(
        &mut self,
        common: &mut Common,
        extent: Extent,
        notify: Option<u64>,
        ok: bool,
    ) {
        if ok {
            common.count_access(extent.key, |counts| counts.writes += 1);
        }
        self.notify(common, extent, notify, ok);
    }

    /// A put that has failed gives its notification's place back.
    fn notify(&mut self, common: &mut Common, extent: Extent, notify: Option<u64>, ok: bool) {
        match notify {
            Some(data) if ok => {
                let Extent { key, offset, len, .. } = extent;
                common.notifications.push(Notification {
                    peer: self.peer,
                    data,
                    offset,
                    len: len as usize,
                    key,
                });
                common.note_news();
            }
            Some(_) => self.notification_taken(common),
            None => {}
        }
    }

    pub fn notification_taken(&mut self, common: &mut Common) {
        self.accesses.served.notifications_taken += 1;
        if self.accesses.served.notifications_taken.is_multiple_of(MAX_NOTIFICATIONS / 16) {
            self.ack_soon(common);
        }
    }

    /// Drops a get that we serve. Returns whether there was one.
    pub(in crate::channel) fn stop_serving(&mut self, common: &mut Common, id: u64) -> bool {
        let Some(mut op) = self.ops.remove(id) else { return false };
        self.release_source(common, &mut op);
        if let Some(key) = self.accesses.served.get_keys.remove(&id) {
            self.accesses.end_transfer(key, id, op.weight.into());
            common.count_access(key, |counts| counts.reads += 1);
        }
        true
    }

    /// Shares the regions that the peer has begun to use, and starts the gets that it has asked for.
    pub(in crate::channel) fn offer_regions(&mut self, common: &mut Common, links: &mut impl Link) {
        let served = &mut self.accesses.served;
        for (path, key) in served.to_offer.drain(..).filter(|(_, key)| served.regions.contains_key(key)) {
            if let Some(&Region { bytes, base, rights, native_atomics, ref backing, .. }) =
                common.regions.get(&key)
            {
                let share = Share { key, bytes, base, rights, native_atomics, backing: backing.as_deref() };
                // SAFETY: the bytes are good until `Engine::revoke`, which unshares them.
                unsafe {
                    if common.devices.has_region(key) {
                        common.devices.share(links, path, share)
                    } else {
                        links.share(path, share)
                    }
                };
            }
        }
        for id in std::mem::take(&mut self.accesses.served.to_serve) {
            let Some(mut op) = self.ops.remove(id) else { continue };
            // GPU memory is offered with no ticket, and so waits for a pull.
            let (mut ticket, len, on_device) = (Vec::new(), op.len, op.source.is_device());
            if self.paths.active().is_some_and(|active| links.limits(active).push_bytes == 0) {
                self.expose(links, &mut op, &mut ticket);
            }
            self.ops.insert(id, op);
            match ticket.is_empty() && !on_device {
                true => _ = self.on_pull(common, id, 0..len, false),
                false => self.queue(common, Frame::Offer { id }, ticket[..].into()),
            }
        }
    }
}
