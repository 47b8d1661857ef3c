//! Memory whose owner promises that it keeps its pages, so that nothing needs to watch it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use weftline_sys::fork::PerProcess;

/// By first address.
type Table = BTreeMap<usize, Weak<Range<usize>>>;

static ENDED: AtomicU64 = AtomicU64::new(0);

/// While it lives, caches keep their registrations of a range, on every kernel and for every kind of memory.
#[derive(Debug)]
pub struct Hold(Option<Arc<Range<usize>>>);

fn table() -> MutexGuard<'static, Table> {
    static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();
    let Ok(table) = TABLE.get_or_try(|| Ok::<_, Infallible>(Box::leak(Box::default())));
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hold {
    /// # Safety
    /// The range keeps its pages until this is dropped.
    pub unsafe fn new(range: Range<usize>) -> Self {
        let range = Arc::new(range);
        table().insert(range.start, Arc::downgrade(&range));
        Self(Some(range))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut table = table();
        self.0.take().map(|range| table.remove(&range.start));
        ENDED.fetch_add(1, Ordering::Release);
    }
}

/// The held range around `range`, and what tells whether it is still held.
pub fn around(range: &Range<usize>) -> Option<(Range<usize>, Weak<Range<usize>>)> {
    let table = table();
    let (_, hold) = table.range(..=range.start).next_back()?;
    hold.upgrade().filter(|held| held.end >= range.end).map(|held| ((*held).clone(), hold.clone()))
}

/// How many holds have ended in this process.
pub fn ended() -> u64 {
    ENDED.load(Ordering::Acquire)
}
