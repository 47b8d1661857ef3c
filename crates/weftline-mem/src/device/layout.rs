//! A caller's pieces, cut so that each lies in one allocation.

use std::collections::BTreeMap;

use super::driver::Allocation;
use super::{DeviceError, Drivers, Place, Result};

/// So that a ticket can give a run's length in 32 bits.
const LONGEST_RUN: usize = 1 << 30;
/// In place of an allocation's index.
pub(super) const ON_HOST: u32 = u32::MAX;

/// Adjacent bytes of one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub address: usize,
    pub len: usize,
    pub allocation: u32,
}

#[derive(Default)]
pub(super) struct Layout {
    /// Each with the offset at which it ends.
    runs: Vec<(Run, usize)>,
    pub allocations: Vec<Allocation>,
    pub first_on_host: Option<usize>,
}

impl Layout {
    /// Asks the driver once for each allocation, however many pieces lie in it.
    pub(super) fn new(drivers: &Drivers, pieces: impl Iterator<Item = (usize, usize)>) -> Result<Self> {
        let mut layout = Self { runs: Vec::with_capacity(pieces.size_hint().0), ..Self::default() };
        let mut by_start = BTreeMap::new();
        let mut latest = 0;
        for (start, len) in pieces {
            let beyond = |end| DeviceError::OutOfRange { start, len, end };
            let end = start.checked_add(len).ok_or_else(|| beyond(usize::MAX))?;
            let mut address = start;
            while address < end {
                if !layout.allocations.get(latest).is_some_and(|held| held.holds(address)) {
                    match layout.look_up(drivers, &mut by_start, address)? {
                        Some(index) => latest = index,
                        None if address != start => return Err(beyond(address)),
                        None => {
                            layout.first_on_host.get_or_insert(address);
                            layout.push(Run { address, len, allocation: ON_HOST });
                            break;
                        }
                    }
                }
                let held = &layout.allocations[latest];
                let len = (end.min(held.start + held.len) - address).min(LONGEST_RUN);
                layout.push(Run { address, len, allocation: latest as u32 });
                address += len;
            }
        }
        Ok(layout)
    }

    #[cold]
    fn look_up(
        &mut self,
        drivers: &Drivers,
        by_start: &mut BTreeMap<usize, usize>,
        address: usize,
    ) -> Result<Option<usize>> {
        if let Some((_, &index)) = by_start.range(..=address).next_back()
            && self.allocations[index].holds(address)
        {
            return Ok(Some(index));
        }
        let Place::Device(found) = drivers.locate(address)? else { return Ok(None) };
        if !found.holds(address) {
            return Err(DeviceError::NotOnDevice { address });
        }
        if self.allocations.first().is_some_and(|first| first.vendor != found.vendor) {
            return Err(DeviceError::MixedVendors);
        }
        by_start.insert(found.start, self.allocations.len());
        self.allocations.push(found);
        Ok(Some(self.allocations.len() - 1))
    }

    #[inline]
    fn push(&mut self, run: Run) {
        self.runs.push((run, self.len() + run.len));
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.runs.last().map_or(0, |last| last.1)
    }

    pub(super) fn run_count(&self) -> usize {
        self.runs.len()
    }

    /// The runs that make up `len` bytes from `offset`.
    pub(super) fn walk(&self, offset: usize, len: usize) -> impl Iterator<Item = Run> {
        let first = self.runs.partition_point(|run| run.1 <= offset);
        self.runs[first..].iter().map_while(move |&(run, end)| {
            let start = end - run.len;
            let (from, to) = (start.max(offset), end.min(offset + len));
            (from < to).then(|| Run { address: run.address + (from - start), len: to - from, ..run })
        })
    }
}
