//! Ordering after the program's stream, and giving up while waiting for one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use weftline::raw::{Bytes, Location, Post, Posted};
use weftline::rpc::{Client, Server};
use weftline::stream::{Listener, Stream};
use weftline::{Buffer, Config, Error, Fault, Header, SharedEndpoint, Wait};
use weftline_gpu_doubles::{Gate, Platform, Program, eventually, on, pattern};
use weftline_testkit::PATIENCE;

use crate::{MIB, Side, between, raw, raw_mut, stream, vendor};

/// Opens the gate once this side has had time to fall asleep.
fn open_later(gate: Gate) {
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(30));
        gate.open();
    });
}

fn shared_endpoints() -> [SharedEndpoint; 2] {
    let mut config = Config::from_env().unwrap();
    config.interfaces = vec!["lo".into()];
    [(); 2].map(|()| SharedEndpoint::with_config(config.clone()).unwrap())
}

#[test]
fn send_waits_for_its_producer_and_holds_no_other_message_up() {
    between(&Platform::ALL, &["shm", "tcp"], |side| {
        for len in [8, 2 * MIB] {
            let (mut buffer, produced) = (side.upload(&pattern(1, len)), side.upload(&pattern(2, len)));
            let operation = if side.is_first {
                let (producer, gate) = side.program.gated_stream();
                side.program.copy(buffer.as_ptr().addr(), produced.as_ptr().addr(), len, producer);
                buffer.set_stream(Some(stream(producer)));
                let send = side.endpoint.start_send(side.peer, 1, buffer);
                (0..3).for_each(|_| side.meet());
                assert!(side.endpoint.test(send).unwrap().is_none());
                open_later(gate);
                send
            } else {
                let receive = side.endpoint.start_recv(1, buffer);
                (0..3).for_each(|_| side.meet());
                receive
            };
            let finished = side.endpoint.wait(operation).unwrap();
            finished.result.unwrap();
            assert!(side.holds(&finished.buffer.into_device().unwrap(), 2));
        }
    });
}

#[test]
fn receiver_on_this_host_sees_for_itself_when_the_producer_ends() {
    between(&[Platform::Cuda], &["shm"], |side| {
        let (mut buffer, produced) = (side.upload(&pattern(1, MIB)), side.upload(&pattern(2, MIB)));
        if side.is_first {
            let (producer, gate) = side.program.gated_stream();
            side.program.copy(buffer.as_ptr().addr(), produced.as_ptr().addr(), MIB, producer);
            buffer.set_stream(Some(stream(producer)));
            let send = side.endpoint.start_send(side.peer, 1, buffer);
            side.meet();
            gate.open();
            side.endpoint.wait(send).unwrap().result.unwrap();
            return;
        }
        // The ticket comes while the gate is shut.
        let receive = side.endpoint.start_recv(1, buffer);
        eventually(|| {
            assert!(side.endpoint.test(receive).unwrap().is_none());
            (side.endpoint.device_counters().direct_bytes > 0).then_some(())
        });
        side.meet();
        let finished = side.endpoint.wait(receive).unwrap();
        finished.result.unwrap();
        assert!(side.holds(&finished.buffer.into_device().unwrap(), 2));
    });
}

#[test]
fn receive_that_waits_for_the_senders_stream_can_be_given_up() {
    on(&[Platform::Cuda], || {
        let (program, [ours, theirs]) = (Program::start(), shared_endpoints());
        for gives_up in [false, true] {
            let [mut from, to, next] =
                [(); 3].map(|()| ours.gpu(vendor(), 0).unwrap().allocate(MIB).unwrap());
            let ((producer, gate), before) = (program.gated_stream(), theirs.device_counters().direct_bytes);
            program.copy(from.as_ptr().addr(), program.upload(&pattern(1, MIB)), MIB, producer);
            from.set_stream(Some(stream(producer)));
            let (send, mut receive) = (ours.send(ours.peer(&theirs.address()), 1, from), theirs.recv(1, to));
            eventually(|| (theirs.device_counters().direct_bytes > before).then_some(()));
            let mut untouched = None;
            if gives_up {
                untouched = Some(receive.abandon().buffer);
                receive = theirs.recv(1, next);
            }
            gate.open();
            let bytes =
                |buffer: Buffer| program.read(buffer.into_device().as_ref().unwrap().as_ptr().addr(), MIB);
            assert!(bytes(receive.wait().buffer) == pattern(1, MIB) && send.wait().result.is_ok());
            assert!(untouched.map(bytes).is_none_or(|bytes| bytes == [0; MIB]));
        }
    });
}

