//! Long messages, which their receiver reads from the sender's memory.
//!
//! Closing a registration does not stop a read that a software provider has begun to serve, and no read can be
//! cancelled. Only closing the endpoint does either. So a fetcher first asks for a *lease*, and both ends always know
//! whether memory is in use. The key opens exactly the message, and dies with its exposure.
//!
//! A receiver that takes one message at a time would wait a round trip for each lease. So while it reads one, it asks
//! *ahead* for the next, and gives that lease up if it is not wanted soon.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use weftline_mem::device::Block;

use super::fi::{Local, Remote};
use super::path::{Fetching, Path, Stage};
use super::rail::Request;
use super::wire::{Notice, notice};
use super::{Ofi, path_id};
use crate::{Direct, Exposure, Fetch, GpuLink, LinkId, PathEvent, PathId, Share, Span};

/// Where registering pins pages, two copies of less than this cost less.
const WORTH_A_REGISTRATION: usize = 256 << 10;
const MAX_FETCHES: usize = 64;
/// Room in more parts than this, or in parts that are shorter on average, is copied to.
const MAX_PARTS: usize = 64;
const MIN_PART_BYTES: usize = 4096;
/// How long memory that is wanted back may stay in use, before its rail is closed.
const GRACE: Duration = Duration::from_millis(20);

/// How long a lease that was asked for ahead is kept. It is well within the grace.
const AHEAD_TIME: Duration = Duration::from_millis(4);
/// Beside a longer read, a round trip counts for little.
const MOST_BYTES_BEFORE_AHEAD: u64 = 8 << 20;

pub struct Exposed {
    range: Range<usize>,
    gpu: Option<Block>,
    /// The stamp of the next on its path, or zero.
    next: u64,
}

/// The lease that has been asked for ahead.
#[derive(Clone, Copy)]
pub struct Ahead {
    slot: usize,
    stamp: u64,
    number: u64,
    until: Instant,
}

impl Ofi {
    /// The rail of a path on which the provider may reach this memory, which it would send in clear.
    fn direct_rail(&self, slot: usize, gpu: Option<&Block>) -> Option<usize> {
        let path = self.paths.get(slot).filter(|path| path.stage == Stage::Up && path.sealing.is_none())?;
        Some(path.rail).filter(|&rail| self.reads && (gpu.is_none() || self.offers[rail].reaches_gpus()))
    }

    pub(super) fn expose_range(
        &mut self,
        slot: usize,
        range: Range<usize>,
        gpu: Option<&Block>,
        ticket: &mut Vec<u8>,
    ) -> Option<Exposure> {
        let rail = self.direct_rail(slot, gpu)?;
        if range.len() < if self.offers[rail].pins() { WORTH_A_REGISTRATION } else { 1 } {
            return None;
        }
        // Whoever knows the stamp may read, on whichever rail.
        let stamp = getrandom::u64().ok()?;
        self.exposures.insert(stamp, Exposed { range, gpu: gpu.copied(), next: 0 });
        let last = std::mem::replace(&mut self.paths[slot].last_exposed, stamp);
        self.exposures.entry(last).and_modify(|last| last.next = stamp);
        ticket.push(LinkId::OFI.index() as u8);
        ticket.extend(stamp.to_le_bytes());
        Some(Exposure { link: LinkId::OFI, id: stamp })
    }

    pub(super) fn retract_exposure(&mut self, stamp: u64) {
        self.exposures.remove(&stamp);
        for index in 0..self.rails.len() {
            if self.rails[index].as_ref().is_some_and(|rail| rail.opened.contains_key(&stamp)) {
                self.reclaim(index, |link| {
                    link.rails[index].as_ref().is_some_and(|rail| rail.opened[&stamp].1 > 0)
                });
                self.rails[index].as_mut().map(|rail| rail.opened.remove(&stamp));
            }
        }
    }

    /// Waits a moment until memory is no longer `in_use` on a rail. If that does not come about, closes the rail.
    pub(super) fn reclaim(&mut self, index: usize, in_use: impl Fn(&Self) -> bool) {
        let mut end = None;
        while self.rails[index].is_some() && in_use(self) {
            let is_late = Instant::now() > *end.get_or_insert_with(|| Instant::now() + GRACE);
            self.flush_all();
            if !self.gather(index) && is_late {
                self.lose_rail(index, "its endpoint was closed, to stop a transfer that had been given up");
            }
        }
    }

