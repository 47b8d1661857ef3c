//! Collectives on GPU memory, which run on a copy of it on the host.

use std::sync::{Mutex, MutexGuard, PoisonError};

use weftline_mem::device::{Drivers, Memory};

use crate::device::Stream;
use crate::error::Result;
use crate::parts::{Bytes, Location, on_gpu};

/// The copies that are not in use.
#[derive(Default)]
pub(super) struct Pool(Mutex<Vec<Vec<u8>>>);

impl Pool {
    fn spare(&self) -> MutexGuard<'_, Vec<Vec<u8>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One collective's copies, each with the memory that it is to be written back to.
#[derive(Default)]
pub(super) struct Staged(Vec<(Vec<u8>, Option<Memory>)>);

/// What is done with one side's memory.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub is_read: bool,
    pub is_written: bool,
}

impl Staged {
    /// The parts, with a copy in place of each that is on a GPU. It waits for the program's work on them.
    ///
    /// # Safety
    /// They stay allocated for as long as this lasts.
    pub unsafe fn stage(
        &mut self,
        (pool, drivers): (&Pool, &'static Drivers),
        parts: &[Bytes],
        (location, after): (Location, Option<Stream>),
        Use { is_read, is_written }: Use,
    ) -> Result<Vec<Bytes>> {
        let stage = |&part: &Bytes| {
            // SAFETY: as the caller says.
            let Some(mut memory) = (unsafe { on_gpu(drivers, &[part], location, after) })? else {
                return Ok(part);
            };
            let mut copy = pool.spare().pop().unwrap_or_default();
            copy.resize(copy.len().max(part.len), 0);
            memory.wait_until_ready()?;
            if is_read {
                memory.read_now(0, &mut copy[..part.len])?;
            }
            let bytes = Bytes::new(copy.as_mut_ptr(), part.len);
            self.0.push((copy, is_written.then_some(memory)));
            Ok(bytes)
        };
        parts.iter().map(stage).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For a collective that has ended well.
    pub fn write_back(&mut self, pool: &Pool) -> Result<()> {
        for (copy, memory) in self.0.drain(..).rev() {
            memory.map_or(Ok(()), |memory| memory.write_now(0, &copy[..memory.len()]))?;
            pool.spare().push(copy);
        }
        Ok(())
    }
}
