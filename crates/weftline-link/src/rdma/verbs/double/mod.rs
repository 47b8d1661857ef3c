//! A stand-in for libibverbs and librdmacm, with what Soft-RoCE lacks: InfiniBand, XRC, on-demand paging,
//! path records and iWARP. It is written from the man pages, and proves our logic and not any hardware.
//!
//! It lives behind the C interface, on the test's own thread. Where a device would refuse a call, corrupt
//! data or stall, it notes a breach of the rules, and the test fails as its [`Fabric`] is dropped.

mod manager;
mod objects;
mod traffic;
mod windows;

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::net::Ipv6Addr;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

use super::ib::sys;
use super::survey::Libraries;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    InfiniBand,
    Roce,
    /// No shared receive queue, no atomics, and reads that land as writes.
    Iwarp,
}

/// A device with one port. The one in place `n` is called `dev{n}`.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub kind: Kind,
    pub port_state: u32,
    /// Adapters reach only those on the same island.
    pub island: u8,
    pub has_xrc: bool,
    pub has_on_demand_paging: bool,
    pub has_windows: bool,
    /// As `ibv_query_port` gives it, for each of four lanes.
    pub speed: u8,
    pub partitions: [u16; 3],
    pub max_inline: u32,
    pub max_requests: c_int,
    pub max_message: u32,
}

impl Adapter {
    pub fn of(kind: Kind) -> Self {
        Self {
            kind,
            port_state: sys::PORT_ACTIVE,
            island: 0,
            has_xrc: kind == Kind::InfiniBand,
            has_on_demand_paging: false,
            has_windows: kind != Kind::Iwarp,
            speed: 32,
            partitions: [0xffff, 0x0123, 0x8123],
            max_inline: if kind == Kind::Iwarp { 0 } else { 128 },
            max_requests: if kind == Kind::Iwarp { 24 } else { 4096 },
            max_message: 1 << 30,
        }
    }
}

/// What the subnet manager answers.
pub const RECORDED_SERVICE_LEVEL: u8 = 5;

fn lid(device: usize) -> u16 {
    device as u16 + 1
}

fn gid(kind: Kind, device: usize) -> sys::Gid {
    let text = if kind == Kind::InfiniBand { "fe80::" } else { "::ffff:192.0.2." };
    sys::Gid(format!("{text}{}", device + 1).parse::<Ipv6Addr>().unwrap().octets())
}

/// A queue whose descriptor is readable while it holds anything.
struct Mailbox<T> {
    items: VecDeque<T>,
    signal: OwnedFd,
}

impl<T> Mailbox<T> {
    fn new() -> Self {
        let flags = EventfdFlags::SEMAPHORE | EventfdFlags::CLOEXEC;
        Self { items: VecDeque::new(), signal: eventfd(0, flags).unwrap() }
    }

    fn descriptor(&self) -> c_int {
        self.signal.as_raw_fd()
    }

    fn push(&mut self, item: T) {
        self.items.push_back(item);
        rustix::io::write(&self.signal, &1_u64.to_ne_bytes()).unwrap();
    }

    /// Blocks, as the real one would, unless the descriptor was told not to.
    fn pop(&mut self) -> Result<T, c_int> {
        rustix::io::read(&self.signal, &mut [0; 8]).map_err(|_| libc::EAGAIN)?;
        Ok(self.items.pop_front().unwrap())
    }
}

struct Context {
    device: usize,
    events: Mailbox<sys::AsyncEvent>,
}

pub struct Region {
    context: usize,
    pub range: Range<usize>,
    pub access: u32,
}

/// Objects go by their addresses, except regions by key and queue pairs by number.
#[derive(Default)]
pub struct World {
    pub adapters: Vec<Adapter>,
    /// Requests wait in their queues until [`Fabric::release`].
    pub holds_traffic: bool,
    pub loses_pages_at_fork: bool,
    /// Longer ranges cannot be pinned.
    pub longest_pin: Option<usize>,
    pub regions: HashMap<u32, Region>,
    pub pairs: HashMap<u32, traffic::Pair>,
    pub fences: usize,
    pub port_queries: usize,
    devices: Vec<*mut sys::Device>,
    contexts: HashMap<usize, Context>,
    channels: HashMap<usize, Mailbox<usize>>,
    completion_queues: HashMap<usize, traffic::Completions>,
    shared_queues: HashMap<usize, traffic::Receives>,
    /// The device and the inode.
    xrc_domains: HashMap<usize, (usize, u64)>,
    manager: manager::Manager,
    /// Each live object, with those that it was made from.
    parents: HashMap<usize, Vec<usize>>,
    numbers_used: u32,
    breaches: Vec<String>,
}

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

impl World {
    /// Notes a breach unless `rule` holds.
    fn require(&mut self, rule: bool, what: impl Into<String>) -> Result<(), c_int> {
        if !rule {
            self.breaches.push(what.into());
        }
        if rule { Ok(()) } else { Err(libc::EINVAL) }
    }

