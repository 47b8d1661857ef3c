//! libfabric behind types that own their objects. Nothing else in the link calls C.

mod offer;
mod port;

pub use self::offer::{Libfabric, Offer};
pub use self::port::{Completion, Context, Local, Port, Posted, Registration, Remote};

/// A struct of libfabric's with every field zero, which asks for no feature.
///
/// # Safety
/// `T` has only numbers and raw pointers.
unsafe fn blank<T>() -> Padded<T> {
    // SAFETY: the caller's promise.
    unsafe { std::mem::zeroed() }
}

/// Later releases have added fields, and some providers read them whichever release was asked for.
#[repr(C)]
struct Padded<T>(T, [u64; 8]);

impl<T> Padded<T> {
    fn as_ptr(&mut self) -> *mut T {
        (&raw mut *self).cast()
    }
}
