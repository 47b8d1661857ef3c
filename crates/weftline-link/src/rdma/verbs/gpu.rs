//! GPU memory that an adapter reads and writes itself: by dma-buf, or else as peer memory.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weftline_mem::device::{Block, Vendor};
use weftline_probe::pci::Way;

use super::ib::{Device, Registration, sys};
use super::survey::{self, Port};
use crate::rdma::settings::GpuDirect;
use crate::rdma::{Rdma, Work};
use crate::{Direct, Exposure, Fetch, GpuLink, PathId, Share, Span};

const MAX_ENTRIES: usize = 256;

struct Entry {
    block: Block,
    pages: Range<usize>,
    access: u32,
    /// `None` if the adapter refused, which is too slow to find out twice.
    registration: Option<Arc<Registration>>,
}

/// One rail's registrations of GPU memory. They go by the allocation's id, and so are never stale.
#[derive(Default)]
pub struct GpuPins {
    /// The latest used comes last.
    entries: Vec<Entry>,
    ways: HashMap<(Vendor, usize), Option<Way>>,
}

impl GpuPins {
    /// A registration for the device's own use, whose key is no use to a peer.
    pub fn cached(
        &mut self,
        device: &Arc<Device>,
        block: &Block,
        access: u32,
        work: &mut Work,
    ) -> Option<Arc<Registration>> {
        assert_eq!(access & !(sys::ACCESS_LOCAL_WRITE | sys::ACCESS_MW_BIND), 0);
        let (pages, access) =
            (pages_of(block), access | sys::ACCESS_LOCAL_WRITE | sys::ACCESS_RELAXED_ORDERING);
        let serves = |entry: &Entry| {
            let covers = entry.pages.start <= pages.start && pages.end <= entry.pages.end;
            let allows =
                entry.access == access || (entry.registration.is_some() && entry.access & access == access);
            entry.block.allocation == block.allocation && covers && allows
        };
        let entry = match self.entries.iter().rposition(serves) {
            Some(index) => self.entries.remove(index),
            None => {
                // Freed memory may be what fills the GPU's window.
                self.sweep();
                self.entries.drain(..(self.entries.len() + 1).saturating_sub(MAX_ENTRIES));
                let whole = Block { start: pages.start, len: pages.len(), ..*block };
                // SAFETY: it opens nothing by itself.
                let registration = unsafe { register(device, &whole, access, work) }.map(Arc::new);
                Entry { block: *block, pages, access, registration }
            }
        };
        self.entries.push_mut(entry).registration.clone()
    }

    /// Unpins what the program has freed.
    pub fn sweep(&mut self) {
        self.entries.retain(|entry| entry.block.is_live());
    }
}

fn pages_of(block: &Block) -> Range<usize> {
    let page = weftline_sys::memory::page_size();
    block.start / page * page..(block.start + block.len).next_multiple_of(page)
}

/// A registration of exactly these bytes and rights.
///
/// # Safety
/// As for [`Registration::new`].
pub unsafe fn register(
    device: &Arc<Device>,
    block: &Block,
    access: u32,
    work: &mut Work,
) -> Option<Registration> {
    work.registrations += 1;
    let (pages, bytes) = (pages_of(block), block.start..block.start + block.len);
    // The kernel binds no window to a dma-buf.
    let dma_buf = block.open_to_card(pages.clone()).filter(|_| access & sys::ACCESS_MW_BIND == 0);
    let dma_buf = dma_buf.ok_or(io::ErrorKind::Unsupported.into());
    // SAFETY: the caller vouches for what is done with the keys.
    let outcome = unsafe {
        let offset = bytes.start - pages.start;
        dma_buf
            .and_then(|dma_buf| {
                Registration::of_dma_buf(device, dma_buf.as_fd(), offset, bytes.clone(), access)
            })
            .or_else(|_: io::Error| Registration::new(device, bytes, access))
    };
    outcome
        .inspect_err(|error| {
            weftline_trace::log_later!(
                INFO,
                "the adapter cannot register GPU memory with access {access:#x}: {error}"
            )
        })
        .ok()
}

impl Rdma {
    pub fn as_gpu_link(&mut self) -> Option<&mut dyn GpuLink> {
        Some(self)
    }

    /// The folder in sysfs of the GPU that holds `block`.
    fn gpu_folder(adapter: &Path, block: &Block) -> Option<PathBuf> {
        // An adapter's is `class/infiniband/NAME`.
        Some(adapter.ancestors().nth(3)?.join("bus/pci/devices").join(block.bus()?))
    }

    /// The way from a path's adapter to the GPU, if it is known.
    fn way(&mut self, slot: usize, block: &Block) -> Option<Way> {
        let rail = self.rails.get_mut(self.paths.get(slot)?.rail?)?;
        let (adapter, gpu) =
            (&rail.port.device.entry.folder, (block.allocation.vendor, block.allocation.ordinal));
        let folder = || Self::gpu_folder(adapter, block);
        let way = *rail
            .gpu_pins
            .ways
            .entry(gpu)
            .or_insert_with(|| Way::between(&folder()?, &adapter.join("device")));
        if self.system.gpu.is_none() && way.is_some() {
            (self.system.gpu, self.surveyed) = (folder(), None);
            self.follow_gpu();
        }
        way
    }

    /// If a port shares a switch with the GPU and no path is on one, ends the paths. Those that replace them will be.
    fn follow_gpu(&mut self) {
        let is_near = |port: &Port| {
            let way = self
                .system
                .gpu
                .as_ref()
                .and_then(|gpu| Way::between(gpu, &port.device.entry.folder.join("device")));
            matches!(way, Some(Way::Switched(_))) && port.access.is_ok()
        };
        if self.rails.iter().any(|(_, rail)| is_near(&rail.port)) {
            return;
        }
        let ports = survey::ports(
            &self.system.libraries,
            &self.settings,
            None,
            self.devices.iter().map(|(place, it)| (place, &**it)),
        );
        if ports.iter().any(is_near) {
            for slot in Vec::from_iter(self.paths.iter().map(|(slot, _)| slot)) {
                self.fail(slot, "it moves to a port that is nearer to the GPU");
            }
        }
    }

    /// Whether the path's adapter should reach this memory itself.
    fn reaches(&mut self, slot: usize, block: &Block) -> bool {
        match self.settings.gpu_direct {
            GpuDirect::Near => matches!(self.way(slot, block), None | Some(Way::Switched(_))),
            choice => choice == GpuDirect::Always,
        }
    }
}

impl GpuLink for Rdma {
    fn distance(&mut self, path: PathId, block: &Block) -> usize {
        self.way(path.slot(), block).map_or(usize::MAX, |way| way.length().into())
    }

    unsafe fn expose(&mut self, path: PathId, block: &Block, ticket: &mut Vec<u8>) -> Option<Exposure> {
        // SAFETY: with a block, the span is only an address and a length.
        let part = unsafe { Span::from_raw(block.start as *const u8, block.len) };
        self.reaches(path.slot(), block)
            .then(|| self.expose_parts(path.slot(), &[part], Some(block), ticket))?
    }

    unsafe fn fetch(&mut self, path: PathId, block: &Block, fetch: Fetch<'_>) -> Direct {
        if self.reaches(path.slot(), block) {
            self.start_fetch(path.slot(), &fetch, Some(block))
        } else {
            Direct::Declined
        }
    }

    unsafe fn share(&mut self, path: PathId, block: &Block, share: Share<'_>) {
        if self.reaches(path.slot(), block) {
            // SAFETY: the caller's promise is the same.
            unsafe { self.share_region(path.slot(), &share, Some(block)) };
        }
    }
}
