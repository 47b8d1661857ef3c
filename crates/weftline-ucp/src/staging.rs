//! Memory that messages are packed into and unpacked from.
//!
//! Each thread keeps a few buffers. The C library would give a long one back to the system each time, and the page
//! faults then cost eight times what the message does.

use std::cell::RefCell;

use crate::abi::*;
use crate::status::{Result, complain};

const MOST_SPARES: usize = 16;
const MOST_SPARE_BYTES: usize = 64 << 20;

thread_local!(static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) });

#[derive(Default)]
pub struct Staging(pub Vec<u8>);

impl Staging {
    /// An empty vector with room for `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        let take = |spares: &RefCell<Vec<Vec<u8>>>| {
            let mut spares = spares.borrow_mut();
            let at =
                spares.iter().rposition(|spare| (len..=len.saturating_mul(2)).contains(&spare.capacity()))?;
            Some(spares.remove(at))
        };
        let mut bytes = SPARES.try_with(take).ok().flatten().unwrap_or_default();
        let failed =
            |_| complain(UCS_ERR_NO_MEMORY, format_args!("cannot allocate {len} bytes for a message"));
        bytes.try_reserve_exact(len).map_err(failed)?;
        Ok(Self(bytes))
    }

    #[inline(never)]
    fn keep(&mut self) {
        let _ = SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            self.0.clear();
            spares.push(std::mem::take(&mut self.0));
            while spares.len() > MOST_SPARES
                || spares.iter().map(Vec::capacity).sum::<usize>() > MOST_SPARE_BYTES
            {
                spares.remove(0);
            }
        });
    }
}

impl Drop for Staging {
    #[inline]
    fn drop(&mut self) {
        if (1..=MOST_SPARE_BYTES).contains(&self.0.capacity()) {
            self.keep();
        }
    }
}

#[test]
fn a_buffer_is_used_again_for_a_like_length_and_few_are_kept() {
    let first = Staging::new(1 << 20).unwrap().0.as_ptr();
    assert_ne!(Staging::new(1 << 10).unwrap().0.as_ptr(), first);
    assert_eq!(Staging::new(3 << 18).unwrap().0.as_ptr(), first);
    drop(Vec::from_iter((0..100).map(|_| Staging::new(10 << 20))));
    assert_eq!(SPARES.with_borrow(Vec::len), 6);
    assert_eq!(Staging::new(usize::MAX).err(), Some(UCS_ERR_NO_MEMORY));
}
