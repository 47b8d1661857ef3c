//! A network card that reaches memory by itself, some time after it is asked to.

use std::collections::BTreeMap;

use weftline_link::{Access, Direct, Exposure, Fetch, LinkId, PathEvent, Share, Span, SpanMut};

use super::{Event, Network, SECOND, Stage};
use crate::memory::keep;

#[derive(Default)]
pub struct Cards {
    /// By ticket number. `None` has been retracted.
    exposures: Vec<Option<Vec<SpanMut<'static>>>>,
    /// By owner and key.
    regions: BTreeMap<(usize, u64), SpanMut<'static>>,
}

pub struct Work {
    token: u64,
    /// Our side of the copy.
    near: Vec<SpanMut<'static>>,
    offset: usize,
    far: Far,
}

#[derive(Clone, Copy)]
enum Far {
    Exposure(usize),
    Region { key: u64, write: bool },
}

/// Copies up to `most` bytes between `near` and what lies at `offset` in `far`.
fn copy(near: &[SpanMut<'_>], far: &[SpanMut<'_>], mut offset: usize, mut most: usize, write: bool) {
    let mut far = far.iter().copied();
    let mut there = SpanMut::from(&mut [][..]);
    for mut here in near.iter().copied() {
        while !here.is_empty() && most > 0 {
            while there.is_empty() {
                let next = far.next().expect("the card was asked for bytes that are not there");
                (there, offset) = (next.skip(offset), offset.saturating_sub(next.len()));
            }
            let len = if write {
                there.take(most).copy_from(here.span())
            } else {
                here.take(most).copy_from(there.span())
            };
            (here, there, most) = (here.skip(len), there.skip(len), most - len);
        }
    }
}

impl Network {
    pub(super) fn expose(
        &mut self,
        end: usize,
        parts: &[Span<'_>],
        ticket: &mut Vec<u8>,
    ) -> Option<Exposure> {
        let rail = self.ends[end].rail;
        let link =
            Some(self.rails[rail].link).filter(|&link| link == LinkId::VERBS || link == LinkId::SHM)?;
        let id = self.cards.exposures.len() as u64;
        self.cards.exposures.push(Some(parts.iter().copied().map(keep).collect()));
        ticket.extend([link.index() as u8].into_iter().chain(id.to_le_bytes()));
        Some(Exposure { link, id })
    }

    pub(super) fn retract(&mut self, exposure: Exposure) {
        assert!(
            self.cards.exposures[exposure.id as usize].take().is_some(),
            "an exposure was retracted twice"
        );
    }

    pub fn live_exposures(&self) -> usize {
        self.cards.exposures.iter().flatten().count()
    }

    pub(super) fn fetch(&mut self, end: usize, fetch: &Fetch<'_>) -> Direct {
        if self.random.percent(5) {
            return Direct::Declined;
        }
        let far = Far::Exposure(u64::from_le_bytes(fetch.ticket[1..].try_into().unwrap()) as usize);
        let near = fetch.into.iter().map(|part| keep(part.span())).collect();
        self.start(end, Work { token: fetch.token, near, offset: fetch.offset as usize, far })
    }

    pub(super) fn share(&mut self, end: usize, share: &Share<'_>) {
        if self.rails[self.ends[end].rail].link == LinkId::VERBS {
            self.cards.regions.insert((self.ends[end].node, share.key), keep(share.bytes));
            self.report(end ^ 1, PathEvent::Shared(share.key));
        }
    }

    pub(super) fn unshare(&mut self, node: usize, key: u64) {
        self.cards.regions.remove(&(node, key));
    }

    pub(super) fn access(
        &mut self,
        end: usize,
        key: u64,
        offset: u64,
        what: Access<'_>,
        token: u64,
    ) -> Direct {
        let (near, write) = match what {
            Access::Put(bytes) => (bytes, true),
            Access::Get(bytes) => (bytes.span(), false),
            _ => return Direct::Declined,
        };
        self.start(
            end,
            Work { token, near: vec![keep(near)], offset: offset as usize, far: Far::Region { key, write } },
        )
    }

    fn start(&mut self, end: usize, work: Work) -> Direct {
        let rail = self.rails[self.ends[end].rail];
        if rail.link == LinkId::SHM {
            return if self.perform(end, &work, usize::MAX) { Direct::Done } else { Direct::Declined };
        }
        let len: usize = work.near.iter().map(|part| part.len()).sum();
        // A card keeps its order, so nothing passes the work that a cut has spoiled.
        if !self.ends[end].severed {
            self.ends[end].work.push_back(work);
        }
        self.after(2 * rail.delay_ns + len as u64 * 1000 / rail.bytes_per_us, Event::CardWork(end));
        Direct::Started
    }

    fn perform(&mut self, end: usize, work: &Work, most: usize) -> bool {
        let (far, write) = match work.far {
            Far::Exposure(id) => (self.cards.exposures[id].as_deref(), false),
            Far::Region { key, write } => {
                (self.cards.regions.get(&(self.ends[end ^ 1].node, key)).map(std::slice::from_ref), write)
            }
        };
        let far = far.filter(|_| self.ends[end ^ 1].stage != Stage::Closed);
        far.map(|far| copy(&work.near, far, work.offset, most, write)).is_some()
    }

    pub(super) fn do_card_work(&mut self, end: usize) {
        if self.ends[end].work.is_empty() || self.is_held(end) {
            return;
        }
        if let Some(work) = self.ends[end].work.pop_front() {
            let ok = self.perform(end, &work, usize::MAX);
            self.report(end, PathEvent::Finished { token: work.token, ok });
            self.after(self.rails[self.ends[end].rail].delay_ns, Event::CardWork(end));
        }
    }

    /// The path has died in the middle of whatever its card was doing.
    pub(super) fn spoil_card_work(&mut self, end: usize) {
        if let Some(work) = self.ends[end].work.pop_front().filter(|_| self.ends[end].stage == Stage::Up) {
            let most = self.random.below(work.near.iter().map(|part| part.len()).sum::<usize>() + 1);
            self.perform(end, &work, most);
            if let Far::Region { key, write: true } = work.far {
                let delay_ns = self.random.time_below(SECOND);
                self.after(
                    delay_ns,
                    Event::LateWrite(end ^ 1, key, work.offset, work.near[0].span().to_vec()),
                );
            }
        }
        self.ends[end].work.clear();
    }

    /// Only closing the path at the target stops it.
    pub(super) fn write_late(&mut self, end: usize, key: u64, offset: usize, bytes: &[u8]) {
        let region = self.cards.regions.get(&(self.ends[end].node, key));
        if let Some(region) = region.filter(|_| self.ends[end].stage != Stage::Closed) {
            region.skip(offset).copy_from(bytes.into());
        }
    }
}
