//! Registers the user's own memory with a device, where that is safe and allowed.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Once};

use weftline_mem::registration::{Bounds, Cache};

use super::Work;
use super::settings::{OnDemand, Settings};
use super::system::{Device, Port, RAISE_THE_LIMIT, Registration, sys};

const MAX_ENTRIES: usize = 1024;
/// Below this, two copies cost less than a registration that serves once.
pub const WORTH_A_REGISTRATION: usize = 256 << 10;

pub struct Pinner {
    cache: Cache<Registration>,
    caches: bool,
    policy: Policy,
}

struct Policy {
    device: Arc<Device>,
    /// On older kernels a fork would part pinned pages from this process.
    may_pin: bool,
    on_demand: bool,
}

impl Pinner {
    pub fn new(port: &Port, settings: &Settings, lockable: Option<u64>) -> Self {
        let device = &port.device;
        // Leaves half the limit for buffers, regions and other libraries.
        let bytes = settings.cache_bytes.min(lockable.map_or(usize::MAX, |limit| (limit / 2) as usize));
        let entries = MAX_ENTRIES.min(port.limits().registrations / 4);
        let on_demand =
            settings.on_demand == OnDemand::Always && device.has_on_demand_paging(settings.connect);
        let policy = Policy { device: Arc::clone(device), may_pin: device.survives_fork(), on_demand };
        let may_watch = settings.may_watch;
        Self {
            cache: Cache::new(Bounds { bytes, entries, may_watch }),
            caches: bytes > 0 && may_watch,
            policy,
        }
    }

    /// Whether a transfer of this length is better registered than copied, if a cached registration `would_do`.
    pub fn is_worthwhile(&self, len: usize, would_do: bool) -> bool {
        (self.policy.may_pin || self.policy.on_demand)
            && ((self.caches && would_do) || len >= WORTH_A_REGISTRATION)
    }

    /// Whether windows can be bound to its registrations.
    pub fn pins(&self) -> bool {
        !self.policy.on_demand
    }

    /// A registration for the device's own use, which may cover more and last longer. Its key is no use to a peer.
    pub fn cached(&mut self, range: Range<usize>, access: u32, work: &mut Work) -> Option<Arc<Registration>> {
        assert_eq!(access & !(sys::ACCESS_LOCAL_WRITE | sys::ACCESS_MW_BIND), 0);
        let outcome = self.cache.get(range, access, |pages, access| {
            work.registrations += 1;
            // SAFETY: it opens nothing by itself.
            unsafe { self.policy.register(pages, access | sys::ACCESS_RELAXED_ORDERING) }
        });
        if self.caches
            && let Some(why) = self.cache.blindness()
        {
            weftline_trace::log_later!(WARN, "RDMA registrations are not cached: {why}");
            self.caches = false;
        }
        outcome.inspect_err(report).ok()
    }

    /// A registration of exactly these bytes and rights.
    ///
    /// # Safety
    /// As for [`Registration::new`].
    pub unsafe fn exact(
        &mut self,
        range: Range<usize>,
        access: u32,
        work: &mut Work,
    ) -> Option<Registration> {
        work.registrations += 1;
        // SAFETY: the caller vouches for the range.
        let register = || unsafe { self.policy.register(range.clone(), access) };
        let outcome = register().or_else(|error| {
            (error.kind() == io::ErrorKind::OutOfMemory).then(|| self.cache.clear()).ok_or(error)?;
            register()
        });
        outcome.inspect_err(report).ok()
    }

    /// Unpins what the program has freed.
    pub fn sweep(&mut self) {
        self.cache.sweep();
    }
}

impl Policy {
    unsafe fn register(&self, range: Range<usize>, access: u32) -> io::Result<Registration> {
        // SAFETY: the caller vouches for the range.
        let register = |extra| unsafe { Registration::new(&self.device, range.clone(), access | extra) };
        // A device may page in for reads and writes, and yet not for atomics.
        match (self.on_demand && access & sys::ACCESS_REMOTE_ATOMIC == 0, self.may_pin) {
            (true, _) => register(sys::ACCESS_ON_DEMAND),
            (false, true) => register(0),
            (false, false) => Err(io::Error::other("this kernel does not keep pinned pages across fork")),
        }
    }
}

fn report(error: &io::Error) {
    static WARNED: Once = Once::new();
    if error.kind() == io::ErrorKind::OutOfMemory {
        WARNED.call_once(|| {
            weftline_trace::log_later!(
                WARN,
                "large RDMA transfers are being copied ({error}); {RAISE_THE_LIMIT}"
            )
        });
    } else {
        weftline_trace::log_later!(DEBUG, "an RDMA transfer is copied: {error}");
    }
}
