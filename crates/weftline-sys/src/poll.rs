//! Waiting for descriptors to become ready. Readiness is by level.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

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

/// Whether `descriptor` is readable now.
pub fn is_readable(descriptor: impl AsFd) -> bool {
    wait_readable([descriptor.as_fd()], Some(Duration::ZERO)).unwrap_or(false)
}

/// Whether the other end of a socket has closed, whatever is left to read.
pub fn has_hung_up(socket: impl AsFd) -> bool {
    let mut watched = [PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::empty())];
    rustix::event::poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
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

/// What makes a descriptor ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Nothing: it is not in the set.
    None,
    /// Input, its end, or an error.
    Read,
    /// Those, or room to write.
    ReadWrite,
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Event;

    fn ready(set: &PollSet) -> Vec<u64> {
        let mut tokens = Vec::new();
        set.for_each_ready(|token| tokens.push(token));
        assert_eq!(is_readable(set), !tokens.is_empty());
        tokens
    }

    #[test]
    fn a_descriptor_is_reported_while_it_is_ready_for_what_was_asked() {
        let (set, event) = (PollSet::new().unwrap(), Event::new().unwrap());
        set.add(&event, 7).unwrap();
        assert_eq!(set.add(&event, 7).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(ready(&set), []);

        set.change(&event, u64::MAX, Interest::Read, Interest::ReadWrite).unwrap();
        assert_eq!(ready(&set), [u64::MAX]);

        set.change(&event, 7, Interest::ReadWrite, Interest::Read).unwrap();
        event.raise();
        assert_eq!((ready(&set), ready(&set)), (vec![7], vec![7]));

        set.remove(&event).unwrap();
        assert_eq!(ready(&set), []);
    }
}
