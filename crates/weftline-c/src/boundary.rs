//! What every call from C needs: a stop for panics, and checked ways from pointers to values.

use std::any::Any;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use weftline::raw::Bytes;
use weftline::{Error, Result, Wait};

use crate::status::{self, WEFTLINE_INTERNAL, WEFTLINE_OK, weftline_status};

#[inline(always)]
pub(crate) fn call(body: impl FnOnce() -> Result<()>) -> weftline_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => WEFTLINE_OK,
        Ok(Err(error)) => status::report(&error),
        Err(panic) => report_panic(panic),
    }
}

/// Tries a call's work in place. Without a status nothing was done, and the call goes on the general way.
#[inline(always)]
pub(crate) fn attempt(body: impl FnOnce() -> Option<()>) -> Option<weftline_status> {
    catch_unwind(AssertUnwindSafe(body))
        .map_or_else(|panic| Some(report_panic(panic)), |done| done.map(|()| WEFTLINE_OK))
}

#[cold]
fn report_panic(panic: Box<dyn Any + Send>) -> weftline_status {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no reason given");
    status::fail(WEFTLINE_INTERNAL, format!("a bug in Weftline: {text}"))
}

#[cold]
fn null(name: &str) -> Error {
    Error::Invalid(format!("`{name}` is null"))
}

/// # Safety
/// `pointer` is null, or valid for `'a`.
#[inline(always)]
pub(crate) unsafe fn given<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: as the caller says.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// # Safety
/// As for [`given`], and nothing else uses it meanwhile.
#[inline(always)]
pub(crate) unsafe fn given_mut<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: as the caller says.
    unsafe { pointer.as_mut() }.ok_or_else(|| null(name))
}

/// Where a result goes.
///
/// # Safety
/// As for [`given`].
#[inline(always)]
pub(crate) unsafe fn out<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: as the caller says, and nothing is assumed of what it holds.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(name))
}

/// Stores a result that the caller may not want.
///
/// # Safety
/// As for [`given`].
#[inline(always)]
pub(crate) unsafe fn offer<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: as the caller says.
        unsafe { pointer.write(value) }
    }
}

/// Makes a handle, which lives until [`take`]. After a failure it is null.
///
/// # Safety
/// As for [`given`].
pub(crate) unsafe fn create<T>(
    handle: *mut *mut T,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> weftline_status {
    call(|| {
        // SAFETY: as the caller says.
        let handle = unsafe { out(handle, name) }?.write(std::ptr::null_mut());
        *handle = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// # Safety
/// `handle` is null, or came from [`create`] and is never used again.
pub(crate) unsafe fn take<T>(handle: *mut T) -> Option<T> {
    // SAFETY: `create` made it with `Box::into_raw`.
    (!handle.is_null()).then(|| *unsafe { Box::from_raw(handle) })
}

/// # Safety
/// As for [`take`].
pub(crate) unsafe fn taken<T>(handle: *mut T, name: &str) -> Result<T> {
    // SAFETY: as the caller says.
    unsafe { take(handle) }.ok_or_else(|| null(name))
}

/// # Safety
/// As for [`take`].
pub(crate) unsafe fn free<T>(handle: *mut T) {
    call(|| {
        // SAFETY: as the caller says.
        drop(unsafe { take(handle) });
        Ok(())
    });
}

/// Bytes that need no error, and no thought for null.
#[inline(always)]
pub(crate) fn plain_bytes(start: *const c_void, len: usize) -> Option<Bytes> {
    (!start.is_null() && len <= isize::MAX as usize).then(|| Bytes::new(start.cast(), len))
}

#[inline(always)]
pub(crate) fn bytes(start: *const c_void, len: usize, name: &str) -> Result<Bytes> {
    if start.is_null() && len > 0 {
        return Err(null(name));
    }
    if len > isize::MAX as usize {
        return Err(Error::Invalid(format!("`{name}` has a length of {}", len as isize)));
    }
    Ok(Bytes::new(start.cast(), len))
}

/// # Safety
/// `start` is null, or valid for `count` elements during `'a`.
#[inline(always)]
pub(crate) unsafe fn slice<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    bytes(start.cast(), count.saturating_mul(size_of::<T>()), name)?;
    // SAFETY: as the caller says; C passes null with a count of zero.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } })
}

/// # Safety
/// As for [`slice()`], and nothing else uses the bytes meanwhile.
#[inline(always)]
pub(crate) unsafe fn slice_mut<'a>(start: *mut c_void, len: usize, name: &str) -> Result<&'a mut [u8]> {
    let start = bytes(start, len, name)?.start;
    // SAFETY: as in `slice`.
    Ok(if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(start, len) } })
}

/// # Safety
/// `text` is null, or a C string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    if text.is_null() {
        return Err(null(name));
    }
    // SAFETY: as the caller says.
    unsafe { CStr::from_ptr(text) }.to_str().map_err(|_| Error::Invalid(format!("`{name}` is not UTF-8")))
}

/// Writes `text` and a terminator, or nothing if they do not fit.
///
/// # Safety
/// `buffer` is null, or valid for `size` bytes.
pub(crate) unsafe fn write_text(text: &str, buffer: *mut c_char, size: usize) -> Result<()> {
    if size <= text.len() {
        return Err(Error::Invalid(format!("the text needs {} bytes, and has {size}", text.len() + 1)));
    }
    let start = bytes(buffer.cast(), size, "text")?.start;
    // SAFETY: as the caller says, and both writes are within `size`.
    unsafe {
        start.copy_from(text.as_ptr(), text.len());
        start.add(text.len()).write(0);
    }
    Ok(())
}

/// As `poll` takes it: less than zero is for ever.
#[inline(always)]
pub(crate) fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub(crate) fn wait<W: Wait>(mut future: W, timeout: Option<Duration>) -> Result<W::Output> {
    future.wait_for(timeout.unwrap_or(Duration::MAX)).ok_or_else(Error::timed_out)
}
