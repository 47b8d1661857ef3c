//! A working path through shared memory: frames in the rings, and larger payloads pipelined through
//! the bulk areas so that both cores copy at once.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Instant;

use weftline_sys::memory;

use super::bulk::{BulkCursor, CHUNK_BYTES, MOST_UNREAD};
use super::chooser::{Chooser, Cost};
use super::doorbell::{may_have_to_ring, must_ring};
use super::grant::Grant;
use super::line::Line;
use super::ring::{Corrupt, Payload, RING_BYTES, ring_bytes_between};
use super::segment::{GrantWords, MappedDoorbell, Segment};
use super::stores::Stores;
use crate::gather::gather;
use crate::memmove::{LEAST_LONG, MOST_HELPED, overwrites_blindly};
use crate::stream::BULK_CODE;
use crate::sync::{fence, light_fence};
use crate::{Chunk, Flow, Head, MAX_FILLED, MAX_PAYLOAD, PathId, Reach, Sink, Span, SpanMut};

/// Longer payloads go through the bulk area, so that the ring stays deep.
const MAX_INLINE: usize = 232;
/// The step of a pair that has no bulk area, and sends bulk through its ring.
const RING_CHUNK_BYTES: usize = 4 << 10;
/// Shorter copies gain nothing from streaming stores, so the writer does not time them.
const LEAST_STREAMED: usize = 1 << 10;
/// After a payload up to this long, the writer asks for the lines this far ahead (`weftline bench bandwidth`).
/// That only slows a copy that overwrites them blindly.
const MOST_PREFETCHED: usize = 4 << 10;
const BULK_PREFETCH_BYTES: usize = 1 << 10;
/// One copy is timed for every this many bytes.
const BYTES_PER_SAMPLE: u64 = 128 << 10;
/// So that a stream of frames leaves time for other peers, and for the caller.
const FRAMES_PER_POLL: u32 = 64;

/// Whether the copy that took a cursor from `before` to `after` is one of those that are timed.
#[inline(always)]
fn is_sampled(before: BulkCursor, after: BulkCursor) -> bool {
    after.total - before.total >= LEAST_STREAMED as u64
        && before.total / BYTES_PER_SAMPLE != after.total / BYTES_PER_SAMPLE
}

/// What one `deliver` found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Nothing,
    /// Some frames; there may be more.
    Frames,
    /// The sink asked for a pause.
    Pause,
}

pub(super) struct Pair {
    segment: Segment,
    heavy_fences: bool,
    /// All ones with heavy fences, and otherwise zero.
    fence_mask: u64,
    /// This pair may use its outgoing bulk area. An idle one gives it up, which bounds memory.
    pub has_bulk: bool,
    /// It may use the whole of that area. Few may at once.
    pub has_whole_area: bool,
    /// A send found no room since the last sleep.
    pub starved: bool,
    /// The bytes of the payloads that would have gone through the bulk area, if it had one.
    pub bulk_missed: u64,
    bulk_written: BulkCursor,
    /// What the peer had consumed of that, when last read.
    bulk_consumed: u64,
    /// How much had been written when this side last began to wait.
    bulk_at_wait: u64,
    bulk_read: BulkCursor,
    /// Where a payload starts that is on loan. The writer gets nothing back from there on.
    lent_from: Option<u64>,
    /// How far the ring and the bulk area were done with when we last published that, and last woke the writer.
    published: (u32, u64),
    offered: (u32, u64),
    peer_doorbell: MappedDoorbell,
    peer_slot: usize,
    /// The number of the peer's sleep that we last ended.
    ended_sleep: u64,
    most_prefetched: usize,
    stores: Stores,
    pub chooser: Chooser,
    /// One that `deliver` has paused for.
    pub grant: Option<Grant>,
    pub line: Line,
}

impl Pair {
    pub fn new(
        line: Line,
        segment: Segment,
        (peer_doorbell, peer_slot): (MappedDoorbell, usize),
        heavy_fences: bool,
    ) -> Self {
        Self {
            segment,
            heavy_fences,
            fence_mask: if heavy_fences { u64::MAX } else { 0 },
            has_bulk: false,
            has_whole_area: false,
            starved: false,
            bulk_missed: 0,
            bulk_written: BulkCursor::default(),
            bulk_consumed: 0,
            bulk_at_wait: 0,
            bulk_read: BulkCursor::default(),
            lent_from: None,
            published: (0, 0),
            offered: (0, 0),
            peer_doorbell,
            peer_slot,
            ended_sleep: 0,
            most_prefetched: if overwrites_blindly() { LEAST_LONG - 1 } else { MOST_PREFETCHED },
            stores: Stores::new(),
            chooser: Chooser::default(),
            grant: None,
            line,
        }
    }

