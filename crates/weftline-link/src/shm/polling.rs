//! Which rings a poll reads, and in what order.
//!
//! The ring on which a frame is expected comes first. Busy rings are polled in turn, a few in each poll, so
//! that a poll costs the same with any number of peers. The writer of any other ring rings the doorbell.

use weftline_sys::thread::delay;

use super::bulk::{AREA_BYTES, CHUNK_BYTES};
use super::pair::{Found, Pair};
use super::ring::{CELL_BYTES, traffic_between};
use super::segment::MappedDoorbell;
use super::{NO_PATH, Path, Shm, doorbell, path_in};
use crate::stream::BULK_CODE;
use crate::{Flow, Head, Link, LinkId, PathId, Reach, Sink, Span, SpanMut};

/// How many busy rings one poll reads, beside the first. Each costs a few nanoseconds.
const RINGS_PER_POLL: usize = 8;
/// A ring is polled once this much has come with no sleep between, so that the heavy fence which ends its
/// polling is rare.
const BYTES_TO_BE_POLLED: u32 = 8 * CELL_BYTES;

/// How soon an answer can be expected. A look at the reply slot takes its line from a peer that is about to
/// answer in it, so each waits for some cycles. They are fixed, since two sides that each adapt to the other
/// drift upwards.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    first: u32,
    between: u32,
}

impl Answer {
    /// It leaves a peer that calls from C the time to turn round. A look that is early costs more than one that is
    /// late (`weftline bench latency rpc`).
    pub const PLAIN: Self = Self { first: 96, between: 12 };
    /// The peer has sent at the same time as we have.
    pub const CROSSING: Self = Self { first: 0, between: 12 };
    /// A server takes longer over a call.
    pub const REPLY: Self = Self { first: 144, between: 12 };
    /// The one wait of a caller that [glances](Shm::glance), whose peer answers through callbacks (`ucx_perftest`).
    const GLANCED: u32 = 180;
    /// Our own records have taken that time, and each look reads the clock.
    pub const TRACED: Self = Self { first: 0, between: 0 };
}

/// What a poll would find, as far as that shows with no call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Glance {
    /// Nothing at all.
    Still,
    /// A frame, which is now the next [in place](InPlaceLink::in_place).
    Frame,
    /// The same, and it can be [borrowed](InPlace::borrow).
    LongFrame,
    /// It takes a poll to tell, or perhaps only a look [at an adapter](InPlaceLink::take_packet).
    MaybePacket,
    /// It takes a poll to tell.
    Unsure,
}

/// A link whose frames can be built where they travel, and read where they have landed, with no further call.
pub trait InPlaceLink: Link {
    /// As [`Link::send`]. `then` runs once the frame has gone and before a peer is woken, so that the caller need
    /// keep nothing across that call.
    fn send_in_place<T>(
        &mut self,
        path: PathId,
        frame: (Head<'_>, Span<'_>),
        then: impl FnOnce() -> T,
    ) -> Option<T>;

