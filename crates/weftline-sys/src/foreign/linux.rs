//! On Linux.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// Our own copy of a descriptor of process `pid`. It needs the right to trace that process.
pub fn copy_descriptor(pid: u32, descriptor: u32) -> io::Result<OwnedFd> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
    let descriptor = i32::try_from(descriptor).map_err(|_| io::ErrorKind::InvalidInput)?;
    let owner = pidfd_open(pid, PidfdFlags::empty())?;
    Ok(pidfd_getfd(owner, descriptor, PidfdGetfdFlags::empty())?)
}

/// How many libraries this process has ever loaded. It is far cheaper than listing them.
pub fn library_loads() -> u64 {
    let mut loads = 0;
    each_library(&mut |library| {
        loads = library.dlpi_adds;
        false
    });
    loads
}

/// The file names, without their folders, of this process's libraries.
pub fn loaded_libraries() -> Vec<String> {
    let mut files = Vec::new();
    each_library(&mut |library| {
        // SAFETY: the loader gives each library a name, which lasts for this call.
        let path = unsafe { CStr::from_ptr(library.dlpi_name) }.to_string_lossy();
        files.extend(path.rsplit('/').next().map(String::from));
        true
    });
    files
}

type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;

/// Shows `visit` the libraries for as long as it returns `true`.
fn each_library(mut visit: Visit<'_>) {
    unsafe extern "C" fn step(library: *mut libc::dl_phdr_info, _size: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and the pointer given below.
        let (library, visit) = unsafe { (&*library, &mut *visit.cast::<Visit<'_>>()) };
        c_int::from(!visit(library))
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut visit).cast()) };
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn the_c_library_is_listed_and_counted() {
        let libraries = loaded_libraries();
        assert!(libraries.iter().any(|file| file.starts_with("libc.so")), "{libraries:?}");
        assert!(library_loads() >= libraries.len() as u64);
    }

    #[test]
    fn copied_descriptor_names_the_same_pipe_and_bad_numbers_are_refused() {
        let (mut reader, writer) = io::pipe().unwrap();
        let copy = copy_descriptor(std::process::id(), writer.as_raw_fd() as u32).unwrap();
        std::fs::File::from(copy).write_all(b"x").unwrap();
        let mut byte = [0];
        reader.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"x");
        for (pid, descriptor) in [(0, 0), (u32::MAX, 0), (std::process::id(), u32::MAX)] {
            assert_eq!(copy_descriptor(pid, descriptor).unwrap_err().kind(), io::ErrorKind::InvalidInput);
        }
    }
}
