//! On Windows, what can wait on only one kind of thing hears of a handle through the system's thread pool.

use std::ffi::c_void;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::windows::io::{AsRawHandle, AsRawSocket, OwnedHandle};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};

use windows_sys::Win32::Foundation::WAIT_OBJECT_0;
use windows_sys::Win32::System::Threading::{
    CloseThreadpoolWait, CreateThreadpoolWait, PTP_CALLBACK_INSTANCE, PTP_WAIT, SetThreadpoolWait,
    WaitForSingleObject, WaitForThreadpoolWaitCallbacks,
};

use crate::descriptor::{AsFd, BorrowedFd, RawFd};

/// Passes a handle's signal on, once each time that it is armed.
pub(super) struct Relay {
    /// A copy of its own, which it can wait on whatever becomes of the member's.
    watched: OwnedHandle,
    wait: PTP_WAIT,
    shared: Box<Signal>,
}

struct Signal {
    /// The wait is not armed, so the handle has to be asked.
    has_fired: AtomicBool,
    /// Runs on a thread of the system's.
    tell: Box<dyn Fn() + Send + Sync>,
}

impl Relay {
    pub fn new(member: BorrowedFd<'_>, tell: impl Fn() + Send + Sync + 'static) -> io::Result<Self> {
        unsafe extern "system" fn fire(_: PTP_CALLBACK_INSTANCE, signal: *mut c_void, _: PTP_WAIT, _: u32) {
            // SAFETY: a relay waits for this call before it frees the signal.
            let signal = unsafe { &*signal.cast::<Signal>() };
            signal.has_fired.store(true, SeqCst);
            (signal.tell)();
        }
        let member = member.handle()?;
        let watched = member.try_clone_to_owned()?;
        let shared = Box::new(Signal { has_fired: AtomicBool::new(true), tell: Box::new(tell) });
        // SAFETY: the signal outlives the wait.
        match unsafe { CreateThreadpoolWait(Some(fire), (&raw const *shared).cast_mut().cast(), null()) } {
            0 => Err(io::Error::last_os_error()),
            wait => Ok(Self { watched, wait, shared }),
        }
    }

    /// Waits until a signal that is being passed on has been, so that it cannot come after its listener was cleared.
    pub fn settle(&self) {
        // SAFETY: the wait is ours.
        unsafe { WaitForThreadpoolWaitCallbacks(self.wait, 0) };
    }

    /// Whether it is signalled, as far as that has been heard. If not, it is left armed.
    pub fn is_ready(&self) -> bool {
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

/// Lets a task wait for a handle, under an executor that can wait only for sockets.
pub struct AsyncHandle {
    relay: Relay,
    waker: Arc<Mutex<Waker>>,
}

impl AsyncHandle {
    /// It keeps a copy of the handle.
    pub fn new(handle: impl AsFd) -> io::Result<Self> {
        let waker = Arc::new(Mutex::new(Waker::noop().clone()));
        let to_wake = Arc::clone(&waker);
        let wake = move || to_wake.lock().unwrap_or_else(PoisonError::into_inner).wake_by_ref();
        Ok(Self { relay: Relay::new(handle.as_fd(), wake)?, waker })
    }

    /// Ends when the handle is signalled.
    pub fn readable(&mut self) -> impl Future<Output = ()> {
        std::future::poll_fn(|context| {
            self.waker.lock().unwrap_or_else(PoisonError::into_inner).clone_from(context.waker());
            if self.relay.is_ready() { Poll::Ready(()) } else { Poll::Pending }
        })
    }
}

/// A descriptor as C's `poll` and `select` take it. Here that is a socket, which is readable while a handle is signalled.
pub struct Pollable {
    relay: Mutex<Relay>,
    socket: Arc<UdpSocket>,
}

impl Pollable {
    /// It keeps a copy of the handle.
    pub fn new(handle: impl AsFd) -> io::Result<Self> {
        let socket = Arc::new(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?);
        socket.connect(socket.local_addr()?)?;
        socket.set_nonblocking(true)?;
        let to_raise = Arc::clone(&socket);
        let relay = Mutex::new(Relay::new(handle.as_fd(), move || drop(to_raise.send(&[0])))?);
        let pollable = Self { relay, socket };
        pollable.refresh();
        Ok(pollable)
    }

    /// Its number.
    pub fn raw(&self) -> RawFd {
        self.socket.as_raw_socket() as RawFd
    }

    /// Brings it up to date. Call it before each wait.
    pub fn refresh(&self) {
        let relay = self.relay.lock().unwrap_or_else(PoisonError::into_inner);
        relay.settle();
        while self.socket.recv(&mut [0]).is_ok() {}
        if relay.is_ready() {
            let _ = self.socket.send(&[0]);
        }
    }
}
