//! Two endpoints that connect in one thread, so that a test chooses whose turn it is.

use std::time::{Duration, Instant};

use crate::conformance::Recorder;
use crate::{Links, Options, PathEvent, Transport};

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
