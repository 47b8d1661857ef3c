//! Two endpoints that connect in one thread, so that a test chooses whose turn it is.

use std::time::{Duration, Instant};

use crate::{
    Address, Chunk, Flow, Head, Links, Options, PathEvent, PathId, PeerSink, Sink, Span, SpanMut, Transport,
};

const PEER_TIMEOUT: Duration = Duration::from_millis(30);

#[derive(Debug, Default, PartialEq)]
struct News {
    ups: usize,
    downs: usize,
    alive: bool,
}

impl Sink for News {
    fn frame(&mut self, _: PathId, _: Head<'_>, _: Span<'_>) -> Flow {
        Flow::Continue
    }

    fn bulk(&mut self, _: PathId, _: Chunk, _: Span<'_>) -> Flow {
        Flow::Continue
    }

    fn land(
        &mut self,
        _: PathId,
        _: Chunk,
        _: usize,
        _: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Flow> {
        None
    }

    fn event(&mut self, _: PathId, event: PathEvent) {
        self.ups += usize::from(matches!(event, PathEvent::Up(_)));
        self.downs += usize::from(matches!(event, PathEvent::Down(_)));
    }
}

impl PeerSink for News {
    fn introduce(&mut self, _: PathId, _: &Address, _: u8) {}

    fn alive(&mut self, _: &Address) {
        self.alive = true;
    }

    fn knows(&self, _: PathId) -> bool {
        self.ups > 0
    }

    fn lost(&mut self, _: &Address, reason: String) {
        panic!("the peer was lost: {reason}");
    }
}

struct Two {
    links: [Links; 2],
    news: [News; 2],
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
        while two.news.iter().any(|news| news.ups == 0) {
            (0..2).for_each(|side| two.step(side));
        }
        (0..24).for_each(|step| two.step(step % 2));
        let paths = two.news.each_ref().map(|news| (news.ups, news.downs));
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
        while two.news[0].ups == 0 && !two.news[0].alive {
            std::thread::sleep(PEER_TIMEOUT / 10);
            two.step(0);
        }
    }
}
