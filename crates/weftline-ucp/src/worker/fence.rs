//! What an endpoint's next access must wait for, and whether a flush has anything to do.
//!
//! Short accesses keep their order anyway, so a fence costs a round trip only where a long one stands beside it.

/// The kinds of access that are not known to be visible.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    #[default]
    Nothing,
    Short,
    Long,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Order {
    /// How many fences its worker had had at its last access.
    fences: u64,
    before_fence: Reach,
    after_fence: Reach,
    /// How many accesses there have been, and how many of them a flush has covered.
    accesses: u64,
    flushed: u64,
}

impl Order {
    /// Counts an access. Returns whether it must wait for a flush.
    #[inline(always)]
    pub fn access(&mut self, fences: u64, reach: Reach) -> bool {
        if std::mem::replace(&mut self.fences, fences) != fences {
            self.before_fence = self.before_fence.max(std::mem::take(&mut self.after_fence));
        }
        let waits = self.before_fence != Reach::Nothing && self.before_fence.max(reach) == Reach::Long;
        if waits {
            self.before_fence = Reach::Nothing;
        }
        (self.after_fence, self.accesses) = (self.after_fence.max(reach), self.accesses + 1);
        waits
    }

    /// What a flush would cover, unless there is nothing.
    #[inline(always)]
    pub fn unflushed(self) -> Option<u64> {
        (self.flushed != self.accesses).then_some(self.accesses)
    }

    pub fn on_flushed(&mut self, covered: u64) {
        self.flushed = self.flushed.max(covered);
        if self.unflushed().is_none() {
            (self.before_fence, self.after_fence) = Default::default();
        }
    }
}

#[test]
fn an_access_waits_just_when_it_or_one_before_a_fence_is_long() {
    // S and L are accesses, which wait if they are capitals. A bar is a fence, and a dot a flush.
    for story in ["s|s|s", "sl", "s|L", "l|S", "s|sLl", "l|Ss|s", "l|S|L", "l.|l", "s|.l", "|l"] {
        let (mut order, mut fences) = (Order::default(), 0);
        for step in story.chars() {
            match step {
                '|' => fences += 1,
                '.' => order.on_flushed(order.unflushed().unwrap()),
                _ => {
                    let reach = if step.eq_ignore_ascii_case(&'s') { Reach::Short } else { Reach::Long };
                    assert_eq!(order.access(fences, reach), step.is_uppercase(), "{story}");
                }
            }
        }
    }
}
