//! Memory that messages are packed into, unpacked from or kept in.

use std::cell::RefCell;

use weftline::raw::Bytes;
use weftline_mem::Spares;

use crate::abi::*;
use crate::status::{Result, complain};

thread_local!(static SPARES: RefCell<Spares<{ 64 << 20 }>> = const { RefCell::new(Spares::new()) });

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
        if self.room.capacity() > 0 {
            self.keep();
        }
    }
}

#[test]
fn a_buffer_is_used_again_for_a_like_length() {
    let start = |len| Staging::new(len, 64).unwrap().bytes().start;
    let first = start(1 << 20);
    assert_eq!(first.addr() % 64, 0);
    assert_ne!(start(1 << 10), first);
    assert_eq!(start(3 << 18), first);
    assert_eq!(Staging::new(usize::MAX, 1).err(), Some(UCS_ERR_NO_MEMORY));
}
