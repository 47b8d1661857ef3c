//! Regions on a GPU. Their spans only name bytes, and become memory here, one access at a time.

use weftline_link::{Link, PathId, Share, Span, SpanMut};
use weftline_mem::device::Memory;

use super::Devices;
use crate::completion::Fault;
use crate::memory::{Source, Target, device_fault};

impl Devices {
    #[inline]
    pub fn has_region(&self, key: u64) -> bool {
        !self.regions.is_empty() && self.regions.contains_key(&key)
    }

    /// `None` if the parts are empty.
    pub fn memory(&mut self, key: u64, parts: &[Span<'_>]) -> Result<Option<Memory>, Fault> {
        let drivers = *self.regions.get(&key).ok_or(Fault::BadKey)?;
        // SAFETY: a region's bytes are good until it is revoked, which ends every access to it.
        let memory = unsafe {
            Memory::on_device(drivers, parts.iter().map(|part| (part.as_ptr().addr(), part.len())), None)
        };
        Ok(memory.map_err(device_fault)?.inspect(|memory| self.note_use(memory)))
    }

    pub fn source(&mut self, key: u64, parts: &[Span<'_>]) -> Result<Source, Fault> {
        Ok(self.memory(key, parts)?.map_or(Source::EMPTY, Source::from))
    }

    pub fn target(&mut self, key: u64, parts: &[Span<'_>]) -> Result<Target, Fault> {
        Ok(self.memory(key, parts)?.map_or(Target::EMPTY, Target::from))
    }

    #[cold]
    pub fn read(&mut self, key: u64, part: Span<'_>) -> Result<Vec<u8>, Fault> {
        let mut bytes = vec![0; part.len()];
        self.memory(key, &[part])?
            .map_or(Ok(()), |memory| memory.read_now(0, &mut bytes))
            .map_err(device_fault)?;
        Ok(bytes)
    }

    #[cold]
    pub fn write(&mut self, key: u64, part: Span<'_>, bytes: Span<'_>) -> Result<(), Fault> {
        self.memory(key, &[part])?
            .map_or(Ok(()), |memory| memory.write_now(0, &bytes.to_vec()))
            .map_err(device_fault)
    }

    /// Lets `change` work on a copy of `part`, and writes that back if it has changed.
    #[cold]
    pub fn modify(
        &mut self,
        key: u64,
        part: Span<'_>,
        change: impl FnOnce(SpanMut<'_>),
    ) -> Result<(), Fault> {
        let old = self.read(key, part)?;
        let mut copy = old.clone();
        change((&mut copy[..]).into());
        if copy == old { Ok(()) } else { self.write(key, part, copy[..].into()) }
    }

    /// Opens a region to the network card of `path`, if that can reach a GPU.
    ///
    /// # Safety
    /// As for [`Link::share`].
    #[cold]
    pub unsafe fn share(&mut self, links: &mut impl Link, path: PathId, share: Share<'_>) {
        if let Some(link) = links.for_gpus(path.link())
            && let Ok(Some(memory)) = self.memory(share.key, &[share.bytes])
            && let Some(block) = memory.as_block()
        {
            // SAFETY: the caller's promise is passed on.
            unsafe { link.share(path, &block, share) };
        }
    }
}
