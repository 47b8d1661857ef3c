//! The link's own registered memory.

use std::io;
use std::sync::Arc;

use weftline_sys::memory::DevicePages;

use super::system::{Device, Registration};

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
