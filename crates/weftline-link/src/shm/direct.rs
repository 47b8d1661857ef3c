//! When the `shm` link lets one process reach into another: by fetching, or by mapping a region.

use std::io;
use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use weftline_sys::net::Socket;
use weftline_sys::process::{CopyError, User};

use super::Path;
use super::cross_copy::{Exposures, Fetcher, Ticket};
use super::grant::Grant;
use super::notice::Notice;
use crate::{Direct, Exposure, Fetch, LinkId, PathId, Rights, Share, Span, SpanMut};

/// From this length, the sender is granted about half of a fetch.
const LEAST_HALVED: usize = 128 << 10;

pub(super) struct DirectAccess {
    cross_copy: Option<bool>,
    exposures: Exposures,
    fetcher: Fetcher,
    /// The slots that each region has been passed to.
    shared: HashMap<u64, HashSet<usize>>,
}

/// The first `len` bytes of `parts`, and the rest.
fn split<'a>(parts: &[SpanMut<'a>], mut len: usize) -> [Vec<SpanMut<'a>>; 2] {
    let mut halves = [Vec::new(), Vec::new()];
    for part in parts {
        for (half, piece) in halves.iter_mut().zip([part.take(len), part.skip(len)]) {
            half.extend((!piece.is_empty()).then_some(piece));
        }
        len = len.saturating_sub(part.len());
    }
    halves
}

impl DirectAccess {
    pub fn new(cross_copy: Option<bool>) -> io::Result<Self> {
        Ok(Self {
            cross_copy,
            exposures: Exposures::new()?,
            fetcher: Fetcher::default(),
            shared: HashMap::new(),
        })
    }

    /// Meets a peer's process, as the kernel names it. Returns the process to fetch from, and whether it is our user's.
    pub fn meet(&self, process: Option<(i32, User)>) -> (Option<i32>, bool) {
        let pid = process.filter(|_| self.cross_copy != Some(false)).map(|(pid, _)| pid);
        let is_own_user = process.is_some_and(|(_, user)| user == User::current());
        pid.filter(|_| is_own_user).into_iter().for_each(weftline_sys::process::allow_copies_by);
        (pid, is_own_user)
    }

    /// Whether to fetch from `pid`, if that is not a matter of measuring.
    pub fn overruled(&self, pid: Option<i32>) -> Option<bool> {
        if pid.is_some() { self.cross_copy } else { Some(false) }
    }

    pub fn expose(&mut self, path: PathId, parts: &[Span<'_>], ticket: &mut Vec<u8>) -> Option<Exposure> {
        if self.cross_copy == Some(false) {
            return None;
        }
        Some(Exposure { link: LinkId::SHM, id: self.exposures.expose(path, parts, ticket)? })
    }

    pub fn retract(&mut self, exposure: Exposure) {
        self.exposures.retract(exposure.id);
    }

    pub fn fetch(&mut self, path: &mut Path, fetch: &Fetch<'_>) -> Direct {
        let (Some(pid), Some(ticket)) = (path.pid, Ticket::parse(fetch.ticket)) else {
            return Direct::Declined;
        };
        let len = fetch.into.iter().map(|part| part.len() as u64).sum();
        if !self.cross_copy.unwrap_or_else(|| path.pair.chooser.takes_fetch(len, fetch.total - fetch.offset))
        {
            return Direct::Declined;
        }
        let started = Instant::now();
        match self.copy(path, pid, &ticket, fetch, len as usize) {
            Ok(true) => {
                path.pair.chooser.fetched(len, started.elapsed());
                return Direct::Done;
            }
            Ok(false) | Err(CopyError::BadRange(_)) => {}
            Err(CopyError::Refused(error)) => {
                weftline_trace::log_later!(
                    INFO,
                    "cannot read the peer's memory; large messages take the pipelined copy: {error}"
                );
                path.pid = None;
                path.pair.review(started, Some(false));
            }
        }
        Direct::Declined
    }

    /// Fetches `len` bytes, with the sender's help if they are many and it is of our user.
    fn copy(
        &mut self,
        path: &mut Path,
        pid: i32,
        ticket: &Ticket,
        fetch: &Fetch<'_>,
        len: usize,
    ) -> Result<bool, CopyError> {
        let Path { pair, grants, may_write, .. } = path;
        if len >= LEAST_HALVED && *may_write {
            let own = grants.own_share(len);
            let [first, second] = split(fetch.into, own);
            let room =
                Vec::from_iter(second.iter().map(|part| [part.as_ptr().expose_provenance(), part.len()]));
            let wanted = ticket.wanted(fetch.offset + own as u64, &room);
            if let Some(grant) = grants.open(pair.grant_words().incoming, wanted) {
                pair.send_grant(grant);
                let fetched = self.fetcher.fetch(pid, ticket, fetch.offset, &first);
                let is_written = grants.settle(pair.grant_words().incoming, grant, || pair.line.is_dead());
                return Ok(
                    fetched? && (is_written || self.fetcher.fetch(pid, ticket, wanted.offset, &second)?)
                );
            }
        }
        self.fetcher.fetch(pid, ticket, fetch.offset, fetch.into)
    }

    /// Writes what the peer has granted, if we can. If not, it fetches that too.
    pub fn take_up(&mut self, id: PathId, path: &mut Path, grant: Grant) {
        if let Some(pid) = path.pid.filter(|_| path.may_write)
            && let Some(bytes) = self.exposures.find(id, grant.wanted)
            && let Err(CopyError::Refused(error)) =
                grant.take_up(path.pair.grant_words().outgoing, pid, &bytes)
        {
            weftline_trace::log_later!(INFO, "cannot write the peer's memory; it fetches alone: {error}");
            path.may_write = false;
        }
    }

    pub fn share(&mut self, slot: usize, socket: &Socket, share: Share<'_>) {
        // Whatever is mapped can be read.
        let backing = share.backing.filter(|_| share.rights.contains(Rights::READ));
        let Some(file) = backing.and_then(|backing| backing.file()) else { return };
        let Share { key, base, rights, .. } = share;
        let notice = Notice::Region { key, len: share.bytes.len() as u64, base, rights };
        match notice.send(socket, &[file]) {
            Ok(()) => _ = self.shared.entry(key).or_default().insert(slot),
            Err(error) => weftline_trace::log_later!(
                INFO,
                "cannot pass a region to a peer; frames will serve it: {error}"
            ),
        }
    }

    /// The slots to tell.
    pub fn unshare(&mut self, key: u64) -> HashSet<usize> {
        self.shared.remove(&key).unwrap_or_default()
    }
}
