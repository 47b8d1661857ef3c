//! Passes each of the engine's calls to the link that carries its path.

use super::Links;
use crate::{
    Access, Address, Chunk, Direct, Exposure, Fetch, Head, InPlace, InPlaceLink, Limits, Link, LinkId, Pace,
    PathId, Share, Span, SpanMut, Transport, Window,
};

impl Links {
    fn link(&mut self, link: LinkId) -> &mut dyn Link {
        match self.drivers.find(link) {
            Some(driver) => driver,
            None if link == LinkId::SHM => &mut self.shm,
            None => &mut self.loopback,
        }
    }

    #[inline(never)]
    fn send_slow(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        // An answer is likely to follow.
        (self.skips, self.skips_left) = (0, 0);
        if !self.polls_memory[path.link().index()] {
            (self.socket_skips, self.socket_skips_left) = (0, 0);
            self.connector.stir(path);
        }
        self.sent_since_flush |= path.link() != LinkId::SELF;
        self.link(path.link()).send(path, head, payload, more)
    }
}

impl Link for Links {
    #[inline(always)]
    fn send(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        match path.link() {
            LinkId::SHM => self.shm.send(path, head, payload, more),
            _ => head.copied(|head| self.send_slow(path, head, payload, more)),
        }
    }

    fn send_last(&mut self, path: PathId, head: Head<'_>) {
        self.link(path.link()).send_last(path, head);
    }

    #[inline(always)]
    fn expect(&mut self, path: PathId) {
        self.shm.expect(path);
    }

    fn bulk_room(&mut self, path: PathId) -> usize {
        self.link(path.link()).bulk_room(path)
    }

    fn send_bulk(&mut self, path: PathId, chunk: Chunk, parts: &[Span<'_>], more: bool) {
        if path.link() != LinkId::SHM {
            self.skips_left = 0;
        }
        self.link(path.link()).send_bulk(path, chunk, parts, more);
    }

    #[inline]
    fn flush(&mut self) {
        self.sent_since_flush = false;
        if self.slow_paths > 0 {
            self.drivers.iter_mut().for_each(|(_, driver)| driver.flush());
        }
    }

    #[inline]
    fn holds_frames(&self) -> bool {
        self.sent_since_flush && self.drivers.iter().any(|(_, driver)| driver.holds_frames())
    }

    fn limits(&mut self, path: PathId) -> Limits {
        self.link(path.link()).limits(path)
    }

    fn pace(&mut self, path: PathId) -> Option<Pace> {
        self.link(path.link()).pace(path)
    }

    fn close(&mut self, path: PathId) {
        self.link(path.link()).close(path);
        self.slow_paths -= usize::from(path.link() > LinkId::SHM);
        self.memory_paths -= usize::from(self.polls_memory[path.link().index()]);
        self.connector.closed(path);
    }

    unsafe fn expose(&mut self, path: PathId, parts: &[Span<'_>], ticket: &mut Vec<u8>) -> Option<Exposure> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.link(path.link()).expose(path, parts, ticket) }
    }

    fn for_gpus(&mut self, link: LinkId) -> Option<&mut dyn crate::GpuLink> {
        self.link(link).for_gpus(link)
    }

    fn retract(&mut self, exposure: Exposure) {
        self.link(exposure.link).retract(exposure);
    }

    unsafe fn fetch(&mut self, path: PathId, fetch: Fetch<'_>) -> Direct {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.link(path.link()).fetch(path, fetch) }
    }

    fn may_map(&mut self, path: PathId) -> bool {
        self.link(path.link()).may_map(path)
    }

    unsafe fn share(&mut self, path: PathId, share: Share<'_>) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.link(path.link()).share(path, share) }
    }

    fn unshare(&mut self, key: u64) {
        self.shm.unshare(key);
        self.drivers.iter_mut().for_each(|(_, driver)| driver.unshare(key));
    }

    #[inline(always)]
    fn window(&mut self, path: PathId, key: u64) -> Option<Window<'_>> {
        match path.link() {
            LinkId::SHM => self.shm.window(path, key),
            other => self.link(other).window(path, key),
        }
    }

    unsafe fn access(&mut self, path: PathId, key: u64, offset: u64, what: Access<'_>, token: u64) -> Direct {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.link(path.link()).access(path, key, offset, what, token) }
    }
}

impl InPlaceLink for Links {
    #[inline(always)]
    fn send_in_place<T>(
        &mut self,
        path: PathId,
        (head, payload): (Head<'_>, Span<'_>),
        then: impl FnOnce() -> T,
    ) -> Option<T> {
        self.shm.send_in_place(path, (head, payload), then)
    }

    #[inline(always)]
    fn fill_in_place(
        &mut self,
        path: PathId,
        frame: (Head<'_>, usize),
        fill: impl FnOnce(SpanMut<'_>) -> bool,
    ) -> bool {
        self.shm.fill_in_place(path, frame, fill)
    }

    fn unread_in_place(&mut self, path: PathId) -> Option<u64> {
        self.shm.unread_in_place(path)
    }

    #[inline(always)]
    fn in_place(&mut self) -> Option<InPlace<'_>> {
        let is_due;
        (self.skips_left, is_due) = self.skips_left.overflowing_sub(1);
        if is_due {
            std::hint::cold_path();
            self.skips_left = 0;
            return None;
        }
        self.shm.in_place()
    }

    #[inline(always)]
    fn send_packet(
        &mut self,
        path: PathId,
        frame: (Head<'_>, Span<'_>),
        kept: Option<&mut Vec<u64>>,
    ) -> bool {
        let sent = self.drivers.rdma.as_mut().is_some_and(
            #[inline(always)]
            |rdma| rdma.send_brief(path, frame, kept),
        );
        if sent {
            (self.skips, self.skips_left) = (0, 0);
        }
        sent
    }

    #[inline(always)]
    fn has_packets(&self) -> bool {
        self.memory_paths > 0
    }

    #[inline(never)]
    fn await_packet(&mut self, spins: u32) -> bool {
        if self.shm.is_busy() {
            return false;
        } else if let Some(ofi) = self.drivers.ofi_for_packets() {
            return ofi.await_brief(spins);
        }
        self.drivers.rdma.as_mut().is_some_and(|rdma| rdma.await_brief(spins))
    }

    #[inline(always)]
    fn take_any_packet<T>(
        &mut self,
        take: impl FnOnce(LinkId, PathId, Head<'_>, Span<'_>) -> Option<T>,
    ) -> Option<T> {
        let Some(ofi) = self.drivers.ofi_for_packets() else {
            return self.take_packet(
                #[inline(always)]
                |path, head, payload| take(LinkId::RDMA, path, head, payload),
            );
        };
        std::hint::cold_path();
        let brief = ofi.next_brief()?;
        let (path, taken) = (brief.path, take(LinkId::OFI, brief.path, brief.head(), brief.payload)?);
        ofi.take_brief(path);
        Some(taken)
    }

    #[inline(always)]
    fn take_packet<T>(&mut self, take: impl FnOnce(PathId, Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        self.drivers.rdma.as_mut()?.take_brief(take)
    }
}

impl Transport for Links {
    fn reach(&mut self, peer: &Address) {
        if peer.secret() == self.address().secret() {
            (self.loopback_due, self.loopback.in_use) = (true, true);
        } else {
            self.connector.reach(peer);
        }
        (self.slow_work, self.skips_left) = (true, 0);
    }

    fn forget(&mut self, peer: &Address) -> String {
        self.connector.forget(peer.id())
    }
}
