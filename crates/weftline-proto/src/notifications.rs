//! The notifications that wait to be taken.
//!
//! Most programs take them in order, and need only a queue. Asking for a certain one moves all to an index.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::peer::Peer;
use crate::region::Notification;

/// What notifications are looked up by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Facet {
    Origin(Option<Peer>, Option<u64>),
    Key(u64),
}

fn facets(&Notification { peer, data, key, .. }: &Notification) -> [Facet; 4] {
    let (peer, data) = (Some(peer), Some(data));
    [Facet::Origin(peer, None), Facet::Origin(None, data), Facet::Origin(peer, data), Facet::Key(key)]
}

#[derive(Default)]
pub(crate) struct Notifications {
    /// These came after all that are indexed.
    newest: VecDeque<Notification>,
    /// By the order of their coming.
    indexed: BTreeMap<u64, Notification>,
    index: BTreeSet<(Facet, u64)>,
}

impl Notifications {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.newest.is_empty() && self.indexed.is_empty()
    }

    pub fn push(&mut self, notification: Notification) {
        self.newest.push_back(notification);
    }

    /// The oldest from this peer and with this data, as far as those are given.
    #[inline]
    pub fn take(&mut self, peer: Option<Peer>, data: Option<u64>) -> Option<Notification> {
        if peer.is_some() || data.is_some() {
            self.take_by(Facet::Origin(peer, data))
        } else if self.indexed.is_empty() {
            self.newest.pop_front()
        } else {
            self.remove(*self.indexed.keys().next()?)
        }
    }

    /// The oldest for this key.
    pub fn take_of_key(&mut self, key: u64) -> Option<Notification> {
        self.take_by(Facet::Key(key))
    }

    fn take_by(&mut self, facet: Facet) -> Option<Notification> {
        let next = self.indexed.keys().next_back().map_or(0, |last| last + 1);
        for (number, notification) in (next..).zip(self.newest.drain(..)) {
            self.index.extend(facets(&notification).map(|facet| (facet, number)));
            self.indexed.insert(number, notification);
        }
        let &(_, number) = self.index.range((facet, 0)..=(facet, u64::MAX)).next()?;
        self.remove(number)
    }

    fn remove(&mut self, number: u64) -> Option<Notification> {
        let notification = self.indexed.remove(&number)?;
        for facet in facets(&notification) {
            self.index.remove(&(facet, number));
        }
        Some(notification)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_takes_agree_with_a_scan() {
        bolero::check!().with_type::<Vec<[u8; 3]>>().with_iterations(1000).for_each(|steps| {
            let (mut waiting, mut model) = (Notifications::default(), Vec::<Notification>::new());
            for (offset, &[action, a, b]) in (0..).zip(steps) {
                let (peer, data) = (Peer::from_index(u32::from(a % 3)), u64::from(b % 3));
                let (peer_if, data_if) = ((a % 2 == 0).then_some(peer), (b % 2 == 0).then_some(data));
                let (taken, position) = match action % 5 {
                    0 => (waiting.take_of_key(data), model.iter().position(|it| it.key == data)),
                    1 => {
                        let fits = |it: &Notification| {
                            peer_if.is_none_or(|peer| it.peer == peer)
                                && data_if.is_none_or(|data| it.data == data)
                        };
                        (waiting.take(peer_if, data_if), model.iter().position(fits))
                    }
                    _ => {
                        model.push(Notification { peer, data, offset, len: 0, key: u64::from(action % 3) });
                        waiting.push(model[model.len() - 1]);
                        continue;
                    }
                };
                assert_eq!(taken, position.map(|position| model.remove(position)));
                assert_eq!(
                    (waiting.is_empty(), waiting.index.len()),
                    (model.is_empty(), 4 * waiting.indexed.len())
                );
            }
        });
    }
}
