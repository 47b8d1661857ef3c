//! Someone on the way who reads, alters and withholds, in the middle of traffic that checks every byte.

use weftline_testkit::sized;

use crate::relay::{Relayed, TAMPERINGS};
use crate::traffic::{Setting, unless_child};
use crate::{TCP, on_each_link};

const OFF: Setting = ("ENCRYPTION", "off");
const QUIET: Setting = ("LOG", "off");
const SHORT_TIMEOUT: Setting = ("PEER_TIMEOUT", "3s");
const FOR_EVER: u64 = u64::MAX;

on_each_link!(
    capture_shows_no_message_and_no_header_unless_both_ends_say_off,
    each_kind_of_tampering_is_counted_and_changes_nothing,
    tampering_during_failover_changes_nothing,
    handshake_that_is_tampered_with_is_made_again,
    endless_tampering_ends_in_an_error_that_says_so,
    endless_tampering_with_handshakes_does_too,
);

fn relayed(settings: &[Setting]) -> Relayed {
    let mut relayed = Relayed::start(settings, settings, "count");
    relayed.job.until_paths(2);
    relayed
}

fn capture_shows_no_message_and_no_header_unless_both_ends_say_off(link: Setting) {
    for (client, server, shows) in
        [(link, link, false), (OFF, link, false), (link, OFF, false), (OFF, OFF, true)]
    {
        let mut relayed = Relayed::start(&[link, client], &[link, server], "count");
        relayed.job.until("a few rounds", |status| status.rounds >= 3);
        let found = relayed.order(&format!("search {}", relayed.key));
        assert_eq!(found, format!("{:?}", [shows; 2]), "{client:?} and {server:?}");
        relayed.job.finish();
    }
}

fn each_kind_of_tampering_is_counted_and_changes_nothing(link: Setting) {
    let mut relayed = relayed(&[link, QUIET]);
    for tampering in TAMPERINGS {
        let before = relayed.job.status().rejected;
        relayed.order(&format!("records {tampering} {} 400000", sized(6, 200)));
        // To udp, a datagram that vanishes is only lost.
        let is_counted = link == TCP || tampering != "swallow";
        assert_eq!(relayed.outlast().rejected > before, is_counted, "{tampering}");
    }
    relayed.job.finish();
}

fn tampering_during_failover_changes_nothing(link: Setting) {
    let mut relayed = relayed(&[link, QUIET]);
    for (turn, tampering) in TAMPERINGS.iter().cycle().take(sized(4, 60)).enumerate() {
        relayed.order(&format!("records {tampering} 4 200000"));
        relayed.middle.run(&format!("ip link set dev rail{} down", turn % 2));
        relayed.outlast();
        relayed.middle.run(&format!("ip link set dev rail{} up", turn % 2));
        relayed.job.until_paths(2);
    }
    let status = relayed.job.status();
    assert!(status.failovers > 0 && status.rejected > 0, "{status:?}");
    relayed.job.finish();
}

fn handshake_that_is_tampered_with_is_made_again(link: Setting) {
    // The gaps reach into the hello, the challenge, the proof and the answer in turn.
    for (tampering, gap) in
        TAMPERINGS.iter().cycle().zip([80, 220, 1000, 1900].iter().cycle()).take(sized(4, 24))
    {
        let mut relayed =
            Relayed::start(&[link, QUIET], &[link, QUIET], &format!("handshakes {tampering} 1 {gap}"));
        relayed.job.until_paths(2);
        assert_eq!(relayed.order("count"), "0");
        relayed.job.finish();
    }
}

/// The client's error, once the relay has been given `order`. The server would wait for ever.
fn error_after(link: Setting, orders: &[&str]) -> String {
    let mut relayed =
        Relayed::start(&[link, QUIET, SHORT_TIMEOUT], &[link, QUIET, ("PEER_TIMEOUT", "never")], "count");
    relayed.job.until_paths(2);
    orders.iter().for_each(|order| drop(relayed.order(order)));
    relayed.job.client.hear()
}

fn endless_tampering_ends_in_an_error_that_says_so(link: Setting) {
    let error = error_after(link, &[&format!("records flip {FOR_EVER} 60")]);
    assert!(error.contains("WEFTLINE_PEER_TIMEOUT") && error.contains("tampered with"), "{error}");
}

fn endless_tampering_with_handshakes_does_too(link: Setting) {
    let settings = [link, QUIET, SHORT_TIMEOUT];
    let error =
        Relayed::start(&settings, &settings, &format!("handshakes garble {FOR_EVER} 1")).job.client.hear();
    assert!(error.contains("tampered with"), "{error}");
}

/// No later record shows the gap, and the sender's kernel has had its acknowledgement.
#[test]
fn last_message_that_vanishes_on_tcp_is_sent_again() {
    unless_child(|| {
        let mut relayed = relayed(&[TCP, QUIET]);
        relayed.job.client.tell("ping");
        for tampering in ["swallow", "drop"] {
            relayed.outlast();
            relayed.order(&format!("records {tampering} 1 1"));
            relayed.outlast();
        }
        relayed.job.finish();
    });
}

#[test]
fn stopped_peer_that_sends_no_receipts_keeps_its_paths() {
    unless_child(|| {
        let mut relayed = relayed(&[TCP, SHORT_TIMEOUT]);
        relayed.job.server.signal("STOP");
        std::thread::sleep(std::time::Duration::from_secs(5));
        relayed.job.server.signal("CONT");
        let status = relayed.job.until_paths(2);
        assert_eq!((status.paths_lost, status.rejected), (0, 0), "{status:?}");
        relayed.job.finish();
    });
}

#[test]
fn relay_that_swallows_all_on_tcp_ends_in_an_error() {
    unless_child(|| {
        let error = error_after(TCP, &[&format!("records swallow {FOR_EVER} 1")]);
        assert!(error.contains("swallow") || error.contains("tampered with"), "{error}");
    });
}
