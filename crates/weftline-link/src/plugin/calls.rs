//! The calls of `include/weftline_plugin.h`, behind types that own what they make.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::{io, ptr};
use weftline_sys::descriptor::{AsFd, BorrowedFd, RawFd};

use weftline_probe::{Library, Unavailable};

use crate::{Interest, Span, SpanMut};

const VERSION: u32 = 1;
pub const OFFER_BYTES: usize = 256;

type State = *mut c_void;

/// `struct weftline_plugin`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Calls {
    version: u32,
    size: u32,
    description: *const c_char,
    pub latency_ns: u32,
    open: unsafe extern "C" fn(*mut State, *mut c_char, usize) -> c_int,
    close: unsafe extern "C" fn(State),
    start: unsafe extern "C" fn(State, c_int, *mut State, *mut c_void) -> c_int,
    join: unsafe extern "C" fn(State, *const c_void) -> c_int,
    stop: unsafe extern "C" fn(State),
    send: unsafe extern "C" fn(State, *const c_void, usize) -> isize,
    receive: unsafe extern "C" fn(State, *mut c_void, usize) -> isize,
    arm: unsafe extern "C" fn(State, c_int) -> c_int,
}

// SAFETY: the description is a constant of a library that is never unloaded.
unsafe impl Send for Calls {}
// SAFETY: as above.
unsafe impl Sync for Calls {}

macro_rules! offsets {
    ($($member:ident),*) => { [$((stringify!($member), std::mem::offset_of!(Calls, $member))),*] };
}

impl Calls {
    /// Reads a library's table, if it is of our version and whole.
    pub fn of(library: &Library) -> Result<Self, Unavailable> {
        let refuse = |fault: String| {
            let reason = format!("{} {fault}", library.path().display());
            Err(Unavailable::absent(reason, "rebuild it with this release's weftline_plugin.h"))
        };
        // SAFETY: the symbol is a variable.
        let Ok(table) = (unsafe { library.symbol::<*const Self>("weftline_plugin") }) else {
            return refuse("does not define weftline_plugin".into());
        };
        // SAFETY: every version starts with these two.
        let [version, size] = unsafe { table.cast::<[u32; 2]>().read() };
        if version != VERSION {
            return refuse(format!(
                "has plug-in version {version}, and this release takes version {VERSION}"
            ));
        } else if (size as usize) < size_of::<Self>() {
            return refuse(format!("gives its size as {size} bytes, not {} or more", size_of::<Self>()));
        }
        // SAFETY: the table is long enough, and has a pointer at each of these offsets.
        let is_null = |offset| unsafe { table.byte_add(offset).cast::<*const c_void>().read() }.is_null();
        let pointers = offsets![description, open, close, start, join, stop, send, receive, arm];
        match pointers.into_iter().find(|&(_, offset)| is_null(offset)) {
            Some((member, _)) => refuse(format!("leaves `{member}` null")),
            // SAFETY: as above, and none of them is null.
            None => Ok(unsafe { table.read() }),
        }
    }

    pub fn description(&self) -> String {
        // SAFETY: it is a C string, and not null.
        unsafe { CStr::from_ptr(self.description) }.to_string_lossy().replace(char::is_control, " ")
    }
}

fn check(status: isize) -> io::Result<usize> {
    usize::try_from(status).map_err(|_| io::Error::from_raw_os_error((status as i32).saturating_neg()))
}

/// A plug-in's state for one endpoint.
pub struct Instance {
    calls: &'static Calls,
    state: State,
    /// A forked child must free nothing.
    process: u32,
}

// SAFETY: a plug-in takes calls from any thread. An instance and its pipes all belong to one `Driver`,
// whose `&mut self` keeps those calls apart.
unsafe impl Send for Instance {}
// SAFETY: as above.
unsafe impl Sync for Instance {}

impl Instance {
    pub fn open(calls: &'static Calls) -> Result<Arc<Self>, String> {
        let (mut state, mut why) = (ptr::null_mut(), [0_u8; 256]);
        // SAFETY: both pointers are to room of the right size.
        let status = unsafe { (calls.open)(&raw mut state, why.as_mut_ptr().cast(), why.len()) };
        let why = String::from_utf8_lossy(why.split(|&byte| byte == 0).next().unwrap_or_default());
        match check(status as isize) {
            Ok(_) => Ok(Arc::new(Self { calls, state, process: std::process::id() })),
            Err(error) if why.is_empty() => Err(crate::explain(&error)),
            Err(error) => Err(format!("{}: {}", why.replace(char::is_control, " "), crate::explain(&error))),
        }
    }

    fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: `open` made it, and each of its pipes held it until that had stopped.
            unsafe { (self.calls.close)(self.state) };
        }
    }
}

/// A path that a plug-in has started.
pub struct Started {
    instance: Arc<Instance>,
    state: State,
}

// SAFETY: see `Instance`.
unsafe impl Send for Started {}

impl Started {
    pub fn new(instance: &Arc<Instance>, dialed: bool, offer: &mut [u8; OFFER_BYTES]) -> io::Result<Self> {
        let (mut state, offer) = (ptr::null_mut(), offer.as_mut_ptr().cast());
        // SAFETY: the instance is open, and both pointers are to room of the right size.
        let status = unsafe { (instance.calls.start)(instance.state, dialed.into(), &raw mut state, offer) };
        check(status as isize)?;
        Ok(Self { instance: Arc::clone(instance), state })
    }

    /// Returns the pipe, or this again if it is too soon.
    pub fn join(self, offer: &[u8; OFFER_BYTES]) -> io::Result<Result<Pipe, Self>> {
        // SAFETY: the path is started and not yet joined.
        match check(unsafe { (self.instance.calls.join)(self.state, offer.as_ptr().cast()) } as isize) {
            Ok(descriptor) => Ok(Ok(Pipe { path: self, descriptor: descriptor as RawFd })),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Err(self)),
            Err(error) => Err(error),
        }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        if self.instance.is_ours() {
            // SAFETY: `start` made it, and it is not used again.
            unsafe { (self.instance.calls.stop)(self.state) };
        }
    }
}

/// A path that is joined.
pub struct Pipe {
    path: Started,
    descriptor: RawFd,
}

fn moved(status: isize, offered: usize) -> io::Result<usize> {
    match check(status)? {
        len if len > offered => Err(io::Error::other(format!("the plug-in claims {len} bytes of {offered}"))),
        len => Ok(len),
    }
}

impl Pipe {
    pub fn send(&self, bytes: Span<'_>) -> io::Result<usize> {
        let Started { instance, state } = &self.path;
        // SAFETY: the path is joined, and the bytes can be read during the call.
        moved(unsafe { (instance.calls.send)(*state, bytes.as_ptr().cast(), bytes.len()) }, bytes.len())
    }

    pub fn receive(&self, room: SpanMut<'_>) -> io::Result<usize> {
        let Started { instance, state } = &self.path;
        // SAFETY: the path is joined, and the bytes can be written during the call.
        moved(unsafe { (instance.calls.receive)(*state, room.as_ptr().cast(), room.len()) }, room.len())
    }

    pub fn arm(&self, wants_room: bool) -> io::Result<Interest> {
        let Started { instance, state } = &self.path;
        // SAFETY: the path is joined.
        let events = check(unsafe { (instance.calls.arm)(*state, wants_room.into()) } as isize)?;
        // The plug-in answers with the events that `poll` would take.
        Ok(if events & weftline_sys::poll::WRITABLE as usize == 0 {
            Interest::Read
        } else {
            Interest::ReadWrite
        })
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is not negative, and the plug-in keeps it open until the path stops.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}
