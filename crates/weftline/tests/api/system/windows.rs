//! What the tests ask of Windows.

use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::time::Duration;

use windows_sys::Win32::Foundation::{FILETIME, HANDLE};
use windows_sys::Win32::System::Diagnostics::Debug::{CONTEXT, CONTEXT_CONTROL_AMD64, GetThreadContext};
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetProcessTimes, OpenThread, ResumeThread, SuspendThread, THREAD_ALL_ACCESS,
};

pub const NO_FILE: &str = "File not found";

/// Whoever runs the tests ends what they leave.
pub fn end_with_parent() {}

fn for_each_thread(process: u32, mut each: impl FnMut(u32, HANDLE)) {
    let mut entry = THREADENTRY32 { dwSize: size_of::<THREADENTRY32>() as u32, ..Default::default() };
    // SAFETY: the calls fill only the entry, and each handle is a new one.
    unsafe {
        let list = OwnedHandle::from_raw_handle(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0));
        let mut has_entry = Thread32First(list.as_raw_handle(), &mut entry);
        while has_entry != 0 {
            if entry.th32OwnerProcessID == process
                && let thread = OpenThread(THREAD_ALL_ACCESS, 0, entry.th32ThreadID)
                && !thread.is_null()
            {
                each(entry.th32ThreadID, OwnedHandle::from_raw_handle(thread).as_raw_handle());
            }
            has_entry = Thread32Next(list.as_raw_handle(), &mut entry);
        }
    }
}

pub fn stop(child: u32) {
    #[repr(align(16))]
    struct Registers(CONTEXT);
    let (mut stopped, mut before) = (std::collections::HashSet::new(), usize::MAX);
    // One may start another before it is stopped.
    while std::mem::replace(&mut before, stopped.len()) != before {
        for_each_thread(child, |id, thread| {
            let mut registers =
                Registers(CONTEXT { ContextFlags: CONTEXT_CONTROL_AMD64, ..Default::default() });
            if stopped.insert(id) {
                // SAFETY: the handle is open. The second call waits until the first has taken hold.
                unsafe { (SuspendThread(thread), GetThreadContext(thread, &mut registers.0)) };
            }
        });
    }
}

pub fn resume(child: u32) {
    // SAFETY: the handle is open.
    for_each_thread(child, |_, thread| _ = unsafe { ResumeThread(thread) });
}

/// The processor time that this process has used.
pub fn cpu_time() -> Duration {
    let [mut start, mut end, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: it fills the four.
    unsafe { GetProcessTimes(GetCurrentProcess(), &mut start, &mut end, &mut kernel, &mut user) };
    let ticks = |time: FILETIME| u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime);
    Duration::from_nanos(100 * (ticks(kernel) + ticks(user)))
}
