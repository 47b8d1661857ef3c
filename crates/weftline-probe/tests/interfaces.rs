//! Lists interfaces inside a network namespace whose `/sys` still shows the host's.

use std::process::Command;

const INSIDE: &str = "PROBE_TEST_INSIDE_NAMESPACE";
const NETWORK: &str = "
    ip link set lo up
    ip link add near mtu 1400 type veth peer name far
    ip link add unplugged type veth peer name down
    for name in near far unplugged; do ip link set $name up; done
    ip address add 10.1.0.1/24 dev near
    ip address add fd00::1/64 dev near nodad
    ip address add 10.2.0.1 peer 10.2.0.2/32 dev far
    ip address add fd01::1/64 dev unplugged
    ip route add default via 10.1.0.2 dev near
    exec \"$0\" \"$@\"";

#[test]
fn interfaces_are_those_of_the_namespace() {
    if std::env::var_os(INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again.args(["--map-root-user", "--net", "sh", "-ec", NETWORK]).arg(std::env::current_exe().unwrap());
        let output = again.env(INSIDE, "1").output().expect("unshare, from util-linux");
        assert!(output.status.success(), "{output:?}");
        return;
    }
    let all = weftline_probe::interfaces().unwrap();
    let named = |name| all.iter().find(|interface| interface.name == name).unwrap();
    let address = |text: &str, prefix| (text.parse().unwrap(), prefix);

    let near = named("near");
    assert!(near.up && near.default_route && !near.loopback);
    assert_eq!((near.mtu, near.speed_mbps), (1400, Some(10_000)));
    assert!(near.addresses.contains(&address("10.1.0.1", 24)));
    assert!(near.addresses.contains(&address("fd00::1", 64)));
    assert_eq!(named("far").addresses[0], address("10.2.0.1", 32));
    assert!(!named("far").default_route);
    assert!(named("lo").up && named("lo").loopback);
    assert!(!named("unplugged").up && !named("down").up);
    assert_eq!(named("unplugged").addresses, [], "an address stays tentative without a carrier");
}
