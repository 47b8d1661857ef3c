//! On Windows.

use std::path::Path;

use libloading::os::windows::{LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, Library};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
};

/// A bare name is never looked for in the working directory, where anyone may have left a library.
pub(super) unsafe fn load(path: &Path) -> Result<libloading::Library, libloading::Error> {
    let whole = std::path::absolute(path).ok().filter(|_| path.components().count() > 1);
    let flags =
        LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | if whole.is_some() { LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    // SAFETY: as for `SharedLibrary::open`.
    unsafe { Library::load_with_flags(whole.as_deref().unwrap_or(path).as_os_str(), flags) }.map(Into::into)
}

/// Whether this process has loaded the library of this name.
pub fn is_loaded(name: &str) -> bool {
    Library::open_already_loaded(name).is_ok()
}

/// Keeps the library that holds this code from being unloaded, for the sake of a thread that never ends.
pub fn keep_this_code_loaded() {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    // SAFETY: with these flags the name is only an address, and it writes only the handle.
    unsafe { GetModuleHandleExW(flags, keep_this_code_loaded as *const _, &mut std::ptr::null_mut()) };
}
