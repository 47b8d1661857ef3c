//! Accesses that need no work by the peer: in a mapped region, or by a network card.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

use weftline_link::{Access, Direct, Link, LinkId, PathId, Rights, Span, SpanMut, Window};

use super::Accesses;
use super::order::is_ordered;
use crate::access::{Place, Plain, QueuedAccess, Request};
use crate::channel::Channel;
use crate::channel::ops::Op;
use crate::channel::rdma::{PendingRdma, Work};
use crate::common::Common;
use crate::completion::{Fault, Kind, Level};
use crate::frame::{Extent, Frame};
use crate::memory::Target;
use crate::region::locate;

/// Does a request in a window, unless the window would not allow it.
#[inline]
fn apply(window: Window<'_>, request: &mut Request, place: &Place) -> Option<()> {
    let right = match request {
        Request::Put(source, _) if !source.is_device() => Rights::WRITE,
        Request::Get(target) if !target.is_device() => Rights::READ,
        Request::Atomic(atomic) if !atomic.old.as_ref().is_some_and(Target::is_device) => Rights::ATOMIC,
        _ => return None,
    };
    let whole = [[if let Place::At(offset) = place { *offset } else { 0 }, request.len() as u64]];
    let pieces = if let Place::List(pieces) = place { &pieces[..] } else { &whole };
    let locate = |&[offset, len]: &[u64; 2]| locate(window.bytes, window.base, offset, len);
    if !pieces.iter().all(|piece| locate(piece).is_ok()) {
        return None;
    }
    within(window, right, || {
        let mut done = 0;
        for remote in pieces.iter().flat_map(locate) {
            match request {
                Request::Put(source, _) => match source.whole() {
                    Some(whole) => _ = writable(remote).overwrite(whole.skip(done)),
                    None => {
                        _ = source
                            .range(done, remote.len())
                            .fold(writable(remote), |room, part| room.skip(room.overwrite(part)))
                    }
                },
                Request::Get(target) => _ = target.write(done, remote),
                Request::Atomic(atomic) => atomic.apply(writable(remote))?,
                Request::Flush | Request::Series(_) => {}
            }
            done += remote.len();
        }
        Some(())
    })
}

/// Does `work` in a window that is open, and has the `right`.
#[inline(always)]
fn within<T>(window: Window<'_>, right: Rights, work: impl FnOnce() -> Option<T>) -> Option<T> {
    let done = (window.rights.contains(right) && window.open.load(Acquire) != 0).then(work)??;
    // If it was revoked meanwhile, the peer will say so when the frames arrive.
    fence(Acquire);
    (window.open.load(Relaxed) != 0).then_some(done)
}

