//! Two hosts joined by two cables, and what can go wrong on each.

use crate::{Host, Network};

/// What happens to one rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The left host's interface goes down, so the right one loses its carrier.
    Down,
    /// Every packet vanishes, and nobody is told.
    Drop,
    /// Every TCP segment is answered with a reset, and every UDP datagram with "port unreachable".
    Reset,
    /// This many packets in a hundred (at least one) vanish, in each direction.
    Loss(u32),
    /// This many packets in a hundred (at least one) arrive twice, in each direction.
    Repeat(u32),
    /// Every packet of more than this many bytes vanishes.
    Narrow(u32),
}

/// Two hosts joined by the veth pairs `rail0` (10.77.0.0/24) and `rail1` (10.77.1.0/24).
pub struct Rig {
    /// The host whose addresses end in 1.
    pub left: Host,
    /// The host whose addresses end in 2.
    pub right: Host,
}

impl Default for Rig {
    fn default() -> Self {
        Self::new()
    }
}

impl Rig {
    /// How many cables there are.
    pub const RAILS: usize = 2;

    /// Builds the rig with both rails healthy.
    pub fn new() -> Self {
        let network = Network::new();
        let rig = Self { left: network.host(), right: network.host() };
        for rail in 0..Self::RAILS {
            let address = |host: u8| format!("10.77.{rail}.{host}/24");
            rig.left.cable(&format!("rail{rail}"), &address(1), &rig.right, &address(2));
            // Faults strike on arrival: a packet dropped on its way out is reported to its sender.
            rig.on_both(&format!(
                "nft 'add table ip faults; add chain ip faults rail{rail} {{ type filter hook input priority 0; }}'"
            ));
        }
        rig
    }

    /// Starts `fault` on a rail. It lasts until [`Rig::heal`].
    pub fn strike(&self, rail: usize, fault: Fault) {
        let rule = |verdict: &str| format!("add rule ip faults rail{rail} iifname rail{rail} {verdict};");
        let chance = |percent: u32| format!("numgen random mod 100 <= {}", percent - 1);
        let rules = match fault {
            Fault::Down => return drop(self.left.run(&format!("ip link set dev rail{rail} down"))),
            Fault::Drop => rule("drop"),
            Fault::Reset => {
                rule("tcp flags & rst == 0 counter reject with tcp reset")
                    + &rule("meta l4proto udp counter reject")
            }
            Fault::Loss(percent) => {
                // A veth carries an offloaded burst as one packet. Split it, as a wire would.
                self.on_both(&format!("ip link set dev rail{rail} gso_max_segs 1"));
                rule(&format!("{} counter drop", chance(percent)))
            }
            Fault::Narrow(bytes) => {
                self.on_both(&format!("ip link set dev rail{rail} gso_max_segs 1"));
                rule(&format!("meta length > {bytes} counter drop"))
            }
            Fault::Repeat(percent) => {
                // The copy comes in by way of loopback, where the rule does not meet it again.
                for (host, number) in [(&self.left, 1), (&self.right, 2)] {
                    let repeat = format!("{} counter dup to 10.77.{rail}.{number}", chance(percent));
                    host.run(&format!("nft '{}'", rule(&repeat)));
                }
                return;
            }
        };
        self.on_both(&format!("nft '{rules}'"));
    }

    /// Aborts the TCP connections that cross a rail, and says how many there were.
    pub fn cut(&self, rail: usize) -> usize {
        self.left.run(&format!("ss -HKtn state established dst 10.77.{rail}.2")).lines().count()
    }

    /// Ends every fault on a rail.
    pub fn heal(&self, rail: usize) {
        self.on_both(&format!("nft flush chain ip faults rail{rail}; ip link set dev rail{rail} up"));
    }

    /// How many packets the faults in force have reset, lost or repeated on the right host.
    pub fn struck_packets(&self) -> u64 {
        let rules = self.right.run("nft list ruleset");
        let count = |rest: &str| rest.split(' ').next().and_then(|count| count.parse::<u64>().ok());
        rules.split("counter packets ").skip(1).filter_map(count).sum()
    }

    /// Limits a rail to this rate in each direction.
    pub fn limit(&self, rail: usize, megabits_per_second: u32) {
        self.on_both(&format!(
            "tc qdisc replace dev rail{rail} root tbf rate {megabits_per_second}mbit burst 256k latency 20ms"
        ));
    }

    /// The bytes that a rail has carried so far, in both directions together.
    pub fn carried_bytes(&self, rail: usize) -> u64 {
        let table = self.right.run("cat /proc/net/dev");
        let prefix = format!("rail{rail}:");
        let row = table.lines().find_map(|line| line.trim().strip_prefix(&prefix)).expect("the rail's row");
        let columns: Vec<u64> = row.split_whitespace().map(|number| number.parse().unwrap()).collect();
        columns[0] + columns[8]
    }

    /// Runs a shell script on each host.
    pub fn on_both(&self, script: &str) {
        self.left.run(script);
        self.right.run(script);
    }
}
