//! What the tests ask of Windows.

use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::time::Duration;

use windows_sys::Win32::Foundation::{FILETIME, HANDLE};
use windows_sys::Win32::System::Diagnostics::Debug::{CONTEXT, CONTEXT_CONTROL_AMD64, GetThreadContext};
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetProcessTimes, OpenThread, ResumeThread, SuspendThread, THREAD_ALL_ACCESS,
};
use windows_sys::core::s;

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

/// Stops a thread between two calls on its sockets. Wine never closes a socket whose owner is killed inside one.
fn suspend(thread: HANDLE) {
    #[repr(align(16))]
    struct Registers(CONTEXT);
    const STUB_BYTES: u64 = 32;
    let mut registers = Registers(CONTEXT { ContextFlags: CONTEXT_CONTROL_AMD64, ..Default::default() });
    // SAFETY: the names end in zeros, the handle is open, and only the registers are filled.
    unsafe {
        // It is at the same address in every process.
        let socket_call = GetProcAddress(GetModuleHandleA(s!("ntdll")), s!("NtDeviceIoControlFile")).unwrap();
        loop {
            SuspendThread(thread);
            // This waits until the thread has stopped, and fails if it has ended.
            let is_stopped = GetThreadContext(thread, &mut registers.0) != 0;
            if !is_stopped || registers.0.Rip.wrapping_sub(socket_call as usize as u64) >= STUB_BYTES {
                return;
            }
            ResumeThread(thread);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

pub fn stop(child: u32) {
    let (mut stopped, mut before) = (std::collections::HashSet::new(), usize::MAX);
    // One may start another before it is stopped.
    while std::mem::replace(&mut before, stopped.len()) != before {
        for_each_thread(child, |id, thread| {
            if stopped.insert(id) {
                suspend(thread);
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
