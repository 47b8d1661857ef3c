//! What programs are told of a peer's paths.

use std::fmt;

use weftline_link::{LinkId, PathInfo};

use crate::Peer;

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// It began to work.
    Up,
    /// Short messages take it from now on.
    Leads,
    /// Nothing gets through, but it may recover.
    Stalled,
    /// It recovered.
    Healed,
    /// It is dead. A new path is dialled in its place.
    Down,
}

/// News of one path to one peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathChange {
    /// Whom the path leads to.
    pub peer: Peer,
    /// That peer's rank and host, for people, once it has said them.
    pub name: String,
    /// Its link, such as `tcp`.
    pub link: &'static str,
    /// Its two ends, for people.
    pub route: String,
    /// What happened.
    pub change: Change,
    /// Why it stalled or died, for people. Otherwise empty.
    pub reason: String,
}

impl PathChange {
    pub(crate) fn new(
        (peer, name): (Peer, String),
        link: LinkId,
        info: &PathInfo,
        change: Change,
        reason: &str,
    ) -> Self {
        Self { peer, name, link: link.name(), route: info.route.clone(), change, reason: reason.into() }
    }
}

impl fmt::Display for PathChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.change {
            Change::Up => "is up",
            Change::Leads => "leads",
            Change::Stalled => "has stalled: ",
            Change::Healed => "has healed",
            Change::Down => "is down: ",
        };
        write!(f, "{}: {} {} {what}{}", self.name, self.link, self.route, self.reason)
    }
}

/// How often each [`Change`] has happened to a peer's paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct PathCounters {
    pub up: u64,
    pub leads: u64,
    pub stalled: u64,
    pub healed: u64,
    pub down: u64,
    /// How many times a path became active in place of one that had stalled or died.
    pub failovers: u64,
    /// How many encrypted records have failed their integrity check, at either end. What they held was sent again.
    pub rejected: u64,
}

impl PathCounters {
    pub(crate) fn count(&mut self, change: Change) {
        *match change {
            Change::Up => &mut self.up,
            Change::Leads => &mut self.leads,
            Change::Stalled => &mut self.stalled,
            Change::Healed => &mut self.healed,
            Change::Down => &mut self.down,
        } += 1;
    }
}
