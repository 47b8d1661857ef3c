//! The link on libfabric's software providers, and on the doubles of those that need hardware.

use weftline_gpu_doubles::{Platform, Program, on, wanted};
use weftline_mem::device::{Drivers, Memory, Wishes};
use weftline_testkit::{FABRIC_DOUBLES, libfabric_for};

use super::{Settings, report};
use crate::conformance::{Arrival, CASES, Joined, pattern};
use crate::{
    Direct, Encryption, Exposure, Fetch, Head, InPlaceLink, Link, LinkId, Links, MAX_PAYLOAD, Options,
    PathEvent, Sink, SpanMut,
};

const LEN: usize = 32 << 20;

fn settings(provider: &str) -> Settings {
    let libfabric = libfabric_for(provider).parse().unwrap();
    Settings {
        libfabric,
        provider: Some(provider.into()),
        cache_bytes: 1 << 30,
        may_watch: true,
        expects_gpus: FABRIC_DOUBLES.contains(&provider),
        ..Settings::default()
    }
}

fn join(provider: &str, encryption: Encryption) -> Joined {
    let options = Options {
        ofi: Some(settings(provider)),
        encryption,
        interfaces: vec!["lo".into()],
        ..Options::default()
    };
    Joined::new([0, 1].map(|_| Links::open(&options).unwrap()), LinkId::OFI)
}

fn conforms(provider: &str, encryption: Encryption) {
    for (name, case) in CASES {
        println!("{provider}: {name}");
        case(&mut join(provider, encryption));
    }
}

#[test]
fn tcp_conforms() {
    conforms("tcp", Encryption::On);
}

#[test]
fn udp_conforms() {
    conforms("udp;ofi_rxd", Encryption::On);
}

#[test]
#[ignore = "it needs an RDMA device, which `cargo xtask vm-test` has"]
fn verbs_conforms() {
    conforms("verbs;ofi_rxm", Encryption::On);
}

#[test]
fn each_double_conforms() {
    FABRIC_DOUBLES.into_iter().for_each(|provider| conforms(provider, Encryption::On));
}

#[test]
fn encrypted_path_conforms_in_any_order() {
    conforms("efa-direct", Encryption::Required);
}

/// Exposes `from` on side 0, and starts to fetch it on side 1.
fn start(joined: &mut Joined, from: &[u8], into: &mut [u8]) -> Exposure {
    let ([sender, receiver], mut ticket) = (&mut joined.links, Vec::new());
    // SAFETY: each test ends both before it lets the memory go.
    unsafe {
        let exposure = sender.expose(joined.paths[0], &[from.into()], &mut ticket).unwrap();
        let (first, second) = into.split_at_mut(70_001);
        let fetch = Fetch {
            ticket: &ticket,
            offset: 0,
            total: LEN as u64,
            into: &[first.into(), second.into()],
            token: 7,
        };
        assert_eq!(receiver.fetch(joined.paths[1], fetch), Direct::Started);
        exposure
    }
}

fn has_heard(joined: &Joined, side: usize, is_it: impl Fn(&PathEvent) -> bool) -> bool {
    joined.sinks[side].events.iter().any(|(_, event)| is_it(event))
}

#[test]
fn long_message_is_read_and_its_path_goes_on() {
    for provider in FABRIC_DOUBLES.into_iter().chain(["udp;ofi_rxd"]) {
        let (from, mut into, mut joined) =
            (pattern(1, 2_000_000), vec![0; 2_000_000], join(provider, Encryption::On));
        let exposure = start(&mut joined, &from, &mut into);
        joined.run_until("the fetch", |joined| {
            has_heard(joined, 1, |it| *it == PathEvent::Finished { token: 7, ok: true })
        });
        // The double may have put the end of the lease off.
        (0..3).for_each(|_| _ = joined.step(1));
        joined.links[0].retract(exposure);
        joined.step(0);
        assert!(into == from && !has_heard(&joined, 0, |it| matches!(it, PathEvent::Down(_))), "{provider}");
    }
}

