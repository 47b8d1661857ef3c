//! The cache against the real kernel. A registration here is the range and rights that were asked for.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::*;

type Noted = (Range<usize>, u32);

const ROOMY: Bounds = Bounds { bytes: 1 << 30, entries: 1000, may_watch: true };
const LEN: usize = 1 << 20;

/// One test's changes could overrun the log, and so empty another's cache.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

/// Maps `LEN` bytes, in place of the test's own mapping at `address` if that is not zero.
fn map_at(address: usize, sharing: MapFlags) -> Range<usize> {
    let flags = if address == 0 { sharing } else { sharing | MapFlags::FIXED };
    // SAFETY: only a mapping of the calling test is replaced, and nothing refers to it.
    let start =
        unsafe { mm::mmap_anonymous(pointer(address), LEN, ProtFlags::READ | ProtFlags::WRITE, flags) };
    let start = start.unwrap().expose_provenance();
    start..start + LEN
}

fn map() -> Range<usize> {
    map_at(0, MapFlags::PRIVATE)
}

fn map_file() -> Range<usize> {
    let file = rustix::fs::memfd_create("cache", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, LEN as u64).unwrap();
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping, at an address that the kernel picks.
    let start = unsafe { mm::mmap(ptr::null_mut(), LEN, rights, MapFlags::SHARED, &file, 0) }.unwrap();
    start.expose_provenance()..start.expose_provenance() + LEN
}

fn discard(range: &Range<usize>) {
    // SAFETY: nothing refers to the test's mapping.
    unsafe { mm::madvise(pointer(range.start), range.len(), Advice::LinuxDontNeed) }.unwrap();
}

fn get(cache: &mut Cache<Noted>, range: &Range<usize>, rights: u32) -> Arc<Noted> {
    // While other threads change their mappings, a look-up may rightly bypass the cache.
    let attempts = (0..1000).map(|_| cache.get(range.clone(), rights, |pages, rights| Ok((pages, rights))));
    let mut attempts = attempts.map(Result::unwrap);
    attempts.find(is_kept).expect("never cached")
}

fn is_kept(registration: &Arc<Noted>) -> bool {
    Arc::strong_count(registration) > 1
}

#[test]
fn part_of_a_known_buffer_hits_and_more_rights_miss_once() {
    let _turn = take_turn();
    let (mut cache, range) = (Cache::new(ROOMY), map());
    let first = get(&mut cache, &(range.start + 1..range.end - 1), 1);
    assert_eq!(*first, (range.clone(), 1));
    assert!(Arc::ptr_eq(&first, &get(&mut cache, &(range.start + 70_000..range.start + 90_000), 1)));
    let wider = get(&mut cache, &range, 2);
    assert_eq!(*wider, (range.clone(), 3));
    assert!(Arc::ptr_eq(&wider, &get(&mut cache, &range, 1)));
    assert!(!is_kept(&first));
}

#[test]
fn every_way_of_losing_pages_drops_the_registration() {
    let _turn = take_turn();
    let ways: [fn(&Range<usize>); 5] = [
        discard,
        |range| discard(&(range.end - rustix::param::page_size()..range.end)),
        |range| assert_eq!(map_at(range.start, MapFlags::PRIVATE), *range),
        // SAFETY: nothing refers to the test's mapping.
        |range| unsafe { mm::munmap(pointer(range.start), LEN) }.unwrap(),
        |range| {
            let (from, to) = (pointer(range.start), pointer(map().start));
            // SAFETY: both mappings are the test's, and nothing refers to them.
            unsafe { mm::mremap_fixed(from, LEN, LEN, MremapFlags::MAYMOVE, to) }.unwrap();
        },
    ];
    for (way, lose_pages) in ways.iter().enumerate() {
        let (mut cache, range) = (Cache::new(ROOMY), map());
        let registration = get(&mut cache, &range, 1);
        lose_pages(&range);
        cache.sweep();
        assert!(!is_kept(&registration), "way {way}");
    }
}

#[test]
fn freed_heap_block_drops_the_registration() {
    let _turn = take_turn();
    // Larger than any block that malloc keeps for reuse.
    let (mut cache, block) = (Cache::new(ROOMY), vec![0_u8; 128 << 20]);
    let registration = get(&mut cache, &(block.as_ptr().addr()..block.as_ptr().addr() + LEN), 1);
    drop(block);
    cache.sweep();
    assert!(!is_kept(&registration));
}

