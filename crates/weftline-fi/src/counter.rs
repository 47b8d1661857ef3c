//! Counters of completed operations.

use std::sync::Arc;

use crate::abi::*;
use crate::boundary::*;
use crate::cq::Reader;
use crate::domain::{Domain, Member};
use crate::wait::{self, Waiter};

#[derive(Default)]
pub struct Counter {
    successes: u64,
    errors: u64,
    /// Both, as the program last read them.
    seen: (u64, u64),
    /// Both, as a poll set last saw them or the program last wrote them.
    polled: (u64, u64),
    pub endpoints: Vec<usize>,
    pub poll_sets: usize,
    pub waiter: Option<Arc<Waiter>>,
}

impl Counter {
    pub fn record(&mut self, succeeded: bool) {
        self.change(|counter| match succeeded {
            true => counter.successes = counter.successes.wrapping_add(1),
            false => counter.errors = counter.errors.wrapping_add(1),
        });
    }

    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        self.waiter.iter().for_each(|waiter| waiter.notify());
    }
}

pub struct Cntr {
    pub member: Member,
    pub waiter: Option<Arc<Waiter>>,
}

impl Private for Cntr {
    type Public = fid_cntr;
    const CLASS: usize = FI_CLASS_CNTR;
    const OPS: &'static fi_ops = &fi_ops { control, ..only_close(close) };
}

const OPS: &fi_ops_cntr = &fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: read::<false>,
    readerr: read::<true>,
    add: write::<false, true>,
    set: write::<false, false>,
    adderr: write::<true, true>,
    seterr: write::<true, false>,
    wait,
};

impl Cntr {
    /// Drives its endpoints, and returns the successes and the errors.
    fn read(&self) -> (u64, u64) {
        self.member.with(|state, index| {
            for at in 0..state.bound.counters[index].endpoints.len() {
                let endpoint = state.bound.counters[index].endpoints[at];
                state.endpoints[endpoint].progress(&mut state.bound, &mut Reader::NONE.clone());
            }
            let counter = &mut state.bound.counters[index];
            counter.seen = (counter.successes, counter.errors);
            counter.seen
        })
    }

    /// Makes progress, and says whether it has changed since the last call.
    pub fn poll(&self) -> bool {
        let now = self.read();
        self.member
            .with(|state, index| std::mem::replace(&mut state.bound.counters[index].polled, now) != now)
    }

    /// Prepares to sleep, and says whether nothing has happened since the last read.
    pub fn is_idle(&self) -> bool {
        self.member.with(|state, index| {
            let idle = state.arm(&state.bound.counters[index].endpoints.clone());
            let counter = &mut state.bound.counters[index];
            let now = (counter.successes, counter.errors);
            std::mem::replace(&mut counter.seen, now) == now && idle
        })
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cntr_attr,
    opened: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    let (domain, attributes, opened) = unsafe { (Arc::<Domain>::of(domain), &*attributes, &mut *opened) };
    status(|| {
        require(attributes.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
        require(attributes.flags == 0, FI_EBADFLAGS)?;
        // SAFETY: the caller's contract.
        let waiter = unsafe { Waiter::of_kind(attributes.wait_obj, attributes.wait_set) }?;
        let counter = Counter { waiter: waiter.clone(), ..Counter::default() };
        let member = Member::new(domain, |state| state.bound.counters.insert(counter));
        *opened =
            Cntr { member, waiter: waiter.clone() }.publish(fid_cntr { fid: Cntr::fid(context), ops: OPS });
        wait::join(waiter.as_deref(), *opened);
        Ok(())
    })
}

unsafe extern "C" fn close(counter: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let Cntr { member, waiter } = unsafe { Cntr::of(counter) };
        let is_unused = |counter: &Counter| counter.endpoints.is_empty() && counter.poll_sets == 0;
        wait::leave(waiter.as_deref(), counter, || member.remove(|bound| &mut bound.counters, is_unused))?;
        // SAFETY: the caller's contract.
        drop(unsafe { Cntr::free(counter) });
        Ok(())
    })
}

unsafe extern "C" fn control(counter: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe { wait::control(Cntr::of(counter).waiter.as_deref(), command, argument) })
}

unsafe extern "C" fn read<const ERRORS: bool>(counter: *mut fid_cntr) -> u64 {
    let mut counts = (0, 0);
    status(|| {
        // SAFETY: the caller's contract.
        counts = unsafe { Cntr::of(counter) }.read();
        Ok(())
    });
    if ERRORS { counts.1 } else { counts.0 }
}

unsafe extern "C" fn write<const ERRORS: bool, const ADD: bool>(counter: *mut fid_cntr, value: u64) -> c_int {
    let change = |counter: &mut Counter| {
        let count = if ERRORS { &mut counter.errors } else { &mut counter.successes };
        *count = if ADD { count.wrapping_add(value) } else { value };
        counter.polled = (counter.successes, counter.errors);
    };
    status(|| {
        // SAFETY: the caller's contract.
        unsafe { Cntr::of(counter) }.member.with(|state, index| state.bound.counters[index].change(change));
        Ok(())
    })
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, timeout_ms: c_int) -> c_int {
    // SAFETY: the caller's contract.
    let counter = unsafe { Cntr::of(counter) };
    status(|| {
        let errors_before = counter.member.with(|state, index| state.bound.counters[index].errors);
        let attempt = || match counter.read() {
            (successes, _) if successes >= threshold => Ok(()),
            (_, errors) => Err(Errno(if errors == errors_before { FI_EAGAIN } else { FI_EAVAIL })),
        };
        let waiter = counter.waiter.as_ref().ok_or(Errno(FI_EINVAL))?;
        waiter.block(timeout_ms, attempt, || counter.is_idle()).map_err(wait::timed_out)
    })
}
