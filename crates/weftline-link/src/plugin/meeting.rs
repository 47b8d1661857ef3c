//! Sets a path up over the socket that was greeted: each end sends its offer, and then that it has joined.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::calls::{Instance, OFFER_BYTES, Pipe, Started};
use super::catalog::NAME_BYTES;
use crate::records::Control;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Offer {
    name: [u8; NAME_BYTES],
    offer: [u8; OFFER_BYTES],
}

pub struct Meeting {
    /// One of these two holds the path.
    started: Option<Started>,
    joined: Option<Pipe>,
    name: [u8; NAME_BYTES],
    theirs: Option<Offer>,
    peer_has_joined: bool,
    deadline: Instant,
}

impl Meeting {
    pub fn begin(
        instance: &Arc<Instance>,
        name: &str,
        control: &mut Control,
        dialed: bool,
    ) -> io::Result<Self> {
        let mut ours = Offer::new_zeroed();
        ours.name[..name.len()].copy_from_slice(name.as_bytes());
        let started = Some(Started::new(instance, dialed, &mut ours.offer)?);
        control.send(ours.as_bytes())?;
        let deadline = Instant::now() + PATIENCE;
        Ok(Self { started, joined: None, name: ours.name, theirs: None, peer_has_joined: false, deadline })
    }

    /// Goes as far as it can, and returns the pipe once both ends have joined.
    pub fn advance(&mut self, control: &mut Control) -> io::Result<Option<Pipe>> {
        while !self.peer_has_joined
            && let Some(message) = control.receive()?
        {
            self.peer_has_joined = self.theirs.is_some();
            if self.theirs.is_none() {
                let theirs =
                    Offer::read_from_prefix(&message).ok().filter(|(theirs, _)| theirs.name == self.name);
                self.theirs = Some(theirs.ok_or_else(|| io::Error::other("the peer has another plug-in"))?.0);
            }
        }
        if let Some(theirs) = &self.theirs
            && let Some(started) = self.started.take()
        {
            match started.join(&theirs.offer)? {
                Ok(pipe) => self.joined = control.send(&[]).map(|()| Some(pipe))?,
                Err(started) => self.started = Some(started),
            }
        }
        match self.joined.take_if(|_| self.peer_has_joined) {
            None if Instant::now() > self.deadline => {
                Err(io::Error::other(format!("the two ends did not join within {PATIENCE:?}")))
            }
            pipe => Ok(pipe),
        }
    }
}
