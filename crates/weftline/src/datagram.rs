//! Plain datagrams, for programs that would rather lose a message than wait for it.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};
use weftline_sys::descriptor::{AsFd, BorrowedFd};

use weftline_sys::{net, poll};

/// What we ask for, so that a burst survives a busy receiver. The kernel may grant less.
const BUFFER_BYTES: usize = 4 << 20;

/// A socket for unreliable messages. Each arrives whole or not at all, in any order, perhaps twice.
///
/// A message is one UDP datagram with nothing added, so the other end may be any UDP program. For
/// the same reason nothing checks who sent it.
///
/// ```
/// # fn main() -> std::io::Result<()> {
/// use std::time::Duration;
/// use weftline::DatagramSocket;
///
/// let (a, b) = (DatagramSocket::bind("127.0.0.1:0")?, DatagramSocket::bind("127.0.0.1:0")?);
/// a.send_to(b"hello", b.local_addr()?)?;
/// let mut buffer = [0; 64];
/// let arrival = b.receive(&mut buffer, Duration::from_secs(60))?.expect("loopback loses nothing");
/// assert_eq!(&buffer[..arrival.len], b"hello");
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct DatagramSocket(net::DatagramSocket);

/// A datagram that has been received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Datagram {
    /// Where it claims to come from.
    pub from: SocketAddr,
    /// How many bytes were stored.
    pub len: usize,
    /// How long it was. What did not fit the buffer is lost.
    pub full_len: usize,
}

impl DatagramSocket {
    /// The longest message. One longer than the path's MTU travels in fragments, and is lost if any is.
    pub const MAX_BYTES: usize = 65_507;

    /// Opens a socket at `address`. With port 0 the kernel chooses one.
    ///
    /// # Errors
    /// The address is taken, or is not one of this host's.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        net::DatagramSocket::bind(address, BUFFER_BYTES).map(Self)
    }

    /// The address that it is bound to.
    ///
    /// # Errors
    /// The kernel would not say.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Sends one message, without blocking.
    ///
    /// # Errors
    /// [`ErrorKind::WouldBlock`] if the kernel's queue is full; [`ErrorKind::InvalidInput`] if the
    /// message is longer than [`Self::MAX_BYTES`]; or there is no route to `to`.
    pub fn send_to(&self, message: &[u8], to: SocketAddr) -> io::Result<()> {
        self.send_vectored_to(&[IoSlice::new(message)], to)
    }

    /// Sends `parts` as one message.
    ///
    /// # Errors
    /// As for [`Self::send_to`].
    pub fn send_vectored_to(&self, parts: &[IoSlice<'_>], to: SocketAddr) -> io::Result<()> {
        let len = parts.iter().fold(0_usize, |len, part| len.saturating_add(part.len()));
        if len > Self::MAX_BYTES {
            let problem = format!("a datagram holds at most {} bytes, not {len}", Self::MAX_BYTES);
            return Err(io::Error::new(ErrorKind::InvalidInput, problem));
        }
        self.0.send_to(parts, to)
    }

    /// Waits up to `timeout` for one message, and returns `None` if none came.
    ///
    /// # Errors
    /// The kernel refused the call.
    pub fn receive(&self, buffer: &mut [u8], timeout: Duration) -> io::Result<Option<Datagram>> {
        let start = Instant::now();
        loop {
            let arrival = self.try_receive_vectored(&mut [IoSliceMut::new(buffer)])?;
            let left = timeout.saturating_sub(start.elapsed());
            if arrival.is_some() || left.is_zero() {
                return Ok(arrival);
            }
            poll::wait_readable([self.as_fd()], Some(left))?;
        }
    }

    /// Spreads one message over `parts`, if one is waiting.
    ///
    /// # Errors
    /// The kernel refused the call.
    pub fn try_receive_vectored(&self, parts: &mut [IoSliceMut<'_>]) -> io::Result<Option<Datagram>> {
        let room = parts.iter().map(|part| part.len()).sum();
        let arrival = self.0.receive(parts)?;
        Ok(arrival.map(|(from, full_len)| Datagram { from, len: full_len.min(room), full_len }))
    }
}

/// Readable when a message is waiting.
impl AsFd for DatagramSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn socket() -> DatagramSocket {
        DatagramSocket::bind("127.0.0.1:0").unwrap()
    }

    #[test]
    fn messages_of_every_size_keep_their_bounds() {
        let (a, b) = (socket(), socket());
        let mut buffer = vec![0; 70_000];
        for len in [0, 1, 1472, DatagramSocket::MAX_BYTES] {
            let message: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
            let (front, back) = message.split_at(len / 3);
            a.send_vectored_to(&[IoSlice::new(front), IoSlice::new(back)], b.local_addr().unwrap()).unwrap();
            let arrival = b.receive(&mut buffer, Duration::MAX).unwrap();
            assert_eq!(arrival, Some(Datagram { from: a.local_addr().unwrap(), len, full_len: len }));
            assert_eq!(buffer[..len], message);
        }
        assert_eq!(b.receive(&mut buffer, Duration::from_millis(5)).unwrap(), None);
    }

    #[test]
    fn a_truncated_message_tells_its_true_length() {
        let (a, b) = (UdpSocket::bind("127.0.0.1:0").unwrap(), socket());
        a.send_to(b"0123456789", b.local_addr().unwrap()).unwrap();
        let mut buffer = [0; 4];
        let arrival = b.receive(&mut buffer, PATIENCE).unwrap().unwrap();
        assert_eq!((arrival.len, arrival.full_len, &buffer), (4, 10, b"0123"));
    }

    #[test]
    fn a_message_that_is_too_long_is_refused() {
        let a = socket();
        let error = a.send_to(&vec![0; 65_508], a.local_addr().unwrap()).unwrap_err();
        assert_eq!(error.to_string(), "a datagram holds at most 65507 bytes, not 65508");
    }
}
