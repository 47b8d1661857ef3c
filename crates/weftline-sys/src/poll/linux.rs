//! On Linux.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::Interest;

/// Sleeps until one of `descriptors` is readable, and returns whether one is. It returns `false` when
/// `timeout` has passed, and sooner if the thread handles a signal.
pub fn wait_readable<const N: usize>(
    descriptors: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<bool> {
    let mut watched = descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
    // A timeout that is too long to state never ends.
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(&mut watched, timeout.as_ref()) {
        Ok(ready) => Ok(ready > 0),
        Err(Errno::INTR) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Adds `descriptor` to a program's own `epoll` set, which then reports it by level or else `by_edge`.
pub fn add_to_foreign_set(
    set: BorrowedFd<'_>,
    descriptor: impl AsFd,
    token: u64,
    by_edge: bool,
) -> io::Result<()> {
    let flags = if by_edge { EventFlags::IN | EventFlags::ET } else { EventFlags::IN };
    Ok(epoll::add(set, descriptor, EventData::new_u64(token), flags)?)
}

/// A set of descriptors, each with a token. The set is itself readable when any of them is ready.
///
/// Remove a descriptor before closing it: a forked child's copy would keep it in the set.
#[derive(Debug)]
pub struct PollSet(OwnedFd);

impl PollSet {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// Watches `descriptor` for input. If it is there already, the error is [`io::ErrorKind::AlreadyExists`].
    pub fn add(&self, descriptor: impl AsFd, token: u64) -> io::Result<()> {
        self.change(descriptor, token, Interest::None, Interest::Read)
    }

    /// Stops watching `descriptor`.
    pub fn remove(&self, descriptor: impl AsFd) -> io::Result<()> {
        self.change(descriptor, 0, Interest::Read, Interest::None)
    }

    /// Changes what makes `descriptor` ready. It makes no system call if that is no change.
    #[inline]
    pub fn change(&self, descriptor: impl AsFd, token: u64, old: Interest, new: Interest) -> io::Result<()> {
        let flags = if new == Interest::Read { EventFlags::IN } else { EventFlags::IN | EventFlags::OUT };
        match (old, new) {
            _ if old == new => {}
            (_, Interest::None) => epoll::delete(&self.0, descriptor)?,
            (Interest::None, _) => epoll::add(&self.0, descriptor, EventData::new_u64(token), flags)?,
            _ => epoll::modify(&self.0, descriptor, EventData::new_u64(token), flags)?,
        }
        Ok(())
    }

    /// Brings up to date whether the set is itself readable. Call it before waiting on one that nobody reads.
    pub fn refresh(&self) {}

    /// Calls `each` with the tokens of up to 64 ready descriptors, without blocking.
    pub fn for_each_ready(&self, mut each: impl FnMut(u64)) {
        let mut events = [const { MaybeUninit::<epoll::Event>::uninit() }; 64];
        // It can only be interrupted, and then the next call finds the same descriptors.
        if let Ok((ready, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) {
            for event in ready {
                each({ event.data }.u64());
            }
        }
    }
}

impl AsFd for PollSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor as C's `poll` and `select` take it, which here is as it is.
pub struct Pollable(RawFd);

impl Pollable {
    /// It is of use while `descriptor` is open.
    pub fn new(descriptor: impl AsFd) -> io::Result<Self> {
        Ok(Self(descriptor.as_fd().as_raw_fd()))
    }

    /// Its number.
    pub fn raw(&self) -> RawFd {
        self.0
    }

    /// Brings it up to date. Call it before each wait.
    pub fn refresh(&self) {}
}
