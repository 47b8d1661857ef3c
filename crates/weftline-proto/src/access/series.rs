//! A series: one put or get that goes as many lists, each within what a peer takes at once.
//!
//! These *segments* are made only as they are needed, so starting a series takes no time and little memory.

use std::sync::Arc;

use weftline_link::{Span, SpanMut};
use weftline_mem::device::Mark;

use super::Request;
use crate::common::Common;
use crate::completion::{Fault, Kind};
use crate::frame::Extent;
use crate::memory::{Source, Target};
use crate::plan::{Pages, Plan, PlanError};

/// A segment ends once it has this many pieces or bytes.
const SEGMENT_PIECES: usize = 8192;
const SEGMENT_BYTES: usize = 8 << 20;

/// One list of a series.
pub(crate) struct Segment {
    pub key: u64,
    pub request: Request,
    pub pieces: Vec<[u64; 2]>,
}

/// A put or a get, and how much of it has been made into segments.
#[derive(Debug)]
pub struct Series {
    pub(crate) kind: Kind,
    pub(crate) len: usize,
    /// What its notification says.
    pub(crate) notice: Option<(Extent, u64)>,
    cursor: Cursor,
}

#[derive(Debug)]
enum Cursor {
    List(ListCursor),
    Plan(PlanCursor),
}

#[derive(Debug)]
struct ListCursor {
    key: u64,
    whole: Request,
    pieces: Vec<[u64; 2]>,
    /// Empty pieces at the lowest and the highest offset. With them, every segment is out of bounds if one is.
    bounds: [[u64; 2]; 2],
    /// The next piece, and where it is in the buffer.
    next: usize,
    offset: usize,
}

#[derive(Debug)]
struct PlanCursor {
    plan: Arc<Plan>,
    keys: Vec<u64>,
    pages: Pages,
    /// GPU memory waits for this.
    after: Option<Arc<Mark>>,
    /// The next row, and its next page.
    row: usize,
    page: usize,
}

impl Series {
    /// A put or a get of a list whose pieces add up.
    pub(crate) fn of_list(key: u64, whole: Request, pieces: Vec<[u64; 2]>) -> Self {
        let lowest = pieces.iter().map(|piece| piece[0]).min().unwrap_or(0);
        let highest = pieces.iter().map(|piece| piece[0].saturating_add(piece[1])).max().unwrap_or(0);
        let (kind, len) = (whole.kind(), whole.len());
        let extent =
            Extent { key, offset: pieces.first().map_or(0, |it| it[0]), len: len as u64, listed: false };
        let notice = if let Request::Put(_, Some(data)) = whole { Some((extent, data)) } else { None };
        let bounds = [[lowest, 0], [highest, 0]];
        Self {
            kind,
            len,
            notice,
            cursor: Cursor::List(ListCursor { key, whole, pieces, bounds, next: 0, offset: 0 }),
        }
    }

    /// A put, with a notification if `notify` has its data, or else a get.
    pub fn of_plan(
        plan: Arc<Plan>,
        keys: Vec<u64>,
        pages: Option<Pages>,
        (kind, notify): (Kind, Option<u64>),
    ) -> Result<Self, PlanError> {
        let len = plan.measure(keys.len(), pages.as_ref())?;
        let notice =
            notify.map(|data| (Extent { key: keys[0], offset: 0, len: len as u64, listed: false }, data));
        let pages = pages.unwrap_or_else(Pages::first);
        let row = if len == 0 { plan.rows.len() } else { 0 };
        Ok(Self {
            kind,
            len,
            notice,
            cursor: Cursor::Plan(PlanCursor { plan, keys, pages, after: None, row, page: 0 }),
        })
    }

    /// The keys of our regions that it reads or writes.
    pub(crate) fn regions(&self) -> &[u64] {
        if let Cursor::Plan(cursor) = &self.cursor { &cursor.plan.regions } else { &[] }
    }

    /// Has those on a GPU left alone until a stream has got this far.
    pub fn wait_for(&mut self, mark: Option<Arc<Mark>>) {
        if let Cursor::Plan(cursor) = &mut self.cursor {
            cursor.after = mark;
        }
    }

    pub(crate) fn is_spent(&self) -> bool {
        match &self.cursor {
            Cursor::List(cursor) => cursor.next == cursor.pieces.len(),
            Cursor::Plan(cursor) => cursor.row == cursor.plan.rows.len(),
        }
    }

