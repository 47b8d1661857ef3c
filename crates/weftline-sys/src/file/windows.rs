//! On Windows.

use std::fs::File;
use std::io;
use std::os::windows::fs::FileExt;
use std::os::windows::io::AsRawHandle;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use windows_sys::Win32::Security::Authorization::{GetSecurityInfo, SE_FILE_OBJECT};
use windows_sys::Win32::Security::OWNER_SECURITY_INFORMATION;
use windows_sys::Win32::Storage::FileSystem::CreateDirectoryW;

use crate::windows::{Local, check, check_code, privately, sid_text, this_process, user_of, wide};

/// The system itself, and the group of administrators.
const ADMINISTRATORS: [&str; 2] = ["S-1-5-18", "S-1-5-32-544"];

/// Makes a directory and any missing parents, so that only this user can enter the new ones, or read their files.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    if path.as_os_str().is_empty() || path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), create_private_directory)?;
    // SAFETY: it reads the name and the attributes.
    let created = privately(|attributes| check(unsafe { CreateDirectoryW(wide(path).as_ptr(), attributes) }));
    created.or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })
}

/// Fills `bytes` from `offset`.
pub fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match file.seek_read(&mut bytes[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => done += len,
        }
    }
    Ok(())
}

/// Writes all of `bytes` at `offset`.
pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match file.seek_write(&bytes[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            len => done += len,
        }
    }
    Ok(())
}

/// The folder for this user's settings, which hosts may share.
pub fn user_folder() -> Option<PathBuf> {
    std::env::var_os("APPDATA").map(PathBuf::from)
}

/// Where the administrator keeps a file of settings for the whole host.
pub fn site_path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("ProgramData").unwrap_or(r"C:\ProgramData".into()))
        .join("weftline")
        .join(name)
}

/// Opens such a file. Any user can make one there, so it must belong to an administrator or to this user.
pub fn open_site_file(path: &Path) -> io::Result<File> {
    let (file, mut owner, mut holder) = (File::open(path)?, null_mut(), Local(null_mut()));
    let (handle, wanted) = (file.as_raw_handle(), OWNER_SECURITY_INFORMATION);
    // SAFETY: the call fills the two pointers, of which the first points into what the second holds.
    let owner = unsafe {
        let (group, rules) = (null_mut(), null_mut());
        check_code(GetSecurityInfo(
            handle,
            SE_FILE_OBJECT,
            wanted,
            &mut owner,
            group,
            rules,
            rules,
            &mut holder.0,
        ))?;
        sid_text(owner)?
    };
    if !ADMINISTRATORS.contains(&&*owner) && owner != user_of(this_process())? {
        return Err(io::Error::other(format!(
            "it belongs to {owner}, who is neither you nor an administrator"
        )));
    }
    Ok(file)
}
