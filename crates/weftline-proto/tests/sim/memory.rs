//! Users' buffers, and an allocator that knows how much each engine holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::Range;
use std::sync::LazyLock;

use weftline_link::{Span, SpanMut};

use crate::random::Random;

/// Account 0 is the simulator's own, and pays for every node past these.
const ACCOUNTS: usize = 8;

thread_local! {
    static PAYER: Cell<usize> = const { Cell::new(0) };
    static HELD: [Cell<isize>; ACCOUNTS] = const { [const { Cell::new(0) }; ACCOUNTS] };
}

/// Charges allocations to one account until dropped.
pub struct Charge(usize);

impl Charge {
    pub fn engine(node: usize) -> Self {
        Self(PAYER.replace(if node + 1 < ACCOUNTS { node + 1 } else { 0 }))
    }

    pub fn simulator() -> Self {
        Self(PAYER.replace(0))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        PAYER.set(self.0);
    }
}

/// The bytes that this node's engine has allocated and not freed.
pub fn held_by(node: usize) -> usize {
    HELD.with(|held| held[node + 1].get()) as usize
}

/// Stores each block's account just before it.
struct Accountant;

#[global_allocator]
static ALLOCATOR: Accountant = Accountant;

fn with_prefix(layout: Layout) -> (Layout, usize) {
    Layout::new::<u8>().extend(layout).expect("it is far below the largest size")
}

// SAFETY: it passes every request to the system, with room for one more byte in front.
unsafe impl GlobalAlloc for Accountant {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let ((whole, offset), payer) = (with_prefix(layout), PAYER.get());
        HELD.with(|held| held[payer].update(|bytes| bytes + layout.size() as isize));
        // SAFETY: `whole` is not empty, and holds the prefix byte and then the caller's block.
        unsafe {
            let start = System.alloc(whole);
            if start.is_null() {
                return start;
            }
            start.write(payer as u8);
            start.add(offset)
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let (whole, offset) = with_prefix(layout);
        // SAFETY: `alloc` made the block from the same layout.
        unsafe {
            let start = block.sub(offset);
            HELD.with(|held| held[usize::from(start.read())].update(|bytes| bytes - layout.size() as isize));
            System.dealloc(start, whole);
        }
    }
}

pub const LONGEST: usize = 2 << 20;
/// What a buffer holds once its user has it back.
pub const POISON: u8 = 0xdd;

/// The bytes that operation `id` carries.
pub fn content(id: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = Random(1);
        (0..LONGEST / 4).flat_map(|_| random.next().to_le_bytes()).collect()
    });
    &NOISE[id * 4099 % LONGEST..][..len]
}

/// Memory that is lent to an engine. It must outlive the engines and the network.
#[derive(Default)]
pub struct Buffer(Vec<u64>, usize);

impl Buffer {
    pub fn poisoned(len: usize) -> Self {
        Self(vec![u64::from_ne_bytes([POISON; 8]); len.div_ceil(8)], len)
    }

    pub fn holding(bytes: &[u8]) -> Self {
        let mut buffer = Self::poisoned(bytes.len());
        buffer.lend(0..bytes.len()).copy_from(bytes.into());
        buffer
    }

    pub fn len(&self) -> usize {
        self.1
    }

    pub fn lend(&mut self, range: Range<usize>) -> SpanMut<'static> {
        assert!(range.end <= self.1);
        // SAFETY: the range is inside, and the simulation drops its buffers last.
        unsafe { SpanMut::from_raw(self.0.as_mut_ptr().cast::<u8>().add(range.start), range.len()) }
    }

    /// The whole, in one part or a few.
    pub fn lend_parts(&mut self, random: &mut Random) -> Vec<SpanMut<'static>> {
        let mut cuts: Vec<_> = (0..random.pick(&[0, 0, 0, 1, 4])).map(|_| random.below(self.1 + 1)).collect();
        cuts.extend([0, self.1]);
        cuts.sort_unstable();
        cuts.windows(2).map(|ends| self.lend(ends[0]..ends[1])).collect()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: there is one thread, and no engine runs while the slice is in use.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.1) }
    }

    /// Takes it back. A later read then shows as wrong content, and a later write in `is_poisoned`.
    pub fn poison(&mut self) {
        // SAFETY: these are its own bytes.
        unsafe { self.0.as_mut_ptr().write_bytes(POISON, self.0.len()) };
    }

    pub fn is_poisoned(&self) -> bool {
        self.bytes().chunks(4096).all(|chunk| chunk == &[POISON; 4096][..chunk.len()])
    }
}

/// A span that a simulated card keeps past the call that gave it, as the contract allows.
pub fn keep(span: Span<'_>) -> SpanMut<'static> {
    // SAFETY: all memory that the engines are given is a `Buffer`, or their own for as long as they say.
    unsafe { SpanMut::from_raw(span.as_ptr().cast_mut(), span.len()) }
}
