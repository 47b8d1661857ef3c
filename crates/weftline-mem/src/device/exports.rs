//! Handles of our allocations, cached so that none is ever stale.
//!
//! Nothing tells us when memory is freed. Instead every transfer asks the driver for the id of the
//! allocation now at its address. A new id gets a new export with a new serial number, and the other
//! side keeps a mapping only under the serial that it was opened for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;
use weftline_sys::descriptor::OwnedFd;

use super::context::Context;
use super::driver::{Allocation, IpcHandle, Origin};
use super::{Result, lock};

/// An export may hold a descriptor, and processes are often allowed only 1,024.
const MOST_EXPORTS: usize = 512;

pub(super) enum Handle {
    None,
    Ipc(IpcHandle),
    Descriptor(OwnedFd),
}

#[derive(Clone)]
pub(super) struct Export {
    pub serial: u64,
    pub handle: Arc<Handle>,
    id: [u64; 2],
    last_use: Instant,
}

/// By first address.
#[derive(Default)]
pub(super) struct Exports(Mutex<HashMap<usize, Export>>);

impl Exports {
    /// `context` gives the one that owns the allocation, and is called only for a new export.
    pub(super) fn get(
        &self,
        of: &Allocation,
        context: impl FnOnce() -> Result<&'static Context>,
    ) -> Result<Export> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let (mut exports, now) = (lock(&self.0), Instant::now());
        if let Some(export) = exports.get_mut(&of.start).filter(|export| export.id == of.id) {
            export.last_use = now;
            return Ok(export.clone());
        }
        if exports.len() >= MOST_EXPORTS {
            let oldest = exports.values().map(|export| export.last_use).min();
            exports.retain(|_, export| Some(export.last_use) > oldest);
        }
        let context = context()?;
        let handle = Self::handle(context, of).unwrap_or_else(|error| {
            weftline_trace::log_later!(INFO, "an allocation cannot be shared, so it will be staged: {error}");
            Handle::None
        });
        let export =
            Export { serial: SERIALS.fetch_add(1, Relaxed), handle: handle.into(), id: of.id, last_use: now };
        exports.insert(of.start, export.clone());
        Ok(export)
    }

    fn handle(context: &Context, of: &Allocation) -> Result<Handle> {
        let _inside = context.enter()?;
        Ok(match (of.origin, context.driver.specific.descriptors()) {
            (Origin::Plain, _) => {
                let mut handle = IpcHandle([0; 64]);
                // SAFETY: `handle` is ours to write, and the driver checks the address.
                unsafe { context.driver.shared.ipc_export(&mut handle, of.start)? };
                Handle::Ipc(handle)
            }
            (Origin::Shareable, Some(descriptors)) => Handle::Descriptor(descriptors.export(of.start)?),
            _ => Handle::None,
        })
    }

    /// Forgets exports last used at `until` or earlier, and returns whether any remain.
    pub(super) fn sweep(&self, until: Instant) -> bool {
        let mut exports = lock(&self.0);
        exports.retain(|_, export| export.last_use > until);
        !exports.is_empty()
    }
}