    pub(super) fn start_fetch(
        &mut self,
        slot: usize,
        fetch: &Fetch<'_>,
        gpu: Option<&Block>,
    ) -> Option<Direct> {
        let (&link, stamp) = fetch.ticket.split_first()?;
        let stamp = u64::from_le_bytes(stamp.try_into().ok()?);
        let (index, wanted) =
            (self.direct_rail(slot, gpu)?, fetch.into.iter().map(|part| part.len()).sum::<usize>());
        let suits = fetch.into.len() == 1
            || (fetch.into.len() <= MAX_PARTS && wanted >= fetch.into.len() * MIN_PART_BYTES);
        if usize::from(link) != LinkId::OFI.index() || !suits || wanted == 0 {
            return None;
        } else if self.paths[slot].fetches.len() >= MAX_FETCHES {
            return Some(Direct::Later);
        }
        let (rail, mut into, mut registrations) = (self.rails[index].as_mut()?, Vec::new(), Vec::new());
        for part in fetch.into.iter().filter(|part| !part.is_empty()) {
            let (start, len) = (part.as_ptr().expose_provenance(), part.len());
            let registration = rail.sink(start..start + len, gpu).inspect_err(report).ok()?;
            into.push(Local {
                start,
                len,
                descriptor: registration.as_ref().map_or(0, |it| it.descriptor()),
            });
            registrations.extend(registration);
        }
        let number = match self.ahead.take_if(|ahead| (ahead.slot, ahead.stamp) == (slot, stamp)) {
            Some(ahead) => ahead.number,
            None => self.ask(slot, stamp),
        };
        self.rails[index].as_mut()?.sinks.insert(number, registrations);
        let fetching = self.paths[slot].fetches.get_mut(&number)?;
        (fetching.token, fetching.offset, fetching.into) = (Some(fetch.token), fetch.offset, into);
        self.start_reads(slot, number);
        Some(Direct::Started)
    }

    /// Asks for a lease, and returns its number.
    fn ask(&mut self, slot: usize, stamp: u64) -> u64 {
        self.leases_asked += 1;
        let number = self.leases_asked;
        self.paths[slot].fetches.insert(number, Fetching::default());
        self.notify(
            slot,
            Notice { kind: notice::ASK, fetch: number.into(), key: stamp.into(), ..Notice::default() },
        );
        number
    }

    /// Gives up the lease that was asked for ahead, if it has been granted, and its time is over or its path is `closing`.
    #[cold]
    pub(super) fn review_ahead(&mut self, closing: Option<usize>) {
        let Some(Ahead { slot, number, until, .. }) = self.ahead else { return };
        let is_granted = self.paths[slot].fetches[&number].grant.is_some();
        if closing == Some(slot) || (is_granted && Instant::now() >= until) {
            if is_granted {
                self.end_lease(slot, number);
            }
            self.end_fetch(slot, number, false);
        }
    }

    fn end_lease(&mut self, slot: usize, number: u64) {
        self.notify(slot, Notice { kind: notice::END, fetch: number.into(), ..Notice::default() });
    }

    fn notify(&mut self, slot: usize, notice: Notice) {
        self.paths[slot].outgoing.notices.push_back(notice);
        self.list(slot);
    }

    pub(super) fn take_notice(&mut self, slot: usize, told: Notice) -> io::Result<()> {
        let (path, fetch) = (&mut self.paths[slot], told.fetch.get());
        let is_asked = |path: &Path| path.fetches.get(&fetch).is_some_and(|fetch| fetch.grant.is_none());
        match told.kind {
            notice::END => {
                let opened = path
                    .leases
                    .remove(&fetch)
                    .and_then(|stamp| self.rails[path.rail].as_mut()?.opened.get_mut(&stamp));
                opened.into_iter().for_each(|(_, leases)| *leases -= 1);
            }
            _ if path.stage != Stage::Up => {}
            // An end may be overtaken by the next fetch's question.
            notice::ASK
                if path.leases.len().max(path.outgoing.notices.len()) < 4 * MAX_FETCHES
                    && !path.leases.contains_key(&fetch) =>
            {
                let answer = self.lease(slot, fetch, told.key.get());
                self.notify(
                    slot,
                    Notice { fetch: told.fetch, ..answer.unwrap_or(Notice { kind: notice::DENY, ..told }) },
                );
            }
            notice::GRANT if is_asked(path) => {
                path.fetches.entry(fetch).and_modify(|fetch| fetch.grant = Some(told));
                self.start_reads(slot, fetch);
            }
            notice::DENY if is_asked(path) => self.end_fetch(slot, fetch, false),
            _ => return Err(io::Error::other("the peer sent a notice that is malformed or out of turn")),
        }
        Ok(())
    }

