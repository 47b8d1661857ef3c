//! Both ends copying at once: a receiver fetches the first part of some bytes, and grants the sender the rest.
//!
//! A frame tells the sender of the grant, and a shared word says how it stands. The receiver takes back one that
//! the sender has not taken up, and otherwise waits for it. So no write outlasts a fetch, and the engine can
//! still cancel a receive at any time. A [`Latch`] ends the wait for a sender that has been stopped.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use weftline_sys::IoVec;
use weftline_sys::memory::Latch;
use weftline_sys::process::{CopyError, RemoteBytes, read_memory};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::sync::AtomicU64;

/// The sender's part takes about as long as ours did. Past this, it has lost its core.
const SPIN: Duration = Duration::from_micros(200);
/// Past this, it may have been stopped.
const PATIENCE: Duration = Duration::from_millis(2);

/// The receiver's share moves in steps of one part in this many, and by up to a quarter from the middle.
const STEPS: usize = 64;

/// The shared word is the grant's number, times four, plus one of these.
const OVER: u64 = 0;
const GRANTED: u64 = 1;
const WRITING: u64 = 2;
const WRITTEN: u64 = 3;

/// The words of the frame.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Grant {
    number: u64,
    latch: u64,
    pub wanted: Wanted,
}

/// Some bytes of an exposure, and where they go in the receiver.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Wanted {
    pub exposure: u32,
    /// Unless this is zero, `address` is that of a list of so many parts.
    pub count: u32,
    pub seal: u64,
    pub offset: u64,
    pub len: u64,
    pub address: u64,
}

impl Grant {
    pub const WORDS: usize = size_of::<Self>() / 8;

    fn state(self, state: u64) -> u64 {
        self.number << 2 | state
    }