    fn number(&mut self) -> u32 {
        self.numbers_used += 1;
        self.numbers_used
    }

    /// Hands out an object. It is leaked, so that no later one has its address.
    fn create<T>(&mut self, object: T, parents: &[usize]) -> *mut T {
        let object = Box::into_raw(Box::new(object));
        self.parents.insert(object.addr(), parents.into());
        object
    }

    fn destroy<T>(&mut self, object: *mut T) -> Result<(), c_int> {
        let (was_alive, name) = (self.parents.remove(&object.addr()).is_some(), std::any::type_name::<T>());
        let is_needed = self.parents.values().any(|parents| parents.contains(&object.addr()));
        self.require(was_alive && !is_needed, format!("{name} destroyed twice, or while in use"))
    }

    fn adapter(&self, context: usize) -> &Adapter {
        &self.adapters[self.contexts[&context].device]
    }
}

pub fn world<R>(action: impl FnOnce(&mut World) -> R) -> R {
    WORLD.with_borrow_mut(|world| action(world.as_mut().expect("there is no fabric on this thread")))
}

/// Runs a call that fails with -1 and `errno`.
fn status(call: impl FnOnce(&mut World) -> Result<(), c_int>) -> c_int {
    if object(|world| call(world).map(|()| std::ptr::dangling_mut::<u8>())).is_null() { -1 } else { 0 }
}

/// Runs a call that fails with null and `errno`.
fn object<T>(call: impl FnOnce(&mut World) -> Result<*mut T, c_int>) -> *mut T {
    world(call).unwrap_or_else(|error| {
        // SAFETY: each thread has its own.
        unsafe { *libc::__errno_location() = error };
        std::ptr::null_mut()
    })
}

/// Reads an argument of a call.
fn get<T: Copy>(argument: *const T) -> T {
    // SAFETY: only C functions of this double call it, with what their callers vouch for.
    unsafe { *argument }
}

/// Fills an argument of a call.
fn set<T>(argument: *mut T, value: T) {
    // SAFETY: as for `get`.
    unsafe { argument.write(value) }
}

/// The double's functions, if this thread has a [`Fabric`].
pub fn libraries() -> Option<Libraries> {
    let libraries =
        || Libraries { verbs: Arc::new(objects::FUNCTIONS), cm: Ok(Arc::new(manager::FUNCTIONS)) };
    WORLD.with_borrow(Option::is_some).then(libraries)
}

/// While it lives, links that this thread opens use the double.
pub struct Fabric(tempfile::TempDir);

impl Fabric {
    pub fn new(adapters: Vec<Adapter>) -> Self {
        let fabric = Self(tempfile::tempdir().unwrap());
        let devices = adapters.iter().enumerate().map(|(place, adapter)| {
            let transport_type =
                if adapter.kind == Kind::Iwarp { sys::TRANSPORT_IWARP } else { sys::TRANSPORT_IB };
            let mut device = sys::Device { transport_type, ..Default::default() };
            let (name, folder) = (format!("dev{place}"), fabric.folder(place));
            std::fs::create_dir_all(&folder).unwrap();
            let folder = folder.as_os_str().as_encoded_bytes();
            device.name[..name.len()].copy_from_slice(name.as_bytes());
            device.dev_path[..folder.len()].copy_from_slice(folder);
            device.ibdev_path = device.dev_path;
            Box::into_raw(Box::new(device))
        });
        WORLD.set(Some(World { devices: devices.collect(), adapters, ..World::default() }));
        fabric
    }

    pub fn folder(&self, device: usize) -> PathBuf {
        self.0.path().join(format!("class/infiniband/dev{device}"))
    }

    /// Puts an adapter, or else the GPU with this PCI address, at a place in the tree of buses.
    pub fn place(&self, device: Result<usize, &str>, place: &str) {
        let folder = self.0.path().join("devices").join(place);
        let link = match device {
            Ok(adapter) => self.folder(adapter).join("device"),
            Err(bus) => self.0.path().join("bus/pci/devices").join(bus),
        };
        [&folder, link.parent().unwrap()].map(std::fs::create_dir_all).into_iter().for_each(Result::unwrap);
        std::os::unix::fs::symlink(folder, link).unwrap();
    }

    /// Sends an event about its port to all who have a device open.
    pub fn announce(&self, device: usize, event_type: u32) {
        world(|world| {
            for context in world.contexts.values_mut().filter(|context| context.device == device) {
                context.events.push(sys::AsyncEvent { element: 1, event_type });
            }
        });
    }

    pub fn release(&self) {
        world(|world| {
            world.holds_traffic = false;
            world.pairs.keys().copied().collect::<Vec<_>>().into_iter().for_each(|pair| world.run(pair));
        });
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        let world = WORLD.take().unwrap();
        if std::thread::panicking() {
            eprintln!("breaches: {:?}", world.breaches);
        } else {
            assert_eq!(world.breaches, [""; 0]);
            assert_eq!(world.parents.len(), 0, "objects were never destroyed");
        }
    }
}
