//! Regions: memory of ours that peers may read, write and run atomics on.

use std::cell::RefCell;
use std::sync::Arc;

use weftline_link::{MAX_PAYLOAD, SharedMemory, SpanMut};
use weftline_mem::device::Drivers;
use weftline_mem::registration::Hold;
use weftline_proto::RegionSpec;
use weftline_trace::Op;

use crate::device::DeviceBuffer;
use crate::error::{Error, Result};
use crate::remote::Key;
use crate::traced::end;
use crate::worker::{Caller, Core, Worker};

pub(crate) enum Storage {
    Given(Vec<u8>),
    /// The region's span only names these bytes.
    Device(RefCell<DeviceBuffer>),
    Allocated(#[expect(dead_code, reason = "it keeps the bytes mapped")] Arc<SharedMemory>),
}

/// Memory that is open to peers until this is dropped. Since they may change it at any time, it is
/// never a slice: copy in and out of it.
pub struct Region {
    key: Key,
    bytes: SpanMut<'static>,
    /// `None` once revoked.
    storage: Option<Storage>,
    hold: Option<Hold>,
    endpoint: Arc<Worker>,
}

// SAFETY: the bytes are touched only while holding the endpoint's lock, from whichever thread.
unsafe impl Send for Region {}

impl Region {
    /// For bytes that `storage` keeps, and that have been opened under `key`.
    pub(crate) fn new(endpoint: &Arc<Worker>, key: Key, bytes: SpanMut<'static>, storage: Storage) -> Self {
        let (start, is_on_host) = (bytes.as_ptr().addr(), !matches!(storage, Storage::Device(_)));
        // SAFETY: `close` ends the hold before it gives up the storage.
        let hold = (is_on_host && bytes.len() > MAX_PAYLOAD)
            .then(|| unsafe { Hold::new(start..start + bytes.len()) });
        Self { key, bytes, storage: Some(storage), hold, endpoint: endpoint.clone() }
    }

    /// Runs `work` while no thread of this process serves the endpoint.
    fn excluding<R>(&self, work: impl FnOnce() -> R) -> R {
        let _guard = self.endpoint.visit();
        work()
    }

    /// What a peer needs to use it. It is random, so it cannot be guessed.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Its first byte, for programs that order their own accesses against peers'.
    pub fn as_ptr(&self) -> *mut u8 {
        self.bytes.as_ptr()
    }

    /// Copies out of it, from `offset`.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let range = self.range(offset, out.len())?;
        if let Some(Storage::Device(buffer)) = &self.storage {
            return Ok(self.excluding(|| buffer.borrow().read(offset, out))?);
        }
        self.excluding(|| SpanMut::from(out).copy_from(range.span()));
        Ok(())
    }

    /// Copies into it, at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = self.range(offset, bytes.len())?;
        if let Some(Storage::Device(buffer)) = &self.storage {
            return Ok(self.excluding(|| buffer.borrow_mut().write(offset, bytes))?);
        }
        self.excluding(|| range.copy_from(bytes.into()));
        Ok(())
    }

    fn range(&self, offset: usize, len: usize) -> Result<SpanMut<'_>> {
        let outside =
            || Error::Invalid(format!("{len} bytes at {offset} are outside a region of {}", self.len()));
        self.bytes.get(offset, len).ok_or_else(outside)
    }

    /// Closes it to peers, as dropping it does, and returns the vector if it was registered.
    pub fn revoke(mut self) -> Option<Vec<u8>> {
        match self.close()? {
            Storage::Given(bytes) => Some(bytes),
            Storage::Allocated(_) | Storage::Device(_) => None,
        }
    }

    /// As [`Region::revoke`], and returns the GPU memory if that was registered.
    pub fn revoke_device(mut self) -> Option<DeviceBuffer> {
        if let Storage::Device(buffer) = self.close()? { Some(buffer.into_inner()) } else { None }
    }

    fn close(&mut self) -> Option<Storage> {
        self.storage.as_ref()?;
        let _call = self.endpoint.enter_call(Op::Revoke, [0; 2]);
        if let Some(mut guard) = self.endpoint.visit() {
            let Core { engine, links, .. } = &mut *guard;
            engine.revoke(links, [self.key.to_bits()]);
        }
        self.hold = None;
        self.storage.take()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.close();
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl Caller<'_> {
    /// Opens a region, under a random key unless one is given.
    pub fn register(self, key: Option<Key>, spec: RegionSpec, gpu: Option<&'static Drivers>) -> Result<Key> {
        let call = self.worker.enter_call(Op::Register, [0, spec.bytes.len() as u64, 0]);
        let registered = key.map_or_else(Key::random, Ok).and_then(|key| {
            let engine = &mut self.lock_open()?.engine;
            let registered = match gpu {
                Some(drivers) => engine.register_on_device(key.to_bits(), spec, drivers),
                None => engine.register(key.to_bits(), spec),
            };
            registered.map(|()| key).map_err(|_| Error::Invalid("another region has this key".into()))
        });
        end(call, registered)
    }
}
