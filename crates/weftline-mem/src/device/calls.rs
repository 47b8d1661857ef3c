//! Tables of a driver's functions, and what their status codes mean.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use super::{DeviceError, Result};

/// `CUDA_ERROR_NOT_READY` and `hipErrorNotReady`.
const NOT_READY: c_int = 600;

/// How one library explains its status codes.
#[derive(Clone, Copy)]
pub(super) enum Codes {
    Cuda { name: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int },
    Hip { name: unsafe extern "C" fn(c_int) -> *const c_char, clear: unsafe extern "C" fn() -> c_int },
    Errno,
}

/// A call's status other than success. It builds no text until it becomes a [`DeviceError`].
#[derive(Clone, Copy)]
pub(super) struct Failure {
    call: &'static str,
    code: c_int,
    codes: Codes,
}

impl Codes {
    pub(super) fn check(self, call: &'static str, code: c_int) -> Result<(), Failure> {
        if code == 0 {
            return Ok(());
        }
        if let Self::Hip { clear, .. } = self {
            // The program would otherwise find our status in its own `hipGetLastError`.
            // SAFETY: it takes no arguments.
            unsafe { clear() };
        }
        Err(Failure { call, code, codes: self })
    }
}

impl From<Failure> for DeviceError {
    fn from(Failure { call, code, codes }: Failure) -> Self {
        let mut text = ptr::null();
        match codes {
            // SAFETY: it takes any code, and stores a static string or null.
            Codes::Cuda { name } => _ = unsafe { name(code, &mut text) },
            // SAFETY: it takes any code, and returns a static string.
            Codes::Hip { name, .. } => text = unsafe { name(code) },
            Codes::Errno => {}
        }
        // SAFETY: the driver's strings end in a null and are never freed.
        let name = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned());
        Self::Driver { call, code, name: name.unwrap_or_else(|| "an unnamed error".into()) }
    }
}

/// Reads the status of a query on a stream or an event.
pub(super) fn finished(status: Result<(), Failure>) -> Result<bool> {
    match status {
        Ok(()) => Ok(true),
        Err(Failure { code: NOT_READY, .. }) => Ok(false),
        Err(failure) => Err(failure.into()),
    }
}

/// Declares a table of C functions that return a status. A function has one name for each library
/// that the table serves, and `load` takes the index of the one to use.
macro_rules! calls {
    ($(#[$doc:meta])* struct $table:ident {
        $(fn $call:ident($($argument:ident: $type:ty),*) = $($name:literal)|+;)*
    }) => {
        $(#[$doc])*
        pub(super) struct $table {
            codes: $crate::device::calls::Codes,
            library: usize,
            $($call: unsafe extern "C" fn($($type),*) -> std::ffi::c_int,)*
        }

        impl $table {
            pub(super) fn load(
                from: &weftline_probe::Library,
                library: usize,
                codes: $crate::device::calls::Codes,
            ) -> Result<Self, weftline_probe::Unavailable> {
                // SAFETY: the declarations follow the vendors' headers.
                unsafe { Ok(Self { codes, library, $($call: from.symbol([$($name),+][library])?,)* }) }
            }

            $(
                #[allow(clippy::too_many_arguments)]
                pub(super) unsafe fn $call(
                    &self,
                    $($argument: $type),*
                ) -> Result<(), $crate::device::calls::Failure> {
                    // SAFETY: the caller keeps the C function's contract.
                    let code = unsafe { (self.$call)($($argument),*) };
                    self.codes.check([$($name),+][self.library], code)
                }
            )*
        }
    };
}
pub(super) use calls;
