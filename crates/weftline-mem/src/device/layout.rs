//! A caller's pieces, cut so that each lies in one allocation.

use std::collections::BTreeMap;

use super::driver::Allocation;
use super::{DeviceError, Result};

/// So that a ticket can give a run's length in 32 bits.
const LONGEST_RUN: usize = 1 << 30;
/// In place of an allocation's index.
const ON_HOST: u32 = u32::MAX;

/// Adjacent bytes of one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub address: usize,
    /// Where it starts among the buffer's bytes.
    offset: usize,
    pub len: u32,
    pub allocation: u32,
}

#[derive(Default)]
pub(super) struct Layout {
    pub runs: Vec<Run>,
    pub len: usize,
    pub allocations: Vec<Allocation>,
    pub first_on_host: Option<usize>,
}

impl Layout {
    /// Calls `locate` once for each allocation, however many pieces lie in it. Its `None` is host memory.
    pub(super) fn new(
        locate: &impl Fn(usize) -> Result<Option<Allocation>>,
        mut pieces: impl Iterator<Item = (usize, usize)>,
    ) -> Result<Self> {
        let mut layout = Self { runs: Vec::with_capacity(pieces.size_hint().0), ..Self::default() };
        let mut by_start = BTreeMap::new();
        let mut next = pieces.next();
        while let Some((start, len)) = next {
            layout.add(locate, &mut by_start, start, len)?;
            next = layout.add_neighbours(&mut pieces);
        }
        Ok(layout)
    }

    /// Adds pieces while they lie in the latest run's allocation, as most of a long list do, and
    /// returns the first that does not.
    fn add_neighbours(
        &mut self,
        pieces: &mut impl Iterator<Item = (usize, usize)>,
    ) -> Option<(usize, usize)> {
        let allocation = self.runs.last().map_or(ON_HOST, |run| run.allocation);
        let (start, room) = self.allocations.get(allocation as usize).map_or((0, 0), |it| (it.start, it.len));
        // Locals, so that the loop keeps them in registers.
        let (mut runs, mut offset) = (std::mem::take(&mut self.runs), self.len);
        let stranger = pieces.find(|&(address, len)| {
            let within = address.wrapping_sub(start);
            let is_inside = within < room && len <= room - within && (1..=LONGEST_RUN).contains(&len);
            if is_inside {
                runs.push(Run { address, offset, len: len as u32, allocation });
                offset += len;
            }
            !is_inside
        });
        (self.runs, self.len) = (runs, offset);
        stranger
    }

    fn add(
        &mut self,
        locate: &impl Fn(usize) -> Result<Option<Allocation>>,
        by_start: &mut BTreeMap<usize, usize>,
        start: usize,
        len: usize,
    ) -> Result<()> {
        let beyond = |end| DeviceError::OutOfRange { start, len, end };
        let end = start.checked_add(len).ok_or_else(|| beyond(usize::MAX))?;
        let mut address = start;
        while address < end {
            let (allocation, limit) = match self.look_up(locate, by_start, address)? {
                Some(index) => (index as u32, self.allocations[index].start + self.allocations[index].len),
                None if address != start => return Err(beyond(address)),
                None => {
                    self.first_on_host.get_or_insert(address);
                    (ON_HOST, end)
                }
            };
            while address < end.min(limit) {
                let len = (end.min(limit) - address).min(LONGEST_RUN);
                self.runs.push(Run { address, offset: self.len, len: len as u32, allocation });
                (address, self.len) = (address + len, self.len + len);
            }
        }
        Ok(())
    }

    /// `by_start` has every allocation but the first, so that most buffers need no map.
    fn look_up(
        &mut self,
        locate: &impl Fn(usize) -> Result<Option<Allocation>>,
        by_start: &mut BTreeMap<usize, usize>,
        address: usize,
    ) -> Result<Option<usize>> {
        let nearest = by_start.range(..=address).next_back().map(|known| *known.1);
        let holds = |&index: &usize| self.allocations.get(index).is_some_and(|known| known.holds(address));
        if let Some(index) = nearest.into_iter().chain([0]).find(holds) {
            return Ok(Some(index));
        }
        let Some(found) = locate(address)? else { return Ok(None) };
        if !found.holds(address) {
            return Err(DeviceError::NotOnDevice { address });
        }
        match self.allocations.first() {
            Some(first) if first.vendor != found.vendor => return Err(DeviceError::MixedVendors),
            Some(_) => _ = by_start.insert(found.start, self.allocations.len()),
            None => {}
        }
        self.allocations.push(found);
        Ok(Some(self.allocations.len() - 1))
    }

    /// The runs that make up `len` bytes from `offset`.
    pub(super) fn walk(&self, offset: usize, len: usize) -> impl Iterator<Item = Run> {
        let first = self.runs.partition_point(|run| run.offset + run.len as usize <= offset);
        self.runs[first..].iter().map_while(move |&run| {
            let (from, to) = (run.offset.max(offset), (run.offset + run.len as usize).min(offset + len));
            (from < to).then(|| Run {
                address: run.address + (from - run.offset),
                offset: from,
                len: (to - from) as u32,
                ..run
            })
        })
    }

    /// `len` bytes from `offset`, which it has.
    pub(super) fn part(&self, offset: usize, len: usize) -> Self {
        Self {
            runs: self.walk(offset, len).map(|run| Run { offset: run.offset - offset, ..run }).collect(),
            len,
            allocations: self.allocations.clone(),
            first_on_host: self.first_on_host,
        }
    }

    /// Removes the first `len` bytes, which it has, and returns them.
    pub(super) fn split_off_front(&mut self, len: usize) -> Self {
        let (mut front, rest) = (self.part(0, len), self.part(len, self.len - len));
        // An empty part still has an address.
        front.runs.extend(self.runs.first().filter(|_| len == 0).map(|&run| Run { len: 0, ..run }));
        *self = rest;
        front
    }
}
