//! Opening, binding, enabling and closing an endpoint, and its options.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::connection::{CM, Connection, connection_option};
use super::pool::Srx;
use super::{COUNTED, Endpoint, Ep, INJECT_BYTES, Side, calls};
use crate::abi::*;
use crate::av::Av;
use crate::boundary::*;
use crate::counter::Cntr;
use crate::cq::{Cq, Reader};
use crate::domain::{Bound, Domain, Member};
use crate::eq::{Eq, Events, Source, Subject};
use crate::info::{self, Info, RX_DEFAULT_FLAGS, TX_DEFAULT_FLAGS};
use crate::name::{Name, is_socket_format};
use crate::passive::{Pep, Request};
use crate::port::Port;
use crate::wait::Waiter;

/// Options of libfabric 2, which the 1.17 headers cannot vouch for: the largest message, tagged message,
/// access and atomic, and then the largest of each that can be injected.
const FIRST_SIZE_OPTION: c_int = 12;
const SIZE_OPTIONS: [usize; 8] = {
    let (any, atomic) = (info::MAX_MESSAGE_BYTES, weftline::limits::MAX_ATOMIC_BYTES);
    [any, any, any, atomic, INJECT_BYTES, INJECT_BYTES, INJECT_BYTES, atomic]
};
const DEFAULT_MIN_MULTI_RECV: usize = 64;

impl Private for Ep {
    type Public = fid_ep;
    const CLASS: usize = FI_CLASS_EP;
    const OPS: &'static fi_ops = &fi_ops { bind, control, ..only_close(close) };
}

const OPS: &fi_ops_ep = &fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel,
    getopt,
    setopt,
    tx_ctx: absent5,
    rx_ctx: absent5,
    rx_size_left: absent1,
    tx_size_left: absent1,
};

/// `fi_ops_collective` is a size and eleven calls, which all ignore their arguments here.
#[repr(C)]
struct NoCollectives(usize, [extern "C" fn(*mut fid_ep) -> isize; 11]);
static COLLECTIVES: NoCollectives = NoCollectives(size_of::<NoCollectives>(), [absent1; 11]);

impl Source for Ep {
    fn progress(&self) {
        self.with(|endpoint, bound| endpoint.progress(bound, &mut Reader::NONE.clone()));
    }

    fn arm(&self) -> bool {
        self.with(Endpoint::arm)
    }
}

impl Endpoint {
    fn new(mut info: Info) -> Result<Self> {
        let kind = info.endpoint.r#type;
        require(matches!(kind, FI_EP_RDM | FI_EP_MSG), FI_EINVAL)?;
        // Programs narrow the caps in one place and leave the others as they got them.
        let narrowed = Info { caps: info.caps, endpoint: info.endpoint, ..Info::default() };
        info.caps = info::capabilities(kind, &narrowed).ok_or(Errno(FI_EINVAL))?;
        require(
            info.tx.op_flags & !TX_DEFAULT_FLAGS == 0 && info.rx.op_flags & !RX_DEFAULT_FLAGS == 0,
            FI_EBADFLAGS,
        )?;
        let side = |defaults| Side { queue: None, defaults, forced: FI_COMPLETION };
        Ok(Self {
            port: Port::open()?,
            index: 0,
            subject: Subject::default(),
            enabled: false,
            tx: side(info.tx.op_flags),
            rx: side(info.rx.op_flags),
            counters: [None; 4],
            counted: 0,
            table: None,
            pool: None,
            events: None,
            descriptor: None,
            directory: Default::default(),
            connection: Connection::default(),
            min_multi_recv: DEFAULT_MIN_MULTI_RECV,
            claims: Default::default(),
            open_accesses: 0,
            attentive: kind == FI_EP_MSG || is_socket_format(info.format),
            polls: 0,
            info,
        })
    }

    /// Takes the name of the passive endpoint that `handle` is or came from, or else the one asked for.
    ///
    /// # Safety
    /// The `handle` of a connected endpoint's `info` is null or an open object.
    unsafe fn take_name(&mut self) -> Result<()> {
        let handle =
            if self.info.endpoint.r#type == FI_EP_MSG { self.info.handle } else { std::ptr::null_mut() };
        // SAFETY: promised by the caller.
        let pep = unsafe { Pep::downcast(handle) };
        // SAFETY: promised by the caller.
        let request = unsafe { Request::hand_over(handle, self.port.inner.address()) }?;
        if let Some(pep) = pep {
            self.port.name = pep.name();
        } else if let Some((client, name, called)) = request {
            self.connection = Connection::asked_by(self.port.inner.peer(&client), name);
            self.port.name = called;
        } else if is_socket_format(self.info.format) {
            self.set_socket_name(self.info.source.and_then(Name::socket))?;
        }
        Ok(())
    }

