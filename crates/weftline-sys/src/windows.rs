//! What the modules for Windows share: errors, text, and who may open an object.

use std::ffi::{OsStr, OsString, c_void};
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::null_mut;
use std::{io, slice};

use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE, LocalFree};
use windows_sys::Win32::Security::Authorization::{
    ConvertSidToStringSidW, ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
};
use windows_sys::Win32::Security::{
    GetTokenInformation, PSID, SECURITY_ATTRIBUTES, TOKEN_QUERY, TOKEN_USER, TokenUser,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcess, OpenProcessToken};

/// For a call that returns zero if it fails.
pub fn check(status: i32) -> io::Result<()> {
    if status == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// For a call that returns the number of its error.
pub fn check_code(code: u32) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code as i32)) }
}

pub fn has_code(error: &io::Error, code: u32) -> bool {
    error.raw_os_error() == Some(code as i32)
}

pub fn linux_only() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "that is for Linux alone")
}

/// # Safety
/// It is what a call has just returned: a handle that nothing else owns, or either mark of failure.
pub unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    if handle.is_null() || handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: as the caller says.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

pub fn this_process() -> HANDLE {
    // SAFETY: it returns a constant.
    unsafe { GetCurrentProcess() }
}

pub fn open_process(pid: u32, rights: u32) -> io::Result<OwnedHandle> {
    // SAFETY: it touches no memory.
    unsafe { owned(OpenProcess(rights, 0, pid)) }
}

/// Text as calls take it.
pub fn wide(text: impl AsRef<OsStr>) -> Vec<u16> {
    text.as_ref().encode_wide().chain([0]).collect()
}

/// # Safety
/// It is text that ends in a zero.
pub unsafe fn text(start: *const u16) -> String {
    // SAFETY: as the caller says.
    let units = unsafe { slice::from_raw_parts(start, (0..).take_while(|&at| *start.add(at) != 0).count()) };
    OsString::from_wide(units).to_string_lossy().into()
}

/// Memory that a call has allocated for us.
pub struct Local(pub *mut c_void);

impl Drop for Local {
    fn drop(&mut self) {
        // SAFETY: it is null, or ours to free.
        unsafe { LocalFree(self.0) };
    }
}

/// # Safety
/// It is a valid identifier.
pub unsafe fn sid_text(sid: PSID) -> io::Result<String> {
    let mut written = Local(null_mut());
    // SAFETY: as the caller says, and the call fills the pointer with text.
    unsafe {
        check(ConvertSidToStringSidW(sid, (&raw mut written.0).cast())).map(|()| text(written.0.cast()))
    }
}

/// The identifier of a process's user, such as `S-1-5-21-…-1001`.
pub fn user_of(process: HANDLE) -> io::Result<String> {
    let (mut token, mut answer) = (null_mut(), [0_u64; 16]);
    // SAFETY: each call fills only what it is lent, and the longest identifier fits behind a `TOKEN_USER`.
    unsafe {
        check(OpenProcessToken(process, TOKEN_QUERY, &mut token))?;
        let (token, len) = (owned(token)?, size_of_val(&answer) as u32);
        check(GetTokenInformation(
            token.as_raw_handle(),
            TokenUser,
            answer.as_mut_ptr().cast(),
            len,
            &mut 0,
        ))?;
        sid_text((*answer.as_ptr().cast::<TOKEN_USER>()).User.Sid)
    }
}

/// Runs `create` with attributes by which only this user can open an object, or anything that is made within it.
pub fn privately<T>(create: impl FnOnce(*const SECURITY_ATTRIBUTES) -> io::Result<T>) -> io::Result<T> {
    let (rules, mut descriptor) =
        (wide(format!("D:P(A;OICI;FA;;;{})", user_of(this_process())?)), Local(null_mut()));
    let convert = ConvertStringSecurityDescriptorToSecurityDescriptorW;
    // SAFETY: it reads the text, and fills the pointer.
    check(unsafe { convert(rules.as_ptr(), SDDL_REVISION_1, &mut descriptor.0, null_mut()) })?;
    let len = size_of::<SECURITY_ATTRIBUTES>() as u32;
    create(&SECURITY_ATTRIBUTES { nLength: len, lpSecurityDescriptor: descriptor.0, bInheritHandle: 0 })
}
