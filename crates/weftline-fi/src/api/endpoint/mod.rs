//! Opening, binding, enabling and closing an endpoint, and its options.

mod cm;
mod transfers;

use std::sync::Arc;

use self::cm::CM;
pub use self::transfers::query_atomic;
use super::av::Av;
use super::connection_data::connection_option;
use super::counter::Cntr;
use super::cq::Cq;
use super::eq::Eq;
use super::passive::{Pep, Request};
use super::srx::Srx;
use crate::abi::*;
use crate::bound::Bound;
use crate::boundary::*;
use crate::cq::Reader;
use crate::domain::{Domain, Member};
use crate::endpoint::{Active, Bindings, Datagrams, Endpoint};
use crate::eq::{Events, Source, Subject};
use crate::info::{self, INJECT_BYTES, Info, RX_DEFAULT_FLAGS, TX_DEFAULT_FLAGS};
use crate::name::{Name, is_socket_format};

/// Options of later versions, which the 1.17 headers cannot vouch for.
const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
/// The largest message, tagged message, access and atomic, and then the largest of each that can be injected.
const FIRST_SIZE_OPTION: c_int = 12;
const SIZE_OPTIONS: [usize; 8] = {
    let (any, atomic) = (info::MAX_MESSAGE_BYTES, weftline::limits::MAX_ATOMIC_BYTES);
    [any, any, any, atomic, INJECT_BYTES, INJECT_BYTES, INJECT_BYTES, atomic]
};

/// The handle of an endpoint.
#[derive(Clone)]
struct Ep(Member);

impl Ep {
    fn with_any<R>(&self, action: impl FnOnce(&mut Active, &mut Bound) -> R) -> R {
        self.0.with(|state, index| action(&mut state.endpoints[index], &mut state.bound))
    }

    /// For the calls that are only in a reliable endpoint's tables.
    #[inline(always)]
    fn with<R>(&self, action: impl FnOnce(&mut Endpoint, &mut Bound) -> R) -> R {
        self.0.with(|state, index| match &mut state.endpoints[index] {
            Active::Reliable(endpoint) => action(endpoint, &mut state.bound),
            Active::Datagram(_) => unreachable!(),
        })
    }

    /// The same, if that takes no lock.
    #[inline(always)]
    fn with_unlocked(&self, action: impl FnOnce(&mut Endpoint) -> Option<()>) -> Option<()> {
        self.0.domain.state.try_unlocked(
            #[inline(always)]
            |state| action(state.endpoints.get_mut(self.0.index)?.reliable()?),
        )
    }

    /// For the calls that are only in a datagram endpoint's tables.
    fn with_datagrams<R>(&self, action: impl FnOnce(&mut Datagrams, &mut Bound) -> R) -> R {
        self.with_any(|endpoint, bound| match endpoint {
            Active::Datagram(endpoint) => action(endpoint, bound),
            Active::Reliable(_) => unreachable!(),
        })
    }
}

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

const DATAGRAM_OPS: &fi_ops_ep = &fi_ops_ep { getopt: no_option, setopt: no_option, ..*OPS };

/// Stands in for any table of transfers: a size, and calls that all ignore their arguments.
#[repr(C)]
struct Absent(usize, [extern "C" fn(*mut fid_ep) -> isize; 13]);
static ABSENT: Absent = Absent(size_of::<Absent>(), [absent1; 13]);

fn absent<Table>() -> *mut Table {
    const { assert!(size_of::<Table>() <= size_of::<Absent>()) };
    (&raw const ABSENT).cast_mut().cast()
}

impl Source for Ep {
    fn progress(&self) {
        self.with(|endpoint, bound| endpoint.progress(bound, &mut Reader::NONE.clone()));
    }

    fn arm(&self) -> bool {
        self.with(Endpoint::arm)
    }
}

