//! Receives that wait for a message.

use std::collections::VecDeque;

use slab::Slab;

use super::chains::Chains;
use super::{Class, Pattern};
use crate::Peer;

#[derive(Debug)]
struct Entry<T> {
    pattern: Pattern,
    serial: u64,
    item: T,
}

/// Where a receive was found. It holds until the next change.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place {
    Front,
    Indexed(usize),
}

#[derive(Debug)]
pub(crate) struct PostedReceives<T> {
    /// The newest receives, which no message has yet passed over.
    fresh: VecDeque<Entry<T>>,
    /// The rest, all older than those.
    indexed: Slab<Entry<T>>,
    chains: Chains,
    /// The classes among the indexed, with a count of each.
    classes: Vec<(Class, usize)>,
    /// Serial and slot of the indexed, in order, or nothing until a cancel needs it. Some have since left.
    by_serial: Vec<(u64, usize)>,
}

impl<T> Default for PostedReceives<T> {
    fn default() -> Self {
        Self {
            fresh: VecDeque::new(),
            indexed: Slab::new(),
            chains: Chains::default(),
            classes: Vec::new(),
            by_serial: Vec::new(),
        }
    }
}

impl<T> PostedReceives<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.indexed.is_empty()
    }

    pub fn len(&self) -> usize {
        self.fresh.len() + self.indexed.len()
    }

    /// All of them, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (Pattern, &T)> {
        self.indexed
            .iter()
            .map(|(_, entry)| entry)
            .chain(&self.fresh)
            .map(|entry| (entry.pattern, &entry.item))
    }

    /// Serials only grow.
    pub fn push(&mut self, pattern: Pattern, serial: u64, item: T) {
        self.fresh.push_back(Entry { pattern, serial, item });
    }

    /// The same if the queue need not grow, so that the item is written straight into place.
    #[inline(always)]
    pub fn push_if_room(&mut self, pattern: Pattern, serial: u64, item: impl FnOnce() -> T) -> bool {
        let has_room = self.fresh.len() < self.fresh.capacity();
        if has_room {
            // `push_back` is not inlined, and so would copy it from the stack.
            self.fresh.extend(std::iter::once_with(move || Entry { pattern, serial, item: item() }));
        }
        has_room
    }

    /// Some of the oldest receives, in order: none if any has been passed over.
    #[inline(always)]
    pub fn front(&mut self) -> impl Iterator<Item = (&Pattern, &mut T)> {
        let entries = if self.indexed.is_empty() { self.fresh.as_mut_slices().0 } else { &mut [] };
        entries.iter_mut().map(|entry| (&entry.pattern, &mut entry.item))
    }

    /// Removes the first `count` of those, without dropping them.
    #[inline(always)]
    pub fn forget_front(&mut self, count: usize) {
        (0..count).for_each(|_| std::mem::forget(self.fresh.pop_front()));
    }

    /// The oldest receive that accepts such a message.
    pub fn find(&mut self, source: Peer, tag: u64) -> Option<Place> {
        let first = |class: Class| {
            self.chains.first(class.pattern_for(source, tag), |slot| self.indexed[slot].pattern)
        };
        let candidates = self.classes.iter().filter_map(|(class, _)| first(*class));
        if let Some(slot) = candidates.min_by_key(|&slot| self.indexed[slot].serial) {
            return Some(Place::Indexed(slot));
        }
        while let Some(entry) = self.fresh.pop_front_if(|entry| !entry.pattern.accepts(source, tag)) {
            self.index(entry);
        }
        (!self.fresh.is_empty()).then_some(Place::Front)
    }

    fn index(&mut self, entry: Entry<T>) {
        let (pattern, serial) = (entry.pattern, entry.serial);
        match self.classes.iter_mut().find(|(class, _)| *class == pattern.class()) {
            Some((_, count)) => *count += 1,
            None => self.classes.push((pattern.class(), 1)),
        }
        if self.by_serial.len() > 4 * self.indexed.len() + 16 {
            self.by_serial.clear();
        }
        let slot = self.indexed.insert(entry);
        self.chains.push(slot, |slot| self.indexed[slot].pattern);
        if !self.by_serial.is_empty() {
            self.by_serial.push((serial, slot));
        }
    }

    pub fn get_mut(&mut self, place: Place) -> &mut T {
        match place {
            Place::Front => &mut self.fresh[0].item,
            Place::Indexed(slot) => &mut self.indexed[slot].item,
        }
    }

    pub fn remove(&mut self, place: Place) -> T {
        match place {
            Place::Front => self.fresh.pop_front().expect("it was just found").item,
            Place::Indexed(slot) => self.unindex(slot).item,
        }
    }

    fn unindex(&mut self, slot: usize) -> Entry<T> {
        self.chains.remove(slot, |slot| self.indexed[slot].pattern);
        let entry = self.indexed.remove(slot);
        self.classes.retain_mut(|(class, count)| {
            *count -= usize::from(*class == entry.pattern.class());
            *count > 0
        });
        if self.indexed.is_empty() {
            // The next to be indexed then lie in order in memory.
            self.indexed.clear();
            self.by_serial.clear();
        }
        entry
    }

    pub fn cancel(&mut self, serial: u64) -> Option<(Pattern, T)> {
        let entry = match self.fresh.binary_search_by_key(&serial, |entry| entry.serial) {
            Ok(index) => self.fresh.remove(index)?,
            Err(_) => {
                if self.by_serial.is_empty() {
                    self.by_serial.extend(self.indexed.iter().map(|(slot, entry)| (entry.serial, slot)));
                    self.by_serial.sort_unstable();
                }
                let (_, slot) =
                    self.by_serial[self.by_serial.binary_search_by_key(&serial, |known| known.0).ok()?];
                self.indexed.get(slot).filter(|entry| entry.serial == serial)?;
                self.unindex(slot)
            }
        };
        Some((entry.pattern, entry.item))
    }

    /// The serial of the oldest receive whose item `chosen` picks.
    pub fn oldest(&self, chosen: impl Fn(&T) -> bool) -> Option<u64> {
        let entries = self.indexed.iter().map(|(_, entry)| entry).chain(&self.fresh);
        entries.filter(|entry| chosen(&entry.item)).map(|entry| entry.serial).min()
    }

    /// The serials of the receives that `chosen` picks, oldest first.
    pub fn serials(&self, chosen: impl Fn(Pattern) -> bool) -> Vec<u64> {
        let entries = self.indexed.iter().map(|(_, entry)| entry).chain(&self.fresh);
        let mut serials: Vec<_> =
            entries.filter(|entry| chosen(entry.pattern)).map(|entry| entry.serial).collect();
        serials.sort_unstable();
        serials
    }
}
