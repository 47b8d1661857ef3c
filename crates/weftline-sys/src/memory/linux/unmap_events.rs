//! Hears from the kernel, through userfaultfd, when memory is unmapped, moved or discarded.
//!
//! Ranges are registered for write-protection and never protected, so events arrive and faults do not.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::mm::{self, ProtFlags, UserfaultfdFlags};

use super::mapping::Mapping;
use super::{maps, page_size};
use crate::memory::StepFailed;

// From linux/userfaultfd.h.
const USER_MODE_ONLY: u32 = 1;
const API: u64 = 0xaa;
const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const REGISTER_MODE_WP: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
const IOCTL_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
const IOCTL_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0);
const IOCTL_UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 1);
const IOCTL_WRITEPROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 6);

const MAPS_FILE: &str = "/proc/self/maps";
const NO_HMM_FILE: &str = "/sys/module/nvidia_uvm/parameters/uvm_disable_hmm";

/// Reports the watched ranges that lose their pages, and is readable while it has a report.
///
/// A thread that unmaps watched memory waits, perhaps inside `free`, until its report is taken. So a
/// thread that never allocates must be taking them. A mapping can be watched by only one of these.
#[derive(Debug)]
pub struct UnmapEvents {
    events: OwnedFd,
    /// A watched page of our own, for [`Self::is_settled`] to ask about.
    own_page: ManuallyDrop<Mapping>,
}

impl UnmapEvents {
    /// Watches nothing yet.
    pub fn open() -> Result<Self, StepFailed> {
        let failed = |step| move |source| StepFailed { step, source };
        File::open(MAPS_FILE).map_err(failed(MAPS_FILE))?;
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY);
        // SAFETY: the descriptor is never used to fill or protect a page.
        let events = unsafe { mm::userfaultfd(flags) }.map_err(Into::into).map_err(failed("userfaultfd"))?;
        let own_page = Mapping::private(page_size(), ProtFlags::empty()).map_err(failed("mmap"))?;
        let this = Self { events, own_page: ManuallyDrop::new(own_page) };
        let asked = this.control(IOCTL_API, [API, FEATURES_REMAP_REMOVE_UNMAP, 0, 0]);
        asked.map_err(failed("userfaultfd events"))?;
        this.register(this.own_page.addresses()).map_err(failed("userfaultfd write-protection"))?;
        Ok(this)
    }

    /// Asks for reports on `range`, and says whether they will come.
    pub fn watch(&self, range: &Range<usize>) -> bool {
        let Ok(maps) = std::fs::read(MAPS_FILE) else { return false };
        let maps = String::from_utf8_lossy(&maps);
        // A GPU that follows the host's own pointers faults on a mapping that is watched.
        let is_left_to_gpu = maps::has_cuda(&maps) && crate::host::read_line(NO_HMM_FILE) == "N";
        // Watching part of a mapping would split it, and the program's `mremap` of it would then fail.
        maps::anonymous_mappings(&maps, range, !is_left_to_gpu)
            .is_some_and(|whole| self.register(whole).is_ok())
    }

    /// Whether every change so far has had its report taken.
    ///
    /// The kernel frees an address before it reports that, so another thread may already have reused it.
    pub fn is_settled(&self) -> bool {
        // Until the report is read, this request fails with `EAGAIN`.
        self.control_own_page(IOCTL_WRITEPROTECT).is_ok()
    }

    /// Takes one report, which releases the thread that made the change. It neither blocks nor allocates.
    pub fn take(&self) -> Option<Range<usize>> {
        let mut message = [[0; 8]; 4];
        rustix::io::read(&self.events, message.as_flattened_mut()).ok()?;
        let [_, start, end, moved_len] = message.map(|word| u64::from_ne_bytes(word) as usize);
        Some(start..if message[0][0] == EVENT_REMAP { start + moved_len } else { end })
    }

    fn register(&self, range: Range<usize>) -> io::Result<()> {
        self.control(IOCTL_REGISTER, [range.start as u64, range.len() as u64, REGISTER_MODE_WP, 0])
    }

    fn control_own_page(&self, request: libc::Ioctl) -> io::Result<()> {
        let page = self.own_page.addresses();
        self.control(request, [page.start as u64, page.len() as u64, 0, 0])
    }

    fn control(&self, request: libc::Ioctl, mut argument: [u64; 4]) -> io::Result<()> {
        // SAFETY: each request above takes at most four words, and none alters the program's memory.
        let status = unsafe { libc::ioctl(self.events.as_raw_fd(), request, &raw mut argument) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

impl AsFd for UnmapEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Drop for UnmapEvents {
    fn drop(&mut self) {
        // With no reader, unmapping a page that is still watched would never return.
        if self.control_own_page(IOCTL_UNREGISTER).is_ok() {
            // SAFETY: the field is never used again.
            unsafe { ManuallyDrop::drop(&mut self.own_page) };
        }
    }
}
