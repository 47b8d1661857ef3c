//! An endpoint's descriptor, as a task of tokio's waits on it.

use std::io;

use weftline_sys::descriptor::Waitable;

#[cfg(unix)]
pub struct Watched<'a>(tokio::io::unix::AsyncFd<Waitable<'a>>);

#[cfg(unix)]
impl<'a> Watched<'a> {
    pub fn new(descriptor: Waitable<'a>) -> io::Result<Self> {
        // SAFETY: it is borrowed for as long as it is registered.
        Ok(Self(unsafe {
            tokio::io::unix::AsyncFd::register_with_interest(descriptor, tokio::io::Interest::READABLE)
        }?))
    }

    pub async fn readable(&mut self) -> io::Result<()> {
        self.0.readable().await.map(|mut guard| guard.clear_ready())
    }
}

#[cfg(windows)]
pub struct Watched(weftline_sys::poll::AsyncHandle);

#[cfg(windows)]
impl Watched {
    pub fn new(descriptor: Waitable<'_>) -> io::Result<Self> {
        weftline_sys::poll::AsyncHandle::new(descriptor).map(Self)
    }

    pub async fn readable(&mut self) -> io::Result<()> {
        self.0.readable().await;
        // The handle may still be signalled at the next wait, and other tasks must get their turn.
        tokio::task::yield_now().await;
        Ok(())
    }
}
