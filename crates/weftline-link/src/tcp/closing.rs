//! The end of a connection. Its last bytes hold the answer that the peer's own close waits for, and closing a socket
//! at which anything more arrives throws away what has not been acknowledged. So it lingers until they have arrived.

use std::io;
use std::net::Shutdown;
use std::time::{Duration, Instant};

use weftline_sys::net::Socket;

use super::outbox::Outbox;
use super::socket;
use crate::{Interest, Watched};

/// The longest that it does, since closing an endpoint waits for that.
const LINGER: Duration = Duration::from_secs(1);
/// How often the bytes are tried.
const STEP: Duration = Duration::from_millis(1);
/// So that a peer that floods us cannot keep a step from ending.
const READS_PER_STEP: usize = 64;

struct Lingerer {
    socket: Watched<Socket>,
    outbox: Outbox,
    until: Instant,
}

impl Lingerer {
    /// Returns whether to go on.
    fn step(&mut self, now: Instant) -> io::Result<bool> {
        self.outbox.flush(&self.socket)?;
        let left = self.outbox.waiting() + self.socket.queued_bytes();
        // The peer may be lingering too, and waiting for room here.
        for _ in 0..READS_PER_STEP {
            if left == 0 || socket::read(&self.socket, &[], &mut [0; 16 << 10])? == 0 {
                break;
            }
        }
        Ok(left > 0 && now < self.until)
    }
}

impl Drop for Lingerer {
    fn drop(&mut self) {
        // A forked child may hold the socket too.
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

#[derive(Default)]
pub(super) struct Lingering(Vec<Lingerer>);

impl Lingering {
    /// Closes a connection, at once if its bytes have arrived or it `is_stalled`.
    pub fn close(&mut self, socket: Watched<Socket>, outbox: Outbox, is_stalled: bool) {
        let now = Instant::now();
        let mut lingerer = Lingerer { socket, outbox, until: now + LINGER };
        if !lingerer.step(now).unwrap_or(false) {
            return;
        }
        if is_stalled {
            // An orderly end would queue behind bytes that may never pass, while the kernel answers the peer's probes.
            let _ = lingerer.socket.reset_on_close();
        } else if lingerer.socket.set_interest(Interest::None).is_ok() {
            // It is not watched, since its slot may be another connection's by the next look.
            self.0.push(lingerer);
        }
    }

    /// Returns when to do this again.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.0.retain_mut(|lingerer| lingerer.step(now).unwrap_or(false));
        (!self.0.is_empty()).then(|| now + STEP)
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        while self.tick(Instant::now()).is_some() {
            std::thread::sleep(STEP);
        }
    }
}
