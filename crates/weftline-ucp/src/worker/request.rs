//! Requests. Ours lies just before the address that the caller holds, and the caller's own space after it.

use std::alloc::Layout;
use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::sync::atomic::AtomicI8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use weftline::raw::{Bytes, OpId, Post};

use super::Worker;
use crate::abi::*;
use crate::context::RequestSpace;
use crate::status::Outcome;

/// The pool grows by this many.
const BLOCK_REQUESTS: usize = 64;

/// How an operation ended.
#[derive(Clone, Copy)]
pub struct Ending {
    pub status: Status,
    pub tag: u64,
    /// A message's true length, and how much of it was stored.
    pub len: usize,
    pub stored: usize,
    /// Its bytes, if they have been left in the link.
    pub lent: Option<Bytes>,
}

impl Ending {
    #[inline(always)]
    pub fn of(status: Status) -> Self {
        Self { status, tag: 0, len: 0, stored: 0, lent: None }
    }

    #[inline(always)]
    pub fn received(tag: u64, len: usize) -> Self {
        Self { status: UCS_OK, tag, len, stored: len, lent: None }
    }
}

/// What must follow an operation before its caller hears of it. It may change the status.
pub type Epilogue = Box<dyn FnOnce(&Worker, &mut Ending)>;

/// What a request's callback is told. Older callbacks lack the last argument, and ignore it.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Send,
    Tag,
    Length,
}

type Callback<T> = unsafe extern "C" fn(*mut c_void, Status, T, *mut c_void);

/// All but `status` is touched only under the worker's lock.
#[repr(C)]
pub struct Record {
    info: Cell<ucp_tag_recv_info_t>,
    callback: Cell<*const c_void>,
    user_data: Cell<*mut c_void>,
    epilogue: Cell<Option<Epilogue>>,
    /// That of a receive of a tag, which alone can be cancelled.
    op: Cell<OpId>,
    /// Only the pool's records have these two.
    worker: *const Worker,
    next_free: Cell<Option<Request>>,
    status: AtomicI8,
    kind: Cell<Kind>,
    /// Its caller has let go of it, so it goes back to the pool when it ends.
    is_released: Cell<bool>,
}

/// A record that is in use, or in the pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Request(NonNull<Record>);

/// The handle that C has for one.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Handle(NonNull<Record>);

impl From<Handle> for Request {
    #[inline(always)]
    fn from(handle: Handle) -> Self {
        // SAFETY: C passes only what `Request::outcome` gave it.
        Self(unsafe { handle.0.sub(1) })
    }
}

impl Request {
    pub const BYTES: usize = size_of::<Record>();

    /// # Safety
    /// It is the context of a completion that was posted with [`Request::post`].
    #[inline(always)]
    pub unsafe fn of_context(context: u64) -> Self {
        // SAFETY: as the caller says.
        Self(unsafe { NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(context as usize)) })
    }

    /// The request that a call has given, if it has.
    pub fn of(outcome: Outcome) -> Option<Self> {
        NonNull::new(outcome.0.cast())
            .filter(|_| outcome.status() == UCS_INPROGRESS)
            .map(|it| Handle(it).into())
    }

    #[inline(always)]
    fn record(&self) -> &Record {
        // SAFETY: a record lasts until its operation has ended and its caller has let go, and is not used after that.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn post(self) -> Post {
        Post::new(self.0.as_ptr().expose_provenance() as u64)
    }

    #[inline(always)]
    pub fn outcome(self) -> Outcome {
        Outcome(self.0.as_ptr().wrapping_add(1).cast())
    }

    #[inline(always)]
    pub fn status(self) -> Status {
        // Pairs with the Release in `report`.
        self.record().status.load(Acquire)
    }

    /// It has ended.
    #[inline(always)]
    pub fn info(self) -> ucp_tag_recv_info_t {
        self.record().info.get()
    }

    /// Its worker. It is the pool's.
    #[inline(always)]
    pub fn worker<'a>(self) -> &'a Worker {
        // SAFETY: the pool's records go when their worker does.
        unsafe { &*self.record().worker }
    }

    #[inline(always)]
    pub fn set_op(self, op: OpId) {
        self.record().op.set(op);
    }

    /// The operation of a receive that has not ended.
    pub fn pending_receive(self) -> Option<OpId> {
        (self.status() == UCS_INPROGRESS && self.record().kind.get() == Kind::Tag)
            .then(|| self.record().op.get())
    }

    /// It runs after any that is set later.
    pub fn add_epilogue(self, epilogue: impl FnOnce(&Worker, &mut Ending) + 'static) {
        let later = self.record().epilogue.take();
        self.record().epilogue.set(Some(Box::new(move |worker, ending| {
            epilogue(worker, ending);
            later.into_iter().for_each(|later| later(worker, ending));
        })));
    }

    pub fn forget_callback(self) {
        self.record().callback.set(std::ptr::null());
    }
}

