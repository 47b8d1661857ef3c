//! On Windows.

use std::io;
use std::os::windows::io::AsRawHandle;
use std::path::Path;

use windows_sys::Wdk::System::Threading::{NtQueryInformationProcess, ProcessBasicInformation};
use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::Win32::System::Diagnostics::Debug::ReadProcessMemory;
use windows_sys::Win32::System::Threading::{
    INFINITE, PROCESS_BASIC_INFORMATION, PROCESS_QUERY_LIMITED_INFORMATION, PROCESS_SYNCHRONIZE,
    PROCESS_VM_READ, QueryFullProcessImageNameW, WaitForSingleObject,
};

use super::{CopyError, RemoteBytes, User};
use crate::IoVecMut;
use crate::windows::{check, open_process, this_process, user_of};

/// Has this process end when the one that started it does, and fails if that has ended already.
pub fn end_with_parent() -> io::Result<()> {
    let mut facts = PROCESS_BASIC_INFORMATION::default();
    let (place, len) = ((&raw mut facts).cast(), size_of_val(&facts) as u32);
    // SAFETY: it writes no more than it is told.
    unsafe { NtQueryInformationProcess(this_process(), ProcessBasicInformation, place, len, &mut 0) };
    let parent = open_process(facts.InheritedFromUniqueProcessId as u32, PROCESS_SYNCHRONIZE)?;
    let watch = move || {
        // SAFETY: the handle is open.
        unsafe { WaitForSingleObject(parent.as_raw_handle(), INFINITE) };
        std::process::exit(1)
    };
    crate::thread::spawn("weftline-parent", watch).map(|_: std::thread::JoinHandle<()>| ())
}

/// Ends a child.
pub fn terminate(child: &mut std::process::Child) -> io::Result<()> {
    child.kill()
}

/// Says whether this process lives through Ctrl-C, which the console sends to its children too.
pub fn outlive_interrupts(outlives: bool) -> io::Result<()> {
    extern "system" fn handled(_: u32) -> i32 {
        1
    }
    // SAFETY: the handler does nothing.
    check(unsafe { SetConsoleCtrlHandler(Some(handled), outlives.into()) })
}

/// The short name of this process's program, or nothing.
pub fn program_name() -> String {
    program_name_of(std::process::id())
}

/// The same for any process.
pub fn program_name_of(pid: u32) -> String {
    let (mut path, mut len) = ([0; 1024], 1024);
    let asked = open_process(pid, PROCESS_QUERY_LIMITED_INFORMATION).and_then(|process| {
        // SAFETY: it writes no more than it is told.
        check(unsafe { QueryFullProcessImageNameW(process.as_raw_handle(), 0, path.as_mut_ptr(), &mut len) })
    });
    let path = String::from_utf16_lossy(&path[..asked.map_or(0, |()| len as usize)]);
    Path::new(&path).file_stem().unwrap_or_default().to_string_lossy().into()
}

/// Any process of this user may copy from this one already.
pub fn allow_copies_by(_peer: i32) {}

/// Windows does not tell the command lines of this process's ancestors.
pub fn ancestors_arguments() -> impl Iterator<Item = Vec<String>> {
    std::iter::empty()
}

/// Process ids mean the same throughout a host.
pub fn pid_namespace() -> u64 {
    0
}

impl User {
    /// The user who started this process, by the last part of its identifier.
    pub fn current() -> Self {
        let number = user_of(this_process()).ok().and_then(|user| user.rsplit('-').next()?.parse().ok());
        Self(number.unwrap_or(u32::MAX))
    }
}

/// Copies `from`, in process `pid`, to `into`, in order. Returns how many bytes came.
pub fn read_memory(pid: i32, into: &mut [IoVecMut<'_>], from: &[RemoteBytes]) -> Result<usize, CopyError> {
    let process = open_process(pid as u32, PROCESS_VM_READ).map_err(CopyError::Refused)?;
    let (mut rooms, mut room, mut done) = (into.iter(), (std::ptr::null(), 0), 0);
    for &[mut address, mut left] in from {
        while left > 0 {
            while room.1 == 0 {
                let Some(IoVecMut(next)) = rooms.next() else { return Ok(done) };
                room = (next.start, next.len);
            }
            let (source, len) = (std::ptr::without_provenance(address), left.min(room.1));
            // SAFETY: it writes only to what `into` lends.
            let read = unsafe {
                ReadProcessMemory(process.as_raw_handle(), source, room.0.cast_mut().cast(), len, &mut 0)
            };
            if read == 0 {
                return if done > 0 {
                    Ok(done)
                } else {
                    Err(CopyError::BadRange(io::Error::last_os_error()))
                };
            }
            (room, done) = ((room.0.wrapping_add(len), room.1 - len), done + len);
            (address, left) = (address.wrapping_add(len), left - len);
        }
    }
    Ok(done)
}

/// Whether a process is known to be stopped. Windows suspends threads, and keeps no such state for a process.
pub fn is_stopped(_pid: u32) -> bool {
    false
}