#[inline(always)]
fn writable(remote: Span<'_>) -> SpanMut<'_> {
    // SAFETY: a window is writable where its rights allow writing, and only then is this written.
    unsafe { SpanMut::from_raw(remote.as_ptr().cast_mut(), remote.len()) }
}

impl Accesses {
    pub fn on_unshared(&mut self, key: u64) {
        self.shared.remove(&key);
    }
}

impl Channel {
    /// The path along which the peer has shared a region.
    pub fn shared_path(&self, key: u64) -> Option<PathId> {
        Some(self.accesses.shared.get(&key)?.0)
    }

    /// The path by which the region can be reached directly, once nothing earlier can be overtaken.
    #[inline]
    fn direct_path(&mut self, key: u64, request: &Request, place: &Place) -> Option<PathId> {
        let quiet = self.accesses.is_quiet();
        let (path, ready) = self.accesses.shared.get_mut(&key)?;
        if quiet {
            (*ready, self.accesses.order.last_framed) = (true, None);
            return Some(*path);
        }
        (*ready && (self.accesses.order.allows_direct(*path) || !is_ordered(request, place))).then_some(*path)
    }

    /// Copies between host memory and a mapped region, if no access is under way. Returns whether it did.
    #[inline(always)]
    pub fn copy_in_place(
        &mut self,
        links: &mut impl Link,
        (key, offset): (u64, u64),
        copy: Plain<'_>,
    ) -> bool {
        let (right, len) = match copy {
            Plain::Put(bytes) => (Rights::WRITE, bytes.len()),
            Plain::Get(room) => (Rights::READ, room.len()),
        };
        let is_idle = self.accesses.is_quiet() && self.accesses.queue.is_empty() && self.inline_limit > 0;
        let path = self.inline_path;
        let Some(window) =
            (is_idle && path.link() == LinkId::IN_PLACE).then(|| links.window(path, key)).flatten()
        else {
            return false;
        };
        let done = within(
            window,
            right,
            #[inline(always)]
            || {
                let remote = locate(window.bytes, window.base, offset, len as u64).ok()?;
                Some(match copy {
                    Plain::Put(bytes) => writable(remote).overwrite(bytes),
                    Plain::Get(room) => room.copy_from(remote),
                })
            },
        );
        let traffic = &mut self.traffic[LinkId::IN_PLACE.index()];
        *(if right == Rights::READ { &mut traffic.bytes_received } else { &mut traffic.bytes_sent }) +=
            done.unwrap_or(0) as u64;
        done.is_some()
    }

    /// Does an access at once, if it needs nothing of the peer. Returns whether it did.
    #[inline]
    pub(super) fn access_in_place(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        request: &mut Request,
        place: &Place,
        key: u64,
    ) -> bool {
        if let Request::Flush = request {
            fence(std::sync::atomic::Ordering::SeqCst);
            return self.credit.is_greeted()
                && self.accesses.is_quiet()
                && !self.accesses.flushes.has_unheard();
        }
        let Some(path) =
            self.direct_path(key, request, place).filter(|_| !request.notifies() || self.takes_frames())
        else {
            return false;
        };
        if !self.apply_on(links, (path, key), request, place) {
            return false;
        }
        if let Some(frame) = self.notification(request, place, key) {
            self.emit(common, links, frame, Span::EMPTY, false);
        }
        true
    }

    /// Does a request in a region that is mapped along `path`, if it is. Returns whether it did.
    #[inline]
    pub(super) fn apply_on(
        &mut self,
        links: &mut impl Link,
        (path, key): (PathId, u64),
        request: &mut Request,
        place: &Place,
    ) -> bool {
        let Some(window) = links.window(path, key) else { return false };
        if apply(window, request, place).is_none() {
            if window.open.load(Relaxed) == 0 {
                self.accesses.shared.remove(&key);
            }
            return false;
        }
        self.count_direct(path, request);
        true
    }

    fn count_direct(&mut self, path: PathId, request: &Request) {
        let traffic = &mut self.traffic[path.link().index()];
        *(if request.kind() == Kind::Get { &mut traffic.bytes_received } else { &mut traffic.bytes_sent }) +=
            request.len() as u64;
    }

    fn notification(&mut self, request: &Request, place: &Place, key: u64) -> Option<Frame> {
        let Request::Put(source, Some(data)) = request else { return None };
        self.accesses.notifications_sent += 1;
        Some(Frame::Notify {
            extent: Extent { listed: false, ..place.extent(key, source.len()) },
            data: *data,
        })
    }

    /// Gives an access to the network card, or hands it back.
    pub(super) fn access_by_device(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        access: QueuedAccess,
    ) -> Option<QueuedAccess> {
        let key = access.options.key;
        let path = self.direct_path(key, &access.request, &access.place);
        let (Some(path), &Place::At(offset), false) = (path, &access.place, access.framed) else {
            return Some(access);
        };
        let ordered = is_ordered(&access.request, &access.place);
        // One frame carries both, where a notification would follow the device's whole round trip.
        if ordered && access.request.notifies() && self.accesses.order.allows_frames() {
            return Some(access);
        }
        let mut access = Box::new(access);
        let what = match &mut access.request {
            Request::Put(source, _) => source.whole().map(Access::Put),
            Request::Get(target) => target.whole().map(Access::Get),
            Request::Atomic(atomic) => atomic.for_device(),
            Request::Flush | Request::Series(_) => None,
        };
        let token = common.next_serial();
        // SAFETY: the pending RDMA keeps the memory until the device has finished, or its path is closed.
        let started = what.map(|what| unsafe { links.access(path, key, offset, what, token) });
        if !matches!(started, Some(Direct::Started | Direct::Done)) {
            return Some(*access);
        }
        let mut op = Op::new(access.request.kind(), access.record, access.request.len());
        self.accesses.opened(&mut op, 0, false);
        if ordered {
            self.accesses.order.device_started(path);
        }
        // Its notification's place is taken now, and given back just before it is sent.
        self.accesses.notifications_sent += u64::from(access.request.notifies());
        self.ops.insert(access.id, op);
        self.rdma.insert(token, PendingRdma { path, id: access.id, work: Work::Access(access) });
        if started == Some(Direct::Done) {
            self.on_rdma_end(common, token, true);
        }
        None
    }

    pub(in crate::channel) fn on_device_access_end(
        &mut self,
        common: &mut Common,
        path: PathId,
        mut access: QueuedAccess,
        ok: bool,
    ) {
        self.accesses.notifications_sent -= u64::from(access.request.notifies());
        if is_ordered(&access.request, &access.place) {
            self.accesses.order.device_ended();
        }
        if ok || access.request.kind() == Kind::Atomic {
            self.count_direct(path, &access.request);
            if let Some(frame) = self.notification(&access.request, &access.place, access.options.key) {
                self.queue(common, frame, Span::EMPTY);
                self.accesses.unanswered = true;
            }
            self.outbound.unhold(access.held, access.request.len());
            return self.end_op(common, access.id, if ok { Ok(()) } else { Err(Fault::OutcomeUnknown) });
        }
        // It starts again as frames. Flushes that counted it open go on waiting for its end.
        if let Some(op) = self.ops.remove(access.id) {
            self.accesses.open -= 1;
            self.accesses.open_weight -= usize::from(op.weight);
        }
        (access.framed, access.options.level, access.options.fence) = (true, Level::Delivered, false);
        self.accesses.queue.insert(access.id, access);
        self.mark(common);
    }
}
