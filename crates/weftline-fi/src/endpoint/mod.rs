//! Reliable endpoints, connected or not: their state, and what becomes of their completions.
//!
//! An operation's label in the raw layer is the flags of its entry, so nothing is kept for it here.

mod access;
mod active;
mod bindings;
mod connection;
mod datagram;
mod messages;
mod peers;
mod plain;

pub use access::{Access, Atomic, Elements, Family, operation};
pub use active::Active;
pub use bindings::Bindings;
pub use datagram::Datagrams;
pub use messages::Message;
use weftline::raw::{Bytes, Completion, Kind, Location, Post, Posted, ReplyWait};
use weftline::{Event, Fault, Level, Peer};

use crate::abi::*;
use crate::bound::Bound;
use crate::boundary::*;
use crate::cq::{Entry, Failed, Origin, Reader};
use crate::failure::Failure;
use crate::info::{INJECT_BYTES, IOV_LIMIT, Info};
use crate::name::is_socket_format;
use crate::port::{NOTE_LABEL, Port};

const DEFAULT_MIN_MULTI_RECV: usize = 64;

/// The bits of a label that belong in an entry. The other is `FI_COMPLETION`: report success.
const ENTRY_FLAGS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE;

pub struct Endpoint {
    pub port: Port,
    pub info: Info,
    own: Bindings,
    directory: peers::Directory,
    connection: connection::Connection,
    pub min_multi_recv: usize,
    /// By context, the messages that have been claimed.
    claims: std::collections::HashMap<usize, weftline::raw::ClaimId>,
    open_accesses: usize,
    /// Whether it has more to look after than completions on every poll, rather than now and then.
    attentive: bool,
    /// Its completions need only be written to the reader: see [`plain`].
    is_plain: bool,
    polls: u8,
    /// Whether it has sent a message since the last poll.
    has_sent: bool,
    reply_wait: ReplyWait,
}

/// Where the flags of a transfer come from.
#[derive(Clone, Copy)]
pub enum Flags {
    /// The endpoint's defaults, and these.
    Default(u64),
    /// The call's own.
    Given(u64),
    /// One of the inject calls, which never report success, with these.
    Inject(u64),
}

/// What a transfer says of its memory. A descriptor that is not null is that of a GPU's memory.
#[derive(Clone, Copy)]
pub enum Descriptors {
    None,
    One(*mut c_void),
    /// Null, or one for each part.
    List(*mut *mut c_void),
}

/// How to post an operation of this kind, which is its entry's flags.
#[inline(always)]
fn post(kind: u64, flags: u64, context: *mut c_void) -> Post {
    let mut post = Post::new(context as u64);
    post.label = (kind | flags & FI_COMPLETION) as u32;
    post.inject = flags & FI_INJECT != 0;
    post
}

/// The level that `flags` ask for, if they name one.
#[inline(always)]
fn level(flags: u64) -> Option<Level> {
    match flags {
        _ if flags & FI_MATCH_COMPLETE != 0 => Some(Level::Matched),
        _ if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0 => Some(Level::Delivered),
        _ => (flags & FI_INJECT_COMPLETE != 0).then_some(Level::Buffered),
    }
}

/// Checks a transfer's memory against the limits that `fi_getinfo` stated.
#[inline(always)]
pub fn check_parts(parts: &[Bytes], flags: u64) -> Result<()> {
    require(parts.len() <= IOV_LIMIT, FI_EINVAL)?;
    let limit = if flags & FI_INJECT != 0 { INJECT_BYTES } else { crate::info::MAX_MESSAGE_BYTES };
    require(total_len(parts) <= limit, FI_EMSGSIZE)
}

#[inline(always)]
pub fn total_len(parts: &[Bytes]) -> usize {
    parts.iter().fold(0, |len, part| len.saturating_add(part.len))
}

#[inline(always)]
fn entry_of(completion: &Completion) -> Entry {
    let flags = match completion.kind {
        Kind::Release => FI_MULTI_RECV,
        _ => {
            u64::from(completion.label) & ENTRY_FLAGS
                | if completion.has_data { FI_REMOTE_CQ_DATA } else { 0 }
        }
    };
    let &Completion { context, len, address, data, tag, .. } = completion;
    Entry { op_context: context as _, flags, len, buf: address as _, data, tag }
}

pub fn bare_entry(flags: u64, context: u64) -> Entry {
    Entry { op_context: context as _, flags, len: 0, buf: std::ptr::null_mut(), data: 0, tag: 0 }
}

