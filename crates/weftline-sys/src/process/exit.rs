//! Exit handlers on Windows.
//!
//! C's `exit` runs the handlers of its own C library, and our `atexit` would be another's in a DLL. Then it calls
//! `ExitProcess`, as Rust's `exit` does at once, which ends every other thread before it tells the modules.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, Once, PoisonError};

use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleW, GetProcAddress};

use crate::windows::wide;

static HANDLERS: Mutex<Vec<extern "C" fn()>> = Mutex::new(Vec::new());
static IS_LAST: AtomicBool = AtomicBool::new(false);

/// The loader calls these in the order of their sections' names. The standard library's, which destroys this thread's
/// variables, is in `XLB`.
#[used]
#[unsafe(link_section = ".CRT$XLAB")]
static ON_DETACH: extern "system" fn(*mut c_void, u32, *mut c_void) = on_detach;

extern "system" fn on_detach(_: *mut c_void, reason: u32, _: *mut c_void) {
    const DLL_PROCESS_DETACH: u32 = 0;
    if reason == DLL_PROCESS_DETACH {
        IS_LAST.store(true, Relaxed);
        run_handlers();
    }
}

extern "C" fn run_handlers() -> c_int {
    // A thread that has been ended may hold the lock.
    while let Some(handler) = HANDLERS.try_lock().ok().and_then(|mut handlers| handlers.pop()) {
        handler();
    }
    0
}

/// Has `handler` run when the process exits. Handlers run last to first.
pub fn run_at_exit(handler: extern "C" fn()) {
    static REGISTERED: Once = Once::new();
    HANDLERS.lock().unwrap_or_else(PoisonError::into_inner).push(handler);
    REGISTERED.call_once(|| {
        crate::library::keep_this_code_loaded();
        std::hint::black_box(&ON_DETACH);
        for (library, name) in [("ucrtbase", c"_crt_atexit"), ("msvcrt", c"_onexit")] {
            // SAFETY: both take a function with no arguments, whose code stays loaded.
            unsafe {
                let library = GetModuleHandleW(wide(library).as_ptr());
                if let Some(register) = GetProcAddress(library, name.as_ptr().cast()) {
                    std::mem::transmute::<
                        unsafe extern "system" fn() -> isize,
                        extern "C" fn(extern "C" fn() -> c_int),
                    >(register)(run_handlers);
                }
            }
        }
    });
}

/// Whether the process is so far into its exit that this thread is the last, and so must wait for no other.
pub fn is_last_thread() -> bool {
    IS_LAST.load(Relaxed)
}
