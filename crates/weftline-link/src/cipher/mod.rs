//! A path's keys: one chain for each direction and use, whose key changes after a fixed count of records.
//!
//! A record's nonce is its number. [`Sequence::next`] hands each out once, so a byte that
//! is sent again is sealed afresh. This module does no I/O.

mod aead;
mod resolver;
#[cfg(test)]
mod tests;

use zeroize::Zeroizing;

pub use self::aead::{Cipher, RecordKey, TAG_BYTES};
use self::aead::{Key, MATERIAL_BYTES};
pub use self::resolver::Resolver;

/// A key seals this many records, so at most 64 GiB. TLS 1.3 allows an AES-GCM key five times that.
pub const RECORDS_PER_KEY: u64 = 1 << 20;
/// The first record's number: just short of a change of keys, so that every busy path soon has one.
pub const FIRST_RECORD: u64 = RECORDS_PER_KEY - 100;

/// A secret from which others follow, and which none of them gives away.
struct Seed(Zeroizing<[u8; 32]>);

impl Seed {
    fn expand<const N: usize>(&self, label: &str) -> Zeroizing<[u8; N]> {
        let mut bytes = Zeroizing::new([0; N]);
        blake3::Hasher::new_keyed(&self.0).update(label.as_bytes()).finalize_xof().fill(&mut *bytes);
        bytes
    }

    fn generation(&self, cipher: Cipher) -> Generation {
        let key = Key::new(cipher, &self.expand::<MATERIAL_BYTES>("key"));
        Generation { key, cipher, next: Seed(self.expand("next")) }
    }
}

/// One key of a chain.
pub struct Generation {
    key: Key,
    cipher: Cipher,
    next: Seed,
}

impl Generation {
    pub fn successor(&self) -> Self {
        self.next.generation(self.cipher)
    }

    pub fn for_record(&self, number: u64) -> RecordKey<'_> {
        self.key.for_record(number)
    }
}

/// The keys of records that are sealed, or opened, in order.
pub struct Sequence {
    generation: Generation,
    number: u64,
}

impl Sequence {
    pub fn new(first: Generation) -> Self {
        Self { generation: first, number: FIRST_RECORD }
    }

    /// The number of the next record.
    pub fn number(&self) -> u64 {
        self.number
    }

    #[inline]
    pub fn next(&mut self) -> RecordKey<'_> {
        if self.number.is_multiple_of(RECORDS_PER_KEY) {
            self.generation = self.generation.successor();
        }
        self.number += 1;
        self.generation.for_record(self.number - 1)
    }
}

/// The first keys of both directions, for one use.
pub struct Keys {
    pub sending: Generation,
    pub receiving: Generation,
}

/// What one handshake has left its two ends with, as this end sees it.
pub struct Shared {
    sending: Seed,
    receiving: Seed,
}

impl Shared {
    /// `secrets` are the dialler's for sending, and the acceptor's.
    pub fn new(secrets: ([u8; 32], [u8; 32]), dialed: bool) -> Self {
        let (sending, receiving) = if dialed { secrets } else { (secrets.1, secrets.0) };
        Self { sending: Seed(sending.into()), receiving: Seed(receiving.into()) }
    }

    /// The keys for the use that `label` names. No label may be asked for twice.
    pub fn keys(&self, label: &str, cipher: Cipher) -> Keys {
        let first = |seed: &Seed| Seed(seed.expand(label)).generation(cipher);
        Keys { sending: first(&self.sending), receiving: first(&self.receiving) }
    }
}

/// Both ends of a handshake that never took place.
#[cfg(test)]
pub fn pair(cipher: Cipher) -> [Keys; 2] {
    [true, false].map(|dialed| Shared::new(([1; 32], [2; 32]), dialed).keys("test", cipher))
}
