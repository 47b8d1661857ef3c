//! A plan: the pieces of a transfer between many regions, checked once and run many times.

use crate::limits::MAX_PIECES;

/// One piece of a plan: `len` bytes at an offset in one of our regions, and at one in a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Row {
    /// Which of the plan's regions it is in.
    pub region: u32,
    /// Which of a transfer's keys it is under.
    pub key: u32,
    /// Where it is in our region.
    pub local: usize,
    /// Where it is in the peer's.
    pub remote: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// Why a plan, a transfer or a grant was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum PlanError {
    #[error("a list has {0} {1}, and the limit is {MAX_PIECES}")]
    TooMany(usize, &'static str),
    #[error("piece {0}, {1:?}, names a region past the plan's {2}")]
    NoRegion(usize, Row, usize),
    #[error("piece {0}, {1:?}, is outside a region of {2} bytes")]
    Outside(usize, Row, usize),
    #[error("the plan needs {0} keys, and there are {1}")]
    Keys(usize, usize),
    #[error("there are {0} local pages and {1} remote ones")]
    Unpaired(usize, usize),
    #[error("local page {0} is past the last, which is {1}")]
    PastLastPage(u32, usize),
    #[error("the plan has no page size, so it takes no page numbers")]
    Unpaged,
    #[error("region {0} is not one that is open on this endpoint")]
    Closed(usize),
    #[error("region {0} is read-only, and would be written")]
    ReadOnly(usize),
    #[error("region {0} lacks a right that is to be granted")]
    Rights(usize),
    #[error("the transfer is longer than any memory")]
    TooLong,
}

/// Rows that have been checked against our regions.
#[derive(Debug)]
pub struct Plan {
    /// The keys of our regions.
    pub(crate) regions: Vec<u64>,
    /// None is empty. Those of one key and one region are together, in the order that they were given.
    pub(crate) rows: Vec<Row>,
    pub(crate) page_bytes: usize,
    keys: usize,
    len: usize,
    last_page: usize,
}

impl Plan {
    /// `regions` has the key and the length of each. A page number moves every row by that many `page_bytes`.
    pub fn new(regions: &[(u64, usize)], mut rows: Vec<Row>, page_bytes: usize) -> Result<Self, PlanError> {
        if rows.len() > MAX_PIECES {
            return Err(PlanError::TooMany(rows.len(), "pieces"));
        }
        let (mut keys, mut len, mut spare) = (1, 0usize, usize::MAX);
        for (index, &row) in rows.iter().enumerate() {
            let &(_, size) =
                regions.get(row.region as usize).ok_or(PlanError::NoRegion(index, row, regions.len()))?;
            let after = size.checked_sub(row.local).and_then(|rest| rest.checked_sub(row.len));
            spare = spare.min(after.ok_or(PlanError::Outside(index, row, size))?);
            keys = keys.max(row.key as usize + 1);
            len = len.checked_add(row.len).ok_or(PlanError::TooLong)?;
        }
        rows.retain(|row| row.len > 0);
        rows.sort_by_key(|row| (row.key, row.region));
        let (regions, last_page) =
            (regions.iter().map(|region| region.0).collect(), spare / page_bytes.max(1));
        Ok(Self { regions, rows, page_bytes, keys, len, last_page })
    }

    /// Checks a transfer with this many keys, and returns the bytes that it moves.
    pub(crate) fn measure(&self, keys: usize, pages: Option<&Pages>) -> Result<usize, PlanError> {
        if keys != self.keys {
            return Err(PlanError::Keys(self.keys, keys));
        }
        let count = match pages {
            None => 1,
            Some(_) if self.page_bytes == 0 => return Err(PlanError::Unpaged),
            Some(pages) if pages.highest as usize > self.last_page => {
                return Err(PlanError::PastLastPage(pages.highest, self.last_page));
            }
            Some(pages) => pages.local.len(),
        };
        self.len.checked_mul(count).filter(|&len| len <= isize::MAX as usize).ok_or(PlanError::TooLong)
    }
}

/// Pairs of page numbers: ours, and the peer's.
#[derive(Debug)]
pub struct Pages {
    pub(crate) local: Vec<u32>,
    pub(crate) remote: Vec<u32>,
    /// Of ours.
    highest: u32,
}

impl Pages {
    /// The two lists pair up by position.
    pub fn new(local: Vec<u32>, remote: Vec<u32>) -> Result<Self, PlanError> {
        if local.len() != remote.len() {
            return Err(PlanError::Unpaired(local.len(), remote.len()));
        } else if local.len() > MAX_PIECES {
            return Err(PlanError::TooMany(local.len(), "pages"));
        }
        Ok(Self { highest: local.iter().copied().max().unwrap_or(0), local, remote })
    }

    pub(crate) fn first() -> Self {
        Self { local: vec![0], remote: vec![0], highest: 0 }
    }
}
