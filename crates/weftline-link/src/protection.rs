//! What a user asks of encryption, and what a path then has.

use std::fmt;

use crate::cipher::Cipher;

/// Which paths are encrypted. Of two endpoints, the one that asks for more has its way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encryption {
    /// Sockets and plug-ins between hosts. RDMA stays clear, and needs no copies.
    #[default]
    On,
    /// Everything but shared memory.
    Required,
    /// Nothing but the set-up of a path.
    Off,
}

/// What keeps others from reading or altering a path's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Protection {
    /// They never leave the host.
    Local,
    /// They are encrypted and authenticated with AES-128-GCM.
    Aes128Gcm,
    /// The same with ChaCha20-Poly1305, since one end's processor lacks AES.
    ChaCha20Poly1305,
    /// They are clear, and RDMA adapters find accidental damage.
    Checksum,
    /// Nothing does, since both ends have [`Encryption::Off`].
    None,
}

impl Protection {
    /// One word, as reports give it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Aes128Gcm => "aes-128-gcm",
            Self::ChaCha20Poly1305 => "chacha20-poly1305",
            Self::Checksum => "checksum",
            Self::None => "none",
        }
    }

    pub(crate) fn by(cipher: Cipher) -> Self {
        match cipher {
            Cipher::Aes128Gcm => Self::Aes128Gcm,
            Cipher::ChaCha20Poly1305 => Self::ChaCha20Poly1305,
        }
    }

    pub(crate) fn cipher(self) -> Option<Cipher> {
        match self {
            Self::Aes128Gcm => Some(Cipher::Aes128Gcm),
            Self::ChaCha20Poly1305 => Some(Cipher::ChaCha20Poly1305),
            Self::Local | Self::Checksum | Self::None => None,
        }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
