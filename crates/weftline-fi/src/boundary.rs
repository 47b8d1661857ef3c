//! What every call from C needs: error numbers, a stop for panics, and the objects behind handles.
//!
//! Throughout this crate, "the caller's contract" is what libfabric's manual demands of a call's
//! arguments: handles are open and of the right class, and pointers are valid for their stated
//! lengths, until the call returns or, for a transfer's buffers, until it completes.

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use weftline::raw::Bytes;
use weftline_sys::c_library::errno_of;

use crate::abi::*;

/// A positive `FI_E*` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        Self(errno_of(&error).unwrap_or(FI_EINVAL))
    }
}

#[inline(always)]
pub fn require(condition: bool, otherwise: c_int) -> Result<()> {
    if condition { Ok(()) } else { Err(Errno(otherwise)) }
}

/// Runs a call that returns a count or a negated error number.
#[inline(always)]
pub fn count(call: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(count)) => count as isize,
        Ok(Err(Errno(number))) => -(number as isize),
        Err(_) => -(FI_EOTHER as isize),
    }
}

/// Tries a call's work in place. Without an answer nothing was done, and the call goes on the general way.
#[inline(always)]
pub fn attempt(call: impl FnOnce() -> Option<usize>) -> Option<isize> {
    catch_unwind(AssertUnwindSafe(call)).map_or(Some(-(FI_EOTHER as isize)), |count| Some(count? as isize))
}

/// Runs a call that returns zero or a negated error number.
#[inline(always)]
pub fn status(call: impl FnOnce() -> Result<()>) -> c_int {
    count(|| call().map(|()| 0)) as c_int
}

/// A libfabric object: the struct `C` that the caller sees, then our own part.
#[repr(C)]
pub struct Object<C, T> {
    public: C,
    private: T,
}

/// Our part of the objects whose C struct is `Public`.
pub trait Private: Sized {
    type Public;
    const CLASS: usize;
    const OPS: &'static fi_ops;

    fn fid(context: *mut c_void) -> fid {
        fid { fclass: Self::CLASS, context, ops: Self::OPS }
    }

    /// Makes the handle, which lives until [`Private::free`].
    fn publish(self, public: Self::Public) -> *mut Self::Public {
        Box::into_raw(Box::new(Object { public, private: self })).cast()
    }

    /// # Safety
    /// `handle` came from this type's `publish`, and is not freed during `'a`.
    #[inline(always)]
    unsafe fn of<'a, H>(handle: *mut H) -> &'a Self {
        // SAFETY: `publish` made the handle from a boxed `Object`, whose first field is at its start.
        unsafe { &(*handle.cast::<Object<Self::Public, Self>>()).private }
    }

    /// # Safety
    /// `handle` is null or an open libfabric object, which is not freed during `'a`.
    unsafe fn downcast<'a>(handle: *mut fid) -> Option<&'a Self> {
        // SAFETY: every object starts with a `fid`. Another provider's has another `close`.
        let ours = unsafe {
            let fid = handle.as_ref()?;
            fid.fclass == Self::CLASS && std::ptr::fn_addr_eq((*fid.ops).close, Self::OPS.close)
        };
        // SAFETY: only `Self::fid` pairs this class with these operations.
        ours.then(|| unsafe { Self::of(handle) })
    }

    /// # Safety
    /// `handle` came from this type's `publish`, and is never used again.
    unsafe fn free(handle: *mut fid) -> Self {
        // SAFETY: `publish` made the handle with `Box::into_raw`.
        unsafe { Box::from_raw(handle.cast::<Object<Self::Public, Self>>()) }.private
    }
}

/// Closes an object unless it has children.
///
/// # Safety
/// The caller's contract for `fi_close`.
pub unsafe fn close_parent<T>(handle: *mut fid) -> Result<()>
where
    Arc<T>: Private,
{
    // SAFETY: promised by the caller.
    require(Arc::strong_count(unsafe { Arc::<T>::of(handle) }) == 1, FI_EBUSY)?;
    // SAFETY: promised by the caller.
    drop(unsafe { Arc::<T>::free(handle) });
    Ok(())
}

/// The operations of an object that can only be closed.
pub const fn only_close(close: unsafe extern "C" fn(*mut fid) -> c_int) -> fi_ops {
    fi_ops { size: size_of::<fi_ops>(), close, bind: absent3, control: absent3, ops_open: absent5 }
}

/// Fillers for the slots of operations that we do not have, by their number of arguments.
macro_rules! absent {
    ($($name:ident($($argument:ident)*))*) => {$(
        pub extern "C" fn $name<R: From<i16>, $($argument),*>($(_: $argument),*) -> R {
            R::from(-FI_ENOSYS as i16)
        }
    )*};
}
absent!(absent1(A) absent2(A B) absent3(A B C) absent4(A B C D) absent5(A B C D E));
absent!(absent6(A B C D E F) absent7(A B C D E F G) absent8(A B C D E F G H));

/// # Safety
/// Unless `len` is zero, `start` is valid for `len` elements during `'a`.
#[inline(always)]
pub unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: promised by the caller; C passes null with a length of zero.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// # Safety
/// As for [`slice`].
#[inline(always)]
pub unsafe fn many<'a>(parts: *const iovec, count: usize) -> &'a [Bytes] {
    // SAFETY: promised by the caller, and `Bytes` is laid out as an `iovec`.
    unsafe { slice(parts.cast(), count) }
}

/// # Safety
/// `text` is null or a C string that lives for `'a`.
pub unsafe fn text<'a>(text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: promised by the caller.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.map(|text| text.to_str().map_err(|_| Errno(FI_EINVAL))).transpose()
}

/// Copies as much of `bytes` as fits in `*len`, then sets `*len` to their whole length.
///
/// # Safety
/// `len` is valid, and `buffer` is null or valid for `*len` bytes.
pub unsafe fn copy_out(bytes: &[u8], buffer: *mut c_void, len: *mut usize) -> Result<()> {
    // SAFETY: promised by the caller.
    let room = unsafe { len.replace(bytes.len()) };
    require(!buffer.is_null() || bytes.is_empty(), FI_ETOOSMALL)?;
    // SAFETY: promised by the caller, and no more than `room` bytes are written.
    unsafe { buffer.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len().min(room)) };
    require(bytes.len() <= room, FI_ETOOSMALL)
}

/// Copies as much of `text` as fits in `room` bytes, with a terminator.
///
/// # Safety
/// `buffer` is null or valid for `room` bytes.
pub unsafe fn copy_text_out(text: &[u8], buffer: *mut c_char, room: usize) {
    if !buffer.is_null() && room > 0 {
        let len = text.len().min(room - 1);
        // SAFETY: promised by the caller, and `len` is below `room`.
        unsafe {
            buffer.cast::<u8>().copy_from(text.as_ptr(), len);
            buffer.add(len).write(0);
        }
    }
}
