//! Page-aligned memory for messages.

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::slice;

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{Error, Result};

/// Bytes that start at a page and share no page with anything else.
///
/// A network card registers whole pages, so this memory is the quickest to send and receive, and
/// its registration shows a peer nothing else.
#[derive(Debug)]
pub struct PageBuffer {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its bytes, as a vector does.
unsafe impl Send for PageBuffer {}
// SAFETY: as above.
unsafe impl Sync for PageBuffer {}

impl PageBuffer {
    /// Allocates `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len.max(1), rights, MapFlags::PRIVATE) };
        let start = start.map_err(Error::system(format!("allocating {len} bytes")))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("the kernel never picks address zero"), len })
    }
}

impl Deref for PageBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is ours, and holds `len` bytes.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for PageBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for PageBuffer {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len.max(1)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_length_is_aligned_zeros_or_a_clear_error() {
        for len in [0, 1, 70_000] {
            let buffer = PageBuffer::zeroed(len).unwrap();
            assert_eq!((buffer.as_ptr().addr() % 4096, &*buffer), (0, &vec![0; len][..]));
        }
        assert!(PageBuffer::zeroed(usize::MAX).unwrap_err().to_string().contains("allocating"));
    }
}
