//! The measurements in `docs/performance.md`. They check the data, and only print the speed.

use std::time::Duration;

use weftline_testkit::{Fault, Rig};

use crate::traffic::{Job, played_a_role};
use crate::{TCP, UDP};

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

#[test]
#[ignore = "takes a minute"]
fn a_thousand_cuts_lose_nothing() {
    if played_a_role() {
        return;
    }
    let rig = Rig::new();
    let mut job = Job::start(&rig, &[TCP]);
    let (mut status, mut cuts) = (job.until_paths(2), 0);
    while cuts < 1000 {
        // From either end: the lead, the spare, or both at once.
        let host = if cuts % 2 == 0 { &rig.left } else { &rig.right };
        let rails =
            ["10.77.0.0/24", "10.77.1.0/24", "10.77.0.0/16"][[status.lead_rail % 2, cuts % 3][cuts / 6 % 2]];
        host.run(&format!("ss --kill --tcp state established dst {rails}"));
        let lost = status.paths_lost;
        status = job.until("new paths", |status| status.paths == 2 && status.paths_lost > lost);
        cuts += 1;
    }
    println!(
        "{cuts} cuts: {} paths lost, {} failovers, {} rounds verified",
        status.paths_lost, status.failovers, status.rounds
    );
    job.finish();
}

#[test]
#[ignore = "a benchmark"]
fn time_to_resume() {
    if played_a_role() {
        return;
    }
    for link in [TCP, UDP] {
        let rig = Rig::new();
        let mut job = Job::start(&rig, &[link]);
        job.client.tell("ping");
        for fault in [Fault::Reset, Fault::Down, Fault::Drop] {
            let (mut pauses, mut taken_back) = (Vec::new(), 0);
            for _ in 0..5 {
                let lead = job.until_paths(2).lead_rail;
                rig.strike(lead, fault);
                pauses.push(job.until("the other rail", |status| status.lead_rail == 1 - lead).longest);
                rig.heal(lead);
                taken_back += usize::from(job.until_paths(2).lead_rail == lead);
            }
            pauses.sort();
            let (middle, worst): (Duration, _) = (pauses[2], pauses[4]);
            println!(
                "{} {fault:?}: pause {middle:.1?}, worst {worst:.1?}; taken back {taken_back} of 5 times",
                link.1
            );
        }
        job.finish();
    }
}

#[test]
#[ignore = "a benchmark"]
fn gain_from_a_second_rail() {
    if played_a_role() {
        return;
    }
    for (link, megabits) in [(TCP, [1000, 1000]), (UDP, [1000, 1000]), (TCP, [200, 2000]), (UDP, [200, 2000])]
    {
        let rig = Rig::new();
        (0..2).for_each(|rail| rig.limit(rail, megabits[rail]));
        let [one, two] = [("rail1", 1), ("rail0,rail1", 2)].map(|(interfaces, paths)| {
            let mut job = Job::start(&rig, &[link, ("INTERFACES", interfaces)]);
            job.until_paths(paths);
            let speed = median((0..3).map(|_| job.bandwidth()).collect());
            job.finish();
            speed
        });
        println!(
            "{} at {megabits:?} Mbit/s: {one:.0} MB/s on the second, {two:.0} on both, {:.2}x",
            link.1,
            two / one
        );
    }
}

#[test]
#[ignore = "a benchmark"]
fn udp_bandwidth_under_loss() {
    if played_a_role() {
        return;
    }
    let rig = Rig::new();
    // Loss strikes single packets, so the lossless figure is taken with offloaded runs split too.
    rig.on_both("ip link set dev rail0 gso_max_segs 1");
    let mut job = Job::start(&rig, &[UDP, ("INTERFACES", "rail0")]);
    job.until_paths(1);
    let mut speeds = [const { Vec::new() }; 3];
    for _ in 0..3 {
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
}