pub struct Pool {
    space: RequestSpace,
    free: Cell<Option<Request>>,
    blocks: RefCell<Vec<NonNull<u8>>>,
}

impl Pool {
    pub fn new(space: RequestSpace) -> Self {
        Self { space, free: Cell::new(None), blocks: RefCell::default() }
    }

    /// Each caller's space is aligned for anything.
    const SPACE_AT: usize = Request::BYTES.next_multiple_of(16);

    fn stride(&self) -> usize {
        (Self::SPACE_AT + self.space.bytes).next_multiple_of(64)
    }

    fn layout(&self) -> Layout {
        Layout::from_size_align(BLOCK_REQUESTS * self.stride(), 64)
            .expect("the context has limited the space")
    }

    fn requests_in(&self, block: NonNull<u8>) -> impl DoubleEndedIterator<Item = Request> {
        // SAFETY: each lies inside the block.
        let at = move |offset| Request(unsafe { block.add(offset + Self::SPACE_AT - Request::BYTES) }.cast());
        (0..self.layout().size()).step_by(self.stride()).map(at)
    }

    #[cold]
    fn grow(&self, worker: &Worker) {
        // SAFETY: its size is not zero.
        let block =
            NonNull::new(unsafe { std::alloc::alloc_zeroed(self.layout()) }).expect("memory for requests");
        self.blocks.borrow_mut().push(block);
        for request in self.requests_in(block).rev() {
            // SAFETY: zeros are a valid record, nothing else has this one yet, and the hook is the caller's own.
            unsafe {
                (*request.0.as_ptr()).worker = worker;
                self.space.init.into_iter().for_each(|init| init(request.outcome().0));
            }
            self.put(request);
        }
    }

    #[inline(always)]
    fn put(&self, request: Request) {
        request.record().next_free.set(self.free.replace(Some(request)));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for block in self.blocks.take() {
            for request in self.requests_in(block) {
                request.record().epilogue.take();
                // SAFETY: the hook is the caller's own.
                self.space.cleanup.into_iter().for_each(|cleanup| unsafe { cleanup(request.outcome().0) });
            }
            // SAFETY: `grow` allocated it so.
            unsafe { std::alloc::dealloc(block.as_ptr(), self.layout()) };
        }
    }
}

impl Worker {
    /// Begins a call's request, unless the pool must grow for that. End it with [`Self::finish`], [`Self::finish_now`]
    /// or [`Self::drop_request`].
    #[inline(always)]
    pub fn try_request(&self, kind: Kind, param: Param<'_>) -> Option<Request> {
        let request = match get!(param.request if UCP_OP_ATTR_FIELD_REQUEST) {
            Some(own) => {
                let record = own.cast::<Record>().wrapping_sub(1);
                // SAFETY: the caller has left room for a record, whose other fields are written before they are read.
                unsafe {
                    (&raw mut (*record).epilogue).write(Cell::new(None));
                    Request(NonNull::new_unchecked(record))
                }
            }
            None => {
                let request = self.pool.free.get()?;
                self.pool.free.set(request.record().next_free.get());
                request
            }
        };
        let record = request.record();
        record.callback.set(get!(param.cb if UCP_OP_ATTR_FIELD_CALLBACK).unwrap_or(std::ptr::null()));
        record
            .user_data
            .set(get!(param.user_data if UCP_OP_ATTR_FIELD_USER_DATA).unwrap_or(std::ptr::null_mut()));
        record.status.store(UCS_INPROGRESS, Relaxed);
        record.kind.set(kind);
        record.is_released.set(false);
        self.open_requests.set(self.open_requests.get() + 1);
        Some(request)
    }

