//! Messages that wait for a receive.
//!
//! Messages that come one after another with one source and tag form a *run*, and only runs are searched and
//! indexed. Nearly every message is the newest, and joins the end of a list. One that a receive has given back,
//! or whose frames were slow, is *late*: it belongs further up, and is a run of its own in a tree beside the list.

use std::collections::BTreeSet;

use slab::Slab;
use weftline_link::prefetch;

use super::chains::Chains;
use super::{Class, Pattern};
use crate::peer::Peer;

/// A search looks at this many of the oldest runs before it builds an index.
const SCAN: usize = 8;
/// Indexes kept at once. Each run goes into all of them.
const MAX_VIEWS: usize = 4;
/// A table that has had more nodes than this gives its memory back once it is empty.
const IDLE_NODES: usize = 1 << 17;
const NONE: u32 = u32::MAX;

#[derive(Debug)]
struct Run {
    source: Peer,
    tag: u64,
    /// That of its oldest message.
    arrival: u64,
    /// It is in the trees, and not in the list or the chains.
    is_late: bool,
    /// The slots of its newest and its oldest message.
    ends: [u32; 2],
}

#[derive(Debug)]
struct Node<T> {
    run: u32,
    /// The next older and the next newer in its run. A free node has the next free one first.
    neighbours: [u32; 2],
    arrival: u64,
    item: Option<T>,
}

/// An index of every run, for the patterns of one class.
#[derive(Debug)]
struct View {
    class: Class,
    chains: Chains,
    /// The source and tag of each late run's pattern, and then its arrival and slot.
    late: BTreeSet<(Option<Peer>, u64, u64, usize)>,
}

impl View {
    fn late_key(&self, runs: &Slab<Run>, run: usize) -> (Option<Peer>, u64, u64, usize) {
        let Pattern { source, tag, .. } = patterns(runs, self.class)(run);
        (source, tag, runs[run].arrival, run)
    }

    fn insert(&mut self, runs: &Slab<Run>, run: usize) {
        if runs[run].is_late {
            self.late.insert(self.late_key(runs, run));
        } else {
            self.chains.push(run, patterns(runs, self.class));
        }
    }

    fn remove(&mut self, runs: &Slab<Run>, run: usize) {
        if runs[run].is_late {
            self.late.remove(&self.late_key(runs, run));
        } else {
            self.chains.remove(run, patterns(runs, self.class));
        }
    }

    fn find(&self, runs: &Slab<Run>, pattern: Pattern, on_candidate: impl Fn(usize)) -> Option<usize> {
        let listed = self.chains.first(pattern, |run| {
            on_candidate(run);
            patterns(runs, self.class)(run)
        });
        if self.late.is_empty() {
            return listed;
        }
        let Pattern { source, tag, .. } = pattern;
        let late = self.late.range((source, tag, 0, 0)..=(source, tag, u64::MAX, usize::MAX)).next();
        older(runs, listed, late.map(|&(.., run)| run))
    }
}

/// For each run, the pattern of this class that accepts its messages.
fn patterns(runs: &Slab<Run>, class: Class) -> impl Fn(usize) -> Pattern {
    move |run| {
        #[cfg(test)]
        crate::steps::step();
        class.pattern_for(runs[run].source, runs[run].tag)
    }
}

fn older(runs: &Slab<Run>, one: Option<usize>, other: Option<usize>) -> Option<usize> {
    match (one, other) {
        (Some(one), Some(other)) if runs[other].arrival < runs[one].arrival => Some(other),
        _ => one.or(other),
    }
}

/// The runs, in the order of arrival.
#[derive(Debug)]
struct Runs {
    slab: Slab<Run>,
    /// Each one's next older and next newer. Apart from the runs, so that unlinking one touches no other.
    neighbours: Vec<[u32; 2]>,
    /// The newest and the oldest: the neighbours of the list's outside.
    ends: [u32; 2],
    /// The arrival and slot of each late one.
    late: BTreeSet<(u64, usize)>,
    /// One for each class of pattern that has needed one, least recently built first.
    views: Vec<View>,
    spare: Vec<Chains>,
}

impl Runs {
    fn neighbours(&mut self, run: u32) -> &mut [u32; 2] {
        if run == NONE { &mut self.ends } else { &mut self.neighbours[run as usize] }
    }

    /// Those of the list, oldest first.
    fn listed(&self) -> impl Iterator<Item = usize> {
        let slot = |run: u32| {
            #[cfg(test)]
            crate::steps::step();
            (run != NONE).then_some(run as usize)
        };
        std::iter::successors(slot(self.ends[1]), move |&older| slot(self.neighbours[older][1]))
    }

    /// The late ones, oldest first.
    fn late(&self) -> impl Iterator<Item = usize> {
        self.late.iter().map(|&(_, run)| run)
    }

    /// All of them, oldest first.
    fn in_order(&self) -> impl Iterator<Item = usize> {
        let (mut listed, mut late) = (self.listed().peekable(), self.late().peekable());
        std::iter::from_fn(move || {
            let next = older(&self.slab, listed.peek().copied(), late.peek().copied())?;
            listed.next_if_eq(&next).or_else(|| late.next())
        })
    }

