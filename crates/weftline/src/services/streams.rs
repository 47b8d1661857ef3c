//! The state of an endpoint's streams, and what each message does to it.
//!
//! Each direction has a window of its own. A writer may be that far ahead of its reader, whose
//! endpoint takes all of it at once; so a stream that is not read holds up no other.

use std::collections::VecDeque;

use hashbrown::HashMap;
use weftline_link::{Link, Reach, Span, SpanMut};
use weftline_proto::{Fault, Peer};

use super::chunks::Chunks;
use super::messages::{Kind, id_of, post};
use super::slots::{MAX_SLOTS, Slots};
use super::unread::{Pool, Unread};
use super::{Services, topics};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::finished::Finished;
use crate::status::What;
use crate::worker::{Core, Detail, Sighting};

/// How many bytes may have been written to a stream and not read.
pub const WINDOW_BYTES: usize = 2 << 20;
/// How many streams may wait at one listener to be accepted. More are refused.
pub const BACKLOG: usize = 4096;
/// A write to a ring of shared memory is cut into messages of this length, so that both ends copy at once.
pub(crate) const BRIEF_BYTES: usize = 4096;
/// One with this many frames' worth goes in whole frames, and a third faster (`weftline bench stream-bandwidth`).
const LEAST_FRAMES: usize = 4;
/// The most messages of one stream that may wait here to be sent.
const MOST_CHUNKS: usize = 64;

/// In a `Shut`: its sender writes no more; reads no more; has lost some of what it was sent.
pub(crate) const WRITING: u64 = 1;
pub(crate) const READING: u64 = 2;
const BROKEN: u64 = 4;
/// In a `Refuse`: there is a listener, but it has no room.
const FULL: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Failure {
    NotListening(u16),
    Overloaded(u16),
    PeerLost,
    Broken,
}

pub(crate) struct Entry {
    pub peer: Peer,
    port: u16,
    /// The peer's id for it, once it has been accepted.
    pub(super) theirs: u64,
    /// How many more bytes we may write, and the peer may.
    credit: usize,
    allowance: usize,
    /// Bytes read since credit was last returned.
    owed: usize,
    pub unread: Unread,
    pub(super) chunks: Chunks,
    /// What we have shut, and what the peer has.
    shut: u64,
    peer_shut: u64,
    failure: Option<Failure>,
    /// The engine's serial when a read first found nothing, and when a write first found no room. Otherwise zero.
    read_waits_since: u64,
    write_waits_since: u64,
}

#[derive(Default)]
pub(crate) struct Streams {
    entries: Slots<Entry>,
    /// By port, the streams that have yet to be accepted.
    listeners: HashMap<u16, VecDeque<u64>>,
    pub pool: Pool,
    /// The streams that are in a burst of writes. None is dropped before that has been ended.
    pub(super) bursting: Vec<u64>,
}

impl Entry {
    fn new(peer: Peer, port: u16, theirs: u64) -> Self {
        Self {
            peer,
            port,
            theirs,
            credit: WINDOW_BYTES,
            allowance: WINDOW_BYTES,
            owed: 0,
            unread: Unread::default(),
            chunks: Chunks::default(),
            shut: 0,
            peer_shut: 0,
            failure: None,
            read_waits_since: 0,
            write_waits_since: 0,
        }
    }

    /// Whether its next bytes are those still in the link.
    #[inline(always)]
    pub fn reads_direct(&self) -> bool {
        (self.shut & READING | self.peer_shut & WRITING) == 0
            && self.failure.is_none()
            && self.unread.is_empty()
    }

    #[inline(always)]
    fn is_writable(&self) -> bool {
        (self.shut & WRITING | self.peer_shut & READING) == 0 && self.failure.is_none()
    }

    /// How many bytes a write may send from where they lie.
    pub(super) fn lendable(&self) -> usize {
        let is_ready =
            self.is_writable() && !self.chunks.holds_bytes() && self.chunks.in_flight < MOST_CHUNKS;
        if is_ready { self.credit } else { 0 }
    }

    /// A chunk of those has gone.
    pub(super) fn count_chunk(&mut self, len: usize) {
        self.credit -= len;
        self.chunks.in_flight += 1;
    }
}

fn begin_waiting(core: &mut Core, since: &mut u64) {
    if *since == 0 {
        *since = core.engine.requests().next_serial();
    }
}

