//! The file that holds the key which listeners and their clients share by default.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

const MAX_BYTES: u64 = 4096;
/// Some editors start a text file with it.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The key in `given`, or in the user's own file, which is made if it is missing. Space around it is
/// dropped, so an editor's line end changes nothing.
pub(crate) fn read(given: Option<&Path>) -> Result<Vec<u8>> {
    let path = given.map_or_else(default_path, |path| Ok(path.into()))?;
    if given.is_none() && !path.exists() {
        create(&path).map_err(Error::system(format!("making the key file {}", path.display())))?;
    }
    let mut bytes = Vec::new();
    let read = File::open(&path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    match (
        read.map_err(Error::system(format!("reading the key file {}", path.display())))? as u64,
        bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).trim_ascii(),
    ) {
        (len, _) if len > MAX_BYTES => {
            Err(Error::Invalid(format!("the key file {} is longer than {MAX_BYTES} bytes", path.display())))
        }
        (_, []) => Err(Error::Invalid(format!("the key file {} is empty", path.display()))),
        (_, key) => Ok(key.into()),
    }
}

pub(crate) fn default_path() -> Result<PathBuf> {
    let folder = weftline_sys::file::user_folder().ok_or_else(|| {
        Error::Invalid("there is no home directory for a key: set WEFTLINE_KEY_FILE".into())
    })?;
    Ok(folder.join("weftline").join("key"))
}

fn create(path: &Path) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    weftline_sys::file::create_private_directory(directory)?;
    let mut key = [0; 32];
    getrandom::fill(&mut key).map_err(io::Error::other)?;
    // It is private from the start, and appears whole. Of several processes, the first wins.
    let file = tempfile::NamedTempFile::new_in(directory)?;
    let line = data_encoding::HEXLOWER.encode(&key) + "\n";
    weftline_sys::file::write_all_at(file.as_file(), line.as_bytes(), 0)?;
    match file.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}