    fn lease(&mut self, slot: usize, fetch: u64, stamp: u64) -> Option<Notice> {
        let Exposed { range, gpu, next } = self.exposures.get(&stamp)?;
        let index = self.direct_rail(slot, gpu.as_ref())?;
        let rail = self.rails[index].as_mut()?;
        if !rail.opened.contains_key(&stamp) {
            // SAFETY: the engine keeps the bytes readable until the retraction, which drops this.
            let registration = unsafe { rail.port.register(range.clone(), gpu.as_ref(), true) };
            rail.opened.insert(stamp, (registration.inspect_err(report).ok()?, 0));
        }
        let (registration, leases) = rail.opened.get_mut(&stamp)?;
        *leases += 1;
        self.paths[slot].leases.insert(fetch, stamp);
        let (Remote { address, key }, len) = (registration.remote(), range.len() as u64);
        Some(Notice {
            kind: notice::GRANT,
            key: key.into(),
            address: address.into(),
            len: len.into(),
            next: (*next).into(),
            ..Notice::default()
        })
    }

    /// Does nothing until a lease has been granted, and has a fetch.
    fn start_reads(&mut self, slot: usize, number: u64) {
        let Path { fetches, outgoing, rail, .. } = &mut self.paths[slot];
        let (Some(fetch), Some(rail)) = (fetches.get_mut(&number), &self.rails[*rail]) else { return };
        let (Some(grant), Some(_)) = (fetch.grant, fetch.token) else { return };
        let (parts, mut offset) = (std::mem::take(&mut fetch.into), fetch.offset);
        if offset.saturating_add(parts.iter().map(|part| part.len as u64).sum()) > grant.len.get() {
            self.end_lease(slot, number);
            return self.end_fetch(slot, number, false);
        }
        for part in parts {
            for done in (0..part.len).step_by(rail.port.read_bytes) {
                let into = Local {
                    start: part.start + done,
                    len: rail.port.read_bytes.min(part.len - done),
                    ..part
                };
                let from = Remote { address: grant.address.get().wrapping_add(offset), key: grant.key.get() };
                outgoing.requests.push_back(Request::Read { fetch: number, into, from });
                (fetch.reads, offset) = (fetch.reads + 1, offset + into.len as u64);
            }
        }
        let is_alone = fetches.len() == 1 && self.ahead.is_none();
        self.list(slot);
        if is_alone && grant.next != 0 && grant.len.get() <= MOST_BYTES_BEFORE_AHEAD {
            let (stamp, until) = (grant.next.get(), Instant::now() + AHEAD_TIME);
            self.ahead = Some(Ahead { slot, stamp, number: self.ask(slot, stamp), until });
        }
    }

    pub(super) fn end_read(&mut self, slot: usize, number: u64, outcome: Result<usize, String>) {
        let Some(fetch) = self.paths.get_mut(slot).and_then(|path| path.fetches.get_mut(&number)) else {
            return;
        };
        if let Err(why) = outcome {
            weftline_trace::log_later!(
                INFO,
                "a read through libfabric failed, so its message is copied: {why}"
            );
            fetch.has_failed = true;
        }
        fetch.reads -= 1;
        if let Fetching { reads: 0, has_failed, .. } = *fetch {
            self.end_lease(slot, number);
            self.has_ended_read = true;
            self.end_fetch(slot, number, !has_failed);
        }
    }

    fn end_fetch(&mut self, slot: usize, number: u64, ok: bool) {
        let path = &mut self.paths[slot];
        self.ahead.take_if(|ahead| ahead.number == number);
        self.rails[path.rail].as_mut().map(|rail| rail.sinks.remove(&number));
        if let Some(token) = path.fetches.remove(&number).and_then(|fetch| fetch.token)
            && matches!(path.stage, Stage::Up | Stage::Failed)
        {
            self.news.push(path_id(slot), PathEvent::Finished { token, ok });
        }
    }
}

fn report(error: &io::Error) {
    weftline_trace::log_later!(INFO, "a long message is copied, since libfabric cannot register it: {error}");
}

impl GpuLink for Ofi {
    fn distance(&mut self, path: PathId, block: &Block) -> usize {
        self.direct_rail(path.slot(), Some(block)).unwrap_or(usize::MAX)
    }

    unsafe fn expose(&mut self, path: PathId, block: &Block, ticket: &mut Vec<u8>) -> Option<Exposure> {
        self.expose_range(path.slot(), block.start..block.start + block.len, Some(block), ticket)
    }

    unsafe fn fetch(&mut self, path: PathId, block: &Block, fetch: Fetch<'_>) -> Direct {
        self.start_fetch(path.slot(), &fetch, Some(block)).unwrap_or(Direct::Declined)
    }

    /// The owner's processor serves its regions.
    unsafe fn share(&mut self, _path: PathId, _block: &Block, _share: Share<'_>) {}
}

/// The addresses of memory that is in one piece.
pub fn whole(parts: &[Span<'_>]) -> Option<Range<usize>> {
    let [only] = parts else { return None };
    let start = only.as_ptr().expose_provenance();
    Some(start..start + only.len())
}
