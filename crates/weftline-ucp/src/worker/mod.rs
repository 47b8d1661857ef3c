//! A worker: one Weftline endpoint, and the callbacks that its completions and notes lead to.
//!
//! The progress thread moves bytes, but only [`Worker::progress`] and the calls themselves run the caller's code. That
//! may call us again, so all state is in cells, and none is borrowed while it runs.

mod access;
mod active;
mod block;
mod connection;
mod endpoint;
mod fence;
mod inbox;
mod note;
mod request;
mod siblings;
mod stream;
mod tag;
mod wakeup;

use std::cell::{Cell, RefCell};
use std::rc::Weak;
use std::sync::Arc;

use weftline::raw::{Ahead, Completion, Glance, Location, Raw, ReentrantLock, ReplyWait, Waiting};
use weftline::status::Dialect;
use weftline::{Envelope, Fault, Filter, Peer, RawEndpoint, SharedEndpoint};

pub use self::access::{Atomic, Place, Told};
use self::active::Actives;
pub use self::active::{Callback, Data, Handler};
use self::connection::Connections;
pub use self::connection::{ConnectionRequest, Listener};
pub use self::endpoint::{Endpoint, Settings, State};
use self::inbox::Inbox;
pub use self::note::{MAX_HEADER_BYTES, Note, Topic};
use self::request::{Ending, Pool};
pub use self::request::{Handle, Kind, Request};
use self::siblings::Sibling;
pub use self::tag::Message;
use self::wakeup::Wakeup;
use crate::abi::*;
use crate::context::{Context, location_of};
use crate::datatype::Buffer;
use crate::status::{self, Outcome, Result, complain, explain};

/// One call of `ucp_worker_progress` deals with no more requests or notes than this, since callbacks may make more.
const BATCH: u32 = 256;

/// With more than this open, messages are likely to come in runs.
const FEW_REQUESTS: usize = 8;

pub struct Options {
    pub name: Name,
    pub thread_mode: c_uint,
    /// Of an active message's data. It is a power of two.
    pub alignment: usize,
    pub client_id: u64,
}

/// Labels a receive whose bytes are unpacked, which can be done where they have landed.
const UNPACKS: u32 = 1;

#[inline(always)]
fn ending_of(success: &Completion) -> (u64, Ending) {
    (success.context, Ending::received(success.tag, success.full_len))
}

type Chore = Box<dyn FnOnce(&Worker)>;

/// `ucp_worker_h`.
pub struct Worker {
    endpoint: RawEndpoint,
    /// It takes no lock, and asks no GPU driver.
    is_plain: bool,
    pub own_peer: Peer,
    pool: Pool,
    open_requests: Cell<usize>,
    /// How many of them are receives that [unpack](UNPACKS).
    unpacking: Cell<usize>,
    /// What has blocked since the last progress that found something: a probe or a receive, or a flush.
    blocked: Cell<Option<Waiting>>,
    /// That of the last probe, if it may yet find its message in the link.
    probing: Cell<Option<Filter>>,
    /// The last probe found its message, so the next receive has no need to wait for it.
    has_probed: Cell<bool>,
    /// The caller takes active messages or streams, so the next frame may well be a note.
    expects_notes: Cell<bool>,
    /// MPICH has posted a receive since a progress last found nothing.
    expects_reply: Cell<bool>,
    progress_wait: Cell<ReplyWait>,
    /// That of a receive that [is for a reply](Self::is_for_reply).
    receive_wait: Cell<ReplyWait>,
    is_under_mpich: bool,
    /// The next progress must do more than poll.
    has_chores: Cell<bool>,
    is_dialling: Cell<bool>,
    seen_news: Cell<u64>,
    fences: Cell<u64>,
    /// Only one that threads share has it.
    lock: Option<Box<ReentrantLock>>,
    chores: RefCell<Vec<Chore>>,
    connections: RefCell<Connections>,
    /// The endpoints that may have accesses to flush.
    unflushed: RefCell<Vec<Weak<Endpoint>>>,
    actives: RefCell<Actives>,
    inbox: Inbox,
    wakeup: Option<Wakeup>,
    _sibling: Option<Sibling>,
    alignment: usize,
    client_id: u64,
    pub name: Name,
    pub thread_mode: c_uint,
    pub context: Arc<Context>,
}

