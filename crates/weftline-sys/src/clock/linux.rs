//! On Linux.

/// A clock that never steps, and stands still while the host is suspended.
#[inline]
pub fn monotonic_ns() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

/// The time since the host started, including any for which it was suspended.
pub fn since_boot_ns() -> u64 {
    read(libc::CLOCK_BOOTTIME)
}

/// The processor time that this process has used.
pub fn process_cpu_ns() -> u64 {
    read(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// The time since 1970 began in UTC. It may step.
pub fn since_epoch_ns() -> u64 {
    read(libc::CLOCK_REALTIME)
}

/// Whether the processor's time-stamp counter runs evenly, and alike on every core.
pub fn cycle_counter_is_steady() -> bool {
    // The kernel keeps to this source only while that is so.
    let source = std::fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    source.is_ok_and(|name| name == b"tsc\n")
}

#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
