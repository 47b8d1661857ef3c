//! Which paths are encrypted, and where an endpoint can be reached.

use weftline_testkit::{Host, Network};

use super::networks::two_hosts;
use super::puppet::*;

fn puppet(host: &Host, variables: &str) -> Puppet {
    Puppet::start(host.this_test().envs(variables.split(' ').filter_map(|word| word.split_once('='))))
}

/// What both ends say of the path on which they have traded messages.
fn protection(hosts: [&Host; 2], variables: [&str; 2], link: &str) -> String {
    let [mut a, mut b] =
        [0, 1].map(|end| puppet(hosts[end], &format!("WEFTLINE_LINKS={link} {}", variables[end])));
    assert_starts(&a.call(&mut b), link);
    let said = a.order("protection");
    assert_eq!(b.order("protection"), said);
    said
}

#[test]
fn paths_between_hosts_are_encrypted_unless_both_ends_say_off() {
    obey_if_child();
    let (near, far) = two_hosts(&Network::new());
    let [off, required] = ["WEFTLINE_ENCRYPTION=OFF", "WEFTLINE_ENCRYPTION=required"];
    for link in ["tcp", "udp"] {
        let cipher = protection([&near, &far], ["", ""], link);
        assert!(["aes-128-gcm", "chacha20-poly1305"].contains(&&*cipher), "{cipher}");
        assert_eq!(protection([&near, &far], ["", off], link), cipher);
        assert_eq!(protection([&near, &far], [off, off], link), "none");
        assert_eq!(protection([&near, &near], ["", ""], link), "local");
        assert_eq!(protection([&near, &near], [off, required], link), cipher);
    }
    assert_eq!(protection([&near, &near], [required; 2], "shm"), "local");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn processor_without_aes_has_both_ends_use_chacha() {
    obey_if_child();
    let (near, far) = two_hosts(&Network::new());
    // AWS-LC then overlooks AES-NI.
    let without = "OPENSSL_ia32cap=~0x200000000000000";
    assert_eq!(protection([&near, &far], [without, ""], "tcp"), "chacha20-poly1305");
    assert_eq!(protection([&near, &far], ["", without], "udp"), "chacha20-poly1305");
}

#[test]
fn endpoint_that_is_given_interfaces_binds_only_those() {
    obey_if_child();
    let (near, far) = two_hosts(&Network::new());
    near.cable("eth1", "10.2.0.1/24", &far, "10.2.0.2/24");
    far.run("ip address add fd02::2/64 dev eth1 nodad");
    let mut server = puppet(&far, "WEFTLINE_LINKS=udp WEFTLINE_INTERFACES=eth1 WEFTLINE_PORTS=7000");
    let mut client = puppet(&near, "WEFTLINE_LINKS=udp");
    assert_starts(&client.call(&mut server), "udp 10.2.0.1 to 10.2.0.2:7000");
    let bound = || far.run("ss --no-header -lntu | awk '{ print $1, $5 }' | LC_ALL=C sort");
    let expected = "tcp 10.2.0.2:7000\ntcp [fd02::2]:7000\nudp 10.2.0.2:7000\n";
    assert_eq!(bound(), expected);

    // A listener may still share the port.
    server.order("listen 0.0.0.0:7000");
    assert_starts(&puppet(&near, "WEFTLINE_LINKS=udp").connect("10.2.0.2:7000", &mut server), "udp");
    assert!(client.order("connect 10.1.0.2:7000").contains("refused"));
    assert_eq!(bound(), expected);
}
