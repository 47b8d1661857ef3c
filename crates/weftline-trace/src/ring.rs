//! One thread's records on their way to the collector. In a file, they outlive a crash.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The words before the records, and the place of each field among them.
pub const HEADER_WORDS: usize = 32;
/// Totals of words: written by the thread, and taken by the collector.
pub const WRITTEN: usize = 0;
pub const TAKEN: usize = 16;
pub const DROPPED: usize = 1;
/// The thread's number, and then its name in two words.
pub const THREAD: usize = 2;
/// Not zero while a thread writes to it.
const HELD: usize = 5;

#[derive(Clone, Copy)]
pub struct Ring {
    header: &'static [AtomicU64; HEADER_WORDS],
    /// A power of two of them.
    pub words: &'static [AtomicU64],
}

impl Ring {
    pub fn new(mapping: &'static [AtomicU64]) -> Self {
        let (header, words) = mapping.split_first_chunk().expect("a mapping includes its header");
        Self { header, words }
    }

    /// Makes it the calling thread's, if no other holds it or has left records in it.
    pub fn try_hold(&self) -> bool {
        // Pairs with the Release in `release`.
        let free = self.header[HELD].load(Acquire) == 0 && self.written() == self.taken();
        if free {
            let name = u128::from_le_bytes(weftline_sys::thread::name());
            let fields = [u64::from(weftline_sys::thread::id()), name as u64, (name >> 64) as u64, 1];
            self.header[THREAD..=HELD]
                .iter()
                .zip(fields)
                .for_each(|(word, value)| word.store(value, Relaxed));
        }
        free
    }

    pub fn release(&self) {
        self.header[HELD].store(0, Release);
    }

    /// Its thread's number and name. They stay for as long as it has records.
    pub fn thread(&self) -> [u64; 3] {
        std::array::from_fn(|index| self.header[THREAD + index].load(Relaxed))
    }

    #[inline(always)]
    pub fn written(&self) -> u64 {
        // Pairs with the Release in `publish`.
        self.header[WRITTEN].load(Acquire)
    }

    #[inline(always)]
    pub fn publish(&self, written: u64) {
        self.header[WRITTEN].store(written, Release);
    }

    /// How much its thread writes before it next wakes the collector: an eighth of a lap, and less at first.
    pub fn words_per_wake(&self) -> u64 {
        self.written().max(1 << 12).min(self.words.len() as u64 / 8)
    }

    /// Gives it the pages that its thread will fill by the wake after next, from word `ready` on. Returns their end.
    /// A page fault in a traced call would cost as much as the hundreds of records that the page holds.
    pub fn populate(&self, ready: usize) -> usize {
        let written = self.written();
        let end = self.words.len().min((written + 2 * self.words_per_wake().min(written)) as usize);
        if let Some(words) = self.words.get(ready..end).filter(|words| !words.is_empty()) {
            weftline_sys::memory::populate_words(words);
        }
        end.max(ready)
    }

    pub fn taken(&self) -> u64 {
        // Pairs with the Release in `free_up_to`.
        self.header[TAKEN].load(Acquire)
    }

    pub fn free_up_to(&self, taken: u64) {
        self.header[TAKEN].store(taken, Release);
    }

    pub fn dropped(&self) -> u64 {
        self.header[DROPPED].load(Relaxed)
    }

    pub fn count_dropped(&self, records: u64) {
        self.header[DROPPED].fetch_add(records, Relaxed);
    }

    /// Where the word with this number lies.
    #[inline(always)]
    pub fn index(&self, number: u64) -> usize {
        number as usize & (self.words.len() - 1)
    }

    /// Replaces `out` with `len` words from number `from` on.
    pub fn copy_out(&self, from: u64, len: usize, out: &mut Vec<u64>) {
        let (wrapped, first) = self.words.split_at(self.index(from));
        let first = &first[..len.min(first.len())];
        out.clear();
        for part in [first, &wrapped[..len - first.len()]] {
            out.extend(part.iter().map(|word| word.load(Relaxed)));
        }
    }
}
