//! Wait sets, poll sets and `fi_trywait`: the ways to watch several queues and counters at once.

use std::sync::{Arc, Mutex};

use super::counter::Cntr;
use super::cq::Cq;
use super::eq::Eq;
use super::wait::{self, WaitSet};
use crate::abi::*;
use crate::boundary::*;
use crate::domain::Domain;
use crate::fabric::Fabric;
use crate::lock::lock;
use crate::wait::Waiter;

const WAIT_OPS: &fi_ops_wait = &fi_ops_wait { size: size_of::<fi_ops_wait>(), wait };

/// Something that a program can sleep on.
enum Waitable<'a> {
    Queue(&'a Cq),
    Counter(&'a Cntr),
    Events(&'a Eq),
    Set(&'a WaitSet),
}

impl Waitable<'_> {
    /// # Safety
    /// `handle` is null or an open object, which outlives the result.
    unsafe fn of(handle: *mut fid) -> Option<Self> {
        // SAFETY: promised by the caller.
        unsafe {
            (Cq::downcast(handle).map(Self::Queue))
                .or(Cntr::downcast(handle).map(Self::Counter))
                .or(Eq::downcast(handle).map(Self::Events))
                .or(WaitSet::downcast(handle).map(Self::Set))
        }
    }

    fn waiter(&self) -> Option<&Waiter> {
        match self {
            Self::Queue(queue) => queue.waiter.as_deref(),
            Self::Counter(counter) => counter.waiter.as_deref(),
            Self::Events(eq) => eq.events.waiter.as_deref(),
            Self::Set(set) => Some(&set.waiter),
        }
    }

    fn is_idle(&self) -> bool {
        match self {
            Self::Queue(queue) => queue.is_idle(),
            Self::Counter(counter) => counter.is_idle(),
            Self::Events(eq) => eq.events.is_idle(),
            Self::Set(set) => set.waiter.members().iter().all(|&member| {
                // SAFETY: a member leaves the list before it closes, and we hold the list's lock.
                unsafe { Self::of(member as *mut fid) }.is_some_and(|member| member.is_idle())
            }),
        }
    }
}

/// Every bell is armed before anything is looked at, since the objects may share one.
fn prepare_to_sleep(objects: &[Waitable<'_>]) -> bool {
    objects.iter().filter_map(Waitable::waiter).for_each(Waiter::arm);
    let is_idle = objects.iter().all(Waitable::is_idle);
    objects.iter().filter_map(Waitable::waiter).for_each(Waiter::refresh);
    is_idle
}

pub unsafe extern "C" fn trywait(_fabric: *mut fid_fabric, objects: *mut *mut fid, count: c_int) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let objects: Option<Vec<_>> = unsafe {
            slice(objects, count.max(0) as usize).iter().map(|&object| Waitable::of(object)).collect()
        };
        require(prepare_to_sleep(&objects.ok_or(Errno(FI_EINVAL))?), FI_EAGAIN)
    })
}

pub unsafe extern "C" fn open_wait_set(
    fabric: *mut fid_fabric,
    attributes: *mut fi_wait_attr,
    opened: *mut *mut fid_wait,
) -> c_int {
    // SAFETY: the caller's contract.
    let (fabric, attributes, opened) = unsafe { (Arc::<Fabric>::of(fabric), &*attributes, &mut *opened) };
    status(|| {
        require(attributes.flags == 0, FI_EBADFLAGS)?;
        // SAFETY: the set is null.
        let waiter = unsafe { wait::waiter_for(attributes.wait_obj, std::ptr::null_mut()) }?;
        let set = WaitSet { waiter: waiter.ok_or(Errno(FI_EINVAL))?, _fabric: fabric.clone() };
        *opened = set.publish(fid_wait { fid: WaitSet::fid(std::ptr::null_mut()), ops: WAIT_OPS });
        Ok(())
    })
}

