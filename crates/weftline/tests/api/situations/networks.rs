//! Hosts whose interfaces and names mislead.

use weftline_testkit::{Host, Network};

use super::puppet::*;

const SERVER: &str = "10.1.0.2";

/// A client's host and a server's, joined by `eth0`.
pub fn two_hosts(network: &Network) -> (Host, Host) {
    let (client, server) = (network.host(), network.host());
    client.cable("eth0", "10.1.0.1/24", &server, "10.1.0.2/24");
    (client, server)
}

/// A script that adds an interface which is up, and leads nowhere.
fn dead_end(name: &str, address: &str) -> String {
    format!(
        "ip link add {name} type veth peer name {name}x; ip address add {address} dev {name}
         ip link set {name} up; ip link set {name}x up
         timeout 60 sh -c 'until ip link show {name} | grep -q \"state UP\"; do sleep 0.01; done'\n"
    )
}

fn ips(puppet: &Puppet) -> Vec<String> {
    puppet.address.parse::<weftline::Address>().unwrap().ips().map(|ip| ip.to_string()).collect()
}

#[test]
fn container_bridge_with_one_address_on_both_hosts_spoils_nothing() {
    obey_if_child();
    let network = Network::new();
    let hosts = [network.host(), network.host()];
    for host in &hosts {
        host.run(&dead_end("docker0", "172.17.0.1/16"));
    }
    hosts[0].cable("eth0", "10.1.0.1/24", &hosts[1], "10.1.0.2/24");
    // At the bridge's address each finds nothing, or with one port for both, itself.
    for ports in ["any", "7000"] {
        let [mut a, mut b] =
            hosts.each_ref().map(|host| Puppet::start(host.this_test().env("WEFTLINE_PORTS", ports)));
        assert_eq!(ips(&b), ["172.17.0.1", SERVER]);
        for paths in [a.call(&mut b), b.call(&mut a), a.call(&mut b)] {
            assert!(paths.starts_with("tcp 10.1.0.") && !paths.contains("172.17"), "{paths}");
        }
    }
}

#[test]
fn among_twenty_interfaces_the_live_one_is_found_or_what_was_tried_is_listed() {
    obey_if_child();
    let network = Network::new();
    let (near, far) = (network.host(), network.host());
    let dead_ends = |numbers: std::ops::Range<u8>| -> String {
        numbers.map(|n| dead_end(&format!("dead{n}"), &format!("10.2.{n}.2/24"))).collect()
    };
    far.run(&dead_ends(0..6));
    near.cable("eth0", "10.1.0.1/24", &far, "10.1.0.2/24");
    far.run(&dead_ends(6..19));
    // Calls to those vanish, unanswered.
    near.run(&(dead_end("void", "10.2.255.1/16") + "ip link set void arp off"));

    let mut server = Puppet::on(&far);
    assert_eq!(ips(&server).iter().position(|ip| ip == SERVER), Some(6));
    assert_starts(&Puppet::on(&near).call(&mut server), "tcp 10.1.0.1 to 10.1.0.2:");

    near.run("ip link set eth0 down");
    let mut client = Puppet::start(near.this_test().env("WEFTLINE_PEER_TIMEOUT", "500ms"));
    let error = client.order(format!("call {}", server.address));
    assert!(error.contains("WEFTLINE_PEER_TIMEOUT"), "{error}");
    ips(&server).iter().for_each(|ip| assert!(error.contains(&format!("{ip}:")), "no {ip} in: {error}"));
}

#[test]
fn interface_with_the_default_route_is_advertised_however_many_come_before_it() {
    obey_if_child();
    let network = Network::new();
    let (near, far) = (network.host(), network.host());
    far.run(&(0..12).map(|n| dead_end(&format!("dead{n}"), &format!("10.2.{n}.2/24"))).collect::<String>());
    near.cable("eth0", "10.1.0.1/24", &far, "10.1.0.2/24");
    far.run("ip route add default via 10.1.0.1");
    assert_starts(&Puppet::on(&near).call(&mut Puppet::on(&far)), "tcp 10.1.0.1 to 10.1.0.2:");
}

#[test]
fn host_name_that_does_not_resolve_or_means_loopback_is_never_used() {
    obey_if_child();
    let (near, far) = two_hosts(&Network::new());
    for name in ["nowhere.invalid", "localhost"] {
        let script = format!("hostname {name}");
        let [mut a, mut b] = [&near, &far].map(|host| Puppet::start(&mut container(host, "--uts", &script)));
        assert_eq!(ips(&b), [SERVER]);
        assert_starts(&a.call(&mut b), "tcp 10.1.0.1 to 10.1.0.2:");
    }
}

