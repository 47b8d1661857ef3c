//! An endpoint as the tests use it: the safe API, or the raw layer with a count of what is pending.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use weftline::raw::{Bytes, Completion, Location, Post, Posted, Registration};
use weftline::{Config, Endpoint, Error, Event, Fault, Filter, Header, Key, Level, Peer, Remote, Rights};

use super::buffer::Buffer;
use super::memory::Kind;

const LONGEST_NOTE_BYTES: usize = 64 << 10;

/// The tags of the benchmark's messages.
pub mod tag {
    /// Orders and other notes, outside the timed part.
    pub const NOTE: u64 = 0;
    /// The length of the next batch, and the answer to it.
    pub const BATCH: u64 = 1;
    /// What is being measured.
    pub const DATA: u64 = 2;
    /// The end of a window.
    pub const WINDOW: u64 = 3;
    /// This and all above are free for a test's own use.
    pub const FREE: u64 = 4;
}

/// Every [`Buffer`] comes from here, and is kept until no operation can touch it. That is why posting is safe.
pub struct Wire {
    // Dropped first: after a failure, operations on the buffers may still be pending.
    pub endpoint: Endpoint,
    pub config: Config,
    buffers: Vec<Buffer>,
    registered: Vec<Key>,
    pending: usize,
    /// Whether the calls that are not named `post_` use the raw layer too.
    pub raw: bool,
    /// Wait in the library, which may sleep, and not by polling.
    pub blocking: bool,
}

#[inline(always)]
pub fn whole(buffer: &Buffer) -> [Bytes; 1] {
    [Bytes::new(buffer.start(), buffer.len())]
}

#[inline(always)]
fn location(buffer: &Buffer) -> Location {
    if buffer.on_host() { Location::Host } else { Location::Device }
}

#[inline(always)]
fn post_at(location: Location) -> Post {
    let mut post = Post::new(0);
    post.location = location;
    post
}

impl Wire {
    pub fn open(config: &Config) -> Result<Self> {
        let endpoint = Endpoint::with_config(config.clone())?;
        Ok(Self {
            endpoint,
            config: config.clone(),
            buffers: Vec::new(),
            registered: Vec::new(),
            pending: 0,
            raw: false,
            blocking: false,
        })
    }

    pub fn close(self) -> Result<()> {
        Ok(self.endpoint.close()?)
    }

    pub fn address(&self) -> String {
        self.endpoint.address().to_string()
    }

    pub fn peer(&mut self, address: &str) -> Result<Peer> {
        Ok(self.endpoint.peer(&address.parse()?))
    }

    pub fn tell(&mut self, peer: Peer, note: &impl Serialize) -> Result<()> {
        Ok(self.endpoint.send(peer, tag::NOTE, &serde_json::to_vec(note)?)?)
    }

    /// Sleeps until a note comes from this peer, or from any.
    pub fn hear<T: DeserializeOwned>(&mut self, from: Option<Peer>) -> Result<(Peer, T)> {
        let any = Filter::tag(tag::NOTE);
        let (envelope, note) =
            self.endpoint.recv_vec(from.map_or(any, |peer| any.peer(peer)), LONGEST_NOTE_BYTES)?;
        Ok((envelope.peer, serde_json::from_slice(&note).context("the peer is not `weftline bench`")?))
    }

    pub fn buffer(&mut self, kind: Kind, len: usize) -> Result<Buffer> {
        let buffer = kind.allocate(&mut self.endpoint, len)?;
        self.buffers.push(buffer.clone());
        Ok(buffer)
    }

    /// Opens a buffer to peers.
    pub fn expose(&mut self, buffer: &Buffer) -> Result<Key> {
        if let Some(key) = buffer.key() {
            return Ok(key);
        }
        let mut registration = Registration::new(Rights::ALL);
        registration.location = location(buffer);
        // SAFETY: the buffer is kept until its key has been revoked or the endpoint has closed.
        let key = unsafe { self.endpoint.raw().register(whole(buffer)[0], registration) }?;
        self.registered.push(key);
        Ok(key)
    }