#[test]
fn receive_waits_for_the_consumer_of_the_old_bytes() {
    between(&Platform::ALL, &["shm", "tcp"], |side| {
        for (len, from_gpu) in [(8, true), (12_000, false), (2 * MIB, true), (2 * MIB, false)] {
            let (mut buffer, consumed) = (side.upload(&pattern(1, len)), side.upload(&pattern(2, len)));
            if side.is_first {
                side.meet();
                let send = match from_gpu {
                    true => side.endpoint.start_send(side.peer, 1, consumed),
                    false => side.endpoint.start_send(side.peer, 1, pattern(2, len)),
                };
                side.meet();
                side.endpoint.wait(send).unwrap().result.unwrap();
                continue;
            }
            let (consumer, gate) = side.program.gated_stream();
            side.program.copy(consumed.as_ptr().addr(), buffer.as_ptr().addr(), len, consumer);
            buffer.set_stream(Some(stream(consumer)));
            let receive = side.endpoint.start_recv(1, buffer);
            (0..2).for_each(|_| side.meet());
            assert!(side.endpoint.test(receive).unwrap().is_none());
            open_later(gate);
            let finished = side.endpoint.wait(receive).unwrap();
            finished.result.unwrap();
            assert!(side.holds(&finished.buffer.into_device().unwrap(), 2) && side.holds(&consumed, 1));
        }
    });
}

#[test]
fn body_of_a_call_waits_for_the_consumer_of_the_old_bytes() {
    on(&Platform::VENDORS, || {
        let (program, [ours, theirs]) = (Program::start(), shared_endpoints());
        let (server, client) =
            (Server::new(&ours, 1).unwrap(), Client::new(&theirs, theirs.peer(&ours.address()), 1));
        for (len, from_gpu) in [(8, false), (8, true), (MIB, false), (MIB, true)] {
            let [mut buffer, consumed, body] = [1, 2, 3].map(|seed| {
                let mut buffer = ours.gpu(vendor(), 0).unwrap().allocate(len).unwrap();
                buffer.write(0, &pattern(seed, len)).map(|()| buffer).unwrap()
            });
            let call =
                if from_gpu { client.start_call(&[], body) } else { client.start_call(&[], pattern(3, len)) };
            let mut request = server.recv_for(Some(PATIENCE)).unwrap();
            let (consumer, gate) = program.gated_stream();
            let [start, copy] = [&buffer, &consumed].map(|it| it.as_ptr().addr());
            program.copy(copy, start, len, consumer);
            buffer.set_stream(Some(stream(consumer)));
            open_later(gate);
            let finished = request.recv_body(buffer).wait();
            program.finish(consumer);
            finished.result.unwrap();
            assert!(
                program.read(start, len) == pattern(3, len) && program.read(copy, len) == pattern(1, len)
            );
            request.reply(&[]).unwrap();
            call.wait().unwrap();
        }
    });
}

