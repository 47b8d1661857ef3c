//! What the two ends of a handshake agree on. Each names what it can do or allows, and they have what both name.
//!
//! A release ignores bits that it does not know, so a later one can add to them.

use crate::cipher::Cipher;
use crate::{Encryption, LinkId, Protection};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Features(pub u64);

const AES: u64 = 1;
/// The path may be clear: because it stays on the host, because it is RDMA, or wherever it runs.
const CLEAR_ON_HOST: u64 = 2;
const CLEAR_RDMA: u64 = 4;
const CLEAR: u64 = 8;

impl Features {
    /// `on_host` says that this end finds the other on its own host, with nothing between them.
    pub fn offered(encryption: Encryption, cipher: Cipher, on_host: bool) -> Self {
        let if_on_host = if on_host { CLEAR_ON_HOST } else { 0 };
        let clear = match encryption {
            Encryption::Required => 0,
            Encryption::On => if_on_host | CLEAR_RDMA,
            Encryption::Off => if_on_host | CLEAR_RDMA | CLEAR,
        };
        Self(clear | if cipher == Cipher::Aes128Gcm { AES } else { 0 })
    }

    pub fn common(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    fn has(self, bit: u64) -> bool {
        self.0 & bit != 0
    }

    pub fn cipher(self) -> Cipher {
        if self.has(AES) { Cipher::Aes128Gcm } else { Cipher::ChaCha20Poly1305 }
    }

    pub fn protection(self, link: LinkId) -> Protection {
        match link {
            LinkId::SHM => Protection::Local,
            LinkId::VERBS | LinkId::ND | LinkId::OFI if self.has(CLEAR_RDMA) => Protection::Checksum,
            _ if self.has(CLEAR_ON_HOST) => Protection::Local,
            _ if self.has(CLEAR) => Protection::None,
            _ => Protection::by(self.cipher()),
        }
    }
}

/// What a path over `link` would have, to a peer with the same setting and processor.
pub fn expected_protection(encryption: Encryption, link: LinkId, on_host: bool) -> Protection {
    Features::offered(encryption, Cipher::best_here(), on_host).protection(link)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Encryption::{Off, On, Required};

    #[test]
    fn the_end_that_asks_for_more_has_its_way() {
        let agreed = |ends: [(Encryption, bool); 2], link| {
            let [a, b] = ends.map(|(wish, on_host)| Features::offered(wish, Cipher::Aes128Gcm, on_host));
            a.common(b).protection(link).name()
        };
        let apart = |a, b| [LinkId::TCP, LinkId::VERBS].map(|link| agreed([(a, false), (b, false)], link));
        assert_eq!(apart(Off, Off), ["none", "checksum"]);
        assert_eq!([apart(Off, On), apart(On, On)], [["aes-128-gcm", "checksum"]; 2]);
        assert_eq!([apart(Off, Required), apart(Required, On)], [["aes-128-gcm"; 2]; 2]);
        assert_eq!(agreed([(On, true), (Off, true)], LinkId::UDP), "local");
        assert_eq!(agreed([(On, true), (On, false)], LinkId::UDP), "aes-128-gcm");
        assert_eq!(agreed([(On, true), (Required, true)], LinkId::UDP), "aes-128-gcm");
        assert_eq!(agreed([(Required, true); 2], LinkId::SHM), "local");
    }

    #[test]
    fn aes_needs_both_processors_and_unknown_bits_change_nothing() {
        let [quick, slow] =
            [Cipher::Aes128Gcm, Cipher::ChaCha20Poly1305].map(|it| Features::offered(On, it, false));
        assert_eq!(quick.common(slow).protection(LinkId::TCP), Protection::ChaCha20Poly1305);
        assert_eq!(quick.common(Features(u64::MAX)), quick);
    }
}
