//! Picks the two addresses that a path will join.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::wire::{Choice, FULL_MEMBER, PortAddress, fabric, method};

/// How likely two addresses are to reach each other, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    SameSubnet,
    Routed,
    LinkLocal,
}

pub fn same_subnet(own: &PortAddress, theirs: &PortAddress) -> bool {
    let difference = u128::from_be_bytes(own.address) ^ u128::from_be_bytes(theirs.address);
    difference.leading_zeros() >= own.prefix_bits.into()
}

fn reach(own: &PortAddress, theirs: &PortAddress) -> Option<Reach> {
    if (own.fabric, own.method, own.ip().is_ipv4()) != (theirs.fabric, theirs.method, theirs.ip().is_ipv4()) {
        return None;
    }
    let (ours, other) = (own.partition.get(), theirs.partition.get());
    if (ours ^ other) & !FULL_MEMBER != 0 || (ours | other) & FULL_MEMBER == 0 {
        return None;
    }
    // InfiniBand's usual subnet prefix is that of link-local addresses, and means no less than another.
    let is_link_local = |port_address: &PortAddress| {
        port_address.fabric != fabric::INFINIBAND
            && matches!(port_address.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
    };
    match (is_link_local(own), is_link_local(theirs)) {
        (true, true) => Some(Reach::LinkLocal),
        (false, false) if same_subnet(own, theirs) => Some(Reach::SameSubnet),
        (false, false) => Some(Reach::Routed),
        _ => None,
    }
}

/// The pair for the path in `place`, given the places and pairs of the peer's other paths.
///
/// It leaves the better pairs for earlier places, so that two sides that dial at once agree.
pub fn choose_for(
    place: u8,
    own: &[PortAddress],
    theirs: &[PortAddress],
    others: &[(u8, Choice)],
    failures: impl Fn(&Choice) -> u32,
) -> Result<Choice, String> {
    let mut taken: Vec<_> = others.iter().map(|(_, pair)| *pair).collect();
    let mut pair = choose(own, theirs, &taken, &failures)?;
    for _ in (0..place).filter(|earlier| others.iter().all(|(other, _)| other != earlier)) {
        taken.push(pair);
        pair = choose(own, theirs, &taken, &failures).unwrap_or(pair);
    }
    Ok(pair)
}

/// The best pair on ports that no path in `taken` uses. Pairs with more `failures` come later.
fn choose(
    own: &[PortAddress],
    theirs: &[PortAddress],
    taken: &[Choice],
    failures: impl Fn(&Choice) -> u32,
) -> Result<Choice, String> {
    let pairs = own.iter().flat_map(|own| theirs.iter().map(|yours| Choice { own: *own, yours: *yours }));
    let fitting: Vec<_> = pairs.filter_map(|pair| Some((reach(&pair.own, &pair.yours)?, pair))).collect();
    if fitting.is_empty() {
        return Err(format!(
            "no RDMA port here ({}) matches one of the peer's ({}); both need the same kind of fabric, address \
             and partition, in which one is a full member, and the same WEFTLINE_VERBS_CONNECT",
            kinds(own),
            kinds(theirs)
        ));
    }
    let is_free = |pair: &Choice| {
        taken.iter().all(|old| old.own.port != pair.own.port && old.yours.port != pair.yours.port)
    };
    let best = fitting.into_iter().filter(|(_, pair)| is_free(pair)).min_by_key(|(reach, pair)| {
        let Choice { own, yours } = pair;
        let distance = u32::from(own.distance) + u32::from(yours.distance);
        // Hosts are mostly cabled alike, so ports in the same place share a switch.
        let displacement = own.port.abs_diff(yours.port);
        // A slow port for management is often the one that shares a subnet.
        let speed = Reverse(own.gigabits.get().min(yours.gigabits.get()));
        let kind = (own.fabric == fabric::ROCE_V1, *reach == Reach::LinkLocal);
        let partition =
            (own.partition.get() & yours.partition.get() & FULL_MEMBER == 0, own.partition_index.get());
        (failures(pair), kind, speed, *reach, distance, displacement, partition, !own.ip().is_ipv4())
    });
    best.map(|(_, pair)| pair).ok_or_else(|| "every pair of RDMA ports already has a path".into())
}

pub fn fabric_name(fabric: u8) -> &'static str {
    match fabric {
        fabric::INFINIBAND => "InfiniBand",
        fabric::ROCE_V1 => "RoCE v1",
        fabric::ROCE_V2 => "RoCE v2",
        fabric::IWARP => "iWARP",
        fabric::NETWORK_DIRECT => "NetworkDirect",
        _ => "unknown",
    }
}

