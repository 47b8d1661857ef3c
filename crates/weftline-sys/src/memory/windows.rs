//! On Windows.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::{NonNull, null, null_mut};
use std::sync::atomic::AtomicU64;

use windows_sys::Win32::Foundation::{DuplicateHandle, HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::Networking::WinSock::WSAEFAULT;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_READ, FILE_MAP_WRITE, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile,
    PAGE_READWRITE, UnmapViewOfFile,
};

use super::StepFailed;
use crate::descriptor::{AsFd, BorrowedFd, OwnedFd};
use crate::process::{CopyError, RemoteBytes};
use crate::windows::{check, linux_only, owned, this_process};
use crate::{IoVec, IoVecMut};

/// A view starts at a multiple of this.
const GRANULE_BYTES: u64 = 64 << 10;

/// The bytes in a page.
#[inline]
pub fn page_size() -> usize {
    4096
}

/// Whether a system call failed because it could not touch the memory that it was given.
pub fn is_bad_address(error: &io::Error) -> bool {
    error.raw_os_error() == Some(WSAEFAULT)
}

/// A view that is unmapped when dropped.
#[derive(Debug)]
pub(crate) struct Mapping {
    view: NonNull<u8>,
    /// How far into the view it starts.
    skipped: usize,
    len: usize,
}

// SAFETY: it hands out only raw addresses, and any thread may unmap them.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// A file mapping with no name, of a file that grows to `len` or else of zeros.
fn section(file: HANDLE, len: u64) -> io::Result<OwnedHandle> {
    // SAFETY: it is given no memory.
    unsafe { owned(CreateFileMappingW(file, null(), PAGE_READWRITE, (len >> 32) as u32, len as u32, null())) }
}

impl Mapping {
    /// Zeros that belong to this process.
    pub fn zeros(len: usize) -> io::Result<Self> {
        Self::view(&section(INVALID_HANDLE_VALUE, len as u64)?, 0, len, FILE_MAP_WRITE)
    }

    /// Part of a file, which grows to hold it.
    pub fn of_file(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        Self::view(
            &section(file.as_raw_handle(), offset.saturating_add(len as u64))?,
            offset,
            len,
            FILE_MAP_WRITE,
        )
    }

    /// It fails if the section is shorter.
    fn view(section: &OwnedHandle, offset: u64, len: usize, rights: u32) -> io::Result<Self> {
        let (start, skipped) = (offset - offset % GRANULE_BYTES, (offset % GRANULE_BYTES) as usize);
        // SAFETY: the system picks the address, so nothing is replaced.
        let view = unsafe {
            MapViewOfFile(section.as_raw_handle(), rights, (start >> 32) as u32, start as u32, skipped + len)
        };
        Ok(Self { view: NonNull::new(view.Value.cast()).ok_or_else(io::Error::last_os_error)?, skipped, len })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: it lies in the view.
        unsafe { self.view.add(self.skipped) }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the view that was mapped, and no borrow of it is left.
        unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: self.view.as_ptr().cast() }) };
    }
}

/// A mapped segment, which cannot shrink. It has no name, so only who is given its handle can open it, and it leaves
/// nothing behind.
#[derive(Debug)]
pub struct SharedMapping(Mapping);

impl SharedMapping {
    /// A new segment of zeros, and the handle that opens it: for writing too if `peers_write`.
    pub fn create(_label: &str, len: usize, peers_write: bool) -> io::Result<(Self, OwnedFd)> {
        let (section, mut theirs) = (section(INVALID_HANDLE_VALUE, len as u64)?, null_mut());
        let mapping = Mapping::view(&section, 0, len, FILE_MAP_WRITE)?;
        let rights = FILE_MAP_READ | if peers_write { FILE_MAP_WRITE } else { 0 };
        // SAFETY: the call writes only the new handle.
        unsafe {
            check(DuplicateHandle(
                this_process(),
                section.as_raw_handle(),
                this_process(),
                &mut theirs,
                rights,
                0,
                0,
            ))?;
            Ok((Self(mapping), OwnedFd(owned(theirs)?)))
        }
    }