#[test]
fn byte_stream_waits_for_the_producer_and_loses_nothing_to_bad_memory() {
    on(&Platform::ALL, || {
        let (program, (writer, reader), len) = (Program::start(), byte_streams(), MIB + 3);
        let [from, to, produced] = [1, 2, 3].map(|seed| program.upload(&pattern(seed, len)));
        let (producer, gate) = program.gated_stream();
        program.copy(from, produced, len, producer);
        open_later(gate);
        let (mut done, patience) = (0, Some(PATIENCE));
        while done < len {
            let bytes = raw(from + done, len - done).after(stream(producer));
            let end = done + writer.write_device(bytes, patience).unwrap();
            assert!(matches!(reader.read_device(raw_mut(8, 8), patience), Err(Error::Device(_))));
            while done < end {
                done += reader.read_device(raw_mut(to + done, len - done), patience).unwrap();
            }
        }
        writer.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(reader.read_device(raw_mut(to, len), patience).unwrap(), 0);
        assert!(program.read(to, len) == pattern(3, len));
    });
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// Polls again only when woken, and opens the gate once a poll is pending.
fn poll_past(gate: &Gate, mut poll: impl FnMut(&mut Context<'_>) -> Poll<weftline::Result<usize>>) -> usize {
    let woken = Arc::new(Woken::default());
    let waker = Waker::from(woken.clone());
    assert!(poll(&mut Context::from_waker(&waker)).is_pending());
    gate.open();
    loop {
        eventually(|| woken.0.swap(false, Relaxed).then_some(()));
        if let Poll::Ready(len) = poll(&mut Context::from_waker(&waker)) {
            return len.unwrap();
        }
    }
}

fn byte_streams() -> (Stream, Stream) {
    let [ours, theirs] = shared_endpoints();
    let listener = Listener::new(&ours, 1).unwrap();
    let writer = Stream::open(&theirs, theirs.peer(&ours.address()), 1).unwrap();
    (writer, listener.accept().unwrap())
}

#[test]
fn byte_stream_times_out_or_is_pending_while_the_gpu_is_busy() {
    on(&Platform::VENDORS, || {
        let (program, (writer, reader), len) = (Program::start(), byte_streams(), 1000);
        let [from, to, produced, consumed] = [1, 2, 3, 4].map(|seed| program.upload(&pattern(seed, len)));
        let timeouts = [Duration::ZERO, Duration::from_millis(5)].map(Some);

        let (producer, gate) = program.gated_stream();
        program.copy(from, produced, len, producer);
        let bytes = raw(from, len).after(stream(producer));
        for timeout in timeouts {
            assert!(matches!(writer.write_device(bytes, timeout), Err(Error::TimedOut)));
        }
        assert_eq!(poll_past(&gate, |context| writer.poll_write_device(context, bytes)), len);
        writer.flush_for(Some(PATIENCE)).unwrap();

        let (consumer, gate) = program.gated_stream();
        program.copy(consumed, to, len, consumer);
        let room = || raw_mut(to, len).after(stream(consumer));
        for timeout in timeouts {
            assert!(matches!(reader.read_device(room(), timeout), Err(Error::TimedOut)));
        }
        assert_eq!(poll_past(&gate, |context| reader.poll_read_device(context, room())), len);
        assert!(program.read(to, len) == pattern(3, len) && program.read(consumed, len) == pattern(2, len));
    });
}

#[test]
fn readiness_ignores_work_that_is_queued_later() {
    on(&Platform::VENDORS, || {
        let (program, (writer, _reader)) = (Program::start(), byte_streams());
        let (start, (busy, first)) = (program.allocate(8), program.gated_stream());
        let mut ready = writer.device_ready(raw(start, 8).after(stream(busy)));
        let later = program.hold_up(busy);
        assert!(ready.wait_for(Duration::from_millis(5)).is_none());
        first.open();
        ready.wait_for(PATIENCE).unwrap().unwrap();
        later.open();
    });
}

#[test]
fn receive_that_times_out_touches_nothing_and_its_message_waits() {
    between(&[Platform::Cuda], &["shm", "tcp"], |side| {
        for len in [8, MIB] {
            let (untouched, mut next) = (side.upload(&pattern(1, len)), side.upload(&pattern(2, len)));
            if side.is_first {
                side.endpoint.send_device(side.peer, 1, &untouched).unwrap();
                continue;
            }
            let (busy, gate) = side.program.gated_stream();
            side.endpoint.probe(1).unwrap();
            side.endpoint.set_timeout(Some(Duration::from_millis(10)));
            let outcome =
                side.endpoint.recv_device(1, raw_mut(next.as_ptr().addr(), len).after(stream(busy)));
            assert!(matches!(outcome, Err(Error::TimedOut)), "{outcome:?}");
            side.endpoint.set_timeout(Some(PATIENCE));
            gate.open();
            side.program.finish(busy);
            side.endpoint.probe(1).unwrap();
            assert!(side.holds(&next, 2));
            side.endpoint.recv_device(1, &mut next).unwrap();
            assert!(side.holds(&next, 1));
        }
    });
}

fn post_send(side: &mut Side, start: usize, len: usize, mut post: Post) -> Result<Posted, Fault> {
    post.location = Location::Device;
    // SAFETY: the tests keep the memory until the send has completed or been abandoned.
    unsafe { side.endpoint.raw().send(side.peer, Header::tag(1), &[Bytes::new(start as _, len)], post) }
}

#[test]
fn send_that_is_abandoned_during_a_fetch_is_never_received() {
    between(&[Platform::Cuda], &["shm"], |side| {
        let (mut buffer, mut outcomes) = (side.upload(&pattern(1, MIB)), [0; 2]);
        for round in 0..40 {
            side.meet();
            if side.is_first {
                let Ok(Posted::Pending(send)) = post_send(side, buffer.as_ptr().addr(), MIB, Post::new(0))
                else {
                    panic!()
                };
                // The double's copy reads its source 200 µs after it was queued.
                let start = std::time::Instant::now();
                eventually(|| {
                    (side.endpoint.raw().progress() || start.elapsed().as_micros() > round * 10).then_some(())
                });
                side.endpoint.raw().abandon(send);
                side.endpoint.raw().take().unwrap();
                buffer.write(0, &[0; 64]).unwrap();
                side.meet();
                buffer.write(0, &pattern(1, 64)).unwrap();
                continue;
            }
            let receive = side.endpoint.start_recv(1, side.gpu.allocate(MIB).unwrap());
            side.meet();
            side.endpoint.cancel(receive);
            let finished = side.endpoint.wait(receive).unwrap();
            outcomes[usize::from(finished.result.is_ok())] += 1;
            assert!(finished.result.is_err() || side.holds(&finished.buffer.into_device().unwrap(), 1));
        }
        assert!(side.is_first || outcomes[0] > 0, "no send was abandoned in time");
    });
}

#[test]
fn injecting_cannot_wait_for_a_stream() {
    between(&[Platform::Cuda], &["shm"], |side| {
        let (buffer, mut post) = (side.upload(b"injected"), Post::new(0));
        let (busy, gate) = side.program.gated_stream();
        (post.inject, post.after) = (true, Some(stream(busy)));
        assert_eq!(post_send(side, buffer.as_ptr().addr(), 8, post), Err(Fault::Invalid));
        gate.open();
        side.program.finish(busy);
        assert_eq!(post_send(side, buffer.as_ptr().addr(), 8, post), Ok(Posted::Done));
        drop(buffer);
        assert_eq!(side.endpoint.recv_vec(1, 8).unwrap().1, b"injected");
    });
}
