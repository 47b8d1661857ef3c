//! How a receiver learns of frames in rings that it does not poll, and how it is woken.
//!
//! A receiver polls a few busy rings, and says so in each one's `polled` word. The writer of any
//! other ring sets its bit in the receiver's doorbell, and wakes it if it sleeps. Only the receiver
//! pays for a fence, when it stops polling a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU64, fence, light_fence};

const GROUPS: usize = if cfg!(loom) { 1 } else { 64 };
/// Slots past this share a bit with an earlier one.
pub(super) const BITS: usize = 64 * GROUPS;

/// One receiver's doorbell, mapped by all its peers.
#[derive(Debug)]
#[repr(C)]
pub(super) struct Doorbell {
    /// Zero while awake, else the number of this sleep.
    sleep: AtomicU64,
    /// Which groups have a bit set.
    summary: AtomicU64,
    groups: [AtomicU64; GROUPS],
}

/// Whether the writer of a ring, having published a frame, must ring the doorbell.
/// `heavy_fences` says that the receiver's heavy fences reach this process.
#[inline(always)]
pub(super) fn must_ring(polled: &AtomicU64, heavy_fences: bool) -> bool {
    // Pairs with the heavy fence that follows a store of zero to `polled`.
    if heavy_fences {
        light_fence()
    } else {
        fence(SeqCst)
    }
    polled.load(Relaxed) == 0
}

/// Whether [`must_ring`] has to be asked. `fence_mask` is zero without heavy fences, and else all ones.
#[inline(always)]
pub(super) fn may_have_to_ring(polled: &AtomicU64, fence_mask: &u64) -> bool {
    light_fence();
    polled.load(Relaxed) & *fence_mask == 0
}

impl Doorbell {
    /// Marks `slot`, and returns the number of the sleep that must be ended, if any. Every writer
    /// wakes a sleeper itself, so one that is stopped halfway holds up no other.
    pub fn ring(&self, slot: usize) -> Option<u64> {
        let group = slot % BITS / 64;
        // These pair with the swaps in `answer`.
        self.groups[group].fetch_or(1 << (slot % 64), Release);
        self.summary.fetch_or(1 << group, Release);
        // Pairs with the fence in `fall_asleep`.
        fence(SeqCst);
        Some(self.sleep.load(Relaxed)).filter(|&sleep| sleep != 0)
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.summary.load(Relaxed) != 0
    }

    /// Clears the marks, and calls `each` with their bits.
    pub fn answer(&self, mut each: impl FnMut(usize)) {
        for group in set_bits(self.summary.swap(0, Acquire)).filter(|&group| group < GROUPS) {
            set_bits(self.groups[group].swap(0, Acquire)).for_each(|bit| each(64 * group + bit));
        }
    }

    /// From now on a ring wakes us. Look at the doorbell once more before sleeping.
    pub fn fall_asleep(&self, number: u64) {
        self.sleep.store(number, Relaxed);
        // Pairs with the fence in `ring`.
        fence(SeqCst);
    }

    pub fn wake_up(&self) {
        self.sleep.store(0, Relaxed);
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}

#[cfg(all(test, loom))]
mod tests {
    use super::super::ring::tests::{ends, pop_number, push_number};
    use super::*;
    use crate::sync::heavy_fence;
    use loom::sync::Arc;

    /// A frame races the receiver's last look. Either the look finds it, or the writer wakes.
    fn race(was_polled: bool) {
        loom::model(move || {
            let [mut writer, mut reader] = ends(0);
            let zero = || AtomicU64::new(0);
            let bell = Doorbell { sleep: zero(), summary: zero(), groups: [zero()] };
            let shared = Arc::new((bell, AtomicU64::new(was_polled.into())));
            let writing = loom::thread::spawn({
                let shared = shared.clone();
                move || {
                    assert!(push_number(&mut writer, 7));
                    may_have_to_ring(&shared.1, &u64::MAX)
                        && must_ring(&shared.1, true)
                        && shared.0.ring(5).is_some()
                }
            });
            let (bell, polled) = &*shared;
            let mut look = was_polled;
            if was_polled {
                polled.store(0, Relaxed);
                heavy_fence();
            }
            bell.fall_asleep(1);
            if bell.has_rung() {
                bell.answer(|slot| look |= slot == 5);
            }
            let found = look && pop_number(&mut reader) == Some(7);
            assert!(writing.join().unwrap() || found, "a wake-up was missed");
        });
    }

    #[test]
    fn loom_no_wake_up_is_missed_on_a_polled_ring() {
        race(true);
    }

    #[test]
    fn loom_no_wake_up_is_missed_on_a_quiet_ring() {
        race(false);
    }
}
