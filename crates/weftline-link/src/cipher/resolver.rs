//! AWS-LC's primitives for `snow`, whose own X25519 takes more than half of a handshake's time.

use aws_lc_sys as lc;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::CryptoResolver;
use snow::types::{self, Dh, Hash, Random};
use zeroize::Zeroizing;

use super::aead::{Cipher, Key, MATERIAL_BYTES, NONCE_BYTES, RecordKey};

const KEY_BYTES: usize = 32;
const HASH_BYTES: usize = 32;

/// X25519, ChaCha20-Poly1305 and SHA-256.
pub struct Resolver;

impl CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Kernel))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        lc::init();
        (*choice == DHChoice::Curve25519).then(|| Box::new(KeyPair::default()) as _)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        (*choice == HashChoice::SHA256).then(|| Box::new(Sha256::default()) as _)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn types::Cipher>> {
        (*choice == CipherChoice::ChaChaPoly).then(|| Box::new(ChaChaPoly(None)) as _)
    }
}

struct Kernel;

impl Random for Kernel {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), snow::Error> {
        getrandom::fill(bytes).map_err(|_| snow::Error::Rng)
    }
}

/// The input so far. No handshake hashes more than one of its messages at a time.
#[derive(Default)]
struct Sha256(Zeroizing<Vec<u8>>);

impl Hash for Sha256 {
    fn name(&self) -> &'static str {
        "SHA256"
    }

    fn block_len(&self) -> usize {
        64
    }

    fn hash_len(&self) -> usize {
        HASH_BYTES
    }

    fn reset(&mut self) {
        self.0.clear();
    }

    fn input(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn result(&mut self, out: &mut [u8]) {
        // SAFETY: the input goes with its length, and there is room for a whole hash.
        unsafe { lc::SHA256(self.0.as_ptr(), self.0.len(), out[..HASH_BYTES].as_mut_ptr()) };
    }
}

struct ChaChaPoly(Option<Key>);

impl ChaChaPoly {
    fn for_message(&self, number: u64) -> RecordKey<'_> {
        // Noise counts in the other byte order.
        self.0.as_ref().expect("snow sets a key before it uses one").for_record(number.swap_bytes())
    }
}

impl types::Cipher for ChaChaPoly {
    fn name(&self) -> &'static str {
        "ChaChaPoly"
    }

    fn set(&mut self, key: &[u8; KEY_BYTES]) {
        let mut material = Zeroizing::new([0; MATERIAL_BYTES]);
        material[NONCE_BYTES..].copy_from_slice(key);
        self.0 = Some(Key::new(Cipher::ChaCha20Poly1305, &material));
    }

    fn encrypt(&self, number: u64, clear: &[u8], plain: &[u8], out: &mut [u8]) -> usize {
        let mut sealed = Vec::new();
        self.for_message(number).seal_onto(clear, plain.into(), &mut sealed);
        out[..sealed.len()].copy_from_slice(&sealed);
        sealed.len()
    }

    fn decrypt(
        &self,
        number: u64,
        clear: &[u8],
        sealed: &[u8],
        out: &mut [u8],
    ) -> Result<usize, snow::Error> {
        let mut sealed = sealed.to_vec();
        let plain = self.for_message(number).open_in_place(clear, &mut sealed).ok_or(snow::Error::Decrypt)?;
        out[..plain.len()].copy_from_slice(plain);
        Ok(plain.len())
    }
}

#[derive(Default)]
struct KeyPair {
    private: Zeroizing<[u8; KEY_BYTES]>,
    public: [u8; KEY_BYTES],
}

impl Dh for KeyPair {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        KEY_BYTES
    }

    fn priv_len(&self) -> usize {
        KEY_BYTES
    }

    fn set(&mut self, private: &[u8]) {
        self.private.copy_from_slice(private);
        // SAFETY: both are whole keys.
        unsafe { lc::X25519_public_from_private(self.public.as_mut_ptr(), self.private.as_ptr()) };
    }

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), snow::Error> {
        let mut private = Zeroizing::new([0; KEY_BYTES]);
        random.try_fill_bytes(&mut *private).map(|()| self.set(&*private))
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    fn privkey(&self) -> &[u8] {
        &*self.private
    }

    fn dh(&self, theirs: &[u8], out: &mut [u8]) -> Result<(), snow::Error> {
        let (theirs, out) = (&theirs[..KEY_BYTES], &mut out[..KEY_BYTES]);
        // SAFETY: all three are whole keys.
        let status = unsafe { lc::X25519(out.as_mut_ptr(), self.private.as_ptr(), theirs.as_ptr()) };
        if status == 1 { Ok(()) } else { Err(snow::Error::Dh) }
    }
}
