//! Shared libraries that are opened at run time.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

use std::error::Error;
use std::io;
use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::Library;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;

/// An open library. It is never unloaded, since drivers start threads and register exit handlers.
#[derive(Debug)]
pub struct SharedLibrary(ManuallyDrop<Library>);

impl SharedLibrary {
    /// Opens a file, or the system's library of this name if it has no slash. Its symbols stay out of the
    /// global scope.
    ///
    /// # Safety
    /// Opening runs the library's initialisers, so it must be trusted as one linked at build time is.
    pub unsafe fn open(path: &Path) -> io::Result<Self> {
        // SAFETY: promised by the caller.
        match unsafe { load(path) } {
            Ok(library) => Ok(Self(ManuallyDrop::new(library))),
            Err(error) => {
                // Only Linux's loader names the file.
                let name = if crate::IS_LINUX { String::new() } else { format!("{}: ", path.display()) };
                Err(io::Error::other(format!("{name}{}", error.source().unwrap_or(&error))))
            }
        }
    }

    /// Looks up a function, or the address of a variable.
    ///
    /// # Safety
    /// `T` must be the symbol's true type: an `extern "C"` function pointer or a raw pointer.
    pub unsafe fn symbol<T: Copy>(&self, name: &str) -> Option<T> {
        // SAFETY: the caller vouches for `T`, and the library stays loaded for ever.
        unsafe { self.0.get::<T>(name) }.ok().map(|symbol| *symbol)
    }
}
