//! On Windows, where a set is an event that its members raise.
//!
//! Winsock raises it for a socket, and a wait of the system's thread pool for a handle. A look clears it, asks which are
//! ready, and raises it again if any is. So it may stay raised after they have been served, until the next look.

use std::ffi::c_void;
use std::io;
use std::os::windows::io::{AsRawHandle, AsRawSocket, BorrowedSocket};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use windows_sys::Win32::Foundation::{HANDLE, WAIT_FAILED, WAIT_OBJECT_0, WAIT_TIMEOUT};
use windows_sys::Win32::Networking::WinSock::{
    FD_ACCEPT, FD_CLOSE, FD_CONNECT, FD_READ, FD_WRITE, POLLRDNORM, POLLWRNORM, SOCKET, WSAEventSelect,
    WSAPOLLFD, WSAPoll,
};
use windows_sys::Win32::System::Threading::{
    CloseThreadpoolWait, CreateThreadpoolWait, INFINITE, PTP_CALLBACK_INSTANCE, PTP_WAIT, SetEvent,
    SetThreadpoolWait, WaitForMultipleObjects, WaitForSingleObject, WaitForThreadpoolWaitCallbacks,
};

use super::Interest;
use crate::descriptor::{AsFd, BorrowedFd};
use crate::event::Event;

/// Sleeps until one of `descriptors` is readable, and returns whether one is. It returns `false` when `timeout` has
/// passed. They are one socket, or handles.
pub fn wait_readable<const N: usize>(
    descriptors: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<bool> {
    let milliseconds =
        timeout.map(|timeout| timeout.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as u32);
    if let [BorrowedFd::Socket(socket)] = descriptors[..] {
        return poll_socket(socket, POLLRDNORM, milliseconds.map_or(-1, |time| time as i32))
            .map(|found| found != 0);
    }
    let mut handles = [null_mut(); N];
    for (handle, descriptor) in handles.iter_mut().zip(descriptors) {
        *handle = descriptor.handle()?.as_raw_handle();
    }
    // SAFETY: it reads that many handles, which are borrowed.
    match unsafe { WaitForMultipleObjects(N as u32, handles.as_ptr(), 0, milliseconds.unwrap_or(INFINITE)) } {
        WAIT_FAILED => Err(io::Error::last_os_error()),
        outcome => Ok(outcome != WAIT_TIMEOUT),
    }
}

/// Which of `events` a socket has, with its errors and its end.
pub(crate) fn poll_socket(socket: BorrowedSocket<'_>, events: i16, milliseconds: i32) -> io::Result<i16> {
    let mut watched = WSAPOLLFD { fd: socket.as_raw_socket() as SOCKET, events, revents: 0 };
    // SAFETY: it is a list of one.
    if unsafe { WSAPoll(&mut watched, 1, milliseconds) } < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(watched.revents)
    }
}

