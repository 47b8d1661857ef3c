//! Finds the largest datagram that gets through whole.
//!
//! Data never risks a size that a probe has not proved, because a router may drop what is too large
//! without a word.

/// Fits the 1,280 bytes that every IPv6 path carries, with room for a tunnel's header.
const SAFE_BYTES: usize = 1200;
/// What jumbo and ordinary Ethernet frames leave under IPv6, for a path narrower than its two ends.
const COMMON_BYTES: [usize; 2] = [9000 - 48, 1500 - 48];
const ROUNDS: u32 = 6;
const FIRST_PAUSE_NS: u64 = 2_000_000;

pub struct SizeSearch {
    pub proven_bytes: usize,
    ceiling_bytes: usize,
    overhead_bytes: usize,
    rounds: u32,
    next_round_at: u64,
}

impl SizeSearch {
    /// The wire adds `overhead_bytes` to each of the sizes that this deals in.
    pub fn new(ceiling_bytes: usize, overhead_bytes: usize, now: u64) -> Self {
        let proven_bytes = ceiling_bytes.min(SAFE_BYTES - overhead_bytes);
        Self { proven_bytes, ceiling_bytes, overhead_bytes, rounds: 0, next_round_at: now }
    }

    pub fn probe_at(&self) -> Option<u64> {
        (self.proven_bytes < self.ceiling_bytes && self.rounds < ROUNDS).then_some(self.next_round_at)
    }

    /// Starts a round and returns the sizes to try in it.
    pub fn start_round(&mut self, now: u64) -> impl Iterator<Item = usize> + use<> {
        self.next_round_at = now + (FIRST_PAUSE_NS << (2 * self.rounds));
        self.rounds += 1;
        // Most paths are as wide as their ends, so the first round tries nothing else.
        let narrower = if self.rounds == 1 { 0..0 } else { self.proven_bytes + 1..self.ceiling_bytes };
        let common = COMMON_BYTES.map(|bytes| bytes - self.overhead_bytes);
        common.into_iter().filter(move |bytes| narrower.contains(bytes)).chain([self.ceiling_bytes])
    }

    pub fn seen(&mut self, bytes: usize) {
        self.proven_bytes = bytes.clamp(self.proven_bytes, self.ceiling_bytes);
    }
}