    /// Writes `bytes` into process `pid`, unless the grant has been taken back.
    pub fn take_up(self, word: &AtomicU64, pid: i32, bytes: &[IoVec<'_>]) -> Result<(), CopyError> {
        if word.compare_exchange(self.state(GRANTED), self.state(WRITING), Acquire, Relaxed).is_err() {
            return Ok(());
        }
        let written = self.write(pid, bytes);
        // Pairs with the Acquires in `settle`.
        word.store(self.state(if let Ok(true) = written { WRITTEN } else { OVER }), Release);
        written.map(|_| ())
    }

    fn write(self, pid: i32, bytes: &[IoVec<'_>]) -> Result<bool, CopyError> {
        let (Wanted { count, len, address, .. }, latch) = (self.wanted, (self.latch as usize, self.number));
        let room = match count as usize {
            0 => Some(vec![[address as usize, len as usize]]),
            count if (..=Latch::MAX_PARTS).contains(&count) => read_list(pid, address as usize, count)?,
            _ => None,
        };
        room.map_or(Ok(false), |room| Latch::write(pid, latch, bytes, &room))
    }
}

/// The list of `count` parts that lies at `address` in process `pid`.
pub(super) fn read_list(
    pid: i32,
    address: usize,
    count: usize,
) -> Result<Option<Vec<RemoteBytes>>, CopyError> {
    let mut list = vec![[0; 2]; count];
    let len = list.as_bytes().len();
    Ok((read_memory(pid, &mut [list.as_mut_bytes().into()], &[[address, len]])? == len).then_some(list))
}

/// The receiver's side, for one path.
#[derive(Default)]
pub(super) struct Grants {
    latch: Option<Latch>,
    last_number: u64,
    /// The steps by which our share is over a half. The sender starts later, and may be on a slower core.
    lead: isize,
}

impl Grants {
    /// How many of `len` bytes to fetch ourselves, so that both ends finish together.
    pub fn own_share(&self, len: usize) -> usize {
        len / STEPS * (STEPS / 2).saturating_add_signed(self.lead)
    }

    /// Makes a grant, which must be [settled](Self::settle), unless the sender has yet to find the last one gone.
    pub fn open(&mut self, word: &AtomicU64, wanted: Wanted) -> Option<Grant> {
        if word.load(Acquire) & 3 == WRITING {
            return None;
        } else if self.latch.is_none() {
            self.latch = Latch::new(getrandom::u64().ok()?).ok();
        }
        let latch = self.latch.as_mut()?;
        latch.set_shut(false).ok()?;
        self.last_number += 1;
        let grant = Grant { number: self.last_number, latch: latch.address() as u64, wanted };
        word.store(grant.state(GRANTED), Release);
        Some(grant)
    }

    /// Ends a grant, and returns whether its bytes have been written. From now on none will be.
    pub fn settle(&mut self, word: &AtomicU64, grant: Grant, sender_is_gone: impl Fn() -> bool) -> bool {
        let taken_back = word.compare_exchange(grant.state(GRANTED), grant.state(OVER), Relaxed, Acquire);
        let (Err(mut state), Some(latch)) = (taken_back, &mut self.latch) else { return false };
        let (began, most) = (Instant::now(), STEPS as isize / 4);
        self.lead = (self.lead + if state == grant.state(WRITING) { 1 } else { -1 }).clamp(-most, most);
        while state == grant.state(WRITING) {
            let waited = began.elapsed();
            if waited < SPIN {
                std::hint::spin_loop();
            } else if waited < PATIENCE {
                std::thread::yield_now();
            } else if latch.has_ended(grant.number) {
                return true;
            } else if is_kept_out(latch, grant.number) || sender_is_gone() {
                return false;
            } else {
                std::thread::sleep(SPIN);
            }
            state = word.load(Acquire);
        }
        state == grant.state(WRITTEN)
    }
}

/// Shuts the latch on a write that has not begun. Returns whether that was in time.
fn is_kept_out(latch: &mut Latch, number: u64) -> bool {
    !latch.has_begun(number) && latch.set_shut(true).is_ok() && !latch.has_begun(number)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    const BYTES: [u8; 8] = [7; 8];

    fn open(grants: &mut Grants, word: &AtomicU64, room: &AtomicU64) -> Option<Grant> {
        grants.open(
            word,
            Wanted { len: 8, address: room.as_ptr().expose_provenance() as u64, ..Wanted::default() },
        )
    }

    fn pid() -> i32 {
        std::process::id() as i32
    }

    #[test]
    fn grant_is_written_only_until_it_is_settled() {
        let (mut grants, word, room) = (Grants::default(), AtomicU64::new(0), AtomicU64::new(0));
        let stale = open(&mut grants, &word, &room).unwrap();
        assert!(!grants.settle(&word, stale, || false));
        let grant = open(&mut grants, &word, &room).unwrap();
        stale.take_up(&word, pid(), &[BYTES[..].into()]).unwrap();
        assert_eq!(room.load(SeqCst), 0);
        grant.take_up(&word, pid(), &[BYTES[..].into()]).unwrap();
        assert!(grants.settle(&word, grant, || false));
        assert_eq!(room.load(SeqCst).to_ne_bytes(), BYTES);
    }

    #[test]
    fn receiver_takes_less_beside_a_quicker_sender_but_never_nothing() {
        let (mut grants, word, room) = (Grants::default(), AtomicU64::new(0), AtomicU64::new(0));
        assert_eq!(grants.own_share(6400), 3200);
        for _ in 0..STEPS {
            let grant = open(&mut grants, &word, &room).unwrap();
            grant.take_up(&word, pid(), &[BYTES[..].into()]).unwrap();
            assert!(grants.settle(&word, grant, || false));
        }
        assert_eq!(grants.own_share(6400), 1600);
    }

    #[test]
    fn parts_are_written_into_parts() {
        let (mut grants, word, room) = (Grants::default(), AtomicU64::new(0), AtomicU64::new(0));
        let start = room.as_ptr().expose_provenance();
        let list = [[start + 5, 3], [start, 2]];
        let address = list.as_ptr().expose_provenance() as u64;
        let grant = grants.open(&word, Wanted { count: 2, len: 5, address, ..Wanted::default() }).unwrap();
        grant.take_up(&word, pid(), &[&b"a"[..], b"bcde"].map(IoVec::from)).unwrap();
        assert!(grants.settle(&word, grant, || false));
        assert_eq!(&room.load(SeqCst).to_ne_bytes(), b"de\0\0\0abc");
    }

    #[test]
    fn sender_that_is_stopped_on_either_side_of_its_write_holds_nobody_up() {
        for has_written in [false, true] {
            let (mut grants, word, room) = (Grants::default(), AtomicU64::new(0), AtomicU64::new(0));
            let grant = open(&mut grants, &word, &room).unwrap();
            let (latch, to) = ((grant.latch as usize, grant.number), grant.wanted.address as usize);
            let write = || Latch::write(pid(), latch, &[BYTES[..].into()], &[[to, 8]]).is_ok();
            word.store(grant.state(WRITING), SeqCst);
            assert!(!has_written || write());
            assert_eq!(grants.settle(&word, grant, || false), has_written);
            assert!(open(&mut grants, &word, &room).is_none());
            assert!(has_written || (!write() && room.load(SeqCst) == 0), "a late write landed");

            word.store(grant.state(OVER), SeqCst);
            let next = open(&mut grants, &word, &room).unwrap();
            next.take_up(&word, pid(), &[BYTES[..].into()]).unwrap();
            assert!(grants.settle(&word, next, || false));
        }
    }
}
