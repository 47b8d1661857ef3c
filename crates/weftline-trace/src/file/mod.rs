//! The file of one process's records, which `docs/tracing.md` specifies.
//!
//! After the magic and the version come chunks, each a kind, a length and a body. Numbers are
//! little-endian words. The rings lie in the file too, so it is whole at every moment.

mod pack;
mod read;
mod write;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(crate) use self::pack::Packer;
pub use self::read::{Process, ReadError, Recording, Thread};
pub(crate) use self::write::Writer;

/// What the files' names end with, after a dot.
pub const EXTENSION: &str = "wltrace";
/// What they begin with.
pub const MAGIC: [u8; 8] = *b"WLTRACE\n";
/// The version of the format that is written. Version 1, which has no paired records, is read too.
pub const VERSION: u64 = 2;

/// A ring starts at a multiple of this, so that it can be mapped whatever the size of a page.
const RING_ALIGNMENT: u64 = 1 << 16;

mod kind {
    /// A `ProcessHead`, and then the host's boot id, its name and the program's, each ending in a zero.
    pub const PROCESS: u64 = 1;
    /// The ring's number, padding, and the ring.
    pub const RING: u64 = 2;
    /// A `RecordsHead`, and then packed records.
    pub const RECORDS: u64 = 3;
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ProcessHead {
    pid: U64,
    pid_namespace: U64,
    /// All ones if it has none.
    rank: U64,
    /// 1 if ticks are the processor's, and 0 if they are nanoseconds.
    counts_cycles: U64,
    /// `CLOCK_REALTIME` less `CLOCK_MONOTONIC`.
    epoch_ns: U64,
    /// Ticks and nanoseconds, twice.
    readings: [[U64; 2]; 2],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RecordsHead {
    ring: U64,
    /// The total of the ring's words that this and earlier chunks hold.
    taken: U64,
    /// Its number, and its name in two words.
    thread: [U64; 3],
    reading: [U64; 2],
}
