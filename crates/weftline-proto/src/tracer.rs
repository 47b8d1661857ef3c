//! The notes from which the engine's activity records are made.
//!
//! What a record needs from the start of some work is kept here, by the work's serial, so that no queue
//! grows for it. Work that began while tracing was off has no note, and so no record.

use hashbrown::HashMap;
use weftline_link::LinkId;
use weftline_trace::hook::{Origin, Ticks};
use weftline_trace::{hook, is_on};

use crate::completion::Kind;
use crate::frame::Label;
use crate::peer::Peer;

/// A note has a slot, and needs no hashing, until this many newer serials have been given out.
const RECENT: usize = 256;
/// Work that ends while tracing is off leaves its note behind, so there is a limit.
const MOST_OLDER: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Activity {
    Receive,
    /// The values of its `received` record.
    Arrival {
        remote: u64,
        link: LinkId,
        number: u64,
    },
    QueuedSend,
    Rendezvous(usize),
    Access(Kind, usize),
    Failover,
}

#[derive(Clone, Copy)]
pub(crate) struct Note {
    serial: u64,
    pub origin: Origin,
    pub work: Activity,
}

#[derive(Default)]
pub(crate) struct Tracer {
    /// This endpoint's public name.
    pub name: u64,
    /// Empty until the first note.
    recent: Vec<Option<Note>>,
    older: HashMap<u64, Note>,
    /// How many sends have not completed, as far as tracing has seen.
    pub sending: usize,
    /// The depths of the queues at the last sample, and its time.
    pub sampled: [usize; 3],
    pub sampled_at: Ticks,
}

/// When some work begins, if anything is traced.
#[inline(always)]
pub(crate) fn begin() -> Option<Origin> {
    is_on().then(Origin::now)
}

pub(crate) fn peer_number(peer: Peer) -> u64 {
    peer.index().into()
}

#[inline(always)]
pub(crate) fn message_values(
    [own, remote]: [u64; 2],
    peer: Peer,
    link: LinkId,
    label: Label,
    len: usize,
    count: u64,
) -> [u64; 8] {
    [own, remote, peer_number(peer), link.index() as u64, label.context.into(), label.tag, len as u64, count]
}

impl Tracer {
    #[inline]
    pub fn note(&mut self, serial: u64, origin: Origin, work: Activity) {
        if self.recent.is_empty() {
            self.recent = vec![None; RECENT];
        }
        let old = self.recent[serial as usize % RECENT].replace(Note { serial, origin, work });
        if let Some(old) = old.filter(|old| old.serial != serial) {
            if self.older.len() == MOST_OLDER {
                self.older.clear();
            }
            self.older.insert(old.serial, old);
        }
    }

    #[inline]
    pub fn take(&mut self, serial: u64) -> Option<Note> {
        let recent = self.recent.get_mut(serial as usize % RECENT)?.take_if(|note| note.serial == serial);
        recent.or_else(|| self.older.remove(&serial))
    }

    pub fn origin_of(&mut self, serial: u64) -> Option<Origin> {
        self.take(serial).inspect(|note| self.note(serial, note.origin, note.work)).map(|note| note.origin)
    }

    /// Some work has ended with nothing to record.
    #[inline(always)]
    pub fn forget(&mut self, serial: u64) {
        if is_on() {
            self.take(serial);
        }
    }

    /// A piece of a transfer has been copied or fetched.
    #[inline(always)]
    pub fn copied(&self, peer: Peer, began: Option<Origin>, link: LinkId, offset: u64, len: usize) {
        if let Some(began) = began.filter(|_| len > 0) {
            let values = [self.name, peer_number(peer), link.index() as u64, offset, len as u64];
            hook::record(weftline_trace::Op::Copy, began, hook::now(), values);
        }
    }
}

#[test]
fn faults_and_links_have_their_names_in_traces() {
    use weftline_trace::Arg;

    use crate::completion::Fault;
    for (fault, name) in
        [(Fault::Cancelled, "cancelled"), (Fault::BadKey, "bad_key"), (Fault::Device, "device")]
    {
        assert_eq!(Arg::Error.value(fault as u64).to_string(), name);
    }
    assert!(Arg::LINKS.starts_with(&LinkId::FIRST_NAMES) && Arg::LINKS.len() == LinkId::COUNT);
}