    /// Frees the buffers of a test that has ended.
    pub fn release_buffers(&mut self) -> Result<()> {
        self.finish()?;
        self.registered.drain(..).for_each(|key| self.endpoint.raw().revoke(key));
        self.buffers.clear();
        Ok(())
    }

    #[inline(always)]
    pub fn post_send(&mut self, to: Peer, tag: u64, buffer: &Buffer) -> Result<()> {
        self.post_send_parts(to, tag, &whole(buffer), location(buffer))
    }

    #[inline(always)]
    fn post_send_parts(&mut self, to: Peer, tag: u64, parts: &[Bytes], location: Location) -> Result<()> {
        // SAFETY: see the type.
        let posted = unsafe { self.endpoint.raw().send(to, Header::tag(tag), parts, post_at(location)) };
        self.count(Some(to), posted)
    }

    #[inline(always)]
    pub fn post_receive(&mut self, from: Peer, tag: u64, buffer: &Buffer) -> Result<()> {
        self.post_receive_parts(from, tag, &whole(buffer), location(buffer))
    }

    #[inline(always)]
    fn post_receive_parts(
        &mut self,
        from: Peer,
        tag: u64,
        parts: &[Bytes],
        location: Location,
    ) -> Result<()> {
        // SAFETY: see the type.
        let posted =
            unsafe { self.endpoint.raw().recv(Filter::tag(tag).peer(from), parts, post_at(location)) };
        self.count(Some(from), posted.map(Posted::Pending))
    }

    /// Posts a put, as [`weftline::raw::Raw::put`] does.
    ///
    /// # Safety
    /// The parts lie inside the buffer.
    #[inline(always)]
    pub unsafe fn post_put_parts(
        &mut self,
        to: Remote,
        pieces: Option<&[[u64; 2]]>,
        (buffer, parts): (&Buffer, &[Bytes]),
        notify: Option<u64>,
        level: Level,
    ) -> Result<()> {
        let mut post = post_at(location(buffer));
        post.level = level;
        // SAFETY: see the type.
        let posted = unsafe { self.endpoint.raw().put(to, pieces, parts, notify, post) };
        self.count(None, posted)
    }

    #[inline(always)]
    pub fn post_put(&mut self, to: Remote, buffer: &Buffer, notify: Option<u64>, level: Level) -> Result<()> {
        // SAFETY: the one part is a buffer.
        unsafe { self.post_put_parts(to, None, (buffer, &whole(buffer)), notify, level) }
    }

    /// The safe call blocks, and the raw one leaves the put for [`Wire::finish`]. So with the next two.
    #[inline(always)]
    pub fn put(&mut self, to: Remote, buffer: &Buffer, notify: Option<u64>) -> Result<()> {
        if self.raw {
            return self.post_put(to, buffer, notify, Level::Buffered);
        }
        Ok(buffer.with_bytes(|bytes| match notify {
            Some(data) => self.endpoint.put_notify(to, bytes, data),
            None => self.endpoint.put(to, bytes),
        })??)
    }

    #[inline(always)]
    pub fn get(&mut self, from: Remote, buffer: &Buffer) -> Result<()> {
        if !self.raw {
            return Ok(buffer.with_bytes(|room| self.endpoint.get(from, room))??);
        }
        // SAFETY: see the type.
        let posted =
            unsafe { self.endpoint.raw().get(from, None, &whole(buffer), post_at(location(buffer))) };
        self.count(None, posted)
    }

    pub fn flush(&mut self, peer: Peer) -> Result<()> {
        if !self.raw {
            return Ok(self.endpoint.flush(peer)?);
        }
        let posted = self.endpoint.raw().flush(peer, Post::new(0));
        self.count(Some(peer), posted)
    }

