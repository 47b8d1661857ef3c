//! Pages for devices.

use std::ffi::c_ulong;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;

use rustix::mm::{self, Advice};

use super::mapping::Mapping;
use crate::fork::Origin;

/// Pages for a device to read and write, which a forked child does not get.
///
/// Were they shared with a child, an older kernel would give this process fresh copies that the device
/// does not know.
#[derive(Debug)]
pub struct DevicePages {
    mapping: ManuallyDrop<Mapping>,
    origin: Origin,
}

impl DevicePages {
    /// Maps `len` zeros.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        let (origin, mapping) = (Origin::here(), Mapping::zeros(len)?);
        // SAFETY: only a forked child notices, and this type lends no reference that it could follow.
        unsafe { mm::madvise(mapping.start().as_ptr().cast(), len, Advice::LinuxDontFork) }?;
        Ok(Self { mapping: ManuallyDrop::new(mapping), origin })
    }

    /// Where they lie. The addresses' provenance is exposed.
    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        self.mapping.addresses()
    }

    /// Has the pages that are not yet touched come from NUMA node `node`, while that has room.
    pub fn prefer_node(&self, node: u32) -> io::Result<()> {
        const BITS: u32 = c_ulong::BITS;
        let mut nodes: Vec<c_ulong> = vec![0; (node / BITS + 1) as usize];
        nodes[(node / BITS) as usize] = 1 << (node % BITS);
        // The kernel reads one bit fewer than it is told.
        let bits = nodes.len() * BITS as usize + 1;
        let (start, len) = (self.mapping.start().as_ptr(), self.mapping.len());
        // SAFETY: the mask holds that many bits, and a policy changes no contents.
        let status = unsafe {
            libc::syscall(libc::SYS_mbind, start, len, libc::MPOL_PREFERRED, nodes.as_ptr(), bits, 0)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

impl Drop for DevicePages {
    fn drop(&mut self) {
        // In a forked child the addresses may belong to something else.
        if !self.origin.is_inherited() {
            // SAFETY: the field is never used again.
            unsafe { ManuallyDrop::drop(&mut self.mapping) };
        }
    }
}
