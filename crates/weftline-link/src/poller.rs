//! The one `epoll` set in which an endpoint's links watch their descriptors.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};

/// A handle on the set, for one owner of descriptors: a link, or the connector.
#[derive(Clone, Debug)]
pub struct Poller {
    epoll: Arc<OwnedFd>,
    owner: u32,
}

/// What makes a descriptor ready. Readiness is by level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Nothing: it leaves the set.
    None,
    /// Input, its end, or an error.
    Read,
    /// Those, or room to write.
    ReadWrite,
}

/// A descriptor that leaves the set when dropped. Closing is not enough: a forked child keeps it there.
#[derive(Debug)]
pub struct Watched<T: AsFd> {
    inner: T,
    poller: Poller,
    token: u32,
    interest: Interest,
}

impl Poller {
    pub(crate) fn new(owner: u32) -> io::Result<Self> {
        Ok(Self { epoll: Arc::new(epoll::create(CreateFlags::CLOEXEC)?), owner })
    }

    pub(crate) fn for_owner(&self, owner: u32) -> Self {
        Self { epoll: self.epoll.clone(), owner }
    }

    /// Watches `inner`; when it is ready, its owner is told `token`.
    pub fn watch<T: AsFd>(&self, inner: T, token: u32, interest: Interest) -> io::Result<Watched<T>> {
        crate::fork::withhold(inner.as_fd());
        let mut watched = Watched { inner, poller: self.clone(), token, interest: Interest::None };
        watched.set_interest(interest)?;
        Ok(watched)
    }

    /// Calls `each` with the owner and token of some ready descriptors, without blocking.
    pub(crate) fn for_each_ready(&self, mut each: impl FnMut(u32, u32)) {
        let mut events = [const { std::mem::MaybeUninit::<Event>::uninit() }; 64];
        // It can only be interrupted, and then the next call finds the same descriptors.
        if let Ok((ready, _)) = epoll::wait(&*self.epoll, &mut events, Some(&Timespec::default())) {
            for data in ready.iter().map(|event| { event.data }.u64()) {
                each((data >> 32) as u32, data as u32);
            }
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl<T: AsFd> Watched<T> {
    /// What makes it ready.
    pub(crate) fn interest(&self) -> Interest {
        self.interest
    }

    /// Changes what makes it ready. Costs nothing if that is no change.
    pub(crate) fn set_interest(&mut self, interest: Interest) -> io::Result<()> {
        let (set, data) = (&*self.poller.epoll, u64::from(self.poller.owner) << 32 | u64::from(self.token));
        let flags =
            if interest == Interest::Read { EventFlags::IN } else { EventFlags::IN | EventFlags::OUT };
        match (self.interest, interest) {
            (old, new) if old == new => {}
            (_, Interest::None) => epoll::delete(set, &self.inner)?,
            (Interest::None, _) => epoll::add(set, &self.inner, EventData::new_u64(data), flags)?,
            _ => epoll::modify(set, &self.inner, EventData::new_u64(data), flags)?,
        }
        self.interest = interest;
        Ok(())
    }

    /// Takes it out of the set.
    pub fn into_inner(mut self) -> T {
        let _ = self.set_interest(Interest::None);
        crate::fork::release(self.inner.as_fd());
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again, so each field that owns something moves once.
        let (inner, _poller) = unsafe { (std::ptr::read(&this.inner), std::ptr::read(&this.poller)) };
        inner
    }
}

impl<T: AsFd> Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        let _ = self.set_interest(Interest::None);
        crate::fork::release(self.inner.as_fd());
    }
}
