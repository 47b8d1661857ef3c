//! Real faults between two network namespaces, in the middle of traffic that checks every byte.

mod collectives;
mod figures;
mod ofi;
mod patience;
mod relay;
mod services;
mod tampering;
mod traffic;

use std::time::Duration;

use weftline_testkit::{Fault, Rig};

use self::traffic::{Job, Setting};

const TCP: Setting = ("LINKS", "tcp");
const UDP: Setting = ("LINKS", "udp");

/// Makes two tests, `NAME::tcp` and `NAME::udp`, of each function that takes the link.
macro_rules! on_each_link {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn tcp() {
                crate::traffic::unless_child(|| super::$name(crate::TCP));
            }

            #[test]
            fn udp() {
                crate::traffic::unless_child(|| super::$name(crate::UDP));
            }
        }
    )+};
}
pub(crate) use on_each_link;

on_each_link!(
    traffic_moves_to_the_other_rail_and_back,
    a_job_waits_out_the_loss_of_every_rail,
    traffic_bears_one_and_ten_percent_loss,
    traffic_bears_repeated_packets,
    traffic_bears_a_shrinking_mtu,
    rail_that_drops_large_packets_is_used_with_smaller_ones_or_left,
    long_messages_use_both_rails,
    each_change_of_path_is_an_event_a_counter_and_a_log_line,
);

fn traffic_moves_to_the_other_rail_and_back(link: Setting) {
    let rig = Rig::new();
    let mut job = Job::start(&rig, &[link]);
    for fault in [Fault::Down, Fault::Reset, Fault::Drop] {
        let mut lead_after_healing = |rail: usize| {
            job.until_paths(2);
            rig.strike(rail, fault);
            job.until("the other rail", |status| status.lead_rail == 1 - rail && status.paths == 1);
            rig.heal(rail);
            job.until_paths(2).lead_rail
        };
        // A busy machine can stall a sound path for a moment, so one disagreement proves nothing.
        let goes_back = (0..4).any(|_| lead_after_healing(0) == lead_after_healing(1));
        assert!(goes_back, "after {fault:?}, traffic stays on the rail that it fled to");
    }
    job.finish();
}

fn a_job_waits_out_the_loss_of_every_rail(link: Setting) {
    let rig = Rig::new();
    let mut job = Job::start(&rig, &[link]);
    for fault in [Fault::Down, Fault::Reset, Fault::Drop] {
        job.until_paths(2);
        (0..2).for_each(|rail| rig.strike(rail, fault));
        std::thread::sleep(Duration::from_millis(600));
        (0..2).for_each(|rail| rig.heal(rail));
        let status = job.until_paths(2);
        assert!(status.longest >= Duration::from_millis(200), "{fault:?} did not bite: {status:?}");
    }
    job.finish();
}

/// Runs at least this many rounds, and until the fault has struck a packet on the right host.
fn bear(link: Setting, fault: Fault, rounds: u64) {
    let rig = Rig::new();
    let mut job = Job::start(&rig, &[link]);
    job.until_paths(2);
    (0..2).for_each(|rail| rig.strike(rail, fault));
    let start = job.status().rounds;
    job.until("rounds with the fault", |status| status.rounds >= start + rounds && rig.struck_packets() > 0);
    (0..2).for_each(|rail| rig.heal(rail));
    job.finish();
}

fn traffic_bears_one_and_ten_percent_loss(link: Setting) {
    bear(link, Fault::Loss(1), 20);
    // TCP itself crawls at this rate.
    bear(link, Fault::Loss(10), if link == UDP { 10 } else { 1 });
}

fn traffic_bears_repeated_packets(link: Setting) {
    bear(link, Fault::Repeat(20), 20);
}

fn traffic_bears_a_shrinking_mtu(link: Setting) {
    let rig = Rig::new();
    rig.on_both("ip link set dev rail0 mtu 9000");
    let mut job = Job::start(&rig, &[link, ("INTERFACES", "rail0")]);
    job.until("a few rounds", |status| status.rounds >= 5);
    rig.on_both("ip link set dev rail0 mtu 1280");
    let start = job.status().rounds;
    job.until("rounds on the narrow rail", |status| status.rounds >= start + 5);
    job.finish();
}

fn rail_that_drops_large_packets_is_used_with_smaller_ones_or_left(link: Setting) {
    for (rails, bytes) in
        [("rail0", 1300), ("rail0", if link == TCP { 700 } else { 1300 }), ("rail0,rail1", 150)]
    {
        let rig = Rig::new();
        let mut job = Job::start(&rig, &[link, ("INTERFACES", rails)]);
        job.until_paths(rails.split(',').count());
        rig.strike(0, Fault::Narrow(bytes));
        let start = job.status().rounds;
        job.until("rounds with the fault", |status| {
            status.rounds >= start + 5 && (status.paths_lost > 0 || status.lead_rail == 1)
        });
        job.finish();
    }
}

fn long_messages_use_both_rails(link: Setting) {
    let rig = Rig::new();
    (0..2).for_each(|rail| rig.limit(rail, 200));
    let mut job = Job::start(&rig, &[link]);
    job.until_paths(2);
    let carried = || [0, 1].map(|rail| rig.carried_bytes(rail));
    let before = carried();
    job.bandwidth();
    let [first, second] = carried();
    let (first, second) = (first - before[0], second - before[1]);
    assert!(first.min(second) > first.max(second) / 10, "{first} and {second} bytes");
    job.finish();
}

fn each_change_of_path_is_an_event_a_counter_and_a_log_line(link: Setting) {
    let (rig, settings) = (Rig::new(), [link, ("LOG", "info")]);
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut client = Job::command(&rig.left, &settings);
    let mut job = Job::join(client.stderr(log.reopen().unwrap()), Job::start_server(&rig, &[link]));
    job.until_paths(2);
    for rail in 0..2 {
        rig.strike(rail, Fault::Down);
        job.until("the other rail", |status| status.lead_rail == 1 - rail && status.paths == 1);
        rig.heal(rail);
        job.until_paths(2);
    }
    let status = job.status();
    job.finish();

    let log = std::fs::read_to_string(log.path()).unwrap();
    let events: Vec<_> = status.story.split_terminator(';').collect();
    assert!(events.iter().all(|event| log.contains(event)), "{events:#?}\n{log}");
    let count = |words: &str| events.iter().filter(|event| event.contains(words)).count() as u64;
    assert!(status.paths_lost >= 2 && status.paths_lost == count("is down"), "{status:?}");
    assert!(status.failovers >= 1 && count("leads") > status.failovers, "{status:?}");
    assert!(log.contains(&format!("a path failed, and traffic has moved to {} 10.77.", link.1)), "{log}");
}