    pub(super) fn enable(&mut self) -> Result<()> {
        if self.enabled {
            return Ok(());
        }
        match self.info.endpoint.r#type {
            FI_EP_MSG => require(self.events.is_some(), FI_ENOEQ)?,
            _ => require(self.table.is_some(), FI_ENOAV)?,
        }
        require(self.tx.queue.or(self.rx.queue).is_some() || self.counted != 0, FI_ENOCQ)?;
        self.enabled = true;
        if self.attentive { self.port.expect_note() } else { Ok(()) }
    }

    fn be_watched_by(&mut self, waiter: Option<&Waiter>) -> Result<()> {
        let Some(waiter) = waiter else { return Ok(()) };
        let descriptor = self.descriptor.take().map_or_else(|| self.port.descriptor(), Ok)?;
        waiter.watch((*self.descriptor.insert(descriptor)).as_fd())
    }

    fn join(&self, endpoints: &mut Vec<usize>) {
        if !endpoints.contains(&self.index) {
            endpoints.push(self.index);
        }
    }

    fn bind_queue(&mut self, bound: &mut Bound, queue: usize, flags: u64) -> Result<()> {
        require(
            flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION) == 0 && flags & (FI_SEND | FI_RECV) != 0,
            FI_EBADFLAGS,
        )?;
        let taken = |side: &Side, direction| flags & direction != 0 && side.queue.is_some();
        require(!taken(&self.tx, FI_SEND) && !taken(&self.rx, FI_RECV), FI_EINVAL)?;
        self.be_watched_by(bound.queues[queue].waiter.as_deref())?;
        for (side, direction) in [(&mut self.tx, FI_SEND), (&mut self.rx, FI_RECV)] {
            if flags & direction != 0 {
                side.queue = Some(queue);
                side.forced = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
            }
        }
        self.join(&mut bound.queues[queue].endpoints);
        Ok(())
    }

    fn bind_counter(&mut self, bound: &mut Bound, counter: usize, flags: u64) -> Result<()> {
        require(COUNTED.iter().fold(flags, |rest, kind| rest & !kind) == 0, FI_EBADFLAGS)?;
        require(flags & self.counted == 0, FI_EINVAL)?;
        if flags != 0 {
            self.be_watched_by(bound.counters[counter].waiter.as_deref())?;
            self.join(&mut bound.counters[counter].endpoints);
        }
        self.counted |= flags;
        for (kind, slot) in COUNTED.iter().zip(&mut self.counters) {
            *slot = if flags & kind != 0 { Some(counter) } else { *slot };
        }
        Ok(())
    }

    fn unbind(&self, bound: &mut Bound) {
        let leave = |endpoints: &mut Vec<usize>, waiter: Option<&Waiter>| {
            endpoints.retain(|&other| other != self.index);
            waiter
                .zip(self.descriptor.as_ref())
                .into_iter()
                .for_each(|(waiter, watched)| waiter.unwatch(watched.as_fd()));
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
        self.events.iter().for_each(|events| leave(&mut Vec::new(), events.waiter.as_ref()));
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    opened: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let (domain, info, opened) = unsafe { (Arc::<Domain>::of(domain), Info::read(info)?, &mut *opened) };
        let mut endpoint = Endpoint::new(info)?;
        // SAFETY: the caller's contract.
        unsafe { endpoint.take_name() }?;
        if info.endpoint.r#type == FI_EP_MSG {
            domain.state.enable();
        }
        let index = domain.state.with(|state| {
            state.regions.values().try_for_each(|region| region.open_on(&mut endpoint))?;
            endpoint.index = state.endpoints.vacant_key();
            Result::Ok(state.endpoints.insert(endpoint))
        })?;
        let handle = Ep(Member { domain: domain.clone(), index });
        *opened = handle.clone().publish(fid_ep {
            fid: Ep::fid(context),
            ops: OPS,
            cm: CM,
            msg: calls::MSG,
            rma: calls::RMA,
            tagged: calls::TAGGED,
            atomic: calls::ATOMIC,
            collective: (&raw const COLLECTIVES).cast_mut().cast(),
        });
        handle.with(|endpoint, _| {
            endpoint.subject = Subject { handle: *opened as usize, context: context as usize }
        });
        Ok(())
    })
}

/// Pending operations are dropped without entries. What has completed or was injected is still delivered.
unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let handle = unsafe { Ep::free(handle) };
        let (events, subject) = handle.with(|endpoint, _| (endpoint.events.clone(), endpoint.subject));
        events.iter().for_each(|events| events.detach(subject));
        let mut endpoint = handle.0.with(|state, index| {
            let endpoint = state.endpoints.remove(index);
            endpoint.unbind(&mut state.bound);
            endpoint
        });
        events.iter().for_each(|events| events.forget(subject));
        // Dropping it waits for its peers, so that happens outside the lock.
        endpoint.turn_client_away();
        Ok(())
    })
}

impl Ep {
    fn bind_events(&self, events: &Arc<Events>) -> Result<()> {
        let subject = self.with(|endpoint, _| {
            require(endpoint.events.is_none(), FI_EINVAL)?;
            // An unconnected endpoint has no events, and its domain may have no lock.
            let driven = endpoint.info.endpoint.r#type == FI_EP_MSG;
            endpoint.be_watched_by(events.waiter.as_ref().filter(|_| driven))?;
            endpoint.events = Some(events.clone());
            Result::Ok(driven.then_some(endpoint.subject))
        })?;
        subject.into_iter().for_each(|subject| events.attach(subject, Box::new(self.clone())));
        Ok(())
    }
}

