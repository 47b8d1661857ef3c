//! The barest ways to move bytes between two cores. Both spin while they wait.

use std::cell::UnsafeCell;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
#[cfg(unix)]
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use super::Count;
use crate::bench::netns;

const SLOTS: u64 = 8;
const SLOT_BYTES: usize = 32 << 10;

/// One end of a two-way pipe. Each `receive` must have the length of the matching `send`.
pub trait Pipe: Send {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()>;
    fn receive(&mut self, bytes: &mut [u8]) -> io::Result<()>;
}

/// A pipelined copy: the sender fills slots while the receiver empties earlier ones.
pub struct Slots {
    outgoing: Arc<Ring>,
    incoming: Arc<Ring>,
    sent: u64,
    received: u64,
}

#[derive(Default)]
struct Ring {
    filled: Count,
    emptied: Count,
    slots: [Box<Slot>; SLOTS as usize],
}

#[repr(align(4096))]
struct Slot(UnsafeCell<[u8; SLOT_BYTES]>);

impl Default for Slot {
    fn default() -> Self {
        Self(UnsafeCell::new([0; SLOT_BYTES]))
    }
}

// SAFETY: a ring has one sender and one receiver, and its counts give each slot to one of them at a time.
unsafe impl Sync for Slot {}

impl Slots {
    pub fn pair() -> [Self; 2] {
        let (there, back) = (Arc::<Ring>::default(), Arc::<Ring>::default());
        let end = |outgoing, incoming| Self { outgoing, incoming, sent: 0, received: 0 };
        [end(there.clone(), back.clone()), end(back, there)]
    }
}

impl Pipe for Slots {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let ring = &*self.outgoing;
        for chunk in bytes.chunks(SLOT_BYTES) {
            ring.emptied.reach((self.sent + 1).saturating_sub(SLOTS));
            // SAFETY: the receiver has emptied this slot, and leaves it alone until `filled` passes it.
            let slot = unsafe { &mut *ring.slots[(self.sent % SLOTS) as usize].0.get() };
            slot[..chunk.len()].copy_from_slice(chunk);
            self.sent += 1;
            ring.filled.publish(self.sent);
        }
        Ok(())
    }

    fn receive(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        let ring = &*self.incoming;
        for chunk in bytes.chunks_mut(SLOT_BYTES) {
            ring.filled.reach(self.received + 1);
            // SAFETY: the sender has filled this slot, and leaves it alone until `emptied` passes it.
            let slot = unsafe { &*ring.slots[(self.received % SLOTS) as usize].0.get() };
            chunk.copy_from_slice(&slot[..chunk.len()]);
            self.received += 1;
            ring.emptied.publish(self.received);
        }
        Ok(())
    }
}

/// A non-blocking connection within this host.
pub struct Socket<S>(S);

#[cfg(unix)]
impl Socket<UnixStream> {
    pub fn unix_pair() -> io::Result<[Self; 2]> {
        let ends: [_; 2] = UnixStream::pair()?.into();
        ends.iter().try_for_each(|end| end.set_nonblocking(true))?;
        Ok(ends.map(Self))
    }
}

impl Socket<TcpStream> {
    /// Over loopback, unless the second end is to be in another network namespace.
    pub fn tcp_pair(namespace: Option<&Path>) -> anyhow::Result<[Self; 2]> {
        let ends = if let Some(namespace) = namespace {
            netns::connection(namespace)?
        } else {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0]
        };
        for end in &ends {
            // BBR's pacing would slow the floor, and not the link.
            weftline_sys::net::Socket::from(end.try_clone()?).replace_bbr();
            end.set_nodelay(true)?;
            end.set_nonblocking(true)?;
        }
        Ok(ends.map(Self))
    }
}

/// Calls `transfer` with the count of bytes done, until that reaches `len`.
fn spin(len: usize, mut transfer: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match transfer(done) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => done += moved,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl<S: Read + Write + Send> Pipe for Socket<S> {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        spin(bytes.len(), |done| self.0.write(&bytes[done..]))
    }

    fn receive(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        spin(bytes.len(), |done| self.0.read(&mut bytes[done..]))
    }
}
