//! Which bytes of a transfer have landed. They may come by several paths, and more than once.

use std::ops::Range;

#[derive(Debug, Default)]
pub(crate) struct Ranges {
    /// Every byte before this has landed.
    prefix: usize,
    /// What has landed beyond it: sorted, with gaps between.
    islands: Vec<Range<usize>>,
}

impl Ranges {
    /// Past this many gaps, bytes that would make another are not counted.
    const MAX_ISLANDS: usize = 1 << 16;

    pub fn prefix(&self) -> usize {
        self.prefix
    }

    /// Returns `false` if there are too many gaps to remember.
    pub fn insert(&mut self, mut new: Range<usize>) -> bool {
        if self.islands.is_empty() && new.start <= self.prefix {
            self.prefix = self.prefix.max(new.end);
            return true;
        }
        let first = self.islands.partition_point(|island| island.end < new.start);
        let after = self.islands.partition_point(|island| island.start <= new.end);
        for island in self.islands.drain(first..after) {
            new = new.start.min(island.start)..new.end.max(island.end);
        }
        if new.start <= self.prefix {
            self.prefix = self.prefix.max(new.end);
        } else if !new.is_empty() {
            self.islands.insert(first, new);
        }
        self.islands.len() <= Self::MAX_ISLANDS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefix_agrees_with_a_bitmap() {
        bolero::check!().with_type::<Vec<(u8, u8)>>().with_iterations(2000).for_each(|pieces| {
            let (mut ranges, mut landed) = (Ranges::default(), [false; 100]);
            for range in
                pieces.iter().map(|&(start, len)| usize::from(start % 64)..usize::from(start % 64 + len % 16))
            {
                landed[range.clone()].fill(true);
                assert!(ranges.insert(range));
                assert_eq!(Some(ranges.prefix()), landed.iter().position(|&landed| !landed));
            }
        });
    }
}
