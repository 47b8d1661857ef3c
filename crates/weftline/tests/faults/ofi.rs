//! The ofi link through faults, on libfabric's software providers and on the doubles of those that need hardware.

use weftline_testkit::{Fault, Rig, libfabric_for};

use crate::traffic::{Job, Status, unless_child};

fn is_led_by(status: &Status, link: &str) -> bool {
    let latest = status.story.rsplit_once(" leads;").and_then(|(before, _)| before.rsplit_once(": "));
    latest.is_some_and(|(_, path)| path.starts_with(link))
}

fn outlives_faults(provider: &'static str) {
    let rig = Rig::new();
    let settings = [
        ("LINKS", "ofi,tcp"),
        ("PORTS", "7000"),
        ("LIBFABRIC_PROVIDER", provider),
        ("LIBFABRIC", libfabric_for(provider)),
    ];
    let mut job = Job::start(&rig, &settings);
    let rail = job.until("ofi", |status| is_led_by(status, "ofi") && status.rounds > 3).lead_rail;

    // The fabric falls silent, while the sockets that watch its paths still work.
    let rules = ["tcp sport 7000 accept", "tcp dport 7000 accept", "drop"];
    let silence =
        |rail| rules.map(|rule| format!("add rule ip faults rail{rail} iifname rail{rail} {rule};")).concat();
    rig.on_both(&format!("nft '{}{}'", silence(0), silence(1)));
    job.until("tcp", |status| is_led_by(status, "tcp"));
    (0..2).for_each(|rail| rig.heal(rail));
    job.until("ofi again", |status| is_led_by(status, "ofi"));

    for (fault, rail) in [(Fault::Down, rail), (Fault::Reset, 1 - rail)] {
        rig.strike(rail, fault);
        job.until("the other rail", |status| is_led_by(status, "ofi") && status.lead_rail == 1 - rail);
        rig.heal(rail);
    }
    job.finish();
}

macro_rules! on_providers {
    ($($name:ident: $provider:literal),+) => {$(
        #[test]
        fn $name() {
            unless_child(|| outlives_faults($provider));
        }
    )+};
}

on_providers!(tcp: "tcp", udp: "udp;ofi_rxd", efa: "efa", efa_direct: "efa-direct", cxi: "cxi");
