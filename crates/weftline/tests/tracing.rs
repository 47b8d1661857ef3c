//! What tools hear of an endpoint's calls and work.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weftline::raw::{Bytes, Post};
use weftline::trace::{self, Arg, Domain, Op, Ops, Phase, Record};
use weftline::{Config, Endpoint, Filter, Peer, Remote, Rights};

/// The switches are the whole process's.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

struct Pair {
    alice: Endpoint,
    bob: Endpoint,
    to_bob: Peer,
}

fn connected(link: &str) -> Pair {
    let open = || {
        let mut config = Config::default();
        config.links = Some(vec![link.into()]);
        config.interfaces = vec!["lo".into()];
        Endpoint::with_config(config).unwrap()
    };
    let (mut alice, mut bob) = (open(), open());
    let to_bob = alice.peer(&bob.address());
    alice.send(to_bob, 0, b"").unwrap();
    bob.recv(0, &mut []).unwrap();
    Pair { alice, bob, to_bob }
}

/// The records that `work` makes.
fn records(work: impl FnOnce()) -> Vec<Record<'static>> {
    let all = Arc::new(Mutex::new(Vec::new()));
    let kept = all.clone();
    let tool = trace::collect(Ops::ALL, move |batch| {
        kept.lock()
            .unwrap()
            .extend(batch.records.iter().map(|record| record.with_text(record.text.to_vec().leak())));
    });
    work();
    drop(tool);
    std::mem::take(&mut all.lock().unwrap())
}

fn of<'a>(records: &'a [Record<'static>], op: Op) -> Vec<&'a Record<'static>> {
    records.iter().filter(|record| record.op == op).collect()
}

#[test]
fn each_message_is_sent_and_received_once_under_one_name() {
    let _alone = ONE_AT_A_TIME.lock();
    for link in ["shm", "tcp", "udp"] {
        let Pair { mut alice, mut bob, to_bob } = connected(link);
        let sizes = [8, 8, 8, 3000, 40_000, 3 << 20];
        let found = records(|| {
            for (tag, len) in (0..).step_by(3).zip(sizes) {
                let (bytes, mut room) = (vec![7; len], vec![0; len]);
                // Expected; unexpected; and taken by a call that blocks.
                // SAFETY: the room outlives the wait below.
                let _ = unsafe {
                    bob.raw().recv(tag.into(), &[Bytes::new(room.as_mut_ptr(), len)], Post::new(0))
                };
                alice.send(to_bob, tag, &bytes).unwrap();
                assert_eq!(bob.raw().wait(None).unwrap().len, len);
                let send = alice.start_send(to_bob, tag + 1, bytes.clone());
                bob.probe(tag + 1).unwrap();
                bob.recv_vec(tag + 1, len).unwrap();
                alice.wait(send).unwrap().result.unwrap();
                let send = alice.start_send(to_bob, tag + 2, bytes);
                bob.recv(tag + 2, &mut room).unwrap();
                alice.wait(send).unwrap().result.unwrap();
            }
        });
        let (mut sent, mut received) = (of(&found, Op::Sent), of(&found, Op::Received));
        for half in [&mut sent, &mut received] {
            half.sort_by_key(|record| record.get(Arg::Tag));
            assert_eq!(half.len(), 3 * sizes.len(), "{link}");
        }
        for (index, (sent, received)) in (0..).zip(sent.iter().zip(received)) {
            for record in [sent, received] {
                let values = [Arg::Tag, Arg::Number, Arg::Bytes].map(|arg| record.get(arg).unwrap());
                assert_eq!(values, [index, index + 1, sizes[index as usize / 3] as u64], "{record}");
                assert_eq!(Arg::LINKS[record.get(Arg::Link).unwrap() as usize], link);
                let calls = found.iter().filter(|call| call.op.domain() == Domain::Api);
                let cause = calls.clone().find(|call| call.correlation == record.correlation).unwrap();
                assert_eq!(cause.get(Arg::Tag), Some(index), "{cause} set off {record}");
            }
            assert_eq!([sent.values[1], sent.values[0]], received.values[..2]);
        }
        let waited: BTreeSet<_> =
            of(&found, Op::Unexpected).iter().map(|it| it.get(Arg::Tag).unwrap()).collect();
        assert!(
            (0..6).all(|round| waited.contains(&(3 * round + 1)) && !waited.contains(&(3 * round))),
            "{waited:?}"
        );
        let longest = |op| of(&found, op).iter().filter(|it| it.get(Arg::Bytes) == Some(3 << 20)).count();
        assert_eq!([Op::Rendezvous, Op::Transfer].map(longest), [3, 3], "{link}");
        assert!(of(&found, Op::Copy).iter().map(|it| it.get(Arg::Bytes).unwrap()).sum::<u64>() >= 9 << 20);
    }
}