    /// Zeros that no peer can be given, for where a segment cannot be made.
    pub fn private(len: usize) -> io::Result<Self> {
        Mapping::zeros(len).map(Self)
    }

    /// Maps a segment that a peer sent, which must have at least `len` bytes.
    pub fn open(file: &OwnedFd, len: usize, writable: bool) -> io::Result<Self> {
        Mapping::view(&file.0, 0, len, if writable { FILE_MAP_WRITE } else { FILE_MAP_READ }).map(Self)
    }

    /// It fails, since a view cannot take the place of part of another.
    ///
    /// # Safety
    /// It is as on Linux.
    pub unsafe fn again_at(_: *mut u8, _: BorrowedFd<'_>, _offset: usize, _len: usize) -> io::Result<Self> {
        Err(linux_only())
    }

    /// The address `offset` bytes in. It panics if that lies beyond the end.
    #[inline]
    pub fn at<T>(&self, offset: usize) -> NonNull<T> {
        assert!(offset <= self.0.len);
        // SAFETY: it lies inside the mapping, or just past it.
        unsafe { self.0.start().add(offset).cast() }
    }
}

/// Pages are made as they are touched.
pub fn populate(_bytes: IoVecMut<'_>) {}

/// The same.
pub fn populate_words(_words: &[AtomicU64]) {}

/// Zeroes `bytes`, whose pages a section cannot give back.
pub fn release_shared(IoVecMut(bytes): IoVecMut<'_>) {
    // SAFETY: they may be written.
    unsafe { bytes.start.cast_mut().write_bytes(0, bytes.len) };
}

/// There is none, since a write into another process takes a call for each part, and so could not be stopped.
#[derive(Debug)]
pub enum Latch {}

#[expect(missing_docs, reason = "no value has this type")]
impl Latch {
    pub const MAX_PARTS: usize = 0;

    pub fn new(_random: u64) -> io::Result<Self> {
        Err(linux_only())
    }

    pub fn address(&self) -> usize {
        match *self {}
    }

    pub fn has_begun(&self, _number: u64) -> bool {
        match *self {}
    }

    pub fn has_ended(&self, _number: u64) -> bool {
        match *self {}
    }

    pub fn set_shut(&mut self, _is_shut: bool) -> io::Result<()> {
        match *self {}
    }

    pub fn write(_: i32, _: (usize, u64), _: &[IoVec<'_>], _: &[RemoteBytes]) -> Result<bool, CopyError> {
        Err(CopyError::Refused(linux_only()))
    }
}

/// There is none, since Windows does not tell a process what it has unmapped.
#[derive(Debug)]
pub enum UnmapEvents {}

#[expect(missing_docs, reason = "no value has this type")]
impl UnmapEvents {
    pub fn open() -> Result<Self, StepFailed> {
        Err(StepFailed { step: "userfaultfd", source: linux_only() })
    }

    pub fn watch(&self, _range: &Range<usize>) -> bool {
        match *self {}
    }

    pub fn is_settled(&self) -> bool {
        match *self {}
    }

    pub fn take(&self) -> Option<Range<usize>> {
        match *self {}
    }
}

impl AsFd for UnmapEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}

/// Pages that a device reads and writes, so no reference to them is lent.
#[derive(Debug)]
pub struct DevicePages(Mapping);

impl DevicePages {
    /// Maps `len` zeros.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        Mapping::zeros(len).map(Self)
    }

    /// Where they lie. The addresses' provenance is exposed.
    pub fn addresses(&self) -> Range<usize> {
        let start = self.0.start().as_ptr().expose_provenance();
        start..start + self.0.len()
    }

    /// It fails: pages come from the node of the thread that first touches them.
    pub fn prefer_node(&self, _node: u32) -> io::Result<()> {
        Err(linux_only())
    }
}
