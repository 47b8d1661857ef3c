//! The `tcp` link: one non-blocking connection a path.
//!
//! The connection that last brought something is read directly, and the rest through `epoll`. The
//! kernel's own acknowledgements show whether a path works, so a busy peer never looks dead.

mod closing;
mod inbox;
mod outbox;
mod socket;

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use slab::Slab;
use weftline_sys::net::Socket;

pub use self::outbox::BULK_BYTES;
use self::{closing::Lingering, inbox::Inbox, outbox::Outbox};
use crate::meter::Meter;
use crate::records::{self, Rejected};
use crate::{
    Chunk, Driver, Greeted, Head, Interest, Limits, Link, LinkId, Options, Pace, PathEvent, PathId, PathInfo,
    Poller, Sink, Span, Watched, explain,
};

/// How often connections with unacknowledged bytes are looked at.
const CHECK: Duration = Duration::from_millis(25);
/// Silence for this long, plus four round trips, is a stall. A kernel may delay an acknowledgement by 200 ms.
const STALL: Duration = Duration::from_millis(250);
/// A connection that brings this many reads in a row leaves `epoll` until the next sleep, which
/// spares its sender the cost of notifying us.
const READS_TO_LEAVE_EPOLL: u32 = 16;

struct Connection {
    socket: Watched<Socket>,
    inbox: Inbox,
    outbox: Outbox,
    /// Whether it is in `unflushed`, in `paused`, and in `to_check`.
    listed: bool,
    is_queued: bool,
    is_checked: bool,
    /// Since when it has had unacknowledged bytes.
    outstanding_since: Option<Instant>,
    stalled: bool,
    /// Something came since the last check.
    heard: bool,
    meter: Meter,
}

impl Connection {
    #[inline(always)]
    fn note_use(&mut self, slot: usize, to_check: &mut BTreeSet<usize>) {
        if !std::mem::replace(&mut self.is_checked, true) {
            to_check.insert(slot);
        }
    }

    /// Looks for a change of health. A quiet connection frees what it holds, and is checked no more.
    fn check(&mut self, now: Instant) -> impl Iterator<Item = PathEvent> + use<> {
        let tally = self.inbox.tally();
        self.is_checked = std::mem::take(&mut self.heard) || self.outbox.needs_checks(tally);
        if !self.is_checked {
            self.inbox.shrink();
            self.outbox.shrink();
        }
        let (stall, is_moving) =
            if self.outbox.unconfirmed { self.look_for_stall(now) } else { (None, false) };
        stall.into_iter().chain(self.outbox.check(now, tally, is_moving))
    }

    /// Returns the start or the end of a stall, and whether the kernel has bytes on their way.
    fn look_for_stall(&mut self, now: Instant) -> (Option<PathEvent>, bool) {
        let (info, outstanding) = (self.socket.tcp_info(), self.socket.queued_bytes() > 0);
        self.outbox.unconfirmed = outstanding;
        let since = self.outstanding_since.take().unwrap_or(now);
        self.outstanding_since = outstanding.then_some(since);
        let silence = info.since_answer.min(now - since);
        let stalled = outstanding && info.expects_answer && silence >= STALL + 4 * info.round_trip;
        let event = if stalled { PathEvent::Stalled } else { PathEvent::Healed };
        let is_moving = outstanding && info.expects_answer;
        ((std::mem::replace(&mut self.stalled, stalled) != stalled).then_some(event), is_moving)
    }
}

/// The `tcp` link of one endpoint.
pub(crate) struct Tcp {
    /// `None` is a path that is down and not yet closed.
    connections: Slab<Option<Connection>>,
    lingering: Lingering,
    favourite: Option<usize>,
    favourite_reads: u32,
    unflushed: Vec<usize>,
    paused: VecDeque<usize>,
    news: Vec<(PathId, PathEvent)>,
    next_check: Option<Instant>,
    /// The connections that have been used since a check last found them quiet.
    to_check: BTreeSet<usize>,
    armed: bool,
    probe_idle: Duration,
    keeps_bbr: bool,
    poller: Poller,
}

impl Tcp {
    pub fn new(poller: Poller, options: &Options) -> Self {
        let probe_idle = (options.peer_timeout.unwrap_or(Duration::MAX) / 10)
            .clamp(Duration::from_secs(1), Duration::from_secs(60));
        Self {
            connections: Slab::new(),
            lingering: Lingering::default(),
            favourite: None,
            favourite_reads: 0,
            unflushed: Vec::new(),
            paused: VecDeque::new(),
            news: Vec::new(),
            next_check: None,
            to_check: BTreeSet::new(),
            armed: false,
            probe_idle,
            keeps_bbr: options.keep_bbr,
            poller,
        }
    }

    fn connection(&mut self, slot: usize) -> Option<&mut Connection> {
        self.connections.get_mut(slot)?.as_mut()
    }

