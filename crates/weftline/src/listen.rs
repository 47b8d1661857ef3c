//! Servers and clients that meet at a `host:port`, and prove a shared key to each other.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Instant;

use weftline_proto::{Fault, Peer};

use crate::error::{Error, Result};
use crate::traced::Outcome;
use crate::worker::{Core, Timer, Worker};

/// A port on which peers that hold the key are let in, until this is dropped. They stay after that.
pub struct Listener {
    pub(crate) number: u64,
    pub(crate) at: SocketAddr,
    pub(crate) endpoint: Arc<Worker>,
}

impl Listener {
    /// Where it listens, with the port that the system chose if it was given 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.at
    }
}

impl Outcome for Listener {}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(mut core) = self.endpoint.visit() {
            core.links.unlisten(self.number);
            core.arrivals.remove(&self.number);
            core.wake(crate::worker::Topic::News);
        }
    }
}

/// A connection that is being made. Dropping it gives that up.
pub struct Connecting {
    pub(crate) number: u64,
    pub(crate) deadline: Option<Instant>,
    /// The deadline is the caller's own, and until then it waits for a server that is not up yet.
    pub(crate) is_patient: bool,
    /// Who listens there, once that is known.
    pub(crate) peer: Option<Peer>,
    pub(crate) endpoint: Arc<Worker>,
}

impl Connecting {
    /// Its outcome, once it has one.
    pub(crate) fn advance(&mut self, core: &mut Core) -> Option<Result<Peer>> {
        let outcome = self.look(core)?;
        if let Some(deadline) = self.deadline.take() {
            core.cancel_timer(deadline, Timer::Connection(self.number));
        }
        Some(outcome)
    }

    fn look(&mut self, core: &mut Core) -> Option<Result<Peer>> {
        core.sort_notices();
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let peer = match (self.peer, core.introductions.get(&self.number)) {
            (Some(peer), _) => peer,
            _ if core.is_closed() => return Some(Err(Error::Closed)),
            (None, Some(None)) if !is_late => return None,
            _ => match core.introductions.remove(&self.number).flatten() {
                Some(Ok(address)) => {
                    let peer = *self.peer.insert(core.peer(&address));
                    // A failure shows below, as a peer with no channel.
                    let _ = core.engine.connect(&mut core.links, peer);
                    core.disturb();
                    peer
                }
                Some(Err(tried)) => return Some(Err(Error::Connect { tried })),
                None => {
                    let (tried, any_failed) = core.links.abandon_introduction(self.number);
                    return Some(Err(if self.is_patient && !any_failed {
                        Error::timed_out()
                    } else {
                        Error::Connect { tried }
                    }));
                }
            },
        };
        match core.engine.is_connected(peer) {
            Some(false) if is_late && self.is_patient => Some(Err(Error::timed_out())),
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
        let is_open = self.peer.is_none() || self.deadline.is_some();
        let Some(mut core) = is_open.then(|| self.endpoint.visit()).flatten() else { return };
        if let Some(deadline) = self.deadline {
            core.cancel_timer(deadline, Timer::Connection(self.number));
        }
        core.introductions.remove(&self.number);
        core.links.abandon_introduction(self.number);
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
