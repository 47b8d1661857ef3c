//! Who is behind an endpoint, for people. A peer says so itself, so it can narrow what the peer may do and never widen it.

use std::fmt;

use weftline_link::Span;

use crate::peer::Peer;

const NO_RANK: u32 = u32::MAX;
const MOST_HOST_BYTES: usize = 64;

/// A process of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Identity {
    pub rank: Option<u32>,
    pub pid: u32,
    pub user: u32,
    pub host: String,
}

impl Identity {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let numbers = [self.rank.unwrap_or(NO_RANK), self.pid, self.user].map(u32::to_le_bytes);
        let host = &self.host[..self.host.floor_char_boundary(MOST_HOST_BYTES)];
        [numbers.as_flattened(), host.as_bytes(), &[0]].concat()
    }

    /// What follows the host's name is for later releases.
    pub(crate) fn decode(payload: Span<'_>) -> Option<Self> {
        let bytes = payload.to_vec();
        let (numbers, rest) = bytes.split_first_chunk::<12>()?;
        let [rank, pid, user] = std::array::from_fn(|at| u32::from_le_bytes(numbers.as_chunks().0[at]));
        let host = rest[..rest.len().min(MOST_HOST_BYTES)].split(|&byte| byte == 0).next()?;
        Some(Self {
            rank: (rank != NO_RANK).then_some(rank),
            pid,
            user,
            host: weftline_trace::printable(host),
        })
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(f, "rank {rank} on host {}", self.host),
            None => write!(f, "process {} on host {}", self.pid, self.host),
        }
    }
}

/// What messages and logs call a peer.
pub(crate) fn title(peer: Peer, identity: Option<&Identity>) -> String {
    identity.map_or_else(|| format!("{peer:?}"), |identity| format!("{identity} ({peer:?})"))
}

#[test]
fn identity_is_pinned_and_a_peers_host_stays_one_line() {
    let identity = Identity { rank: Some(2), pid: 0x104, user: 7, host: "b".into() };
    assert_eq!(identity.encode(), b"\x02\0\0\0\x04\x01\0\0\x07\0\0\0b\0");
    let longer = [&identity.encode()[..], b"later"].concat();
    assert_eq!(Identity::decode(longer[..].into()), Some(identity));
    let odd = Identity { host: format!("a\nb{}", "x".repeat(99)), ..Identity::default() };
    let title = title(Peer::from_index(3), Identity::decode(odd.encode()[..].into()).as_ref());
    assert_eq!(title, format!("process 0 on host a\\nb{} (peer 3)", "x".repeat(61)));
    assert_eq!(Identity::decode([0; 11][..].into()), None);
}
