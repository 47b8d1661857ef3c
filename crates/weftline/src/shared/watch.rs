//! Waiting for something that has no buffer: a connection, a request, a notification.

use std::net::ToSocketAddrs;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::state::Timer;
use super::{SharedEndpoint, State, Topic};
use crate::runtime::Core;
use crate::{Claim, Endpoint, Envelope, Error, Event, Filter, Listener, Notification, Peer, Result};

/// A future that a thread can wait for too. The thread then makes the progress itself.
pub trait Wait: Future + Unpin {
    /// Waits for at most `timeout`, which may be zero. After `None` it is still going on.
    fn wait_for(&mut self, timeout: Duration) -> Option<Self::Output>;

    /// Waits for as long as it takes.
    fn wait(mut self) -> Self::Output
    where
        Self: Sized,
    {
        self.wait_for(Duration::MAX).expect("that time never runs out")
    }
}

/// The timeout of [`Wait::wait_for`], without a look at the clock if it is endless.
#[inline(always)]
pub(crate) fn limit(timeout: Duration) -> Option<Duration> {
    (timeout != Duration::MAX).then_some(timeout)
}

type Look<T> = dyn FnMut(&mut State) -> Option<Result<T>> + Send + Sync;

/// Waits for something to come. It takes that only as it returns it, so dropping it loses nothing.
#[must_use = "it does nothing unless it is awaited or waited for"]
pub struct Watch<T> {
    topic: Topic,
    look: Box<Look<T>>,
    /// The waker that it has left with the endpoint.
    waker: Option<Waker>,
    endpoint: SharedEndpoint,
}

impl<T> Watch<T> {
    pub(crate) fn new(
        endpoint: &SharedEndpoint,
        topic: Topic,
        mut look: impl FnMut(&mut State) -> Option<Result<T>> + Send + Sync + 'static,
    ) -> Self {
        let look = move |state: &mut State| if state.closed { Some(Err(Error::Closed)) } else { look(state) };
        Self { topic, look: Box::new(look), waker: None, endpoint: endpoint.clone() }
    }

    pub(crate) fn failed(endpoint: &SharedEndpoint, error: Error) -> Self {
        let mut error = Some(error);
        Self::new(endpoint, Topic::News, move |_| Some(Err(error.take().unwrap_or_else(spent))))
    }
}

/// What a future gives if it is polled after its end.
pub(crate) fn spent() -> Error {
    Error::Invalid("this operation's outcome has been taken already".into())
}

impl<T> Future for Watch<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Self { topic, look, waker, endpoint } = self.get_mut();
        let found = endpoint.lock().poll(*topic, context, look);
        *waker = found.is_none().then(|| context.waker().clone());
        found.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Watch<T> {
    fn drop(&mut self) {
        if let Some(waker) = &self.waker
            && let Some(mut state) = self.endpoint.hub().lock_unless_inherited()
        {
            state.seat.withdraw(self.topic, waker);
        }
    }
}

impl<T> Wait for Watch<T> {
    fn wait_for(&mut self, timeout: Duration) -> Option<Result<T>> {
        self.endpoint.lock().wait(self.topic, limit(timeout), &mut self.look)
    }
}

impl<T> std::fmt::Debug for Watch<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "watch for {:?}", self.topic)
    }
}

impl SharedEndpoint {
    fn watch<T>(
        &self,
        mut look: impl FnMut(&mut Endpoint) -> Result<Option<T>> + Send + Sync + 'static,
    ) -> Watch<T> {
        Watch::new(self, Topic::News, move |state| {
            let found = look(&mut state.endpoint);
            // Looking may have connected to a peer, or freed its credit.
            if !state.endpoint.runtime.enter().engine.is_calm() {
                state.seat.disturb();
            }
            found.transpose()
        })
    }

    fn watch_for_message<T: 'static>(&self, filter: Filter, find: crate::message::Finder<T>) -> Watch<T> {
        if let Err(error) = super::pending::check_space(filter.space) {
            return Watch::failed(self, error);
        }
        if let Some(peer) = filter.source {
            self.lock().with(|endpoint| {
                let Core { engine, links, .. } = &mut *endpoint.runtime.enter();
                // A failure shows at the first look.
                let _ = engine.connect(links, peer);
            });
        }
        self.watch(move |endpoint| {
            let Core { engine, links, .. } = &mut *endpoint.runtime.enter();
            let found = find(engine, links, filter.space, filter.pattern());
            found.map_err(|fault| Error::of_fault(engine, filter.source, fault))
        })
    }

    /// See [`Endpoint::probe`]. Another thread may receive the message first.
    pub fn probe(&self, filter: impl Into<Filter>) -> Watch<Envelope> {
        self.watch_for_message(filter.into(), weftline_proto::Engine::probe)
    }

    /// See [`Endpoint::claim`].
    pub fn claim(&self, filter: impl Into<Filter>) -> Watch<Claim> {
        self.watch_for_message(filter.into(), |engine, links, space, pattern| {
            Ok(engine.claim(links, space, pattern)?.map(|(id, envelope)| Claim { id, envelope }))
        })
    }

    /// See [`Endpoint::notification`].
    pub fn notification(&self) -> Watch<Notification> {
        self.watch(|endpoint| Ok(endpoint.runtime.enter().engine.next_notification()))
    }

    /// The next of [`Endpoint::next_event`].
    pub fn event(&self) -> Watch<Event> {
        self.watch(|endpoint| Ok(endpoint.next_event()))
    }

    /// The next of [`Endpoint::next_path_change`].
    pub fn path_change(&self) -> Watch<crate::PathChange> {
        self.watch(|endpoint| Ok(endpoint.next_path_change()))
    }

    /// See [`Endpoint::accept`]. It fails if the listener is dropped.
    pub fn accept(&self, listener: &Listener) -> Watch<Peer> {
        let (owned, number) = (self.lock().endpoint.check_owner(&listener.endpoint), listener.number);
        match owned {
            Ok(()) => self.watch(move |endpoint| endpoint.runtime.enter().next_arrival(number).transpose()),
            Err(error) => Watch::failed(self, error),
        }
    }

    /// See [`Endpoint::connect`]. Looking up a host's name blocks this call.
    pub fn connect(&self, to: impl ToSocketAddrs, key: Option<&[u8]>) -> Watch<Peer> {
        let started = crate::listen::resolve(to).and_then(|to| {
            let mut state = self.lock();
            let connecting = state.open()?.start_connect(&to[..], key)?;
            connecting.deadline.into_iter().for_each(|deadline| state.set_timer(deadline, Timer::News));
            state.seat.disturb();
            Ok(connecting)
        });
        match started {
            Ok(mut connecting) => Watch::new(self, Topic::News, move |state| {
                state.seat.disturb();
                connecting.advance(&mut state.endpoint.runtime.enter())
            }),
            Err(error) => Watch::failed(self, error),
        }
    }
}
