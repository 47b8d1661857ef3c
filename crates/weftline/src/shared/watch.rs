//! Waiting for something that has no buffer: a connection, a request, a notification.

use std::net::ToSocketAddrs;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use weftline_proto::{Engine, Envelope, Notification, PathChange, Peer};

use super::{SharedEndpoint, check_context, waiting};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::finished::spent;
use crate::header::{Claim, Filter};
use crate::listen::Listener;
use crate::traced::end;
use crate::worker::{Core, Finder, State, Topic};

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
        let look = move |state: &mut State| {
            if state.core.is_closed() { Some(Err(Error::Closed)) } else { look(state) }
        };
        Self { topic, look: Box::new(look), waker: None, endpoint: endpoint.clone() }
    }

    pub(crate) fn failed(endpoint: &SharedEndpoint, error: Error) -> Self {
        let mut error = Some(error);
        Self::new(endpoint, Topic::News, move |_| Some(Err(error.take().unwrap_or_else(spent))))
    }
}

impl<T> Future for Watch<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Self { topic, look, waker, endpoint } = self.get_mut();
        let found = endpoint.lock()?.poll(*topic, context, look);
        *waker = found.is_none().then(|| context.waker().clone());
        found.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Watch<T> {
    fn drop(&mut self) {
        if let Some(waker) = &self.waker
            && let Some(mut guard) = self.endpoint.try_lock()
        {
            guard.remove_task(self.topic, waker);
        }
    }
}

impl<T> Wait for Watch<T> {
    fn wait_for(&mut self, timeout: Duration) -> Option<Result<T>> {
        let call = self.endpoint.worker().enter_call(waiting(limit(timeout)), [0; 2]);
        let found = match self.endpoint.lock() {
            Ok(mut guard) => guard.wait(self.topic, limit(timeout), &mut self.look),
            Err(error) => Some(Err(error)),
        };
        end(call, found.is_some());
        found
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
        mut look: impl FnMut(&mut Core) -> Option<Result<T>> + Send + Sync + 'static,
    ) -> Watch<T> {
        Watch::new(self, Topic::News, move |state| {
            let found = look(&mut state.core);
            // Looking may have freed a peer's credit.
            if !state.core.engine.is_calm() {
                state.core.disturb();
            }
            found
        })
    }

    fn watch_for_message<T: 'static>(&self, filter: Filter, find: Finder<T>) -> Watch<T> {
        if let Err(error) = check_context(filter.context) {
            return Watch::failed(self, error);
        }
        if let Some(peer) = filter.source {
            // A failure shows at the first look.
            let _ = self.view().raw().connect(peer);
        }
        self.watch(move |core| core.look_for_message(filter, find))
    }

    /// See [`Endpoint::probe`](crate::Endpoint::probe). Another thread may receive the message first.
    pub fn probe(&self, filter: impl Into<Filter>) -> Watch<Envelope> {
        self.watch_for_message(filter.into(), Engine::probe)
    }

    /// See [`Endpoint::claim`](crate::Endpoint::claim).
    pub fn claim(&self, filter: impl Into<Filter>) -> Watch<Claim> {
        self.watch_for_message(filter.into(), |engine, links, context, pattern| {
            Ok(engine.claim(links, context, pattern)?.map(|(id, envelope)| Claim { id, envelope }))
        })
    }

    /// See [`Endpoint::notification`](crate::Endpoint::notification).
    pub fn notification(&self) -> Watch<Notification> {
        self.notification_from(None, None)
    }

    /// See [`Endpoint::notification_from`](crate::Endpoint::notification_from).
    pub fn notification_from(&self, source: Option<Peer>, data: Option<u64>) -> Watch<Notification> {
        self.watch(move |core| core.look_for_notification(source, data))
    }

    /// The next of [`Endpoint::next_event`](crate::Endpoint::next_event).
    pub fn event(&self) -> Watch<Event> {
        self.watch(|core| Event::next(&mut core.engine).map(Ok))
    }

    /// The next of [`Endpoint::next_path_change`](crate::Endpoint::next_path_change).
    pub fn path_change(&self) -> Watch<PathChange> {
        self.watch(|core| core.engine.next_path_change().map(Ok))
    }

    /// See [`Endpoint::accept`](crate::Endpoint::accept). It fails if the listener is dropped.
    pub fn accept(&self, listener: &Listener) -> Watch<Peer> {
        let (owned, number) = (self.view().check_owner(&listener.endpoint), listener.number);
        match owned {
            Ok(()) => self.watch(move |core| core.next_arrival(number)),
            Err(error) => Watch::failed(self, error),
        }
    }

    /// See [`Endpoint::connect`](crate::Endpoint::connect). Looking up a host's name blocks this call.
    pub fn connect(&self, to: impl ToSocketAddrs, key: Option<&[u8]>) -> Watch<Peer> {
        self.connect_within(to, key, None)
    }

    /// The same. With a `timeout` it ends by then, and meanwhile waits for a server that is not up yet.
    pub fn connect_within(
        &self,
        to: impl ToSocketAddrs,
        key: Option<&[u8]>,
        timeout: Option<Duration>,
    ) -> Watch<Peer> {
        match self.view().start_connect_within(to, key, timeout) {
            Ok(mut connecting) => self.watch(move |core| connecting.advance(core)),
            Err(error) => Watch::failed(self, error),
        }
    }
}
