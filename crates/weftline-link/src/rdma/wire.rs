//! What the two ends of a path tell each other: over the socket to set it up, then in each packet.

use std::net::{IpAddr, Ipv6Addr};

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most addresses in a greeting.
pub const MAX_PORT_ADDRESSES: usize = 64;

macro_rules! wire_structs {
    ($($(#[$note:meta])* $name:ident { $($(#[$field_note:meta])* $field:ident: $kind:ty),* $(,)? })*) => {$(
        $(#[$note])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub struct $name { $($(#[$field_note])* pub $field: $kind),* }
    )*};
}

/// The first byte of each message on the socket, in the order in which they are sent.
#[cfg_attr(windows, expect(dead_code, reason = "it has no XRC"))]
pub mod message {
    /// From the side that was dialled: its identity, then its addresses.
    pub const GREETING: u8 = 1;
    /// From the dialler: its identity, then a [`super::Choice`].
    pub const CHOICE: u8 = 2;
    /// From both: their [`super::Terms`].
    pub const TERMS: u8 = 3;
    /// From both under XRC: the [`super::PairEnd`] that will send.
    pub const OFFER: u8 = 4;
    /// From both under XRC: the number of the pair that receives from the other's.
    pub const ANSWER: u8 = 5;
    /// From both: one byte, the first credits.
    pub const READY: u8 = 6;
    /// From the dialler, once a read has crossed the fabric.
    pub const PROVEN: u8 = 7;
    /// In place of any other: why the sender gives up, as text.
    pub const REFUSAL: u8 = 8;
    /// A packet has failed its integrity check.
    pub const REJECTION: u8 = 9;
    /// The sender is about to close the path, because it is idle.
    pub const REST: u8 = 10;
}

/// Values of [`PortAddress::fabric`].
pub mod fabric {
    pub const INFINIBAND: u8 = 0;
    pub const ROCE_V1: u8 = 1;
    pub const ROCE_V2: u8 = 2;
    pub const IWARP: u8 = 3;
    /// Any of those, behind NetworkDirect.
    pub const NETWORK_DIRECT: u8 = 4;
}

/// Values of [`PortAddress::method`].
pub mod method {
    pub const OUT_OF_BAND: u8 = 0;
    pub const XRC: u8 = 1;
    pub const RDMACM: u8 = 2;
    /// NetworkDirect's.
    pub const CONNECTOR: u8 = 3;
}

/// In [`PortAddress::partition`]. Two limited members cannot reach each other.
pub const FULL_MEMBER: u16 = 0x8000;
/// In [`PacketHead::flags`]: the sender has run out of credits.
pub const STARVED: u8 = 1;
/// In [`PacketHead::flags`]: [`Notice`]s follow, and not frames.
pub const NOTICES: u8 = 2;

/// As [`Notice::access`]: the exposure whose stamp is the `key`, and whose word is the `base`, has ended.
pub const RETRACTED: u32 = u32::MAX;

wire_structs! {
    /// One address at which a port can be reached.
    PortAddress {
        /// A GID, or under rdmacm and NetworkDirect an IP address in the same form.
        address: [u8; 16],
        /// How many of its leading bits name the subnet.
        prefix_bits: u8,
        fabric: u8,
        method: u8,
        /// The port's place among its process's.
        port: u8,
        /// From its process to its device, in the units of Linux's NUMA table.
        distance: u8,
        /// As `enum ibv_mtu`.
        mtu: u8,
        /// Packets need a global routing header even inside the subnet.
        needs_routing: u8,
        /// This side's index of the GID.
        gid_index: u8,
        lid: U16,
        /// The partition's key, whose top bit says that this port is a full member, and this side's index of it.
        partition: U16,
        partition_index: U16,
        /// The port's speed, or zero if it does not say.
        gigabits: U16,
    }

    /// The two ends that the dialler picked.
    Choice { own: PortAddress, yours: PortAddress }

    /// A queue pair, and the number of its first packet.
    PairEnd {
        number: U32,
        first_packet: U32,
        /// Under XRC, the pair on the other's host that this one already sends to, or zero.
        receiver: U32,
    }

    /// What one end must know of the other.
    Terms {
        /// Goes into every packet, to name the path.
        token: U32,
        /// Not used under XRC.
        pair: PairEnd,
        /// Tells this port's tickets from others'.
        rail: U64,
        /// The table of live exposures, which is always readable.
        table: U64,
        table_key: U32,
        /// How many reads and atomics it serves at once.
        reads: u8,
        /// Under XRC: its receive queue, and what names the domain of that.
        queue: U32,
        domain: U64,
        /// Under rdmacm and NetworkDirect: where it listens, and what the request must hold.
        listener: U16,
        password: [u8; 8],
    }

    /// Starts each packet. On an encrypted path the rest is enciphered, and a tag over both follows.
    PacketHead { token: U32, credits: u8, flags: u8, reserved: [u8; 2] }

    /// A region is open to direct access, or with no `access` bits, no longer is.
    Notice { key: U64, base: U64, address: U64, len: U64, remote_key: U32, access: U32 }

    /// Starts one rail's section of a ticket. The exposure's [`Extent`]s follow.
    TicketHead { link: u8, rail: U64, word: U16, stamp: U64, extents: u8 }

    /// One part of an exposure.
    Extent { address: U64, len: U64, remote_key: U32 }
}

impl PacketHead {
    /// One with no flags, as a word.
    #[inline]
    pub fn word(token: U32, credits: u8) -> u64 {
        zerocopy::transmute!(Self { token, credits, ..Self::default() })
    }
}

impl PortAddress {
    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.address).to_canonical()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_is_pinned() {
        let head = PacketHead { token: 0x0102_0304.into(), credits: 5, flags: NOTICES, reserved: [0; 2] };
        assert_eq!(head.as_bytes(), b"\x04\x03\x02\x01\x05\x02\0\0");
        let sizes =
            [size_of::<PortAddress>(), size_of::<Terms>(), size_of::<Notice>(), size_of::<TicketHead>()];
        assert_eq!(sizes, [32, 59, 40, 20]);
    }
}
