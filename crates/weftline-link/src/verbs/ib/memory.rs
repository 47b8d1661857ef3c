//! Memory that a device may touch.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{Device, Handle, Maker, created, sys};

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
        // SAFETY: the kernel checks the range.
        let region = unsafe { (device.api.ibv_reg_mr)(device.domain(), range.start, range.len(), access) };
        Self::of(device, created("ibv_reg_mr", region)?)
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
        // SAFETY: the kernel checks the descriptor and the range, and keeps its own reference.
        let region = unsafe {
            register(device.domain(), offset as u64, range.len(), start, dma_buf.as_raw_fd(), access)
        };
        Self::of(device, created("ibv_reg_dmabuf_mr", region)?)
    }

    fn of(device: &Arc<Device>, region: Handle<sys::Mr>) -> io::Result<Self> {
        // SAFETY: the library has just filled it.
        let sys::Mr { lkey, rkey, .. } = unsafe { *region.raw() };
        Ok(Self { local_key: lkey, remote_key: rkey, region, device: Arc::clone(device) })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.device.maker.is_us() {
            // SAFETY: it is ours, and goes once.
            unsafe { (self.device.api.ibv_dereg_mr)(self.region.raw()) };
        }
    }
}

/// Whole pages of our own, registered.
pub struct Pages {
    // Before the mapping, which it must not outlive.
    registration: Registration,
    mapping: Mapping,
}

struct Mapping(Range<usize>, Maker);

impl Pages {
    /// Maps and registers `len` bytes, on NUMA node `node` if that has room.
    pub fn new(device: &Arc<Device>, len: usize, node: Option<u32>, access: u32) -> io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) }?;
        let mapping = Mapping(start.expose_provenance()..start.addr() + len, device.maker);
        // SAFETY: only a forked child notices, and it has no use for the pages. Were they shared with it,
        // an older kernel would give this process fresh copies that the device does not know.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        if let Some(node) = node {
            prefer_node(&mapping.0, node);
        }
        // SAFETY: the pages are ours alone, and are never handed out as references.
        let registration = unsafe { Registration::new(device, mapping.0.clone(), access) }?;
        Ok(Self { registration, mapping })
    }

    pub fn start(&self) -> usize {
        self.mapping.0.start
    }

    pub fn local_key(&self) -> u32 {
        self.registration.local_key
    }

    pub fn remote_key(&self) -> u32 {
        self.registration.remote_key
    }
}

fn prefer_node(range: &Range<usize>, node: u32) {
    const BITS: u32 = libc::c_ulong::BITS;
    let mut nodes: Vec<libc::c_ulong> = vec![0; (node / BITS + 1) as usize];
    nodes[(node / BITS) as usize] = 1 << (node % BITS);
    // The kernel reads one bit fewer than it is told.
    let bits = nodes.len() * BITS as usize + 1;
    // SAFETY: the mask holds that many bits, and a policy changes no contents.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            range.start,
            range.len(),
            libc::MPOL_PREFERRED,
            nodes.as_ptr(),
            bits,
            0,
        )
    };
    if status != 0 {
        tracing::debug!("cannot place RDMA buffers on NUMA node {node}: {}", io::Error::last_os_error());
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child the addresses may belong to something else.
        if self.1.is_us() {
            // SAFETY: the mapping is ours, and the device has let go of it.
            let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.0.start), self.0.len()) };
        }
    }
}
