//! Short messages through each Rust API, between endpoints of one thread, for callgrind to count.
//!
//! Usage: `rust_loops blocking|posted|raw|futures SITUATION`. `situation.h` has the same numbers and names.

use std::hint::black_box;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use weftline::raw::{Bytes, Post, Posted};
use weftline::{Endpoint, Filter, Finished, Peer, Pending, SharedEndpoint};

const ROUNDS: usize = 6;
const MESSAGES: i64 = 4096;
const PASSED_OVER: u64 = 100;
const CROWD: usize = 64;
const TAG: u64 = 1;
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(20));

/// One way to move a message.
trait Api: Default {
    type End;

    fn end(endpoint: Endpoint) -> Self::End;

    /// Posts a receive that stays for as long as the program runs.
    fn leave_posted(end: &mut Self::End, filter: Filter);

    /// Sends `value`, and returns what was received.
    fn message(
        &mut self,
        from: &mut Self::End,
        peer: Peer,
        to: &mut Self::End,
        filter: Filter,
        value: i64,
    ) -> i64;
}

#[derive(Default)]
struct Blocking;

impl Api for Blocking {
    type End = Endpoint;

    fn end(endpoint: Endpoint) -> Endpoint {
        endpoint
    }

    fn leave_posted(end: &mut Endpoint, filter: Filter) {
        end.start_recv(filter, vec![0; 8]);
    }

    #[inline(always)]
    fn message(
        &mut self,
        from: &mut Endpoint,
        peer: Peer,
        to: &mut Endpoint,
        filter: Filter,
        value: i64,
    ) -> i64 {
        let mut room = [0; 8];
        from.send(peer, TAG, &value.to_ne_bytes()).unwrap();
        to.recv(filter, &mut room).unwrap();
        i64::from_ne_bytes(room)
    }
}

/// The two buffers that every message reuses.
struct Vectors {
    bytes: Vec<u8>,
    room: Vec<u8>,
}

impl Default for Vectors {
    fn default() -> Self {
        Self { bytes: vec![0; 8], room: vec![0; 8] }
    }
}

impl Vectors {
    /// Takes the bytes to send, which are `value`, and the room to receive them in.
    #[inline(always)]
    fn take(&mut self, value: i64) -> (Vec<u8>, Vec<u8>) {
        self.bytes.copy_from_slice(&value.to_ne_bytes());
        (take(&mut self.bytes), take(&mut self.room))
    }

    /// Keeps the buffer of an operation that succeeded.
    #[inline(always)]
    fn keep(place: &mut Vec<u8>, Finished { result, buffer, .. }: Finished) {
        result.unwrap();
        // What `take` left holds no memory, and the test for that is not the library's work.
        std::mem::forget(std::mem::replace(place, buffer.into_vec()));
    }

    #[inline(always)]
    fn received(&self) -> i64 {
        i64::from_ne_bytes(self.room[..].try_into().unwrap())
    }
}

#[derive(Default)]
struct NonBlocking(Vectors);

impl Api for NonBlocking {
    type End = Endpoint;

    fn end(endpoint: Endpoint) -> Endpoint {
        endpoint
    }

    fn leave_posted(end: &mut Endpoint, filter: Filter) {
        Blocking::leave_posted(end, filter);
    }

    #[inline(always)]
    fn message(
        &mut self,
        from: &mut Endpoint,
        peer: Peer,
        to: &mut Endpoint,
        filter: Filter,
        value: i64,
    ) -> i64 {
        let (bytes, room) = self.0.take(value);
        let receive = to.start_recv(filter, room);
        let send = from.start_send(peer, TAG, bytes);
        Vectors::keep(&mut self.0.bytes, from.wait(send).unwrap());
        Vectors::keep(&mut self.0.room, to.wait(receive).unwrap());
        self.0.received()
    }
}

#[derive(Default)]
struct Raw;

impl Api for Raw {
    type End = Endpoint;

    fn end(endpoint: Endpoint) -> Endpoint {
        endpoint
    }

    fn leave_posted(end: &mut Endpoint, filter: Filter) {
        let room = Bytes::new(vec![0u8; 8].leak().as_mut_ptr(), 8);
        // SAFETY: the room is never freed or used.
        unsafe { end.raw().recv(filter, &[room], Post::new(2)) }.unwrap();
    }

    #[inline(always)]
    fn message(
        &mut self,
        from: &mut Endpoint,
        peer: Peer,
        to: &mut Endpoint,
        filter: Filter,
        value: i64,
    ) -> i64 {
        let (bytes, mut room) = (value.to_ne_bytes(), [0; 8]);
        // SAFETY: the receive completes below, or `main`'s panic hook ends the process.
        unsafe { to.raw().recv(filter, &[Bytes::new(room.as_mut_ptr(), 8)], Post::new(1)) }.unwrap();
        // SAFETY: so does the send.
        let send =
            unsafe { from.raw().send(peer, TAG.into(), &[Bytes::new(bytes.as_ptr(), 8)], Post::new(1)) };
        if send.unwrap() != Posted::Done {
            assert!(from.raw().wait(TIMEOUT).unwrap().fault.is_none());
        }
        assert!(to.raw().wait(TIMEOUT).unwrap().fault.is_none());
        i64::from_ne_bytes(room)
    }
}

