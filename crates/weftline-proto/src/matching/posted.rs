//! Receives that wait for a message.
//!
//! Each source has a queue, receives from anyone have another, and serials keep MPI's order between them.
//! A receive that a message passes over moves to an index, so it is passed over only once.

use std::hash::{Hash, Hasher};

use weftline_link::SpanMut;

use super::chains::Chains;
use super::{Class, Pattern};
use crate::completion::{Completion, Kind, Report};
use crate::peer::Peer;
use crate::request::{List, OtherRoom, Record, RequestId, Requests, Run, Stage};

/// The receives from one source, or from anyone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReceiveQueue {
    /// Those that no message has passed over, oldest first.
    fresh: List,
    /// The rest, all older than those.
    indexed: List,
}

impl ReceiveQueue {
    pub fn new(requests: &mut Requests) -> Self {
        Self { fresh: requests.new_list(), indexed: requests.new_list() }
    }

    /// It is empty, and is not used again.
    pub fn discard(self, requests: &mut Requests) {
        requests.drop_list(self.fresh);
        requests.drop_list(self.indexed);
    }

    /// Its receives, oldest first.
    pub fn iter(self, requests: &Requests) -> impl Iterator<Item = RequestId> {
        requests.iter(self.indexed).chain(requests.iter(self.fresh))
    }
}

/// With a hundred receives in the index, one tag in forty shares a bucket and takes a look there.
const TAG_BUCKETS: usize = 4096;

#[inline(always)]
fn tag_bucket(tag: u64) -> usize {
    (tag.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - TAG_BUCKETS.ilog2())) as usize
}

/// What the index finds a receive by.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key(u16, Pattern);

impl Hash for Key {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self(context, Pattern { source, tag, ignore }) = *self;
        let rest = (u64::from(source.map_or(0, Peer::number)) << 16 | u64::from(context)) ^ ignore;
        hasher.write_u128(u128::from(rest) << 64 | u128::from(tag));
    }
}

impl Record {
    /// What a posted receive takes.
    #[inline(always)]
    pub(crate) fn pattern(&self) -> Pattern {
        Pattern { source: self.completion.peer, tag: self.completion.tag, ignore: self.completion.data }
    }

    /// Makes a receive that has been given a message as it was before, with this room.
    pub(crate) fn repost(&mut self, pattern: Pattern, room: OtherRoom) {
        (self.completion.peer, self.completion.data) = (pattern.source, pattern.ignore);
        (self.completion.len, self.other_room, self.stage) = (0, Some(Box::new(room)), Stage::Posted);
    }

    /// Whether it takes such a message from the source of its queue.
    #[inline(always)]
    fn accepts(&self, context: u16, tag: u64) -> bool {
        self.accepts_tag(tag) && self.context_id == context
    }

    #[inline(always)]
    fn accepts_tag(&self, tag: u64) -> bool {
        tag == self.completion.tag || {
            std::hint::cold_path();
            tag & !self.completion.data == self.completion.tag
        }
    }
}

impl Requests {
    /// Begins a receive. Its room is empty if it has another kind.
    #[inline(always)]
    pub(crate) fn open_receive(
        &mut self,
        report: Report,
        context: u16,
        pattern: Pattern,
        room: SpanMut<'static>,
    ) -> RequestId {
        let (address, len) = (room.as_ptr().expose_provenance(), room.len());
        let plain = Completion::new(report, Kind::Receive, pattern.source, 0);
        let request = self.open_with(
            Completion { tag: pattern.tag, data: pattern.ignore, address, len, ..plain },
            report.lane,
        );
        let record = &mut self[request];
        (record.context_id, record.stage) = (context, Stage::Posted);
        request
    }
}

fn keys(requests: &Requests) -> impl Fn(usize) -> Key {
    #[inline(always)]
    |slot| {
        let record = &requests[requests.in_slot(slot)];
        Key(record.context_id, record.pattern())
    }
}

#[derive(Debug)]
pub(crate) struct PostedReceives {
    from_anyone: ReceiveQueue,
    len: usize,
    /// How many of them are in the index.
    indexed: usize,
    chains: Chains,
    /// How many of those ignore some bits of the tag, and how many of the rest have each [`tag_bucket`].
    masked: usize,
    by_tag: Option<Box<[u32; TAG_BUCKETS]>>,
    /// By context, the classes among the indexed, with a count of each.
    classes: Vec<Vec<(Class, usize)>>,
}