    #[inline(never)]
    fn insert(&mut self, run: Run) -> usize {
        let (newest, arrival, is_late) = (self.ends[0], run.arrival, run.is_late);
        let run = self.slab.insert(run);
        match self.neighbours.get_mut(run) {
            Some(neighbours) => *neighbours = [newest, NONE],
            None => self.neighbours.push([newest, NONE]),
        }
        if is_late {
            self.late.insert((arrival, run));
        } else {
            self.neighbours(newest)[1] = run as u32;
            self.ends[0] = run as u32;
        }
        for view in &mut self.views {
            view.insert(&self.slab, run);
        }
        run
    }

    /// The oldest that `pattern` accepts. `on_candidate` hears of one from the index before that has been read.
    #[inline(always)]
    fn find(&mut self, pattern: Pattern, on_candidate: impl Fn(usize)) -> Option<usize> {
        let oldest = self.slab.get(self.ends[1] as usize).filter(|_| self.late.is_empty());
        if oldest.is_some_and(|run| pattern.accepts(run.source, run.tag)) {
            return Some(self.ends[1] as usize);
        }
        self.search(pattern, on_candidate)
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern, on_candidate: impl Fn(usize)) -> Option<usize> {
        let class = pattern.class();
        if let Some(view) = self.views.iter().find(|view| view.class == class) {
            return view.find(&self.slab, pattern, |run| {
                prefetch(self.neighbours.as_ptr().wrapping_add(run).cast());
                on_candidate(run)
            });
        }
        let accepted = |&run: &usize| pattern.accepts(self.slab[run].source, self.slab[run].tag);
        let listed = self.listed().take(SCAN).find(accepted);
        let late = if self.late.is_empty() { None } else { self.late().take(SCAN).find(accepted) };
        let is_settled = |found: Option<usize>, len: usize| found.is_some() || len <= SCAN;
        if is_settled(listed, self.slab.len() - self.late.len()) && is_settled(late, self.late.len()) {
            return older(&self.slab, listed, late);
        }
        let mut chains = if self.views.len() == MAX_VIEWS {
            self.views.remove(0).chains
        } else {
            self.spare.pop().unwrap_or_default()
        };
        chains.clear();
        let mut view = View { class, chains, late: BTreeSet::new() };
        for run in self.listed().chain(self.late()) {
            view.insert(&self.slab, run);
        }
        let found = view.find(&self.slab, pattern, on_candidate);
        self.views.push(view);
        found
    }

    #[inline(always)]
    fn remove(&mut self, run: usize) {
        if self.slab[run].is_late {
            self.late.remove(&(self.slab[run].arrival, run));
        } else {
            let [older, newer] = self.neighbours[run];
            self.neighbours(older)[1] = newer;
            self.neighbours(newer)[0] = older;
        }
        for view in &mut self.views {
            view.remove(&self.slab, run);
        }
        self.slab.remove(run);
        if self.slab.is_empty() {
            // The next to come then lie in order in memory.
            self.slab.clear();
            self.spare.extend(self.views.drain(..).map(|view| view.chains));
        }
    }
}

#[derive(Debug)]
pub(crate) struct WaitingMessages<T> {
    /// Not a slab, which would move each item several times.
    nodes: Vec<Node<T>>,
    free: u32,
    runs: Runs,
}

impl<T> Default for WaitingMessages<T> {
    fn default() -> Self {
        let runs = Runs {
            slab: Slab::new(),
            neighbours: Vec::new(),
            ends: [NONE; 2],
            late: BTreeSet::new(),
            views: Vec::new(),
            spare: Vec::new(),
        };
        Self { nodes: Vec::new(), free: NONE, runs }
    }
}

