//! Memory that a device may touch.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::queues::offered;
use super::{Device, Handle, QueuePair, check, created, sys};
use crate::rdma::trace::Pinning;

/// A range that a device knows by its keys.
pub struct Registration {
    pub local_key: u32,
    pub remote_key: u32,
    region: Handle<sys::Mr>,
    device: Arc<Device>,
}

impl Registration {
    /// Registers memory of this process, or of a device whose driver offers peer memory.
    ///
    /// # Safety
    /// Whoever is given a key can use `access` on these pages until this value is dropped.
    pub unsafe fn new(device: &Arc<Device>, range: Range<usize>, access: u32) -> io::Result<Self> {
        let pinning = Pinning::begin(&range);
        // SAFETY: the kernel checks the range.
        let region = unsafe { (device.api.ibv_reg_mr)(device.domain(), range.start, range.len(), access) };
        Self::of(device, pinning.end(created("ibv_reg_mr", region))?)
    }

    /// Registers the bytes from `offset` in a dma-buf, under the addresses of `range`.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn of_dma_buf(
        device: &Arc<Device>,
        dma_buf: BorrowedFd<'_>,
        offset: usize,
        range: Range<usize>,
        access: u32,
    ) -> io::Result<Self> {
        let (register, start) = (device.api.ibv_reg_dmabuf_mr, range.start as u64);
        let pinning = Pinning::begin(&range);
        // SAFETY: the kernel checks the descriptor and the range, and keeps its own reference.
        let region = unsafe {
            register(device.domain(), offset as u64, range.len(), start, dma_buf.as_raw_fd(), access)
        };
        Self::of(device, pinning.end(created("ibv_reg_dmabuf_mr", region))?)
    }

    fn of(device: &Arc<Device>, region: Handle<sys::Mr>) -> io::Result<Self> {
        // SAFETY: the library has just filled it.
        let sys::Mr { lkey, rkey, .. } = unsafe { *region.raw() };
        Ok(Self { local_key: lkey, remote_key: rkey, region, device: Arc::clone(device) })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.device.origin.is_inherited() {
            // SAFETY: it is ours, and goes once.
            unsafe { (self.device.api.ibv_dereg_mr)(self.region.raw()) };
        }
    }
}

/// A key of its own for some bytes of a registration: a memory window of type 1.
pub struct Window {
    window: Handle<sys::Mw>,
    /// What it may be bound to, which cannot go before it.
    pub over: Option<Arc<Registration>>,
    device: Arc<Device>,
}

impl Window {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let allocate = offered("ibv_alloc_mw", device.operations().alloc_mw)?;
        // SAFETY: the protection domain is alive.
        let window = created("ibv_alloc_mw", unsafe { allocate(device.domain(), sys::MW_TYPE_1) })?;
        Ok(Self { window, over: None, device: Arc::clone(device) })
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: it is alive, and only `bind` changes it.
        unsafe { (*self.window.raw()).rkey }
    }

    /// Posts a request to open `range` of what it is `over` to reads, under a new key. An empty range opens nothing.
    ///
    /// # Safety
    /// Whoever is given the key can read these bytes, until the next request completes or this value is dropped.
    pub unsafe fn bind(&mut self, pair: &QueuePair, range: Range<usize>) -> io::Result<()> {
        let bind = offered("ibv_bind_mw", self.device.operations().bind_mw)?;
        let mut wish = sys::MwBind { send_flags: sys::SEND_SIGNALED, ..Default::default() };
        if let Some(over) = &self.over {
            // Soft-RoCE follows the registration even when it is to open nothing.
            wish.mr = over.region.raw();
        }
        if !range.is_empty() {
            (wish.addr, wish.length, wish.access) =
                (range.start as u64, range.len() as u64, sys::ACCESS_REMOTE_READ);
        }
        // SAFETY: all three objects are alive, and the device checks the range.
        check("ibv_bind_mw", unsafe { bind(pair.pair.raw(), self.window.raw(), &raw mut wish) })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some(free) = self.device.operations().dealloc_mw.filter(|_| !self.device.origin.is_inherited())
        {
            // SAFETY: it is ours, and goes once.
            unsafe { free(self.window.raw()) };
        }
    }
}
