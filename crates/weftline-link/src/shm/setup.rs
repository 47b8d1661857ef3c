//! The three packets by which two endpoints come to share a segment.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use weftline_sys::net::Socket;

use super::notice::Notice;
use super::pair::Pair;
use super::segment::{MappedDoorbell, Segment};
use crate::Watched;

/// What this endpoint tells each peer.
#[derive(Clone, Copy)]
pub(super) struct Own<'a> {
    pub doorbell: &'a OwnedFd,
    pub slot: usize,
    pub heavy_fences: bool,
}

impl Own<'_> {
    fn notice(self) -> Notice {
        Notice::Setup { slot: self.slot as u64, heavy_fences: self.heavy_fences }
    }
}

#[allow(clippy::large_enum_variant, reason = "it is kept in a box")]
pub(super) enum Setup {
    /// The dialler has made the segment already.
    AwaitingPeer(Watched<Socket>, Option<Segment>),
    AwaitingReady(Pair),
}

pub(super) enum Step {
    Waiting(Setup),
    Done(Pair),
}

impl Setup {
    pub fn start(socket: Watched<Socket>, dialed: bool, own: Own<'_>) -> io::Result<Self> {
        let mut segment = None;
        if dialed {
            let (made, file) = Segment::create()?;
            own.notice().send(&socket, &[own.doorbell.as_fd(), file.as_fd()])?;
            segment = Some(made);
        }
        Ok(Self::AwaitingPeer(socket, segment))
    }

    pub fn advance(self, own: Own<'_>) -> io::Result<Step> {
        let (Self::AwaitingPeer(socket, _) | Self::AwaitingReady(Pair { socket, .. })) = &self;
        let Some((notice, files)) = Notice::receive(socket)? else { return Ok(Step::Waiting(self)) };
        match (self, notice, &files[..]) {
            (Self::AwaitingPeer(socket, Some(segment)), Notice::Setup { slot, heavy_fences }, [doorbell]) => {
                let doorbell = (MappedDoorbell::open(doorbell)?, slot as usize);
                Notice::Ready.send(&socket, &[])?;
                Ok(Step::Done(Pair::new(socket, segment, doorbell, heavy_fences && own.heavy_fences)))
            }
            (Self::AwaitingPeer(socket, None), Notice::Setup { slot, heavy_fences }, [doorbell, segment]) => {
                let (doorbell, segment) =
                    ((MappedDoorbell::open(doorbell)?, slot as usize), Segment::open(segment)?);
                own.notice().send(&socket, &[own.doorbell.as_fd()])?;
                let pair = Pair::new(socket, segment, doorbell, heavy_fences && own.heavy_fences);
                Ok(Step::Waiting(Self::AwaitingReady(pair)))
            }
            (Self::AwaitingReady(pair), Notice::Ready, []) => Ok(Step::Done(pair)),
            _ => Err(io::Error::other("the peer sent a packet out of turn")),
        }
    }
}