/// Gives `endpoint` the name of the passive endpoint that its `info`'s handle is or came from, or else the
/// one asked for.
///
/// # Safety
/// The `handle` of a connected endpoint's `info` is null or an open object.
unsafe fn take_name(endpoint: &mut Endpoint) -> Result<()> {
    let info = endpoint.info;
    let handle = if info.endpoint.r#type == FI_EP_MSG { info.handle } else { std::ptr::null_mut() };
    // SAFETY: promised by the caller.
    let pep = unsafe { Pep::downcast(handle) };
    // SAFETY: promised by the caller.
    let request = unsafe { Request::hand_over(handle, endpoint.port.inner.address()) }?;
    if let Some(pep) = pep {
        endpoint.port.name = pep.name();
    } else if let Some((client, name, called)) = request {
        endpoint.take_request(&client, name, called);
    } else if is_socket_format(info.format) {
        endpoint.set_socket_name(info.source.and_then(Name::socket))?;
    }
    Ok(())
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
        let mut endpoint = match info.endpoint.r#type {
            FI_EP_RDM | FI_EP_MSG => {
                let mut endpoint = Endpoint::new(info)?;
                // SAFETY: the caller's contract.
                unsafe { take_name(&mut endpoint) }?;
                Active::Reliable(endpoint)
            }
            FI_EP_DGRAM => Active::Datagram(Datagrams::new(&info)?),
            _ => return Err(Errno(FI_EINVAL)),
        };
        if endpoint.is_connected() {
            domain.state.enable();
        }
        let index = domain.state.with(|state| {
            state.regions.values().try_for_each(|region| region.open_on(&mut endpoint))?;
            endpoint.own().index = state.endpoints.vacant_key();
            Result::Ok(state.endpoints.insert(endpoint))
        })?;
        let handle = Ep(Member { domain: domain.clone(), index });
        let datagram = fid_ep {
            fid: Ep::fid(context),
            ops: DATAGRAM_OPS,
            cm: CM,
            msg: transfers::DATAGRAMS,
            rma: absent(),
            tagged: absent(),
            atomic: absent(),
            collective: absent(),
        };
        let reliable = fid_ep {
            ops: OPS,
            msg: transfers::MSG,
            rma: transfers::RMA,
            tagged: transfers::TAGGED,
            atomic: transfers::ATOMIC,
            ..datagram
        };
        *opened =
            handle.clone().publish(if info.endpoint.r#type == FI_EP_DGRAM { datagram } else { reliable });
        let subject = Subject { handle: *opened as usize, context: context as usize };
        handle.with_any(|endpoint, _| endpoint.own().subject = subject);
        Ok(())
    })
}

/// Pending operations are dropped without entries. What has completed or was injected is still delivered.
unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let handle = unsafe { Ep::free(handle) };
        let (events, subject) =
            handle.with_any(|endpoint, _| (endpoint.own().events.clone(), endpoint.own().subject));
        events.iter().for_each(|events| events.detach(subject));
        let mut endpoint = handle.0.with(|state, index| {
            let mut endpoint = state.endpoints.remove(index);
            endpoint.own().unbind(&mut state.bound);
            endpoint
        });
        events.iter().for_each(|events| events.forget(subject));
        // Dropping it waits for its peers, so that happens outside the lock.
        endpoint.reliable().into_iter().for_each(Endpoint::turn_client_away);
        Ok(())
    })
}

