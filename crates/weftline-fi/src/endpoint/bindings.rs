//! What an endpoint of any type is bound to, and how its completions reach queues and counters.

use std::sync::Arc;

use weftline_sys::descriptor::{AsFd, OwnedFd};

use super::Flags;
use crate::abi::*;
use crate::bound::Bound;
use crate::boundary::*;
use crate::eq::{Events, Subject};
use crate::info::{Info, RX_DEFAULT_FLAGS, TX_DEFAULT_FLAGS};
use crate::wait::Waiter;

/// What counters count, in the order of [`Bindings::counters`].
const COUNTED: [u64; 6] = [FI_READ, FI_WRITE, FI_RECV, FI_SEND, FI_REMOTE_READ, FI_REMOTE_WRITE];

/// The transmitting or the receiving half of an endpoint.
pub struct Side {
    pub queue: Option<usize>,
    /// The flags of the calls that take none.
    pub defaults: u64,
    /// `FI_COMPLETION`, unless completion is selective.
    pub forced: u64,
}

impl Side {
    #[inline(always)]
    pub(super) fn flags(&self, flags: Flags, allowed: u64) -> Result<u64> {
        match flags {
            Flags::Default(more) => Ok(self.defaults | self.forced | more),
            Flags::Given(flags) => {
                require(flags & !(allowed | FI_MORE) == 0, FI_EBADFLAGS).map(|()| flags | self.forced)
            }
            Flags::Inject(more) => Ok(FI_INJECT | more),
        }
    }
}

pub struct Bindings {
    /// The endpoint's own, in its domain.
    pub index: usize,
    pub subject: Subject,
    pub enabled: bool,
    pub tx: Side,
    pub rx: Side,
    counters: [Option<usize>; COUNTED.len()],
    /// The bits of [`COUNTED`] that have a counter.
    pub counted: u64,
    pub table: Option<usize>,
    pub pool: Option<usize>,
    pub events: Option<Arc<Events>>,
    /// What the waiters of its queues and counters watch, once one does.
    pub descriptor: Option<OwnedFd>,
}

impl Bindings {
    pub fn new(info: &Info) -> Result<Self> {
        let known = info.tx.op_flags & !TX_DEFAULT_FLAGS == 0 && info.rx.op_flags & !RX_DEFAULT_FLAGS == 0;
        require(known, FI_EBADFLAGS)?;
        let side = |defaults| Side { queue: None, defaults, forced: FI_COMPLETION };
        Ok(Self {
            index: 0,
            subject: Subject::default(),
            enabled: false,
            tx: side(info.tx.op_flags),
            rx: side(info.rx.op_flags),
            counters: [None; COUNTED.len()],
            counted: 0,
            table: None,
            pool: None,
            events: None,
            descriptor: None,
        })
    }

    /// Checks that an endpoint of this type has all that it needs.
    pub fn enable(&mut self, kind: u32) -> Result<()> {
        match kind {
            FI_EP_MSG => require(self.events.is_some(), FI_ENOEQ)?,
            _ => require(self.table.is_some(), FI_ENOAV)?,
        }
        require(self.tx.queue.or(self.rx.queue).is_some() || self.counted != 0, FI_ENOCQ)?;
        self.enabled = true;
        Ok(())
    }

    pub fn join(&self, endpoints: &mut Vec<usize>) {
        if !endpoints.contains(&self.index) {
            endpoints.push(self.index);
        }
    }

    pub fn bind_queue(&mut self, bound: &mut Bound, queue: usize, flags: u64) -> Result<()> {
        require(
            flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION) == 0 && flags & (FI_SEND | FI_RECV) != 0,
            FI_EBADFLAGS,
        )?;
        let taken = |side: &Side, direction| flags & direction != 0 && side.queue.is_some();
        require(!taken(&self.tx, FI_SEND) && !taken(&self.rx, FI_RECV), FI_EINVAL)?;
        for (side, direction) in [(&mut self.tx, FI_SEND), (&mut self.rx, FI_RECV)] {
            if flags & direction != 0 {
                side.queue = Some(queue);
                side.forced = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
            }
        }
        self.join(&mut bound.queues[queue].endpoints);
        Ok(())
    }

    pub fn bind_counter(&mut self, bound: &mut Bound, counter: usize, flags: u64) -> Result<()> {
        require(COUNTED.iter().fold(flags, |rest, kind| rest & !kind) == 0, FI_EBADFLAGS)?;
        require(flags & self.counted == 0, FI_EINVAL)?;
        if flags != 0 {
            self.join(&mut bound.counters[counter].endpoints);
        }
        self.counted |= flags;
        for (kind, slot) in COUNTED.iter().zip(&mut self.counters) {
            *slot = if flags & kind != 0 { Some(counter) } else { *slot };
        }
        Ok(())
    }

    pub fn unbind(&self, bound: &mut Bound) {
        let leave = |endpoints: &mut Vec<usize>, waiter: Option<&Waiter>| {
            endpoints.retain(|&other| other != self.index);
            if let Some((waiter, watched)) = waiter.zip(self.descriptor.as_ref()) {
                waiter.unwatch(watched.as_fd());
            }
        };
        for queue in [self.tx.queue, self.rx.queue].into_iter().flatten() {
            let queue = &mut bound.queues[queue];
            queue.forget_origins(self.index);
            leave(&mut queue.endpoints, queue.waiter.as_deref());
        }
        for counter in self.counters.into_iter().flatten() {
            let counter = &mut bound.counters[counter];
            leave(&mut counter.endpoints, counter.waiter.as_deref());
        }
        self.table.into_iter().for_each(|table| leave(&mut bound.tables[table].endpoints, None));
        self.pool.into_iter().for_each(|pool| leave(&mut bound.pools[pool].endpoints, None));
        self.events.iter().for_each(|events| leave(&mut Vec::new(), events.waiter.as_deref()));
    }

    /// Counts the end of an operation whose entry would have these flags.
    #[inline(always)]
    pub fn count(&self, bound: &mut Bound, flags: u64, succeeded: bool) {
        if flags & self.counted != 0 {
            self.record(bound, flags, 1, succeeded);
        }
    }

    #[inline(never)]
    pub(super) fn record(&self, bound: &mut Bound, flags: u64, operations: u64, succeeded: bool) {
        if let Some((_, Some(at))) = COUNTED.iter().zip(self.counters).find(|(kind, _)| flags & **kind != 0) {
            bound.counters[at].record(operations, succeeded);
        }
    }
}
