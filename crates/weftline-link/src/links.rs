//! Every link of an endpoint behind one [`Transport`], and the schedule on which they are polled.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use crate::connect::{Connector, Order};
use crate::loopback::Loopback;
use crate::options::Options;
use crate::shm::Shm;
use crate::tcp::Tcp;
use crate::udp::Udp;
use crate::{
    Access, Address, Chunk, Direct, Driver, Exposure, Fetch, Flow, Head, InPlace, Limits, Link, LinkId,
    Notice, Pace, PathEvent, PathId, PathInfo, PeerSink, Poller, Rails, Secret, Share, Sink, Span, SpanMut,
    Transport, Window,
};

/// The connector's number among the owners of watched descriptors. Links have their indices.
const CONNECTOR: u32 = LinkId::COUNT as u32;
/// Descriptors that only end a sleep.
const BYSTANDER: u32 = CONNECTOR + 1;
/// While shared memory is busy and the other links are not, they wait up to this many polls.
const MOST_SKIPS: u32 = 127;
/// Polling `verbs` takes no system call. While it has paths, quiet sockets wait up to this many polls.
const MOST_SOCKET_SKIPS: u32 = 16383;

/// The links of one endpoint.
pub struct Links {
    /// Apart from the rest, so that its messages meet no virtual call.
    shm: Shm,
    /// Whether any link but `shm` has a path, or the connector has work.
    slow_work: bool,
    /// A link may be holding frames back until the next flush.
    sent_since_flush: bool,
    slow_paths: usize,
    skips: u32,
    skips_left: u32,
    verbs_paths: usize,
    socket_skips: u32,
    socket_skips_left: u32,
    loopback: Loopback,
    /// The path to ourselves is wanted, and not yet reported.
    loopback_due: bool,
    knocked: bool,
    drivers: Vec<(LinkId, Box<dyn Driver>)>,
    connector: Connector,
    /// Paths that died before the engine heard of them.
    stillborn: Vec<PathId>,
    poller: Poller,
}

/// Shows a path's news to the connector on its way to the engine.
struct Tap<'a, S> {
    sink: &'a mut S,
    connector: &'a mut Connector,
    stillborn: &'a mut Vec<PathId>,
}

impl<S: PeerSink> Sink for Tap<'_, S> {
    #[inline(always)]
    fn frame(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>) -> Flow {
        self.sink.frame(path, head, payload)
    }

    fn bulk(&mut self, path: PathId, chunk: Chunk, bytes: Span<'_>) -> Flow {
        self.sink.bulk(path, chunk, bytes)
    }

    fn land(
        &mut self,
        path: PathId,
        chunk: Chunk,
        len: usize,
        fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Flow> {
        self.sink.land(path, chunk, len, fill)
    }

    #[inline(never)]
    fn event(&mut self, path: PathId, event: PathEvent) {
        if !matches!(event, PathEvent::Finished { .. } | PathEvent::Shared(_) | PathEvent::Unshared(_)) {
            match (self.connector.observe(path, &event), &event) {
                (Some((peer, rail)), PathEvent::Up(_)) => self.sink.introduce(path, &peer, rail),
                (None, PathEvent::Up(_) | PathEvent::Down(_)) if !self.sink.knows(path) => {
                    return self.stillborn.push(path);
                }
                _ => {}
            }
        }
        self.sink.event(path, event);
    }
}

macro_rules! tap {
    ($links:ident, $sink:ident) => {
        &mut Tap { sink: &mut *$sink, connector: &mut $links.connector, stillborn: &mut $links.stillborn }
    };
}

fn find(drivers: &mut [(LinkId, Box<dyn Driver>)], link: LinkId) -> Option<&mut dyn Driver> {
    Some(&mut *drivers.iter_mut().find(|(id, _)| *id == link)?.1)
}

