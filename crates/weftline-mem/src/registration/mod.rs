//! A bounded cache of memory registrations that never goes stale.
//!
//! A registration pins pages, not addresses. Once the program unmaps or discards a range, a kept
//! registration would send the old pages' bytes. So the [`Cache`] keeps only what is under a [`Hold`], or what
//! the kernel promises to report on, and takes in those reports before every look-up.

mod holds;
#[cfg(test)]
mod tests;
mod watcher;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

pub use self::holds::Hold;
pub use self::watcher::Unwatchable;
use self::watcher::Watcher;

/// So many ranges that could not be watched are remembered, for so many look-ups. Finding out reads a long file.
const REFUSALS: usize = 32;
const REFUSAL_USES: u64 = 4096;

/// The most that a [`Cache`] keeps. Registrations in use do not count once they have left it.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Bytes of memory.
    pub bytes: usize,
    /// Registrations.
    pub entries: usize,
    /// Whether it may start a thread, without which it keeps only what is under a [`Hold`].
    pub may_watch: bool,
}

/// Whether a cache would work in this process. Starts no thread.
///
/// # Errors
/// What the kernel refused.
pub fn check_watchable() -> Result<(), Unwatchable> {
    Watcher::open().map(drop)
}

struct Entry<R> {
    end: usize,
    rights: u32,
    last_use: u64,
    /// What it relies on, if that is not the kernel's reports.
    hold: Option<Weak<Range<usize>>>,
    registration: Arc<R>,
}

enum Sight {
    NotNeededYet,
    Watching { watcher: &'static Watcher, changes_seen: u64 },
    Blind(Unwatchable),
}

/// Keeps registrations of type `R`, which undo themselves when dropped.
pub struct Cache<R> {
    bounds: Bounds,
    /// By first address. No entry holds another, so the ends rise with the starts.
    entries: BTreeMap<usize, Entry<R>>,
    bytes: usize,
    uses: u64,
    sight: Sight,
    holds_ended: u64,
    /// Each with the use at which it was refused.
    refused: VecDeque<(Range<usize>, u64)>,
}

impl<R> Cache<R> {
    /// An empty cache. Its first use starts the process's one watching thread, unless a bound is zero.
    pub fn new(bounds: Bounds) -> Self {
        let (entries, refused) = Default::default();
        Self { bounds, entries, bytes: 0, uses: 0, sight: Sight::NotNeededYet, holds_ended: 0, refused }
    }

    /// A registration that covers `range` with at least the bits of `rights`.
    ///
    /// On a miss it calls `register` with whole pages and rights. If that fails for want of memory,
    /// the cache lets go of all that it holds and calls it once more.
    ///
    /// # Errors
    /// Those of `register`.
    pub fn get(
        &mut self,
        range: Range<usize>,
        mut rights: u32,
        mut register: impl FnMut(Range<usize>, u32) -> io::Result<R>,
    ) -> io::Result<Arc<R>> {
        let mut pages = pages_of(&range)?;
        let fits = pages.len() <= self.bounds.bytes && self.bounds.entries > 0;
        let hold = holds::around(&range).filter(|_| fits);
        let watcher =
            if fits && hold.is_none() && self.bounds.may_watch { self.settled_watcher() } else { None };
        self.sweep();
        self.uses += 1;
        if let Some((held, _)) = &hold {
            // One registration then serves every part.
            pages =
                Some(pages_of(held)?).filter(|whole| whole.len() <= self.bounds.bytes / 2).unwrap_or(pages);
        }
        let hold = hold.map(|(_, hold)| hold);
        // The pages at a hold's ends hold other memory too, for which it does not vouch.
        let is_trusted = |entry: &Entry<R>| match (&entry.hold, &hold) {
            (Some(then), Some(now)) => then.ptr_eq(now),
            (None, None) => watcher.is_some(),
            _ => false,
        };
        if let Some((&start, entry)) = self.entries.range_mut(..=pages.start).next_back()
            && entry.end >= pages.end
            && is_trusted(entry)
        {
            if entry.rights & rights == rights {
                entry.last_use = self.uses;
                return Ok(Arc::clone(&entry.registration));
            }
            // A buffer that is both sent and received would otherwise be registered at every turn.
            (pages, rights) = (start..entry.end, rights | entry.rights);
        }
        // Watch first: a change between the two steps must not go unseen.
        let is_kept = hold.is_some() || watcher.is_some_and(|watcher| self.watch(watcher, &pages));
        let registration = Arc::new(match register(pages.clone(), rights) {
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory && !self.entries.is_empty() => {
                self.clear();
                register(pages.clone(), rights)?
            }
            outcome => outcome?,
        });
        if is_kept {
            let registration = Arc::clone(&registration);
            self.insert(
                pages.start,
                Entry { end: pages.end, rights, last_use: self.uses, hold, registration },
            );
        }
        Ok(registration)
    }

