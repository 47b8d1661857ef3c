//! Servers and clients that meet at a `host:port`, and prove a shared key to each other.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_link::Secret;
use weftline_trace::Op;

use crate::runtime::{Core, Shared};
use crate::{Endpoint, Error, Fault, Peer, Result, key_file};

/// A port on which peers that hold the key are let in, until this is dropped. They stay after that.
pub struct Listener {
    pub(crate) number: u64,
    at: SocketAddr,
    pub(crate) endpoint: Arc<Shared>,
}

impl Listener {
    /// Where it listens, with the port that the system chose if it was given 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.at
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.endpoint.visit(|core| {
            core.links.unlisten(self.number);
            core.arrivals.remove(&self.number);
        });
    }
}

/// A connection that is being made. Dropping it gives that up.
pub struct Connecting {
    number: u64,
    pub(crate) deadline: Option<Instant>,
    /// Who listens there, once that is known.
    peer: Option<Peer>,
    endpoint: Arc<Shared>,
}

impl Connecting {
    pub(crate) fn advance(&mut self, core: &mut Core) -> Option<Result<Peer>> {
        core.sort_notices();
        let peer = match (self.peer, core.introductions.get(&self.number)) {
            (Some(peer), _) => peer,
            (None, Some(None)) if self.deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                return None;
            }
            _ => match core
                .introductions
                .remove(&self.number)
                .flatten()
                .unwrap_or_else(|| Err(core.links.abandon_introduction(self.number)))
            {
                Ok(address) => {
                    let peer = *self.peer.insert(core.engine.peer(&address));
                    // A failure shows below, as a peer with no channel.
                    let _ = core.engine.connect(&mut core.links, peer);
                    peer
                }
                Err(tried) => return Some(Err(Error::Connect { tried })),
            },
        };
        match core.engine.is_connected(peer) {
            Some(connected) => connected.then_some(Ok(peer)),
            // A server may send and close before we look: what it sent is still to be received.
            None if core.engine.ending(peer).is_some_and(|ending| !ending.retryable)
                && !core.engine.traffic(peer).is_empty() =>
            {
                Some(Ok(peer))
            }
            None => Some(Err(Error::of_fault(&core.engine, Some(peer), Fault::PeerFailed))),
        }
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        if self.peer.is_none() {
            self.endpoint.visit(|core| {
                (core.introductions.remove(&self.number), core.links.abandon_introduction(self.number))
            });
        }
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "listener on {}", self.at)
    }
}

impl std::fmt::Debug for Connecting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connecting").field("peer", &self.peer).finish_non_exhaustive()
    }
}

pub(crate) fn resolve(at: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let found: Vec<_> = at.to_socket_addrs().map_err(Error::system("looking up the host:port"))?.collect();
    if found.is_empty() {
        Err(Error::Invalid("the host:port stands for no socket address".into()))
    } else {
        Ok(found)
    }
}

impl Endpoint {
    fn secret(&self, key: Option<&[u8]>) -> Result<Secret> {
        match key {
            Some([]) => Err(Error::Invalid("the key is empty".into())),
            Some(key) => Ok(Secret::new(key)),
            None => Ok(Secret::new(&key_file::read(self.config.key_file.as_deref())?)),
        }
    }

    pub(crate) fn check_owner(&self, endpoint: &Arc<Shared>) -> Result<()> {
        let ours = Arc::ptr_eq(endpoint, &self.runtime.shared);
        if ours {
            Ok(())
        } else {
            Err(Error::Invalid("this listener or connection is another endpoint's".into()))
        }
    }

    /// Listens at `host:port` for peers that hold `key`. With `None` that is the key in
    /// `WEFTLINE_KEY_FILE`, by default a private file of the user's that is made on first use.
    pub fn listen(&mut self, at: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Listener> {
        self.traced_as(Op::Listen, |this| this.open_listener(at, key))
    }

    fn open_listener(&mut self, at: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Listener> {
        let (candidates, secret) = (resolve(at)?, self.secret(key)?);
        self.last_number += 1;
        let (number, endpoint) = (self.last_number, self.runtime.shared.clone());
        let mut core = self.runtime.enter();
        let mut listen = |at| {
            core.links.listen(number, at, secret.clone()).map_err(Error::system(format!("listening on {at}")))
        };
        let first = listen(candidates[0]);
        let at =
            first.or_else(|error| candidates[1..].iter().find_map(|&at| listen(at).ok()).ok_or(error))?;
        core.arrivals.insert(number, Default::default());
        Ok(Listener { number, at, endpoint })
    }

    /// Waits for the next peer to come in through `listener`. Its messages can be received either way.
    ///
    /// # Errors
    /// It reports running out of descriptors, once each time. Call it again: service resumes.
    pub fn accept(&mut self, listener: &Listener) -> Result<Peer> {
        self.traced_meeting(Op::Accept, |this| {
            this.accept_within(listener, this.timeout)?.ok_or(Error::TimedOut)
        })
    }

    /// As [`Endpoint::accept`], without waiting.
    pub fn try_accept(&mut self, listener: &Listener) -> Result<Option<Peer>> {
        self.traced_meeting(Op::Accept, |this| this.accept_within(listener, Some(Duration::ZERO)))
    }

    fn accept_within(&mut self, listener: &Listener, timeout: Option<Duration>) -> Result<Option<Peer>> {
        self.check_owner(&listener.endpoint)?;
        self.runtime.wait(timeout, |core| core.next_arrival(listener.number)).transpose()
    }

    /// Connects to whoever listens at `host:port` with the same `key`; see [`Endpoint::listen`]. The
    /// channel then takes the best link that the two have, so on one host shared memory.
    pub fn connect(&mut self, to: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Peer> {
        self.traced_meeting(Op::Connect, |this| {
            this.start_connect(to, key).and_then(|it| this.await_connection(it))
        })
    }

    fn await_connection(&mut self, mut connecting: Connecting) -> Result<Peer> {
        let limit = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            // Its own deadline is no timer of the endpoint's, so wake for that too.
            let until =
                limit.into_iter().chain(connecting.deadline.filter(|_| connecting.peer.is_none())).min();
            let left = until.map(|until| until.saturating_duration_since(Instant::now()));
            match self.runtime.wait(left, |core| connecting.advance(core)) {
                Some(result) => return result,
                None if until == limit => return Err(Error::TimedOut),
                None => {}
            }
        }
    }

    /// Starts a [`connect`](Endpoint::connect). Only looking up a host's name blocks.
    pub fn start_connect(&mut self, to: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Connecting> {
        let (candidates, secret) = (resolve(to)?, self.secret(key)?);
        self.last_number += 1;
        let deadline = self.config.peer_timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let connecting = Connecting {
            number: self.last_number,
            deadline,
            peer: None,
            endpoint: self.runtime.shared.clone(),
        };
        let mut core = self.runtime.enter();
        core.introductions.insert(connecting.number, None);
        core.links.introduce(connecting.number, &candidates, &secret);
        Ok(connecting)
    }

    /// The peer, once the connection has been made.
    pub fn try_connect(&mut self, connecting: &mut Connecting) -> Result<Option<Peer>> {
        self.check_owner(&connecting.endpoint)?;
        self.traced_meeting(Op::Connect, |this| {
            this.runtime.wait(Some(Duration::ZERO), |core| connecting.advance(core)).transpose()
        })
    }
}
