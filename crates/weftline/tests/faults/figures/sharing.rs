//! How a udp path shares a bottleneck with another, and with TCP.

use weftline_testkit::{Host, Network, Rig, sized};

use crate::traffic::{Job, unless_child};
use crate::{TCP, UDP};

/// Two hosts, and the router between them.
fn routed() -> (Rig, Host) {
    let network = Network::new();
    let (rig, router) = (Rig { left: network.host(), right: network.host() }, network.host());
    rig.left.cable("left", "10.77.0.1/24", &router, "10.77.0.9/24");
    rig.right.cable("right", "10.77.1.2/24", &router, "10.77.1.9/24");
    rig.right.run("ip route add default via 10.77.1.9");
    router.run("echo 1 >/proc/sys/net/ipv4/ip_forward");
    (rig, router)
}

#[test]
fn udp_beside_another_flow() {
    unless_child(|| {
        let (rig, router) = routed();
        for (place, host, interface) in
            [("its own interface", &rig.left, "left"), ("a router", &router, "right")]
        {
            for (megabits, queue_ms) in sized(&[(200, 20)][..], &[(200, 20), (1000, 5)]) {
                let limit = format!("tbf rate {megabits}mbit burst 256k latency {queue_ms}ms");
                host.run(&format!("tc qdisc replace dev {interface} root {limit}"));
                for rival in sized(&["reno"][..], &["udp", "bbr", "cubic"]) {
                    let (link, control) = if *rival == "udp" { (UDP, "reno") } else { (TCP, *rival) };
                    rig.left.run(&format!("ip route replace default via 10.77.0.9 congctl {control}"));
                    let mut jobs = [UDP, link].map(|link| Job::start(&rig, &[link, ("KEEP_BBR", "yes")]));
                    jobs.iter_mut().for_each(|job| job.client.tell("ping"));
                    jobs.iter_mut().for_each(|job| _ = job.status());
                    jobs.iter_mut().for_each(|job| job.client.tell(sized("stream", "long stream")));
                    let [ours, theirs] = jobs.each_mut().map(|job| job.client.hear().parse::<f64>().unwrap());
                    println!(
                        "{megabits} Mbit/s at {place}: udp {ours:.1} MB/s, {rival} {theirs:.1}, {:.2}x",
                        ours / theirs
                    );
                    jobs.into_iter().for_each(Job::finish);
                }
            }
            host.run(&format!("tc qdisc delete dev {interface} root"));
        }
    });
}
