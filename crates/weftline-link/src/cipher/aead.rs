//! AWS-LC's authenticated ciphers.
//!
//! Its C interface is called directly because a [`Span`] may never be a slice, and sealing a user's bytes must not
//! need a copy of them.

use std::ptr::{self, NonNull};

use aws_lc_sys as lc;

use crate::{Span, SpanMut};

/// What sealing adds to a record.
pub const TAG_BYTES: usize = 16;
pub const NONCE_BYTES: usize = 12;
/// What a [`Key`] is made from: the bits that mask its nonces, then the longest key.
pub const MATERIAL_BYTES: usize = NONCE_BYTES + 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cipher {
    Aes128Gcm,
    ChaCha20Poly1305,
}

impl Cipher {
    /// AES in software is slow, and its timing can leak its key.
    pub fn best_here() -> Self {
        lc::init();
        // SAFETY: it only reads what the processor has.
        if unsafe { lc::EVP_has_aes_hardware() } == 1 { Self::Aes128Gcm } else { Self::ChaCha20Poly1305 }
    }
}

pub struct Key {
    context: NonNull<lc::EVP_AEAD_CTX>,
    mask: [u8; NONCE_BYTES],
}

// SAFETY: the context belongs to this value, and to no thread.
unsafe impl Send for Key {}
// SAFETY: sealing and opening only read it, and AWS-LC allows them on many threads at once.
unsafe impl Sync for Key {}

impl Key {
    pub fn new(cipher: Cipher, material: &[u8; MATERIAL_BYTES]) -> Self {
        lc::init();
        // SAFETY: the material holds 32 bytes of key after the mask, which neither cipher exceeds.
        let context = unsafe {
            let (method, len) = match cipher {
                Cipher::Aes128Gcm => (lc::EVP_aead_aes_128_gcm(), 16),
                Cipher::ChaCha20Poly1305 => (lc::EVP_aead_chacha20_poly1305(), 32),
            };
            lc::EVP_AEAD_CTX_new(method, material[NONCE_BYTES..].as_ptr(), len, TAG_BYTES)
        };
        let context = NonNull::new(context).expect("there is memory for a key");
        Self { context, mask: std::array::from_fn(|index| material[index]) }
    }

    /// The key as it is used for the record with this number.
    pub fn for_record(&self, number: u64) -> RecordKey<'_> {
        let mut nonce = self.mask;
        nonce[4..].iter_mut().zip(number.to_be_bytes()).for_each(|(byte, count)| *byte ^= count);
        RecordKey { key: self, nonce }
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        // SAFETY: `new` made it, and it is not used again. This wipes it too.
        unsafe { lc::EVP_AEAD_CTX_free(self.context.as_ptr()) };
    }
}

/// A key with a nonce, which one use consumes. Each use also covers `clear`, which travels as it is.
pub struct RecordKey<'a> {
    key: &'a Key,
    nonce: [u8; NONCE_BYTES],
}

impl RecordKey<'_> {
    /// Enciphers `bytes`, and returns their tag.
    pub fn seal_in_place(self, clear: &[u8], bytes: SpanMut<'_>) -> [u8; TAG_BYTES] {
        // SAFETY: the bytes can be written.
        unsafe { self.seal(clear, bytes.span(), bytes.as_ptr()) }
    }

    /// Appends `bytes`, enciphered, and their tag.
    pub fn seal_onto(self, clear: &[u8], bytes: Span<'_>, out: &mut Vec<u8>) {
        out.reserve(bytes.len() + TAG_BYTES);
        // SAFETY: the room was just reserved, and sealing fills it.
        let tag = unsafe {
            let tag = self.seal(clear, bytes, out.spare_capacity_mut().as_mut_ptr().cast());
            out.set_len(out.len() + bytes.len());
            tag
        };
        out.extend_from_slice(&tag);
    }

    /// Deciphers what comes before the tag that ends `sealed`, and returns it if it is genuine.
    pub fn open_in_place<'a>(self, clear: &[u8], sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        let (bytes, tag) = sealed.split_last_chunk_mut()?;
        let place = SpanMut::from(&mut *bytes);
        // SAFETY: the bytes can be written.
        unsafe { self.open(clear, place.span(), tag, place.as_ptr()) }.then_some(bytes)
    }

    /// The same, but appends it. Returns whether it did.
    pub fn open_onto(self, clear: &[u8], sealed: &[u8], out: &mut Vec<u8>) -> bool {
        let Some((bytes, tag)) = sealed.split_last_chunk() else { return false };
        out.reserve(bytes.len());
        // SAFETY: the room was just reserved, and a success has filled it.
        unsafe {
            let is_genuine =
                self.open(clear, bytes.into(), tag, out.spare_capacity_mut().as_mut_ptr().cast());
            out.set_len(out.len() + if is_genuine { bytes.len() } else { 0 });
            is_genuine
        }
    }

    /// # Safety
    /// As many bytes can be written at `into`, which is where they lie or apart from that.
    unsafe fn seal(self, clear: &[u8], bytes: Span<'_>, into: *mut u8) -> [u8; TAG_BYTES] {
        let (mut tag, mut tag_len) = ([0; TAG_BYTES], 0);
        // SAFETY: each pointer goes with its length, and the caller vouches for `into`.
        let status = unsafe {
            lc::EVP_AEAD_CTX_seal_scatter(
                self.key.context.as_ptr(),
                into,
                tag.as_mut_ptr(),
                &raw mut tag_len,
                TAG_BYTES,
                self.nonce.as_ptr(),
                NONCE_BYTES,
                bytes.as_ptr(),
                bytes.len(),
                ptr::null(),
                0,
                clear.as_ptr(),
                clear.len(),
            )
        };
        assert_eq!(status, 1, "no record is too long to seal");
        tag
    }

    /// # Safety
    /// As for [`Self::seal`].
    unsafe fn open(self, clear: &[u8], bytes: Span<'_>, tag: &[u8; TAG_BYTES], into: *mut u8) -> bool {
        // SAFETY: each pointer goes with its length, and the caller vouches for `into`.
        let status = unsafe {
            lc::EVP_AEAD_CTX_open_gather(
                self.key.context.as_ptr(),
                into,
                self.nonce.as_ptr(),
                NONCE_BYTES,
                bytes.as_ptr(),
                bytes.len(),
                tag.as_ptr(),
                TAG_BYTES,
                clear.as_ptr(),
                clear.len(),
            )
        };
        status == 1
    }
}
