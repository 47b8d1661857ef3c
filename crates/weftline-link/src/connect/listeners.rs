//! The sockets on which an endpoint listens.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};
use weftline_sys::descriptor::{AsFd, OwnedFd};

use slab::Slab;
use weftline_sys::descriptor::is_exhausted;
use weftline_sys::net::{self, Socket};

use super::Token;
use super::noise::Secret;
use crate::greeted::ends;
use crate::{Interest, Poller, Watched};

/// How long a listener that cannot accept goes unwatched. Watching it meanwhile would spin.
pub(super) const PAUSE: Duration = Duration::from_millis(20);

/// A listener of the user's.
struct User {
    number: u64,
    secret: Secret,
    /// Where it listens, if it shares one of the endpoint's own sockets.
    shares_at: Option<IpAddr>,
}

pub(super) struct Listener {
    socket: Watched<net::Listener>,
    user: Option<User>,
}

impl Listener {
    pub fn is_local(&self) -> bool {
        self.socket.is_local()
    }

    /// The number and key of the user's listener that `caller` has come to, if any.
    pub fn user_for(&self, caller: &Socket) -> Option<(u64, Secret)> {
        let has_come_to = |ip: IpAddr| {
            ends(caller).is_some_and(|(ours, _)| {
                ip == ours.ip()
                    || ip == Ipv6Addr::UNSPECIFIED
                    || (ip == Ipv4Addr::UNSPECIFIED && ours.is_ipv4())
            })
        };
        let user = self.user.as_ref().filter(|user| user.shares_at.is_none_or(has_come_to))?;
        Some((user.number, user.secret.clone()))
    }
}

pub(super) struct Listeners {
    all: Slab<Listener>,
    resume_at: Option<Instant>,
    /// Given up when no other descriptor is left, so that a caller can be told so. Left in the backlog, it would
    /// take us for busy for ever.
    spare: Option<OwnedFd>,
    poller: Poller,
}

impl Listeners {
    pub fn new(poller: Poller) -> io::Result<Self> {
        let spare = Some(poller.as_fd().try_clone_to_owned()?);
        Ok(Self { all: Slab::new(), resume_at: None, spare, poller })
    }

    /// Adds one of the endpoint's own.
    pub fn add(&mut self, socket: net::Listener) -> io::Result<&mut Listener> {
        let vacant = self.all.vacant_entry();
        let socket = self.poller.watch(socket, Token::Listener(vacant.key()).encode(), Interest::Read)?;
        Ok(vacant.insert(Listener { socket, user: None }))
    }

    /// Adds one of the user's, and returns where it listens. It may share the endpoint's own port.
    pub fn listen(&mut self, number: u64, at: SocketAddr, secret: Secret) -> io::Result<SocketAddr> {
        let ip = at.ip().to_canonical();
        let overlaps = |own: SocketAddr| {
            own.port() == at.port() && (own.ip() == ip || own.ip().is_unspecified() || ip.is_unspecified())
        };
        let is_shared = |listener: &&mut Listener| {
            listener.user.is_none() && listener.socket.local_addr().is_ok_and(overlaps)
        };
        let shared = Vec::from_iter(self.all.iter_mut().map(|(_, listener)| listener).filter(is_shared));
        if !shared.is_empty() {
            // This fails if the address is not ours.
            net::Listener::tcp(SocketAddr::new(at.ip(), 0))?;
            for own in shared {
                own.user = Some(User { number, secret: secret.clone(), shares_at: Some(ip) });
            }
            return Ok(at);
        }
        let socket = net::Listener::tcp(at)?;
        let bound = socket.local_addr()?;
        self.add(socket)?.user = Some(User { number, secret, shares_at: None });
        Ok(bound)
    }

    /// Closes the user's listener of this number.
    pub fn remove(&mut self, number: u64) {
        self.all.retain(|_, listener| {
            let user = listener.user.take_if(|user| user.number == number);
            let closing = user.is_some_and(|user| user.shares_at.is_none());
            if closing {
                listener.socket.stop();
            }
            !closing
        });
    }

    pub fn close(&mut self) {
        self.all.drain().for_each(|listener| listener.socket.stop());
        (self.resume_at, self.spare) = (None, None);
    }

    /// The next caller at a listener, if there is one.
    pub fn accept(&mut self, index: usize, now: Instant) -> io::Result<Option<(Socket, &Listener)>> {
        let Some(listener) = self.all.get_mut(index) else { return Ok(None) };
        let mut accepted = listener.socket.accept();
        if accepted.as_ref().is_err_and(is_exhausted) && self.spare.take().is_some() {
            // The next tick takes it back, if nobody was there.
            self.resume_at.get_or_insert(now);
            accepted = listener.socket.accept();
        }
        let caller = accepted.inspect_err(|_| self.pause(index, now))?;
        Ok(caller.map(|socket| (socket, &self.all[index])))
    }

    pub fn is_local(&self, index: usize) -> bool {
        self.all.get(index).is_some_and(Listener::is_local)
    }

    /// Leaves its callers in the backlog for a moment.
    pub fn pause(&mut self, index: usize, now: Instant) {
        if self.all[index].socket.set_interest(Interest::None).is_ok() {
            self.resume_at = Some(now + PAUSE);
        }
    }

    /// Whether a caller may stay. If not, it holds the spare descriptor, and the next is taken as soon as it has gone.
    pub fn has_room(&mut self, now: Instant) -> bool {
        if !self.keep_spare() {
            self.resume_at = Some(now);
        }
        self.spare.is_some()
    }

    fn keep_spare(&mut self) -> bool {
        self.spare = self.spare.take().or_else(|| self.poller.as_fd().try_clone_to_owned().ok());
        self.spare.is_some()
    }

    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        if self.resume_at.take_if(|due| now >= *due).is_some() {
            self.keep_spare();
            for (_, listener) in &mut self.all {
                if listener.socket.set_interest(Interest::Read).is_err() {
                    self.resume_at = Some(now + PAUSE);
                }
            }
        }
        self.resume_at
    }
}
