//! Driving a shared endpoint from an event loop.

use weftline_sys::descriptor::Waitable;

use super::SharedEndpoint;
use crate::error::Result;

impl SharedEndpoint {
    /// A descriptor for an event loop to poll for reading. Call [`SharedEndpoint::arm`] before each
    /// sleep: from now on futures count on that, and else wait a millisecond longer.
    pub fn descriptor(&self) -> Result<Waitable<'_>> {
        self.worker().descriptor()
    }

    /// Makes progress, calls the wakers that are due, and has whatever happens next make the descriptor
    /// readable. Returns `false` if something has happened since it was last called: look for that,
    /// and call it again.
    #[must_use]
    pub fn arm(&self) -> bool {
        self.try_lock().is_some_and(|mut guard| guard.arm(false))
    }

    /// A task that drives this endpoint on the tokio runtime that it is spawned on, until the endpoint
    /// closes. Futures work without it, but each wake-up then passes through a thread of ours.
    #[cfg(feature = "tokio")]
    pub fn drive_on_tokio(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        use super::reactor::Watched;
        use crate::error::Error;

        // Not a handle, which would keep the endpoint open.
        let worker = self.0.worker().clone();
        async move {
            let failed = || Error::system("watching the endpoint's descriptor");
            let mut descriptor = Watched::new(worker.descriptor()?).map_err(failed())?;
            while let Some(armed) =
                worker.visit().filter(|guard| !guard.is_closed()).map(|mut guard| guard.arm(false))
            {
                if armed {
                    descriptor.readable().await.map_err(failed())?;
                } else {
                    tokio::task::yield_now().await;
                }
            }
            Ok(())
        }
    }
}