    /// Sends, and waits for all that is pending. So do the next three.
    #[inline(always)]
    pub fn send(&mut self, to: Peer, tag: u64, buffer: &Buffer) -> Result<()> {
        if self.raw {
            self.post_send(to, tag, buffer)?;
        } else {
            buffer.with_bytes(
                #[inline(always)]
                |bytes| self.endpoint.send(to, tag, bytes),
            )??;
        }
        self.finish()
    }

    #[inline(always)]
    pub fn receive(&mut self, from: Peer, tag: u64, buffer: &Buffer) -> Result<()> {
        if self.raw {
            self.post_receive(from, tag, buffer)?;
        } else {
            buffer.with_bytes(
                #[inline(always)]
                |room| self.endpoint.recv(Filter::tag(tag).peer(from), room),
            )??;
        }
        self.finish()
    }

    /// Sends an empty message.
    #[inline]
    pub fn signal(&mut self, to: Peer, tag: u64) -> Result<()> {
        if self.raw {
            self.post_send_parts(to, tag, &[Bytes::new(std::ptr::dangling(), 0)], Location::Host)?;
        } else {
            self.endpoint.send(to, tag, &[])?;
        }
        self.finish()
    }

    #[inline]
    pub fn await_signal(&mut self, from: Peer, tag: u64) -> Result<()> {
        if self.raw {
            self.post_receive_parts(from, tag, &[Bytes::new(std::ptr::dangling(), 0)], Location::Host)?;
        } else {
            self.endpoint.recv(Filter::tag(tag).peer(from), &mut [])?;
        }
        self.finish()
    }

    #[inline(always)]
    pub fn finish(&mut self) -> Result<()> {
        if self.pending > 0 { self.wait_for_all() } else { Ok(()) }
    }

    /// Has one copy, as the library's poll is inlined into it.
    #[inline(never)]
    fn wait_for_all(&mut self) -> Result<()> {
        while self.pending > 0 {
            let mut raw = self.endpoint.raw();
            let completion = if self.blocking { raw.wait(None) } else { raw.poll() };
            self.note(completion)?;
        }
        Ok(())
    }

    /// Whether nothing is pending. It neither waits nor makes progress.
    pub fn is_finished(&mut self) -> Result<bool> {
        let completion = self.endpoint.raw().take();
        self.note(completion)?;
        Ok(self.pending == 0)
    }

    /// Waits for a put with a notification, and returns its data.
    #[inline]
    pub fn await_notification(&mut self, from: Peer) -> Result<u64> {
        loop {
            let notification = if self.blocking {
                self.endpoint.set_timeout(Some(Duration::from_millis(100)));
                let waited = self.endpoint.notification();
                self.endpoint.set_timeout(None);
                if let Err(Error::TimedOut) = waited { None } else { Some(waited?) }
            } else {
                (0..10_000).find_map(|_| self.endpoint.try_notification())
            };
            if let Some(notification) = notification {
                return Ok(notification.data);
            }
            // No operation of ours is pending, so none would fail if the peer died.
            if matches!(self.endpoint.next_event(), Some(Event::Gone { peer, .. }) if peer == from) {
                return Err(self.explain(Some(from), Fault::PeerFailed));
            }
        }
    }

    #[inline(always)]
    fn count(&mut self, peer: Option<Peer>, posted: Result<Posted, Fault>) -> Result<()> {
        match posted {
            Ok(Posted::Done) => {}
            Ok(Posted::Pending(_)) => self.pending += 1,
            Ok(Posted::Busy) => bail!("an operation that was not injected found the endpoint busy"),
            Err(fault) => return Err(self.explain(peer, fault)),
        }
        Ok(())
    }

    #[inline(always)]
    fn note(&mut self, completion: Option<Completion>) -> Result<()> {
        let Some(Completion { peer, fault, .. }) = completion else { return Ok(()) };
        self.pending -= 1;
        fault.map_or(Ok(()), |fault| Err(self.explain(peer, fault)))
    }

    #[cold]
    fn explain(&mut self, peer: Option<Peer>, fault: Fault) -> anyhow::Error {
        self.endpoint.raw().explain(peer, fault).into()
    }
}
