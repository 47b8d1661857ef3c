//! Memory windows, which open exactly an exposure's bytes of a cached registration, and only while it lasts.
//!
//! A window is bound by a work request. Those go through a queue pair that carries nothing else, so that no
//! peer can hold one up, and they complete in about a microsecond.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::ib::{CompletionQueue, QueuePair, Registration, Window, sys};
use super::pairs::Way;
use super::survey::Port;
use crate::rdma::wire::{PairEnd, PortAddress};

/// A device that takes longer has failed.
const PATIENCE: Duration = Duration::from_secs(1);
const MAX_IDLE_FOR_A_PEER: usize = 64;

pub struct Binder {
    /// `None` once it has failed.
    pair: Option<QueuePair>,
    completions: Arc<CompletionQueue>,
    /// By the peer that they have served. A window's keys follow each other, so no other peer may have it.
    idle: HashMap<u64, Vec<Window>>,
    port: Port,
}

impl Binder {
    /// `own` is an address of the port's that works.
    pub fn new(port: &Port, own: &PortAddress) -> io::Result<Self> {
        // An iWARP pair works only once the connection manager has connected it.
        if port.device.limits.orig_attr.device_cap_flags & sys::DEVICE_MEM_WINDOW == 0 || port.may_be_iwarp()
        {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let completions = CompletionQueue::new(&port.device, 2)?;
        let sizes = sys::QpCap {
            max_send_wr: 2,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let pair = QueuePair::new(sys::QPT_RC, &completions, None, sizes)?;
        let end = PairEnd { number: pair.number.into(), ..PairEnd::default() };
        Way::to_itself(port, own).connect(&pair, sys::QPT_RC, end, end)?;
        Ok(Self { pair: Some(pair), completions, idle: HashMap::new(), port: port.clone() })
    }

    pub fn works(&self) -> bool {
        self.pair.is_some()
    }

    /// # Safety
    /// `peer` can read these bytes until the window is shut or dropped.
    pub unsafe fn open(&mut self, peer: u64, over: Arc<Registration>, range: Range<usize>) -> Option<Window> {
        let idle = self.idle.get_mut(&peer).and_then(Vec::pop);
        let mut window = idle.or_else(|| Window::new(&self.port.device).ok())?;
        window.over = Some(over);
        // SAFETY: the caller's promise is the same.
        unsafe { self.bind(&mut window, range) }.then_some(window)
    }

    /// On return, no key that the window has had opens anything.
    pub fn shut(&mut self, peer: u64, mut window: Window) {
        // SAFETY: it opens nothing.
        if unsafe { self.bind(&mut window, 0..0) } {
            window.over = None;
            let idle = self.idle.entry(peer).or_default();
            idle.extend((idle.len() < MAX_IDLE_FOR_A_PEER).then_some(window));
        }
    }

    pub fn forget(&mut self, peer: u64) {
        self.idle.remove(&peer);
    }

    /// Returns whether that is done. If not, the device no longer has the request.
    unsafe fn bind(&mut self, window: &mut Window, range: Range<usize>) -> bool {
        // SAFETY: the caller vouches for the range.
        if self.pair.as_ref().is_none_or(|pair| unsafe { window.bind(pair, range) }.is_err()) {
            return false;
        }
        let (start, mut completion) = (Instant::now(), [sys::Completion::default()]);
        let mut count = 0;
        while count == 0 && start.elapsed() < PATIENCE {
            count = self.completions.poll(&mut completion);
        }
        // This thread may have been stopped for all of that time.
        let count = if count == 0 { self.completions.poll(&mut completion) } else { count };
        if count != 1 || completion[0].status != sys::WC_SUCCESS {
            let (port, status) = (self.port.name(), completion[0].status);
            weftline_trace::log_later!(
                WARN,
                "{port} failed to bind a memory window (status {status}), so each long message is now registered"
            );
            self.pair = None;
        }
        self.works()
    }
}
