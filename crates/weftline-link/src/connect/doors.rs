//! The sockets on which an endpoint listens.

use std::io;
use std::time::{Duration, Instant};

use slab::Slab;
use socket2::Socket;

use super::handshake::Secret;
use super::{Token, os};
use crate::{Interest, Poller, Watched};

/// How long a door that cannot accept stays shut. Watching it meanwhile would spin.
const PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Door {
    socket: Watched<Socket>,
    pub local: bool,
    /// The number and key of the user's listener, if this is one.
    pub listener: Option<(u64, Secret)>,
}

#[derive(Default)]
pub(super) struct Doors {
    doors: Slab<Door>,
    reopen_at: Option<Instant>,
}

impl Doors {
    pub fn add(
        &mut self,
        poller: &Poller,
        socket: Socket,
        listener: Option<(u64, Secret)>,
    ) -> io::Result<()> {
        let local = socket.local_addr()?.is_unix();
        let socket = poller.watch(socket, Token::Door(self.doors.vacant_key()).encode(), Interest::Read)?;
        self.doors.insert(Door { socket, local, listener });
        Ok(())
    }

    pub fn remove_listener(&mut self, number: u64) {
        self.doors.retain(|_, door| {
            let closing = door.listener.as_ref().is_some_and(|listener| listener.0 == number);
            if closing {
                // A forked child may hold the socket too.
                let _ = door.socket.shutdown(std::net::Shutdown::Both);
            }
            !closing
        });
    }

    /// The next caller at a door, if there is one.
    pub fn accept(&mut self, index: usize, now: Instant) -> io::Result<Option<(Socket, &Door)>> {
        use io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};
        let Some(door) = self.doors.get_mut(index) else { return Ok(None) };
        match os::accept(&door.socket) {
            Ok(socket) => Ok(Some((socket, door))),
            Err(error) if matches!(error.kind(), WouldBlock | ConnectionAborted | Interrupted) => Ok(None),
            Err(error) => {
                door.socket.set_interest(Interest::None)?;
                self.reopen_at.get_or_insert(now + PAUSE);
                Err(error)
            }
        }
    }

    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        if self.reopen_at.is_some_and(|due| now >= due) {
            let shut =
                self.doors.iter_mut().filter_map(|(_, door)| door.socket.set_interest(Interest::Read).err());
            self.reopen_at = (shut.count() > 0).then(|| now + PAUSE);
        }
        self.reopen_at
    }
}