impl Worker {
    pub fn open(
        context: Arc<Context>,
        Options { name, thread_mode, alignment, client_id }: Options,
    ) -> Result<Box<Self>> {
        let shared = SharedEndpoint::with_config(context.config.clone()).map_err(explain)?;
        let lock = (thread_mode == UCS_THREAD_MODE_MULTI).then(Box::default);
        let dialect = Dialect::of_ucx(context.sender_mask);
        let worker = Box::new(Self {
            is_plain: lock.is_none() && context.gpus.is_empty(),
            own_peer: shared.peer(&shared.address()),
            pool: Pool::new(context.request_space),
            open_requests: 0.into(),
            unpacking: 0.into(),
            blocked: None.into(),
            probing: None.into(),
            has_probed: false.into(),
            expects_notes: false.into(),
            expects_reply: false.into(),
            progress_wait: Default::default(),
            receive_wait: Default::default(),
            is_under_mpich: dialect == Dialect::MpichUcx,
            has_chores: false.into(),
            is_dialling: false.into(),
            seen_news: 0.into(),
            fences: 0.into(),
            lock,
            chores: Default::default(),
            connections: Default::default(),
            unflushed: Default::default(),
            actives: Default::default(),
            inbox: Inbox::new(alignment)?,
            wakeup: (context.features & UCP_FEATURE_WAKEUP != 0).then(|| Wakeup::new(&shared)).transpose()?,
            _sibling: (context.features & UCP_FEATURE_RMA != 0)
                .then(|| Sibling::new(RawEndpoint::new(shared.clone()))),
            endpoint: RawEndpoint::new(shared.clone()),
            alignment,
            client_id,
            name,
            thread_mode,
            context,
        });
        worker.raw().serve_interface("ucx", dialect);
        worker.raw().follow_mpi();
        worker.raw().let_thread_doze();
        worker.context.join(RawEndpoint::new(shared))?;
        Ok(worker)
    }

