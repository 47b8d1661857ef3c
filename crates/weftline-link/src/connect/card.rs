//! What an endpoint tells a peer that has proved itself: its address, links and every way in.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use crate::plugin::{self, MAX_PLUGINS, Tag};
use crate::{Address, LinkId, Rails};

const MAX_WAYS: usize = 32;

/// One way in, and the number of the interface that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Way {
    pub socket: SocketAddr,
    pub interface: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Card {
    pub address: Address,
    pub links: [Rails; LinkId::COUNT],
    pub ways: Vec<Way>,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct WireWay {
    ip: [u8; 16],
    port: U16,
    interface: u8,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct WireCard {
    address: [u8; Address::BYTES],
    links: [u8; LinkId::COUNT],
    /// Which plug-in each of the last links is.
    plugins: [Tag; MAX_PLUGINS],
    /// Those unused have port 0.
    ways: [WireWay; MAX_WAYS],
}

impl Card {
    pub fn has(&self, link: LinkId) -> bool {
        self.links[link.index()] != Rails::None
    }

    pub fn link_names(&self) -> String {
        let links = (1..LinkId::COUNT).filter_map(LinkId::from_index).filter(|&link| self.has(link));
        links.map(LinkId::name).collect::<Vec<_>>().join(",")
    }

    pub fn to_wire(&self) -> WireCard {
        let mut wire = WireCard::new_zeroed();
        wire.address = self.address.to_bytes();
        wire.links = self.links.map(|rails| match rails {
            Rails::None => 0,
            Rails::Fixed(count) => count,
            Rails::PerInterface => u8::MAX,
        });
        wire.plugins.iter_mut().zip(plugin::links()).for_each(|(tag, link)| *tag = plugin::tag_of(link));
        for (slot, way) in wire.ways.iter_mut().zip(&self.ways) {
            let ip = match way.socket.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            *slot = WireWay { ip: ip.octets(), port: way.socket.port().into(), interface: way.interface };
        }
        wire
    }

    pub fn from_wire(wire: &WireCard) -> Option<Self> {
        let ways = wire.ways.iter().filter(|way| way.port != 0).map(|way| Way {
            socket: SocketAddr::new(Ipv6Addr::from(way.ip).to_canonical(), way.port.get()),
            interface: way.interface,
        });
        let mut links = wire.links.map(|count| match count {
            0 => Rails::None,
            u8::MAX => Rails::PerInterface,
            count => Rails::Fixed(count),
        });
        let theirs = links;
        plugin::links().for_each(|link| links[link.index()] = Rails::None);
        for (link, tag) in plugin::links().zip(wire.plugins) {
            if let Some(ours) = plugin::translate(link, tag) {
                links[ours.index()] = theirs[link.index()];
            }
        }
        Some(Self { address: Address::from_bytes(&wire.address).ok()?, links, ways: ways.collect() })
    }
}