/// Has Winsock raise `event` for a socket, in place of whichever it raised.
pub(crate) fn select(socket: SOCKET, event: HANDLE, interest: Interest) -> io::Result<()> {
    let events = match interest {
        Interest::None => 0,
        Interest::Read => FD_READ | FD_ACCEPT | FD_CLOSE,
        Interest::ReadWrite => FD_READ | FD_ACCEPT | FD_CLOSE | FD_WRITE | FD_CONNECT,
    };
    // SAFETY: it touches no memory.
    if unsafe { WSAEventSelect(socket, event as _, events as i32) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// A set of descriptors, each with a token. The set is itself readable when any of them is ready.
///
/// Remove a descriptor before closing it. A socket can be in only one set.
pub struct PollSet {
    // First, so that their waits end before the event goes.
    members: Mutex<Members>,
    ready: Event,
}

#[derive(Default)]
struct Members {
    sockets: Vec<WSAPOLLFD>,
    /// One for each socket.
    tokens: Vec<u64>,
    handles: Vec<Relay>,
}

/// Passes a handle's signal on to its set, once each time that it is armed.
struct Relay {
    /// A copy of its own, which it can wait on whatever becomes of the member's.
    watched: std::os::windows::io::OwnedHandle,
    member: usize,
    token: u64,
    wait: PTP_WAIT,
    shared: Box<Signal>,
}

struct Signal {
    /// The wait is not armed, so the handle has to be asked.
    has_fired: AtomicBool,
    /// The set's event.
    ready: usize,
}

impl Relay {
    fn new(member: BorrowedFd<'_>, token: u64, ready: &Event) -> io::Result<Self> {
        unsafe extern "system" fn fire(_: PTP_CALLBACK_INSTANCE, signal: *mut c_void, _: PTP_WAIT, _: u32) {
            // SAFETY: a relay waits for this call before it frees the signal, and before the event is closed.
            unsafe {
                let signal = &*signal.cast::<Signal>();
                signal.has_fired.store(true, SeqCst);
                SetEvent(signal.ready as HANDLE);
            }
        }
        let member = member.handle()?;
        let watched = member.try_clone_to_owned()?;
        let shared = Box::new(Signal { has_fired: AtomicBool::new(true), ready: ready.raw() as usize });
        // SAFETY: the signal outlives the wait.
        match unsafe { CreateThreadpoolWait(Some(fire), (&raw const *shared).cast_mut().cast(), null()) } {
            0 => Err(io::Error::last_os_error()),
            wait => Ok(Self { watched, member: member.as_raw_handle().addr(), token, wait, shared }),
        }
    }

    /// Whether it is signalled, as far as that has been heard. If not, it is left armed.
    fn is_ready(&self) -> bool {
        let handle = self.watched.as_raw_handle();
        if !self.shared.has_fired.load(SeqCst) {
            return false;
        // SAFETY: the handle is open.
        } else if unsafe { WaitForSingleObject(handle, 0) } == WAIT_OBJECT_0 {
            return true;
        }
        self.shared.has_fired.store(false, SeqCst);
        // SAFETY: the handle stays open until the wait has ended.
        unsafe { SetThreadpoolWait(self.wait, handle, null()) };
        false
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // SAFETY: the wait is ours, and is not used again.
        unsafe {
            SetThreadpoolWait(self.wait, null_mut(), null());
            WaitForThreadpoolWaitCallbacks(self.wait, 1);
            CloseThreadpoolWait(self.wait);
        }
    }
}

impl PollSet {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self { members: Mutex::default(), ready: Event::new()? })
    }

    fn members(&self) -> MutexGuard<'_, Members> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Watches `descriptor` for input. If it is there already, the error is [`io::ErrorKind::AlreadyExists`].
    pub fn add(&self, descriptor: impl AsFd, token: u64) -> io::Result<()> {
        self.change(descriptor, token, Interest::None, Interest::Read)
    }

    /// Stops watching `descriptor`.
    pub fn remove(&self, descriptor: impl AsFd) -> io::Result<()> {
        self.change(descriptor, 0, Interest::Read, Interest::None)
    }

    /// Changes what makes `descriptor` ready. It makes no system call if that is no change. A handle is ready only
    /// while it is signalled.
    pub fn change(&self, descriptor: impl AsFd, token: u64, old: Interest, new: Interest) -> io::Result<()> {
        if old == new {
            return Ok(());
        }
        let (Members { sockets, tokens, handles }, descriptor) = (&mut *self.members(), descriptor.as_fd());
        let place = match descriptor {
            BorrowedFd::Socket(socket) => {
                sockets.iter().position(|it| it.fd == socket.as_raw_socket() as SOCKET)
            }
            BorrowedFd::Handle(handle) => {
                handles.iter().position(|it| it.member == handle.as_raw_handle().addr())
            }
        };
        match (place, old) {
            (Some(_), Interest::None) => return Err(io::ErrorKind::AlreadyExists.into()),
            (None, Interest::Read | Interest::ReadWrite) => return Err(io::ErrorKind::NotFound.into()),
            _ => {}
        }
        let BorrowedFd::Socket(socket) = descriptor else {
            let relay =
                (new != Interest::None).then(|| Relay::new(descriptor, token, &self.ready)).transpose()?;
            if relay.as_ref().is_some_and(Relay::is_ready) {
                self.ready.raise();
            }
            drop(place.map(|place| handles.swap_remove(place)));
            handles.extend(relay);
            return Ok(());
        };
        let fd = socket.as_raw_socket() as SOCKET;
        select(fd, self.ready.raw(), new)?;
        if let Some(place) = place {
            sockets.swap_remove(place);
            tokens.swap_remove(place);
        }
        if new != Interest::None {
            let events = if new == Interest::Read { POLLRDNORM } else { POLLRDNORM | POLLWRNORM };
            sockets.push(WSAPOLLFD { fd, events, revents: 0 });
            tokens.push(token);
            // Winsock tells of an end only once, which may have been to an earlier selection.
            self.ready.raise();
        }
        Ok(())
    }

    /// Brings up to date whether the set is itself readable. Call it before waiting on one that nobody reads.
    pub fn refresh(&self) {
        self.for_each_ready(|_| ());
    }

    /// Calls `each` with the tokens of the ready descriptors, without blocking.
    pub fn for_each_ready(&self, each: impl FnMut(u64)) {
        let mut members = self.members();
        let Members { sockets, tokens, handles } = &mut *members;
        self.ready.clear();
        let mut ready = Vec::from_iter(handles.iter().filter(|it| it.is_ready()).map(|it| it.token));
        // SAFETY: the list has that length.
        if !sockets.is_empty() && unsafe { WSAPoll(sockets.as_mut_ptr(), sockets.len() as u32, 0) } > 0 {
            ready.extend(
                sockets.iter().zip(&*tokens).filter(|(it, _)| it.revents != 0).map(|(_, token)| token),
            );
        }
        if !ready.is_empty() {
            self.ready.raise();
        }
        drop(members);
        ready.into_iter().for_each(each);
    }
}

impl AsFd for PollSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl std::fmt::Debug for PollSet {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("PollSet").field(&self.ready).finish()
    }
}
