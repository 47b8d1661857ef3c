//! Short collectives among a few ranks that can read each other's memory. These need no plan: each rank shows its input
//! to all, and works out its own output.

use std::mem::MaybeUninit;

use crate::block::Block;
use crate::call::{Call, Job, Kind, Reduction};
use crate::reduce::{self, Combine};

/// Longer data is better combined where a link has it (`weftline bench all-reduce`).
pub const MOST_EXCHANGED: usize = 2 << 10;

/// One rank's part in a barrier, or in a short broadcast or reduction. Ranks that agree on a call all have one, or none.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    /// It has been measured.
    pub call: Call,
    /// What the rank shows. A side that it lacks is empty.
    pub input: Block,
    output: Block,
}

impl Exchange {
    /// If the call is one. The sides are as long as each other, unless one is empty.
    #[inline(always)]
    pub fn new(call: Call, input: Block, output: Block) -> Option<Self> {
        let len = input.len.max(output.len);
        let is_whole = matches!(call.kind, Kind::Barrier | Kind::Broadcast | Kind::Reduce | Kind::AllReduce);
        (is_whole && len <= MOST_EXCHANGED).then(|| Self { call: call.of_whole(len), input, output })
    }

    /// If the job is one.
    #[inline]
    pub fn of(Job { call, inputs, outputs }: &Job) -> Option<Self> {
        let [input, output] = [inputs, outputs].map(|blocks| blocks.first().copied().unwrap_or_default());
        Self::new(*call, input, output)
    }

    /// Fills the output, with the same bits as a plan of one round gives. `shown` is given a rank and a length.
    ///
    /// # Safety
    /// The output can be written. What `shown` gives can be read, and is apart from it.
    #[inline(always)]
    pub unsafe fn finish(&self, size: usize, shown: impl Fn(usize, usize) -> Block) {
        let Self { call, output, .. } = *self;
        // SAFETY: as the caller says.
        unsafe {
            match call.kind {
                _ if output.len == 0 => {}
                Kind::Broadcast => output
                    .as_ptr()
                    .copy_from_nonoverlapping(shown(call.root as usize, output.len).as_ptr(), output.len),
                _ => self.add_up(size, &|rank| shown(rank, output.len)),
            }
        }
    }

    /// In the order of the ranks, of which there are at least two.
    #[inline(never)]
    unsafe fn add_up(&self, size: usize, shown: &dyn Fn(usize) -> Block) {
        let Call { datatype, reduction, .. } = self.call;
        let mut room = MaybeUninit::<[u8; 2 * MOST_EXCHANGED]>::uninit();
        let len = self.output.len << u8::from(datatype.is_half());
        let (partial, mut left) = (Block { start: room.as_mut_ptr().expose_provenance(), len }, shown(0));
        let count = self.output.len >> datatype.size().trailing_zeros();
        for rank in 1..size {
            let is_final = rank + 1 == size;
            let to = if is_final { self.output } else { partial };
            let divisor = if is_final && reduction == Reduction::Average { size as u32 } else { 1 };
            // SAFETY: as the caller says, and the room is filled before it is read.
            unsafe {
                reduce::run(&Combine {
                    datatype,
                    reduction,
                    count,
                    left,
                    right: Some(shown(rank)),
                    to,
                    divisor,
                })
            };
            left = to;
        }
    }
}