    /// Runs a write. After a failure the connection is read to its end, which reports it.
    fn write<R: Default>(
        &mut self,
        slot: usize,
        write: impl FnOnce(&mut Outbox, &Socket) -> io::Result<R>,
    ) -> R {
        let Some(Some(connection)) = self.connections.get_mut(slot) else { return R::default() };
        if !std::mem::replace(&mut connection.listed, true) {
            self.unflushed.push(slot);
        }
        connection.note_use(slot, &mut self.to_check);
        write(&mut connection.outbox, &connection.socket).unwrap_or_else(|_| {
            connection.outbox.discard();
            let _ = connection.socket.shutdown(std::net::Shutdown::Both);
            R::default()
        })
    }

    fn read<S: Sink + ?Sized>(&mut self, slot: usize, sink: &mut S) -> bool {
        let Some(Some(connection)) = self.connections.get_mut(slot) else { return false };
        let path = PathId::new(LinkId::TCP, slot);
        match connection.inbox.deliver(&connection.socket, path, sink) {
            Ok(false) => return false,
            Ok(true) => {
                connection.heard = true;
                connection.note_use(slot, &mut self.to_check);
                if connection.inbox.paused && !std::mem::replace(&mut connection.is_queued, true) {
                    self.paused.push_back(slot);
                }
                self.favour(slot);
            }
            Err(error) => {
                let connection = self.connections[slot].take();
                if let Some((mut connection, rejected)) = connection.zip(Rejected::of(&error)) {
                    sink.event(path, PathEvent::Rejected(1));
                    if rejected == Rejected::Here {
                        connection.outbox.queue_rejection();
                        self.lingering.close(connection.socket, connection.outbox, connection.stalled);
                    }
                }
                sink.event(path, PathEvent::Down(explain(&error)));
            }
        }
        true
    }

    fn favour(&mut self, slot: usize) {
        if self.favourite != Some(slot) {
            self.watch_favourite();
            self.favourite = Some(slot);
        }
        self.favourite_reads = self.favourite_reads.saturating_add(u32::from(!self.armed));
        if self.favourite_reads == READS_TO_LEAVE_EPOLL {
            self.watch(slot, Interest::None);
        }
    }

    fn watch_favourite(&mut self) {
        if let (READS_TO_LEAVE_EPOLL.., Some(slot)) =
            (std::mem::take(&mut self.favourite_reads), self.favourite)
        {
            self.watch(slot, Interest::Read);
        }
    }

    fn watch(&mut self, slot: usize, interest: Interest) {
        if let Some(Err(error)) =
            self.connection(slot).map(|connection| connection.socket.set_interest(interest))
        {
            self.connections[slot] = None;
            self.news.push((PathId::new(LinkId::TCP, slot), PathEvent::Down(explain(&error))));
        }
    }

    fn report<S: Sink + ?Sized>(&mut self, sink: &mut S) -> bool {
        self.news.drain(..).map(|(path, event)| sink.event(path, event)).count() > 0
    }

    /// [`Driver::poll`], without its virtual calls.
    pub fn poll_into<S: Sink + ?Sized>(&mut self, sink: &mut S) -> bool {
        if !self.news.is_empty() {
            return self.report(sink);
        }
        if let Some(slot) = self.paused.pop_front() {
            if let Some(connection) = self.connection(slot) {
                connection.is_queued = false;
            }
            if self.read(slot, sink) {
                return true;
            }
        }
        self.favourite.is_some_and(|slot| self.read(slot, sink))
    }

    fn check(&mut self, now: Instant) {
        self.to_check.retain(|&slot| {
            let Some(Some(connection)) = self.connections.get_mut(slot) else { return false };
            self.news.extend(connection.check(now).map(|event| (PathId::new(LinkId::TCP, slot), event)));
            if !connection.outbox.is_empty() && !std::mem::replace(&mut connection.listed, true) {
                self.unflushed.push(slot);
            }
            connection.is_checked
        });
        self.flush();
    }
}

impl Link for Tcp {
    fn send(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        self.write(path.slot(), |outbox, socket| outbox.send(socket, head, payload, more))
    }

    fn send_last(&mut self, path: PathId, head: Head<'_>) {
        self.connection(path.slot())
            .into_iter()
            .for_each(|connection| connection.outbox.queue(head, Span::EMPTY));
    }

    fn bulk_room(&mut self, path: PathId) -> usize {
        self.connection(path.slot()).map_or(0, |connection| connection.outbox.bulk_room())
    }