impl Endpoint {
    pub fn new(mut info: Info) -> Result<Self> {
        let kind = info.endpoint.r#type;
        // Programs narrow the caps in one place and leave the others as they got them.
        let narrowed =
            Info { caps: info.caps, endpoint: info.endpoint, domain: info.domain, ..Info::default() };
        info.caps = crate::info::capabilities(kind, &narrowed).ok_or(Errno(FI_EINVAL))?;
        let (own, mut port) = (Bindings::new(&info)?, Port::open()?);
        if kind == FI_EP_RDM {
            // A rank that has finalized has not failed, and an MPI ends the job at any error.
            port.inner.raw().follow_mpi();
        }
        Ok(Self {
            own,
            port,
            directory: Default::default(),
            connection: Default::default(),
            min_multi_recv: DEFAULT_MIN_MULTI_RECV,
            claims: Default::default(),
            open_accesses: 0,
            attentive: kind == FI_EP_MSG || is_socket_format(info.format),
            is_plain: false,
            polls: 0,
            has_sent: false,
            reply_wait: Default::default(),
            info,
        })
    }

    pub fn enable(&mut self) -> Result<()> {
        if self.own.enabled {
            return Ok(());
        }
        self.own.enable(self.info.endpoint.r#type)?;
        self.is_plain = self.may_be_plain();
        if self.attentive { self.port.expect_note() } else { Ok(()) }
    }

    /// Where the memory of a transfer with this many parts is. Host memory costs no question to a driver.
    ///
    /// # Safety
    /// The caller's contract for the descriptors.
    #[inline(always)]
    unsafe fn location(&self, descriptors: Descriptors, parts: usize) -> Location {
        let has_gpus = self.info.caps & FI_HMEM != 0;
        let described = match descriptors {
            Descriptors::None => false,
            Descriptors::One(only) => !only.is_null() && has_gpus,
            Descriptors::List(list) => {
                // SAFETY: promised by the caller.
                has_gpus && !list.is_null() && unsafe { slice(list, parts) }.iter().any(|one| !one.is_null())
            }
        };
        if described { Location::Unknown } else { Location::Host }
    }

    /// Makes progress, and delivers what has completed.
    #[inline(always)]
    pub fn progress(&mut self, bound: &mut Bound, reader: &mut Reader) {
        let mut any = self.port.inner.raw().progress();
        if std::mem::take(&mut self.has_sent) && !any && reader.is_untouched() {
            any = self.reply_wait.run(|| self.port.inner.raw().progress());
        }
        // Ahead of completions, since a message often announces the write before it.
        if self.info.caps & (FI_REMOTE_WRITE | FI_RMA_EVENT) != 0 {
            self.count_accesses(bound);
            while let Some(notification) = self.port.inner.raw().take_notification() {
                self.deliver_notification(bound, reader, notification);
            }
        }
        if any {
            self.deliver_ready(bound, reader);
        }
        self.polls = self.polls.wrapping_add(1);
        if self.attentive || self.polls == 0 {
            self.attend(bound, reader);
        }
    }

    pub fn counts_accesses(&self) -> bool {
        self.info.caps & FI_RMA_EVENT != 0
    }

    /// Adds the accesses that peers have made to its counters, and to those of their regions.
    #[inline(always)]
    pub fn count_accesses(&mut self, bound: &mut Bound) {
        while self.counts_accesses()
            && let Some((key, counts)) = self.port.inner.raw().take_access_counts()
        {
            std::hint::cold_path();
            self.own.record(bound, FI_REMOTE_READ, counts.reads + counts.updates, true);
            self.own.record(bound, FI_REMOTE_WRITE, counts.writes, true);
            if let Some(&counter) = bound.region_counters.get(&key.to_bits()) {
                bound.counters[counter].record(counts.writes + counts.updates, true);
            }
        }
    }

    #[inline(always)]
    fn deliver_ready(&mut self, bound: &mut Bound, reader: &mut Reader) {
        let (rx, tx, counted) = (self.own.rx.queue, self.own.tx.queue, self.own.counted);
        loop {
            let (mut declined, written) = (false, reader.written());
            self.port.inner.raw().take_while(
                #[inline(always)]
                |completion| {
                    let label = u64::from(completion.label);
                    let queue = if label & FI_RECV != 0 { rx } else { tx };
                    let plain = label & (FI_COMPLETION | FI_RMA | FI_ATOMIC | counted) == FI_COMPLETION;
                    let fits = queue.is_some_and(|queue| reader.has_room_for(queue));
                    declined = !(plain && fits && completion.fault.is_none());
                    if !declined {
                        reader.write(entry_of(completion));
                    }
                    !declined
                },
            );
            // The rest would only wait in this queue's backlog, so they may as well stay put.
            let filled = reader.written() > written && rx.is_some_and(|queue| !reader.has_room_for(queue));
            if !declined || (filled && tx == rx && !self.attentive) {
                return;
            }
            self.deliver_next(bound, reader);
        }
    }

    #[inline(never)]
    fn deliver_next(&mut self, bound: &mut Bound, reader: &mut Reader) {
        let Some(completion) = &self.port.inner.raw().take() else { return };
        if completion.label == NOTE_LABEL {
            return self.read_note(completion);
        }
        let (label, release) = (u64::from(completion.label), completion.kind == Kind::Release);
        self.open_accesses -= usize::from(label & (FI_RMA | FI_ATOMIC) != 0);
        if !release {
            self.own.count(bound, label, completion.fault.is_none());
        }
        let received = label & FI_RECV != 0;
        let queue = if received { self.own.rx.queue } else { self.own.tx.queue };
        let origin = completion
            .peer
            .filter(|_| received)
            .map_or(Origin::Unknown, |peer| Origin::Peer(self.own.index, peer));
        let entry = entry_of(completion);
        match (completion.fault, queue) {
            (None, Some(queue)) if label & FI_COMPLETION != 0 || release => {
                if reader.has_room_for(queue) {
                    reader.write(entry)
                } else {
                    bound.queues[queue].push(entry, origin)
                }
            }
            (Some(fault), Some(queue)) => {
                let lost = if fault == Fault::Truncated { completion.full_len - completion.len } else { 0 };
                let failure = Failure { errno: fault.into(), reason: self.reason(completion.peer, fault) };
                reader.pass(queue);
                bound.queues[queue].push_failed(Failed { entry, lost, failure }, origin);
            }
            _ => {}
        }
    }

    /// The cause comes before the peer's long name, since a program's buffer for the text may be short.
    fn reason(&mut self, peer: Option<Peer>, fault: Fault) -> String {
        match self.port.inner.raw().explain(peer, fault) {
            weftline::Error::Refused { name, fault, .. } => format!("{fault}; the peer is {name}"),
            error => error.to_string(),
        }
    }

    #[inline(never)]
    fn deliver_notification(
        &mut self,
        bound: &mut Bound,
        reader: &mut Reader,
        notification: weftline::Notification,
    ) {
        if let Some(queue) = self.own.rx.queue {
            let flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
            let entry = Entry { len: notification.len, data: notification.data, ..bare_entry(flags, 0) };
            let origin = Origin::Peer(self.own.index, notification.peer);
            if reader.has_room_for(queue) {
                reader.write(entry)
            } else {
                bound.queues[queue].push(entry, origin)
            }
        }
    }

    /// Reports a send or an access that was complete as soon as it was posted.
    #[inline(always)]
    fn settle(&mut self, bound: &mut Bound, post: Post, posted: Posted) -> Result<()> {
        let label = u64::from(post.label);
        if posted == Posted::Done {
            self.own.count(bound, label, true);
            if let Some(queue) = self.own.tx.queue.filter(|_| label & FI_COMPLETION != 0) {
                bound.queues[queue].push(bare_entry(label & ENTRY_FLAGS, post.context), Origin::Unknown);
            }
        }
        require(posted != Posted::Busy, FI_EAGAIN)
    }

    /// Looks after what is not a completion: connections, shared receives, and peers that have gone.
    #[inline(never)]
    fn attend(&mut self, bound: &mut Bound, reader: &mut Reader) {
        self.advance_connection();
        self.take_from_pool(bound);
        loop {
            let event = self.port.inner.next_event();
            // What a peer sent before it left is delivered first.
            self.deliver_ready(bound, reader);
            match event {
                Some(Event::Gone { peer, .. }) => self.peer_gone(peer),
                Some(_) => {}
                None => return,
            }
        }
    }

    fn peer_gone(&mut self, peer: Peer) {
        self.directory.peer_gone(peer);
        if self.info.endpoint.r#type == FI_EP_MSG {
            self.connection_lost(peer);
        }
    }

    /// Prepares to sleep, and says whether nothing has happened that a waiter has yet to see.
    pub fn arm(&mut self, bound: &mut Bound) -> bool {
        // The first try also fails for news that was acted on long ago.
        (0..2).any(|_| {
            self.polls = u8::MAX;
            self.progress(bound, &mut Reader::NONE.clone());
            self.port.inner.arm()
        })
    }
}
