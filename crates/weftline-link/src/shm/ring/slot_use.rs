//! When to leave the reply slot alone.

/// The reply slot slows two sides that send at the same time, by a sixth in a halo exchange. Each then has it for only
/// every other frame, and leaves it alone for a while.
#[derive(Default)]
pub(super) struct SlotUse {
    /// How many of our frames in the slot, in a row, have followed one in the ring.
    breaks: u8,
    /// How many frames that could take the slot are still to take the ring.
    rest: u8,
}

impl SlotUse {
    const MOST_BREAKS: u8 = 3;
    const REST: u8 = 128;

    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        if self.rest == 0 {
            return true;
        }
        self.rest -= 1;
        false
    }

    #[inline(always)]
    pub fn note_run(&mut self) {
        self.breaks = 0;
    }

    #[inline(always)]
    pub fn note_break(&mut self) {
        self.breaks += 1;
        if self.breaks == Self::MOST_BREAKS {
            *self = Self { breaks: 0, rest: Self::REST };
        }
    }
}