unsafe extern "C" fn wait(set: *mut fid_wait, timeout_ms: c_int) -> c_int {
    // SAFETY: the caller's contract.
    let set = unsafe { WaitSet::of(set) };
    let attempt = || require(!prepare_to_sleep(&[Waitable::Set(set)]), FI_EAGAIN);
    status(|| set.waiter.block(timeout_ms, attempt, || true).map_err(wait::timed_out))
}

struct PollSet {
    domain: Arc<Domain>,
    /// The handles of queues and counters, which cannot close while they are here.
    members: Mutex<Vec<*mut fid>>,
}

impl Private for PollSet {
    type Public = fid_poll;
    const CLASS: usize = FI_CLASS_POLL;
    const OPS: &'static fi_ops = &only_close(close_poll_set);
}

const POLL_OPS: &fi_ops_poll = &fi_ops_poll {
    size: size_of::<fi_ops_poll>(),
    poll,
    poll_add: change::<true>,
    poll_del: change::<false>,
};

pub unsafe extern "C" fn open_poll_set(
    domain: *mut fid_domain,
    attributes: *mut fi_poll_attr,
    opened: *mut *mut fid_poll,
) -> c_int {
    // SAFETY: the caller's contract.
    let (domain, attributes, opened) = unsafe { (Arc::<Domain>::of(domain), &*attributes, &mut *opened) };
    status(|| {
        require(attributes.flags == 0, FI_EBADFLAGS)?;
        let set = PollSet { domain: domain.clone(), members: Mutex::default() };
        *opened = set.publish(fid_poll { fid: PollSet::fid(std::ptr::null_mut()), ops: POLL_OPS });
        Ok(())
    })
}

unsafe extern "C" fn close_poll_set(set: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        require(lock(unsafe { &PollSet::of(set).members }).is_empty(), FI_EBUSY)?;
        // SAFETY: the caller's contract.
        drop(unsafe { PollSet::free(set) });
        Ok(())
    })
}

unsafe extern "C" fn change<const ADD: bool>(set: *mut fid_poll, handle: *mut fid, flags: u64) -> c_int {
    // SAFETY: the caller's contract.
    let (set, object) = unsafe { (PollSet::of(set), Waitable::of(handle)) };
    status(|| {
        require(flags == 0, FI_EBADFLAGS)?;
        let member = match object {
            Some(Waitable::Queue(queue)) => &queue.member,
            Some(Waitable::Counter(counter)) => &counter.member,
            _ => return Err(Errno(FI_EINVAL)),
        };
        require(Arc::ptr_eq(&member.domain, &set.domain), FI_EDOMAIN)?;
        let mut members = lock(&set.members);
        require(members.contains(&handle) != ADD, FI_EINVAL)?;
        members.retain(|&other| other != handle);
        members.extend(ADD.then_some(handle));
        member.with(|state, index| {
            let sets = match object {
                Some(Waitable::Queue(_)) => &mut state.bound.queues[index].poll_sets,
                _ => &mut state.bound.counters[index].poll_sets,
            };
            *sets = if ADD { *sets + 1 } else { *sets - 1 };
        });
        Ok(())
    })
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, room: c_int) -> c_int {
    count(|| {
        // SAFETY: the caller's contract.
        let mut members = lock(unsafe { &PollSet::of(set).members });
        let (mut found, mut looked) = (0, 0);
        while looked < members.len() && found < room.max(0) as usize {
            let handle = members[looked];
            // SAFETY: a member is open.
            let has_news = match unsafe { Waitable::of(handle) } {
                Some(Waitable::Queue(queue)) => queue.poll(),
                Some(Waitable::Counter(counter)) => counter.poll(),
                _ => false,
            };
            if has_news {
                // SAFETY: the member is open, and `found` is within the caller's array.
                unsafe { contexts.add(found).write((*handle).context) };
                found += 1;
            }
            looked += 1;
        }
        // Those that there was no room for go first next time.
        members.rotate_left(looked);
        Ok(found)
    }) as c_int
}
