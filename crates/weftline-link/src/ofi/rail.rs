//! A rail: one endpoint of the provider's, with the buffers and registrations that its paths share.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr, slice};
use weftline_sys::descriptor::OwnedFd;

use hashbrown::HashMap;
use slab::Slab;
use weftline_mem::device::Block;
use weftline_mem::registration::{Bounds, Cache};
use weftline_sys::memory::DevicePages;

use super::Settings;
use super::fi::{Context, Local, Offer, Port, Posted, Registration, Remote};
use crate::{SpanMut, Watched};

/// Software providers send up to this much without a rendezvous of their own.
const MOST_PACKET_BYTES: usize = 16 << 10;
pub const LEAST_PACKET_BYTES: usize = 256;
/// Buffers are added this many at a time.
const BUFFER_STEP: usize = 32;
/// The most buffers, beside those for receives.
pub const SEND_BUFFERS: usize = 512;
const MOST_GPU_REGISTRATIONS: usize = 64;
/// Some providers cannot talk to an address again soon after they have removed it, so so many unused ones stay.
const MOST_UNUSED_ADDRESSES: usize = 1024;

/// Something for the provider to do for a path.
#[derive(Clone, Copy)]
pub enum Request {
    Send { buffer: u32, len: usize },
    Read { fetch: u64, into: Local, from: Remote },
}

/// What the provider has in hand.
pub enum Operation {
    Receive(u32),
    /// With the token of its path.
    Of(u64, Request),
}

pub struct Rail {
    pub packet_bytes: usize,
    /// Numbered packets that have come and are not delivered: the buffer, and the length.
    pub arrivals: VecDeque<(u32, usize)>,
    /// Sends of paths that have gone. Those to a dead peer may never complete.
    pub orphans: usize,
    pub waker: Option<Arc<OwnedFd>>,
    /// Only during a sleep, since the kernel would otherwise pass on word of every packet.
    pub watch: Option<Watched<Arc<OwnedFd>>>,
    operations: Slab<Operation>,
    /// How many of those are receives.
    receiving: usize,
    buffers: Vec<Local>,
    free: Vec<u32>,
    /// By the peers' names: the provider's number, and how many paths use it.
    addresses: HashMap<Vec<u8>, (u64, usize)>,
    unused_addresses: usize,
    // Registrations go before the port, and that before the memory that it uses.
    /// The exposures that peers have asked for here, by their stamps, each with its count of leases.
    pub opened: HashMap<u64, (Registration, usize)>,
    /// What the fetches under way write to, by their numbers.
    pub sinks: HashMap<u64, Vec<Arc<Registration>>>,
    cache: Cache<Registration>,
    on_gpus: VecDeque<(Block, Arc<Registration>)>,
    of_buffers: Vec<Registration>,
    pub port: Arc<Port>,
    pages: Vec<DevicePages>,
    /// One for each key of `operations`.
    contexts: Box<[Context]>,
}

impl Rail {
    pub fn open(offer: &Offer, settings: &Settings) -> io::Result<Self> {
        let port = Port::open(offer)?;
        if port.message_bytes < LEAST_PACKET_BYTES {
            return Err(io::Error::other(format!(
                "the provider's messages hold only {} bytes",
                port.message_bytes
            )));
        }
        let mut rail = Self {
            packet_bytes: port.message_bytes.min(MOST_PACKET_BYTES),
            arrivals: VecDeque::new(),
            orphans: 0,
            waker: port.descriptor().map(Arc::new),
            watch: None,
            operations: Slab::new(),
            receiving: 0,
            buffers: Vec::new(),
            free: Vec::new(),
            addresses: HashMap::new(),
            unused_addresses: 0,
            opened: HashMap::new(),
            sinks: HashMap::new(),
            cache: Cache::new(Bounds {
                bytes: settings.cache_bytes,
                entries: 1024,
                may_watch: settings.may_watch,
            }),
            on_gpus: VecDeque::new(),
            of_buffers: Vec::new(),
            pages: Vec::new(),
            contexts: (0..port.receives + port.sends).map(|_| Context::default()).collect(),
            port,
        };
        rail.grow()?;
        rail.post_receives()?;
        Ok(rail)
    }

    #[cold]
    fn grow(&mut self) -> io::Result<()> {
        // With a line between them, or all their starts would compete for one set of each cache.
        let stride = self.packet_bytes + 64;
        let pages = DevicePages::zeroed(BUFFER_STEP * stride)?;
        // SAFETY: it is not for peers.
        let registration = self
            .port
            .needs_local_registrations()
            .then(|| unsafe { self.port.register(pages.addresses(), None, false) })
            .transpose()?;
        let descriptor = registration.as_ref().map_or(0, Registration::descriptor);
        for start in pages.addresses().step_by(stride).take(BUFFER_STEP) {
            self.free.push(self.buffers.len() as u32);
            self.buffers.push(Local { start, len: self.packet_bytes, descriptor });
        }
        self.of_buffers.extend(registration);
        self.pages.push(pages);
        Ok(())
    }

    /// A buffer for a path that `holds` so many. The last half are not for those that may have stopped draining.
    #[inline]
    pub fn take_buffer(&mut self, holds: usize) -> Option<u32> {
        let taken = self.buffers.len() - self.free.len() - self.receiving - self.arrivals.len();
        if taken >= if holds < 2 { SEND_BUFFERS } else { SEND_BUFFERS / 2 } {
            return None;
        }
        self.free.pop().or_else(|| self.grow().ok().and_then(|()| self.free.pop()))
    }

    #[inline]
    pub fn return_buffer(&mut self, buffer: u32) {
        self.free.push(buffer);
    }

