//! One engine, whose peers' frames are written by hand.

use std::time::Instant;

use weftline_link::{
    Access, Address, Chunk, Direct, Head, Limits, Link, LinkId, PathEvent, PathId, PathInfo, PeerSink, Sink,
    Span, SpanMut, Transport,
};

use crate::frame::Frame;
use crate::*;

/// Links that take everything, with a network card that never finishes.
struct Links;

impl Link for Links {
    fn send(&mut self, _: PathId, _: Head<'_>, _: Span<'_>, _: bool) -> bool {
        true
    }

    fn bulk_room(&mut self, _: PathId) -> usize {
        usize::MAX
    }

    fn send_bulk(&mut self, _: PathId, _: Chunk, _: &[Span<'_>], _: bool) {}

    fn limits(&mut self, _: PathId) -> Limits {
        Limits { eager_bytes: 4000, push_bytes: 0, ..Limits::default() }
    }

    unsafe fn access(&mut self, _: PathId, _: u64, _: u64, _: Access<'_>, _: u64) -> Direct {
        Direct::Started
    }

    fn close(&mut self, _: PathId) {}
}

impl Transport for Links {
    fn reach(&mut self, _: &Address) {}

    fn forget(&mut self, _: &Address) -> String {
        String::new()
    }
}

const LABEL: Label = Label { context: 0, tag: 0, data: None };

fn engine() -> Engine {
    Engine::new(Settings { eager_budget: 64 << 10, peer_timeout: None, close_timeout: None })
}

fn deliver(engine: &mut Engine, path: PathId, frame: Frame, payload: &[u8]) {
    engine.frame(path, frame.encode().head(), payload.into());
    engine.pump(&mut Links);
}

fn meet(engine: &mut Engine, index: u8) -> (Peer, PathId) {
    let (address, path) =
        (Address::new([index; 16], [0; 6], 0, &[]), PathId::new(LinkId::VERBS, index.into()));
    engine.introduce(path, weftline_link::Destination::first(address));
    engine.event(
        path,
        PathEvent::Up(PathInfo {
            durable: false,
            latency_ns: 0,
            route: String::new(),
            protection: weftline_link::Protection::Local,
        }),
    );
    deliver(engine, path, Frame::Ack { received: 0, eager_limit: 64 << 10, notifications: 0 }, &[]);
    (engine.peer(&address), path)
}

fn completions(engine: &mut Engine) -> Vec<(Kind, Option<Fault>)> {
    std::iter::from_fn(|| engine.next_completion(Lane::Owned)).map(|done| (done.kind, done.fault)).collect()
}

#[test]
fn peer_that_answers_an_access_in_a_cards_hands_fails() {
    let mut engine = engine();
    let (peer, path) = meet(&mut engine, 0);
    engine.event(path, PathEvent::Shared(1));
    let report = Report::new(Lane::Owned, 0);
    let options = AccessOptions { key: 1, level: Level::Delivered, inject: false, fence: false, report };
    let posted =
        engine.access(&mut Links, peer, Request::Put(vec![0; 8].into(), None), Place::At(0), options);
    let Ok(Posted::Pending(op)) = posted else { panic!("{posted:?}") };
    deliver(&mut engine, path, Frame::Done { id: op.serial, outcome: Ok(()) }, &[]);
    assert_eq!(completions(&mut engine), [(Kind::Put, Some(Fault::PeerFailed))]);
}

#[test]
fn abandoned_buffer_for_many_lets_go_of_each_message_that_was_filling_it() {
    let (mut bytes, mut engine) = (vec![0u8; 1000], engine());
    let paths = [0, 1, 2].map(|index| meet(&mut engine, index).1);
    // SAFETY: the vector outlives the engine, and nothing else touches it.
    let room = Room::Many(unsafe { SpanMut::from_raw(bytes.as_mut_ptr(), bytes.len()) }.into(), 1);
    let (any, report) = (Pattern::new(None, 0, 0), Report::new(Lane::Owned, 0));
    let request = engine.receive(&mut Links, 0, any, room, report).unwrap();
    let eager = Frame::Eager { label: LABEL, len: 16, id: 0, level: Level::Buffered };
    deliver(&mut engine, paths[0], Frame::Header { label: LABEL, len: 100, id: 7, pushed: 0 }, &[]);
    deliver(&mut engine, paths[1], eager, &[1; 8]);
    deliver(&mut engine, paths[2], eager, &[1; 8]);
    deliver(&mut engine, paths[2], Frame::More, &[1; 8]);
    assert_eq!(engine.requests()[request].many_room().unwrap().filling.len(), 2);

    let op = engine.requests()[request].id();
    engine.abandon(&mut Links, op);
    assert_eq!(completions(&mut engine), [(Kind::Receive, None), (Kind::Release, Some(Fault::Cancelled))]);
    deliver(&mut engine, paths[1], Frame::More, &[1; 8]);
    assert_eq!(engine.depths(), [0, 2, 0]);
}

#[test]
fn channel_that_ends_moves_no_other_timer_and_leaves_none_behind() {
    let mut engine = engine();
    let peers = [0, 1, 2].map(|index| {
        let (peer, path) = meet(&mut engine, index);
        deliver(&mut engine, path, Frame::Short(LABEL), &[]);
        peer
    });
    engine.give_up(&mut Links, peers[0], "");
    let now = Instant::now();
    let due = engine.tick(now).expect("two acknowledgements are owed");
    assert!(engine.common.timed.is_empty(), "the next tick would look at them again");
    engine.give_up(&mut Links, peers[2], "");
    assert_eq!(Vec::from_iter(&engine.common.deadlines), [&(due, peers[1])]);
    assert_eq!([engine.tick(now), engine.tick(due)], [Some(due), None]);
}

#[test]
fn peer_that_vanishes_during_a_close_fails_it_only_if_a_message_is_unconfirmed() {
    for has_sent in [false, true] {
        let mut engine = engine();
        let (peer, path) = meet(&mut engine, 0);
        // It never confirms our answer.
        deliver(&mut engine, path, Frame::AskCredit { cost: 1000 }, &[]);
        assert!(!has_sent || engine.send_now(&mut Links, peer, LABEL, Span::EMPTY));
        engine.begin_closing(&mut Links);
        engine.lost(&Address::new([0; 16], [0; 6], 0, &[]), "its process ended".into());
        engine.pump(&mut Links);
        assert_eq!(engine.ending(peer).unwrap().orderly, !has_sent);
    }
}
