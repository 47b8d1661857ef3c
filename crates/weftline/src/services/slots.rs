//! A table whose ids travel in tags.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use smallvec::SmallVec;
use weftline_proto::Peer;

/// A slab whose ids are not reused for a long time, so that a late message finds nothing.
pub(crate) struct Slots<T> {
    slab: slab::Slab<Slot<T>>,
    by_peer: HashMap<Peer, SmallVec<[u64; 2]>>,
    last_serial: u32,
}

struct Slot<T> {
    id: u64,
    peer: Peer,
    /// Where its peer's list has it.
    place: u32,
    item: T,
}

/// An id is a slot below this, and a serial number above.
pub(crate) const MAX_SLOTS: usize = 1 << 20;

#[inline(always)]
pub(crate) fn slot_of(id: u64) -> usize {
    id as usize % MAX_SLOTS
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { slab: slab::Slab::new(), by_peer: HashMap::new(), last_serial: 0 }
    }
}

impl<T> Slots<T> {
    /// The id that the next `insert` should use, unless it is full. None is zero.
    #[inline(always)]
    pub fn next_id(&mut self) -> Option<u64> {
        self.last_serial = self.last_serial.wrapping_add(1).max(1);
        let slot = self.slab.vacant_key();
        (slot < MAX_SLOTS).then_some(u64::from(self.last_serial) * MAX_SLOTS as u64 + slot as u64)
    }

    #[inline(always)]
    pub fn insert(&mut self, id: u64, peer: Peer, item: T) {
        let ids = self.by_peer.entry(peer).or_default();
        let slot = self.slab.insert(Slot { id, peer, place: ids.len() as u32, item });
        ids.push(id);
        debug_assert_eq!(slot, slot_of(id));
    }

    #[inline(always)]
    pub fn get(&mut self, id: u64) -> Option<&mut T> {
        self.slab.get_mut(slot_of(id)).filter(|slot| slot.id == id).map(|slot| &mut slot.item)
    }

    #[inline(always)]
    pub fn remove(&mut self, id: u64) -> Option<T> {
        self.get(id)?;
        let Slot { peer, place, item, .. } = self.slab.remove(slot_of(id));
        if let Entry::Occupied(mut ids) = self.by_peer.entry(peer) {
            ids.get_mut().swap_remove(place as usize);
            if let Some(&moved) = ids.get().get(place as usize) {
                self.slab[slot_of(moved)].place = place;
            } else if ids.get().is_empty() {
                ids.remove();
            }
        }
        Some(item)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.slab.iter().map(|(_, slot)| (slot.id, &slot.item))
    }

    pub fn ids(&self) -> Vec<u64> {
        self.slab.iter().map(|(_, slot)| slot.id).collect()
    }

    pub fn ids_of(&self, peer: Peer) -> Vec<u64> {
        self.by_peer.get(&peer).map_or(Vec::new(), |ids| ids.to_vec())
    }
}

#[test]
fn each_peers_ids_follow_insertions_and_removals() {
    let (mut slots, mut model) = (Slots::default(), Vec::new());
    for step in 0..600 {
        if step % 5 < 3 && step < 400 {
            let (id, peer) = (slots.next_id().unwrap(), Peer::from_index(step % 7 % 3));
            slots.insert(id, peer, step);
            model.push((id, peer, step));
        } else if !model.is_empty() {
            let (id, _, item) = model.remove(step as usize * 13 % model.len());
            assert_eq!([slots.remove(id), slots.remove(id)], [Some(item), None]);
        }
        for peer in (0..3).map(Peer::from_index) {
            let mut ids = slots.ids_of(peer);
            ids.sort_unstable();
            assert!(ids.into_iter().eq(model.iter().filter(|it| it.1 == peer).map(|it| it.0)));
        }
    }
    assert!(model.is_empty() && slots.by_peer.is_empty());
}
