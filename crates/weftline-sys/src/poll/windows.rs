//! On Windows, where a set is an event that its members raise.
//!
//! Winsock raises it for a socket, and a wait of the system's thread pool for a handle. A look clears it, asks which are
//! ready, and raises it again if any is. So it may stay raised after they have been served, until the next look.

use std::io;
use std::os::windows::io::{AsRawHandle, AsRawSocket, BorrowedSocket};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use windows_sys::Win32::Foundation::{HANDLE, WAIT_FAILED, WAIT_TIMEOUT};
use windows_sys::Win32::Networking::WinSock::{
    FD_ACCEPT, FD_CLOSE, FD_CONNECT, FD_READ, FD_WRITE, POLLRDNORM, POLLWRNORM, SOCKET, WSAEventSelect,
    WSAPOLLFD, WSAPoll,
};
use windows_sys::Win32::System::Threading::{INFINITE, WaitForMultipleObjects};

use super::Interest;
use super::relay::Relay;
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
    members: Mutex<Members>,
    ready: Arc<Event>,
}

#[derive(Default)]
struct Members {
    sockets: Vec<WSAPOLLFD>,
    /// One for each socket.
    tokens: Vec<u64>,
    handles: Vec<Handle>,
    /// Where the last look stopped, so that none is starved.
    turn: usize,
}

struct Handle {
    raw: usize,
    token: u64,
    relay: Relay,
}

impl PollSet {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self { members: Mutex::default(), ready: Arc::new(Event::new()?) })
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
        let (Members { sockets, tokens, handles, .. }, descriptor) =
            (&mut *self.members(), descriptor.as_fd());
        let place = match descriptor {
            BorrowedFd::Socket(socket) => {
                sockets.iter().position(|it| it.fd == socket.as_raw_socket() as SOCKET)
            }
            BorrowedFd::Handle(handle) => {
                handles.iter().position(|it| it.raw == handle.as_raw_handle().addr())
            }
        };
        match (place, old) {
            (Some(_), Interest::None) => return Err(io::ErrorKind::AlreadyExists.into()),
            (None, Interest::Read | Interest::ReadWrite) => return Err(io::ErrorKind::NotFound.into()),
            _ => {}
        }
        let BorrowedFd::Socket(socket) = descriptor else {
            drop(place.map(|place| handles.swap_remove(place)));
            if new != Interest::None {
                let (raw, ready) = (descriptor.handle()?.as_raw_handle().addr(), Arc::clone(&self.ready));
                let relay = Relay::new(descriptor, move || ready.raise())?;
                if relay.is_ready() {
                    self.ready.raise();
                }
                handles.push(Handle { raw, token, relay });
            }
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
        self.members().handles.iter().for_each(|handle| handle.relay.settle());
        self.for_each_ready(|_| ());
    }

    /// Calls `each` with the tokens of up to 64 ready descriptors, without blocking.
    pub fn for_each_ready(&self, each: impl FnMut(u64)) {
        let mut members = self.members();
        let Members { sockets, tokens, handles, turn } = &mut *members;
        self.ready.clear();
        // SAFETY: the list has that length.
        let any_socket =
            !sockets.is_empty() && unsafe { WSAPoll(sockets.as_mut_ptr(), sockets.len() as u32, 0) } > 0;
        let token_if_ready = |place: usize| match place.checked_sub(sockets.len()) {
            None => (any_socket && sockets[place].revents != 0).then(|| tokens[place]),
            Some(place) => handles[place].relay.is_ready().then(|| handles[place].token),
        };
        let (mut ready, mut count, all) = ([0; 64], 0, sockets.len() + handles.len());
        for _ in 0..all {
            *turn = (*turn + 1) % all;
            if let Some(token) = token_if_ready(*turn) {
                ready[count] = token;
                count += 1;
            }
            if count == ready.len() {
                break;
            }
        }
        if count > 0 {
            self.ready.raise();
        }
        drop(members);
        ready[..count].iter().copied().for_each(each);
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
