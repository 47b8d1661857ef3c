//! Remote memory access, from the side that owns the memory: regions, checks and answers.

use std::collections::BTreeSet;
use std::sync::Arc;

use weftline_link::{Link, MAX_PAYLOAD, PathId, Rights, Share, SharedMemory, Span, SpanMut, Transport};

use super::atomic::Operation;
use crate::channel::{Channel, Op, Violation};
use crate::engine::{Common, channel_of};
use crate::frame::{Extent, Frame};
use crate::inbound::ticket;
use crate::limits::{MAX_ACCESSES, MAX_ATOMIC_BYTES, MAX_NOTIFICATIONS, MAX_PIECES, access_weight};
use crate::transfer::{Landing, Purpose, SERVED};
use crate::{Engine, Fault, Kind, Peer, Report, Source, Target};

/// Memory to open to peers.
#[derive(Debug)]
pub struct RegionSpec {
    /// Written only as far as `rights` allow.
    pub bytes: SpanMut<'static>,
    /// The offset by which peers name its first byte.
    pub base: u64,
    /// What they may do.
    pub rights: Rights,
    /// A network card may run atomics on it, which are not atomic against the processor's.
    pub native_atomics: bool,
    /// What backs it, if peers may map that.
    pub backing: Option<Arc<SharedMemory>>,
}

pub(crate) struct Region {
    bytes: Span<'static>,
    base: u64,
    rights: Rights,
    native_atomics: bool,
    backing: Option<Arc<SharedMemory>>,
    /// Who has used it.
    peers: BTreeSet<Peer>,
}

/// A put has become visible in one of our regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// Who made it.
    pub peer: Peer,
    /// The value that came with it.
    pub data: u64,
    /// Where it, or its first piece, starts.
    pub offset: u64,
    /// Its length in bytes.
    pub len: usize,
    /// The region's key.
    pub key: u64,
}