#[derive(Default)]
struct Futures(Vectors);

/// The least executor: it polls again without waiting to be woken.
#[inline(always)]
fn block_on(mut future: Pending) -> Finished {
    loop {
        match Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(finished) => return finished,
            // It may be waiting for the progress thread.
            Poll::Pending => std::thread::yield_now(),
        }
    }
}

impl Api for Futures {
    type End = SharedEndpoint;

    fn end(endpoint: Endpoint) -> SharedEndpoint {
        SharedEndpoint::new(endpoint).unwrap()
    }

    fn leave_posted(end: &mut SharedEndpoint, filter: Filter) {
        std::mem::forget(end.recv(filter, vec![0; 8]));
    }

    #[inline(always)]
    fn message(
        &mut self,
        from: &mut SharedEndpoint,
        peer: Peer,
        to: &mut SharedEndpoint,
        filter: Filter,
        value: i64,
    ) -> i64 {
        let (bytes, room) = self.0.take(value);
        let receive = to.recv(filter, room);
        let send = from.send(peer, TAG, bytes);
        Vectors::keep(&mut self.0.bytes, block_on(send));
        Vectors::keep(&mut self.0.room, block_on(receive));
        self.0.received()
    }
}

/// An endpoint that trades messages with the hub.
struct Spoke<End> {
    end: End,
    /// Its name for the hub.
    hub: Peer,
    /// The hub's name for it.
    at_hub: Peer,
}

fn open() -> Endpoint {
    let mut endpoint = Endpoint::open().unwrap();
    endpoint.set_timeout(TIMEOUT);
    endpoint
}

/// The situation is in constants, so that none pays for another's test.
fn exchange<A: Api, const SPOKES: usize, const FROM_ANY: bool>(passed_over: u64) {
    let mut hub = open();
    let mut spokes: [Spoke<A::End>; SPOKES] = std::array::from_fn(|_| {
        let mut end = open();
        Spoke { hub: end.peer(&hub.address()), at_hub: hub.peer(&end.address()), end: A::end(end) }
    });
    let mut hub = A::end(hub);
    for tag in TAG + 1..=TAG + passed_over {
        let spoke = &mut spokes[0];
        A::leave_posted(&mut hub, Filter::tag(tag).peer(spoke.at_hub));
        A::leave_posted(&mut spoke.end, Filter::tag(tag).peer(spoke.hub));
    }

    let mut api = A::default();
    let warm_up = if SPOKES == 1 { 256 } else { MESSAGES };
    for _ in 0..ROUNDS {
        for i in -warm_up..MESSAGES {
            let spoke = &mut spokes[(i >> 1) as usize % SPOKES];
            let (from, peer, to, source) = if i & 1 == 0 {
                (&mut hub, spoke.at_hub, &mut spoke.end, spoke.hub)
            } else {
                (&mut spoke.end, spoke.hub, &mut hub, spoke.at_hub)
            };
            let filter = if FROM_ANY { Filter::tag(TAG) } else { Filter::tag(TAG).peer(source) };
            if i == 0 {
                start_counting();
            }
            assert!(api.message(from, peer, to, filter, i) == i, "a message had the wrong bytes");
        }
        stop_counting();
    }
    // Closing is slow under valgrind, and is not what is measured.
    std::process::exit(0);
}

/// Its line on stdout, and that of `stop_counting`, mark the counted stretch among the system calls.
#[inline(never)]
fn start_counting() {
    println!("counting");
    zero_counts();
}

// SAFETY: nothing else has this name. Callgrind watches for it.
#[unsafe(no_mangle)]
#[inline(never)]
fn zero_counts() {
    black_box(());
}

// SAFETY: as above.
#[unsafe(no_mangle)]
#[inline(never)]
fn stop_counting() {
    println!("{MESSAGES}");
}

fn run<A: Api>(situation: &str) {
    match situation {
        "plain" => exchange::<A, 1, false>(0),
        "passed-over" => exchange::<A, 1, false>(PASSED_OVER),
        "any-source" => exchange::<A, 1, true>(0),
        "many-peers" => exchange::<A, CROWD, false>(0),
        _ => panic!("no such situation"),
    }
}

fn main() {
    // Unwinding would free the memory of a raw operation that is still posted.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::abort();
    }));
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [api, situation] = &arguments[..] else { panic!("run `cargo xtask instructions`") };
    match api.as_str() {
        "blocking" => run::<Blocking>(situation),
        "posted" => run::<NonBlocking>(situation),
        "raw" => run::<Raw>(situation),
        "futures" => run::<Futures>(situation),
        _ => panic!("no such API"),
    }
}