    #[inline(always)]
    pub fn raw(&self) -> Raw<'_> {
        // SAFETY: each use is one call, on the calling thread.
        unsafe { self.endpoint.raw() }
    }

    pub fn shared(&self) -> &SharedEndpoint {
        self.endpoint.shared()
    }

    /// Lends the Weftline endpoint, for a call that does not wait.
    pub fn with<R>(&self, call: impl FnOnce(&mut weftline::Endpoint) -> R) -> R {
        // SAFETY: no caller replaces the endpoint, takes an operation or uses another handle.
        unsafe { self.shared().with(call) }
    }

    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    /// Keeps other threads out, if they may call, until the result is dropped.
    #[inline(always)]
    pub fn enter(&self) -> impl Sized {
        ReentrantLock::hold(self.lock.as_deref())
    }

    /// Lets a thread that waits for the lock go ahead of one that only polls.
    #[inline(always)]
    pub fn give_way(&self) {
        if self.lock.as_ref().is_some_and(|lock| lock.is_wanted()) {
            std::thread::yield_now();
        }
    }

    /// Finds out where a buffer is. The raw layer does so for a list, and reports a driver's failure.
    #[inline(always)]
    pub fn locate(&self, buffer: Buffer) -> Buffer {
        buffer.located(|start| match start {
            _ if self.context.gpus.is_empty() => Location::Host,
            Some(start) => self.context.memory_type_at(start).map_or(Location::Unknown, location_of),
            None => Location::Unknown,
        })
    }

    /// Says what a fault means, unless it is routine or has been logged.
    #[cold]
    fn explain(&self, peer: Option<Peer>, fault: Fault) -> Status {
        if !matches!(fault, Fault::Cancelled | Fault::Truncated | Fault::PeerFailed | Fault::PeerClosing) {
            complain(UCS_OK, self.raw().explain(peer, fault));
        }
        status::of_fault(fault)
    }

    /// Leaves something to the next progress.
    fn defer(&self, chore: impl FnOnce(&Self) + 'static) {
        self.chores.borrow_mut().push(Box::new(chore));
        self.has_chores.set(true);
    }

    /// Returns how many things happened.
    #[inline(always)]
    pub fn progress(&self) -> u32 {
        match self.raw().glance(self.seen_news.get(), self.waiting()) {
            Some(glance) => self.follow(glance),
            None => self.rest(),
        }
    }

    #[inline(always)]
    fn follow(&self, glance: Glance) -> u32 {
        match glance {
            Glance::Still if !(self.has_chores.get() | self.is_dialling.get()) => {
                if self.expects_reply.get() { self.await_reply() } else { 0 }
            }
            Glance::Frame => self.take_frame::<false>(),
            Glance::LongFrame => self.take_frame::<true>(),
            Glance::MaybePacket => self.take_packet(),
            _ => self.step(),
        }
    }

    #[inline(never)]
    fn await_reply(&self) -> u32 {
        self.expects_reply.set(false);
        if self.waiting() != Waiting::Polled || self.open_requests.get() > FEW_REQUESTS {
            return 0;
        }
        self.glance_soon(&self.progress_wait).map_or(0, |glance| self.follow(glance))
    }

    /// What has come within the moment that `reply_wait` allows, if anything.
    fn glance_soon(&self, reply_wait: &Cell<ReplyWait>) -> Option<Glance> {
        let (mut wait, mut glance) = (reply_wait.get(), None);
        wait.run(|| {
            glance = self.raw().glance(self.seen_news.get(), Waiting::No).filter(|&it| it != Glance::Still);
            glance.is_some()
        });
        reply_wait.set(wait);
        glance
    }

    #[inline(never)]
    fn take_packet(&self) -> u32 {
        if self.open_requests.get() == 0 || !self.finish_brief() {
            return self.step();
        }
        self.blocked.set(None);
        1 + if self.has_chores.get() { self.do_chores() } else { 0 }
    }

    #[inline(always)]
    fn waiting(&self) -> Waiting {
        match (self.blocked.get(), self.open_requests.get()) {
            (Some(blocked), _) => blocked,
            // It may be polled beside a busy worker, or beside its MPI's own shared memory.
            (None, 0) => Waiting::No,
            (None, _) => Waiting::Polled,
        }
    }

    #[inline(never)]
    fn rest(&self) -> u32 {
        siblings::serve();
        let glance = self.raw().rest(self.seen_news.get(), self.waiting());
        // One who has only probed may not do so again.
        self.blocked.set(self.blocked.get().filter(|_| self.open_requests.get() > 0));
        self.follow(glance)
    }

    /// Deals with the frame that is in place, by a step of progress if need be.
    #[inline(never)]
    fn take_frame<const IS_LONG: bool>(&self) -> u32 {
        let blocked = self.blocked.take();
        if blocked.is_some() && self.probing.take().is_some_and(|filter| self.peek(filter)) {
            return 1;
        }
        let is_taken = match self.open_requests.get() {
            0 => false,
            _ if !IS_LONG => self.finish_brief(),
            1 => self.finish_long(),
            // A step takes a run of messages at once.
            open => (open <= FEW_REQUESTS || self.unpacking.get() > 0) && self.finish_several(),
        };
        let may_be_note = !is_taken && self.expects_notes.get();
        match if may_be_note { self.take_notes_in_place::<IS_LONG>() } else { is_taken.into() } {
            0 => {
                // The frame may be for nobody who waits.
                self.blocked.set(blocked);
                self.step()
            }
            count if self.has_chores.get() => count + self.do_chores(),
            count => count,
        }
    }

    #[inline(never)]
    fn peek(&self, filter: Filter) -> bool {
        self.raw().peek(filter).is_some()
    }

    /// Ends the receive that the next frame is for, if that takes no step. Returns whether it did.
    #[inline(always)]
    fn finish_brief(&self) -> bool {
        let Some((context, ending)) = self.raw().pop_in_place(Ahead::Anywhere, ending_of) else {
            return false;
        };
        // SAFETY: every post that has a completion has a request.
        self.finish(unsafe { Request::of_context(context) }, ending);
        true
    }

    #[inline(always)]
    fn finish_long(&self) -> bool {
        let Some((context, Envelope { tag, len, .. }, lent)) = self.raw().finish_long(UNPACKS) else {
            return false;
        };
        // SAFETY: as in `finish_brief`.
        self.finish(unsafe { Request::of_context(context) }, Ending { lent, ..Ending::received(tag, len) });
        true
    }

    /// The same for the long frames that follow too, since an MPI does much else between its polls.
    #[inline(never)]
    fn finish_several(&self) -> bool {
        let mut count = 0;
        while count < BATCH && self.finish_long() {
            count += 1;
            let next =
                (self.open_requests.get() > 0).then(|| self.raw().glance(self.seen_news.get(), Waiting::No));
            if next != Some(Some(Glance::LongFrame)) {
                break;
            }
        }
        count > 0
    }

    #[inline(never)]
    fn step(&self) -> u32 {
        let (mut count, mut seen) = (0, self.seen_news.get());
        let found = self.raw().step(&mut seen, self.waiting() != Waiting::No);
        self.blocked.set(self.blocked.get().filter(|_| self.open_requests.get() > 0 && !found.completion));
        if found.completion {
            count += self.finish_all();
        }
        if found.news || self.has_chores.get() || self.is_dialling.get() {
            self.seen_news.set(seen);
            count += self.do_chores() + u32::from(found.news);
        }
        count
    }

    #[inline(never)]
    fn finish_all(&self) -> u32 {
        let mut count = 0;
        while count < BATCH
            && self.open_requests.get() > 0
            && let Some((context, ending)) = self.raw().pop_in_place(Ahead::Nowhere, ending_of)
        {
            // SAFETY: as in `finish_brief`.
            self.finish(unsafe { Request::of_context(context) }, ending);
            count += 1;
        }
        while count < BATCH
            && self.open_requests.get() > 0
            && let Some(done) = self.raw().take()
        {
            let status = done.fault.map_or(UCS_OK, |fault| self.explain(done.peer, fault));
            let stored = if matches!(done.fault, None | Some(Fault::Truncated)) { done.len } else { 0 };
            // SAFETY: as in `finish_brief`.
            let request = unsafe { Request::of_context(done.context) };
            self.finish(request, Ending { status, tag: done.tag, len: done.full_len, stored, lent: None });
            count += 1;
        }
        count
    }

    #[inline(never)]
    fn do_chores(&self) -> u32 {
        self.take_events();
        let (had_chores, mut count) = (self.has_chores.replace(false), 0);
        if had_chores || self.raw().has_waiting(note::SPACE) {
            count += self.take_notes();
        }
        if self.is_dialling.get() {
            count += self.advance_dials();
        }
        for chore in self.chores.take() {
            chore(self);
            count += 1;
        }
        count
    }

    /// Makes progress until an operation has ended.
    pub fn wait(&self, outcome: Outcome) -> Status {
        let Some(request) = Request::of(outcome) else { return outcome.status() };
        while request.status() == UCS_INPROGRESS {
            self.give_way();
            let _entered = self.enter();
            self.progress();
        }
        let (status, _entered) = (request.status(), self.enter());
        self.release(request);
        status
    }
}

impl Drop for Worker {
    /// Delivers what has been sent. No callback runs.
    fn drop(&mut self) {
        self.context.leave(&self.endpoint);
        drop(self.connections.take());
        // The endpoint has logged which peer failed, and why.
        let _ = self.shared().close();
    }
}