/// Fetches a message that was exposed with this ticket, to its end.
fn fetch(joined: &mut Joined, ticket: &[u8], into: &mut [u8], token: u64) -> bool {
    let fetch = Fetch { ticket, offset: 0, total: into.len() as u64, into: &[into.into()], token };
    // SAFETY: it ends below.
    assert_eq!(unsafe { joined.links[1].fetch(joined.paths[1], fetch) }, Direct::Started);
    let has_ended = |joined: &Joined, ok| has_heard(joined, 1, |it| *it == PathEvent::Finished { token, ok });
    joined.run_until("the fetch", |joined| has_ended(joined, true) || has_ended(joined, false));
    has_ended(joined, true)
}

#[test]
fn lease_that_is_asked_for_ahead_serves_its_own_message_or_is_given_up() {
    for provider in FABRIC_DOUBLES.into_iter().chain(["udp;ofi_rxd"]) {
        let (mut joined, mut into) = (join(provider, Encryption::On), vec![0; 300_000]);
        let messages = Vec::from_iter((0..8).map(|seed| pattern(seed, into.len())));
        let exposed = Vec::from_iter(messages.iter().map(|message| {
            let mut ticket = Vec::new();
            // SAFETY: the messages outlive the links' last call.
            (
                unsafe { joined.links[0].expose(joined.paths[0], &[message[..].into()], &mut ticket) }
                    .unwrap(),
                ticket,
            )
        }));
        joined.links[0].retract(exposed[6].0);
        // In order, out of order, and once before one that has been retracted.
        for (token, place) in (0..).zip([0, 1, 2, 5, 6, 3]) {
            let is_fetched = fetch(&mut joined, &exposed[place].1, &mut into, token);
            assert_eq!((is_fetched, into == messages[place]), (place != 6, place != 6), "{provider} {place}");
        }
        joined.run_until("the end of every lease", |joined| {
            let mut ends = joined.links.iter().map(|links| links.ofi());
            ends.all(|ofi| {
                ofi.paths.iter().all(|(_, path)| path.fetches.is_empty() && path.leases.is_empty())
            })
        });
        let asked = joined.links[1].ofi().leases_asked;
        // One for each fetch, and at least one in vain. How many more is up to the clock.
        assert!((7..=12).contains(&asked), "{provider}: {asked}");
        exposed
            .iter()
            .filter(|(it, _)| it.id != exposed[6].0.id)
            .for_each(|(it, _)| joined.links[0].retract(*it));
        joined.step(0);
        assert!(!has_heard(&joined, 0, |it| matches!(it, PathEvent::Down(_))), "{provider}");
    }
}

#[test]
fn frames_keep_their_order_however_they_are_taken() {
    for provider in FABRIC_DOUBLES.into_iter().chain(["tcp"]) {
        let (mut joined, mut sent, mut taken_at_once) = (join(provider, Encryption::On), Vec::new(), 0);
        for number in 0..2000_u64 {
            // Every 50th is cut across packets, and every 7th has no words.
            let len = if number % 50 == 49 { MAX_PAYLOAD } else { number as usize % 40 };
            let (words, payload) =
                (vec![number; (number % 7).min(2) as usize], pattern(number as usize, len));
            let head = Head { code: 7, words: &words };
            while !joined.links[0].send(joined.paths[0], head, payload[..].into(), false) {
                (0..2).for_each(|side| _ = joined.step(side));
            }
            sent.push((words, payload));
            // Every third is followed by another, in a burst.
            if number % 3 != 0 {
                joined.step(0);
                let (links, sink) = (&mut joined.links[1], &mut joined.sinks[1]);
                links.await_packet(100);
                let taken = links.take_any_packet(|_, path, head, payload| {
                    (number % 11 != 0).then(|| sink.frame(path, head, payload))
                });
                taken_at_once += usize::from(taken.is_some());
                joined.run_until("the frames", |joined| joined.sinks[1].arrivals.len() == sent.len());
            }
        }
        joined.run_until("the last", |joined| joined.sinks[1].arrivals.len() == sent.len());
        let frames = joined.sinks[1].arrivals.drain(..).map(|arrival| match arrival {
            Arrival::Frame { words, payload, .. } => (words, payload),
            _ => panic!("bulk"),
        });
        assert!(frames.eq(sent), "{provider}");
        assert!(taken_at_once > 100, "{provider}: {taken_at_once}");
    }
}

