//! When a peer counts as dead, and when as only busy.

use std::thread::sleep;
use std::time::Duration;

use weftline_testkit::{Actor, Fault, Rig, sized};

use crate::on_each_link;
use crate::traffic::{Job, Setting};

/// Long enough that a busy machine can still redial within it.
const SHORT_TIMEOUT: Setting = ("PEER_TIMEOUT", "3s");
const PAST_IT: Duration = Duration::from_secs(5);

on_each_link!(
    a_peer_fails_once_every_rail_has_been_silent_past_the_timeout,
    a_stopped_peer_is_not_declared_dead,
    a_peer_fails_once_its_only_rail_has_dropped_all_data_past_the_timeout,
    a_peer_that_has_yet_to_answer_is_busy_while_its_host_lives,
    a_process_restarted_at_the_same_address_is_a_new_peer,
    with_no_timeout_a_stopped_peer_may_be_cut_off_too,
);

fn assert_timed_out(client: &mut Actor) {
    let news = client.hear();
    let names_both_rails = news.contains("10.77.0.2") && news.contains("10.77.1.2");
    assert!(news.contains("had no path for 3s (WEFTLINE_PEER_TIMEOUT)") && names_both_rails, "{news}");
}

fn a_peer_fails_once_every_rail_has_been_silent_past_the_timeout(link: Setting) {
    let rig = Rig::new();
    let mut job = Job::start(&rig, &[link, SHORT_TIMEOUT]);
    job.until_paths(2);
    (0..2).for_each(|rail| rig.strike(rail, Fault::Drop));
    assert_timed_out(&mut job.client);
}

fn a_peer_fails_once_its_only_rail_has_dropped_all_data_past_the_timeout(link: Setting) {
    let rig = Rig::new();
    let mut job = Job::start(&rig, &[link, SHORT_TIMEOUT, ("INTERFACES", "rail0")]);
    job.until_paths(1);
    rig.strike(0, Fault::Narrow(150));
    let news = job.client.hear();
    // The side with a large packet to send times out first, and the server then ends.
    assert!(news.contains("WEFTLINE_PEER_TIMEOUT") || news.contains("its process has ended"), "{news}");
}

fn a_stopped_peer_is_not_declared_dead(link: Setting) {
    let rig = Rig::new();
    let mut job = Job::start(&rig, &[link, SHORT_TIMEOUT]);
    job.until_paths(2);
    job.server.signal("STOP");
    // Not even if its connections break meanwhile, so that only its kernel can answer.
    rig.left.run("ss --kill --tcp state established");
    sleep(PAST_IT);
    job.server.signal("CONT");
    assert!(job.until_paths(2).longest >= Duration::from_secs(3));
    job.finish();
}

fn a_peer_that_has_yet_to_answer_is_busy_while_its_host_lives(link: Setting) {
    let settings = [link, SHORT_TIMEOUT];
    let call_a_stopped_server = |rig: &Rig| {
        let server = Job::start_server(rig, &settings);
        server.0.signal("STOP");
        Job::join(&mut Job::command(&rig.left, &settings), server)
    };
    let [sound, doomed] = [Rig::new(), Rig::new()];
    let [mut patient, mut bereft] = [&sound, &doomed].map(call_a_stopped_server);
    sleep(Duration::from_secs(1));
    (0..2).for_each(|rail| doomed.strike(rail, Fault::Drop));
    sleep(PAST_IT);
    // Calls that piled up would in time fill its backlog, and then it would look dead.
    assert!(sound.right.run("ss --no-header --tcp state connected").lines().count() <= Rig::RAILS);
    patient.server.signal("CONT");
    patient.until_paths(2);
    patient.finish();
    assert_timed_out(&mut bereft.client);
}

fn with_no_timeout_a_stopped_peer_may_be_cut_off_too(link: Setting) {
    let rig = Rig::new();
    let mut job = Job::start(&rig, &[link, ("PEER_TIMEOUT", "never")]);
    job.until_paths(2);
    job.server.signal("STOP");
    (0..2).for_each(|rail| rig.strike(rail, Fault::Drop));
    sleep(sized(Duration::ZERO, weftline::Config::default().peer_timeout.unwrap()) + PAST_IT);
    (0..2).for_each(|rail| rig.heal(rail));
    job.server.signal("CONT");
    job.until_paths(2);
    job.finish();
}

fn a_process_restarted_at_the_same_address_is_a_new_peer(link: Setting) {
    let (rig, settings) = (Rig::new(), [link, ("PORTS", "7000"), ("PEER_TIMEOUT", "never")]);
    let mut job = Job::start(&rig, &settings);
    job.until_paths(2);
    drop(job.server);
    let (server, greeting) = Job::start_server(&rig, &settings);
    job.server = server;
    let news = job.client.hear();
    assert!(news.contains("another process has taken its address"), "{news}");
    // The same endpoint meets the newcomer, which checks that nothing old is replayed to it.
    job.client.tell(greeting);
    job.until_paths(2);
    job.finish();
}
