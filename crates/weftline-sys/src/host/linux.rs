//! On Linux.

use std::fs;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// The host's name.
pub fn name() -> String {
    read_line("/proc/sys/kernel/hostname")
}

/// Text that is the same for two processes exactly when they share one boot of one host.
pub fn boot_id() -> String {
    read_line(BOOT_ID)
}

/// Text that is the same for two threads exactly when loopback joins them: one boot, one network namespace.
pub fn loopback_id() -> String {
    let (boot, namespace) =
        (fs::read_to_string(BOOT_ID).ok(), fs::read_link("/proc/thread-self/ns/net").ok());
    format!("{boot:?}{namespace:?}")
}

pub(crate) fn read_line(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).trim().into()
}