impl Streams {
    /// The reads that have found nothing and the writes that have found no room, as long as that is still so.
    pub(super) fn stalled(&self) -> impl Iterator<Item = Sighting> {
        self.entries.iter().flat_map(|(id, entry)| {
            let is_full = entry.is_writable() && (entry.credit == 0 || entry.chunks.in_flight > 0);
            let sides = [
                (entry.reads_direct(), What::Read, entry.read_waits_since, topics::readable(id)),
                (is_full, What::Write, entry.write_waits_since, topics::writable(id)),
            ];
            let wanted = |what| (what, Some(entry.peer), Detail::Port(entry.port));
            let waiting = sides.into_iter().filter(|&(is_so, _, since, _)| is_so && since != 0);
            waiting.map(move |(_, what, since, topic)| Sighting::new(wanted(what), since, Some(topic)))
        })
    }

    #[inline(always)]
    pub fn entry(&mut self, id: u64) -> &mut Entry {
        self.entries.get(id).expect("a stream's entry lasts as long as it does")
    }

    /// Gives a read bytes straight from the link, if it may have them, and keeps those that do not fit. Returns how
    /// many it has been given.
    #[inline(always)]
    pub fn read_direct(&mut self, id: u64, bytes: Span<'_>, room: &mut [u8]) -> Option<usize> {
        let entry = self.entries.get(id).filter(|it| it.reads_direct() && bytes.len() <= it.allowance)?;
        entry.allowance -= bytes.len();
        let len = SpanMut::from(room).copy_from(bytes);
        if len < bytes.len() {
            entry.unread.append(bytes.skip(len));
        }
        Some(len)
    }
}

/// What a write did.
pub(crate) enum Written {
    Bytes(usize),
    /// Nothing, until the stream's topic comes up.
    Blocked,
    /// Nothing, since the ring to a peer on this host is full. It would go if it were not `picky`.
    RingFull,
}

