//! On Linux.

use std::mem::MaybeUninit;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

pub(super) unsafe fn load(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: as for `SharedLibrary::open`.
    unsafe { Library::open(Some(path.as_os_str()), RTLD_NOW | RTLD_LOCAL) }.map(Into::into)
}

/// Whether this process has loaded the library of this name.
pub fn is_loaded(name: &str) -> bool {
    // SAFETY: `RTLD_NOLOAD` loads nothing new.
    unsafe { Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
}

/// Keeps the library that holds this code from being unloaded, for the sake of a thread that never ends.
pub fn keep_this_code_loaded() {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: it writes only `info`.
    if unsafe { libc::dladdr(keep_this_code_loaded as *const _, info.as_mut_ptr()) } != 0 {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: `dladdr` succeeded and so filled `info`, and `RTLD_NOLOAD` loads nothing new.
        unsafe { libc::dlopen(info.assume_init().dli_fname, flags) };
    }
}