    /// Sends a frame whose payload of up to [`MAX_FILLED`](crate::MAX_FILLED) bytes `fill` writes where it travels. It
    /// sends nothing if there is no room for that, or if `fill` returns `false`.
    fn fill_in_place(
        &mut self,
        path: PathId,
        frame: (Head<'_>, usize),
        fill: impl FnOnce(SpanMut<'_>) -> bool,
    ) -> bool;

    /// How many bytes of the payloads that were too long for the ring have yet to be read.
    fn unread_in_place(&mut self, path: PathId) -> Option<u64>;

    /// The frames that the next poll would deliver first, if that poll would have nothing else to do.
    fn in_place(&mut self) -> Option<InPlace<'_>>;

    /// Whether some path may be an adapter's. If not, the calls below do nothing.
    fn has_packets(&self) -> bool {
        false
    }

    /// As [`Link::send`], if an adapter takes the frame at once, with its work request, and needs no flush. It is then
    /// [appended](crate::packet::append) to those `kept`, which must have room.
    fn send_packet(
        &mut self,
        _path: PathId,
        _frame: (Head<'_>, Span<'_>),
        _kept: Option<&mut Vec<u64>>,
    ) -> bool {
        false
    }

    /// Looks up to `spins` times for a packet, unless a ring is busy. Returns whether one has come.
    fn await_packet(&mut self, _spins: u32) -> bool {
        false
    }

    /// As [`Self::take_packet`], on the `ofi` link if there is one. That takes more code.
    fn take_any_packet<T>(
        &mut self,
        _take: impl FnOnce(LinkId, PathId, Head<'_>, Span<'_>) -> Option<T>,
    ) -> Option<T> {
        None
    }

    /// Shows `take` the next frame of the RDMA link's, if it is short and alone in its packet. Unless that makes
    /// something of it, the next poll delivers it.
    fn take_packet<T>(&mut self, _take: impl FnOnce(PathId, Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        None
    }
}

impl InPlaceLink for Shm {
    #[inline(always)]
    fn send_in_place<T>(
        &mut self,
        path: PathId,
        (head, payload): (Head<'_>, Span<'_>),
        then: impl FnOnce() -> T,
    ) -> Option<T> {
        if Pair::wants_bulk_area(payload) {
            return self.pair_for_bulk(path)?.send_large(head, payload).then(then);
        }
        self.paths.get(path)?.pair.send_inline(head, payload, then)
    }

    #[inline(always)]
    fn fill_in_place(
        &mut self,
        path: PathId,
        (head, len): (Head<'_>, usize),
        fill: impl FnOnce(SpanMut<'_>) -> bool,
    ) -> bool {
        if self.pair_for_bulk(path).is_some_and(|pair| len > CHUNK_BYTES && !pair.has_whole_area) {
            self.widen_bulk_area(path);
        }
        self.paths.get(path).is_some_and(|path| path.pair.send_filled(head, len, fill))
    }

    fn unread_in_place(&mut self, path: PathId) -> Option<u64> {
        // The peer writes the count.
        Some(self.paths.get(path)?.pair.bulk_unread().min(AREA_BYTES as u64))
    }

    #[inline(always)]
    fn in_place(&mut self) -> Option<InPlace<'_>> {
        if self.doorbell.has_rung() {
            return None;
        }
        let Path { pair, next, .. } = self.paths.get(self.first)?;
        Some(InPlace {
            id: self.first,
            pair,
            next,
            first: &mut self.first,
            doorbell: &self.doorbell,
            loan: &mut self.loan,
        })
    }
}

/// The frames of one path, where they have landed.
pub struct InPlace<'a> {
    id: PathId,
    pair: &'a mut Pair,
    /// Once it has given a frame, the path whose turn follows is read first.
    next: &'a PathId,
    first: &'a mut PathId,
    doorbell: &'a MappedDoorbell,
    loan: &'a mut Option<Loan>,
}

/// The path that has a payload on loan.
pub(super) enum Loan {
    Of(PathId),
    /// It has been closed meanwhile, and is kept for its memory.
    Closed(Box<Path>),
}

impl InPlace<'_> {
    /// Which path.
    #[inline(always)]
    pub fn path(&self) -> PathId {
        self.id
    }

    /// Whether one has come.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.pair.has_news()
    }

    /// Looks up to `spins` times for a frame, if this is the only busy ring and until another has one. Returns whether
    /// it found one. `on_look` runs while each look waits for its cache line.
    #[inline(always)]
    pub fn wait(&mut self, spins: u32, answer: Answer, mut on_look: impl FnMut()) -> bool {
        if spins == 0 || *self.next != self.id {
            return false;
        } else if !self.pair.claim_ahead() && self.pair.awaits_slot() {
            delay(answer.first);
        }
        for _ in 0..spins {
            if self.pair.has_news_with(&mut on_look) {
                return true;
            } else if self.doorbell.has_rung() {
                break;
            }
            delay(answer.between);
        }
        false
    }

    /// Shows `take` the next frame, if it has come and is within `reach`. It is gone if that makes something
    /// of it.
    #[inline(always)]
    pub fn take<T>(&mut self, reach: Reach, take: impl FnOnce(Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        let taken = self.pair.take(reach, take)?;
        *self.first = *self.next;
        Some(taken)
    }

    /// The same for a frame whose payload is too long for the ring, unless one is on loan already. Its bytes stay
    /// where they are until [`Links::end_loan`](crate::Links::end_loan), whatever is polled or closed meanwhile.
    #[inline(always)]
    pub fn borrow<T>(&mut self, take: impl FnOnce(Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        let taken = self.loan.is_none().then(|| self.pair.lend(take))??;
        (*self.first, *self.loan) = (*self.next, Some(Loan::Of(self.id)));
        Some(taken)
    }

    /// Shows `take` frame after frame, until it declines one or takes one and pauses. Brief frames with the
    /// usual code take the fewest steps.
    #[inline(always)]
    pub fn take_all(&mut self, usual_code: u16, take: impl FnMut(Head<'_>, Span<'_>) -> Option<Flow>) {
        let before = self.pair.read_position();
        self.pair.take_all(usual_code, take);
        if self.pair.read_position() != before {
            *self.first = *self.next;
        }
    }
}

/// What one who glances does while the peer turns round. Other rings would wait out a delay too.
#[cold]
fn begin_wait(pair: &mut Pair, is_alone: bool) {
    if pair.begin_wait() & !pair.claim_ahead() & is_alone {
        delay(Answer::GLANCED);
    }
}

impl Shm {
    /// Whether some ring is busy, so that slower links should be polled less.
    pub fn is_busy(&self) -> bool {
        !self.polled.is_empty()
    }

    /// [`Driver::poll`](crate::Driver::poll), without its virtual calls.
    #[inline(always)]
    pub fn poll_into<S: Sink + ?Sized>(&mut self, sink: &mut S) -> bool {
        let flow = self.in_place().and_then(
            #[inline(always)]
            |mut frames| {
                let id = frames.path();
                frames.take(
                    Reach::Line,
                    #[inline(always)]
                    |head, payload| (head.code != BULK_CODE).then(|| sink.frame(id, head, payload)),
                )
            },
        );
        flow == Some(Flow::Pause) || self.read_in_turn(sink) | flow.is_some()
    }

    /// Looks at the busy rings, beginning with the one whose turn it is.
    #[inline(always)]
    pub fn glance(&mut self) -> Glance {
        if self.doorbell.has_rung() || !self.rung.is_empty() {
            return Glance::Unsure;
        }
        let Some(&any) = self.polled.first() else { return Glance::Still };
        let (mut id, count) = (self.first, self.polled.len());
        for _ in 0..count.min(RINGS_PER_POLL) {
            let path = match self.paths.get(id) {
                Some(path) if path.place.is_some() => path,
                _ => {
                    std::hint::cold_path();
                    self.first = any;
                    return Glance::Unsure;
                }
            };
            if path.pair.has_just_written() {
                begin_wait(&mut path.pair, count == 1);
            }
            if let Some(is_long) = path.pair.next_is_apart() {
                self.first = id;
                return if is_long { Glance::LongFrame } else { Glance::Frame };
            }
            id = path.next;
        }
        if count <= RINGS_PER_POLL { Glance::Still } else { Glance::Unsure }
    }

    /// Lets the writer have the payload back that was [borrowed](InPlace::borrow).
    #[inline(always)]
    pub fn end_loan(&mut self) {
        match self.loan.take() {
            Some(Loan::Of(id)) => {
                if let Some(path) = self.paths.get(id) {
                    path.pair.end_loan();
                }
            }
            Some(Loan::Closed(path)) => drop(path),
            None => {}
        }
    }

    /// Whether just one ring is busy. It is then read first.
    #[inline(always)]
    pub fn turn_to_lone_ring(&mut self) -> bool {
        let &[id] = &self.polled[..] else { return false };
        self.first = id;
        true
    }

    /// Reads until the sink pauses. The next poll goes on from there, or a flood would starve the rest.
    #[inline(never)]
    fn read_in_turn<S: Sink + ?Sized>(&mut self, sink: &mut S) -> bool {
        let mut moved = false;
        if self.doorbell.has_rung() || !self.rung.is_empty() {
            match self.read_rung(sink) {
                Found::Pause => return true,
                found => moved = found != Found::Nothing,
            }
        }
        let first = self.first;
        let mut id = first;
        for turn in 0..=self.polled.len().min(RINGS_PER_POLL) {
            if turn > 0 {
                self.rotation = if self.rotation + 1 < self.polled.len() { self.rotation + 1 } else { 0 };
                id = self.polled.get(self.rotation).copied().filter(|&id| id != first).unwrap_or(NO_PATH);
            }
            let Some(path) = self.paths.get(id).filter(|path| path.pair.has_news()) else { continue };
            let next = path.next;
            moved = true;
            if self.read(id, sink) == Found::Pause {
                self.first = if self.rung.is_empty() { next } else { NO_PATH };
                break;
            }
        }
        moved
    }

    #[inline(never)]
    fn read<S: Sink + ?Sized>(&mut self, id: PathId, sink: &mut S) -> Found {
        let Some(path) = self.paths.get(id) else { return Found::Nothing };
        let found = path.pair.deliver(id, sink);
        if let Some(grant) = path.pair.grant.take() {
            self.direct.take_up(id, path, grant);
        }
        found.unwrap_or_else(|corrupt| {
            self.fail(id, corrupt.to_string(), sink);
            Found::Frames
        })
    }

    /// Gives every ring a turn, whatever the sink says.
    pub(super) fn read_all(&mut self, sink: &mut dyn Sink) {
        self.read_rung(sink);
        for place in (0..self.polled.len()).rev() {
            self.read(self.polled[place], sink);
        }
    }

    #[cold]
    fn read_rung<S: Sink + ?Sized>(&mut self, sink: &mut S) -> Found {
        if self.doorbell.has_rung() {
            self.answer_doorbell();
        }
        let mut outcome = Found::Nothing;
        for _ in 0..self.rung.len() {
            let Some(id) = self.rung.pop_front() else { break };
            let found = self.read(id, sink);
            let Some(path) = self.paths.get(id) else { return found };
            let recent = traffic_between(path.recent_position, path.pair.read_position());
            if recent >= BYTES_TO_BE_POLLED && !self.armed {
                path.has_rung = false;
                self.start_polling(id);
            } else if found == Found::Nothing {
                path.pair.publish();
                path.has_rung = false;
            } else {
                self.rung.push_back(id);
            }
            match found {
                Found::Pause => {
                    self.first = NO_PATH;
                    return found;
                }
                Found::Frames => outcome = found,
                Found::Nothing => {}
            }
        }
        outcome
    }

    fn answer_doorbell(&mut self) {
        self.doorbell.answer(|bit| {
            for id in (bit..self.slots.capacity()).step_by(doorbell::BITS).map(path_in) {
                let Some(path) = self.paths.get(id).filter(|path| path.place.is_none()) else { continue };
                if std::mem::replace(&mut path.recent_sleep, self.sleeps) != self.sleeps {
                    path.recent_position = path.pair.read_position();
                }
                if !std::mem::replace(&mut path.has_rung, true) {
                    self.rung.push_back(id);
                }
            }
        });
    }

    fn start_polling(&mut self, id: PathId) {
        let Some(path) = self.paths.get(id) else { return };
        let place = self.polled.len();
        path.pair.set_polled(true);
        path.place = Some(place);
        self.polled.push(id);
        self.relink(place);
    }

    /// Takes a path off the polled ones, if it is among them.
    pub(super) fn unlist(&mut self, id: PathId) {
        let Some(path) = self.paths.get(id) else { return };
        let Some(place) = path.place.take() else { return };
        path.next = NO_PATH;
        self.polled.swap_remove(place);
        self.relink(place);
        self.relink(0);
    }

    /// Tells the polled path at `place`, and the one before it, where they stand.
    fn relink(&mut self, place: usize) {
        let count = self.polled.len();
        for place in [place + count, place + count.saturating_sub(1)] {
            let Some(place) = place.checked_rem(count) else { return };
            if let Some(path) = self.paths.get(self.polled[place]) {
                (path.place, path.next) = (Some(place), self.polled[(place + 1) % count]);
            }
        }
    }

    /// Stops polling the rings that `chosen` picks. Returns whether there were any, which calls for a heavy
    /// fence before they are next read.
    pub(super) fn stop_polling(&mut self, mut chosen: impl FnMut(&mut Path) -> bool) -> bool {
        let before = self.polled.len();
        for place in (0..before).rev() {
            let id = self.polled[place];
            if let Some(path) = self.paths.get(id)
                && chosen(path)
            {
                path.pair.set_polled(false);
                (path.has_rung, path.recent_position) = (true, path.pair.read_position());
                self.unlist(id);
                self.rung.push_back(id);
            }
        }
        self.polled.len() != before
    }

    /// Rings the doorbell for the frames that have come without it. Returns whether there are any.
    pub(super) fn find_missed_frames(&mut self) -> bool {
        let mut any = false;
        for (slot, _) in &self.slots {
            if self.paths.get(path_in(slot)).is_some_and(|path| path.place.is_none() && path.pair.has_news())
            {
                self.doorbell.ring(slot);
                any = true;
            }
        }
        any
    }

    pub(super) fn stop_polling_idle_paths(&mut self) {
        // A lone ring costs nothing to poll, and something to stop polling.
        let others = self.polled.len() > 1;
        let is_idle = |path: &mut Path| {
            let position = path.pair.read_position();
            std::mem::replace(&mut path.swept_position, position) == position && others
        };
        if self.stop_polling(is_idle) {
            self.fences.run();
        }
    }
}
