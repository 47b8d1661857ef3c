//! The ticket: what another process on this host needs to fetch a buffer from the GPU.
//!
//! It is a [`Header`], the handle of any event to wait for, its [`Block`]s, then the [`Stretch`]es of them that make up the buffer.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use weftline_sys::descriptor::AsRawFd;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute};

use super::Vendor;
use super::driver::IpcHandle;
use super::exports::{Export, Handle};
use super::layout::Layout;

const VERSION: u8 = 2;

/// Only the process that made the ticket can read this block.
pub(super) const BY_ADDRESS: u32 = 0;
pub(super) const BY_IPC_HANDLE: u32 = 1;
pub(super) const BY_DESCRIPTOR: u32 = 2;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub(super) struct Process {
    /// Random, as process ids are reused.
    nonce: U64,
    pub id_namespace: U64,
    pub id: U32,
}

impl Process {
    pub(super) fn this() -> Self {
        static FIXED: LazyLock<(u64, u64)> =
            LazyLock::new(|| (RandomState::new().hash_one(0), weftline_sys::process::pid_namespace()));
        Self { nonce: FIXED.0.into(), id_namespace: FIXED.1.into(), id: std::process::id().into() }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    version: u8,
    vendor: u8,
    process: Process,
    blocks: U32,
    has_event: u8,
}

/// One allocation.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Block {
    /// The process never gives two exports the same.
    pub serial: U64,
    pub start: U64,
    pub len: U64,
    pub way: U32,
    pub descriptor: U32,
    pub ipc_handle: [u8; 64],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Stretch {
    pub block: U32,
    pub len: U32,
    /// From the block's start.
    pub offset: U64,
}

pub(super) struct Ticket<'a> {
    pub process: Process,
    /// The bytes are not there until this has passed.
    pub event: Option<IpcHandle>,
    pub blocks: &'a [Block],
    pub runs: &'a [Stretch],
}

impl<'a> Ticket<'a> {
    /// `None` if it is malformed, or of another version or vendor.
    pub(super) fn parse(bytes: &'a [u8], vendor: Vendor) -> Option<Self> {
        let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
        let (event, rest) = match header.has_event {
            0 => (None, rest),
            _ => rest.split_first_chunk().map(|(&handle, rest)| (Some(IpcHandle(handle)), rest))?,
        };
        let (blocks, rest) =
            <[Block]>::ref_from_prefix_with_elems(rest, header.blocks.get() as usize).ok()?;
        let runs = <[Stretch]>::ref_from_bytes(rest).ok()?;
        let is_sane = |block: &Block| block.start.get().checked_add(block.len.get()).is_some();
        ((header.version, header.vendor) == (VERSION, vendor as u8) && blocks.iter().all(is_sane))
            .then_some(Self { process: header.process, event, blocks, runs })
    }
}

/// `exports` has one for each of the layout's allocations, and the layout has no host pieces.
pub(super) fn write(out: &mut Vec<u8>, layout: &Layout, exports: &[Export], event: Option<IpcHandle>) {
    let (vendor, blocks) = (layout.allocations[0].vendor as u8, (exports.len() as u32).into());
    out.reserve(
        size_of::<Header>() + exports.len() * size_of::<Block>() + layout.runs.len() * size_of::<Stretch>(),
    );
    let (process, has_event) = (Process::this(), event.is_some().into());
    out.extend_from_slice(Header { version: VERSION, vendor, process, blocks, has_event }.as_bytes());
    out.extend(event.iter().flat_map(|handle| handle.0));
    for (allocation, export) in layout.allocations.iter().zip(exports) {
        let (way, descriptor, ipc_handle) = match &*export.handle {
            Handle::None => (BY_ADDRESS, 0, [0; 64]),
            Handle::Ipc(handle) => (BY_IPC_HANDLE, 0, handle.0),
            Handle::Descriptor(descriptor) => (BY_DESCRIPTOR, descriptor.as_raw_fd() as u32, [0; 64]),
        };
        let block = Block {
            serial: export.serial.into(),
            start: (allocation.start as u64).into(),
            len: (allocation.len as u64).into(),
            way: way.into(),
            descriptor: descriptor.into(),
            ipc_handle,
        };
        out.extend_from_slice(block.as_bytes());
    }
    let start = out.len();
    out.resize(start + layout.runs.len() * size_of::<Stretch>(), 0);
    let places = out[start..].as_chunks_mut::<{ size_of::<Stretch>() }>().0;
    for (place, run) in places.iter_mut().zip(&layout.runs) {
        let offset = (run.address - layout.allocations[run.allocation as usize].start) as u64;
        *place =
            transmute!(Stretch { block: run.allocation.into(), len: run.len.into(), offset: offset.into() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn literal() -> Vec<u8> {
        let header = [&[2, 0][..], &[0xaa; 8], &[0xbb; 8], &[7, 0, 0, 0], &[1, 0, 0, 0], &[1], &[0xdd; 64]];
        let block = [
            &9_u64.to_le_bytes()[..],
            &0x7000_u64.to_le_bytes(),
            &64_u64.to_le_bytes(),
            &[1, 0, 0, 0],
            &[0; 4],
            &[0xcc; 64],
        ];
        let stretch = [&[0; 4][..], &[5, 0, 0, 0], &3_u64.to_le_bytes()];
        [header.concat(), block.concat(), stretch.concat()].concat()
    }

    #[test]
    fn format_is_pinned() {
        let bytes = literal();
        let Some(Ticket { process, event: Some(IpcHandle([0xdd, .., 0xdd])), blocks: [block], runs: [run] }) =
            Ticket::parse(&bytes, Vendor::Cuda)
        else {
            panic!("not an event, one block and one run");
        };
        assert_eq!((process.id.get(), process.nonce.get()), (7, u64::from_le_bytes([0xaa; 8])));
        assert_eq!((block.serial.get(), block.start.get(), block.len.get()), (9, 0x7000, 64));
        assert_eq!((block.way.get(), block.ipc_handle), (BY_IPC_HANDLE, [0xcc; 64]));
        assert_eq!((run.block.get(), run.len.get(), run.offset.get()), (0, 5, 3));
    }

    #[test]
    fn other_version_or_vendor_and_false_counts_are_refused() {
        assert!(Ticket::parse(&literal(), Vendor::Hip).is_none());
        for (at, value) in [(0, 1), (22, 2), (25, 0xff)] {
            let mut bytes = literal();
            bytes[at] = value;
            assert!(Ticket::parse(&bytes, Vendor::Cuda).is_none(), "byte {at}");
        }
    }
}
