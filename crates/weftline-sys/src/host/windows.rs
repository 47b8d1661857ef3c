//! On Windows.

use std::ptr::null_mut;

use windows_sys::Win32::System::Registry::{HKEY_LOCAL_MACHINE, RRF_RT_ANY, RegGetValueW};
use windows_sys::Win32::System::SystemInformation::{ComputerNamePhysicalDnsHostname, GetComputerNameExW};

use crate::windows::wide;

/// The host's name.
pub fn name() -> String {
    let (mut name, mut len) = ([0; 256], 256);
    // SAFETY: it writes no more than it is told.
    let is_known =
        unsafe { GetComputerNameExW(ComputerNamePhysicalDnsHostname, name.as_mut_ptr(), &mut len) } != 0;
    String::from_utf16_lossy(&name[..if is_known { len as usize } else { 0 }])
}

/// Text that is the same for two processes exactly when they share one boot of one host.
pub fn boot_id() -> String {
    let machine = read_registry(r"SOFTWARE\Microsoft\Cryptography", "MachineGuid");
    let memory = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management\PrefetchParameters";
    // Hosts that were cloned from one image can share the first.
    let machine = String::from_utf16_lossy(&machine[..36]);
    format!("{} {} {}", machine.trim_end_matches('\0'), name(), read_registry(memory, "BootId")[0])
}

/// Text that is the same for two threads exactly when loopback joins them.
pub fn loopback_id() -> String {
    boot_id()
}

fn read_registry(key: &str, value: &str) -> [u16; 64] {
    let (mut data, key, value) = ([0; 64], wide(key), wide(value));
    let (room, mut len) = (data.as_mut_ptr().cast(), size_of_val(&data) as u32);
    // SAFETY: it writes no more than it is told.
    unsafe {
        RegGetValueW(HKEY_LOCAL_MACHINE, key.as_ptr(), value.as_ptr(), RRF_RT_ANY, null_mut(), room, &mut len)
    };
    data
}