#[test]
fn memory_that_is_taken_back_in_mid_read_is_not_touched_again() {
    for is_senders in [true, false] {
        let (from, into) = (vec![1_u8; LEN].leak(), vec![0; LEN].leak());
        let mut joined = join("efa", Encryption::On);
        let exposure = start(&mut joined, from, into);
        // SAFETY: the provider writes only inside this thread's calls.
        joined.run_until("the first bytes", |_| unsafe { into.as_ptr().add(70_001).read_volatile() } == 1);
        if is_senders {
            joined.links[0].retract(exposure);
            from.fill(2);
        } else {
            joined.links[1].close(joined.paths[1]);
            into.fill(0);
        }
        let other = usize::from(is_senders);
        joined
            .run_until("the news", |joined| has_heard(joined, other, |it| matches!(it, PathEvent::Down(_))));
        assert!(!has_heard(&joined, 1, |it| matches!(it, PathEvent::Finished { ok: true, .. })));
        assert!(if is_senders { !into.contains(&2) } else { !into.contains(&1) });
    }
}

#[test]
fn gpu_memory_is_read_into_gpu_memory() {
    on(&[Platform::Cuda], || {
        let (program, len) = (Program::start(), 2 << 20);
        let drivers = Drivers::get(Wishes { cuda: wanted("WEFTLINE_CUDA"), ..Wishes::default() });
        for provider in FABRIC_DOUBLES {
            let [from, into] = [0; 2].map(|_| {
                let start = program.reserve(len);
                program.map(start, len, false);
                // SAFETY: nothing is copied through it.
                unsafe { Memory::new(drivers, [(start, len)], None) }.unwrap().unwrap().as_block().unwrap()
            });
            program.write(from.start, &pattern(3, len));
            let (mut joined, mut ticket) = (join(provider, Encryption::On), Vec::new());
            let [sender, receiver] =
                joined.links.each_mut().map(|links| links.for_gpus(LinkId::OFI).unwrap());
            // SAFETY: the memory is never freed, and the link does not follow the span.
            unsafe {
                sender.expose(joined.paths[0], &from, &mut ticket).unwrap();
                let parts = [SpanMut::from_raw(into.start as *mut u8, len)];
                let fetch = Fetch { ticket: &ticket, offset: 0, total: len as u64, into: &parts, token: 7 };
                assert_eq!(receiver.fetch(joined.paths[1], &into, fetch), Direct::Started);
            }
            joined.run_until("the fetch", |joined| {
                has_heard(joined, 1, |it| matches!(it, PathEvent::Finished { .. }))
            });
            assert!(program.read(into.start, len) == pattern(3, len), "{provider}");
        }
    });
}

#[test]
fn without_its_hardware_the_link_is_there_only_when_asked_for() {
    assert_eq!(report(&Settings::default()).unwrap_err().reason, "no EFA or Slingshot device");
    assert!(report(&settings("tcp")).unwrap().provider.starts_with("tcp"));
    assert_eq!(report(&settings("efa-direct")).unwrap().provider, "efa-direct");
    for absent in ["weftline", "nonesuch"] {
        assert!(report(&settings(absent)).unwrap_err().reason.contains(&format!("no provider {absent:?}")));
    }
}