impl Links {
    /// Opens the links that `options` allow, and starts listening.
    pub fn open(options: &Options) -> io::Result<Self> {
        let poller = Poller::new(BYSTANDER)?;
        let poller_of = |link: LinkId| poller.for_owner(link.index() as u32);
        let mut rails = [Rails::None; LinkId::COUNT];
        let mut drivers: Vec<(LinkId, Box<dyn Driver>)> = Vec::new();
        if options.shm {
            rails[LinkId::SHM.index()] = Rails::Fixed(1);
        }
        if let Some(settings) = &options.verbs {
            match crate::verbs::open(poller_of(LinkId::VERBS), settings) {
                Ok((driver, count)) => {
                    rails[LinkId::VERBS.index()] = Rails::Fixed(count);
                    drivers.push((LinkId::VERBS, driver));
                }
                Err(why) if settings.verbs.is_required() || settings.rdmacm.is_required() => {
                    return Err(io::Error::other(format!("the verbs link is required, but: {why}")));
                }
                Err(why) => weftline_trace::log_later!(DEBUG, "no verbs link: {why}"),
            }
        }
        if options.tcp {
            rails[LinkId::TCP.index()] = Rails::PerInterface;
            drivers.push((LinkId::TCP, Box::new(Tcp::new(poller_of(LinkId::TCP), options.peer_timeout))));
        }
        if options.udp {
            rails[LinkId::UDP.index()] = Rails::PerInterface;
            let ports = options.ports.clone().unwrap_or(0..=0);
            drivers.push((LinkId::UDP, Box::new(Udp::new(poller_of(LinkId::UDP), ports))));
        }
        for plugin in &options.plugins {
            // With no other link to fall back on, the reason for its absence is the error to give.
            let is_last_hope = drivers.is_empty() && !options.shm && options.plugins.last() == Some(plugin);
            if let Some((link, driver)) = crate::plugin::open(plugin, is_last_hope, poller_of)? {
                rails[link.index()] = Rails::Fixed(1);
                drivers.push((link, driver));
            }
        }
        Ok(Self {
            shm: Shm::new(poller_of(LinkId::SHM), options.cross_copy)?,
            slow_work: false,
            sent_since_flush: false,
            slow_paths: 0,
            skips: 0,
            skips_left: 0,
            verbs_paths: 0,
            socket_skips: 0,
            socket_skips_left: 0,
            loopback: Loopback::default(),
            loopback_due: false,
            knocked: false,
            drivers,
            connector: Connector::new(poller.for_owner(CONNECTOR), options, rails)?,
            stillborn: Vec::new(),
            poller,
        })
    }

    /// This endpoint's address.
    pub fn address(&self) -> &Address {
        self.connector.address()
    }

    /// Readable when, after [`Links::arm`], there is something to do. What is watched through it
    /// ends a sleep too, and is its owner's to clear.
    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    /// The token for the one descriptor in that set whose readiness [`Links::take_knock`] reports.
    pub const KNOCK: u32 = 1;

    /// Whether a look has found that descriptor ready since this was last asked.
    pub fn take_knock(&mut self) -> bool {
        std::mem::take(&mut self.knocked)
    }

    /// Spins, up to `spins` times, until a frame is in place. Returns whether one is. It does not wait while
    /// another path is busy.
    #[inline(always)]
    pub fn await_in_place(&mut self, spins: u32) -> bool {
        !self.slow_work && self.shm.await_frame(spins)
    }

    /// Delivers what has come on busy paths. Returns whether anything happened.
    #[inline(always)]
    pub fn poll<S: PeerSink>(&mut self, sink: &mut S) -> bool {
        // A path of `shm` comes up in `look`, so a poll has only its death to tell, which needs no tap.
        let moved = self.shm.poll_into(sink);
        let is_due;
        (self.skips_left, is_due) = self.skips_left.overflowing_sub(1);
        if is_due {
            std::hint::cold_path();
            return self.poll_slow(sink) | moved;
        }
        moved
    }

