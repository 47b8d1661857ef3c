//! Hears from the kernel, through userfaultfd, when memory is unmapped, moved or discarded.
//!
//! Ranges are registered for write-protection and never protected, so events arrive and faults do not.
//! A thread that unmaps watched memory waits, perhaps inside `free`, until its event is read. So the
//! reader is a thread of its own that never allocates, and lives as long as the process.

use std::fs::File;
use std::io::{self, BufReader};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{process, ptr, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{self, MapFlags, ProtFlags, UserfaultfdFlags};

use super::{Unwatchable, maps};

// From linux/userfaultfd.h.
const USER_MODE_ONLY: u32 = 1;
const API: u64 = 0xaa;
const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const REGISTER_MODE_WP: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
const IOCTL_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
const IOCTL_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0);
const IOCTL_WRITEPROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 6);

const MAPS_FILE: &str = "/proc/self/maps";
/// A cache that falls further behind than this forgets everything.
pub const LOG_LEN: usize = 128;
const SETTLE_TRIES: usize = 64;

/// The latest changes. Whoever holds its lock must neither allocate nor free.
#[derive(Clone)]
struct Log {
    count: u64,
    ranges: [Range<usize>; LOG_LEN],
}

/// The ranges that lost their pages since a cache last asked.
pub struct Changes {
    log: Log,
    first: u64,
}

impl Changes {
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let overrun = self.log.count - self.first > LOG_LEN as u64;
        let kept = if overrun { 0..0 } else { self.first..self.log.count };
        let kept = kept.map(|number| self.log.ranges[number as usize % LOG_LEN].clone());
        kept.chain(overrun.then_some(0..usize::MAX))
    }
}

pub struct Watcher {
    events: OwnedFd,
    /// A watched page of our own, for [`Watcher::settle`] to ask about.
    own_page: Range<usize>,
    process: u32,
    log: Mutex<Log>,
}

impl Watcher {
    /// This process's watcher. There is one, as a mapping can report to only one descriptor.
    pub fn shared() -> Result<&'static Self, Unwatchable> {
        // No lock, which a forked child could inherit shut.
        static SHARED: AtomicPtr<Watcher> = AtomicPtr::new(ptr::null_mut());
        // Pairs with the exchange below.
        let current = SHARED.load(Acquire);
        // SAFETY: only leaked watchers are stored.
        if let Some(watcher) = unsafe { current.as_ref() }.filter(|watcher| !watcher.is_inherited()) {
            return Ok(watcher);
        }
        let fresh: &'static Self = Box::leak(Box::new(Self::open()?));
        fresh.start().map_err(|source| Unwatchable { step: "starting a thread", source })?;
        match SHARED.compare_exchange(current, ptr::from_ref(fresh).cast_mut(), AcqRel, Acquire) {
            Ok(_) => Ok(fresh),
            Err(_) => Self::shared(),
        }
    }

    pub fn open() -> Result<Self, Unwatchable> {
        let failed = |step| move |source| Unwatchable { step, source };
        File::open(MAPS_FILE).map_err(failed(MAPS_FILE))?;
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY);
        // SAFETY: the descriptor is never used to fill or protect a page.
        let events = unsafe { mm::userfaultfd(flags) }.map_err(Into::into).map_err(failed("userfaultfd"))?;
        let len = rustix::param::page_size();
        // SAFETY: a new mapping, at an address that the kernel picks.
        let page = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE) };
        let page = page.map_err(Into::into).map_err(failed("mmap"))?.expose_provenance();
        let log = Mutex::new(Log { count: 0, ranges: [const { 0..0 }; LOG_LEN] });
        let watcher = Self { events, own_page: page..page + len, process: process::id(), log };
        let asked = watcher.control(IOCTL_API, [API, FEATURES_REMAP_REMOVE_UNMAP, 0, 0]);
        asked.map_err(failed("userfaultfd events"))?;
        watcher.register(&watcher.own_page).map_err(failed("userfaultfd write-protection"))?;
        Ok(watcher)
    }

    /// True in a forked child, whose memory it does not see.
    pub fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    /// Asks for reports on `range`, and says whether they will come.
    pub fn watch(&self, range: &Range<usize>) -> bool {
        // Watching part of a mapping would split it, and the program's `mremap` of it would then fail.
        let mappings =
            File::open(MAPS_FILE).ok().and_then(|f| maps::private_mappings(BufReader::new(f), range));
        mappings.is_some_and(|mappings| self.register(&mappings).is_ok())
    }

    /// Waits briefly until no change is on its way to the log, and says whether that came about.
    ///
    /// The kernel frees an address before it reports that, so another thread may already have
    /// reused it. Until the report is read, this request fails with `EAGAIN`.
    pub fn settle(&self) -> bool {
        let unprotect = [self.own_page.start as u64, self.own_page.len() as u64, 0, 0];
        (0..SETTLE_TRIES)
            .any(|_| self.control(IOCTL_WRITEPROTECT, unprotect).inspect_err(|_| thread::yield_now()).is_ok())
    }

    /// The changes after the first `seen`, which it advances.
    pub fn changes_since(&self, seen: &mut u64) -> Option<Changes> {
        let log = self.log();
        (log.count != *seen).then(|| Changes { log: log.clone(), first: std::mem::replace(seen, log.count) })
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn register(&self, range: &Range<usize>) -> io::Result<()> {
        self.control(IOCTL_REGISTER, [range.start as u64, range.len() as u64, REGISTER_MODE_WP, 0])
    }

    fn control(&self, request: libc::Ioctl, mut argument: [u64; 4]) -> io::Result<()> {
        // SAFETY: each request above takes at most four words, and none alters the program's memory.
        let status = unsafe { libc::ioctl(self.events.as_raw_fd(), request, &raw mut argument) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn start(&'static self) -> io::Result<()> {
        keep_this_code_loaded();
        let (started, has_started) = std::sync::mpsc::sync_channel(0);
        thread::Builder::new().name("weftline-unmap".into()).spawn(move || {
            block_signals();
            let _ = started.send(());
            self.record_for_ever();
        })?;
        has_started.recv().map_err(io::Error::other)
    }

    fn record_for_ever(&self) -> ! {
        loop {
            let _ = poll(&mut [PollFd::new(&self.events, PollFlags::IN)], None);
            // Reading releases the thread that made the change, whose next look-up must wait for us.
            let mut log = self.log();
            let mut message = [[0; 8]; 4];
            while rustix::io::read(&self.events, message.as_flattened_mut()).is_ok() {
                let [_, start, end, moved_len] = message.map(|word| u64::from_ne_bytes(word) as usize);
                let slot = log.count as usize % LOG_LEN;
                log.ranges[slot] = start..if message[0][0] == EVENT_REMAP { start + moved_len } else { end };
                log.count += 1;
            }
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        const IOCTL_UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 1);
        let Range { start, end } = self.own_page;
        // With no reader, unmapping a page that is still watched would never return.
        if self.control(IOCTL_UNREGISTER, [start as u64, (end - start) as u64, 0, 0]).is_ok() {
            // SAFETY: `open` mapped this page, and nothing refers to it.
            let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(start), end - start) };
        }
    }
}

/// The program's signal handlers may allocate, so they must not run on the reader.
fn block_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set that `pthread_sigmask` reads.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), ptr::null_mut());
    }
}

/// libfabric unloads its providers, and the reader would wake up in unmapped code.
fn keep_this_code_loaded() {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds, and `RTLD_NOLOAD` loads nothing new.
    unsafe {
        if libc::dladdr(keep_this_code_loaded as *const _, info.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(info.assume_init().dli_fname, flags);
        }
    }
}