impl Ep {
    fn bind_events(&self, events: &Arc<Events>) -> Result<()> {
        let subject = self.with_any(|endpoint, _| {
            require(endpoint.own().events.is_none(), FI_EINVAL)?;
            // An unconnected endpoint has no events, and its domain may have no lock.
            let driven = endpoint.is_connected();
            endpoint.be_watched_by(events.waiter.as_deref().filter(|_| driven))?;
            endpoint.own().events = Some(events.clone());
            Result::Ok(driven.then_some(endpoint.own().subject))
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
        require(!handle.with_any(|endpoint, _| endpoint.own().enabled), FI_EOPBADSTATE)?;
        if let Some(eq) = eq {
            return handle.bind_events(&eq.events);
        }
        handle.with_any(|endpoint, bound| {
            let counts_accesses = endpoint.reliable().is_some_and(|it| it.counts_accesses());
            let (connected, own) = (endpoint.is_connected(), endpoint.own());
            match (av, cq, counter, pool) {
                (Some(av), ..) if own.table.is_none() => {
                    let table = *own.table.insert(handle.0.sibling(&av.0)?);
                    own.join(&mut bound.tables[table].endpoints);
                    Ok(())
                }
                (_, Some(cq), ..) => {
                    own.bind_queue(bound, handle.0.sibling(&cq.member)?, flags)?;
                    endpoint.be_watched_by(cq.waiter.as_deref())
                }
                (.., Some(counter), _) => {
                    require(
                        counts_accesses || flags & (FI_REMOTE_READ | FI_REMOTE_WRITE) == 0,
                        FI_EBADFLAGS,
                    )?;
                    own.bind_counter(bound, handle.0.sibling(&counter.member)?, flags)?;
                    endpoint.be_watched_by(counter.waiter.as_deref().filter(|_| flags != 0))
                }
                (.., Some(pool)) if own.pool.is_none() && connected => {
                    let pool = *own.pool.insert(handle.0.sibling(&pool.0)?);
                    own.join(&mut bound.pools[pool].endpoints);
                    Ok(())
                }
                _ => Err(Errno(FI_EINVAL)),
            }
        })
    })
}

unsafe extern "C" fn control(handle: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's contract.
    let handle = unsafe { Ep::of(handle) };
    let default_flags = |own: &mut Bindings| {
        // SAFETY: for both commands the argument points to flags.
        let flags = unsafe { &mut *argument.cast::<u64>() };
        let (side, allowed) = match *flags & (FI_SEND | FI_RECV) {
            FI_SEND => (&mut own.tx, TX_DEFAULT_FLAGS | FI_SEND),
            FI_RECV => (&mut own.rx, RX_DEFAULT_FLAGS | FI_RECV),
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
        FI_ENABLE => handle.with_any(|endpoint, _| match endpoint {
            Active::Reliable(endpoint) => endpoint.enable(),
            Active::Datagram(endpoint) => endpoint.own.enable(FI_EP_DGRAM),
        }),
        FI_GETOPSFLAG | FI_SETOPSFLAG => handle.with_any(|endpoint, _| default_flags(endpoint.own())),
        _ => Err(Errno(FI_ENOSYS)),
    })
}

/// An operation that is too far along, or already complete, is left to its own entry.
unsafe extern "C" fn cancel(handle: *mut fid, context: *mut c_void) -> isize {
    count(|| {
        // The provider's own receive, and injected operations, have no context.
        require(!context.is_null(), FI_EINVAL)?;
        // SAFETY: the caller's contract.
        unsafe { Ep::of(handle) }.with_any(|endpoint, bound| match endpoint {
            Active::Reliable(endpoint) => {
                let mut raw = endpoint.port.inner.raw();
                raw.find(context as u64).into_iter().for_each(|operation| raw.cancel(operation));
            }
            Active::Datagram(endpoint) => endpoint.cancel(bound, context),
        });
        Ok(0)
    })
}

extern "C" fn no_option<Value, Len>(_: *mut fid, _level: c_int, _option: c_int, _: Value, _: Len) -> c_int {
    -FI_ENOPROTOOPT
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
        (FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P) => {
            // SAFETY: the caller's contract.
            return status(|| unsafe { copy_out(&FI_HMEM_P2P_ENABLED.to_ne_bytes(), value, len) });
        }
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
        // We copy between GPUs directly where we can, and through the host where we cannot.
        (FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, _) => {
            let choice = value.try_into().map(c_int::from_ne_bytes).map_err(|_| Errno(FI_EINVAL))?;
            require(matches!(choice, FI_HMEM_P2P_ENABLED | FI_HMEM_P2P_PREFERRED), FI_EOPNOTSUPP)
        }
        (FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, _) => {
            let needed = handle.with(|endpoint, _| endpoint.info.caps & FI_HMEM != 0);
            require(value != [0] || !needed, FI_EOPNOTSUPP)
        }
        // A program that will keep under a limit needs nothing more from us.
        (FI_OPT_ENDPOINT, _, Some(limit)) => require(size()? <= limit, FI_EINVAL),
        _ => Err(Errno(FI_ENOPROTOOPT)),
    })
}
