//! Spreads spans that overlap over several tracks, since those of one track must nest.

use std::collections::BTreeSet;

/// Each track, after the time when its last span ends.
#[derive(Default)]
pub struct Lanes(BTreeSet<(u64, u64)>);

impl Lanes {
    /// A track that is free at `begin`, if there is one. Give it back with [`Lanes::occupy`].
    pub fn take(&mut self, begin: u64) -> Option<u64> {
        let found = *self.0.range(..=(begin, u64::MAX)).next_back()?;
        self.0.remove(&found).then_some(found.1)
    }

    pub fn occupy(&mut self, track: u64, until: u64) {
        self.0.insert((until, track));
    }
}

#[test]
fn spans_share_a_track_only_if_they_do_not_overlap() {
    let (mut lanes, mut made) = (Lanes::default(), 0..);
    let tracks = [(0, 10), (5, 12), (10, 20), (2, 3), (12, 13)].map(|(begin, end)| {
        let track = lanes.take(begin).or_else(|| made.next()).unwrap();
        lanes.occupy(track, end);
        track
    });
    assert_eq!(tracks, [0, 1, 0, 2, 1]);
}
