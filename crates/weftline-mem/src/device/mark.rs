//! Points in streams, and the events behind them.
//!
//! A point in one of the program's streams can be shown to another process, which then sees for itself when the stream
//! has got there. It asks, and queues no wait, since a queued wait cannot be taken back when a transfer is given up.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::calls::finished;
use super::context::{Context, Inside};
use super::driver::{ERROR_CAPTURE_IMPLICIT, EVENT_DISABLE_TIMING, IpcHandle, Stream};
use super::{DeviceError, Result, lock};

/// Drivers have only some thousands. Past this many in one context, a sender waits for its stream itself.
const MOST_SHARED: usize = 1000;

/// Our shared events by handle, since a process cannot open its own.
static OURS: Mutex<BTreeMap<[u8; 64], (&'static Context, usize)>> = Mutex::new(BTreeMap::new());

enum Kind {
    Private,
    Shared(IpcHandle),
    /// Another process's.
    Opened,
    /// That of another mark in this process.
    Borrowed,
}

/// A point in a stream.
pub struct Mark {
    context: &'static Context,
    event: usize,
    kind: Kind,
}

impl Mark {
    pub(super) fn private(context: &'static Context, _: &Inside) -> Result<Self> {
        let mut event = lock(&context.events).private.pop().unwrap_or(0);
        if event == 0 {
            // SAFETY: `event` is ours to write.
            unsafe { context.driver.shared.event_create(&mut event, EVENT_DISABLE_TIMING)? };
        }
        Ok(Self { context, event, kind: Kind::Private })
    }

    /// One that has a handle, if the driver gives one.
    pub(super) fn shared(context: &'static Context, inside: &Inside) -> Result<Self> {
        let mut events = lock(&context.events);
        if events.shared.is_empty() && events.shared_made < MOST_SHARED {
            match context.driver.specific.shared_events().map(|it| it.create(&context.driver.shared)) {
                Some(Ok((event, handle))) => {
                    lock(&OURS).insert(handle.0, (context, event));
                    events.shared.push((event, handle));
                    events.shared_made += 1;
                }
                Some(Err(error)) => {
                    weftline_trace::log_later!(INFO, "GPU events cannot be shared with peers: {error}");
                    events.shared_made = MOST_SHARED;
                }
                None => {}
            }
        }
        let spare = events.shared.pop();
        drop(events);
        match spare {
            Some((event, handle)) => Ok(Self { context, event, kind: Kind::Shared(handle) }),
            None => Self::private(context, inside),
        }
    }

    /// Puts it at the end of the work now queued on a stream of its context, which has been entered.
    pub(super) fn record(self, stream: usize) -> Result<Self> {
        // SAFETY: both belong to this context.
        unsafe { self.context.driver.shared.event_record(self.event, stream)? };
        Ok(self)
    }

    /// What [`Mark::open`] takes. It means this point until this is dropped.
    pub(super) fn handle(&self) -> Option<IpcHandle> {
        if let Kind::Shared(handle) = self.kind { Some(handle) } else { None }
    }

    /// A peer's, unless it cannot be reached from here.
    pub(super) fn open(context: &'static Context, handle: IpcHandle) -> Option<Self> {
        if let Some(&(context, event)) = lock(&OURS).get(&handle.0) {
            return Some(Self { context, event, kind: Kind::Borrowed });
        }
        let (_inside, events) = (context.enter().ok()?, context.driver.specific.shared_events()?);
        let event = events.open(handle).inspect_err(|error| {
            weftline_trace::log_later!(
                INFO,
                "a peer's GPU event cannot be opened, so its memory will be staged: {error}"
            )
        });
        Some(Self { context, event: event.ok()?, kind: Kind::Opened })
    }

    pub(super) fn is_a_peers(&self) -> bool {
        matches!(self.kind, Kind::Opened | Kind::Borrowed)
    }

    /// Whether the stream has got this far.
    ///
    /// # Errors
    /// The driver has failed.
    pub fn is_passed(&self) -> Result<bool> {
        let _inside = self.context.enter()?;
        // SAFETY: the event is open in this context.
        finished(unsafe { self.context.driver.shared.event_query(self.event) })
    }

    pub(super) fn wait(&self) -> Result<()> {
        let _inside = self.context.enter()?;
        // SAFETY: the event is open in this context.
        Ok(unsafe { self.context.driver.shared.event_wait(self.event) }?)
    }
}

impl Context {
    /// The end of the work now queued on one of the program's streams, unless it is idle.
    pub(super) fn mark_if_busy(&'static self, Stream(stream): Stream) -> Result<Option<Mark>> {
        let inside = self.enter()?;
        if self.is_captured(stream, &inside)? {
            return Err(DeviceError::Captured);
        }
        // SAFETY: `Stream`'s constructor vouches for it.
        let idle = finished(unsafe { self.driver.shared.stream_query(stream) })?;
        if idle { Ok(None) } else { Mark::shared(self, &inside)?.record(stream).map(Some) }
    }

    /// Whether `stream`, or one that it waits for, is being captured. Any other question about it would
    /// then spoil the graph, in every mode.
    fn is_captured(&self, stream: usize, _: &Inside) -> Result<bool> {
        let mut status = 0;
        // SAFETY: `status` is ours to write, and `Stream`'s constructor vouches for the stream.
        match unsafe { self.driver.shared.stream_capture(stream, &mut status) }.map_err(DeviceError::from) {
            Ok(()) => Ok(status != 0),
            Err(DeviceError::Driver { code: ERROR_CAPTURE_IMPLICIT, .. }) => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// The end of the work now queued on one of our own streams.
    pub(super) fn mark(&'static self, stream: usize, inside: &Inside) -> Result<Mark> {
        Mark::private(self, inside)?.record(stream)
    }
}

impl std::fmt::Debug for Mark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} event {:#x}", self.context.driver.vendor, self.event)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let Self { context, event, .. } = *self;
        match self.kind {
            Kind::Private => lock(&context.events).private.push(event),
            Kind::Shared(handle) => lock(&context.events).shared.push((event, handle)),
            Kind::Opened => {
                if let (Ok(_inside), Some(events)) =
                    (context.enter(), context.driver.specific.shared_events())
                {
                    // SAFETY: it came from `open`, and nothing else has it.
                    unsafe { events.destroy(event) };
                }
            }
            Kind::Borrowed => {}
        }
    }
}