unsafe extern "C" fn bind(handle: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the caller's contract.
    let (handle, av, cq, counter, pool, eq) = unsafe {
        (
            Ep::of(handle),
            Av::downcast(other),
            Cq::downcast(other),
            Cntr::downcast(other),
            Srx::downcast(other),
            Eq::downcast(other),
        )
    };
    status(|| {
        require(!handle.with(|endpoint, _| endpoint.enabled), FI_EOPBADSTATE)?;
        if let Some(eq) = eq {
            return handle.bind_events(&eq.events);
        }
        handle.with(|endpoint, bound| match (av, cq, counter, pool) {
            (Some(av), ..) if endpoint.table.is_none() => {
                let table = *endpoint.table.insert(handle.0.sibling(&av.0)?);
                endpoint.join(&mut bound.tables[table].endpoints);
                Ok(())
            }
            (_, Some(cq), ..) => endpoint.bind_queue(bound, handle.0.sibling(&cq.member)?, flags),
            (.., Some(counter), _) => endpoint.bind_counter(bound, handle.0.sibling(&counter.member)?, flags),
            (.., Some(pool)) if endpoint.pool.is_none() && endpoint.info.endpoint.r#type == FI_EP_MSG => {
                let pool = *endpoint.pool.insert(handle.0.sibling(&pool.0)?);
                endpoint.join(&mut bound.pools[pool].endpoints);
                Ok(())
            }
            _ => Err(Errno(FI_EINVAL)),
        })
    })
}

unsafe extern "C" fn control(handle: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's contract.
    let handle = unsafe { Ep::of(handle) };
    let default_flags = |endpoint: &mut Endpoint| {
        // SAFETY: for both commands the argument points to flags.
        let flags = unsafe { &mut *argument.cast::<u64>() };
        let (side, allowed) = match *flags & (FI_SEND | FI_RECV) {
            FI_SEND => (&mut endpoint.tx, TX_DEFAULT_FLAGS | FI_SEND),
            FI_RECV => (&mut endpoint.rx, RX_DEFAULT_FLAGS | FI_RECV),
            _ => return Err(Errno(FI_EINVAL)),
        };
        if command == FI_GETOPSFLAG {
            *flags = side.defaults;
        } else {
            require(*flags & !allowed == 0, FI_EBADFLAGS)?;
            side.defaults = *flags & !(FI_SEND | FI_RECV);
        }
        Ok(())
    };
    status(|| match command {
        FI_ENABLE => handle.with(|endpoint, _| endpoint.enable()),
        FI_GETOPSFLAG | FI_SETOPSFLAG => handle.with(|endpoint, _| default_flags(endpoint)),
        _ => Err(Errno(FI_ENOSYS)),
    })
}

/// An operation that is too far along, or already complete, is left to its own entry.
unsafe extern "C" fn cancel(handle: *mut fid, context: *mut c_void) -> isize {
    count(|| {
        // The provider's own receive, and injected operations, have no context.
        require(!context.is_null(), FI_EINVAL)?;
        // SAFETY: the caller's contract.
        unsafe { Ep::of(handle) }.with(|endpoint, _| {
            let mut raw = endpoint.port.inner.raw();
            raw.find(context as u64).into_iter().for_each(|operation| raw.cancel(operation));
        });
        Ok(0)
    })
}

fn size_option(option: c_int) -> Option<usize> {
    SIZE_OPTIONS.get(usize::try_from(option.checked_sub(FIRST_SIZE_OPTION)?).ok()?).copied()
}

unsafe extern "C" fn getopt(
    handle: *mut fid,
    level: c_int,
    option: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    let answer = match (level, option) {
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => {
            // SAFETY: the caller's contract.
            Some(unsafe { Ep::of(handle) }.with(|endpoint, _| endpoint.min_multi_recv))
        }
        (FI_OPT_ENDPOINT, _) => size_option(option),
        _ => None,
    };
    // SAFETY: the caller's contract.
    unsafe {
        match answer {
            Some(answer) => status(|| copy_out(&answer.to_ne_bytes(), value, len)),
            None => connection_option(handle, level, option, value, len),
        }
    }
}

unsafe extern "C" fn setopt(
    handle: *mut fid,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller's contract.
    let (handle, value) = unsafe { (Ep::of(handle), slice(value.cast::<u8>(), len)) };
    let size = || value.try_into().map(usize::from_ne_bytes).map_err(|_| Errno(FI_EINVAL));
    status(|| match (level, option, size_option(option)) {
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, _) => {
            size().map(|size| handle.with(|endpoint, _| endpoint.min_multi_recv = size))
        }
        // A program that will keep under a limit needs nothing more from us.
        (FI_OPT_ENDPOINT, _, Some(limit)) => require(size()? <= limit, FI_EINVAL),
        _ => Err(Errno(FI_ENOPROTOOPT)),
    })
}
