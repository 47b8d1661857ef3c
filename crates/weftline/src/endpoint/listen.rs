//! Servers and clients that meet at a `host:port`.

use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_link::Secret;
use weftline_proto::Peer;
use weftline_trace::{Arg, Op};

use super::Endpoint;
use crate::error::{Error, Result};
use crate::key_file;
use crate::listen::{Connecting, Listener, resolve};
use crate::traced::end;
use crate::worker::{Timer, Worker};

/// The values of a traced call that ends with a peer.
const MEETING: [u64; 3] = [0, Arg::ANY, 0];

impl Endpoint {
    fn secret(&self, key: Option<&[u8]>) -> Result<Secret> {
        match key {
            Some([]) => Err(Error::Invalid("the key is empty".into())),
            Some(key) => Ok(Secret::new(key)),
            None => Ok(Secret::new(&key_file::read(self.worker().config.key_file.as_deref())?)),
        }
    }

    pub(crate) fn check_owner(&self, endpoint: &Arc<Worker>) -> Result<()> {
        let ours = Arc::ptr_eq(endpoint, self.owner.worker());
        if ours {
            Ok(())
        } else {
            Err(Error::Invalid("this listener or connection is another endpoint's".into()))
        }
    }

    /// Listens at `host:port` for peers that hold `key`. With `None` that is the key in
    /// `WEFTLINE_KEY_FILE`, by default a private file of the user's that is made on first use.
    pub fn listen(&mut self, at: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Listener> {
        end(self.worker().enter_call(Op::Listen, [0; 2]), self.open_listener(at, key))
    }

    fn open_listener(&mut self, at: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Listener> {
        let (candidates, secret) = (resolve(at)?, self.secret(key)?);
        let mut core = self.caller().lock_open()?;
        let (number, endpoint) = (core.next_number(), self.owner.worker().clone());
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
        let call = self.worker().enter_call(Op::Accept, MEETING);
        end(
            call,
            self.accept_within(listener, self.timeout).and_then(|peer| peer.ok_or_else(Error::timed_out)),
        )
    }

    /// As [`Endpoint::accept`], without waiting.
    pub fn try_accept(&mut self, listener: &Listener) -> Result<Option<Peer>> {
        end(self.worker().enter_call(Op::Accept, MEETING), self.accept_within(listener, Some(Duration::ZERO)))
    }

    fn accept_within(&mut self, listener: &Listener, timeout: Option<Duration>) -> Result<Option<Peer>> {
        self.check_owner(&listener.endpoint)?;
        self.wait_for_news(timeout, |core| core.next_arrival(listener.number))
    }

    /// Connects to whoever listens at `host:port` with the same `key`; see [`Endpoint::listen`]. The
    /// channel then takes the best link that the two have, so on one host shared memory.
    ///
    /// With a [timeout](Endpoint::set_timeout), it waits that long for a server that is not up yet.
    pub fn connect(&mut self, to: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Peer> {
        let call = self.worker().enter_call(Op::Connect, MEETING);
        let connected = self.start_connect_within(to, key, self.timeout).and_then(|mut connecting| {
            self.wait_for_news(None, |core| connecting.advance(core))?.ok_or_else(Error::timed_out)
        });
        end(call, connected)
    }

    /// Starts a [`connect`](Endpoint::connect) with no timeout. Only looking up a host's name blocks.
    pub fn start_connect(&mut self, to: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Connecting> {
        self.start_connect_within(to, key, None)
    }

    pub(crate) fn start_connect_within(
        &mut self,
        to: impl ToSocketAddrs,
        key: Option<&[u8]>,
        timeout: Option<Duration>,
    ) -> Result<Connecting> {
        let (candidates, secret, is_patient) = (resolve(to)?, self.secret(key)?, timeout.is_some());
        let timeout = timeout.or(self.worker().config.peer_timeout);
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut core = self.caller().lock_open()?;
        let number = core.next_number();
        core.introductions.insert(number, None);
        core.links.introduce(number, &candidates, secret, is_patient);
        if let Some(deadline) = deadline {
            core.set_timer(deadline, Timer::Connection(number));
        }
        Ok(Connecting { number, deadline, is_patient, peer: None, endpoint: self.owner.worker().clone() })
    }

    /// The peer, once the connection has been made.
    pub fn try_connect(&mut self, connecting: &mut Connecting) -> Result<Option<Peer>> {
        self.check_owner(&connecting.endpoint)?;
        let call = self.worker().enter_call(Op::Connect, MEETING);
        end(call, self.wait_for_news(Some(Duration::ZERO), |core| connecting.advance(core)))
    }
}