    #[inline(never)]
    fn poll_slow<S: PeerSink>(&mut self, sink: &mut S) -> bool {
        if !self.slow_work {
            return false;
        }
        self.flush();
        let mut moved = self.loopback.poll_into(sink);
        if self.verbs_paths > 0 {
            moved |= find(&mut self.drivers, LinkId::VERBS).is_some_and(|verbs| verbs.poll(tap!(self, sink)));
        }
        if self.socket_skips_left > 0 && !self.loopback_due {
            self.socket_skips_left -= 1;
        } else {
            moved |= self.poll_sockets(moved, sink);
        }
        self.skips = if moved || !self.shm.is_busy() { 0 } else { (2 * self.skips + 1).min(MOST_SKIPS) };
        self.skips_left = self.skips;
        moved
    }

    fn poll_sockets<S: PeerSink>(&mut self, others_moved: bool, sink: &mut S) -> bool {
        let mut moved = false;
        for (_, driver) in self
            .drivers
            .iter_mut()
            .filter(|(link, _)| *link != LinkId::VERBS && self.slow_paths > self.verbs_paths)
        {
            moved |= driver.poll(tap!(self, sink));
        }
        // A link reads its one busy path itself, and only `epoll` finds the others.
        if self.loopback_due
            || (!(moved || others_moved) && (self.slow_paths > 1 || self.connector.is_greeting()))
        {
            moved |= self.look(sink);
        }
        // By an eighth, so that an answer is late by no more than that part of its wait.
        let longer = (self.socket_skips + self.socket_skips / 8 + 1).min(MOST_SOCKET_SKIPS);
        self.socket_skips = if moved || self.verbs_paths == 0 { 0 } else { longer };
        self.socket_skips_left = self.socket_skips;
        moved
    }

    /// Serves every descriptor that is ready. Returns whether there was one.
    pub fn look<S: PeerSink>(&mut self, sink: &mut S) -> bool {
        let mut moved = std::mem::take(&mut self.loopback_due);
        if moved {
            sink.introduce(Loopback::path(), self.connector.address(), 0);
            let info = PathInfo { durable: true, latency_ns: 0, route: "this endpoint".into() };
            sink.event(Loopback::path(), PathEvent::Up(info));
        }
        self.poller.for_each_ready(|owner, token| {
            moved |= match LinkId::from_index(owner as usize) {
                Some(LinkId::SHM) => self.shm.ready(token, tap!(self, sink)),
                Some(link) => {
                    if link != LinkId::VERBS {
                        (self.socket_skips, self.socket_skips_left) = (0, 0);
                    }
                    find(&mut self.drivers, link).is_some_and(|driver| driver.ready(token, tap!(self, sink)))
                }
                None if owner == CONNECTOR => {
                    self.connector.ready(token);
                    true
                }
                None => {
                    self.knocked |= token == Self::KNOCK;
                    false
                }
            };
        });
        if moved {
            // What has just ended may let the next thing be dialled.
            self.obey(sink);
            self.connector.attend_all(Instant::now());
            self.obey(sink);
        }
        moved
    }

    /// Runs timers, and returns when they next need to run.
    pub fn tick<S: PeerSink>(&mut self, now: Instant, sink: &mut S) -> Option<Instant> {
        self.shm.tick(now, tap!(self, sink));
        let next = self.drivers.iter_mut().filter_map(|(_, driver)| driver.tick(now, tap!(self, sink))).min();
        self.obey(sink);
        let next = self.connector.tick(now).into_iter().chain(next).min();
        // What these orders set off is found by the next tick, which is therefore due at once.
        if self.obey(sink) { Some(now) } else { next }
    }

