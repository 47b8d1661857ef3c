//! What the handles that a program can sleep on have in common: a waiter of their own, or a wait set's.

use std::sync::Arc;

use crate::abi::*;
use crate::boundary::*;
use crate::fabric::Fabric;
use crate::wait::Waiter;

/// Its members share its waiter.
pub struct WaitSet {
    pub waiter: Arc<Waiter>,
    pub _fabric: Arc<Fabric>,
}

impl Private for WaitSet {
    type Public = fid_wait;
    const CLASS: usize = FI_CLASS_WAIT;
    const OPS: &'static fi_ops = &fi_ops { control: control_wait_set, ..only_close(close_wait_set) };
}

unsafe extern "C" fn close_wait_set(set: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        require(unsafe { WaitSet::of(set) }.waiter.members().is_empty(), FI_EBUSY)?;
        // SAFETY: the caller's contract.
        drop(unsafe { WaitSet::free(set) });
        Ok(())
    })
}

unsafe extern "C" fn control_wait_set(set: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe { control(Some(&WaitSet::of(set).waiter), command, argument) })
}

/// The waiter for a new object whose attributes ask for this kind of wait object.
///
/// # Safety
/// With `FI_WAIT_SET`, `set` is null or an open object.
pub unsafe fn waiter_for(wait_object: u32, set: *mut fid_wait) -> Result<Option<Arc<Waiter>>> {
    Ok(Some(match wait_object {
        FI_WAIT_NONE => return Ok(None),
        FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD => Arc::new(Waiter::new()?),
        // SAFETY: promised by the caller.
        FI_WAIT_SET => unsafe { WaitSet::downcast(set.cast()) }.ok_or(Errno(FI_EINVAL))?.waiter.clone(),
        _ => return Err(Errno(FI_ENOSYS)),
    }))
}

/// For the waits that have an error of their own for running out of time.
pub fn timed_out(errno: Errno) -> Errno {
    if errno == Errno(FI_EAGAIN) { Errno(FI_ETIMEDOUT) } else { errno }
}

/// Makes a new queue or counter known to its waiter.
pub fn join<H>(waiter: Option<&Waiter>, handle: *mut H) {
    waiter.into_iter().for_each(|waiter| waiter.members().push(handle as usize));
}

/// Undoes [`join`] if `close` succeeds. No wait set looks at the object meanwhile.
pub fn leave(waiter: Option<&Waiter>, handle: *mut fid, close: impl FnOnce() -> Result<()>) -> Result<()> {
    let members = waiter.map(Waiter::members);
    close()?;
    members.into_iter().for_each(|mut members| members.retain(|&member| member != handle as usize));
    Ok(())
}

/// Answers `fi_control` for an object that may have a waiter.
///
/// # Safety
/// The caller's contract for `fi_control`.
pub unsafe fn control(waiter: Option<&Waiter>, command: c_int, argument: *mut c_void) -> Result<()> {
    let answer = match command {
        FI_GETWAIT => waiter.ok_or(Errno(FI_ENODATA))?.offer()?,
        FI_GETWAITOBJ => waiter.map_or(FI_WAIT_NONE, |_| FI_WAIT_FD) as c_int,
        _ => return Err(Errno(FI_ENOSYS)),
    };
    // SAFETY: for both commands the argument points to an `int`.
    unsafe { argument.cast::<c_int>().write(answer) };
    Ok(())
}