    /// The next segment of one that is not spent.
    pub(crate) fn next_segment(&mut self, common: &mut Common) -> Result<Segment, Fault> {
        match &mut self.cursor {
            Cursor::List(cursor) => Ok(cursor.advance()),
            Cursor::Plan(cursor) => cursor.advance(common, self.kind),
        }
    }
}

impl ListCursor {
    fn advance(&mut self) -> Segment {
        let (mut pieces, mut len) = (self.bounds.to_vec(), 0);
        while let Some(&piece) = self.pieces.get(self.next)
            && pieces.len() < SEGMENT_PIECES
            && len < SEGMENT_BYTES
        {
            pieces.push(piece);
            (self.next, len) = (self.next + 1, len + piece[1] as usize);
        }
        let request = match &self.whole {
            Request::Put(source, _) => Request::Put(source.part(self.offset, len), None),
            Request::Get(target) => Request::Get(target.part(self.offset, len)),
            _ => unreachable!("only puts and gets have lists"),
        };
        self.offset += len;
        Segment { key: self.key, request, pieces }
    }
}

/// Adds a piece to a list, as part of the last if it follows that.
#[inline(always)]
fn extend(pieces: &mut Vec<[u64; 2]>, [offset, len]: [u64; 2]) {
    match pieces.last_mut() {
        Some(last) if last[0].checked_add(last[1]) == Some(offset) => last[1] += len,
        _ => pieces.push([offset, len]),
    }
}

impl PlanCursor {
    /// The local and the remote pieces of the next segment, which has one region and one key.
    fn next_pieces(&mut self) -> [Vec<[u64; 2]>; 2] {
        let (rows, stride) = (&self.plan.rows, self.plan.page_bytes as u64);
        let (first, pages) = (rows[self.row], self.pages.local.len());
        let [mut locals, mut remotes] = [(); 2].map(|()| Vec::with_capacity(pages.min(SEGMENT_PIECES)));
        let (mut count, mut len) = (0, 0);
        while let Some(row) =
            rows.get(self.row).filter(|row| (row.key, row.region) == (first.key, first.region))
            && count < SEGMENT_PIECES
            && len < SEGMENT_BYTES
        {
            let fitting = (SEGMENT_BYTES - len).div_ceil(row.len).min(SEGMENT_PIECES - count);
            let taken = self.page..pages.min(self.page + fitting);
            for (&local, &remote) in
                self.pages.local[taken.clone()].iter().zip(&self.pages.remote[taken.clone()])
            {
                extend(&mut locals, [row.local as u64 + u64::from(local) * stride, row.len as u64]);
                let remote = u64::from(remote).saturating_mul(stride).saturating_add(row.remote);
                extend(&mut remotes, [remote, row.len as u64]);
            }
            (count, len) = (count + taken.len(), len + taken.len() * row.len);
            (self.row, self.page) =
                if taken.end == pages { (self.row + 1, 0) } else { (self.row, taken.end) };
        }
        [locals, remotes]
    }

    fn advance(&mut self, common: &mut Common, kind: Kind) -> Result<Segment, Fault> {
        let first = self.plan.rows[self.row];
        let (own, key) = (self.plan.regions[first.region as usize], self.keys[first.key as usize]);
        // It was open at the start, and closing a region cancels what uses it.
        let region = common.regions.get_mut(&own).ok_or(Fault::Cancelled)?;
        if kind == Kind::Get && !region.is_writable {
            return Err(Fault::Invalid);
        }
        region.is_planned = true;
        let (bytes, [locals, pieces]) = (region.bytes, self.next_pieces());
        let mut parts = Vec::with_capacity(locals.len());
        for [offset, len] in locals {
            parts.push(bytes.get(offset as usize, len as usize).ok_or(Fault::Invalid)?);
        }
        let is_put = kind == Kind::Put;
        let request = if common.devices.has_region(own) {
            let mut memory = common.devices.memory(own, &parts)?.ok_or(Fault::Invalid)?;
            memory.wait_for(self.after.clone());
            if is_put { Request::Put(memory.into(), None) } else { Request::Get(memory.into()) }
        } else if is_put {
            Request::Put(Source::gather(parts.into_iter()), None)
        } else {
            // SAFETY: the region was just seen to be writable.
            let writable =
                |part: Span<'static>| unsafe { SpanMut::from_raw(part.as_ptr().cast_mut(), part.len()) };
            Request::Get(Target::scatter(parts.into_iter().map(writable)))
        };
        Ok(Segment { key, request, pieces })
    }
}
