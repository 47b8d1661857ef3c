//! Real faults between two network namespaces, in the middle of traffic that checks every byte.

mod crowd;
mod figures;
mod traffic;

use std::time::Duration;

use weftline_testkit::{Fault, Rig};

use self::traffic::{Job, played_a_role};

const TCP: (&str, &str) = ("LINKS", "tcp");
const UDP: (&str, &str) = ("LINKS", "udp");

fn moves_to_the_other_rail_and_back(link: (&str, &str)) {
    let rig = Rig::new();
    let mut job = Job::start(&rig, &[link]);
    for fault in [Fault::Down, Fault::Reset, Fault::Drop] {
        let before = job.until_paths(2);
        rig.strike(before.lead_rail, fault);
        let after = job
            .until("the other rail", |status| status.lead_rail == 1 - before.lead_rail && status.paths == 1);
        assert!(after.failovers > before.failovers, "{fault:?} was not counted: {after:?}");
        assert!(
            after.story.contains(&format!("10.77.{}.1 to", after.lead_rail)) && after.story.contains("leads")
        );

        // With the spare then gone too, only the healed rail can carry on.
        rig.heal(before.lead_rail);
        job.until_paths(2);
        rig.strike(after.lead_rail, Fault::Down);
        job.until("the healed rail", |status| status.lead_rail == before.lead_rail);
        rig.heal(after.lead_rail);
    }
    job.finish();
}

#[test]
fn tcp_moves_to_the_other_rail_and_back() {
    if !played_a_role() {
        moves_to_the_other_rail_and_back(TCP);
    }
}

#[test]
fn udp_moves_to_the_other_rail_and_back() {
    if !played_a_role() {
        moves_to_the_other_rail_and_back(UDP);
    }
}

#[test]
fn a_job_waits_out_the_loss_of_every_rail() {
    if played_a_role() {
        return;
    }
    for link in [TCP, UDP] {
        let rig = Rig::new();
        let mut job = Job::start(&rig, &[link]);
        for fault in [Fault::Down, Fault::Reset, Fault::Drop] {
            job.until_paths(2);
            (0..2).for_each(|rail| rig.strike(rail, fault));
            std::thread::sleep(Duration::from_millis(500));
            (0..2).for_each(|rail| rig.heal(rail));
            let status = job.until_paths(2);
            assert!(status.longest >= Duration::from_millis(400), "{fault:?} did not bite: {status:?}");
        }
        job.finish();
    }
}

#[test]
fn traffic_bears_one_and_ten_percent_loss() {
    if played_a_role() {
        return;
    }
    for (link, percent, rounds) in [(UDP, 1, 20), (UDP, 10, 10), (TCP, 1, 5), (TCP, 10, 1)] {
        let rig = Rig::new();
        let mut job = Job::start(&rig, &[link]);
        job.until_paths(2);
        (0..2).for_each(|rail| rig.strike(rail, Fault::Loss(percent)));
        let start = job.status().rounds;
        job.until("rounds under loss", |status| status.rounds >= start + rounds);
        let rules = rig.right.run("nft list table inet faults");
        assert!(rules.matches("counter packets 0 ").count() < 2, "no packet was lost: {rules}");
        (0..2).for_each(|rail| rig.heal(rail));
        job.finish();
    }
}

#[test]
fn long_messages_use_both_rails() {
    if played_a_role() {
        return;
    }
    for link in [TCP, UDP] {
        let rig = Rig::new();
        (0..2).for_each(|rail| rig.limit(rail, 200));
        let mut job = Job::start(&rig, &[link]);
        job.until_paths(2);
        job.bandwidth();
        let carried = [0, 1].map(|rail| rig.carried_bytes(rail));
        assert!(carried.iter().all(|&bytes| bytes > 500_000), "{carried:?}");
        job.finish();
    }
}

#[test]
fn a_peer_fails_once_every_rail_has_been_silent_past_the_timeout() {
    if played_a_role() {
        return;
    }
    for link in [TCP, UDP] {
        let rig = Rig::new();
        let mut job = Job::start(&rig, &[link, ("PEER_TIMEOUT", "2s")]);
        job.until_paths(2);
        (0..2).for_each(|rail| rig.strike(rail, Fault::Drop));
        let news = job.client.hear();
        assert!(
            news.contains("had no path for 2s (WEFTLINE_PEER_TIMEOUT)") && news.contains("10.77.1.2"),
            "{news}"
        );
    }
}

#[test]
fn a_stopped_peer_is_not_declared_dead() {
    if played_a_role() {
        return;
    }
    for link in [TCP, UDP] {
        let rig = Rig::new();
        let mut job = Job::start(&rig, &[link, ("PEER_TIMEOUT", "2s")]);
        job.until_paths(2);
        job.server.signal("STOP");
        // Not even if its connections break meanwhile, so that only its kernel can answer.
        (0..2).for_each(|rail| rig.strike(rail, Fault::Down));
        (0..2).for_each(|rail| rig.heal(rail));
        std::thread::sleep(Duration::from_secs(4));
        job.server.signal("CONT");
        assert!(job.until_paths(2).longest >= Duration::from_secs(3));
        job.finish();
    }
}

#[test]
fn a_process_restarted_at_the_same_address_is_a_new_peer() {
    if played_a_role() {
        return;
    }
    for link in [TCP, UDP] {
        let (rig, settings) = (Rig::new(), [link, ("PORTS", "7000"), ("PEER_TIMEOUT", "never")]);
        let mut job = Job::start(&rig, &settings);
        job.until_paths(2);
        drop(job.server);
        let server = Job::start_server(&rig, &settings);
        let news = job.client.hear();
        assert!(news.contains("another process has taken its address"), "{news}");
        // The server checks that its first message is number 0: nothing old was replayed to it.
        let mut job = Job::join(&rig, &settings, server);
        job.until_paths(2);
        job.finish();
    }
}
