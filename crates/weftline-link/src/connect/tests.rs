//! Two endpoints that connect in one thread, so that a test chooses whose turn it is.

use std::time::{Duration, Instant};

use super::contact::{Contact, Target};
use super::fuzz::{Outcome, own, shake};
use super::handshake::{Purpose, Refusal};
use super::noise::Secret;
use super::own::Own;
use crate::conformance::Recorder;
use crate::{LinkId, Links, Options, PathEvent, Transport};

const PEER_TIMEOUT: Duration = Duration::from_millis(30);

struct Two {
    links: [Links; 2],
    news: [Recorder; 2],
    began: Instant,
}

impl Two {
    fn new(shm: bool) -> Self {
        let (interfaces, peer_timeout) = (vec!["lo".into()], Some(PEER_TIMEOUT));
        let options = Options { shm, tcp: !shm, interfaces, peer_timeout, ..Options::default() };
        let links = [0, 1].map(|_| Links::open(&options).unwrap());
        Self { links, news: Default::default(), began: Instant::now() }
    }

    fn dial_from(&mut self, side: usize) {
        let address = *self.links[1 - side].address();
        self.links[side].reach(&address);
    }

    /// How many of a side's paths have come up, and how many have gone down.
    fn ups_and_downs(&self, side: usize) -> (usize, usize) {
        let events = || self.news[side].events.iter().map(|(_, event)| event);
        (
            events().filter(|event| matches!(event, PathEvent::Up(_))).count(),
            events().filter(|event| matches!(event, PathEvent::Down(_))).count(),
        )
    }

    fn step(&mut self, side: usize) {
        assert!(self.began.elapsed() < Duration::from_secs(30), "stuck with {:?}", self.news);
        self.links[side].look(&mut self.news[side]);
        self.links[side].tick(Instant::now(), &mut self.news[side]);
    }
}

#[test]
fn calls_that_cross_leave_one_path_and_close_none() {
    let orders = (0..6).flat_map(|lead| (0..32).map(move |turns| (lead, turns)));
    for (shm, (lead, turns)) in orders.flat_map(|order| [(false, order), (true, order)]) {
        let mut two = Two::new(shm);
        two.dial_from(0);
        (0..lead).for_each(|step| two.step(step % 2));
        two.dial_from(1);
        (0..5).for_each(|step| two.step(turns >> step & 1));
        while (0..2).any(|side| two.ups_and_downs(side).0 == 0) {
            (0..2).for_each(|side| two.step(side));
        }
        (0..24).for_each(|step| two.step(step % 2));
        let paths = [0, 1].map(|side| two.ups_and_downs(side));
        assert_eq!(paths, [(1, 0); 2], "shm: {shm}, lead: {lead}, turns: {turns:05b}");
    }
}

#[test]
fn a_peer_that_pauses_at_any_point_of_a_local_call_is_reported_busy() {
    for answers in 0..8 {
        let mut two = Two::new(true);
        two.dial_from(0);
        (0..2 * answers).for_each(|step| two.step(step % 2));
        two.step(0);
        two.news[0].alive = false;
        while two.ups_and_downs(0).0 == 0 && !two.news[0].alive {
            std::thread::sleep(PEER_TIMEOUT / 10);
            two.step(0);
        }
    }
}

fn refused(refusal: Refusal) -> Outcome {
    Some(Err(refusal.to_string()))
}

/// All that a client knows of another endpoint, with a key of its own.
fn posing_as(victim: &Own) -> Own {
    let mut poser = own();
    (poser.card, poser.secret) = (victim.card.clone(), victim.secret.clone());
    poser
}

fn shake_untouched(ends: [&Own; 2], secret: &Secret, purpose: Purpose) -> [Outcome; 2] {
    shake(ends.map(|own| (own, secret)), purpose, |_, message| vec![message.to_vec()])
}

#[test]
fn client_that_poses_as_its_server_is_found_out_before_it_is_told_anything() {
    let (client, server) = (own(), own());
    let purpose = Purpose::Path { target: server.id.to_bits(), link: LinkId::TCP, rail: 0 };
    let outcomes = shake_untouched([&client, &posing_as(&server)], &server.secret, purpose);
    assert_eq!(outcomes, [refused(Refusal::Impostor), None]);
}

#[test]
fn nobody_can_show_the_card_of_another() {
    let (client, server, key) = (own(), own(), Secret::new(b"a listener's"));
    let purpose = Purpose::Path { target: server.id.to_bits(), link: LinkId::TCP, rail: 0 };
    let outcomes = shake_untouched([&posing_as(&client), &server], &server.secret, purpose);
    assert_eq!(outcomes[1], refused(Refusal::Impostor));
    let outcomes = shake_untouched([&client, &posing_as(&server)], &key, Purpose::Introduction);
    assert_eq!(outcomes[0], refused(Refusal::Impostor));
}

#[test]
fn caller_with_another_key_gets_only_a_refusal() {
    let (client, server, mut lengths) = (own(), own(), Vec::new());
    let ends = [(&client, &Secret::new(b"a guess")), (&server, &Secret::new(b"the key"))];
    let outcomes = shake(ends, Purpose::Introduction, |_, message| {
        lengths.push(message.len());
        vec![message.to_vec()]
    });
    assert_eq!((outcomes, lengths), ([(); 2].map(|()| refused(Refusal::WrongKey)), vec![88, 40]));
}

#[test]
fn rail_that_cannot_start_is_news_once_until_it_has_worked() {
    let mut contact = Contact::new(*Two::new(false).links[0].address(), 1);
    let target = |rail, port| Target { way: Some(([127, 0, 0, 1], port).into()), link: LinkId::TCP, rail };
    let failures = [target(0, 1), target(0, 2), target(1, 1)];
    assert_eq!(failures.map(|target| contact.failed_to_start(target)), [true, false, true]);
    contact.worked(target(0, 3));
    assert_eq!(failures.map(|target| contact.failed_to_start(target)), [true, false, false]);
}
