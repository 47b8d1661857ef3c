//! On Linux.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Makes a directory and any missing parents, so that only this user can enter the new ones.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Opens or makes this user's temporary file whose name starts with `prefix`, and which no other user
/// can open. Also returns a number that tells it from the host's other files.
pub fn open_private_temporary(prefix: &str) -> io::Result<(File, u64)> {
    let user = rustix::process::geteuid().as_raw();
    let name = std::env::temp_dir().join(format!("{prefix}-{user}"));
    let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", name.display()));
    let mut options = File::options();
    options.write(true).create(true).truncate(false).mode(0o600);
    let file = options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&name).map_err(named)?;
    let inode = file.metadata()?;
    if inode.uid() != user || inode.mode() & 0o077 != 0 {
        return Err(named(io::Error::other("others can open it; remove it, or set TMPDIR")));
    }
    Ok((file, inode.dev().rotate_left(32) ^ inode.ino()))
}

/// Fills `bytes` from `offset`.
pub fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// Writes all of `bytes` at `offset`.
pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    crate::limits::check_file_size(offset.saturating_add(bytes.len() as u64))?;
    file.write_all_at(bytes, offset)
}

/// The folder for this user's settings, which hosts may share.
pub fn user_folder() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".config"))
}

/// Where the administrator keeps a file of settings for the whole host.
pub fn site_path(name: &str) -> PathBuf {
    Path::new("/etc").join(name)
}

/// Opens such a file. Only the administrator can have made it.
pub fn open_site_file(path: &Path) -> io::Result<File> {
    File::open(path)
}
