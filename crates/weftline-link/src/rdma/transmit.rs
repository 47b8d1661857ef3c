//! A port's send queues: what waits for each, what is in flight, and the buffers that packets are built in.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, ptr};

use slab::Slab;

use super::Work;
use super::memory::Pages;
use super::sizes::{BUFFER_BYTES, Sizes};
use super::system::{Device, QueuePair, sys};
use crate::SpanMut;

/// Asking for a completion costs about as much as posting a request.
const SIGNAL_EVERY: u32 = 16;
/// Pieces of reads and writes in flight on a queue pair. A frame waits behind at most so many.
const MAX_PIECES: u32 = 8;
/// Words that catch what atomics and checks return. The last is for results that no one reads.
pub const RESULT_WORDS: usize = 257;
/// The bits of a sender's key that hold its index. The rest tell it from earlier ones.
const INDEX_BITS: u32 = 20;

/// What is over when a request completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ends {
    #[default]
    Nothing,
    Buffer(u32),
    Operation(u32),
}

/// A work request, of any length.
#[derive(Clone, Copy, Default)]
pub struct Request {
    pub opcode: u32,
    pub local: u64,
    pub local_key: u32,
    pub len: usize,
    pub remote: u64,
    pub remote_key: u32,
    /// Under XRC, the receive queue of the process that it is for.
    pub queue: u32,
    /// An atomic's addend, or its expected and its new value.
    pub operands: [u64; 2],
    pub flags: u32,
    pub ends: Ends,
}

/// Where an XRC sender leads.
#[derive(Clone, Copy)]
pub struct Host {
    /// Their domain, then our GID and theirs.
    #[cfg_attr(windows, expect(dead_code))]
    pub way: (u64, [u8; 16], [u8; 16]),
    /// The receiving pair there, once it is connected.
    pub receiver: Option<u32>,
}

/// The sending side of a queue pair. Under XRC, all paths to one host share it.
pub struct Sender {
    pub pair: QueuePair,
    pub host: Option<Host>,
    pub packets: VecDeque<Request>,
    /// Reads, writes and atomics. Packets overtake them.
    pub transfers: VecDeque<Request>,
    /// The opcode of the last get or atomic, which later requests could overtake at the target.
    pub unfenced: Option<u32>,
    key: u32,
    /// The requests in flight that end something or are long pieces: the number, and both of those.
    holding: VecDeque<(u32, Ends, bool)>,
    /// The numbers of the last request that has been posted, that has asked for a completion, and that has had it.
    posted: u32,
    signalled: u32,
    completed: u32,
    pieces: u32,
    /// It is on the list of the blocked, which may also name senders that have gone.
    is_blocked: bool,
}

pub struct Transmitter {
    pub senders: Slab<Sender>,
    /// Senders that are short of room.
    blocked: Vec<usize>,
    free: Vec<u32>,
    in_flight: u32,
    senders_made: u32,
    chain: Vec<(sys::SendWr, sys::Sge)>,
    signal_every: u32,
    pages: Pages,
    /// Apart from the buffers, since on iWARP peers get this key.
    results: Pages,
    sizes: Sizes,
}

// SAFETY: the pointers in `chain` are set afresh for each use, and point into this value.
unsafe impl Send for Transmitter {}

impl Transmitter {
    pub fn new(
        device: &Arc<Device>,
        node: Option<u32>,
        sizes: Sizes,
        read_sink_access: u32,
    ) -> io::Result<Self> {
        let (len, access) = (
            sizes.send_buffers as usize * BUFFER_BYTES,
            sys::ACCESS_LOCAL_WRITE | sys::ACCESS_RELAXED_ORDERING,
        );
        Ok(Self {
            senders: Slab::new(),
            blocked: Vec::new(),
            free: (0..sizes.send_buffers).rev().collect(),
            in_flight: 0,
            senders_made: 0,
            chain: Vec::with_capacity(sizes.pair_requests as usize),
            signal_every: SIGNAL_EVERY.min(sizes.pair_requests),
            pages: Pages::new(device, len, node, access)?,
            results: Pages::new(device, RESULT_WORDS * 8, node, read_sink_access)?,
            sizes,
        })
    }

    pub fn add(&mut self, pair: QueuePair, host: Option<Host>) -> usize {
        self.senders_made = self.senders_made.wrapping_add(1);
        let key = (self.senders_made << INDEX_BITS | self.senders.vacant_key() as u32) & (u32::MAX >> 1);
        let (packets, transfers, holding) = Default::default();
        let sender = Sender {
            pair,
            host,
            packets,
            transfers,
            unfenced: None,
            key,
            holding,
            posted: 0,
            signalled: 0,
            completed: 0,
            pieces: 0,
            is_blocked: false,
        };
        self.senders.insert(sender)
    }

