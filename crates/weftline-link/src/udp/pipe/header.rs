//! The header that starts every datagram.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The version of the datagram format and of the set-up record.
pub const VERSION: u8 = 1;
pub const HEADER_BYTES: usize = size_of::<Header>();
/// The fields that an encrypted path leaves clear.
pub const CLEAR_BYTES: usize = std::mem::offset_of!(Header, delay_us);

/// The values of [`Header::kind`], in its low four bits.
pub mod kind {
    /// The next piece of the stream.
    pub const DATA: u8 = 1;
    /// Only acknowledges. Bit `i` of the payload is set if datagram `ack + i` has arrived.
    pub const ACK: u8 = 2;
    /// An `ACK` that wants one in return.
    pub const PING: u8 = 3;
    /// Padding, to learn whether a datagram of this size gets through.
    pub const SIZE_PROBE: u8 = 4;
    /// A probe of `number` bytes arrived.
    pub const SIZE_SEEN: u8 = 5;
    /// The sender has closed its end.
    pub const CLOSE: u8 = 6;
    /// The sender knows no pipe by this token, which is that of the datagram being answered.
    pub const UNKNOWN_TOKEN: u8 = 7;
    pub const MASK: u8 = 0x0f;
}

/// Datagrams past `ack` have arrived that this one does not list.
pub const FLAG_PARTIAL: u8 = 0x10;
/// A datagram arrived twice, so it may have been taken for lost too soon.
pub const FLAG_DUPLICATE: u8 = 0x20;
/// The sender wants an acknowledgement at once, to keep its window open.
pub const FLAG_URGENT: u8 = 0x40;
/// A datagram has failed its integrity check at the sender.
pub const FLAG_REJECTED: u8 = 0x80;

/// Counters travel as their low 32 bits; see [`widen`].
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    pub version: u8,
    pub kind: u8,
    /// Names the pipe at the receiver. It is random, so only someone on the way knows it.
    pub token: U64,
    /// How long the sender sat on `echo` before it answered.
    pub delay_us: U16,
    /// The place in the stream, which a repeat keeps.
    pub number: U32,
    /// Counts transmissions, so a repeat gets a new one and an answer is never ambiguous.
    pub serial: U32,
    /// Every datagram numbered below this has arrived.
    pub ack: U32,
    /// The highest serial that has arrived on a `DATA` or `PING`.
    pub echo: U32,
}

impl Header {
    /// Splits a datagram of our version into its header and payload.
    pub fn split(datagram: &[u8]) -> Option<(&Header, &[u8])> {
        Header::ref_from_prefix(datagram).ok().filter(|(header, _)| header.version == VERSION)
    }
}

/// The counter nearest to `near` whose low bits are `low`.
pub fn widen(low: U32, near: u64) -> u64 {
    near.wrapping_add_signed(i64::from(low.get().wrapping_sub(near as u32) as i32))
}

/// Where every counter starts: just short of wrapping on the wire, so that each pipe soon does.
pub const FIRST: u64 = (1 << 32) - 100;