    /// Carries out the connector's orders. Returns whether there were any.
    fn obey<S: PeerSink>(&mut self, sink: &mut S) -> bool {
        let any = !self.connector.orders.is_empty();
        while let Some(order) = self.connector.orders.pop_front() {
            match order {
                Order::Adopt(candidate, greeted) => {
                    let link = candidate.link();
                    let adopted = self
                        .driver(link)
                        .ok_or(io::ErrorKind::Unsupported.into())
                        .and_then(|driver| driver.adopt(greeted));
                    self.slow_paths += usize::from(adopted.is_ok() && link != LinkId::SHM);
                    self.verbs_paths += usize::from(adopted.is_ok() && link == LinkId::VERBS);
                    self.connector.adopted(candidate, adopted);
                }
                Order::Retire(path) => {
                    tap!(self, sink).event(path, PathEvent::Down("another path took its place".into()))
                }
                Order::Cut(path, reason) => tap!(self, sink).event(path, PathEvent::Down(reason)),
                Order::Returned(peer) => sink.returned(&peer),
                Order::Alive(peer) => sink.alive(&peer),
                Order::Lose(peer, paths, reason) => {
                    for path in paths {
                        let driver = if path.link() == LinkId::SHM {
                            Some(&mut self.shm as _)
                        } else {
                            find(&mut self.drivers, path.link())
                        };
                        driver.into_iter().for_each(|driver| driver.drain(path, tap!(self, sink)));
                    }
                    sink.lost(&peer, reason);
                }
            }
        }
        self.stillborn.sort_unstable();
        self.stillborn.dedup();
        while let Some(path) = self.stillborn.pop() {
            self.close(path);
        }
        self.slow_work = self.slow_paths > 0 || self.connector.is_greeting() || self.loopback.in_use;
        self.skips_left = self.skips_left.min(self.skips);
        any
    }

    /// Prepares to sleep on [`Links::poller`]. Poll and look once more first.
    pub fn arm(&mut self) {
        (self.skips, self.skips_left, self.socket_skips_left) = (0, 0, 0);
        self.shm.arm();
        self.drivers.iter_mut().for_each(|(_, driver)| driver.arm());
    }

    /// The sleep is over, or never began.
    pub fn disarm(&mut self) {
        self.shm.disarm();
        self.drivers.iter_mut().for_each(|(_, driver)| driver.disarm());
    }

    /// Lets in, as listener `number`, whoever calls `at` and proves `secret`. Returns where it listens.
    pub fn listen(&mut self, number: u64, at: SocketAddr, secret: Secret) -> io::Result<SocketAddr> {
        self.connector.listen(number, at, secret)
    }

    /// Closes a listener. Its peers stay.
    pub fn unlisten(&mut self, number: u64) {
        self.connector.unlisten(number);
    }

    /// Asks who listens at any of `candidates`. The answer is a [`Notice::Introduced`].
    pub fn introduce(&mut self, request: u64, candidates: &[SocketAddr], secret: &Secret) {
        self.connector.introduce(request, candidates, secret);
        (self.slow_work, self.skips_left) = (true, 0);
    }

    /// Stops an introduction, and returns for people what was tried.
    pub fn abandon_introduction(&mut self, request: u64) -> String {
        self.connector.abandon(request)
    }

    /// The next news of listeners and introductions.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.connector.notices.pop_front()
    }

    fn driver(&mut self, link: LinkId) -> Option<&mut dyn Driver> {
        if link == LinkId::SHM { Some(&mut self.shm) } else { find(&mut self.drivers, link) }
    }

    fn link(&mut self, link: LinkId) -> &mut dyn Link {
        match find(&mut self.drivers, link) {
            Some(driver) => driver,
            None if link == LinkId::SHM => &mut self.shm,
            None => &mut self.loopback,
        }
    }

    #[inline(never)]
    fn send_slow(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        // An answer is likely to follow.
        (self.skips, self.skips_left) = (0, 0);
        if path.link() != LinkId::VERBS {
            (self.socket_skips, self.socket_skips_left) = (0, 0);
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

    #[inline(always)]
    fn send_in_place(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>) -> bool {
        self.shm.send_in_place(path, head, payload)
    }

    #[inline(always)]
    fn expect(&mut self, path: PathId) {
        self.shm.expect(path);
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
        self.verbs_paths -= usize::from(path.link() == LinkId::VERBS);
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

    unsafe fn share(&mut self, path: PathId, share: Share<'_>) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.link(path.link()).share(path, share) }
    }

    fn unshare(&mut self, key: u64) {
        self.shm.unshare(key);
        self.drivers.iter_mut().for_each(|(_, driver)| driver.unshare(key));
    }

    #[inline]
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
