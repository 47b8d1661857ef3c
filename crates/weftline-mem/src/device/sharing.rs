//! Mappings of other processes' allocations. Each is cached under its export's serial number, so that it
//! is never stale.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use weftline_sys::descriptor::AsFd;

use super::context::{Context, Count, RelaxedCapture};
use super::driver::{Found, IPC_LAZY_PEER_ACCESS, IpcHandle, ListEntry};
use super::layout::Layout;
use super::ticket::{BY_DESCRIPTOR, BY_IPC_HANDLE, Block, Process, Stretch, Ticket};
use super::{Result, lock};

const MOST_IMPORTS: usize = 4096;

/// Another process's allocation, in our address space.
struct Mapping {
    context: &'static Context,
    address: usize,
    len: usize,
    /// What the driver calls a mapping by IPC handle; `None` for one by descriptor.
    ipc_id: Option<[u64; 2]>,
}

impl Mapping {
    fn open(context: &'static Context, process: Process, block: &Block) -> Result<Self, String> {
        let text = |error: &dyn std::fmt::Display| error.to_string();
        let (driver, len) = (context.driver, block.len.get() as usize);
        let _inside = context.enter().map_err(|error| text(&error))?;
        match (block.way.get(), driver.specific.descriptors()) {
            (BY_IPC_HANDLE, _) => {
                let mut address = 0;
                // SAFETY: `address` is ours to write, and the driver checks the handle.
                unsafe {
                    driver.shared.ipc_open(&mut address, IpcHandle(block.ipc_handle), IPC_LAZY_PEER_ACCESS)
                }
                .map_err(|failure| text(&super::DeviceError::from(failure)))?;
                let Ok(Found::Device(found)) = driver.find(address) else {
                    // SAFETY: it was just opened.
                    _ = unsafe { driver.shared.ipc_close(address) };
                    return Err("the driver does not know its own mapping".into());
                };
                // The length is the driver's word, not the peer's.
                let len = len.min((found.start + found.len).saturating_sub(address));
                Ok(Self { context, address, len, ipc_id: Some(found.id) })
            }
            (BY_DESCRIPTOR, Some(descriptors)) if process.id_namespace == Process::this().id_namespace => {
                let memory = weftline_sys::foreign::copy_descriptor(process.id.get(), block.descriptor.get())
                    .map_err(|error| format!("pidfd_getfd: {error}"))?;
                let address = descriptors
                    .map(memory.as_fd(), len, context.home.ordinal)
                    .map_err(|error| text(&error))?;
                Ok(Self { context, address, len, ipc_id: None })
            }
            _ => Err("it has no handle that works here".into()),
        }
    }
}

// Each fetch holds its mappings until it has landed, so nothing uses one that is dropped.
impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { context, address, len, ipc_id } = *self;
        let specific = &context.driver.specific;
        if let Some(id) = ipc_id {
            // SAFETY: we opened it, and nothing uses it.
            let close = move || unsafe { close_ipc(context, address, id) };
            if specific.close_waits_for_streams() { context.closer.push(close) } else { close() }
        } else if let Some(descriptors) = specific.descriptors() {
            let _capture = RelaxedCapture::new(context.driver);
            // SAFETY: it came from `map`, and nothing uses it.
            unsafe { descriptors.unmap(address, len) };
        }
    }
}

/// # Safety
/// We opened the mapping `id` at `address`, and nothing uses it.
unsafe fn close_ipc(context: &Context, address: usize, id: [u64; 2]) {
    // If it is gone, the program has destroyed the context, which we then must not enter.
    if let Ok(Found::Device(found)) = context.driver.find(address)
        && found.id == id
        && let Ok(_inside) = context.enter()
    {
        // SAFETY: the caller vouches for it.
        _ = unsafe { context.driver.shared.ipc_close(address) };
    }
}

struct Import {
    serial: u64,
    end: u64,
    /// `None` if it could not be mapped, which is too slow to find out twice.
    mapping: Option<Arc<Mapping>>,
    last_use: Instant,
}

/// By owner and the owner's first address. Those of one owner never overlap.
#[derive(Default)]
pub(super) struct Imports(Mutex<BTreeMap<(Process, u64), Import>>);