    /// Lets go of memory that the program has given back. Makes no system call when there is none.
    pub fn sweep(&mut self) {
        if std::mem::replace(&mut self.holds_ended, holds::ended()) != self.holds_ended {
            let is_released =
                |entry: &Entry<R>| entry.hold.as_ref().is_some_and(|hold| hold.strong_count() == 0);
            let released = self.entries.extract_if(.., |_, entry| is_released(entry));
            self.bytes -= released.map(|(start, entry)| entry.end - start).sum::<usize>();
        }
        let Sight::Watching { watcher, changes_seen } = &mut self.sight else { return };
        let Some(changes) = watcher.changes_since(changes_seen) else { return };
        for gone in changes.ranges() {
            while let Some((&start, entry)) = self.entries.range(..gone.end).next_back()
                && entry.end > gone.start
            {
                self.remove(start);
            }
        }
    }

    /// Lets go of everything.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.bytes = 0;
    }

    /// Why nothing is being cached, once a use has found that out.
    pub fn blindness(&self) -> Option<&Unwatchable> {
        if let Sight::Blind(why) = &self.sight { Some(why) } else { None }
    }

    /// The watcher, if it has heard of every change so far.
    fn settled_watcher(&mut self) -> Option<&'static Watcher> {
        if matches!(self.sight, Sight::Watching { watcher, .. } if watcher.is_inherited()) {
            self.clear();
            self.sight = Sight::NotNeededYet;
        }
        if matches!(self.sight, Sight::NotNeededYet) {
            self.sight = match Watcher::shared() {
                Ok(watcher) => Sight::Watching { watcher, changes_seen: 0 },
                Err(why) => Sight::Blind(why),
            };
        }
        let Sight::Watching { watcher, .. } = self.sight else { return None };
        watcher.settle().then_some(watcher)
    }

    fn watch(&mut self, watcher: &Watcher, pages: &Range<usize>) -> bool {
        self.refused.retain(|(_, at)| self.uses - at < REFUSAL_USES);
        if self.refused.iter().any(|(refused, _)| refused.contains(&pages.start)) {
            return false;
        }
        let is_watched = watcher.watch(pages);
        if !is_watched {
            self.refused.truncate(REFUSALS - 1);
            self.refused.push_front((pages.clone(), self.uses));
        }
        is_watched
    }

    fn insert(&mut self, start: usize, entry: Entry<R>) {
        while let Some((&outer, held)) = self.entries.range(..=start).next_back()
            && held.end >= entry.end
        {
            self.remove(outer);
        }
        while let Some((&inner, held)) = self.entries.range(start..).next()
            && held.end <= entry.end
        {
            self.remove(inner);
        }
        let len = entry.end - start;
        while (self.bytes + len > self.bounds.bytes || self.entries.len() >= self.bounds.entries)
            && let Some((&oldest, _)) = self.entries.iter().min_by_key(|(_, held)| held.last_use)
        {
            self.remove(oldest);
        }
        self.bytes += len;
        self.entries.insert(start, entry);
    }

    fn remove(&mut self, start: usize) {
        if let Some(entry) = self.entries.remove(&start) {
            self.bytes -= entry.end - start;
        }
    }
}

fn pages_of(range: &Range<usize>) -> io::Result<Range<usize>> {
    let page = weftline_sys::memory::page_size();
    Ok(range.start / page * page
        ..range.end.checked_next_multiple_of(page).ok_or(io::ErrorKind::InvalidInput)?)
}
