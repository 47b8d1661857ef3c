//! An index from each pattern to its slots, oldest first.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::Pattern;

#[derive(Debug, Default)]
pub(super) struct Chains {
    /// The first and last slot of each chain.
    ends: HashMap<Pattern, [u32; 2]>,
    /// Each slot's neighbours. An end's outer neighbour is never read, so a chain of one, which is
    /// the usual kind, costs no cache miss here.
    neighbours: Vec<[u32; 2]>,
}

impl Chains {
    pub fn first(&self, pattern: Pattern) -> Option<usize> {
        self.ends.get(&pattern).map(|ends| ends[0] as usize)
    }

    pub fn push(&mut self, pattern: Pattern, slot: usize) {
        let new = slot as u32;
        let last = &mut self.ends.entry(pattern).or_insert([new, new])[1];
        if *last != new {
            let needed = slot.max(*last as usize) + 1;
            self.neighbours.resize(needed.max(self.neighbours.len()), [0, 0]);
            self.neighbours[*last as usize][1] = new;
            self.neighbours[slot][0] = std::mem::replace(last, new);
        }
    }

    pub fn remove(&mut self, pattern: Pattern, slot: usize) {
        let Entry::Occupied(mut entry) = self.ends.entry(pattern) else { return };
        let ends = entry.get_mut();
        match ends.map(|end| end as usize == slot) {
            [true, true] => _ = entry.remove(),
            [true, false] => ends[0] = self.neighbours[slot][1],
            [false, true] => ends[1] = self.neighbours[slot][0],
            [false, false] => {
                let [before, after] = self.neighbours[slot];
                self.neighbours[before as usize][1] = after;
                self.neighbours[after as usize][0] = before;
            }
        }
    }

    pub fn clear(&mut self) {
        self.ends.clear();
    }
}
