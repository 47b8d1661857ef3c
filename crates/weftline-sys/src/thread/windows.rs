//! On Windows.

use std::io;
use std::num::NonZeroUsize;
use std::thread::{Builder, JoinHandle};

use windows_sys::Win32::System::Threading::{
    GetCurrentProcessorNumber, GetCurrentThread, GetCurrentThreadId, GetProcessAffinityMask,
    SetProcessAffinityMask, SetThreadAffinityMask,
};

use crate::windows::{check, this_process};

/// Starts a thread.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    Builder::new().name(name.into()).spawn(work)
}

/// It does nothing, since the only way to finer sleeps would change the whole process.
pub fn sleep_precisely() {}

/// An aligned address that no other running thread has.
#[inline(always)]
pub fn token() -> NonZeroUsize {
    thread_local!(static PLACE: u64 = const { 0 });
    PLACE.with(|place| std::ptr::NonNull::from(place).addr())
}

/// The system's number for this thread.
pub fn id() -> u32 {
    // SAFETY: it touches no memory.
    unsafe { GetCurrentThreadId() }
}

/// Rust's name for this thread, padded with zeros.
pub fn name() -> [u8; 16] {
    let (mut name, thread) = ([0; 16], std::thread::current());
    let text = thread.name().unwrap_or_default();
    let len = text.floor_char_boundary(15);
    name[..len].copy_from_slice(&text.as_bytes()[..len]);
    name
}

/// Windows has no cheap count of the times that a thread has lost its core, so this never changes.
pub fn involuntary_switches() -> u64 {
    0
}

/// The CPU that this thread is running on, within its group.
#[inline]
pub fn current_cpu() -> usize {
    // SAFETY: it touches no memory.
    unsafe { GetCurrentProcessorNumber() as usize }
}

/// The CPUs of its group that this process may run on, ascending.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mut allowed = 0;
    // SAFETY: it writes only the two masks.
    check(unsafe { GetProcessAffinityMask(this_process(), &mut allowed, &mut 0) })?;
    Ok((0..usize::BITS as usize).filter(|cpu| allowed >> cpu & 1 != 0).collect())
}

/// Confines this whole process, and those that it starts, to these CPUs of its group.
pub fn confine_to(cpus: &[usize]) -> io::Result<()> {
    let mask = mask_of(cpus)?;
    // SAFETY: it touches no memory.
    check(unsafe { SetProcessAffinityMask(this_process(), mask) })
}

/// Confines this thread further.
pub fn confine_thread_to(cpu: usize) -> io::Result<()> {
    let mask = mask_of(&[cpu])?;
    // SAFETY: it touches no memory.
    check((unsafe { SetThreadAffinityMask(GetCurrentThread(), mask) } != 0).into())
}

fn mask_of(cpus: &[usize]) -> io::Result<usize> {
    let with = |mask, &cpu: &usize| {
        if cpu < usize::BITS as usize { Ok(mask | 1 << cpu) } else { Err(super::no_such_cpu(cpu)) }
    };
    cpus.iter().try_fold(0, with)
}
