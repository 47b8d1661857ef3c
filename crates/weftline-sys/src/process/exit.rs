//! Exit handlers on Windows.
//!
//! A DLL's own `atexit` runs only after `ExitProcess` has ended every other thread, with whatever locks they held, and
//! Rust's `exit` runs no handler at all. So ours go to the C libraries that programs share, and ahead of the program's own
//! calls of `ExitProcess`.

use std::ffi::{CStr, c_int};
use std::ptr::null;
use std::sync::{Mutex, Once, OnceLock, PoisonError};

use windows_sys::Win32::System::Diagnostics::Debug::{IMAGE_DIRECTORY_ENTRY_IMPORT, IMAGE_NT_HEADERS64};
use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleW, GetProcAddress};
use windows_sys::Win32::System::Memory::{PAGE_READWRITE, VirtualProtect};
use windows_sys::Win32::System::SystemServices::{IMAGE_DOS_HEADER, IMAGE_IMPORT_DESCRIPTOR};

use crate::windows::wide;

type Exit = unsafe extern "system" fn(u32) -> !;
type Register = unsafe extern "C" fn(extern "C" fn() -> c_int);

static HANDLERS: Mutex<Vec<extern "C" fn()>> = Mutex::new(Vec::new());
/// What the program called before: the system's, or that of another copy of this library.
static NEXT_EXIT: OnceLock<Exit> = OnceLock::new();

/// Has `handler` run when the process exits. Handlers run last to first.
pub fn run_at_exit(handler: extern "C" fn()) {
    static REGISTERED: Once = Once::new();
    HANDLERS.lock().unwrap_or_else(PoisonError::into_inner).push(handler);
    REGISTERED.call_once(|| {
        crate::library::keep_this_code_loaded();
        for (library, name) in [("ucrtbase", c"_crt_atexit"), ("msvcrt", c"_onexit")] {
            // SAFETY: both take a function with no arguments, whose code stays loaded.
            unsafe {
                let library = GetModuleHandleW(wide(library).as_ptr());
                if !library.is_null()
                    && let Some(register) = GetProcAddress(library, name.as_ptr().cast())
                {
                    std::mem::transmute::<unsafe extern "system" fn() -> isize, Register>(register)(
                        run_handlers,
                    );
                }
            }
        }
        precede_exit_process();
    });
}

extern "C" fn run_handlers() -> c_int {
    while let Some(handler) = HANDLERS.lock().ok().and_then(|mut handlers| handlers.pop()) {
        handler();
    }
    0
}

fn precede_exit_process() {
    unsafe extern "system" fn exit(code: u32) -> ! {
        run_handlers();
        // SAFETY: it is what the program would have called.
        unsafe { NEXT_EXIT.wait()(code) }
    }
    let (Some(entry), mut rights) = (import_of_program(c"ExitProcess"), 0) else { return };
    // SAFETY: the entry holds such a function, and an aligned store replaces it whole.
    unsafe {
        if VirtualProtect(entry.cast(), size_of::<Exit>(), PAGE_READWRITE, &mut rights) != 0 {
            NEXT_EXIT.get_or_init(|| *entry.cast());
            entry.cast::<Exit>().write_volatile(exit);
            VirtualProtect(entry.cast(), size_of::<Exit>(), rights, &mut rights);
        }
    }
}

/// Where the program keeps the address of a function that it imports by name.
fn import_of_program(name: &CStr) -> Option<*mut usize> {
    // SAFETY: the loader has followed these same tables. Each list ends with zeros.
    unsafe {
        let base = GetModuleHandleW(null());
        let at = |offset: usize| base.byte_add(offset);
        let headers = at((*base.cast::<IMAGE_DOS_HEADER>()).e_lfanew as usize).cast::<IMAGE_NT_HEADERS64>();
        let imports = (*headers).OptionalHeader.DataDirectory[usize::from(IMAGE_DIRECTORY_ENTRY_IMPORT)];
        let first = (imports.Size > 0)
            .then(|| at(imports.VirtualAddress as usize).cast::<IMAGE_IMPORT_DESCRIPTOR>())?;
        let libraries =
            (0..).map(|place| first.add(place).read_unaligned()).take_while(|library| library.Name != 0);
        libraries.filter(|library| library.Anonymous.OriginalFirstThunk != 0).find_map(|library| {
            let names = at(library.Anonymous.OriginalFirstThunk as usize).cast::<isize>();
            let mut names =
                (0..).map(|place| names.add(place).read_unaligned()).take_while(|&entry| entry != 0);
            // A negative entry is an ordinal. A name follows a hint of two bytes.
            let place =
                names.position(|entry| entry > 0 && CStr::from_ptr(at(entry as usize + 2).cast()) == name)?;
            Some(at(library.FirstThunk as usize).cast::<usize>().add(place))
        })
    }
}