impl PostedReceives {
    pub fn new(requests: &mut Requests) -> Self {
        let from_anyone = ReceiveQueue::new(requests);
        Self {
            from_anyone,
            len: 0,
            indexed: 0,
            masked: 0,
            by_tag: None,
            chains: Chains::default(),
            classes: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn wildcards(&self) -> ReceiveQueue {
        self.from_anyone
    }

    /// Posts the newest request, in the queue of its source.
    #[inline(always)]
    pub fn push(&mut self, requests: &mut Requests, queue: ReceiveQueue, request: RequestId) {
        requests.push_back(queue.fresh, request);
        self.len += 1;
    }

    /// Moves the receives from `peer` to the end of another queue.
    pub fn move_from(&mut self, requests: &mut Requests, peer: Peer, from: ReceiveQueue, to: ReceiveQueue) {
        let its_own = from.iter(requests).filter(|&request| requests[request].completion.peer == Some(peer));
        for request in Vec::from_iter(its_own) {
            self.remove(requests, request);
            requests[request].stage = Stage::Posted;
            self.push(requests, to, request);
        }
    }

    /// Whether no receive that a message has yet to pass over would look at this source's next.
    #[inline(always)]
    pub fn is_drained(&self, requests: &Requests, source: ReceiveQueue) -> bool {
        requests.front(source.fresh).is_none() && requests.front(self.from_anyone.fresh).is_none()
    }

    /// Whether the index could hold a receive for this tag.
    #[inline(always)]
    fn may_be_indexed(&self, tag: u64) -> bool {
        self.indexed != 0 && {
            std::hint::cold_path();
            self.masked != 0 || self.by_tag.as_ref().is_some_and(|counts| counts[tag_bucket(tag)] != 0)
        }
    }

    /// Whether [`Self::find`] would find nothing, if that is plain without a search.
    #[inline(always)]
    pub fn has_none_for(&self, requests: &Requests, source: ReceiveQueue, tag: u64) -> bool {
        self.len == 0 || {
            std::hint::cold_path();
            !self.may_be_indexed(tag) && self.is_drained(requests, source)
        }
    }

    /// The queue at whose front [`Self::find`] would look, unless there are two. It may be empty.
    #[inline(always)]
    pub fn front_queue(&self, requests: &Requests, source: ReceiveQueue) -> Option<List> {
        if requests.front(self.from_anyone.fresh).is_none() {
            return Some(source.fresh);
        }
        std::hint::cold_path();
        requests.front(source.fresh).is_none().then_some(self.from_anyone.fresh)
    }

    /// The room of the receive at the front of that queue, if `find` would give it this message of its context, and
    /// the room is plain and long enough.
    #[inline(always)]
    pub fn room_for(&self, front: &Record, tag: u64, len: usize) -> Option<SpanMut<'static>> {
        if self.may_be_indexed(tag) || !front.accepts_tag(tag) {
            return None;
        }
        front.room_for(len)
    }

    /// Takes out the only receive of that queue.
    #[inline(always)]
    pub fn remove_only(&mut self, requests: &mut Requests, queue: List) {
        self.len -= 1;
        requests.clear(queue);
    }

    /// Takes out a run of `count` receives, and completes them.
    #[inline(always)]
    pub fn complete_run(&mut self, requests: &mut Requests, run: Run, count: usize) {
        self.len -= count;
        requests.complete_run(run);
    }

    /// The oldest receive that accepts such a message. A source whose channel has ended has no queue.
    #[inline(always)]
    pub fn find(
        &mut self,
        requests: &mut Requests,
        (peer, source): (Peer, Option<ReceiveQueue>),
        context: u16,
        tag: u64,
    ) -> Option<RequestId> {
        let (mut oldest, mut oldest_serial) = (None, u64::MAX);
        for &(class, _) in self.classes.get(usize::from(context)).map_or(&[][..], Vec::as_slice) {
            if let Some(slot) = self.chains.first(Key(context, class.pattern_for(peer, tag)), keys(requests))
            {
                let request = requests.in_slot(slot);
                requests.prefetch(request);
                if requests[request].serial < oldest_serial {
                    (oldest, oldest_serial) = (Some(request), requests[request].serial);
                }
            }
        }
        for queue in [source, Some(self.from_anyone)] {
            let Some(queue) = queue else { continue };
            while let Some(request) = requests.front(queue.fresh)
                && requests[request].serial < oldest_serial
            {
                if requests[request].accepts(context, tag) {
                    (oldest, oldest_serial) = (Some(request), requests[request].serial);
                    break;
                }
                self.index(requests, queue, request);
            }
        }
        oldest
    }

    #[inline(never)]
    fn index(&mut self, requests: &mut Requests, queue: ReceiveQueue, request: RequestId) {
        requests.unlink(request);
        requests.push_back(queue.indexed, request);
        let record = &mut requests[request];
        record.stage = Stage::Indexed;
        let (context, class, slot) =
            (usize::from(record.context_id), record.pattern().class(), record.slot());
        if self.classes.len() <= context {
            self.classes.resize_with(context + 1, Vec::new);
        }
        match self.classes[context].iter_mut().find(|known| known.0 == class) {
            Some((_, count)) => *count += 1,
            None => self.classes[context].push((class, 1)),
        }
        self.chains.push(slot, keys(requests));
        self.count_indexed(requests[request].pattern(), 1);
    }

    fn count_indexed(&mut self, Pattern { tag, ignore, .. }: Pattern, change: i32) {
        self.indexed = self.indexed.wrapping_add_signed(change as isize);
        if ignore != 0 {
            self.masked = self.masked.wrapping_add_signed(change as isize);
        } else {
            let count = &mut self.by_tag.get_or_insert_with(|| Box::new([0; TAG_BUCKETS]))[tag_bucket(tag)];
            *count = count.wrapping_add_signed(change);
        }
    }

    /// Takes out any receive. Returns whether it was the last of its kind in its queue.
    #[inline(always)]
    pub fn remove(&mut self, requests: &mut Requests, request: RequestId) -> bool {
        if requests[request].stage == Stage::Indexed {
            self.unindex(requests, request);
        }
        self.len -= 1;
        requests.unlink(request)
    }

    #[inline(never)]
    fn unindex(&mut self, requests: &Requests, request: RequestId) {
        let record = &requests[request];
        self.chains.remove(record.slot(), keys(requests));
        self.classes[usize::from(record.context_id)].retain_mut(|(class, count)| {
            *count -= usize::from(*class == record.pattern().class());
            *count > 0
        });
        self.count_indexed(record.pattern(), -1);
    }
}