    /// Destroys a queue pair, after which the device touches nothing that was given to it.
    pub fn remove(&mut self, index: usize) {
        self.in_flight -= self.senders[index].in_flight();
        let Sender { pair, packets, holding, .. } = self.senders.remove(index);
        drop(pair);
        for ends in packets.iter().map(|packet| packet.ends).chain(holding.iter().map(|(_, ends, _)| *ends)) {
            if let Ends::Buffer(buffer) = ends {
                self.free.push(buffer);
            }
        }
    }

    pub fn has_requests_in_flight(&self) -> bool {
        self.in_flight > 0
    }

    #[inline]
    pub fn free_buffers(&self) -> usize {
        self.free.len()
    }

    #[inline]
    pub fn take_buffer(&mut self) -> Option<u32> {
        self.free.pop()
    }

    pub fn return_buffer(&mut self, buffer: u32) {
        self.free.push(buffer);
    }

    #[inline]
    pub fn buffer(&self, buffer: u32) -> SpanMut<'_> {
        assert!(buffer < self.sizes.send_buffers);
        let start = self.pages.start() + buffer as usize * BUFFER_BYTES;
        // SAFETY: the range lies in our pages, to which there are no references.
        unsafe { SpanMut::from_raw(ptr::with_exposed_provenance_mut(start), BUFFER_BYTES) }
    }

    pub fn result_word(&self, word: usize) -> SpanMut<'_> {
        assert!(word < RESULT_WORDS);
        // SAFETY: as for a buffer.
        unsafe { SpanMut::from_raw(ptr::with_exposed_provenance_mut(self.results.start() + word * 8), 8) }
    }

    /// A request that fills a result word.
    pub fn result_request(&self, opcode: u32, word: usize) -> Request {
        Request { local_key: self.results.local_key(), ..self.request(opcode, self.result_word(word)) }
    }

    /// A request whose local side is `bytes`, which are part of a buffer.
    #[inline]
    pub fn request(&self, opcode: u32, bytes: SpanMut<'_>) -> Request {
        let (local, local_key) = (bytes.as_ptr().addr() as u64, self.pages.local_key());
        Request { opcode, local, local_key, len: bytes.len(), ..Request::default() }
    }

    /// Posts what waits at a sender, as far as there is room, behind one doorbell.
    pub fn post(&mut self, index: usize, work: &mut Work) -> io::Result<()> {
        let Self { sizes, chain, .. } = self;
        let sender = &mut self.senders[index];
        let room = (sizes.pair_requests - sender.in_flight()).min(sizes.port_requests - self.in_flight);
        // Only a later completion frees what an unsignalled request holds, and an idle pair has none.
        let buffers_are_short = self.free.len() as u32 <= sizes.send_buffers / 4;
        chain.clear();
        while (chain.len() as u32) < room
            && let Some(request) = sender.next(sizes.piece_bytes)
        {
            let (mut flags, mut ends) = (request.flags, request.ends);
            let copies_out = matches!(request.opcode, sys::WR_SEND | sys::WR_RDMA_WRITE);
            if copies_out && request.len <= sender.pair.sizes.max_inline_data as usize {
                flags |= sys::SEND_INLINE;
                if let Ends::Buffer(buffer) = ends {
                    // No one takes it before the device has copied it, below.
                    self.free.push(buffer);
                    ends = Ends::Nothing;
                }
            }
            let is_long = request.len > BUFFER_BYTES;
            sender.posted = sender.posted.wrapping_add(1);
            if is_long
                || matches!(ends, Ends::Operation(_))
                || (buffers_are_short && ends != Ends::Nothing)
                || sender.unsignalled() >= self.signal_every
                || self.in_flight >= sizes.port_requests / 2
            {
                (flags, sender.signalled) = (flags | sys::SEND_SIGNALED, sender.posted);
                work.signalled += 1;
            }
            if is_long || ends != Ends::Nothing {
                sender.holding.push_back((sender.posted, ends, is_long));
            }
            sender.pieces += u32::from(is_long);
            self.in_flight += 1;
            chain.push(request.for_device(sender.last_id(), flags));
        }
        if !sender.is_idle() && !std::mem::replace(&mut sender.is_blocked, true) {
            self.blocked.push(index);
        }
        if chain.is_empty() {
            return Ok(());
        }
        work.requests += chain.len() as u64;
        work.doorbells += 1;
        let (links, count) = (chain.as_mut_ptr(), chain.len());
        // SAFETY: the links lie in `chain`. Whoever queued a request keeps its memory until it `Ends`.
        unsafe {
            for place in 0..count {
                let link = links.add(place);
                (*link).0.sg_list = &raw mut (*link).1;
                if place + 1 < count {
                    (*link).0.next = &raw mut (*link.add(1)).0;
                }
            }
            sender.pair.raw().post_sends(&raw mut (*links).0)
        }
    }

    /// A sender's pair, and how many packets it can post at once with no early completion, if any.
    #[inline(always)]
    pub fn room_for_briefs(&self, index: usize) -> Option<(&QueuePair, u32)> {
        let (sender, sizes) = (&self.senders[index], &self.sizes);
        // The last place is for a request that can be signalled.
        let room = (sizes.pair_requests - sender.in_flight()).saturating_sub(1);
        let room = room.min((sizes.port_requests / 2).saturating_sub(self.in_flight));
        (room > 0 && sender.packets.is_empty() && self.blocked.is_empty()).then_some((&sender.pair, room))
    }

    /// Counts that many as posted. Returns the `wr_id` and the flags of the first, which must go at once.
    #[inline(always)]
    pub fn reserve(&mut self, index: usize, count: u32, work: &mut Work) -> (u64, u32) {
        let (sender, mut flags) = (&mut self.senders[index], 0);
        sender.posted = sender.posted.wrapping_add(1);
        let wr_id = sender.last_id();
        if sender.unsignalled() >= self.signal_every {
            (flags, sender.signalled) = (sys::SEND_SIGNALED, sender.posted);
            work.signalled += 1;
        }
        sender.posted = sender.posted.wrapping_add(count - 1);
        self.in_flight += count;
        work.requests += u64::from(count);
        work.doorbells += u64::from(count);
        (wr_id, flags)
    }

    /// The last of those have not been posted after all.
    #[inline(always)]
    pub fn unreserve(&mut self, index: usize, count: u32, work: &mut Work) {
        let sender = &mut self.senders[index];
        sender.posted = sender.posted.wrapping_sub(count);
        self.in_flight -= count;
        work.requests -= u64::from(count);
        work.doorbells -= u64::from(count);
    }

    pub fn has_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// Moves the senders that may have room by now to `into`.
    #[inline]
    pub fn take_blocked(&mut self, into: &mut Vec<usize>) {
        for index in self.blocked.drain(..) {
            if self.senders.get_mut(index).is_some_and(|sender| std::mem::take(&mut sender.is_blocked)) {
                into.push(index);
            }
        }
    }

    /// The sender that a completion belongs to, unless that has gone.
    #[inline]
    pub fn sender_of(&self, wr_id: u64) -> Option<usize> {
        let key = (wr_id >> 32) as u32;
        let index = (key % (1 << INDEX_BITS)) as usize;
        self.senders.get(index).filter(|sender| sender.key == key).map(|_| index)
    }

    /// Takes in the success of a request, and so of all before it. Returns the operation that it ends.
    pub fn complete(&mut self, index: usize, wr_id: u64) -> Option<u32> {
        let sender = &mut self.senders[index];
        let before = sender.completed;
        let count = (wr_id as u32).wrapping_sub(before).min(sender.in_flight());
        sender.completed = before.wrapping_add(count);
        self.in_flight -= count;
        let mut operation = None;
        while let Some((_, ends, is_long)) =
            sender.holding.pop_front_if(|held| held.0.wrapping_sub(before) <= count)
        {
            sender.pieces -= u32::from(is_long);
            match ends {
                Ends::Nothing => {}
                Ends::Buffer(buffer) => self.free.push(buffer),
                Ends::Operation(ended) => operation = Some(ended),
            }
        }
        operation
    }
}

