//! Runs a test on each GPU platform, and makes the calls that a GPU program would make for itself.
//!
//! The platforms are the doubles in `c/`, loaded through the `DIR` settings. With
//! `WEFTLINE_TEST_GPU=cuda` or `hip`, the one platform is the machine's real driver.

mod program;

use std::process::Command;
use std::time::Instant;

pub use program::{Gate, Program};
use weftline_probe::Wanted;
use weftline_testkit::{Actor, PATIENCE, role, this_test};

/// The folder with the doubles.
pub const DIRECTORY: &str = env!("OUT_DIR");

const REAL_VARIABLE: &str = "WEFTLINE_TEST_GPU";

/// A set of GPU libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// CUDA alone.
    Cuda,
    /// CUDA with GDRCopy.
    GdrCopy,
    /// HIP.
    Hip,
}

impl Platform {
    /// Every platform.
    pub const ALL: [Self; 3] = [Self::Cuda, Self::GdrCopy, Self::Hip];
    /// One for each vendor.
    pub const VENDORS: [Self; 2] = [Self::Cuda, Self::Hip];

    /// The one that this process was started on.
    pub fn current() -> Self {
        match (wanted("WEFTLINE_HIP").is_required(), wanted("WEFTLINE_GDRCOPY").is_required()) {
            (true, _) => Self::Hip,
            (_, true) => Self::GdrCopy,
            _ => Self::Cuda,
        }
    }

    /// Has `command` load this platform and no other.
    pub fn apply(self, command: &mut Command) -> &mut Command {
        let setting = |on: bool| {
            if !on {
                "no"
            } else if is_real() {
                "yes"
            } else {
                DIRECTORY
            }
        };
        command
            .env("WEFTLINE_CUDA", setting(self != Self::Hip))
            .env("WEFTLINE_HIP", setting(self == Self::Hip))
            .env("WEFTLINE_GDRCOPY", setting(self == Self::GdrCopy))
    }

    fn is_present(self) -> bool {
        let name = ["cuda", "gdrcopy", "hip"][self as usize];
        std::env::var(REAL_VARIABLE).map_or(true, |real| real.split(',').any(|one| one == name))
    }
}

/// Whether the tests run on a real GPU.
pub fn is_real() -> bool {
    std::env::var_os(REAL_VARIABLE).is_some()
}

/// The value of one of the `yes|no|guess|DIR` settings.
pub fn wanted(variable: &str) -> Wanted {
    std::env::var(variable).map_or(Wanted::Guess, |value| value.parse().unwrap())
}

/// Runs `body` once on each of `platforms` that is present, each time in a process of its own.
pub fn on(platforms: &[Platform], body: impl FnOnce()) {
    if role().is_some() {
        return body();
    }
    for platform in platforms.iter().filter(|platform| platform.is_present()) {
        Actor::start(&format!("{platform:?}"), platform.apply(&mut this_test())).finish();
    }
}

/// As [`on`], where `first` is given a second process that runs `second`.
pub fn pair_on(platforms: &[Platform], first: impl FnOnce(&mut Actor), second: impl FnOnce()) {
    if role().as_deref() == Some("second") {
        return second();
    }
    on(platforms, || {
        let mut second = Actor::start("second", &mut this_test());
        first(&mut second);
        second.finish();
    });
}

/// Calls `step` until it gives a value.
pub fn eventually<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::yield_now();
    }
}

/// Bytes that differ with their place and with `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    // Its length is prime, so no power of two shifts it onto itself; and repeating it is quick.
    let period: Vec<u8> = (0..8191)
        .map(|n: u64| {
            ((n + 1 + (seed << 13)).wrapping_pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
        })
        .collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
