//! The hellos that have lately been answered.
//!
//! One that is recorded and sent again gets nobody in, but it is the only way for a stranger to make us exchange keys.

use hashbrown::HashSet;

/// At least this many are remembered, and at most twice that.
const REMEMBERED: usize = 1024;

/// The starts of their ephemeral keys: the newer, and the older.
#[derive(Default)]
pub(super) struct Replays([HashSet<[u8; 8]>; 2]);

impl Replays {
    pub fn holds(&self, hello: &[u8]) -> bool {
        hello.first_chunk::<8>().is_some_and(|start| self.0.iter().any(|set| set.contains(start)))
    }

    /// Only a genuine one may be noted, or a stranger could push the others out.
    pub fn note(&mut self, hello: &[u8]) {
        if self.0[0].len() == REMEMBERED {
            self.0.swap(0, 1);
            self.0[0].clear();
        }
        self.0[0].extend(hello.first_chunk::<8>());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_are_held() {
        let (mut replays, count) = (Replays::default(), 3 * REMEMBERED as u64 + 1);
        (0..count).for_each(|number| replays.note(&number.to_le_bytes()));
        let held = Vec::from_iter((0..=count).filter(|number| replays.holds(&number.to_le_bytes())));
        assert_eq!(held, Vec::from_iter(2 * REMEMBERED as u64..count));
    }
}
