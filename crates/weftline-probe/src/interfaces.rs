//! Which network interfaces a list of names, patterns and subnets means.
//!
//! It reads the lists of NCCL, UCX and Open MPI: `docs/settings.md` has the rules.

use std::net::IpAddr;

use ipnet::IpNet;
use weftline_sys::net::Interface;
use wildmatch::WildMatch;

enum Pattern {
    Name(WildMatch),
    Subnet(IpNet),
}

impl Pattern {
    /// `word` has lost any `^` and `=`.
    fn new(word: &str, is_exact: bool, all: &[Interface]) -> Self {
        if let Ok(subnet) = word.parse().or_else(|_| word.parse::<IpAddr>().map(IpNet::from)) {
            return Self::Subnet(subnet);
        }
        // `eth` means every `eth*`, but `eth1` never means `eth10`.
        let is_prefix = !is_exact
            && word.ends_with(char::is_alphabetic)
            && all.iter().all(|interface| interface.name != word);
        Self::Name(WildMatch::new(&format!("{word}{}", if is_prefix { "*" } else { "" })))
    }

    fn names(&self, interface: &Interface) -> bool {
        matches!(self, Self::Name(name) if name.matches(&interface.name))
    }

    fn covers(&self, interface: &Interface, ip: IpAddr) -> bool {
        self.names(interface) || matches!(self, Self::Subnet(subnet) if subnet.contains(&ip))
    }
}

fn bare(word: &str) -> &str {
    word.trim_start_matches(['^', '='])
}

/// Says what is wrong with one item of such a list.
pub fn check_interface_pattern(word: &str) -> Result<(), String> {
    match bare(word) {
        "" => Err(format!("a name or a subnet must follow {word:?}, with no space between")),
        subnet if subnet.contains('/') && subnet.parse::<IpNet>().is_err() => {
            Err(format!("{subnet:?} is not a subnet such as 10.1.0.0/16"))
        }
        _ => Ok(()),
    }
}

/// Those of `all` that `list` allows, each with its allowed addresses and the place in the list that chose it.
pub fn choose_interfaces(list: &[String], all: &[Interface]) -> Vec<(usize, Interface)> {
    let (mut wanted, mut unwanted, mut is_exact) = (Vec::new(), Vec::new(), false);
    for word in list {
        is_exact |= word.trim_start_matches('^').starts_with('=');
        let side = if word.starts_with('^') || !unwanted.is_empty() { &mut unwanted } else { &mut wanted };
        side.push(Pattern::new(bare(word), is_exact, all));
    }
    if wanted.is_empty() {
        wanted.push(Pattern::Name(WildMatch::new("*")));
    }
    let choose = |interface: &Interface| {
        let covers = |patterns: &[Pattern], ip| patterns.iter().any(|pattern| pattern.covers(interface, ip));
        let mut chosen = interface.clone();
        chosen.addresses.retain(|&(ip, _)| covers(&wanted, ip) && !covers(&unwanted, ip));
        // Its link-local address alone is no reason to keep an interface whose subnet is left out.
        let is_routed = |&(ip, _): &(IpAddr, u8)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let is_emptied = interface.addresses.iter().any(is_routed) && !chosen.addresses.iter().any(is_routed);
        let place = wanted.iter().position(|pattern| {
            pattern.names(interface) || chosen.addresses.iter().any(|&(ip, _)| pattern.covers(interface, ip))
        })?;
        (!is_emptied && !unwanted.iter().any(|pattern| pattern.names(interface))).then_some((place, chosen))
    };
    all.iter().filter_map(choose).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(list: &str) -> String {
        let all = [
            ("lo", "127.0.0.1"),
            ("eth1", "10.1.0.5 10.2.0.5"),
            ("eth10", "10.3.0.5"),
            ("ibp3s0", "fd00::5"),
            ("docker0", "172.17.0.1 fe80::1"),
            ("lower", ""),
        ];
        let all = all.map(|(name, ips)| Interface {
            name: name.into(),
            addresses: ips.split_whitespace().map(|ip| (ip.parse().unwrap(), 24)).collect(),
            ..Interface::default()
        });
        let mut chosen = choose_interfaces(&Vec::from_iter(list.split_terminator(',').map(Into::into)), &all);
        chosen.sort_by_key(|(place, _)| *place);
        Vec::from_iter(chosen.iter().map(|(_, one)| format!("{}:{}", one.name, one.addresses.len())))
            .join(" ")
    }

    #[test]
    fn lists_mean_what_they_do_to_nccl_ucx_and_open_mpi() {
        for (list, expected) in [
            ("", "lo:1 eth1:2 eth10:1 ibp3s0:1 docker0:2 lower:0"),
            ("eth10,lo,eth1", "eth10:1 lo:1 eth1:2"),
            ("eth*", "eth1:2 eth10:1"),
            ("ib,eth?", "ibp3s0:1 eth1:2"),
            ("=eth1,ib", "eth1:2"),
            ("^docker,lo", "eth1:2 eth10:1 ibp3s0:1 lower:0"),
            ("^=docker", "lo:1 eth1:2 eth10:1 ibp3s0:1 docker0:2 lower:0"),
            ("eth*,^eth10", "eth1:2"),
            ("fd00::/8,10.2.0.0/16", "ibp3s0:1 eth1:1"),
            ("10.3.0.5", "eth10:1"),
            ("^172.16.0.0/12,10.1.0.0/16,lo*", "eth1:1 eth10:1 ibp3s0:1"),
        ] {
            assert_eq!(chosen(list), expected, "{list}");
        }
    }

    #[test]
    fn bad_items_are_named() {
        assert!(check_interface_pattern("^10.0.0.0/33").unwrap_err().contains("not a subnet"));
        assert!(check_interface_pattern("^").unwrap_err().contains("must follow"));
    }
}
