//! The memory that a rail offers for peers to fetch.
//!
//! Each part has a key that opens only its bytes, and dies with the exposure. A read with a dead key breaks the queue
//! pair, so the peer is told. Keys also come round again, so each exposure has a stamp in a table, and a fetch ends by
//! reading that: RDMA keeps reads in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr};

use hashbrown::HashMap;

use super::memory::Pages;
use super::system::{Device, Registration, Window, sys};

/// The most exposures on a rail: one page of stamps.
pub const TABLE_WORDS: u16 = 512;

/// What opens one part of an exposure.
pub enum Opening {
    Window(Window),
    Whole(Registration),
}

impl Opening {
    pub fn remote_key(&self) -> u32 {
        match self {
            Self::Window(window) => window.remote_key(),
            Self::Whole(registration) => registration.remote_key,
        }
    }
}

/// An exposure on one rail.
pub struct Exposed {
    /// Its word of the table.
    pub word: u16,
    /// The slot of the path that led to its peer, and that peer's identity.
    pub path: usize,
    pub peer: u64,
    pub parts: Vec<Opening>,
}

pub struct Exposures {
    /// By their stamps.
    pub live: HashMap<u64, Exposed>,
    pub free_words: Vec<u16>,
    pub table: Pages,
}

impl Exposures {
    pub fn new(device: &Arc<Device>, node: Option<u32>) -> io::Result<Self> {
        let table = Pages::new(
            device,
            usize::from(TABLE_WORDS) * 8,
            node,
            sys::ACCESS_LOCAL_WRITE | sys::ACCESS_REMOTE_READ,
        )?;
        Ok(Self { live: HashMap::new(), free_words: (0..TABLE_WORDS).collect(), table })
    }

    pub fn stamp(&self, word: u16, stamp: u64) {
        assert!(word < TABLE_WORDS);
        // SAFETY: the word lies in our page, is aligned, and is otherwise only read by the device.
        let word = unsafe {
            AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(self.table.start() + 8 * usize::from(word)))
        };
        // The caller's next writes to the exposed memory must not be seen before this one.
        word.swap(stamp.to_le(), Ordering::SeqCst);
    }
}
