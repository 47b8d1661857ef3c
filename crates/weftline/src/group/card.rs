//! What the first rank leaves in a store: how to reach it, sealed with the job's key.

use weftline_link::Address;

use crate::error::{Error, Result};

const NONCE_BYTES: usize = 24;

/// Where the other ranks say hello.
#[derive(Clone, Copy)]
pub(super) struct Card {
    pub address: Address,
    /// New for each meeting.
    pub tag: u64,
}

pub(super) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map(|()| bytes)
        .map_err(|error| Error::system("choosing a number")(std::io::Error::other(error)))
}

/// No tag that holds a group's number has the top bit.
pub(super) fn random_tag() -> Result<u64> {
    Ok(u64::from_le_bytes(random()?) | 1 << 63)
}

fn cipher(key: &[u8], nonce: &[u8], bytes: &mut [u8]) {
    let mut stream = vec![0; bytes.len()];
    let key = blake3::derive_key("weftline 2 group card stream", key);
    blake3::Hasher::new_keyed(&key).update(nonce).finalize_xof().fill(&mut stream);
    bytes.iter_mut().zip(stream).for_each(|(byte, mask)| *byte ^= mask);
}

fn proof(key: &[u8], bytes: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(&blake3::derive_key("weftline 2 group card proof", key), bytes)
}

impl Card {
    pub fn seal(self, key: &[u8]) -> Result<Vec<u8>> {
        let nonce = random::<NONCE_BYTES>()?;
        let mut bytes = [&nonce[..], &self.tag.to_le_bytes(), &self.address.to_bytes()].concat();
        cipher(key, &nonce, &mut bytes[NONCE_BYTES..]);
        Ok([&bytes[..], proof(key, &bytes).as_bytes()].concat())
    }

    /// `None` if it was sealed with another key, or is something else.
    pub fn open(sealed: &[u8], key: &[u8]) -> Option<Self> {
        let (bytes, its_proof) = sealed.split_last_chunk::<32>()?;
        let (nonce, body) =
            bytes.split_at_checked(NONCE_BYTES).filter(|_| proof(key, bytes) == *its_proof)?;
        let mut body = body.to_vec();
        cipher(key, nonce, &mut body);
        let (tag, address) = body.split_first_chunk()?;
        Some(Self { address: Address::from_bytes(address).ok()?, tag: u64::from_le_bytes(*tag) })
    }
}

#[test]
fn a_card_hides_its_address_and_opens_only_whole_and_with_its_key() {
    let address = Address::new([7; 16], [1; 6], 9, &[]);
    let sealed = Card { address, tag: 5 }.seal(b"key").unwrap();
    assert!(Card::open(&sealed, b"key").is_some_and(|card| card.address == address && card.tag == 5));
    assert!(Card::open(&sealed, b"other").is_none() && !sealed.windows(16).any(|bytes| bytes == [7; 16]));
    for at in 0..sealed.len() {
        let mut changed = sealed.clone();
        changed[at] ^= 1;
        assert!(Card::open(&changed, b"key").is_none() && Card::open(&sealed[..at], b"key").is_none());
    }
}
