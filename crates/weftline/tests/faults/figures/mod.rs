//! The measurements in `docs/failover.md`. They check the data, and only print the speed.
//!
//! `cargo xtask full failover` runs them one at a time, at full length. `cargo test` runs a little of each.

mod cost;
mod crowd;
pub mod handshakes;
mod sharing;

use weftline_testkit::{Fault, Rig, sized};

use crate::traffic::{Job, Setting, unless_child};
use crate::{TCP, UDP, on_each_link};

on_each_link!(cuts_lose_nothing, time_to_resume, gain_from_a_second_rail);

pub fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn cuts_lose_nothing(link: Setting) {
    let (rig, cuts) = (Rig::new(), sized(9, 1000));
    let mut job = Job::start(&rig, &[link]);
    let mut status = job.until_paths(2);
    for cut in 0..cuts {
        let rails = [0..1, 1..2, 0..2][cut % 3].clone();
        let (lost, both) = (status.paths_lost, rails.len() == 2);
        if both || cut % 50 == 0 {
            rails.clone().for_each(|rail| rig.strike(rail, if both { Fault::Reset } else { Fault::Drop }));
        } else {
            rig.strike(rails.start, [Fault::Down, Fault::Reset][cut / 3 % 2]);
        }
        if both {
            let start = std::time::Instant::now();
            while rig.struck_packets() == 0 {
                assert!(start.elapsed() < weftline_testkit::PATIENCE, "no packet met the reset");
            }
        } else {
            job.until("the loss of a path", |status| status.paths == 1);
        }
        rails.for_each(|rail| rig.heal(rail));
        // The kernel limits the rate of ICMP errors, so to udp a short reset may be mere loss.
        let must_lose = both && link == TCP;
        status =
            job.until("new paths", |status| status.paths == 2 && (!must_lose || status.paths_lost > lost));
    }
    let (lost, failovers, rounds) = (status.paths_lost, status.failovers, status.rounds);
    println!("{}, {cuts} cuts: {lost} paths lost, {failovers} failovers, {rounds} rounds verified", link.1);
    job.finish();
}

fn time_to_resume(link: Setting) {
    let tries = sized(1, 7);
    let report = |what: String, pauses_ms: Vec<f64>| {
        let worst = pauses_ms.iter().copied().fold(0.0, f64::max);
        println!("{} {what}: {:.1} ms, worst {worst:.1} ms", link.1, median(pauses_ms));
    };
    let rig = Rig::new();
    // Past its limit on ICMP errors the kernel reports nothing, and a reset would be timed as a silent drop.
    rig.on_both("echo 0 >/proc/sys/net/ipv4/icmp_ratemask");
    let mut job = Job::start(&rig, &[link]);
    for traffic in sized(&["ping"][..], &["mix", "ping"]) {
        job.client.tell(traffic);
        for fault in [Fault::Reset, Fault::Down, Fault::Drop] {
            let pause = |_| {
                let lead = job.until_paths(2).lead_rail;
                rig.strike(lead, fault);
                let longest = job.until("the other rail", |status| status.lead_rail == 1 - lead).longest;
                rig.heal(lead);
                longest.as_secs_f64() * 1e3
            };
            report(format!("{traffic}, {fault:?}"), (0..tries).map(pause).collect());
        }
        if link == TCP {
            let pause = |_| {
                let lost = job.until_paths(2).paths_lost;
                std::thread::sleep(std::time::Duration::from_millis(250));
                job.status();
                rig.right.run("ss --kill --tcp state established");
                job.until("new paths", |status| status.paths_lost >= lost + 2).longest.as_secs_f64() * 1e3
            };
            report(format!("{traffic}, every connection reset"), (0..tries).map(pause).collect());
        }
    }
    job.finish();
}

fn gain_from_a_second_rail(link: Setting) {
    for megabits in sized(&[[200, 2000]][..], &[[1000, 1000], [200, 2000]]) {
        let rig = Rig::new();
        (0..2).for_each(|rail| rig.limit(rail, megabits[rail]));
        let [one, two] = [("rail1", 1), ("rail0,rail1", 2)].map(|(interfaces, paths)| {
            let mut job = Job::start(&rig, &[link, ("INTERFACES", interfaces)]);
            job.until_paths(paths);
            let speed = median((0..sized(1, 3)).map(|_| job.bandwidth()).collect());
            job.finish();
            speed
        });
        let (link, gain) = (link.1, two / one);
        println!("{link} at {megabits:?} Mbit/s: {one:.0} MB/s on the second, {two:.0} on both, {gain:.2}x");
    }
}

#[test]
fn udp_bandwidth_under_loss() {
    unless_child(|| {
        let rig = Rig::new();
        // Loss strikes single packets, so the lossless figure is taken with offloaded runs split too.
        rig.on_both("ip link set dev rail0 gso_max_segs 1");
        let mut job = Job::start(&rig, &[UDP, ("INTERFACES", "rail0")]);
        job.until_paths(1);
        let mut speeds = [const { Vec::new() }; 3];
        for _ in 0..sized(1, 5) {
            for (percent, speeds) in [0, 1, 10].into_iter().zip(&mut speeds) {
                rig.heal(0);
                (percent > 0).then(|| rig.strike(0, Fault::Loss(percent)));
                speeds.push(job.bandwidth());
            }
        }
        let [clean, one, ten] = speeds.map(median);
        println!("udp: {clean:.0} MB/s; {:.2} of that at 1% loss, {:.2} at 10%", one / clean, ten / clean);
        rig.heal(0);
        job.finish();
    });
}
