//! The packets that a pair sends over its Unix socket.

use std::io;
use weftline_sys::descriptor::{BorrowedFd, OwnedFd};

use weftline_sys::net::Socket;
use zerocopy::IntoBytes;

use crate::Rights;

/// What each side says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terms {
    /// The pair's bit in its doorbell.
    pub slot: u64,
    pub heavy_fences: bool,
    /// Unless both do, each is woken at its `name`.
    pub keeps_socket: bool,
    pub name: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    /// With the sender's doorbell, and from the dialler the pair's segment.
    Setup(Terms),
    /// The dialler has mapped everything. Until then neither side sends a frame that could be lost.
    Ready,
    Wake,
    /// With the region's segment.
    Region {
        key: u64,
        len: u64,
        base: u64,
        rights: Rights,
    },
    /// Some region is no longer open.
    Revoked,
}

impl Notice {
    pub fn send(self, socket: &Socket, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let words: [u64; 5] = match self {
            Self::Setup(terms) => {
                [1, terms.slot, terms.heavy_fences.into(), terms.keeps_socket.into(), terms.name]
            }
            Self::Ready => [2, 0, 0, 0, 0],
            Self::Wake => [3, 0, 0, 0, 0],
            Self::Region { key, len, base, rights } => [4, key, len, base, rights.bits().into()],
            Self::Revoked => [5, 0, 0, 0, 0],
        };
        socket.send_with_descriptors(words.as_bytes(), descriptors)
    }

    /// The next packet and its descriptors, if one has come.
    pub fn receive(socket: &Socket) -> io::Result<Option<(Self, Vec<OwnedFd>)>> {
        let mut words = [0u64; 5];
        let received = match socket.receive_with_descriptors(words.as_mut_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Ok(received) if received.len == 0 => return Err(io::ErrorKind::ConnectionReset.into()),
            other => other?,
        };
        let notice = match words {
            [1, ..] if received.descriptors_lost => return Err(weftline_sys::descriptor::exhausted()),
            [1, slot, heavy_fences, keeps, name] => {
                Self::Setup(Terms { slot, heavy_fences: heavy_fences != 0, keeps_socket: keeps != 0, name })
            }
            [2, ..] => Self::Ready,
            [3, ..] => Self::Wake,
            [4, key, len, base, rights] => {
                Self::Region { key, len, base, rights: Rights::from_bits(rights as u8) }
            }
            [5, ..] => Self::Revoked,
            _ => return Err(io::Error::other("the peer sent an unknown packet")),
        };
        Ok(Some((notice, received.descriptors)))
    }
}
