//! Data to send, and checks that many tests share.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use weftline::{Endpoint, Error, Fault, Key, Operation, Peer, Region, Remote, Rights, Traffic};
use weftline_testkit::PATIENCE;

use crate::job::Job;
pub use crate::system::*;

/// A length that every link holds back until it is matched.
pub const LONG: usize = 700_001;
/// One that no link moves in a single step of progress, nor holds in its buffers.
pub const HUGE: usize = 24 << 20;
/// A timeout that is meant to run out.
pub const BRIEF: Option<Duration> = Some(Duration::from_millis(30));

/// Its length is prime, so bytes that land a power of two from their place do not match.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let states =
        std::iter::successors(Some(1u32), |state| Some(state.wrapping_mul(747_796_405) ^ state >> 9));
    states.take(65_521).map(|state| (state >> 24) as u8 % 250 + 1).collect()
});

/// Bytes from 1 to 250 that depend on `seed`.
pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let (mut bytes, mut start) = (Vec::with_capacity(len), seed * 7919 % NOISE.len());
    while bytes.len() < len {
        let rest = &NOISE[std::mem::take(&mut start)..];
        bytes.extend_from_slice(&rest[..rest.len().min(len - bytes.len())]);
    }
    bytes
}

/// As `assert_eq`, without printing megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len());
    if found != expected {
        let at = found.iter().zip(expected).position(|(found, expected)| found != expected).unwrap();
        panic!("byte {at} of {} is {}, not {}", found.len(), found[at], expected[at]);
    }
}

/// Zero, and each side of every length at which some link changes its way of sending.
pub fn sizes() -> Vec<usize> {
    let edges = (3..=20).map(|power| 1 << power).chain([22, 24, 40, 48, 56, 232, 120 << 10, 2 << 20]);
    (0..6).chain(edges.flat_map(|edge| [edge - 1, edge, edge + 1])).collect()
}

#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "it did not happen in {PATIENCE:?}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub fn traffic(endpoint: &mut Endpoint, peer: Peer) -> Traffic {
    endpoint.traffic(peer).into_iter().map(|(_, traffic)| traffic).sum()
}

/// Both sides call this. Afterwards each has seen all that the other sent before.
#[track_caller]
pub fn exchange(endpoint: &mut Endpoint, peer: Peer) {
    let sending = endpoint.start_send(peer, weftline::Header::tag(0).space(7), vec![0; 0]);
    endpoint.recv(weftline::Filter::tag(0).space(7).peer(peer), &mut []).unwrap();
    succeed(endpoint, sending);
}

/// Makes progress until a transfer of [`HUGE`] bytes from `peer` is well under way.
#[track_caller]
pub fn until_under_way(endpoint: &mut Endpoint, peer: Peer) {
    let arrived = eventually(|| {
        endpoint.progress();
        Some(traffic(endpoint, peer).bytes_received as usize).filter(|&arrived| arrived > 1 << 20)
    });
    assert!(arrived < HUGE, "it is over already");
}

/// Waits for an operation that must succeed, and returns its buffer.
#[track_caller]
pub fn succeed(endpoint: &mut Endpoint, operation: Operation) -> Vec<u8> {
    let finished = endpoint.wait(operation).unwrap();
    finished.result.unwrap();
    finished.buffer.into_vec()
}

/// Waits for an operation that must fail.
#[track_caller]
pub fn fail(endpoint: &mut Endpoint, operation: Operation) -> (Error, Vec<u8>) {
    let finished = endpoint.wait(operation).unwrap();
    (finished.result.unwrap_err(), finished.buffer.into_vec())
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: weftline::Result<T>, expected: Fault) {
    assert!(matches!(result, Err(Error::Refused { fault, .. }) if fault == expected), "{result:?}");
}

#[track_caller]
pub fn assert_timed_out<T: Debug>(result: weftline::Result<T>) {
    assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");
}

#[track_caller]
pub fn assert_gone<T: Debug>(result: weftline::Result<T>, expected: Peer) {
    assert!(matches!(result, Err(Error::PeerFailed { peer, .. }) if peer == expected), "{result:?}");
}

#[track_caller]
pub fn assert_says<T: Debug>(result: weftline::Result<T>, words: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(words), "{error:?} does not say {words:?}");
}

/// The two ways to come by a region.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Registered,
    Allocated,
}

pub const ORIGINS: [Origin; 2] = [Origin::Registered, Origin::Allocated];

impl Origin {
    /// Opens a region of zeros, and tells the job its key.
    pub fn offer(self, endpoint: &mut Endpoint, job: &mut Job, len: usize, rights: Rights) -> Region {
        let region = match self {
            Self::Registered => endpoint.register(vec![0; len], rights).unwrap(),
            Self::Allocated => endpoint.allocate(len, rights).unwrap(),
        };
        job.tell(region.key().to_bits());
        region
    }
}

/// The region that [`Job::peer`] offers next.
pub fn offered(job: &mut Job) -> Remote {
    Remote::new(job.peer, Key::from_bits(job.hear()))
}

/// Uses a region until the link has had its chance to reach it directly.
pub fn warm(endpoint: &mut Endpoint, remote: Remote) {
    for _ in 0..3 {
        let _ = endpoint.get(remote, &mut []);
        endpoint.progress();
    }
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}
