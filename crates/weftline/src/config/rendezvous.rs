//! Where the ranks of a group meet.

use std::fmt;
use std::path::PathBuf;

/// Where the ranks of a [group](crate::group) meet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rendezvous {
    /// A `host:port` on which rank 0 listens.
    Socket(String),
    /// A folder that all ranks share.
    Folder(PathBuf),
}

/// Text that ends in `:PORT` and has no `/` is a socket's, and any other a folder's.
impl From<&str> for Rendezvous {
    fn from(text: &str) -> Self {
        let has_port =
            text.trim().rsplit_once(':').is_some_and(|(_, port)| port.bytes().all(|it| it.is_ascii_digit()));
        if has_port && !text.contains('/') {
            Self::Socket(text.trim().into())
        } else {
            Self::Folder(text.into())
        }
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(at) => at.fmt(f),
            Self::Folder(path) => path.display().fmt(f),
        }
    }
}