#[test]
fn receive_that_names_its_sender_and_tag_records_each_messages_own_number_and_length() {
    let _alone = ONE_AT_A_TIME.lock();
    let Pair { mut alice, mut bob, to_bob } = connected("shm");
    let filter = weftline::Filter::tag(5).peer(bob.peer(&alice.address()));
    let len_of = |number: u64| [8, 8, 8, 100, 0, 3000][number as usize % 6];
    let found = records(|| {
        for number in 1..=300 {
            alice.send(to_bob, 5, &vec![7; len_of(number)]).unwrap();
            bob.recv(filter, &mut [0; 3000]).unwrap();
        }
    });
    for op in [Op::Sent, Op::Received] {
        let values = |record: &Record<'_>| [Arg::Number, Arg::Bytes].map(|arg| record.get(arg).unwrap());
        let mut all = Vec::from_iter(of(&found, op).into_iter().map(values));
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter((1..=300).map(|number| [number, len_of(number) as u64])), "{op:?}");
    }
}

#[test]
fn accesses_and_queue_depths_are_recorded() {
    let _alone = ONE_AT_A_TIME.lock();
    let Pair { mut alice, mut bob, to_bob } = connected("shm");
    let found = records(|| {
        let region = bob.register(vec![0; 64], Rights::ALL).unwrap();
        let there = Remote::new(to_bob, region.key());
        alice.put(there, b"bytes").unwrap();
        alice.get(there.at(60), &mut [0; 8]).unwrap_err();
        alice.fetch_add(there.at(8), 1u32).unwrap();
        (1..=5).for_each(|tag| alice.send(to_bob, tag, b"").unwrap());
        bob.probe(5).unwrap();
        (6..=8).for_each(|tag| _ = bob.start_recv(tag, vec![0]));
        bob.progress();
    });
    let ending =
        |it: &&Record<'_>| format!("{} {}", trace::printable(it.text), Arg::Error.value(it.values[5]));
    let mut accesses: Vec<_> = of(&found, Op::Access).iter().map(ending).collect();
    accesses.sort();
    assert_eq!(accesses, ["atomic none", "get out_of_bounds", "put none"]);
    assert!(of(&found, Op::Queues).iter().any(|sample| sample.values[1..4] == [3, 5, 0]));
    assert_eq!(
        [Op::Register, Op::Put, Op::Get, Op::Atomic, Op::Revoke].map(|op| of(&found, op).len()),
        [1; 5]
    );
}

#[test]
fn a_shared_endpoint_records_its_waits_and_only_the_polls_that_find_something() {
    use weftline::Wait;
    let _alone = ONE_AT_A_TIME.lock();
    let Pair { mut alice, mut bob, to_bob } = connected("shm");
    let (start_ns, mut polls) = (trace::now_ns(), 0);
    let found = records(|| {
        bob.start_recv(1, vec![0]);
        assert!(bob.test_any().is_none());
        alice.send(to_bob, 1, b"a").unwrap();
        while bob.test_any().is_none() {
            polls += 1;
        }
        let bob = weftline::SharedEndpoint::new(bob).unwrap();
        assert!(bob.recv(2, vec![0]).wait_for(Duration::from_millis(1)).is_none());
    });
    let ([poll], [wait]) = (&of(&found, Op::Poll)[..], &of(&found, Op::Wait)[..]) else {
        panic!("{found:?}")
    };
    assert!(start_ns < poll.begin_ns && poll.end_ns < wait.begin_ns, "{poll:?} after {polls} others");
    assert_eq!(Arg::Error.value(wait.values[1]).to_string(), "timed_out");
}

#[test]
fn callbacks_give_the_arguments_on_entry_and_the_outcome_on_exit() {
    let _alone = ONE_AT_A_TIME.lock();
    let Pair { mut alice, mut bob, to_bob } = connected("shm");
    let (sender, lines) = std::sync::mpsc::channel();
    let tool = trace::subscribe(Op::Send, move |phase: Phase, call| {
        let line = call.to_string();
        sender.send(format!("{phase:?} {} {}", call.op.name(), line.split_once(", ").unwrap().1)).unwrap();
    });
    alice.send(to_bob, 7, b"hello").unwrap();
    tool.select(Op::Recv);
    alice.send(to_bob, 8, b"unheard").unwrap();
    bob.recv(Filter::ANY, &mut [0; 16]).unwrap();
    bob.set_timeout(Some(Duration::from_millis(1)));
    bob.recv(Filter::ANY.space(1), &mut []).unwrap_err();
    drop(tool);
    alice.send(to_bob, 9, b"unheard").unwrap();
    assert_eq!(
        Vec::from_iter(lines),
        [
            "Enter send peer=0, tag=7, bytes=5, error=none)",
            "Exit send peer=0, tag=7, bytes=5, error=none)",
            "Enter recv peer=any, tag=0, mask=0x0, bytes=16, error=none)",
            "Exit recv peer=0, tag=7, mask=0x0, bytes=5, error=none)",
            "Enter recv peer=any, tag=0, mask=0x0, bytes=0, error=none)",
            "Exit recv peer=any, tag=0, mask=0x0, bytes=0, error=timed_out)",
        ]
    );
}
