//! The handshakes under way, found by index, by whom they call, and by deadline.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Instant;

use slab::Slab;

use super::attempt::Attempt;
use super::contact::Target;
use super::noise::Secret;
use crate::EndpointId;
use crate::descriptors::{Counted, Use};

pub(super) enum Role {
    Dial(EndpointId, Target),
    Introduce(u64, SocketAddr),
    /// With the number and key of the listener that it came to, if any.
    Accept(Option<(u64, Secret)>),
}

/// Whom a call of ours is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Callee {
    Peer(EndpointId),
    Introduction(u64),
}

impl Role {
    fn callee(&self) -> Option<Callee> {
        match *self {
            Self::Dial(id, _) => Some(Callee::Peer(id)),
            Self::Introduce(request, _) => Some(Callee::Introduction(request)),
            Self::Accept(_) => None,
        }
    }
}

pub(super) struct Greeting {
    pub attempt: Attempt,
    /// It never changes.
    pub role: Role,
    pub began: Instant,
    deadline: Instant,
    /// Its descriptor, if it is local.
    _counted: Option<Counted>,
}

impl Greeting {
    pub fn deadline(&self) -> Instant {
        self.deadline
    }
}

#[derive(Default)]
pub(super) struct Greetings {
    all: Slab<Greeting>,
    deadlines: BTreeSet<(Instant, usize)>,
    calls: BTreeSet<(Callee, usize)>,
    /// The deadlines of those that others began.
    strangers: BTreeSet<(Instant, usize)>,
    /// How many are local, by [`Use`].
    local: [usize; 2],
}

impl Greetings {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn has_local(&self, what: Use) -> bool {
        self.local[what as usize] > 0
    }

    /// The index that the next will get.
    pub fn vacant_index(&self) -> usize {
        self.all.vacant_key()
    }

    pub fn insert(&mut self, attempt: Attempt, role: Role, deadline: Instant) {
        let index = self.vacant_index();
        match role.callee() {
            Some(callee) => self.calls.insert((callee, index)),
            None => self.strangers.insert((deadline, index)),
        };
        self.deadlines.insert((deadline, index));
        let what = Use::of_call(role.callee().is_some());
        self.local[what as usize] += usize::from(attempt.local);
        self.all.insert(Greeting {
            _counted: attempt.local.then(|| what.count()),
            attempt,
            role,
            began: Instant::now(),
            deadline,
        });
    }

    pub fn remove(&mut self, index: usize) -> Option<Greeting> {
        let greeting = self.all.try_remove(index)?;
        match greeting.role.callee() {
            Some(callee) => self.calls.remove(&(callee, index)),
            None => self.strangers.remove(&(greeting.deadline, index)),
        };
        self.deadlines.remove(&(greeting.deadline, index));
        self.local[Use::of_call(greeting.role.callee().is_some()) as usize] -=
            usize::from(greeting.attempt.local);
        Some(greeting)
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut Greeting> {
        self.all.get_mut(index)
    }

    pub fn set_deadline(&mut self, index: usize, deadline: Instant) {
        let old = std::mem::replace(&mut self.all[index].deadline, deadline);
        for set in [&mut self.deadlines, &mut self.strangers] {
            if set.remove(&(old, index)) {
                set.insert((deadline, index));
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|first| first.0)
    }

    /// The indices of those whose deadlines have come.
    pub fn late(&self, now: Instant) -> Vec<usize> {
        self.deadlines.range(..=(now, usize::MAX)).map(|&(_, index)| index).collect()
    }

    pub fn calls_to(&self, callee: Callee) -> impl Iterator<Item = (usize, &Greeting)> {
        self.calls.range((callee, 0)..=(callee, usize::MAX)).map(|&(_, index)| (index, &self.all[index]))
    }

    pub fn remove_calls_to(&mut self, callee: Callee) -> Vec<Greeting> {
        let indices = Vec::from_iter(self.calls_to(callee).map(|(index, _)| index));
        indices.into_iter().filter_map(|index| self.remove(index)).collect()
    }

    /// Drops strangers, the longest silent first, while more than `most` are left or their deadlines come by `by`.
    /// Returns whether there were any.
    pub fn drop_strangers(&mut self, most: usize, by: Option<Instant>) -> bool {
        let before = self.strangers.len();
        while let Some(&(deadline, index)) = self.strangers.first()
            && (self.strangers.len() > most || Some(deadline) <= by)
        {
            self.remove(index);
        }
        self.strangers.len() < before
    }
}

impl std::ops::Index<usize> for Greetings {
    type Output = Greeting;

    fn index(&self, index: usize) -> &Greeting {
        &self.all[index]
    }
}

impl std::ops::IndexMut<usize> for Greetings {
    fn index_mut(&mut self, index: usize) -> &mut Greeting {
        &mut self.all[index]
    }
}