impl<T> WaitingMessages<T> {
    /// The most that a message takes here, but for the indexes.
    pub const BYTES: usize = size_of::<Node<T>>() + size_of::<Run>() + size_of::<[u32; 2]>();

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.runs.slab.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.nodes.iter().filter_map(|node| node.item.as_ref())
    }

    /// Files a message by its number in the order of arrival, and makes it where it will lie. Returns its slot.
    #[inline(always)]
    pub fn insert(&mut self, source: Peer, tag: u64, arrival: u64, make: impl FnOnce() -> T) -> usize {
        if self.free == NONE {
            self.grow();
        }
        let (slot, mut run) = (self.free, self.runs.ends[0]);
        let (mut before, mut is_late) = (NONE, false);
        if let Some(newest) = self.runs.slab.get_mut(run as usize) {
            let last = &mut self.nodes[newest.ends[0] as usize];
            is_late = last.arrival > arrival;
            if !is_late && (newest.source, newest.tag) == (source, tag) {
                (before, last.neighbours[1]) = (std::mem::replace(&mut newest.ends[0], slot), slot);
            }
        }
        if before == NONE {
            run = self.runs.insert(Run { source, tag, arrival, is_late, ends: [slot; 2] }) as u32;
        }
        let node = &mut self.nodes[slot as usize];
        self.free = node.neighbours[0];
        (node.run, node.neighbours, node.arrival) = (run, [before, NONE], arrival);
        // A free node has nothing to drop.
        std::mem::forget(node.item.replace(make()));
        slot as usize
    }

    #[inline(never)]
    fn grow(&mut self) {
        self.free = self.nodes.len() as u32;
        self.nodes.push(Node { run: NONE, neighbours: [NONE; 2], arrival: 0, item: None });
    }

    /// The slot of the oldest message that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, pattern: Pattern) -> Option<usize> {
        // Messages whose tags all differ are runs of one, and both tables then give out the same slots.
        let nodes = self.nodes.as_ptr();
        let guess = |run: usize| {
            let (node, len) = (nodes.wrapping_add(run).cast::<u8>(), size_of::<Node<T>>());
            (0..len).step_by(64).chain([len - 1]).for_each(|at| prefetch(node.wrapping_add(at)));
        };
        self.runs.find(pattern, guess).map(|run| self.runs.slab[run].ends[1] as usize)
    }

    /// The same among the senders whose oldest such message `is_ready`. It looks at every run that it passes.
    pub fn find_ready(&self, pattern: Pattern, is_ready: impl Fn(&T) -> bool) -> Option<usize> {
        let mut passed = BTreeSet::new();
        for run in self.runs.in_order().map(|run| &self.runs.slab[run]) {
            if pattern.accepts(run.source, run.tag) && !passed.contains(&run.source) {
                let slot = run.ends[1] as usize;
                if self.nodes[slot].item.as_ref().is_some_and(&is_ready) {
                    return Some(slot);
                }
                passed.insert(run.source);
            }
        }
        None
    }

    #[inline(always)]
    pub fn get(&mut self, slot: usize) -> &mut T {
        self.nodes[slot].item.as_mut().expect("the slot is in use")
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: usize) -> T {
        let item = self.nodes[slot].item.take().expect("the slot is in use");
        self.unlink(slot);
        item
    }

    /// The same, dropping it where it lies.
    #[inline(always)]
    pub fn discard(&mut self, slot: usize) {
        self.nodes[slot].item = None;
        self.unlink(slot);
    }

    /// Frees a slot whose item has been taken.
    #[inline(always)]
    fn unlink(&mut self, slot: usize) {
        let Node { run, neighbours: [before, after], .. } = self.nodes[slot];
        self.nodes[slot].neighbours[0] = std::mem::replace(&mut self.free, slot as u32);
        let its_run = &mut self.runs.slab[run as usize];
        match self.nodes.get_mut(after as usize) {
            Some(next) if before == NONE => (next.neighbours[0], its_run.arrival) = (NONE, next.arrival),
            Some(next) => next.neighbours[0] = before,
            None => its_run.ends[0] = before,
        }
        match self.nodes.get_mut(before as usize) {
            Some(previous) => previous.neighbours[1] = after,
            None if after == NONE => self.remove_run(run as usize),
            None => its_run.ends[1] = after,
        }
    }

    #[inline(never)]
    fn remove_run(&mut self, run: usize) {
        self.runs.remove(run);
        if self.is_empty() && self.nodes.len() > IDLE_NODES {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_that_go_back_in_any_order_cost_a_few_steps_each_and_keep_their_places() {
        const COUNT: u64 = 2000;
        let (peer, mut waiting) = (Peer::from_index(0), WaitingMessages::default());
        for arrival in 0..COUNT {
            waiting.insert(peer, arrival, arrival, || arrival);
        }
        let steps = crate::steps::count(|| {
            for tag in (1..=COUNT).map(|index| index * 7919 % COUNT) {
                let slot = waiting.find(Pattern::new(Some(peer), tag, 0)).unwrap();
                assert_eq!(waiting.remove(slot), tag);
                waiting.insert(peer, tag, tag, || tag);
            }
            for arrival in 0..COUNT {
                let slot = waiting.find(Pattern::new(None, 0, u64::MAX)).unwrap();
                assert_eq!(waiting.remove(slot), arrival);
            }
        });
        assert!(steps < 20 * COUNT as usize, "{steps} steps");
    }

    #[test]
    fn message_leaves_any_place_in_its_run() {
        let (peer, any) = (Peer::from_index(0), Pattern::new(None, 0, u64::MAX));
        for gone in 0..1u32 << 6 {
            let mut waiting = WaitingMessages::default();
            let slots = [0, 1, 2, 4, 5].map(|arrival| waiting.insert(peer, 7, arrival, || arrival));
            let late = waiting.insert(peer, 7, 3, || 3);
            let slots = [slots[0], slots[1], slots[2], late, slots[3], slots[4]];
            for arrival in [4, 1, 5, 0, 3, 2].into_iter().filter(|arrival| gone >> arrival & 1 == 1) {
                assert_eq!(waiting.remove(slots[arrival as usize]), arrival);
            }
            waiting.insert(peer, 7, 6, || 6);
            let left = std::iter::from_fn(|| waiting.find(any).map(|slot| waiting.remove(slot)));
            assert!(left.eq((0..7).filter(|arrival| gone >> arrival & 1 == 0)), "{gone:b}");
        }
    }
}
