//! Writes records into the calling thread's ring.

use std::sync::atomic::Ordering::Relaxed;

use weftline_sys::memory::prefetch_for_writing;

use crate::MAX_TEXT;
use crate::collector::Collector;
use crate::local::{self, Local};
use crate::record::Head;
use crate::ring::Ring;

/// A ring outruns the cache, and a store that misses holds up those of the next message.
const PREFETCH_WORDS: usize = 64;

/// Gives the ring back as its thread ends.
struct Holder;

impl Drop for Holder {
    fn drop(&mut self) {
        local::with(|local| local.ring.take().inspect(Ring::release));
    }
}

thread_local! {
    static HOLDER: Holder = const { Holder };
}

impl Local {
    /// Writes a record, or counts it as dropped. `fixed` is its begin, end and correlation id.
    #[inline(always)]
    pub fn write<const N: usize>(&self, op: u8, fixed: [u64; 3], values: [u64; N]) {
        let head = Head::new(op, N, 0);
        if let Some(ring) = self.ring.get() {
            let (start, len) = (ring.written(), head.words());
            if start + len as u64 <= self.limit.get()
                && let Some(words) = ring.words.get(ring.index(start)..ring.index(start) + len)
            {
                words[0].store(head.0, Relaxed);
                (0..3).for_each(|index| words[1 + index].store(fixed[index], Relaxed));
                (0..N).for_each(|index| words[4 + index].store(values[index], Relaxed));
                prefetch_for_writing::<{ 8 * PREFETCH_WORDS }>(words.as_ptr().cast());
                prefetch_for_writing::<{ 8 * PREFETCH_WORDS + 64 }>(words.as_ptr().cast());
                return ring.publish(start + len as u64);
            }
        }
        std::hint::cold_path();
        self.write_slowly(op, fixed, &values, &[]);
    }

    /// Writes a record of one word, unless `write_slowly` is due. Returns whether it did.
    #[inline(always)]
    pub fn write_word(&self, word: u64) -> bool {
        let Some(ring) = self.ring.get() else { return false };
        let start = ring.written();
        let Some(place) = ring.words.get(ring.index(start)).filter(|_| start < self.limit.get()) else {
            return false;
        };
        place.store(word, Relaxed);
        prefetch_for_writing::<{ 8 * PREFETCH_WORDS }>(std::ptr::from_ref(place).cast());
        ring.publish(start + 1);
        true
    }

    /// As `write`, for one that has text, wraps around, or is a thread's first.
    #[inline(never)]
    pub fn write_slowly(&self, op: u8, fixed: [u64; 3], values: &[u64], text: &[u8]) {
        let Some(ring) = self.ring.get().or_else(|| self.hold_ring()) else {
            return Collector::get().count_unplaced();
        };
        let text = &text[..text.len().min(MAX_TEXT)];
        let (head, start) = (Head::new(op, values.len(), text.len()), ring.written());
        let end = start + head.words() as u64;
        if end > self.limit.get() {
            self.lap.set(self.lap.get() + 1);
            let capacity = ring.words.len() as u64;
            let room = ring.taken() + capacity;
            if end > room {
                return ring.count_dropped(1);
            }
            self.limit.set(room.min(end + ring.words_per_wake()));
            Collector::get().wake();
        }
        let mut number = start;
        let mut put = |word: u64| {
            ring.words[ring.index(number)].store(word, Relaxed);
            number += 1;
        };
        [&[head.0][..], &fixed, values].into_iter().flatten().copied().for_each(&mut put);
        for bytes in text.chunks(8) {
            put(u64::from_ne_bytes(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))));
        }
        ring.publish(end);
    }

    #[cold]
    fn hold_ring(&self) -> Option<Ring> {
        // A thread that is already ending, as the main one is in `exit`, keeps its ring for good.
        let _ = HOLDER.try_with(|_| ());
        self.limit.set(0);
        self.ring.set(Collector::get().take_ring());
        self.ring.get()
    }
}
