//! The system calls that tracing makes.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;

pub fn clock_ns(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn thread_id() -> u32 {
    // SAFETY: it takes no arguments, and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

pub fn thread_name() -> [u8; 16] {
    let mut name = [0; 16];
    // SAFETY: it writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name
}

/// Maps zeros for the rest of the process's life: of a file from an offset, or else of memory.
pub fn map(file: Option<(&File, u64)>, words: usize) -> io::Result<&'static [AtomicU64]> {
    let (flags, fd, offset) = match file {
        Some((file, offset)) => (libc::MAP_SHARED, file.as_raw_fd(), offset as libc::off_t),
        None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
    };
    if file.is_some() {
        // Otherwise a full disk would show as SIGBUS at some later store.
        // SAFETY: it touches no memory.
        let error = unsafe { libc::posix_fallocate(fd, offset, 8 * words as libc::off_t) };
        if error != 0 {
            return Err(io::Error::from_raw_os_error(error));
        }
    }
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), 8 * words, rights, flags, fd, offset) };
    if start == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the mapping is aligned, this long, never unmapped, and reached only as atomics.
    Ok(unsafe { std::slice::from_raw_parts(start.cast(), words) })
}

/// Threads started by `start` never handle the host program's signals.
pub fn without_signals<R>(start: impl FnOnce() -> R) -> R {
    // SAFETY: a signal set is plain bits.
    let (mut all, mut old) = unsafe { std::mem::zeroed() };
    // SAFETY: both sets are ours, and only this thread's mask changes.
    unsafe { (libc::sigfillset(&mut all), libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old)) };
    let started = start();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &old, std::ptr::null_mut()) };
    started
}

pub fn in_forked_child(handler: unsafe extern "C" fn()) {
    // SAFETY: the C library forgets the handler if it unloads this code.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

/// Unlike `eprintln!`, this does not panic in a host that has closed stderr.
pub fn warn(text: std::fmt::Arguments<'_>) {
    let _ = io::stderr().write_all(format!("weftline: {text}\n").as_bytes());
}
