//! Long buffers that are kept for their next use.
//!
//! The C library would give each back to the system, and the page faults then cost eight times what a copy into it does.

const MOST_SPARES: usize = 16;

/// A few empty vectors, of up to `MOST_BYTES` in all.
#[derive(Debug, Default)]
pub struct Spares<const MOST_BYTES: usize> {
    /// The latest is last.
    vectors: Vec<Vec<u8>>,
    bytes: usize,
}

impl<const MOST_BYTES: usize> Spares<MOST_BYTES> {
    /// None yet.
    pub const fn new() -> Self {
        Self { vectors: Vec::new(), bytes: 0 }
    }

    /// One with room for `len` bytes, and for no more than twice that.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Option<Vec<u8>> {
        let fits = |spare: &Vec<u8>| (len..=len.saturating_mul(2)).contains(&spare.capacity());
        let at = self.vectors.iter().rposition(fits)?;
        self.bytes -= self.vectors[at].capacity();
        if at + 1 == self.vectors.len() { self.vectors.pop() } else { Some(self.vectors.remove(at)) }
    }

    /// The oldest make way for it, unless it is too long to keep.
    #[inline(always)]
    pub fn keep(&mut self, mut spare: Vec<u8>) {
        if !(1..=MOST_BYTES).contains(&spare.capacity()) {
            return;
        }
        spare.clear();
        self.bytes += spare.capacity();
        self.vectors.push(spare);
        while self.vectors.len() > MOST_SPARES || self.bytes > MOST_BYTES {
            self.bytes -= self.vectors.remove(0).capacity();
        }
    }
}

#[test]
fn a_buffer_is_used_again_for_a_like_length_and_few_are_kept() {
    let mut spares = Spares::<1000>::new();
    spares.keep(vec![1; 100]);
    spares.keep(vec![1; 1001]);
    assert_eq!([49, 101, 1001].map(|len| spares.take(len)), [None, None, None]);
    assert_eq!(spares.take(50).map(|spare| (spare.len(), spare.capacity())), Some((0, 100)));
    for (len, kept) in [(300, 3), (10, MOST_SPARES)] {
        (0..100).for_each(|_| spares.keep(vec![1; len]));
        assert_eq!(std::iter::from_fn(|| spares.take(len)).count(), kept);
    }
}