#[test]
fn ipv6_alone_serves_on_one_side_or_both() {
    obey_if_child();
    let network = Network::new();
    let (six, other) = (network.host(), network.host());
    six.cable("eth0", "fd01::1/64", &other, "fd01::2/64");
    six.run("ip address del 127.0.0.1/8 dev lo");
    for script in ["", "ip address add 10.1.0.2/24 dev eth0"] {
        other.run(script);
        assert_starts(&Puppet::on(&six).call(&mut Puppet::on(&other)), "tcp fd01::1 to [fd01::2]:");
        assert_starts(&Puppet::on(&other).call(&mut Puppet::on(&six)), "tcp fd01::2 to [fd01::1]:");
        let mut server = Puppet::on(&other);
        assert_eq!(server.order("listen [::]:7000"), "[::]:7000");
        assert_starts(&Puppet::on(&six).connect("[fd01::2]:7000", &mut server), "tcp fd01::1 to [fd01::2]:");
    }
    let [mut a, mut b] = [(); 2].map(|()| Puppet::start(six.this_test().env("WEFTLINE_LINKS", "tcp")));
    assert_starts(&a.call(&mut b), "tcp ::1 to [::1]:");
}

#[test]
fn host_with_ipv6_switched_off_reaches_one_that_has_both() {
    obey_if_child();
    let (four, both) = two_hosts(&Network::new());
    four.run("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6");
    both.run("ip address add fd01::2/64 dev eth0 nodad");
    assert_starts(&Puppet::on(&four).call(&mut Puppet::on(&both)), "tcp 10.1.0.1 to 10.1.0.2:");
    assert_starts(&Puppet::on(&both).call(&mut Puppet::on(&four)), "tcp 10.1.0.2 to 10.1.0.1:");
}

#[test]
fn client_of_a_port_on_its_own_host_moves_to_shared_memory_and_hears_of_a_death() {
    obey_if_child();
    let (_other, host) = two_hosts(&Network::new());
    let start = || Puppet::start(host.this_test().env("WEFTLINE_PEER_TIMEOUT", "never"));
    for at in ["127.0.0.1:7000", "10.1.0.2:7000"] {
        let (mut server, mut first, mut second) = (start(), start(), start());
        server.order("listen 0.0.0.0:7000");
        assert_starts(&first.connect(at, &mut server), "shm");
        drop(first);
        server.assert_bereaved();
        assert_starts(&second.connect(at, &mut server), "shm");
        drop(server);
        second.assert_bereaved();
    }
}

#[test]
fn process_killed_on_another_host_is_found_by_its_refusals() {
    obey_if_child();
    let (near, far) = two_hosts(&Network::new());
    for (link, caller_dies) in [("tcp", false), ("tcp", true), ("udp", false), ("udp", true)] {
        let settings = [("WEFTLINE_LINKS", link), ("WEFTLINE_PEER_TIMEOUT", "never")];
        let [mut caller, mut called] =
            [&near, &far].map(|host| Puppet::start(host.this_test().envs(settings)));
        assert_starts(&caller.call(&mut called), link);
        let (dead, mut bereft) = if caller_dies { (caller, called) } else { (called, caller) };
        drop(dead);
        let news = bereft.order("hear-last");
        assert!(news.contains("its port refuses every call"), "{news}");
    }
}

#[test]
fn interfaces_may_be_chosen_by_pattern_exclusion_or_subnet() {
    obey_if_child();
    let (host, _other) = two_hosts(&Network::new());
    host.run(&dead_end("docker0", "172.17.0.1/16"));
    for list in ["eth*", "eth", "^docker0", "^172.16.0.0/12", "10.1.0.0/16"] {
        assert_eq!(
            ips(&Puppet::start(host.this_test().env("WEFTLINE_INTERFACES", list))),
            ["10.1.0.1"],
            "{list}"
        );
    }
}

#[test]
fn peer_that_was_lost_in_an_outage_works_again_once_it_is_asked_for() {
    obey_if_child();
    // The server has given up too, or has not noticed.
    for (link, server_timeout) in [("tcp", "1"), ("tcp", "never"), ("udp", "1"), ("udp", "never")] {
        let rig = weftline_testkit::Rig::new();
        let [mut client, mut server] =
            [(&rig.left, "1"), (&rig.right, server_timeout)].map(|(host, timeout)| {
                let settings =
                    [("WEFTLINE_LINKS", link), ("WEFTLINE_PEER_TIMEOUT", timeout), ("WEFTLINE_LOG", "off")];
                Puppet::start(host.this_test().envs(settings))
            });
        let at = server.order("listen 10.77.0.2:0");
        client.call(&mut server);
        for by_address in [true, false] {
            (0..2).for_each(|rail| rig.strike(rail, weftline_testkit::Fault::Down));
            client.assert_bereaved();
            if server_timeout != "never" {
                server.assert_bereaved();
            }
            (0..2).for_each(|rail| rig.heal(rail));
            assert_starts(
                &if by_address { client.call(&mut server) } else { client.connect(&at, &mut server) },
                link,
            );
        }
    }
}
