//! Memory that messages are packed into, unpacked from or kept in.
//!
//! Each thread keeps a few buffers. The C library would give a long one back to the system each time, and the page
//! faults then cost eight times what the message does.

use std::cell::RefCell;

use weftline::raw::Bytes;

use crate::abi::*;
use crate::status::{Result, complain};

const MOST_SPARES: usize = 16;
const MOST_SPARE_BYTES: usize = 64 << 20;

/// Empty vectors, the latest last, and their capacities' sum.
struct Spares(Vec<Vec<u8>>, usize);

thread_local!(static SPARES: RefCell<Spares> = const { RefCell::new(Spares(Vec::new(), 0)) });

impl Spares {
    #[inline(always)]
    fn take(&mut self, len: usize) -> Option<Vec<u8>> {
        let at =
            self.0.iter().rposition(|spare| (len..=len.saturating_mul(2)).contains(&spare.capacity()))?;
        self.1 -= self.0[at].capacity();
        if at + 1 == self.0.len() { self.0.pop() } else { Some(self.0.remove(at)) }
    }

    #[inline(always)]
    fn keep(&mut self, mut spare: Vec<u8>) {
        spare.clear();
        self.1 += spare.capacity();
        self.0.push(spare);
        while self.0.len() > MOST_SPARES || self.1 > MOST_SPARE_BYTES {
            self.1 -= self.0.remove(0).capacity();
        }
    }
}

/// Its bytes stay where they are when it moves, and no two start at one address.
#[derive(Default)]
pub struct Staging {
    room: Vec<u8>,
    skipped: usize,
    len: usize,
}

impl Staging {
    /// One that has yet to be filled. `alignment` is a power of two.
    #[inline]
    pub fn new(len: usize, alignment: usize) -> Result<Self> {
        let most = len.saturating_add(alignment);
        let mut room =
            SPARES.try_with(|spares| spares.borrow_mut().take(most)).ok().flatten().unwrap_or_default();
        let failed =
            |_| complain(UCS_ERR_NO_MEMORY, format_args!("cannot allocate {len} bytes for a message"));
        room.try_reserve_exact(most).map_err(failed)?;
        Ok(Self { skipped: room.as_ptr().align_offset(alignment), room, len })
    }

    /// One that holds the parts, end to end.
    pub fn copy_of(parts: &[&[u8]], alignment: usize) -> Result<Self> {
        let mut staging = Self::new(parts.iter().map(|part| part.len()).sum(), alignment)?;
        staging.room.resize(staging.skipped, 0);
        parts.iter().for_each(|part| staging.room.extend_from_slice(part));
        Ok(staging)
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> Bytes {
        Bytes::new(self.room.as_mut_ptr().wrapping_add(self.skipped), self.len)
    }

    /// Up to `len` of its first bytes.
    ///
    /// # Safety
    /// They have been filled.
    #[inline(always)]
    pub unsafe fn filled(&self, len: usize) -> &[u8] {
        // SAFETY: as the caller says.
        unsafe { std::slice::from_raw_parts(self.room.as_ptr().add(self.skipped), len.min(self.len)) }
    }

    #[inline(never)]
    fn keep(&mut self) {
        let _ = SPARES.try_with(|spares| spares.borrow_mut().keep(std::mem::take(&mut self.room)));
    }
}

impl Drop for Staging {
    #[inline]
    fn drop(&mut self) {
        if (1..=MOST_SPARE_BYTES).contains(&self.room.capacity()) {
            self.keep();
        }
    }
}

#[test]
fn a_buffer_is_used_again_for_a_like_length_and_few_are_kept() {
    let start = |len| Staging::new(len, 64).unwrap().bytes().start;
    let first = start(1 << 20);
    assert_eq!(first.addr() % 64, 0);
    assert_ne!(start(1 << 10), first);
    assert_eq!(start(3 << 18), first);
    drop(Vec::from_iter((0..100).map(|_| Staging::new(10 << 20, 1))));
    assert_eq!(SPARES.with_borrow(|spares| spares.0.len()), 6);
    assert_eq!(Staging::new(usize::MAX, 1).err(), Some(UCS_ERR_NO_MEMORY));
}