#[test]
fn look_up_straight_after_a_change_never_hits() {
    let _turn = take_turn();
    let (mut cache, range) = (Cache::new(ROOMY), map());
    let mut previous = get(&mut cache, &range, 1);
    for _ in 0..200 {
        map_at(range.start, MapFlags::PRIVATE);
        let next = get(&mut cache, &range, 1);
        assert!(!Arc::ptr_eq(&previous, &next));
        previous = next;
    }
}

#[test]
fn change_is_not_lost_behind_more_than_the_log_holds() {
    let _turn = take_turn();
    let (mut cache, early, late) = (Cache::new(ROOMY), map(), map());
    let registration = get(&mut cache, &early, 1);
    get(&mut cache, &late, 1);
    discard(&early);
    (0..watcher::LOG_LEN).for_each(|_| discard(&late));
    cache.sweep();
    assert!(!is_kept(&registration));
}

#[test]
fn watching_part_of_a_mapping_leaves_it_movable() {
    let _turn = take_turn();
    let (mut cache, range) = (Cache::new(ROOMY), map());
    get(&mut cache, &(range.start + 200_000..range.start + 300_000), 1);
    // SAFETY: nothing refers to the test's mapping.
    unsafe { mm::mremap(pointer(range.start), LEN, 2 * LEN, MremapFlags::MAYMOVE) }.unwrap();
}

#[test]
fn held_memory_is_kept_whole_with_no_watching_until_its_hold_ends() {
    let _turn = take_turn();
    let (mut cache, range) = (Cache::new(Bounds { may_watch: false, ..ROOMY }), map_file());
    for _ in 0..2 {
        // SAFETY: the mapping is never unmapped.
        let hold = unsafe { Hold::new(range.start + 1..range.end - 1) };
        let first = get(&mut cache, &(range.start + 70_000..range.start + 90_000), 1);
        assert_eq!(*first, (range.clone(), 1));
        assert!(Arc::ptr_eq(&first, &get(&mut cache, &(range.start + 1..range.start + 9), 1)));
        let beside = cache.get(range.start..range.start + 9, 1, |pages, rights| Ok((pages, rights)));
        assert!(!is_kept(&beside.unwrap()));
        drop(hold);
        cache.sweep();
        assert!(!is_kept(&first));
    }
}

#[test]
fn shared_anonymous_memory_is_kept_until_its_pages_are_removed() {
    let _turn = take_turn();
    let (mut cache, range) = (Cache::new(ROOMY), map_at(0, MapFlags::SHARED));
    let registration = get(&mut cache, &range, 1);
    // SAFETY: nothing refers to the test's mapping.
    unsafe { mm::madvise(pointer(range.start), LEN, Advice::LinuxRemove) }.unwrap();
    cache.sweep();
    assert!(!is_kept(&registration));
}

#[test]
fn file_or_oversized_memory_is_registered_but_not_kept() {
    let _turn = take_turn();
    let small = Bounds { bytes: LEN - 1, ..ROOMY };
    for (bounds, range) in [(ROOMY, map_file()), (small, map())] {
        let mut cache = Cache::new(bounds);
        assert!(!is_kept(&cache.get(range, 1, |pages, rights| Ok((pages, rights))).unwrap()));
    }
}

#[test]
fn least_recently_used_goes_at_either_bound() {
    let _turn = take_turn();
    for bounds in [Bounds { bytes: 2 * LEN, ..ROOMY }, Bounds { entries: 2, ..ROOMY }] {
        let (mut cache, ranges) = (Cache::new(bounds), [map(), map(), map()]);
        let held = [0, 1, 0, 2].map(|which| get(&mut cache, &ranges[which], 1));
        assert_eq!(held.each_ref().map(is_kept), [true, false, true, true]);
    }
}

#[test]
fn full_lock_limit_empties_the_cache_and_tries_again() {
    let _turn = take_turn();
    let mut cache = Cache::new(ROOMY);
    let old = get(&mut cache, &map(), 1);
    let outcome = cache.get(map(), 1, |pages, rights| match is_kept(&old) {
        true => Err(io::ErrorKind::OutOfMemory.into()),
        false => Ok((pages, rights)),
    });
    assert!(outcome.is_ok());
}
