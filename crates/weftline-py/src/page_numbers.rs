//! A copy of a caller's page numbers, in as few bytes as hold them: writing to cold memory is most of what a start costs.
//!
//! Each word has 16 bits of one number from each quarter of the list. So vectors pack them with no shuffling.

pub struct PageNumbers {
    len: usize,
    /// The high halves spill into it, since masking them takes a third of the time.
    low: Vec<u64>,
    /// Empty if all would be zero.
    high: Vec<u64>,
}

/// Four stretches of one length that cover a list. The last ones may overlap.
fn quarters(len: usize) -> [std::ops::Range<usize>; 4] {
    let quarter = len.div_ceil(4);
    [0, 1, 2, 3].map(|index| (index * quarter).min(len - quarter)).map(|start| start..start + quarter)
}

/// What `widen` makes of each number, at steps of 16 bits, and every bit that any of those has.
#[inline(always)]
fn pack<N: Copy>(numbers: &[N], widen: impl Fn(N) -> u64) -> (Vec<u64>, u64) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2")]
        fn with_avx2<N: Copy>(numbers: &[N], widen: impl Fn(N) -> u64) -> (Vec<u64>, u64) {
            pack_inline(numbers, widen)
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            return unsafe { with_avx2(numbers, widen) };
        }
    }
    pack_inline(numbers, widen)
}

/// Its vectors are as wide as its caller's features allow.
#[inline(always)]
fn pack_inline<N: Copy>(numbers: &[N], widen: impl Fn(N) -> u64) -> (Vec<u64>, u64) {
    let [a, b, c, d] = quarters(numbers.len()).map(|range| &numbers[range]);
    let (mut words, mut seen) = (Vec::with_capacity(a.len()), 0);
    for ((((word, &a), &b), &c), &d) in words.spare_capacity_mut().iter_mut().zip(a).zip(b).zip(c).zip(d) {
        let (a, b, c, d) = (widen(a), widen(b), widen(c), widen(d));
        seen |= a | b | c | d;
        word.write(a ^ b << 16 ^ c << 32 ^ d << 48);
    }
    // SAFETY: the quarters have one length, and a word was written for each of their places.
    unsafe { words.set_len(a.len()) };
    (words, seen)
}

impl PageNumbers {
    /// `None` if one of them does not fit in 32 bits.
    #[inline(always)]
    pub fn new<N: Copy>(numbers: &[N], widen: impl Fn(N) -> u64) -> Option<Self> {
        let (low, seen) = pack(numbers, &widen);
        let high = match u32::try_from(seen).ok()? {
            ..=0xffff => Vec::new(),
            _ => pack(numbers, |number| widen(number) >> 16).0,
        };
        Some(Self { len: numbers.len(), low, high })
    }
}

impl From<PageNumbers> for Vec<u32> {
    fn from(PageNumbers { len, mut low, high }: PageNumbers) -> Self {
        low.iter_mut().zip(&high).for_each(|(low, high)| *low ^= high << 16);
        let mut pages = vec![0; len];
        for (words, shift) in [(low, 0), (high, 16)] {
            for (index, range) in quarters(len).into_iter().enumerate() {
                for (page, word) in pages[range].iter_mut().zip(&words) {
                    *page |= u32::from((word >> (16 * index)) as u16) << shift;
                }
            }
        }
        pages
    }
}
