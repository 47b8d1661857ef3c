//! What the two ends of a path tell each other: over the socket to set it up, then in each packet.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most numbered packets that a path sends beyond the last that is acknowledged.
pub const WINDOW: u32 = 64;
/// The bits of a path's token that hold its slot. The rest are random, since a provider does not say who sent a packet.
pub const SLOT_BITS: u32 = 20;

/// The first byte of each message on the socket.
pub mod message {
    /// From the dialler, then from the other: a [`super::Hello`], the provider's label, and the endpoint's name.
    pub const HELLO: u8 = 1;
    /// Why the sender gives up, as text.
    pub const REFUSAL: u8 = 2;
    /// A packet has failed its integrity check.
    pub const REJECTION: u8 = 3;
    /// The sender is about to close the path, because it is idle.
    pub const REST: u8 = 4;
}

/// In [`PacketHead::flags`]: it has no number, and holds [`Notice`]s.
pub const NOTICES: u8 = 1;
/// In [`PacketHead::flags`]: a numbered packet ends with one [`Notice`].
pub const TRAILER: u8 = 4;
/// In [`PacketHead::flags`]: answer at once.
pub const URGENT: u8 = 2;

/// Values of [`Notice::kind`]. Each answers the one before, so their order needs no numbers.
pub mod notice {
    /// The fetcher asks to read an exposure.
    pub const ASK: u8 = 1;
    /// It may.
    pub const GRANT: u8 = 2;
    /// It may not.
    pub const DENY: u8 = 3;
    /// It has finished.
    pub const END: u8 = 4;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Hello {
    /// Goes into every packet, to name the path.
    pub token: U64,
    /// The longest packet that it receives.
    pub packet_bytes: U32,
    pub label_len: u8,
}

/// Starts each packet. The numbered ones carry a stream of frames, cut anywhere.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct PacketHead {
    pub token: U64,
    pub number: U32,
    /// Every packet below this has been delivered.
    pub acknowledged: U32,
    pub flags: u8,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Notice {
    pub kind: u8,
    /// The fetcher's number for the fetch.
    pub fetch: U64,
    /// The exposure's stamp when it is asked for, and its key when it is granted.
    pub key: U64,
    pub address: U64,
    pub len: U64,
    /// With a grant, the stamp of the path's next exposure, if it has one.
    pub next: U64,
}

#[test]
fn format_is_pinned() {
    assert_eq!([size_of::<Hello>(), size_of::<PacketHead>(), size_of::<Notice>()], [13, 17, 41]);
}
