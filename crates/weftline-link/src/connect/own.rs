//! This endpoint as peers see it: its key, and the ways in that its interfaces give.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use weftline_probe::Interface;

use super::card::{Card, Way};
use super::features::Features;
use super::noise::{Identity, Secret};
use super::sockets;
use crate::Rails;
use crate::cipher::Cipher;
use crate::{Address, Encryption, EndpointId, LinkId, Options};

pub(super) struct Own {
    pub card: Card,
    pub id: EndpointId,
    pub secret: Secret,
    pub identity: Identity,
    encryption: Encryption,
    /// How to reach this host from itself, if loopback is up and allowed.
    pub loopback: Option<IpAddr>,
    pub socket_dir: Option<PathBuf>,
    /// If the user named interfaces, their addresses.
    allowed: Option<Vec<IpAddr>>,
}

/// The interfaces that an endpoint uses.
pub(super) struct Interfaces {
    chosen: Vec<Interface>,
    /// If the user named them, their addresses.
    pub allowed: Option<Vec<IpAddr>>,
}

impl Interfaces {
    pub fn choose(options: &Options, has_network: bool) -> io::Result<Self> {
        let chosen = chosen_interfaces(options, has_network)?;
        Ok(Self {
            allowed: (!options.interfaces.is_empty()).then(|| chosen.iter().flat_map(ips).collect()),
            chosen,
        })
    }
}

fn ips(interface: &Interface) -> impl Iterator<Item = IpAddr> {
    interface.addresses.iter().map(|&(ip, _)| ip)
}

impl Own {
    pub fn new(
        options: &Options,
        links: [Rails; LinkId::COUNT],
        interfaces: Interfaces,
        port: u16,
    ) -> io::Result<Self> {
        let Interfaces { chosen: interfaces, allowed } = interfaces;
        let loopback = interfaces.iter().filter(|interface| interface.loopback).flat_map(ips).min();
        let mut ways = ways(&interfaces, port);
        if !options.advertise.is_empty() {
            let advertised = options.advertise.iter().zip(0..).map(|(&(ip, mapped), interface)| Way {
                socket: SocketAddr::new(ip, mapped.unwrap_or(port)),
                interface,
            });
            ways = advertised.collect();
        }
        if port == 0 {
            ways.clear();
        }

        let (identity, secret) = Identity::generate()?;
        let port = ways.first().map_or(port, |way| way.socket.port());
        let in_address = ways.iter().filter(|way| way.socket.port() == port).map(|way| way.socket.ip());
        let address = Address::new(secret, sockets::host_identity(), port, &in_address.collect::<Vec<_>>());
        Ok(Self {
            card: Card { address, links, ways },
            id: address.id(),
            secret: Secret::new(&secret),
            identity,
            encryption: options.encryption,
            loopback,
            socket_dir: options.socket_dir.clone(),
            allowed,
        })
    }

    /// Whether a path may use this address of ours.
    pub fn allows(&self, ip: IpAddr) -> bool {
        self.allowed.as_ref().is_none_or(|allowed| allowed.contains(&ip))
    }

    /// What this end offers on a socket with these `ends`, or a local one, to the owner of `peer`.
    pub fn features(&self, ends: Option<(SocketAddr, SocketAddr)>, peer: &Address) -> Features {
        // Loopback alone may lead to a tunnel, and one host's traffic alone may pass through a relay.
        let is_looped =
            ends.is_some_and(|(ours, theirs)| ours.ip() == theirs.ip() || theirs.ip().is_loopback());
        Features::offered(self.encryption, Cipher::best_here(), is_looped && self.shares_host_with(peer))
    }

    pub fn shares_host_with(&self, peer: &Address) -> bool {
        self.card.address.host() == peer.host()
    }
}

/// The interfaces that are up and allowed, best first.
fn chosen_interfaces(options: &Options, has_network: bool) -> io::Result<Vec<Interface>> {
    let listed = match weftline_probe::interfaces() {
        Err(error) if weftline_sys::descriptor::is_exhausted(&error) => return Err(error),
        listed => listed,
    };
    let addresses = vec![(Ipv4Addr::LOCALHOST.into(), 8)];
    let loopback =
        [Interface { name: "lo".into(), addresses, up: true, loopback: true, ..Interface::default() }];
    let mut chosen =
        weftline_probe::choose_interfaces(&options.interfaces, listed.as_deref().unwrap_or(&loopback));
    match listed {
        // One list often serves hosts that differ, so only matching nothing is an error.
        Ok(all) if chosen.is_empty() && !options.interfaces.is_empty() => {
            let names = Vec::from_iter(all.into_iter().map(|interface| interface.name)).join(", ");
            let wanted = options.interfaces.join(",");
            return Err(io::Error::other(format!("WEFTLINE_INTERFACES={wanted} names none of {names}")));
        }
        Err(error) if has_network && options.advertise.is_empty() => weftline_trace::log_later!(
            WARN,
            "cannot list the network interfaces ({error}), so other hosts cannot call this endpoint; \
             allow netlink sockets, or set WEFTLINE_ADVERTISE"
        ),
        _ => {}
    }
    chosen.retain(|(_, interface)| interface.up);
    chosen
        .sort_by_key(|(place, interface)| (*place, !interface.default_route, Reverse(interface.speed_mbps)));
    Ok(chosen.into_iter().map(|(_, interface)| interface).collect())
}

/// One way for each interface and family. The best of each family come first, so that an address
/// has room for both.
fn ways(interfaces: &[Interface], port: u16) -> Vec<Way> {
    let family = |v4: bool| {
        let numbered = interfaces.iter().filter(|interface| !interface.loopback).zip(0..=u8::MAX - 1);
        numbered.filter_map(move |(interface, number)| {
            let ip = ips(interface).find(|ip| match ip {
                IpAddr::V4(_) => v4,
                // Its meaning depends on an interface number that only its own host knows.
                IpAddr::V6(ip) => !v4 && !ip.is_unicast_link_local(),
            })?;
            Some(Way { socket: SocketAddr::new(ip, port), interface: number })
        })
    };
    let (mut v4, mut v6) = (family(true), family(false));
    let best = [v4.next(), v6.next()];
    best.into_iter().flatten().chain(v4).chain(v6).collect()
}
