//! GPU memory as a network card sees it.

use std::ops::Range;
use weftline_sys::descriptor::OwnedFd;

use super::{Allocation, Drivers, Place};

/// Adjacent bytes of one allocation that can be pinned.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The first byte's address, which the host cannot follow.
    pub start: usize,
    /// The length in bytes.
    pub len: usize,
    /// What holds them.
    pub allocation: Allocation,
    /// Who knows it.
    pub drivers: &'static Drivers,
}

impl Block {
    /// Readies the allocation for a network card, and returns `pages` of it as a dma-buf if the
    /// driver can make one.
    pub fn open_to_card(&self, pages: Range<usize>) -> Option<OwnedFd> {
        let Allocation { vendor, ordinal, context, .. } = self.allocation;
        let context = self.drivers.context(vendor, ordinal, Some(context)).ok()?;
        context.make_synchronous(&self.allocation);
        let _inside = context.enter().ok()?;
        context.driver.specific.dma_buf(pages.start, pages.len())
    }

    /// Whether the program has yet to free the allocation.
    pub fn is_live(&self) -> bool {
        matches!(self.drivers.locate(self.start), Ok(Place::Device(now)) if now.id == self.allocation.id)
    }

    /// The PCI address of its GPU, as sysfs spells it.
    pub fn bus(&self) -> Option<String> {
        self.drivers.driver(self.allocation.vendor).ok()?.bus(self.allocation.ordinal).ok()
    }
}