    #[inline(always)]
    pub fn wants_bulk_area(payload: Span<'_>) -> bool {
        payload.len() > MAX_INLINE
    }

    /// Sends a frame with its payload in the ring. `then` runs before the peer is woken.
    #[inline(always)]
    pub fn send_inline<T>(
        &mut self,
        head: Head<'_>,
        payload: Span<'_>,
        then: impl FnOnce() -> T,
    ) -> Option<T> {
        if !self.segment.duplex.push(head, Payload::Inline(payload)) {
            self.starved = true;
            return None;
        }
        let made = then();
        self.announce();
        Some(made)
    }

    /// Sends a frame with its payload in the bulk area, if this pair has one.
    #[inline(always)]
    pub fn send_large(&mut self, head: Head<'_>, payload: Span<'_>) -> bool {
        if !self.has_bulk {
            self.bulk_missed += payload.len() as u64;
            return payload.len() <= MAX_PAYLOAD && self.send_inline(head, payload, || ()).is_some();
        }
        let fits = self.bulk_fits(payload.len()) && self.segment.duplex.has_room(head.words.len(), 0);
        if fits {
            self.write_apart(head, payload.len(), &[payload]);
        }
        self.starved |= !fits;
        fits
    }

    /// Sends a frame whose payload `fill` writes into the bulk area, unless there is no room or that fails.
    #[inline(always)]
    pub fn send_filled(
        &mut self,
        head: Head<'_>,
        len: usize,
        fill: impl FnOnce(SpanMut<'_>) -> bool,
    ) -> bool {
        let marked = if len <= CHUNK_BYTES {
            (self.has_bulk && self.bulk_fits(len)).then(|| self.mark(len))
        } else {
            let unread = self.bulk_unread();
            self.bulk_written.mark_long(len, unread).filter(|_| self.has_whole_area && len <= MAX_FILLED)
        };
        let Some(marked) = marked.filter(|_| self.segment.duplex.has_room(head.words.len(), 0)) else {
            return false;
        };
        let (mut written, parts) = (self.bulk_written, self.segment.parts());
        let (offset, _) = written.advance(marked);
        let room = parts.outgoing_bulk.get(offset, len).expect("a lap ends before the area does");
        if len <= MAX_PAYLOAD {
            // It may write a few bytes at a time, and would then wait for each line in turn.
            (0..len)
                .step_by(64)
                .for_each(|at| memory::prefetch_for_writing::<0>(room.as_ptr().wrapping_add(at)));
        }
        if !fill(room) {
            return false;
        }
        parts.duplex.push(head, Payload::Apart(marked));
        // It has asked for its own lines, so none are claimed for the next.
        (self.bulk_written, self.bulk_at_wait) = (written, written.total);
        self.announce();
        true
    }

    pub fn bulk_unread(&mut self) -> u64 {
        // Pairs with the Release in `publish`.
        self.bulk_consumed = self.segment.parts().outgoing.consumed.bulk_bytes.load(Acquire);
        self.bulk_written.total.wrapping_sub(self.bulk_consumed)
    }

    #[inline(always)]
    fn mark(&self, len: usize) -> usize {
        self.bulk_written.mark(len, self.has_whole_area)
    }

    pub fn bulk_room(&mut self) -> usize {
        let (room, fits) = match self.has_bulk {
            true => (CHUNK_BYTES, self.bulk_fits(CHUNK_BYTES) && self.segment.duplex.has_room(2, 0)),
            false => (RING_CHUNK_BYTES, self.segment.duplex.has_room(2, RING_CHUNK_BYTES)),
        };
        self.starved |= !fits;
        if fits { room } else { 0 }
    }

    pub fn send_bulk(&mut self, chunk: Chunk, parts: &[Span<'_>]) {
        let head = Head { code: BULK_CODE, words: &[chunk.transfer, chunk.offset] };
        let len = parts.iter().map(|part| part.len()).sum();
        if self.has_bulk {
            self.write_apart(head, len, parts);
        } else {
            self.bulk_missed += len as u64;
            let mut gathered = [0; RING_CHUNK_BYTES];
            gather(SpanMut::from(&mut gathered[..len]), parts);
            self.send_inline(head, gathered[..len].into(), || ());
        }
    }

    pub fn grant_words(&self) -> GrantWords<'_> {
        self.segment.grant_words()
    }

    /// Tells the peer of a grant, if there is room to.
    pub fn send_grant(&mut self, grant: Grant) {
        let words: [u64; Grant::WORDS] = zerocopy::transmute!(grant);
        self.send_inline(Head { code: BULK_CODE, words: &words }, Span::EMPTY, || ());
    }

    #[inline(always)]
    fn bulk_fits(&mut self, len: usize) -> bool {
        let taken = len.next_multiple_of(64) as u64;
        let fits = |unread: u64| unread.wrapping_add(taken) <= MOST_UNREAD;
        fits(self.bulk_written.total.wrapping_sub(self.bulk_consumed)) || fits(self.bulk_unread())
    }

    /// Spends the start of a wait on taking the lines that the next payloads will fill, if the last were a few KiB.
    /// That takes a fifth off a round trip (`weftline bench latency --size 4k`). Returns whether it did.
    #[inline(always)]
    pub fn claim_ahead(&mut self) -> bool {
        self.bulk_written.total != self.bulk_at_wait && self.claim_lines()
    }

    #[inline(never)]
    fn claim_lines(&mut self) -> bool {
        let total = self.bulk_written.total;
        let len = (total - std::mem::replace(&mut self.bulk_at_wait, total)) as usize;
        let is_worth_it = (LEAST_LONG..=MOST_HELPED).contains(&len) && overwrites_blindly();
        if !(is_worth_it && self.has_bulk && !self.has_news() && self.bulk_fits(len)) {
            return false;
        }
        let (offset, _) = { self.bulk_written }.advance(self.mark(len));
        self.segment.parts().outgoing_bulk.get(offset, len).map(SpanMut::claim).is_some()
    }

    #[inline(always)]
    fn write_apart(&mut self, head: Head<'_>, len: usize, payload: &[Span<'_>]) {
        let (before, marked) = (self.bulk_written, self.mark(len));
        let (offset, _) = self.bulk_written.advance(marked);
        let is_timed = is_sampled(before, self.bulk_written);
        let parts = self.segment.parts();
        let room = parts.outgoing_bulk.get(offset, len).expect("a lap ends before the area does");
        if len >= LEAST_STREAMED && (is_timed || self.stores.is_streaming()) {
            self.stores.copy(room, payload, is_timed);
        } else {
            gather(room, payload);
        }
        parts.duplex.push(head, Payload::Apart(marked));
        if len <= self.most_prefetched && !self.stores.is_streaming() {
            for at in (len.saturating_sub(BULK_PREFETCH_BYTES)..len).step_by(64) {
                memory::prefetch_for_writing::<BULK_PREFETCH_BYTES>(room.as_ptr().wrapping_add(at));
            }
        }
        self.announce();
    }

