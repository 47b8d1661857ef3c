//! The calls on a counter.

use std::sync::Arc;

use super::wait;
use crate::abi::*;
use crate::boundary::*;
use crate::counter::{Counter, Counts};
use crate::domain::{Domain, Member};
use crate::wait::Waiter;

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
    fn read(&self) -> Counts {
        self.member.with(|state, index| {
            state.drive_counter(index, |_, _| ());
            state.bound.counters[index].read()
        })
    }

    /// Makes progress, and says whether it has changed since the last call.
    pub fn poll(&self) -> bool {
        let now = self.read();
        self.member.with(|state, index| state.bound.counters[index].poll(now))
    }

    /// Prepares to sleep, and says whether nothing has happened since the last read.
    pub fn is_idle(&self) -> bool {
        self.member.with(|state, index| {
            let mut idle = true;
            // An endpoint is not bound to the counters of regions, and so is first watched here.
            let is_watched = state.bound.counters[index].regions == 0;
            state.drive_counter(index, |endpoint, bound| {
                idle &= (is_watched || endpoint.be_watched_by(self.waiter.as_deref()).is_ok())
                    && endpoint.arm(bound);
            });
            !state.bound.counters[index].take_news() && idle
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
        let waiter = unsafe { wait::waiter_for(attributes.wait_obj, attributes.wait_set) }?;
        let counter = Counter::new(waiter.clone());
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
        let is_unused =
            |counter: &Counter| counter.endpoints.len() + counter.regions + counter.poll_sets == 0;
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
    let mut counts = Counts::default();
    status(|| {
        // SAFETY: the caller's contract.
        counts = unsafe { Cntr::of(counter) }.read();
        Ok(())
    });
    if ERRORS { counts.errors } else { counts.successes }
}

unsafe extern "C" fn write<const ERRORS: bool, const ADD: bool>(counter: *mut fid_cntr, value: u64) -> c_int {
    let change = |counts: &mut Counts| {
        let count = if ERRORS { &mut counts.errors } else { &mut counts.successes };
        *count = if ADD { count.wrapping_add(value) } else { value };
    };
    status(|| {
        // SAFETY: the caller's contract.
        unsafe { Cntr::of(counter) }.member.with(|state, index| state.bound.counters[index].write(change));
        Ok(())
    })
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, timeout_ms: c_int) -> c_int {
    // SAFETY: the caller's contract.
    let counter = unsafe { Cntr::of(counter) };
    status(|| {
        let errors_before = counter.member.with(|state, index| state.bound.counters[index].errors());
        let attempt = || match counter.read() {
            Counts { successes, .. } if successes >= threshold => Ok(()),
            Counts { errors, .. } => Err(Errno(if errors == errors_before { FI_EAGAIN } else { FI_EAVAIL })),
        };
        let waiter = counter.waiter.as_ref().ok_or(Errno(FI_EINVAL))?;
        waiter.block(timeout_ms, attempt, || counter.is_idle()).map_err(wait::timed_out)
    })
}
