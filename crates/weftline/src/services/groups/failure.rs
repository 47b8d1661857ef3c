//! Why a group has failed, as its ranks tell each other.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::error::{Error, GroupFault};

/// So many ranks are named in words, and so many are sent by number. With the words, those fit one frame.
const MOST_NAMED: usize = 8;
const MOST_SENT: usize = 1024;
const MOST_REASON_BYTES: usize = 2048;
const FAULTS: [GroupFault; 4] =
    [GroupFault::Mismatch, GroupFault::Lost, GroupFault::TimedOut, GroupFault::Aborted];

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    /// The first collective that fails. An earlier one may still end well.
    pub from: u64,
    pub fault: GroupFault,
    pub ranks: Vec<usize>,
    pub reason: String,
}

/// The ranks follow it, and then the reason.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    from: U64,
    fault: U16,
    ranks: U16,
}

/// The first few, as `name` gives them.
pub(crate) fn list(ranks: &[usize], name: impl Fn(usize) -> String) -> String {
    let mut names = Vec::from_iter(ranks.iter().take(MOST_NAMED).map(|&rank| name(rank)));
    names.extend((ranks.len() > MOST_NAMED).then(|| format!("{} more", ranks.len() - MOST_NAMED)));
    match names.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}

impl Failure {
    pub fn encode(&self) -> Vec<u8> {
        let ranks = Vec::from_iter(self.ranks.iter().take(MOST_SENT).map(|&rank| U32::new(rank as u32)));
        let head = Head {
            from: self.from.into(),
            fault: (self.fault as u16).into(),
            ranks: (ranks.len() as u16).into(),
        };
        let reason = &self.reason[..self.reason.floor_char_boundary(MOST_REASON_BYTES)];
        [head.as_bytes(), ranks.as_bytes(), reason.as_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (head, rest) = Head::ref_from_prefix(bytes).ok()?;
        let (ranks, reason) = <[U32]>::ref_from_prefix_with_elems(rest, head.ranks.get().into()).ok()?;
        Some(Self {
            from: head.from.get(),
            fault: FAULTS.into_iter().find(|&fault| fault as u16 == head.fault.get())?,
            ranks: ranks.iter().map(|rank| rank.get() as usize).collect(),
            reason: String::from_utf8_lossy(reason).into(),
        })
    }
}

impl From<Failure> for Error {
    fn from(Failure { fault, ranks, reason, .. }: Failure) -> Self {
        Self::Group { fault, ranks, reason }
    }
}

#[test]
fn the_longest_failure_fits_a_frame_and_a_cut_one_is_refused() {
    let ranks = Vec::from_iter(0..5000);
    let bytes = Failure { from: 7, fault: GroupFault::TimedOut, ranks, reason: "é".repeat(5000) }.encode();
    let Failure { from, fault, ranks, reason } = Failure::decode(&bytes).unwrap();
    assert_eq!(
        (from, fault, ranks.len(), reason.len()),
        (7, GroupFault::TimedOut, MOST_SENT, MOST_REASON_BYTES)
    );
    assert!(bytes.len() <= crate::limits::MAX_INJECT && Failure::decode(&bytes[..100]).is_none());
    assert_eq!(list(&ranks[..10], |rank| rank.to_string()), "0, 1, 2, 3, 4, 5, 6, 7 and 2 more");
}
