//! What is being traced, as words that a hook can test with one load.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, Weak};

use crate::lock::lock;
use crate::{Op, Ops};

/// On a cache line that nothing else writes.
#[repr(align(128))]
pub(crate) struct Switches {
    /// It starts up, so that the first hook reads the environment and no constructor has to.
    pub on: AtomicBool,
    pub ready: AtomicBool,
    /// Some tool collects records.
    pub is_collected: AtomicBool,
    pub recorded: AtomicU64,
    pub called_back: AtomicU64,
    pub for_file: AtomicU64,
}

#[inline(always)]
pub(crate) fn is_called_back(op: Op) -> bool {
    Ops(SWITCHES.called_back.load(Relaxed)).contains(op)
}

pub(crate) static SWITCHES: Switches = Switches {
    on: AtomicBool::new(true),
    ready: AtomicBool::new(false),
    is_collected: AtomicBool::new(false),
    recorded: AtomicU64::new(0),
    called_back: AtomicU64::new(0),
    for_file: AtomicU64::new(0),
};

/// Whether the build leaves tracing out: the yardstick for what it costs when it is off.
const IS_LEFT_OUT: bool = option_env!("WEFTLINE_TEST_UNTRACED").is_some();

/// Whether anything may be traced: one load.
#[inline(always)]
pub fn is_on() -> bool {
    let on = !IS_LEFT_OUT && SWITCHES.on.load(Relaxed);
    if on {
        std::hint::cold_path();
    }
    on
}

/// Sets the switches for the file and for what the tools want.
pub(crate) fn set(collected: Ops, called_back: Ops) {
    let recorded = collected.0 | SWITCHES.for_file.load(Relaxed);
    SWITCHES.is_collected.store(collected != Ops::NONE, Relaxed);
    SWITCHES.recorded.store(recorded, Relaxed);
    SWITCHES.called_back.store(called_back.0, Relaxed);
    // Pairs with the Acquire in `hook::prepare`.
    SWITCHES.ready.store(true, std::sync::atomic::Ordering::Release);
    SWITCHES.on.store(recorded | called_back.0 != 0, Relaxed);
    lock(&MIRRORS).iter().filter_map(Weak::upgrade).for_each(|mirror| mirror.switch(is_on()));
}

/// Keeps a copy of [`is_on`] in a word that it tests anyway, which costs it nothing.
pub trait Mirror: Send + Sync {
    /// Sets that copy.
    fn switch(&self, on: bool);
}

static MIRRORS: Mutex<Vec<Weak<dyn Mirror>>> = Mutex::new(Vec::new());

pub(crate) fn add_mirror(mirror: Weak<dyn Mirror>) {
    let mut mirrors = lock(&MIRRORS);
    mirror.upgrade().inspect(|mirror| mirror.switch(is_on()));
    if mirrors.len() == mirrors.capacity() {
        mirrors.retain(|known| known.strong_count() > 0);
    }
    mirrors.push(mirror);
}
