//! Keeps a forked child from holding its parent's sockets open.
//!
//! A child that does would hide the parent's death from peers on other hosts, since the kernel would
//! go on answering for it, and would keep its ports bound. Close-on-exec helps only a child that execs.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type Locked = MutexGuard<'static, BTreeSet<RawFd>>;

static LISTED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The lock, while this thread forks. It is never dropped, so it serves even as the thread ends.
    static HELD: Cell<std::mem::ManuallyDrop<Option<Locked>>> = const { Cell::new(std::mem::ManuallyDrop::new(None)) };
}

fn listed() -> Locked {
    LISTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// If `descriptor` is a socket, children will find a dead descriptor in its place.
pub(crate) fn withhold(descriptor: BorrowedFd<'_>) {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the C library forgets the handlers before it unloads this code.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
    if rustix::net::sockopt::socket_type(descriptor).is_ok() {
        listed().insert(descriptor.as_raw_fd());
    }
}

/// Undoes [`withhold`]. It must come before the descriptor is closed.
pub(crate) fn release(descriptor: BorrowedFd<'_>) {
    listed().remove(&descriptor.as_raw_fd());
}

extern "C" fn before() {
    HELD.set(std::mem::ManuallyDrop::new(Some(listed())));
}

fn take_lock() -> Option<Locked> {
    std::mem::ManuallyDrop::into_inner(HELD.take())
}

extern "C" fn in_parent() {
    drop(take_lock());
}

extern "C" fn in_child() {
    let Some(sockets) = take_lock().filter(|sockets| !sockets.is_empty()) else { return };
    // Each number stays in use, since what owns it may yet close it.
    let Ok(dead) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) else { return };
    for &socket in sockets.iter() {
        // SAFETY: the number is a socket of ours, which its owner cannot close while we hold the lock.
        unsafe { libc::dup3(dead.as_raw_fd(), socket, libc::O_CLOEXEC) };
    }
}
