//! libibverbs and librdmacm behind types that own their objects.
//!
//! Each object holds what it was made from, so that they are destroyed in an order that the kernel accepts.

mod cm;
pub mod cm_sys;
mod declare;
mod device;
#[cfg(test)]
mod layout;
mod memory;
mod queues;
pub mod sys;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub use cm::{CmChannel, CmEvent, CmId};
pub use device::{Device, devices};
pub use memory::{Registration, Window};
pub use queues::{CompletionQueue, QueuePair, RawPair, RawQueue, SharedQueue, XrcDomain};

/// Names the call in an error, and keeps the error's kind.
fn in_call(call: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{call}: {error}"))
}

/// Checks a call that returns 0, or else an error number, or else -1 with `errno` set.
#[inline(always)]
fn check(call: &str, status: c_int) -> io::Result<()> {
    #[cold]
    fn failure(call: &str, status: c_int) -> io::Error {
        in_call(
            call,
            if status == -1 {
                io::Error::last_os_error()
            } else {
                io::Error::from_raw_os_error(status.abs())
            },
        )
    }
    if status == 0 { Ok(()) } else { Err(failure(call, status)) }
}

/// Checks a call that returns an object, or else null with `errno` set.
fn created<T>(call: &str, object: *mut T) -> io::Result<Handle<T>> {
    NonNull::new(object).map(Handle).ok_or_else(|| in_call(call, io::Error::last_os_error()))
}

/// An object of the library's.
struct Handle<T>(NonNull<T>);

// SAFETY: both libraries lock their objects themselves, and tie none to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Handle<T> {
    fn raw(self) -> *mut T {
        self.0.as_ptr()
    }
}