/// The part of `bytes`, which peers know as starting at `base`, that they mean by `offset` and `len`.
#[inline]
pub(super) fn locate(bytes: Span<'_>, base: u64, offset: u64, len: u64) -> Result<Span<'_>, Fault> {
    let start = offset.checked_sub(base).and_then(|start| usize::try_from(start).ok());
    start
        .zip(usize::try_from(len).ok())
        .and_then(|(start, len)| bytes.get(start, len))
        .ok_or(Fault::OutOfBounds)
}

fn writable(bytes: Span<'static>) -> SpanMut<'static> {
    // SAFETY: a region's bytes came from a `SpanMut`.
    unsafe { SpanMut::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) }
}

impl Engine {
    /// Opens a region under `key`, unless that is in use.
    pub fn register(&mut self, key: u64, spec: RegionSpec) -> Result<(), Fault> {
        let RegionSpec { bytes, base, rights, native_atomics, backing } = spec;
        let region =
            Region { bytes: bytes.span(), base, rights, native_atomics, backing, peers: BTreeSet::new() };
        self.common.regions.try_insert(key, region).map(|_| ()).map_err(|_| Fault::Invalid)
    }

    /// Closes a region. Accesses under way fail. Afterwards only a peer that has mapped it can touch it.
    pub fn revoke(&mut self, links: &mut impl Transport, key: u64) {
        let Some(region) = self.common.regions.remove(&key) else { return };
        region.backing.iter().for_each(|backing| backing.revoke());
        links.unshare(key);
        self.common.devices.regions.remove(&key);
        for peer in region.peers {
            channel_of(&mut self.channels, peer)
                .into_iter()
                .for_each(|channel| channel.revoke(&mut self.common, links, key));
        }
        self.pump(links);
    }

    /// The keys of the open regions.
    pub fn region_keys(&self) -> Vec<u64> {
        self.common.regions.keys().copied().collect()
    }

    /// The oldest notification that has not been taken.
    #[inline]
    pub fn next_notification(&mut self) -> Option<Notification> {
        let notification = self.common.notifications.pop_front()?;
        if let Some(channel) = channel_of(&mut self.channels, notification.peer) {
            channel.notification_taken(&mut self.common);
        }
        Some(notification)
    }
}

impl Channel {
    /// Strikes the peer from the users of our regions.
    pub fn leave_regions(&mut self, common: &mut Common) {
        for key in self.regions_used.drain() {
            common.regions.entry(key).and_modify(|region| _ = region.peers.remove(&self.peer));
        }
    }

    fn revoke(&mut self, common: &mut Common, links: &mut impl Link, key: u64) {
        self.regions_used.remove(&key);
        self.offered.retain(|offer| offer.1 != key);
        self.to_offer.retain(|offer| offer.1 != key);
        for id in
            self.landing_ids(|purpose| matches!(purpose, Purpose::Put { extent, .. } if extent.key == key))
        {
            self.fail_landing(common, id, Fault::BadKey);
            self.ground(common, links, id, true);
        }
        let served: BTreeSet<_> = self
            .accesses
            .served_keys
            .iter()
            .filter(|served| *served.1 == key)
            .map(|served| *served.0)
            .collect();
        for id in served {
            self.stop_serving(common, id);
            self.answer(common, id & !SERVED, Err(Fault::BadKey));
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
        if common.regions.contains_key(&key) && self.offered.insert((path, key)) {
            common.regions.entry(key).and_modify(|region| _ = region.peers.insert(self.peer));
            self.regions_used.insert(key);
            self.to_offer.push((path, key));
            self.mark(common);
        }
        let region = common.regions.get(&key).ok_or(Fault::BadKey)?;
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
        let mut pieces = std::mem::take(&mut self.accesses.pieces);
        let weight = access_weight(pieces.len());
        if !extent.listed {
            pieces.push([extent.offset, extent.len]);
        }
        if pieces.iter().try_fold(0u64, |sum, piece| sum.checked_add(piece[1])) != Some(extent.len)
            || extent.len > isize::MAX as u64
        {
            return Err(Violation("sent pieces that do not add up"));
        }
        if self.accesses.served_weight + weight > MAX_ACCESSES {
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
            self.lead_traffic().bytes_sent += payload.len() as u64;
            self.queue(common, Frame::Done { id, outcome: outcome.map(|_| ()) }, payload);
        }
    }

    pub fn serve(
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
            self.accesses.notifications_received += 1;
            if self.accesses.notifications_received > self.accesses.notifications_taken + MAX_NOTIFICATIONS {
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
                self.put_landed(common, extent, notify, 0, written.is_ok());
                self.answer(common, id, written.map(|_| Span::EMPTY));
            }
            Frame::Notify { extent, data } => {
                let open = self.region(common, path, extent.key, Rights::WRITE).is_ok();
                self.put_landed(common, extent, Some(data), 0, open);
            }
            Frame::PutHeader { extent, id, notify, pushed } => {
                let (ticket, id) = (ticket(payload)?, self.check_new(id)?);
                let (parts, weight) = self.parts(common, path, extent, Rights::WRITE)?;
                let target = parts.and_then(|parts| match common.devices.has_region(extent.key) {
                    true => common.devices.target(extent.key, &parts),
                    false => Ok(Target::scatter(parts.into_iter().map(writable))),
                });
                match target {
                    Ok(target) => {
                        self.accesses.served_weight += weight;
                        let landing = Landing::new(
                            Purpose::Put { extent, notify, weight },
                            target,
                            extent.len as usize,
                        );
                        self.start_landing(common, id, landing, ticket, pushed as usize);
                    }
                    Err(fault) => {
                        self.put_landed(common, extent, notify, 0, false);
                        self.answer(common, id, Err(fault));
                    }
                }
            }
            Frame::Get { extent, id } if !extent.listed && extent.len <= MAX_PAYLOAD as u64 => {
                match self.bytes(common, path, extent, Rights::READ) {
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
                    || self.accesses.pieces.len() + words.len() / 2 > MAX_PIECES
                {
                    return Err(Violation("sent a malformed list of pieces, or too long a one"));
                }
                self.accesses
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
        if self.ops.contains_key(&(id | SERVED)) {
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
                let mut op = Op::new(Kind::Get, Report::NOBODY, extent.len as usize);
                (op.source, op.weight) = (source, weight as u16);
                self.accesses.served_weight += weight;
                self.accesses.served_keys.insert(id | SERVED, extent.key);
                self.ops.insert(id | SERVED, op);
                self.accesses.to_serve.push(id | SERVED);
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
            match common.devices.has_region(extent.key) {
                true => common.devices.modify(extent.key, bytes, apply),
                false => apply(writable(bytes)),
            }
        });
        self.answer(common, id, applied.map(|()| if fetch { Span::from(&*old) } else { Span::EMPTY }));
        common.scratch = scratch;
        Ok(())
    }

    /// A put has ended. One that failed gives its notification's place back.
    pub fn put_landed(
        &mut self,
        common: &mut Common,
        extent: Extent,
        notify: Option<u64>,
        weight: usize,
        ok: bool,
    ) {
        self.accesses.served_weight -= weight;
        match notify {
            Some(data) if ok => {
                let Extent { key, offset, len, .. } = extent;
                common.notifications.push_back(Notification {
                    peer: self.peer,
                    data,
                    offset,
                    len: len as usize,
                    key,
                });
                common.news += 1;
            }
            Some(_) => self.notification_taken(common),
            None => {}
        }
    }

    fn notification_taken(&mut self, common: &mut Common) {
        self.accesses.notifications_taken += 1;
        if self.accesses.notifications_taken.is_multiple_of(MAX_NOTIFICATIONS / 16) {
            self.ack_soon(common);
        }
    }

    /// Drops a get that we serve. Returns whether there was one.
    pub fn stop_serving(&mut self, common: &mut Common, id: u64) -> bool {
        let Some(mut op) = self.ops.remove(&id) else { return false };
        self.release_source(common, &mut op);
        self.accesses.served_weight -= usize::from(op.weight);
        self.accesses.served_keys.remove(&id);
        true
    }

    /// Shares the regions that the peer has begun to use, and starts the gets that it has asked for.
    pub fn offer_regions(&mut self, common: &mut Common, links: &mut impl Link) {
        for (path, key) in self.to_offer.drain(..) {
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
        for id in std::mem::take(&mut self.accesses.to_serve) {
            let Some(mut op) = self.ops.remove(&id) else { continue };
            // GPU memory is offered with no ticket, and so waits for a pull.
            let (mut ticket, len, on_device) = (Vec::new(), op.len, op.source.is_device());
            if self.lead.is_some_and(|lead| links.limits(lead).push_bytes == 0) {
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
