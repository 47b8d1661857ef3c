//! Letting another process write into this one, in a way that can be stopped whatever that process does.
//!
//! The kernel copies the parts of one call in order, and stops at the first that fails. So the writer brackets
//! its bytes with marks in a [`Latch`]: one that says it has begun, the same again, and one that says it has
//! ended. Once the latch is shut the first two fail. A writer that had not made its first mark by then writes
//! nothing, even if it was stopped on its way into the call. One that had is in the kernel, and will soon be out.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::mm::{self, MprotectFlags};

use super::mapping::Mapping;
use super::page_size;
use crate::IoVec;
use crate::process::{CopyError, MAX_READ_PARTS, RemoteBytes, write_memory};

/// Two pages: one that can be shut, for the first mark, and one for the last.
#[derive(Debug)]
pub struct Latch {
    pages: Mapping,
    is_shut: bool,
}

impl Latch {
    /// The marks take the rest of a call.
    pub const MAX_PARTS: usize = MAX_READ_PARTS - 3;

    /// An open one, placed by `random`. A process that has taken over our id then has nothing at its address, and
    /// comes to no harm from a late writer.
    pub fn new(random: u64) -> io::Result<Self> {
        Ok(Self { pages: Mapping::anywhere(2 * page_size(), random)?, is_shut: false })
    }

    /// What a writer needs to know of it.
    pub fn address(&self) -> usize {
        self.pages.addresses().start
    }

    fn mark(&self, page: usize) -> u64 {
        // SAFETY: it is the first word of one of our two pages, which only the kernel writes.
        unsafe { self.pages.start().add(page * page_size()).cast::<AtomicU64>().as_ref() }.load(SeqCst)
    }

    /// Whether the write with this number has begun.
    pub fn has_begun(&self, number: u64) -> bool {
        self.mark(0) == number
    }

    /// Whether all of it has been written.
    pub fn has_ended(&self, number: u64) -> bool {
        self.mark(1) == number
    }

    /// Shuts it, or opens it again.
    pub fn set_shut(&mut self, is_shut: bool) -> io::Result<()> {
        if self.is_shut != is_shut {
            let rights =
                if is_shut { MprotectFlags::READ } else { MprotectFlags::READ | MprotectFlags::WRITE };
            // SAFETY: the page is ours, and this process never writes it.
            unsafe { mm::mprotect(self.pages.start().as_ptr().cast(), page_size(), rights) }?;
            self.is_shut = is_shut;
        }
        Ok(())
    }

    /// Copies `from` to `into` in process `pid`, past its latch. Returns whether all went. Each has at most
    /// [`Self::MAX_PARTS`] parts. `number` differs from that of the last write, and is not zero.
    pub fn write(
        pid: i32,
        (latch, number): (usize, u64),
        from: &[IoVec<'_>],
        into: &[RemoteBytes],
    ) -> Result<bool, CopyError> {
        let (mark, len) = (number.to_ne_bytes(), from.iter().map(|part| part.len).sum::<usize>());
        if into.iter().try_fold(0, |sum, part| part[1].checked_add(sum)) != Some(len) {
            return Ok(false);
        }
        let mark = IoVec::from(&mark[..]);
        let from = [&[mark; 2], from, &[mark]].concat();
        let into = [&[[latch, 8]; 2], into, &[[latch.wrapping_add(page_size()), 8]]].concat();
        Ok(write_memory(pid, &from, &into)? == len + 24)
    }
}

#[test]
fn shut_latch_lets_nothing_through() {
    let (mut latch, room) = (Latch::new(12345).unwrap(), AtomicU64::new(0));
    let (pid, address) = (std::process::id() as i32, latch.address());
    let to = room.as_ptr().expose_provenance();
    let write =
        |number: u64| Latch::write(pid, (address, number), &[number.to_ne_bytes()[..].into()], &[[to, 8]]);
    assert!(write(1).unwrap() && latch.has_begun(1) && latch.has_ended(1));
    latch.set_shut(true).unwrap();
    assert!(write(2).is_err() && !latch.has_begun(2) && !latch.has_ended(2));
    assert_eq!(room.load(SeqCst), 1);
    latch.set_shut(false).unwrap();
    assert!(write(3).unwrap());
    drop(latch);
    assert!(write(4).is_err());
    assert_eq!(room.load(SeqCst), 3);
}
