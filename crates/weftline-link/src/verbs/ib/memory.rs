//! Memory that a device may touch.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use weftline_sys::memory::DevicePages;
use weftline_trace::Op;
use weftline_trace::hook::{self, Origin};

use super::queues::offered;
use super::{Device, Handle, QueuePair, check, created, sys};

/// A range that a device knows by its keys.
pub struct Registration {
    pub local_key: u32,
    pub remote_key: u32,
    region: Handle<sys::Mr>,
    device: Arc<Device>,
}

/// A registration under way, and its length, for the trace.
struct Pinning(Option<Origin>, usize);

impl Pinning {
    fn begin(range: &Range<usize>) -> Self {
        Self(weftline_trace::is_on().then(Origin::now), range.len())
    }

    fn end<T>(self, outcome: io::Result<T>) -> io::Result<T> {
        if let Self(Some(origin), len) = self {
            hook::record(
                Op::Pin,
                origin,
                hook::now(),
                [len as u64, if outcome.is_ok() { 0 } else { hook::OTHER_ERROR }],
            );
        }
        outcome
    }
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

/// Maps `len` bytes, on NUMA node `node` if that has room.
pub fn map_on_node(len: usize, node: Option<u32>) -> io::Result<DevicePages> {
    let pages = DevicePages::zeroed(len)?;
    if let Some(node) = node
        && let Err(error) = pages.prefer_node(node)
    {
        weftline_trace::log_later!(DEBUG, "cannot place RDMA buffers on NUMA node {node}: {error}");
    }
    Ok(pages)
}

/// Whole pages of our own, registered.
pub struct Pages {
    // Before the mapping, which it must not outlive.
    registration: Registration,
    mapping: DevicePages,
}

impl Pages {
    /// Maps and registers `len` bytes, on NUMA node `node` if that has room.
    pub fn new(device: &Arc<Device>, len: usize, node: Option<u32>, access: u32) -> io::Result<Self> {
        let mapping = map_on_node(len, node)?;
        // SAFETY: the pages are ours alone, and are never handed out as references.
        let registration = unsafe { Registration::new(device, mapping.addresses(), access) }?;
        Ok(Self { registration, mapping })
    }

    pub fn start(&self) -> usize {
        self.mapping.addresses().start
    }

    pub fn local_key(&self) -> u32 {
        self.registration.local_key
    }

    pub fn remote_key(&self) -> u32 {
        self.registration.remote_key
    }
}
