//! Fetching straight from the sender's memory, with `process_vm_readv`.
//!
//! A ticket names the bytes and a random word beside them in the sender. The word is read last, in
//! the same call, and the sender clears it before it reuses the bytes. So a fetch that finds the word
//! intact read what was offered, from the process that offered it.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use slab::Slab;
use weftline_sys::memory::Latch;
use weftline_sys::process::{CopyError, RemoteBytes, read_memory};
use weftline_sys::{IoVec, IoVecMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::grant::{Wanted, read_list};
use crate::{LinkId, PathId, Span, SpanMut};

/// Bounds what a peer's ticket can make us allocate.
const MAX_EXPOSED_PARTS: usize = 1 << 17;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Ticket {
    exposure: u64,
    seal_address: usize,
    seal: u64,
    count: usize,
    /// The one part, or else where the list of them lies.
    part: RemoteBytes,
}

impl Ticket {
    pub fn parse(ticket: &[u8]) -> Option<Self> {
        Self::read_from_bytes(ticket.strip_prefix(&[LinkId::SHM.index() as u8])?).ok()
    }

    /// What the sender would write to fill `room` from `offset`. It reads that list, if there are several parts.
    pub fn wanted(&self, offset: u64, room: &[RemoteBytes]) -> Wanted {
        let (address, count) = match room {
            [[address, _]] => (*address, 0),
            list => (list.as_ptr().expose_provenance(), list.len() as u32),
        };
        let (exposure, len) = (self.exposure as u32, room.iter().map(|part| part[1] as u64).sum());
        Wanted { exposure, count, seal: self.seal, offset, len, address: address as u64 }
    }
}

/// A transfer's parts, which can be searched by offset.
#[derive(Default)]
struct Parts {
    list: Vec<RemoteBytes>,
    /// Where each starts in the transfer.
    starts: Vec<u64>,
}

impl Parts {
    fn new(list: Vec<RemoteBytes>) -> Self {
        let next = |end: &mut u64, part: &RemoteBytes| {
            Some(std::mem::replace(end, end.saturating_add(part[1] as u64)))
        };
        Self { starts: list.iter().scan(0, next).collect(), list }
    }

    /// Appends the parts that hold `len` bytes from `offset`. Returns whether they all exist and fit one call.
    fn select(&self, offset: u64, mut len: usize, out: &mut Vec<RemoteBytes>) -> bool {
        let Some(first) = self.starts.partition_point(|&start| start <= offset).checked_sub(1) else {
            return false;
        };
        let mut skip = (offset - self.starts[first]) as usize;
        for &[address, part_len] in self.list[first..].iter().take(Latch::MAX_PARTS) {
            let take = part_len.saturating_sub(skip).min(len);
            out.push([address.wrapping_add(skip), take]);
            (skip, len) = (0, len - take);
            if len == 0 {
                return true;
            }
        }
        false
    }
}

struct Exposed {
    seal: AtomicU64,
    path: PathId,
    parts: Parts,
}

/// What this endpoint has offered.
pub(super) struct Exposures {
    // Boxed so that a seal keeps its address.
    live: Slab<Box<Exposed>>,
    next_seal: u64,
}

impl Exposures {
    pub fn new() -> io::Result<Self> {
        Ok(Self { live: Slab::new(), next_seal: getrandom::u64().map_err(io::Error::other)? >> 1 })
    }

    pub fn expose(&mut self, path: PathId, parts: &[Span<'_>], ticket: &mut Vec<u8>) -> Option<u64> {
        if parts.is_empty() || parts.len() > MAX_EXPOSED_PARTS {
            return None;
        }
        let parts =
            Parts::new(parts.iter().map(|part| [part.as_ptr().expose_provenance(), part.len()]).collect());
        let (part, count) = match &parts.list[..] {
            [only] => (*only, 0),
            list => ([list.as_ptr().expose_provenance(), 0], list.len()),
        };
        self.next_seal += 1;
        let exposed = Box::new(Exposed { seal: self.next_seal.into(), path, parts });
        let seal_address = exposed.seal.as_ptr().expose_provenance();
        ticket.push(LinkId::SHM.index() as u8);
        let exposure = self.live.insert(exposed) as u64;
        ticket.extend_from_slice(
            Ticket { exposure, seal_address, seal: self.next_seal, count, part }.as_bytes(),
        );
        Some(exposure)
    }

    /// The bytes that the peer on `path` wants written, if they were offered to it and still are.
    pub fn find(&self, path: PathId, wanted: Wanted) -> Option<Vec<IoVec<'_>>> {
        let (exposed, mut parts) = (self.live.get(wanted.exposure as usize)?, Vec::new());
        let is_meant = exposed.path == path && exposed.seal.load(Ordering::Relaxed) == wanted.seal;
        // SAFETY: it lies in what was exposed, which stays readable until `retract`.
        let bytes = |[address, len]: RemoteBytes| unsafe {
            IoVec::from_raw(std::ptr::with_exposed_provenance(address), len)
        };
        (is_meant && exposed.parts.select(wanted.offset, wanted.len as usize, &mut parts))
            .then(|| parts.into_iter().map(bytes).collect())
    }

    pub fn retract(&mut self, id: u64) {
        if let Some(exposed) = self.live.try_remove(id as usize) {
            // SAFETY: the box is alive. Volatile, since the compiler knows of no reader.
            unsafe { exposed.seal.as_ptr().write_volatile(0) };
            // The seal must be seen broken before the bytes are seen changed.
            fence(Ordering::SeqCst);
        }
    }
}

impl Drop for Exposures {
    fn drop(&mut self) {
        (0..self.live.capacity()).for_each(|id| self.retract(id as u64));
    }
}

/// Reads what peers have offered.
#[derive(Default)]
pub(super) struct Fetcher {
    /// The process and seal of the parts below, which a long transfer needs many times.
    list_of: (i32, u64),
    parts: Parts,
    from: Vec<RemoteBytes>,
    into: Vec<[usize; 2]>,
}

impl Fetcher {
    /// `Ok(false)` means that the ticket is not, or no longer, good.
    pub fn fetch(
        &mut self,
        pid: i32,
        ticket: &Ticket,
        offset: u64,
        room: &[SpanMut<'_>],
    ) -> Result<bool, CopyError> {
        let len: usize = room.iter().map(|part| part.len()).sum();
        self.from.clear();
        if ticket.count == 0 {
            self.from.push([ticket.part[0].wrapping_add(offset as usize), len]);
        } else if !self.load_list(pid, ticket)? || !self.parts.select(offset, len, &mut self.from) {
            return Ok(false);
        }
        self.from.push([ticket.seal_address, 8]);

        let mut seal = [0; 8];
        let mut into: Vec<IoVecMut<'_>> = recycle(std::mem::take(&mut self.into));
        into.extend(room.iter().copied().map(IoVecMut::from));
        into.push(IoVecMut::from(&mut seal[..]));
        let read = read_memory(pid, &mut into, &self.from);
        self.into = recycle(into);
        Ok(read? == len + 8 && u64::from_ne_bytes(seal) == ticket.seal)
    }

    fn load_list(&mut self, pid: i32, ticket: &Ticket) -> Result<bool, CopyError> {
        if self.list_of == (pid, ticket.seal) {
            return Ok(true);
        }
        if ticket.count > MAX_EXPOSED_PARTS {
            return Ok(false);
        }
        let Some(list) = read_list(pid, ticket.part[0], ticket.count)? else { return Ok(false) };
        (self.list_of, self.parts) = ((pid, ticket.seal), Parts::new(list));
        Ok(true)
    }
}

/// Empties a vector and keeps its allocation for another type of the same size.
fn recycle<T, U>(mut old: Vec<T>) -> Vec<U> {
    old.clear();
    old.into_iter().filter_map(|_| None).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: PathId = PathId::new(LinkId::SHM, 0);

    fn fetch(ticket: &[u8], offset: u64, out: &mut [u8]) -> bool {
        let (pid, ticket) = (std::process::id() as i32, Ticket::parse(ticket).unwrap());
        Fetcher::default().fetch(pid, &ticket, offset, &[out.into()]).unwrap()
    }

    #[test]
    fn range_is_gathered_across_parts_until_retracted() {
        let (mut exposures, mut ticket, mut out) = (Exposures::new().unwrap(), Vec::new(), [0; 5]);
        let parts = [&b"abc"[..], b"", b"de", b"fgh"].map(Span::from);
        let id = exposures.expose(PATH, &parts, &mut ticket).unwrap();
        assert!(fetch(&ticket, 2, &mut out));
        assert_eq!(&out, b"cdefg");
        assert!(!fetch(&ticket, 4, &mut out), "it ran past the end");

        let mut single = Vec::new();
        let single_id = exposures.expose(PATH, &parts[..1], &mut single).unwrap();
        assert!(id != single_id && fetch(&single, 0, &mut out[..3]));
        exposures.retract(single_id);
        assert!(!fetch(&single, 0, &mut out[..3]));
    }

    #[test]
    fn peer_is_written_only_what_it_was_offered() {
        let (mut exposures, mut ticket) = (Exposures::new().unwrap(), Vec::new());
        let id = exposures.expose(PATH, &[&b"abc"[..], b"def"].map(Span::from), &mut ticket).unwrap();
        let wanted = Ticket::parse(&ticket).unwrap().wanted(2, &[[4096, 4]]);
        assert_eq!(exposures.find(PATH, wanted).unwrap().len(), 2);
        assert!(exposures.find(PathId::new(LinkId::SHM, 1), wanted).is_none());
        assert!(exposures.find(PATH, Wanted { offset: 3, ..wanted }).is_none());
        assert!(exposures.find(PATH, Wanted { seal: wanted.seal + 1, ..wanted }).is_none());
        exposures.retract(id);
        assert!(exposures.find(PATH, wanted).is_none());
    }
}
