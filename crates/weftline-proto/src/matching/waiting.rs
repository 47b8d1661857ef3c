//! Messages that wait for a receive.

use slab::Slab;

use super::chains::Chains;
use super::{Class, Pattern};
use crate::Peer;

/// A search looks at this many of the oldest before it builds an index.
const SCAN: usize = 4;
/// Indexes kept at once. Each arrival goes into all of them.
const MAX_VIEWS: usize = 4;
const NONE: u32 = u32::MAX;

#[derive(Debug)]
struct Node<T> {
    source: Peer,
    tag: u64,
    arrival: u64,
    item: T,
}

#[derive(Debug)]
pub(crate) struct WaitingMessages<T> {
    nodes: Slab<Node<T>>,
    /// Each slot's next older and next newer. Apart from the nodes, so that unlinking one touches no other.
    neighbours: Vec<[u32; 2]>,
    /// The newest and the oldest: the neighbours of the list's outside.
    ends: [u32; 2],
    /// An index for each class of pattern that has needed one, least recently built first.
    views: Vec<(Class, Chains)>,
    spare: Vec<Chains>,
}

/// For each slot, the pattern of this class that accepts its message.
fn patterns<T>(nodes: &Slab<Node<T>>, class: Class) -> impl Fn(usize) -> Pattern {
    move |slot| class.pattern_for(nodes[slot].source, nodes[slot].tag)
}

impl<T> Default for WaitingMessages<T> {
    fn default() -> Self {
        Self {
            nodes: Slab::new(),
            neighbours: Vec::new(),
            ends: [NONE; 2],
            views: Vec::new(),
            spare: Vec::new(),
        }
    }
}

impl<T> WaitingMessages<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.nodes.iter().map(|(_, node)| &node.item)
    }

    fn neighbours(&mut self, slot: u32) -> &mut [u32; 2] {
        if slot == NONE { &mut self.ends } else { &mut self.neighbours[slot as usize] }
    }

    fn oldest_first(&self) -> impl Iterator<Item = (usize, &Node<T>)> {
        let node = |slot: u32| Some((slot as usize, self.nodes.get(slot as usize)?));
        std::iter::successors(node(self.ends[1]), move |(older, _)| node(self.neighbours[*older][1]))
    }

    /// Files a message by its number in the order of arrival, which is nearly always last.
    pub fn insert(&mut self, source: Peer, tag: u64, arrival: u64, item: T) -> usize {
        let mut newer = NONE;
        if self.nodes.get(self.ends[0] as usize).is_some_and(|newest| newest.arrival > arrival) {
            newer = self
                .oldest_first()
                .find(|(_, node)| node.arrival > arrival)
                .map_or(NONE, |(slot, _)| slot as u32);
            self.drop_views();
        }
        let older = self.neighbours(newer)[0];
        let slot = self.nodes.insert(Node { source, tag, arrival, item });
        match self.neighbours.get_mut(slot) {
            Some(neighbours) => *neighbours = [older, newer],
            None => self.neighbours.push([older, newer]),
        }
        self.neighbours(older)[1] = slot as u32;
        self.neighbours(newer)[0] = slot as u32;
        for (class, chains) in &mut self.views {
            chains.push(slot, patterns(&self.nodes, *class));
        }
        slot
    }

    /// The slot of the oldest message that `pattern` accepts.
    pub fn find(&mut self, pattern: Pattern) -> Option<usize> {
        let class = pattern.class();
        if let Some((_, chains)) = self.views.iter().find(|view| view.0 == class) {
            return chains.first(pattern, patterns(&self.nodes, class));
        }
        let found = self.oldest_first().take(SCAN).find(|(_, node)| pattern.accepts(node.source, node.tag));
        if found.is_some() || self.nodes.len() <= SCAN {
            return found.map(|(slot, _)| slot);
        }
        let mut chains = if self.views.len() == MAX_VIEWS {
            self.views.remove(0).1
        } else {
            self.spare.pop().unwrap_or_default()
        };
        chains.clear();
        self.oldest_first().for_each(|(slot, _)| chains.push(slot, patterns(&self.nodes, class)));
        let found = chains.first(pattern, patterns(&self.nodes, class));
        self.views.push((class, chains));
        found
    }

    pub fn get(&self, slot: usize) -> &T {
        &self.nodes[slot].item
    }

    pub fn remove(&mut self, slot: usize) -> T {
        let [older, newer] = self.neighbours[slot];
        self.neighbours(older)[1] = newer;
        self.neighbours(newer)[0] = older;
        for (class, chains) in &mut self.views {
            chains.remove(slot, patterns(&self.nodes, *class));
        }
        let item = self.nodes.remove(slot).item;
        if self.nodes.is_empty() {
            // The next to come then lie in order in memory.
            self.nodes.clear();
            self.drop_views();
        }
        item
    }

    fn drop_views(&mut self) {
        self.spare.extend(self.views.drain(..).map(|(_, chains)| chains));
    }
}
