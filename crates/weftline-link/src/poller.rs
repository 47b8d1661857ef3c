//! The one set in which an endpoint's links watch their descriptors.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use weftline_sys::descriptor::{AsFd, BorrowedFd};

use weftline_sys::fork::ParentOnly;
use weftline_sys::poll::{Interest, PollSet};

/// A handle on the set, for one owner of descriptors: a link, or the connector.
#[derive(Clone, Debug)]
pub struct Poller {
    set: Arc<PollSet>,
    owner: u32,
}

/// A descriptor that leaves the set when dropped. Closing is not enough: a forked child keeps it there.
#[derive(Debug)]
pub struct Watched<T: AsFd> {
    inner: ParentOnly<T>,
    poller: Poller,
    token: u32,
    interest: Interest,
}

impl Poller {
    pub(crate) fn new(owner: u32) -> io::Result<Self> {
        Ok(Self { set: Arc::new(PollSet::new()?), owner })
    }

    pub(crate) fn for_owner(&self, owner: u32) -> Self {
        Self { set: self.set.clone(), owner }
    }

    /// Watches `inner`; when it is ready, its owner is told `token`. A forked child does not get a watched socket.
    pub fn watch<T: AsFd + 'static>(
        &self,
        inner: T,
        token: u32,
        interest: Interest,
    ) -> io::Result<Watched<T>> {
        let inner = ParentOnly::new(inner);
        let mut watched = Watched { inner, poller: self.clone(), token, interest: Interest::None };
        watched.set_interest(interest)?;
        Ok(watched)
    }

    /// Calls `each` with the owner and token of some ready descriptors, without blocking.
    pub(crate) fn for_each_ready(&self, mut each: impl FnMut(u32, u32)) {
        self.set.for_each_ready(|data| each((data >> 32) as u32, data as u32));
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

impl<T: AsFd> Watched<T> {
    /// What makes it ready.
    pub(crate) fn interest(&self) -> Interest {
        self.interest
    }

    /// Changes what makes it ready. Costs nothing if that is no change.
    pub(crate) fn set_interest(&mut self, interest: Interest) -> io::Result<()> {
        let data = u64::from(self.poller.owner) << 32 | u64::from(self.token);
        self.poller.set.change(&*self.inner, data, self.interest, interest)?;
        self.interest = interest;
        Ok(())
    }

    /// Takes it out of the set.
    pub fn into_inner(mut self) -> T {
        let _ = self.set_interest(Interest::None);
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again, so each field that owns something moves once.
        let (inner, _poller) = unsafe { (std::ptr::read(&this.inner), std::ptr::read(&this.poller)) };
        inner.into_inner()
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
    }
}
