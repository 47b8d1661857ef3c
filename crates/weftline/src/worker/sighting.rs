//! Something that waits, as the layer that holds it reports it.

use weftline_proto::Peer;

use super::waiters::Topic;
use crate::status::What;

/// What tells a wait from others of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Detail {
    None,
    /// A context, a tag and its mask.
    Tag(u16, u64, u64),
    Port(u16),
    /// A notification's data, unless any will do.
    Data(Option<u64>),
    /// A name, the group's own number here, and the collective's in the group.
    Collective(&'static str, u32, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Wanted {
    pub what: What,
    pub peer: Option<Peer>,
    pub detail: Detail,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sighting {
    pub wanted: Wanted,
    pub len: usize,
    /// The engine's serial when it began.
    pub serial: u64,
    /// What a thread that is blocked on it waits for.
    pub topic: Option<Topic>,
}

impl Sighting {
    pub fn new(
        (what, peer, detail): (What, Option<Peer>, Detail),
        serial: u64,
        topic: Option<Topic>,
    ) -> Self {
        Self { wanted: Wanted { what, peer, detail }, len: 0, serial, topic }
    }
}