impl Imports {
    fn get(&self, context: &'static Context, process: Process, block: &Block) -> Option<Arc<Mapping>> {
        let (mut imports, now) = (lock(&self.0), Instant::now());
        let (serial, start, end) =
            (block.serial.get(), block.start.get(), block.start.get() + block.len.get());
        if let Some(import) = imports.get_mut(&(process, start)).filter(|import| import.serial == serial) {
            import.last_use = now;
            return import.mapping.clone();
        }
        // Whatever the owner had at these addresses, it has freed.
        while let Some((&key, _)) =
            imports.range((process, 0)..(process, end)).next_back().filter(|old| old.1.end > start)
        {
            imports.remove(&key);
        }
        if imports.len() >= MOST_IMPORTS {
            let oldest = imports.values().map(|import| import.last_use).min();
            imports.retain(|_, import| Some(import.last_use) > oldest);
        }
        let mapping = Mapping::open(context, process, block)
            .inspect(|_| context.count(Count::Mappings, 1))
            .inspect_err(|why| {
                weftline_trace::log_later!(
                    INFO,
                    "a peer's GPU memory cannot be mapped, so it will be staged: {why}"
                )
            })
            .ok()
            .map(Arc::new);
        imports.insert((process, start), Import { serial, end, mapping: mapping.clone(), last_use: now });
        mapping
    }

    /// Unmaps what was last used at `until` or earlier, and returns whether anything remains.
    pub(super) fn sweep(&self, until: Instant) -> bool {
        let mut imports = lock(&self.0);
        imports.retain(|_, import| import.last_use > until);
        !imports.is_empty()
    }
}

/// The blocks of a ticket, as this process can read them.
pub(super) struct Source {
    /// Each one's address here, and its length.
    blocks: Vec<(usize, usize)>,
    _mappings: Vec<Arc<Mapping>>,
    /// A kernel in the context can read them all.
    pub is_reachable: bool,
}

impl Source {
    pub(super) fn open(context: &'static Context, imports: &Imports, ticket: &Ticket<'_>) -> Option<Self> {
        let (mut blocks, mut mappings, mut is_reachable) = (Vec::new(), Vec::new(), true);
        let is_ours = ticket.process == Process::this();
        for block in ticket.blocks {
            if is_ours {
                // A process cannot open its own handles, and has no need to.
                let Ok(Found::Device(ours)) = context.driver.find(block.start.get() as usize) else {
                    return None;
                };
                is_reachable &=
                    ours.ordinal == context.home.ordinal && [0, context.home.handle].contains(&ours.context);
                blocks.push((ours.start, ours.len));
            } else {
                let mapping = imports.get(context, ticket.process, block)?;
                blocks.push((mapping.address, mapping.len));
                mappings.push(mapping);
            }
        }
        Some(Self { blocks, _mappings: mappings, is_reachable })
    }

    /// The copies that fill `ours` from `theirs`, unless those are too few, or one strays from its block.
    pub(super) fn copies(&self, theirs: &[Stretch], ours: &Layout, len: usize) -> Option<Vec<ListEntry>> {
        let blocks = &self.blocks[..];
        let translate = |stretch: &Stretch| {
            let &(start, block_len) = blocks.get(stretch.block.get() as usize)?;
            let (offset, len) = (stretch.offset.get() as usize, stretch.len.get() as usize);
            (len > 0 && offset.checked_add(len)? <= block_len).then(|| (start + offset, len))
        };
        let mut entries = Vec::with_capacity(ours.runs.len().max(theirs.len()));
        // Both sides usually cut a list alike.
        let mut done = 0;
        for (run, stretch) in ours.runs.iter().zip(theirs) {
            if run.len != stretch.len.get() || run.len as usize > len - done {
                break;
            }
            let (from, len) = translate(stretch)?;
            entries.push(ListEntry { to: run.address, from, len });
            done += len;
        }
        let (mut theirs, mut from, mut left) = (theirs[entries.len()..].iter(), 0, 0);
        for run in ours.walk(done, len - done) {
            let (mut to, end) = (run.address, run.address + run.len as usize);
            while to < end {
                if left == 0 {
                    (from, left) = translate(theirs.next()?)?;
                }
                let len = left.min(end - to);
                entries.push(ListEntry { to, from, len });
                (to, from, left) = (to + len, from + len, left - len);
            }
        }
        Some(entries)
    }
}