    fn send_bulk(&mut self, path: PathId, chunk: Chunk, parts: &[Span<'_>], more: bool) {
        self.write(path.slot(), |outbox, socket| outbox.send_bulk(socket, chunk, parts, more));
    }

    #[inline]
    fn flush(&mut self) {
        for index in (0..self.unflushed.len()).rev() {
            let slot = self.unflushed[index];
            self.write(slot, Outbox::flush);
            if self.connection(slot).is_none_or(|connection| {
                connection.listed = !connection.outbox.is_empty();
                !connection.listed
            }) {
                self.unflushed.swap_remove(index);
            }
        }
    }

    fn holds_frames(&self) -> bool {
        let mut unflushed =
            self.unflushed.iter().rev().filter_map(|&slot| self.connections.get(slot)?.as_ref());
        unflushed.any(|connection| !connection.outbox.is_empty() && !connection.outbox.blocked)
    }

    fn limits(&mut self, path: PathId) -> Limits {
        match self.connection(path.slot()).is_some_and(|connection| connection.outbox.on_host) {
            // Within one Linux host a round trip costs less than the copies that an eager message needs.
            true if weftline_sys::IS_LINUX => {
                Limits { eager_bytes: 32 << 10, push_bytes: 1 << 20, ..Limits::default() }
            }
            true => Limits { push_bytes: 1 << 20, push_waits: true, ..Limits::default() },
            false => Limits { push_bytes: outbox::CLEAR_BULK_BYTES, ..Limits::default() },
        }
    }

    fn pace(&mut self, path: PathId) -> Option<Pace> {
        let connection = self.connection(path.slot())?;
        let info = connection.socket.tcp_info();
        let backlog_bytes = connection.socket.queued_bytes() + connection.outbox.waiting();
        Some(connection.meter.look(info.delivered_bytes, info.busy_ns, backlog_bytes))
    }

    fn close(&mut self, path: PathId) {
        if let Some(Some(connection)) = self.connections.try_remove(path.slot()) {
            self.lingering.close(connection.socket, connection.outbox, connection.stalled);
        }
        if self.favourite == Some(path.slot()) {
            (self.favourite, self.favourite_reads) = (None, 0);
        }
        self.to_check.remove(&path.slot());
        self.unflushed.retain(|&slot| slot != path.slot());
        self.news.retain(|(about, _)| *about != path);
    }
}

impl Driver for Tcp {
    fn adopt(&mut self, greeted: Greeted) -> io::Result<PathId> {
        socket::configure(&greeted.socket, self.probe_idle)?;
        let on_host = greeted.ends().is_some_and(|(ours, theirs)| ours.ip() == theirs.ip());
        if !self.keeps_bbr {
            socket::avoid_bbr(&greeted.socket, greeted.socket.tcp_info().shortest_round_trip_us);
        }
        if on_host {
            socket::configure_on_host(&greeted.socket)?;
        }
        let (latency_ns, protection) = (10_000 + greeted.distance_ns(), greeted.protection);
        let info = PathInfo { durable: false, latency_ns, route: greeted.route(), protection };
        let (writer, reader) = records::halves(greeted.keys);
        let slot = self.connections.vacant_key();
        self.connections.insert(Some(Connection {
            socket: self.poller.watch(greeted.socket, slot as u32, Interest::Read)?,
            inbox: Inbox::new(reader),
            outbox: Outbox::new(on_host, writer),
            listed: false,
            is_queued: false,
            is_checked: false,
            outstanding_since: None,
            stalled: false,
            heard: false,
            meter: Meter::default(),
        }));
        let path = PathId::new(LinkId::TCP, slot);
        self.news.push((path, PathEvent::Up(info)));
        Ok(path)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll_into(sink)
    }

    fn ready(&mut self, token: u32, sink: &mut dyn Sink) -> bool {
        let slot = token as usize;
        self.report(sink);
        if self.connection(slot).is_some_and(|connection| connection.socket.interest() == Interest::ReadWrite)
        {
            self.watch(slot, Interest::Read);
            self.flush();
        }
        // A look may follow the poll that ended a receive. Its caller would then have no time to post the next, and
        // pushed bytes would be dropped.
        if !self
            .connection(slot)
            .is_some_and(|connection| std::mem::take(&mut connection.inbox.ended_in_pause))
        {
            self.read(slot, sink);
        }
        true
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> Option<Instant> {
        if self.next_check.is_some_and(|due| now >= due) {
            self.check(now);
            self.next_check = None;
        }
        if !self.to_check.is_empty() {
            self.next_check.get_or_insert(now + CHECK);
        }
        self.report(sink);
        self.next_check.into_iter().chain(self.lingering.tick(now)).min()
    }

    fn arm(&mut self) {
        self.armed = true;
        self.watch_favourite();
        for index in 0..self.unflushed.len() {
            let slot = self.unflushed[index];
            if self.connection(slot).is_some_and(|connection| connection.outbox.blocked) {
                self.watch(slot, Interest::ReadWrite);
            }
        }
    }

    fn disarm(&mut self) {
        self.armed = false;
    }

    fn drain(&mut self, path: PathId, sink: &mut dyn Sink) {
        self.report(sink);
        while self.read(path.slot(), sink) {}
    }
}
