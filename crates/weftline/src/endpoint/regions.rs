//! Opening memory to peers, and hearing of their puts.

use std::sync::Arc;

use weftline_link::{Rights, SharedMemory, SpanMut};
use weftline_proto::{Notification, Peer, RegionSpec, Row};
use weftline_trace::Op;

use super::Endpoint;
use crate::device::DeviceBuffer;
use crate::error::{Error, Result};
use crate::grant::Grant;
use crate::lend;
use crate::region::{Region, Storage};
use crate::remote::Key;
use crate::traced::end;
use crate::transfer::Plan;
use crate::worker::Guard;

impl Endpoint {
    /// Opens a vector to peers. [`Region::revoke`] gives it back.
    pub fn register(&mut self, mut bytes: Vec<u8>, rights: Rights) -> Result<Region> {
        // SAFETY: the region keeps the vector, unused, until it has been revoked.
        let span = unsafe { lend::span_mut(&mut bytes) };
        self.open_region(span, rights, None, Storage::Given(bytes))
    }

    /// Opens GPU memory to peers, whose accesses wait for no stream. [`Region::revoke_device`] gives it back.
    pub fn register_device(&mut self, buffer: DeviceBuffer, rights: Rights) -> Result<Region> {
        // SAFETY: the region keeps the buffer, and neither it nor the engine follows this span.
        let bytes = unsafe { SpanMut::from_raw(buffer.as_ptr(), buffer.len()) };
        let spec = RegionSpec::writable(bytes, rights);
        let key = self.caller().register(None, spec, Some(buffer.drivers()))?;
        Ok(Region::new(self.owner.worker(), key, bytes, Storage::Device(buffer.into())))
    }

    /// Allocates page-aligned zeros and opens them to peers. If they may read it, peers on this host
    /// map it, so that their accesses are plain loads, stores and atomic instructions.
    pub fn allocate(&mut self, len: usize, rights: Rights) -> Result<Region> {
        let memory = Arc::new(
            SharedMemory::new(len, rights != Rights::READ)
                .map_err(Error::system(format!("allocating a region of {len} bytes")))?,
        );
        // SAFETY: the region and the engine each keep the memory for as long as they use it.
        let span = unsafe { SpanMut::from_raw(memory.bytes().as_ptr(), len) };
        self.open_region(span, rights, Some(memory.clone()), Storage::Allocated(memory))
    }

    fn open_region(
        &mut self,
        bytes: SpanMut<'static>,
        rights: Rights,
        backing: Option<Arc<SharedMemory>>,
        storage: Storage,
    ) -> Result<Region> {
        let key = self.caller().register(
            None,
            RegionSpec { backing, ..RegionSpec::writable(bytes, rights) },
            None,
        )?;
        Ok(Region::new(self.owner.worker(), key, bytes, storage))
    }

    /// New keys to some of our regions, with some of their rights, for one request.
    pub fn grant(&mut self, regions: &[Key], rights: Rights) -> Result<Grant> {
        Grant::new(self.owner.worker(), self.caller(), regions, rights)
    }

    /// A plan of up to [`MAX_PIECES`](crate::limits::MAX_PIECES) rows in the regions of ours that have these keys. Unless
    /// `page_bytes` is zero, its transfers may have [page numbers](crate::Transfer::pages).
    pub fn plan(&mut self, regions: &[Key], rows: Vec<Row>, page_bytes: usize) -> Result<Plan> {
        self.caller().plan(regions, rows, page_bytes)
    }

    /// A plan with one whole page of each region, under a key for each.
    pub fn paged_plan(&mut self, regions: &[Key], page_bytes: usize) -> Result<Plan> {
        self.caller().paged_plan(regions, page_bytes)
    }

    /// Waits until a put with a notification has become visible in one of our regions.
    pub fn notification(&mut self) -> Result<Notification> {
        self.notification_from(None, None)
    }

    /// The same for one from this peer and with this data, as far as those are given. Others stay, in their order.
    /// With a peer, it fails once that has gone.
    pub fn notification_from(&mut self, source: Option<Peer>, data: Option<u64>) -> Result<Notification> {
        let call = self.worker().enter_call(Op::Wait, [0; 2]);
        let found = self.wait_for_news(self.timeout, |core| core.look_for_notification(source, data));
        end(call, found.and_then(|found| found.ok_or_else(Error::timed_out)))
    }

    /// As [`Endpoint::notification`], without waiting.
    pub fn try_notification(&mut self) -> Option<Notification> {
        self.try_notification_from(None, None).ok()?
    }

    /// As [`Endpoint::notification_from`], without waiting.
    pub fn try_notification_from(
        &mut self,
        source: Option<Peer>,
        data: Option<u64>,
    ) -> Result<Option<Notification>> {
        let call = self.worker().enter_call(Op::Poll, [0; 2]);
        let look = |mut guard: Guard<'_>| {
            guard.test(|state| state.core.look_for_notification(source, data)).transpose()
        };
        end(call, self.caller().lock().and_then(look))
    }
}