impl Sender {
    #[inline(always)]
    fn in_flight(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }

    #[inline(always)]
    fn unsignalled(&self) -> u32 {
        self.posted.wrapping_sub(self.signalled)
    }

    /// The `wr_id` of the last request.
    #[inline(always)]
    fn last_id(&self) -> u64 {
        u64::from(self.key) << 32 | u64::from(self.posted)
    }

    /// How many of its requests have completed, and how many are in flight.
    pub fn counts(&self) -> (u32, usize) {
        (self.completed, self.in_flight() as usize)
    }

    /// Whether nothing waits to be posted.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.packets.is_empty() && self.transfers.is_empty()
    }

    /// The next packet, or else the next piece of a transfer.
    #[inline]
    fn next(&mut self, piece_bytes: usize) -> Option<Request> {
        if let Some(packet) = self.packets.pop_front() {
            return Some(packet);
        }
        let rest = self.transfers.front_mut()?;
        if rest.len > piece_bytes / 2 && self.pieces >= MAX_PIECES {
            return None;
        }
        if rest.len <= piece_bytes {
            return self.transfers.pop_front();
        }
        let piece = Request { len: piece_bytes, ends: Ends::Nothing, ..*rest };
        (rest.local, rest.remote) =
            (rest.local + piece_bytes as u64, rest.remote.wrapping_add(piece_bytes as u64));
        (rest.len, rest.flags) = (rest.len - piece_bytes, 0);
        Some(piece)
    }
}

impl Request {
    #[inline]
    fn for_device(&self, wr_id: u64, send_flags: u32) -> (sys::SendWr, sys::Sge) {
        let Self { opcode, remote: remote_addr, .. } = *self;
        let mut request =
            sys::SendWr { wr_id, num_sge: 1, opcode, send_flags, remote_addr, ..Default::default() };
        request.set_queue(self.queue);
        request.set_key(self.remote_key, self.operands);
        (request, sys::Sge { addr: self.local, length: self.len as u32, lkey: self.local_key })
    }
}