impl Services<'_> {
    #[inline(always)]
    pub fn stream(&mut self, id: u64) -> &mut Entry {
        self.streams.entry(id)
    }

    pub fn listen_for_streams(&mut self, port: u16) -> Result<()> {
        self.core.check_open()?;
        let taken = |_| Error::Invalid(format!("port {port} of this endpoint has a listener already"));
        self.streams.listeners.try_insert(port, VecDeque::new()).map(|_| ()).map_err(taken)
    }

    pub fn stop_listening(&mut self, port: u16) {
        self.streams.listeners.remove(&port).into_iter().flatten().for_each(|id| self.drop_stream(id));
        self.core.wake(topics::streams(port));
    }

    pub fn next_stream(&mut self, port: u16) -> Option<Result<(u64, Peer)>> {
        let Some(waiting) = self.streams.listeners.get_mut(&port).filter(|_| !self.core.is_closed()) else {
            return Some(Err(Error::Closed));
        };
        let id = waiting.pop_front()?;
        Some(Ok((id, self.stream(id).peer)))
    }

    pub fn open_stream(&mut self, peer: Peer, port: u16) -> Result<u64> {
        let too_many = || Error::Invalid(format!("an endpoint may have at most {MAX_SLOTS} streams"));
        let id = self.streams.entries.next_id().ok_or_else(too_many)?;
        let posted = post(self.core, peer, Kind::Open.header(id).data(port.into()), &[]);
        posted.map_err(|fault| self.core.explain(peer, fault))?;
        self.streams.entries.insert(id, peer, Entry::new(peer, port, 0));
        Ok(id)
    }

    /// Whether the peer has accepted a stream, once that is known.
    pub fn opened(&mut self, id: u64) -> Option<Result<()>> {
        let entry = self.stream(id);
        if entry.theirs != 0 { Some(Ok(())) } else { entry.failure.map(|_| Err(self.stream_error(id))) }
    }

    pub fn on_open(&mut self, peer: Peer, theirs: u64, port: u64) {
        let Streams { entries, listeners, .. } = &mut *self.streams;
        let port = port as u16;
        let Some(waiting) = listeners.get_mut(&port).filter(|_| theirs != 0) else {
            return self.tell(peer, Kind::Refuse, theirs, 0);
        };
        let Some(id) = entries.next_id().filter(|_| waiting.len() < BACKLOG) else {
            return self.tell(peer, Kind::Refuse, theirs, FULL);
        };
        entries.insert(id, peer, Entry::new(peer, port, theirs));
        waiting.push_back(id);
        self.core.wake_for_one(topics::streams(port), waiting.len());
        self.tell(peer, Kind::Accept, theirs, id);
    }

    pub fn on_stream_word(&mut self, peer: Peer, kind: Kind, id: u64, data: u64) {
        let theirs = id_of(data);
        let Some(entry) = self.streams.entries.get(id).filter(|entry| entry.peer == peer) else {
            if kind == Kind::Accept {
                self.tell(peer, Kind::Shut, theirs, WRITING | READING);
            }
            return;
        };
        match (kind, entry.theirs) {
            (Kind::Accept, 0) => entry.theirs = theirs,
            (Kind::Refuse, 0) if data == FULL => entry.failure = Some(Failure::Overloaded(entry.port)),
            (Kind::Refuse, 0) => entry.failure = Some(Failure::NotListening(entry.port)),
            (Kind::Credit, _) => {
                (entry.credit, entry.write_waits_since) = (entry.credit.saturating_add(data as usize), 0)
            }
            (Kind::Shut, _) => {
                entry.peer_shut |= data & (WRITING | READING);
                entry.failure = entry.failure.or((data & BROKEN != 0).then_some(Failure::Broken));
                self.core.wake(topics::readable(id));
            }
            _ => {}
        }
        self.core.wake(topics::writable(id));
    }

    /// Whether these bytes are wanted, and within the window. It is asked before they are fetched.
    #[inline]
    pub fn admit_bytes(&mut self, peer: Peer, id: u64, len: usize) -> bool {
        let Some(entry) = self.streams.entries.get(id).filter(|entry| entry.peer == peer) else {
            return false;
        };
        if len > entry.allowance {
            self.break_stream(id);
            return false;
        }
        entry.allowance -= len;
        true
    }

    #[inline]
    pub fn on_stream_bytes(&mut self, id: u64, bytes: &mut Vec<u8>, len: usize) {
        let wanted = |entry: &&mut Entry| entry.shut & READING == 0 && entry.failure != Some(Failure::Broken);
        if let Some(entry) = self.streams.entries.get(id).filter(wanted) {
            entry.unread.push(bytes, len);
            self.core.wake(topics::readable(id));
        }
    }

    /// Ends a stream that has lost bytes. What came before them can still be read.
    pub fn break_stream(&mut self, id: u64) {
        let Some(entry) = self.streams.entries.get(id) else { return };
        if entry.failure.replace(Failure::Broken) != Some(Failure::Broken) {
            let (peer, theirs) = (entry.peer, entry.theirs);
            self.tell(peer, Kind::Shut, theirs, BROKEN);
            self.wake_stream(id);
        }
    }

    fn wake_stream(&mut self, id: u64) {
        self.core.wake(topics::readable(id));
        self.core.wake(topics::writable(id));
    }

    #[cold]
    fn stream_error(&mut self, id: u64) -> Error {
        let &mut Entry { peer, failure, shut, .. } = self.stream(id);
        let reason = match failure {
            _ if self.core.is_closed() => return Error::Closed,
            Some(Failure::NotListening(port)) => {
                return Error::NotListening { peer, name: self.core.title(peer), port };
            }
            Some(Failure::Overloaded(port)) => {
                return Error::Overloaded { peer, name: self.core.title(peer), port };
            }
            Some(_) if self.core.has_lost(peer) => return self.core.explain(peer, Fault::PeerFailed),
            Some(Failure::PeerLost | Failure::Broken) => "some of its bytes could not be delivered",
            None if shut & WRITING != 0 => "this side has shut it down for writing",
            None => "the peer reads no more of it",
        };
        Error::StreamClosed { reason }
    }

    /// Reads what has come. `None` if nothing has.
    #[inline]
    pub fn read_stream(&mut self, id: u64, room: &mut [u8]) -> Option<Result<usize>> {
        let Streams { entries, pool, .. } = &mut *self.streams;
        let entry = entries.get(id)?;
        if entry.unread.is_empty() && !room.is_empty() {
            // A peer that has ended its writing owes us nothing, even if it then dies.
            let at_end = (entry.shut & READING | entry.peer_shut & WRITING) != 0;
            return match (self.core.is_closed(), entry.failure) {
                (false, None | Some(Failure::PeerLost)) if at_end => Some(Ok(0)),
                (false, None) => {
                    begin_waiting(self.core, &mut entry.read_waits_since);
                    None
                }
                _ => Some(Err(self.stream_error(id))),
            };
        }
        let len = entry.unread.take(room, pool);
        self.note_read(id, len);
        Some(Ok(len))
    }

    /// Returns credit for `len` bytes that have been read.
    #[inline(always)]
    pub fn note_read(&mut self, id: u64, len: usize) {
        let entry = self.stream(id);
        entry.owed += len;
        if len > 0 {
            entry.read_waits_since = 0;
        }
        if entry.owed >= WINDOW_BYTES / 4 {
            let (peer, theirs, owed) = (entry.peer, entry.theirs, std::mem::take(&mut entry.owed));
            entry.allowance += owed;
            self.tell(peer, Kind::Credit, theirs, owed as u64);
        }
    }

    #[inline(always)]
    pub fn write_stream(&mut self, id: u64, bytes: &[u8], picky: bool) -> Result<Written> {
        let entry = self.stream(id);
        if !entry.is_writable() {
            return Err(self.stream_error(id));
        }
        let (peer, header) = (entry.peer, Kind::Data.header(entry.theirs));
        let allowed = &bytes[..bytes.len().min(entry.credit)];
        let has_ring = !entry.chunks.holds_bytes() && self.core.engine.sends_in_place(peer);
        // A traced send takes no more than a brief.
        let is_long = bytes.len() >= LEAST_FRAMES * Reach::Frame as usize && !weftline_trace::is_on();
        let briefs = allowed.chunks(if is_long { Reach::Frame as usize } else { BRIEF_BYTES });
        let sent = briefs.take_while(|&brief| has_ring && self.core.send_now(peer, header, brief.into()));
        let mut len = sent.map(<[u8]>::len).sum();
        if len == 0 && !bytes.is_empty() {
            if allowed.is_empty() || self.stream(id).chunks.in_flight >= MOST_CHUNKS {
                begin_waiting(self.core, &mut self.streams.entry(id).write_waits_since);
                return Ok(Written::Blocked);
            } else if picky && has_ring {
                return Ok(Written::RingFull);
            }
            len = self.write_chunk(id, allowed, !has_ring)?;
        }
        self.stream(id).credit -= len;
        Ok(Written::Bytes(len))
    }

    pub fn on_chunk_sent(&mut self, id: u64, finished: Finished) {
        if let Buffer::Vec(bytes) = finished.buffer {
            self.streams.pool.recycle(bytes);
        }
        if let Some(entry) = self.streams.entries.get(id) {
            entry.chunks.in_flight -= 1;
            if entry.credit > 0 {
                entry.write_waits_since = 0;
            }
            entry.failure = entry.failure.or(finished.result.err().map(|_| Failure::PeerLost));
            self.core.wake(topics::writable(id));
        }
    }

    /// Whether all that was written has left the stream's own buffers, once it has or never will.
    pub fn flush_stream(&mut self, id: u64) -> Option<Result<()>> {
        self.end_bursts();
        self.core.links.flush();
        let entry = self.stream(id);
        match (entry.chunks.in_flight, entry.failure) {
            (0, None) => Some(Ok(())),
            (0, Some(Failure::PeerLost)) if entry.peer_shut & READING != 0 => Some(Ok(())),
            (_, None) => {
                begin_waiting(self.core, &mut self.streams.entry(id).write_waits_since);
                None
            }
            _ => Some(Err(self.stream_error(id))),
        }
    }

    pub fn shut_stream(&mut self, id: u64, sides: u64) {
        self.end_bursts();
        let entry = self.stream(id);
        let (peer, theirs, newly) = (entry.peer, entry.theirs, sides & !entry.shut);
        entry.shut |= sides;
        if sides & READING != 0 {
            entry.unread = Unread::default();
        }
        if newly != 0 && theirs != 0 {
            self.tell(peer, Kind::Shut, theirs, newly);
            self.core.links.flush();
        }
        self.wake_stream(id);
    }

    pub fn drop_stream(&mut self, id: u64) {
        self.shut_stream(id, WRITING | READING);
        self.streams.entries.remove(id);
    }

    pub fn fail_streams_of(&mut self, peer: Peer) {
        for id in self.streams.entries.ids_of(peer) {
            if self.stream(id).failure.is_none() {
                self.stream(id).failure = Some(Failure::PeerLost);
                self.wake_stream(id);
            }
        }
    }

    pub fn end_streams(&mut self) {
        self.streams.entries.ids().into_iter().for_each(|id| self.shut_stream(id, WRITING | READING));
    }
}
