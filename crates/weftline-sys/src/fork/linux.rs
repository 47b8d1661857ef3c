//! On Linux, by `pthread_atfork`. The C library forgets our handlers before it unloads this code.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, Weak};

use crate::event::Event;

use super::Watcher;

/// Has `handler` run in every forked child, before `fork` returns there.
///
/// The child has one thread, so the handler must take no lock that another thread could have held.
pub fn run_in_child(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function, and is never called after its code is unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

/// A descriptor's owner. If it is a socket, a forked child finds a dead descriptor in its place.
///
/// A child that held the socket would hide the parent's death from peers on other hosts, since the kernel
/// would go on answering for it, and would keep its port bound. Close-on-exec helps only a child that execs.
#[derive(Debug)]
pub struct ParentOnly<T> {
    /// Declared first, so that the number leaves the list before the socket closes.
    _listing: Option<Listing>,
    inner: T,
}

impl<T> ParentOnly<T> {
    /// Withholds `inner` from children. It is `'static` so that leaking this leaves the socket open.
    pub fn new(inner: T) -> Self
    where
        T: AsFd + 'static,
    {
        let descriptor = inner.as_fd();
        let is_socket = rustix::net::sockopt::socket_type(descriptor).is_ok();
        Self { _listing: is_socket.then(|| Listing::new(descriptor.as_raw_fd())), inner }
    }

    /// Lets children inherit it again.
    pub fn into_inner(self) -> T {
        self.inner
    }
}

impl<T> Deref for ParentOnly<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner
    }
}

/// Has `watcher` told in every forked child, for as long as it lives.
pub fn watch(watcher: Weak<dyn Watcher>) {
    let watchers = &mut registered().watchers;
    if watchers.len() == watchers.capacity() {
        watchers.retain(|known| known.strong_count() > 0);
    }
    watchers.push(watcher);
}

/// What is done in a child.
struct Duties {
    withheld: BTreeSet<RawFd>,
    watchers: Vec<Weak<dyn Watcher>>,
}

type Locked = MutexGuard<'static, Duties>;

static DUTIES: Mutex<Duties> = Mutex::new(Duties { withheld: BTreeSet::new(), watchers: Vec::new() });

thread_local! {
    /// The lock, while this thread forks. It is never dropped, so it serves even as the thread ends.
    static HELD: Cell<ManuallyDrop<Option<Locked>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

fn duties() -> Locked {
    DUTIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The same, with the handlers in place.
fn registered() -> Locked {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handlers are safe functions, and are never called after this code is unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    duties()
}

/// A socket's place among the withheld.
#[derive(Debug)]
struct Listing(RawFd);

impl Listing {
    fn new(socket: RawFd) -> Self {
        registered().withheld.insert(socket);
        Self(socket)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        duties().withheld.remove(&self.0);
    }
}

extern "C" fn before_fork() {
    HELD.set(ManuallyDrop::new(Some(duties())));
}

fn take_lock() -> Option<Locked> {
    ManuallyDrop::into_inner(HELD.take())
}

extern "C" fn in_parent() {
    drop(take_lock());
}

extern "C" fn in_child() {
    let Some(duties) = take_lock() else { return };
    duties.watchers.iter().filter_map(Weak::upgrade).for_each(|watcher| watcher.on_fork());
    if duties.withheld.is_empty() {
        return;
    }
    // Each number stays in use, since what owns it may yet close it.
    let Ok(dead) = Event::new() else { return };
    for &socket in &duties.withheld {
        // SAFETY: the number is a socket of ours, which its owner cannot close while we hold the lock.
        unsafe { libc::dup3(dead.as_fd().as_raw_fd(), socket, libc::O_CLOEXEC) };
    }
}

#[cfg(test)]
mod tests {
    use crate::fork::Origin;
    use std::os::unix::net::UnixDatagram;

    use super::*;

    fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
        // SAFETY: the child runs only `check`, which neither allocates nor locks, and then exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: it ends the child, and runs no handler.
            unsafe { libc::_exit(i32::from(!check())) };
        }
        let mut status = -1;
        // SAFETY: it writes only `status`.
        unsafe { libc::waitpid(child, &mut status, 0) };
        status == 0
    }

    #[test]
    fn only_a_child_finds_an_origin_inherited() {
        let parent = Origin::here();
        assert!(holds_in_child(|| parent.is_inherited() && !Origin::here().is_inherited()));
        assert!(!parent.is_inherited());
    }

    #[test]
    fn a_child_gets_a_socket_only_once_it_is_no_longer_withheld() {
        let is_socket = |socket: &UnixDatagram| rustix::net::sockopt::socket_type(socket).is_ok();
        let socket = ParentOnly::new(UnixDatagram::unbound().unwrap());
        assert!(holds_in_child(|| !is_socket(&socket)));
        let socket = socket.into_inner();
        assert!(holds_in_child(|| is_socket(&socket)));
    }
}