    /// One that has been taken, and not posted.
    #[inline]
    pub fn buffer(&self, buffer: u32) -> SpanMut<'_> {
        let Local { start, len, .. } = self.buffers[buffer as usize];
        // SAFETY: it lies in our pages.
        unsafe { SpanMut::from_raw(ptr::with_exposed_provenance_mut(start), len) }
    }

    /// The start of one whose receive has completed, and that has not been returned.
    #[inline]
    pub fn received(&mut self, buffer: u32, len: usize) -> &mut [u8] {
        let bytes = self.buffer(buffer).take(len);
        // SAFETY: the provider is done with it until it is posted again, which needs `&mut self`.
        unsafe { slice::from_raw_parts_mut(bytes.as_ptr(), bytes.len()) }
    }

    #[inline]
    pub fn post_receives(&mut self) -> io::Result<()> {
        while self.receiving + self.arrivals.len() < self.port.receives {
            if self.free.is_empty() {
                self.grow()?;
            }
            let (buffer, key) = (self.free[self.free.len() - 1], self.operations.vacant_key());
            // SAFETY: the buffer and the context were free, and are taken until the completion.
            if unsafe { self.port.receive(self.buffers[buffer as usize], &self.contexts[key]) }?
                == Posted::Later
            {
                break;
            }
            self.free.pop();
            self.operations.insert(Operation::Receive(buffer));
            self.receiving += 1;
        }
        Ok(())
    }

    /// Posts a request of the path with `token`. Returns `None` if there is no room, and else whether it will complete.
    ///
    /// # Safety
    /// A read's memory stays writable until it completes, or the rail is dropped.
    #[inline]
    pub unsafe fn post(&mut self, token: u64, peer: u64, request: Request) -> io::Result<Option<bool>> {
        if self.operations.len() - self.receiving >= self.port.sends {
            return Ok(None);
        }
        let completes = !matches!(request, Request::Send { len, .. } if len <= self.port.inject_bytes);
        let context = &self.contexts[self.operations.vacant_key()];
        // SAFETY: the context is free, and a buffer is returned only when the provider is done with it.
        let posted = unsafe {
            match request {
                Request::Send { buffer, len } => self.port.send(
                    Local { len, ..self.buffers[buffer as usize] },
                    peer,
                    completes.then_some(context),
                ),
                Request::Read { into, from, .. } => self.port.read(into, peer, from, context),
            }
        };
        if posted? == Posted::Later {
            return Ok(None);
        }
        if completes {
            self.operations.insert(Operation::Of(token, request));
        }
        Ok(Some(completes))
    }

    /// The operation whose context is at this address. The failure of a send that was copied at once has none.
    #[inline]
    pub fn complete(&mut self, context: usize) -> Option<Operation> {
        let key = context.checked_sub(self.contexts.as_ptr().addr())? / size_of::<Context>();
        let operation = self.operations.try_remove(key)?;
        self.receiving -= usize::from(matches!(operation, Operation::Receive(_)));
        Some(operation)
    }

    pub fn has_requests_in_flight(&self) -> bool {
        self.operations.len() > self.receiving
    }

    /// Whether a read may be under way, in either direction.
    pub fn is_reading(&self) -> bool {
        !self.sinks.is_empty() || self.opened.values().any(|(_, leases)| *leases > 0)
    }

    /// The provider's number for a peer, until as many calls of `leave`.
    pub fn meet(&mut self, name: &[u8]) -> io::Result<u64> {
        if let Some((number, users)) = self.addresses.get_mut(name) {
            self.unused_addresses -= usize::from(*users == 0);
            *users += 1;
            return Ok(*number);
        }
        let number = self.port.insert(name)?;
        self.addresses.insert(name.into(), (number, 1));
        Ok(number)
    }

    pub fn leave(&mut self, name: &[u8]) {
        let Some((_, users)) = self.addresses.get_mut(name) else { return };
        *users -= 1;
        self.unused_addresses += usize::from(*users == 0);
        if self.unused_addresses > MOST_UNUSED_ADDRESSES && self.orphans == 0 {
            self.addresses
                .extract_if(|_, (_, users)| *users == 0)
                .for_each(|(_, (number, _))| self.port.remove(number));
            self.unused_addresses = 0;
        }
    }

    pub fn is_unused(&self) -> bool {
        self.addresses.len() == self.unused_addresses
    }

    /// A registration for a read to fill `range`, which lies in `gpu` if that is given, where the provider needs one.
    pub fn sink(
        &mut self,
        range: Range<usize>,
        gpu: Option<&Block>,
    ) -> io::Result<Option<Arc<Registration>>> {
        let port = &self.port;
        // SAFETY: it is not for peers.
        let register = |range| unsafe { port.register(range, gpu, false) };
        let Some(block) = gpu else {
            return port
                .needs_local_registrations()
                .then(|| self.cache.get(range, 0, |pages, _| register(pages)))
                .transpose();
        };
        let covers = |known: &Block| {
            known.allocation == block.allocation
                && known.start <= range.start
                && range.end <= known.start + known.len
        };
        if let Some((_, registration)) = self.on_gpus.iter().find(|(known, _)| covers(known)) {
            return Ok(Some(Arc::clone(registration)));
        }
        let registration = Arc::new(register(block.start..block.start + block.len)?);
        self.on_gpus.truncate(MOST_GPU_REGISTRATIONS - 1);
        self.on_gpus.push_front((*block, Arc::clone(&registration)));
        Ok(Some(registration))
    }

    /// Unpins what the program has freed.
    pub fn sweep(&mut self) {
        self.cache.sweep();
        self.on_gpus.retain(|(block, _)| block.is_live());
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        (self.watch, self.waker) = (None, None);
        self.port.halt();
    }
}
