//! On Windows.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::windows::this_process;
use windows_sys::Win32::Foundation::FILETIME;
use windows_sys::Win32::System::Performance::{QueryPerformanceCounter, QueryPerformanceFrequency};
use windows_sys::Win32::System::Threading::GetProcessTimes;

/// A clock that never steps.
#[inline]
pub fn monotonic_ns() -> u64 {
    let (mut count, mut per_second) = (0, 1);
    // SAFETY: each writes only its number.
    unsafe { (QueryPerformanceCounter(&mut count), QueryPerformanceFrequency(&mut per_second)) };
    (count / per_second * 1_000_000_000 + count % per_second * 1_000_000_000 / per_second) as u64
}

/// The time since the host started, including any for which it was suspended.
pub fn since_boot_ns() -> u64 {
    monotonic_ns()
}

/// The time since 1970 began in UTC. It may step.
pub fn since_epoch_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as u64)
}

/// Windows does not say whether the processor's time-stamp counter runs evenly.
pub fn cycle_counter_is_steady() -> bool {
    false
}

/// The processor time that this process has used, in the scheduler's steps.
pub fn process_cpu_ns() -> u64 {
    let [mut start, mut end, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: it writes only the four times.
    unsafe { GetProcessTimes(this_process(), &mut start, &mut end, &mut kernel, &mut user) };
    [kernel, user]
        .iter()
        .map(|time| (u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime)) * 100)
        .sum()
}