    #[inline]
    pub fn request(&self, kind: Kind, param: Param<'_>) -> Request {
        loop {
            match self.try_request(kind, param) {
                Some(request) => return request,
                None => self.pool.grow(self),
            }
        }
    }

    /// A request of our own, which nobody holds.
    pub fn own_request(&self) -> Request {
        let request = self.request(Kind::Send, Masked::new(&mut ucp_request_param_t::none()));
        request.record().is_released.set(true);
        request
    }

    /// Takes back a call's request, of which its caller does not hear.
    #[inline(always)]
    pub fn drop_request(&self, request: Request, param: Param<'_>) {
        self.open_requests.set(self.open_requests.get() - 1);
        if !param.has(UCP_OP_ATTR_FIELD_REQUEST) {
            self.pool.put(request);
        }
    }

    /// The caller lets go of one of the pool's.
    #[inline(always)]
    pub fn release(&self, request: Request) {
        if request.record().status.load(Relaxed) == UCS_INPROGRESS {
            request.record().is_released.set(true);
        } else {
            self.pool.put(request);
        }
    }

    /// Ends a request whose caller has been given it.
    #[inline(always)]
    pub fn finish(&self, request: Request, ending: Ending) {
        // SAFETY: nothing else touches the cell meanwhile.
        if unsafe { &*request.record().epilogue.as_ptr() }.is_none() {
            self.report(request, ending);
        } else {
            self.finish_slowly(request, ending);
        }
    }

    #[inline(never)]
    fn finish_slowly(&self, request: Request, mut ending: Ending) {
        request.record().epilogue.take().into_iter().for_each(|epilogue| epilogue(self, &mut ending));
        self.report(request, ending);
    }

    #[inline(always)]
    fn report(&self, request: Request, Ending { status, tag, len, .. }: Ending) {
        let (record, handle) = (request.record(), request.outcome().0);
        let (callback, user_data, kind) = (record.callback.get(), record.user_data.get(), record.kind.get());
        let (info, was_released) =
            (ucp_tag_recv_info_t { sender_tag: tag, length: len }, record.is_released.get());
        self.open_requests.set(self.open_requests.get() - 1);
        record.info.set(info);
        // From here on another thread may free a request of its own.
        record.status.store(status, Release);
        if !callback.is_null() {
            use std::mem::transmute;
            // SAFETY: each kind of call takes that kind of callback.
            unsafe {
                match kind {
                    Kind::Tag => {
                        transmute::<*const c_void, Callback<&_>>(callback)(handle, status, &info, user_data)
                    }
                    Kind::Length => {
                        transmute::<*const c_void, Callback<usize>>(callback)(handle, status, len, user_data)
                    }
                    Kind::Send => {
                        type Plain = unsafe extern "C" fn(*mut c_void, Status, *mut c_void);
                        transmute::<*const c_void, Plain>(callback)(handle, status, user_data);
                    }
                }
            }
        }
        if was_released {
            std::hint::cold_path();
            self.pool.put(request);
        }
    }

    /// Ends a request within the call that began it, and gives that call's result.
    #[inline(always)]
    pub fn finish_now(&self, request: Request, param: Param<'_>, ending: Ending) -> Outcome {
        if param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            self.report(request, ending);
            return request.outcome();
        }
        // Open MPI looks at a request of its own whatever the call returns.
        let (record, info) =
            (request.record(), ucp_tag_recv_info_t { sender_tag: ending.tag, length: ending.len });
        record.info.set(info);
        record.status.store(ending.status, Relaxed);
        if let Some(place) = get!(param.recv_info if UCP_OP_ATTR_FIELD_RECV_INFO) {
            match record.kind.get() {
                // SAFETY: each kind of call takes a place for that.
                Kind::Tag => unsafe { place.cast::<ucp_tag_recv_info_t>().write(info) },
                // SAFETY: as above.
                Kind::Length => unsafe { place.cast::<usize>().write(ending.len) },
                Kind::Send => {}
            }
        }
        self.drop_request(request, param);
        Outcome::of(ending.status)
    }

    /// The result of a call that has needed no request.
    #[inline(always)]
    pub fn done(&self, param: Param<'_>) -> Outcome {
        if !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            return Outcome::DONE;
        }
        self.finish_now(self.request(Kind::Send, param), param, Ending::of(UCS_OK))
    }
}