pub fn method_name(method: u8) -> &'static str {
    match method {
        method::OUT_OF_BAND => "oob",
        method::XRC => "xrc",
        method::RDMACM => "rdmacm",
        method::CONNECTOR => "connector",
        _ => "unknown",
    }
}

fn kinds(port_addresses: &[PortAddress]) -> String {
    let kind = |port_address: &PortAddress| {
        format!("{} by {}", fabric_name(port_address.fabric), method_name(port_address.method))
    };
    let kinds: std::collections::BTreeSet<_> = port_addresses.iter().map(kind).collect();
    kinds.into_iter().reduce(|list, kind| format!("{list}, {kind}")).unwrap_or_else(|| "none".into())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    fn port_address(port: u8, fabric: u8, address: &str) -> PortAddress {
        let address: Ipv6Addr = address.parse().unwrap();
        let prefix_bits = if address.to_ipv4_mapped().is_some() { 120 } else { 64 };
        PortAddress {
            address: address.octets(),
            prefix_bits,
            fabric,
            port,
            partition: u16::MAX.into(),
            ..PortAddress::default()
        }
    }

    fn roce_port(host: u8) -> Vec<PortAddress> {
        let addresses =
            [format!("fe80::{host}"), format!("::ffff:10.{host}.0.1"), format!("::ffff:10.9.9.{host}")];
        addresses
            .iter()
            .flat_map(|text| [fabric::ROCE_V1, fabric::ROCE_V2].map(|kind| port_address(0, kind, text)))
            .collect()
    }

    #[test]
    fn roce_v2_in_the_shared_subnet_comes_first_and_a_failure_moves_on() {
        let (own, theirs) = (roce_port(1), roce_port(2));
        let first = choose(&own, &theirs, &[], |_| 0).unwrap();
        assert_eq!(first, Choice { own: own[5], yours: theirs[5] });
        let second = choose(&own, &theirs, &[], |pair| u32::from(*pair == first)).unwrap();
        assert_eq!(second, Choice { own: own[3], yours: theirs[3] });
    }

    #[test]
    fn nearest_port_comes_first_then_the_other_then_none() {
        let port =
            |place, distance| PortAddress { distance, ..port_address(place, fabric::INFINIBAND, "fe80::1") };
        let (own, theirs) = ([port(0, 21), port(1, 10)], [port(0, 10), port(1, 10)]);
        let first = choose(&own, &theirs, &[], |_| 0).unwrap();
        assert_eq!((first.own.port, first.yours.port), (1, 1));
        let second = choose(&own, &theirs, &[first], |_| 0).unwrap();
        assert_eq!((second.own.port, second.yours.port), (0, 0));
        assert_eq!(choose_for(1, &own, &theirs, &[], |_| 0), Ok(second));
        assert_eq!(choose_for(1, &own, &theirs, &[(0, second)], |_| 0), Ok(first));
        assert!(choose(&own, &theirs, &[first, second], |_| 0).unwrap_err().contains("already has a path"));
    }

    #[test]
    fn mismatch_names_both_sides() {
        let theirs = PortAddress { method: method::XRC, ..port_address(0, fabric::INFINIBAND, "fe80::1") };
        let error = choose(&roce_port(1), &[theirs], &[], |_| 0).unwrap_err();
        assert!(
            error.contains("(RoCE v1 by oob, RoCE v2 by oob) matches one of the peer's (InfiniBand by xrc)")
        );
    }
}
