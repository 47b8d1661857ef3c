//! A domain, and the state of all its objects under one optional lock.

use std::collections::HashMap;
use std::sync::Arc;

use slab::Slab;

use crate::abi::*;
use crate::av::Table;
use crate::boundary::*;
use crate::counter::Counter;
use crate::cq::Queue;
use crate::endpoint::{Active, Pool};
use crate::fabric::{Fabric, close_parent};
use crate::info::Info;
use crate::lock::OptionalLock;
use crate::mr::Region;
use crate::{av, counter, cq, endpoint, mr, sets};

pub struct Domain {
    pub state: OptionalLock<State>,
    pub fabric: Arc<Fabric>,
    pub format: u32,
    pub mr_mode: c_int,
}

#[derive(Default)]
pub struct State {
    pub endpoints: Slab<Active>,
    pub bound: Bound,
    pub regions: HashMap<u64, Region>,
}

/// What endpoints are bound to. It is apart from them so that one can be borrowed beside it.
#[derive(Default)]
pub struct Bound {
    pub queues: Slab<Queue>,
    pub counters: Slab<Counter>,
    pub tables: Slab<Table>,
    pub pools: Slab<Pool>,
}

// SAFETY: its pointers are the program's contexts and buffers, which belong to no one thread.
unsafe impl Send for State {}

/// A handle's way to its object: an index into one of the domain's slabs.
#[derive(Clone)]
pub struct Member {
    pub domain: Arc<Domain>,
    pub index: usize,
}

impl Member {
    pub fn new(domain: &Arc<Domain>, insert: impl FnOnce(&mut State) -> usize) -> Self {
        Self { domain: domain.clone(), index: domain.state.with(insert) }
    }

    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut State, usize) -> R) -> R {
        self.domain.state.with(|state| action(state, self.index))
    }

    /// Removes its object from `slab`, unless that is in use.
    pub fn remove<T>(&self, slab: fn(&mut Bound) -> &mut Slab<T>, is_unused: fn(&T) -> bool) -> Result<()> {
        self.with(|state, index| {
            let slab = slab(&mut state.bound);
            require(is_unused(&slab[index]), FI_EBUSY).map(|()| drop(slab.remove(index)))
        })
    }

    /// The index of an object that is being bound to this one.
    pub fn sibling(&self, other: &Self) -> Result<usize> {
        require(Arc::ptr_eq(&self.domain, &other.domain), FI_EDOMAIN).map(|()| other.index)
    }
}

impl State {
    /// Has each endpoint prepare to sleep, and says whether all have nothing to do.
    pub fn arm(&mut self, endpoints: &[usize]) -> bool {
        endpoints.iter().all(|&index| self.endpoints[index].arm(&mut self.bound))
    }
}

impl Private for Arc<Domain> {
    type Public = fid_domain;
    const CLASS: usize = FI_CLASS_DOMAIN;
    const OPS: &'static fi_ops = &fi_ops { control: mr::map_raw_key, ..only_close(close) };
}

const OPS: &fi_ops_domain = &fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: av::open,
    cq_open: cq::open,
    endpoint: endpoint::open,
    scalable_ep: absent4,
    cntr_open: counter::open,
    poll_open: sets::open_poll_set,
    stx_ctx: absent4,
    srx_ctx: endpoint::open_pool,
    query_atomic: endpoint::query_atomic,
    query_collective: absent4,
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    opened: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let (fabric, info, opened) = unsafe { (Arc::<Fabric>::of(fabric), Info::read(info)?, &mut *opened) };
        // SAFETY: `FI_THREAD_DOMAIN` is that promise, and for any other model the lock is enabled below.
        let state = unsafe { OptionalLock::unlocked(State::default()) };
        // The promise does not cover event queues, which drive connected endpoints.
        if info.domain.threading != FI_THREAD_DOMAIN || info.endpoint.r#type == FI_EP_MSG {
            state.enable();
        }
        let mr_mode = match info.domain.mr_mode {
            FI_MR_BASIC => FI_MR_VIRT_ADDR | FI_MR_PROV_KEY,
            mode => mode,
        };
        let domain = Arc::new(Domain { state, fabric: fabric.clone(), format: info.format, mr_mode });
        *opened = domain.publish(fid_domain { fid: Arc::<Domain>::fid(context), ops: OPS, mr: mr::OPS });
        Ok(())
    })
}

unsafe extern "C" fn close(domain: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe { close_parent::<Domain>(domain) })
}