    /// Uses the whole outgoing area from now on.
    pub fn take_whole_area(&mut self) {
        self.has_whole_area = true;
        memory::populate(self.segment.parts().outgoing_bulk.into());
    }

    #[inline(always)]
    fn announce(&mut self) {
        if may_have_to_ring(&self.segment.parts().outgoing.advice.polled, &self.fence_mask) {
            self.ring_doorbell();
        }
    }

    #[cold]
    fn ring_doorbell(&mut self) {
        if weftline_trace::is_on() {
            // A brief send is timed from here, since the peer that it wakes may take our core.
            weftline_trace::hook::now();
        }
        if !must_ring(&self.segment.parts().outgoing.advice.polled, self.heavy_fences) {
            return;
        }
        if let Some(sleep) =
            self.peer_doorbell.ring(self.peer_slot).filter(|&sleep| sleep != self.ended_sleep)
        {
            self.ended_sleep = sleep;
            self.line.wake();
        }
    }

    /// Whether `deliver` has anything to do.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.segment.duplex.has_frame()
    }

    #[inline(always)]
    pub fn next_is_apart(&self) -> Option<bool> {
        self.segment.duplex.next_is_apart()
    }

    #[inline(always)]
    pub fn has_news_with(&self, meanwhile: impl FnOnce()) -> bool {
        self.segment.duplex.has_frame_with(meanwhile)
    }

    /// Changes whenever a frame is read.
    #[inline(always)]
    pub fn read_position(&self) -> u32 {
        self.segment.duplex.read_position()
    }

    #[inline(always)]
    pub fn awaits_slot(&self) -> bool {
        self.segment.duplex.awaits_slot()
    }

    #[inline(always)]
    pub fn has_just_written(&self) -> bool {
        self.segment.duplex.has_just_written()
    }

    /// Returns whether the answer to what has just been written may come in the reply slot.
    #[inline(always)]
    pub fn begin_wait(&mut self) -> bool {
        self.segment.duplex.begin_wait()
    }

    /// Shows `take` the next frame, if it is within `reach`. It is gone if that makes something of it.
    #[inline(always)]
    pub fn take<T>(&mut self, reach: Reach, take: impl FnOnce(Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        if reach == Reach::Line {
            let taken = self.segment.duplex.pop_brief(take)?;
            if self.ring_room_is_due() {
                self.offer_room();
            }
            return Some(taken);
        }
        let taken = self.take_any(
            #[inline(always)]
            |head, bytes, _| if bytes.len() > reach as usize { None } else { take(head, bytes) },
        )?;
        self.offer_room_if_due();
        Some(taken)
    }

    /// The same for one whose payload is in the bulk area, where that stays until [`Self::end_loan`].
    #[inline(always)]
    pub fn lend<T>(&mut self, take: impl FnOnce(Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        let start = self.bulk_read.total;
        let taken = self.take_any(
            #[inline(always)]
            |head, bytes, is_apart| if is_apart { take(head, bytes) } else { None },
        )?;
        self.lent_from = Some(start);
        Some(taken)
    }

    /// Also tells `take` whether the payload is in the bulk area. It gives no room back.
    #[inline(always)]
    fn take_any<T>(&mut self, take: impl FnOnce(Head<'_>, Span<'_>, bool) -> Option<T>) -> Option<T> {
        let (parts, mut bulk_read) = (self.segment.parts(), self.bulk_read);
        let taken = parts.duplex.pop(
            #[inline(always)]
            |head, payload| {
                let bytes = payload.bytes(parts.incoming_bulk.span(), &mut bulk_read)?;
                if head.code == BULK_CODE {
                    None
                } else {
                    take(head, bytes, matches!(payload, Payload::Apart(_)))
                }
            },
        );
        let taken = taken.ok()??;
        self.bulk_read = bulk_read;
        Some(taken)
    }

    #[inline(always)]
    pub fn end_loan(&mut self) {
        self.lent_from = None;
        self.offer_room_if_due();
    }

    /// How much of the incoming bulk the writer may have back.
    #[inline(always)]
    fn bulk_done(&self) -> u64 {
        self.lent_from.unwrap_or(self.bulk_read.total)
    }

    /// As [`Self::take`] for frame after frame, until `take` declines one or pauses.
    #[inline(always)]
    pub fn take_all(&mut self, usual_code: u16, mut take: impl FnMut(Head<'_>, Span<'_>) -> Option<Flow>) {
        while self.segment.duplex.pop_briefs(usual_code, &mut take) == Flow::Continue
            && self.take(Reach::Frame, &mut take) == Some(Flow::Continue)
        {}
        self.offer_room_if_due();
    }

    /// Delivers some of the frames that have come.
    #[inline(always)]
    pub fn deliver<S: Sink + ?Sized>(&mut self, path: PathId, sink: &mut S) -> Result<Found, Corrupt> {
        let mut count = 0;
        loop {
            let parts = self.segment.parts();
            let (bulk_read, chooser, grant) = (&mut self.bulk_read, &mut self.chooser, &mut self.grant);
            let delivered = parts.duplex.pop(
                #[inline(always)]
                |head, payload| {
                    Some(match payload {
                        Payload::Inline(bytes) if head.code != BULK_CODE => Ok(sink.frame(path, head, bytes)),
                        _ => deliver_large(
                            path,
                            head,
                            payload,
                            (parts.incoming_bulk.span(), bulk_read),
                            (chooser, grant),
                            sink,
                        ),
                    })
                },
            );
            let Some(flow) = delivered?.transpose()? else {
                return Ok(if count == 0 { Found::Nothing } else { Found::Frames });
            };
            count += 1;
            self.offer_room_if_due();
            match flow {
                Flow::Pause => return Ok(Found::Pause),
                Flow::Continue if count == FRAMES_PER_POLL => return Ok(Found::Frames),
                Flow::Continue => {}
            }
        }
    }

    #[inline(always)]
    fn ring_room_is_due(&self) -> bool {
        ring_bytes_between(self.offered.0, self.read_position()) >= RING_BYTES / 4
    }

    /// A starved writer has more outstanding than these thresholds, so it is always woken.
    #[inline(always)]
    fn offer_room_if_due(&mut self) {
        if self.ring_room_is_due() || self.bulk_done() - self.offered.1 >= CHUNK_BYTES as u64 {
            self.offer_room();
        }
    }

    /// Gives back what has been read, and wakes the writer if it waits for that.
    #[cold]
    fn offer_room(&mut self) {
        self.publish();
        self.offered = self.published;
        // Pairs with the heavy fence that follows `ask_for_room`.
        if self.heavy_fences {
            light_fence()
        } else {
            fence(SeqCst)
        }
        let wants_room = &self.segment.parts().incoming.writer.wants_room;
        if wants_room.load(Relaxed) != 0 {
            wants_room.store(0, Relaxed);
            self.line.wake();
        }
    }

    /// Gives back what has been read, waking no one.
    pub fn publish(&mut self) {
        let done = (self.read_position(), self.bulk_done());
        if std::mem::replace(&mut self.published, done) != done {
            let parts = self.segment.parts();
            parts.duplex.publish_consumed();
            // Pairs with the Acquire in `bulk_fits`.
            parts.incoming.consumed.bulk_bytes.store(done.1, Release);
        }
    }

    /// Has the reader wake us when it frees room. If that is news to it, which this returns, run a heavy fence and try
    /// again before sleeping.
    pub fn ask_for_room(&mut self) -> bool {
        self.segment.parts().outgoing.writer.wants_room.swap(1, Relaxed) == 0
    }

    /// After `false`, run a heavy fence and look at the ring once more.
    pub fn set_polled(&mut self, polled: bool) {
        self.segment.parts().incoming.advice.polled.store(polled.into(), Relaxed);
    }

    /// Tells the peer that nothing more will come.
    pub fn leave(&mut self) {
        // Pairs with the Acquire in `peer_has_gone`.
        self.segment.parts().outgoing.writer.has_left.store(1, Release);
        if let Some(socket) = self.line.socket() {
            // A forked child may hold it too.
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }

    pub fn peer_has_gone(&mut self) -> bool {
        self.segment.parts().incoming.writer.has_left.load(Acquire) != 0 || self.line.is_dead()
    }

    pub fn peer_advises_fetch(&mut self) -> bool {
        self.segment.parts().outgoing.advice.fetch.load(Relaxed) != 0
    }

    /// Swaps measurements with the peer. `fetch` overrules the chooser.
    pub fn review(&mut self, now: Instant, fetch: Option<bool>) {
        let parts = self.segment.parts();
        self.chooser.review(now, Cost(parts.incoming.writer.copy_cost.load(Relaxed)));
        let advice = fetch.unwrap_or(self.chooser.advises_fetch()).into();
        // Storing what is there already would still take the line from the peer.
        for (word, value) in
            [(&parts.incoming.advice.fetch, advice), (&parts.outgoing.writer.copy_cost, self.stores.cost().0)]
        {
            if word.load(Relaxed) != value {
                word.store(value, Relaxed);
            }
        }
    }

    /// Changes whenever the outgoing bulk area is used.
    pub fn bulk_use(&self) -> u64 {
        self.bulk_written.total
    }

    /// Frees the outgoing bulk area's pages, if the peer has read all of it.
    pub fn give_up_bulk(&mut self) -> bool {
        let parts = self.segment.parts();
        if parts.outgoing.consumed.bulk_bytes.load(Acquire) == self.bulk_written.total {
            memory::release_shared(parts.outgoing_bulk.into());
            (self.has_bulk, self.has_whole_area, self.bulk_missed) = (false, false, 0);
        }
        !self.has_bulk
    }
}

#[inline(never)]
fn deliver_large<S: Sink + ?Sized>(
    path: PathId,
    head: Head<'_>,
    payload: Payload<'_>,
    (area, cursor): (Span<'_>, &mut BulkCursor),
    (chooser, grant): (&mut Chooser, &mut Option<Grant>),
    sink: &mut S,
) -> Result<Flow, Corrupt> {
    let bytes = payload.bytes(area, cursor).ok_or(Corrupt(cursor.total))?;
    Ok(match (head.code, head.words) {
        (BULK_CODE, &[transfer, offset]) => {
            let flow = sink.bulk(path, Chunk { transfer, offset }, bytes);
            chooser.pipelined(Chunk { transfer, offset }, bytes.len() as u64, Instant::now);
            flow
        }
        (BULK_CODE, words) => {
            let words = <[u64; Grant::WORDS]>::try_from(words).map_err(|_| Corrupt(words.len() as u64))?;
            *grant = Some(zerocopy::transmute!(words));
            Flow::Pause
        }
        _ if bytes.len() > MAX_FILLED => return Err(Corrupt(bytes.len() as u64)),
        _ => sink.frame(path, head, bytes),
    })
}
