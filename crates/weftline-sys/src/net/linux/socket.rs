//! A connection, and moving bytes over it.

use std::io;
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{RecvFlags, SendFlags};

use crate::{IoVec, IoVecMut};

/// One end of a connection: a TCP stream, or packets between two processes of one host.
#[derive(Debug)]
pub struct Socket(pub(super) socket2::Socket);

impl Socket {
    pub(in crate::net) fn inner(&self) -> io::Result<&socket2::Socket> {
        Ok(&self.0)
    }

    /// Whether the other end has closed, whatever is left to read.
    pub fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::empty())];
        rustix::event::poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Sends what the kernel has room for, and returns how much that was.
    #[inline]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(&self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    /// Sends `parts` end to end.
    #[inline]
    pub fn send_vectored<'a>(&self, parts: impl Iterator<Item = IoVec<'a>>) -> io::Result<usize> {
        // SAFETY: the message lists only bytes that may be read.
        with_message(parts, |message| unsafe {
            libc::sendmsg(self.0.as_raw_fd(), message, libc::MSG_NOSIGNAL)
        })
    }

    /// Receives what has come, and returns how much that was. Zero is the connection's end.
    #[inline]
    pub fn receive(&self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::net::recv(&self.0, bytes, RecvFlags::empty())?.0)
    }

    /// The same, filling `parts` in order.
    #[inline]
    pub fn receive_vectored<'a>(&self, parts: impl Iterator<Item = IoVecMut<'a>>) -> io::Result<usize> {
        let parts = parts.map(|part| part.0);
        // SAFETY: the message lists only bytes that may be written.
        with_message(parts, |message| unsafe { libc::recvmsg(self.0.as_raw_fd(), message, 0) })
    }

    /// Ends one direction or both. Unlike closing, this works while a forked child holds the socket too.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.shutdown(how)
    }

    /// Whether a connection that was begun has been made.
    ///
    /// # Errors
    /// Why it never will be.
    pub fn has_connected(&self) -> io::Result<bool> {
        match self.0.take_error()? {
            Some(error) => Err(error),
            None => Ok(self.0.peer_addr().is_ok()),
        }
    }
}

/// Takes over a stream, which the caller has made non-blocking.
impl From<TcpStream> for Socket {
    fn from(stream: TcpStream) -> Self {
        Self(stream.into())
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Makes a system call on a message that lists the parts that are not empty.
#[inline]
fn with_message<'a>(
    parts: impl Iterator<Item = IoVec<'a>>,
    call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> io::Result<usize> {
    let mut list = [const { MaybeUninit::<IoVec<'_>>::uninit() }; Socket::MAX_PARTS];
    let mut count = 0;
    for (slot, part) in list.iter_mut().zip(parts.filter(|part| part.len > 0)) {
        slot.write(part);
        count += 1;
    }
    // SAFETY: a `msghdr` of zeros is an empty one.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (list.as_mut_ptr().cast(), count);
    usize::try_from(call(&mut message)).map_err(|_| io::Error::last_os_error())
}
