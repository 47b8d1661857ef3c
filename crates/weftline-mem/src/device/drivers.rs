//! Opens the vendors' libraries when they are first needed, and tells pointers apart.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use weftline_probe::{Unavailable, Wanted};
use weftline_sys::foreign::{library_loads, loaded_libraries};

use super::context::{Context, Counters};
use super::driver::{Allocation, Driver, Found};
use super::exports::{Export, Exports};
use super::gdrcopy::GdrCopy;
use super::sharing::Imports;
use super::{DeviceError, Result, Vendor, cuda, hip, lock};

/// Handles, mappings and pins keep freed memory alive, so idle ones go after this long.
const IDLE_LIFE: Duration = Duration::from_secs(5);

/// Whether, and from where, to load each library.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Wishes {
    pub cuda: Wanted,
    pub hip: Wanted,
    pub gdrcopy: Wanted,
}

/// Where an address lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// Ordinary memory.
    Host,
    /// Host memory that a GPU driver has pinned.
    Pinned,
    /// GPU memory, or managed memory.
    Device(Allocation),
}

/// The GPU libraries under one set of [`Wishes`], with all that we keep in their contexts.
///
/// It lasts as long as the process: we cannot know when the program destroys a context, after which
/// even freeing our streams in it would be an error.
pub struct Drivers {
    wishes: Wishes,
    drivers: [OnceLock<Result<Driver, Unavailable>>; 2],
    gdrcopy: OnceLock<Result<GdrCopy, Unavailable>>,
    /// How many libraries the process had ever loaded when we last looked for drivers among them.
    loads_seen: AtomicU64,
    contexts: Mutex<Vec<&'static KnownContext>>,
    exports: Exports,
}

/// A context, with the drivers that know it and the mappings that were opened in it.
pub(super) struct KnownContext {
    context: Context,
    pub drivers: &'static Drivers,
    pub imports: Imports,
}

impl Deref for KnownContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl std::fmt::Debug for Drivers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.wishes.fmt(f)
    }
}

impl Drivers {
    /// The process's drivers for these wishes. Opens nothing yet.
    pub fn get(wishes: Wishes) -> &'static Self {
        static ALL: Mutex<Vec<&'static Drivers>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        if let Some(drivers) = all.iter().find(|drivers| drivers.wishes == wishes) {
            return drivers;
        }
        let drivers = Box::leak(Box::new(Self {
            wishes,
            drivers: Default::default(),
            gdrcopy: OnceLock::new(),
            loads_seen: AtomicU64::new(0),
            contexts: Mutex::default(),
            exports: Exports::default(),
        }));
        all.push(drivers);
        drivers
    }

    /// Opens the libraries that the wishes require. It starts no driver, so the program may still fork.
    ///
    /// # Errors
    /// One of them is absent.
    pub fn require(&self) -> Result<(), Unavailable> {
        for vendor in Vendor::ALL.into_iter().filter(|vendor| self.wanted(*vendor).is_required()) {
            self.driver(vendor)?;
        }
        if self.wishes.gdrcopy.is_required() {
            self.gdrcopy()?;
        }
        Ok(())
    }

    /// The name or path of a vendor's library. It starts no driver.
    ///
    /// # Errors
    /// Why it cannot be opened.
    pub fn library(&self, vendor: Vendor) -> Result<String, Unavailable> {
        Ok(self.driver(vendor)?.path.display().to_string())
    }

    /// For people: a vendor's GPUs. It starts the driver, but creates no context.
    ///
    /// # Errors
    /// Why there are none.
    pub fn describe(&self, vendor: Vendor) -> Result<String, Unavailable> {
        let driver = self.driver(vendor)?;
        let gpus = (|| -> Result<Vec<_>> {
            (0..driver.count()?)
                .map(|n| Ok(format!("{n}: {} at {}", driver.name(n)?, driver.bus(n)?)))
                .collect()
        })();
        let remedy = "check that a GPU is visible to this process, and that its kernel driver is loaded";
        match gpus {
            Ok(gpus) if gpus.is_empty() => Err(Unavailable::absent("the driver finds no GPU", remedy)),
            Ok(gpus) => Ok(gpus.join(", ")),
            Err(error) => Err(Unavailable::absent(error.to_string(), remedy)),
        }
    }

    /// Whether small copies of CUDA memory use GDRCopy.
    ///
    /// # Errors
    /// Why they use the driver's copy instead.
    pub fn check_gdrcopy(&self) -> Result<(), Unavailable> {
        self.gdrcopy().map(drop)
    }

    /// Where `address` lies. It asks only drivers that are in the process already, as no other can
    /// have allocated anything, and creates no context.
    ///
    /// # Errors
    /// The driver has failed.
    pub fn locate(&self, address: usize) -> Result<Place> {
        self.open_loaded();
        for driver in self.drivers.iter().filter_map(|driver| driver.get()?.as_ref().ok()) {
            match driver.find(address)? {
                Found::Nothing => {}
                Found::Pinned => return Ok(Place::Pinned),
                Found::Device(allocation) => return Ok(Place::Device(allocation)),
            }
        }
        Ok(Place::Host)
    }

    /// What has moved, and how, in the whole process.
    pub fn counters(&self) -> Counters {
        let mut sum = Counters::default();
        lock(&self.contexts).iter().for_each(|context| context.add_counters_to(&mut sum));
        sum
    }

    /// Lets go of idle handles, mappings and pins, and says when to call again.
    pub fn sweep(&self, now: Instant) -> Option<Instant> {
        let Some(until) = now.checked_sub(IDLE_LIFE) else { return Some(now + IDLE_LIFE) };
        let mut held = self.exports.sweep(until);
        for context in lock(&self.contexts).iter() {
            held |= context.imports.sweep(until);
        }
        if let Some(Ok(gdrcopy)) = self.gdrcopy.get() {
            held |= gdrcopy.sweep(until);
        }
        held.then(|| now + IDLE_LIFE / 5)
    }

    pub(super) fn driver(&self, vendor: Vendor) -> Result<&Driver, Unavailable> {
        let opened = self.drivers[vendor as usize].get_or_init(|| match vendor {
            Vendor::Cuda => cuda::open(&self.wishes.cuda),
            Vendor::Hip => {
                hip::open(&self.wishes.hip, loaded_libraries().iter().find_map(|file| hip::name_of(file)))
            }
        });
        opened.as_ref().map_err(Clone::clone)
    }

    pub(super) fn context(
        &'static self,
        vendor: Vendor,
        ordinal: usize,
        context: Option<usize>,
    ) -> Result<&'static KnownContext> {
        let driver = self.driver(vendor)?;
        let home = driver.specific.home(ordinal, context)?;
        let mut contexts = lock(&self.contexts);
        if let Some(known) = contexts.iter().find(|known| known.driver.vendor == vendor && known.home == home)
        {
            return Ok(known);
        }
        let gdrcopy = if vendor == Vendor::Cuda { self.gdrcopy().ok() } else { None };
        let context = Context::new(driver, gdrcopy, home)?;
        let context =
            Box::leak(Box::new(KnownContext { context, drivers: self, imports: Imports::default() }));
        contexts.push(context);
        Ok(context)
    }

    pub(super) fn allocation_at(&self, address: usize) -> Result<Option<Allocation>> {
        let Place::Device(allocation) = self.locate(address)? else { return Ok(None) };
        Ok(Some(allocation))
    }

    pub(super) fn export(&'static self, of: &Allocation) -> Result<Export> {
        self.exports.get(of, || Ok(&self.context(of.vendor, of.ordinal, Some(of.context))?.context))
    }

    /// The error for an address that should have been on a GPU.
    pub(super) fn not_on_device(&self, address: usize) -> DeviceError {
        // A driver that the program has loaded, and that we could not or may not use, is the likely cause.
        let files = loaded_libraries();
        let unusable = files.iter().find_map(|file| self.driver(vendor_of(file)?).err());
        unusable.map_or(DeviceError::NotOnDevice { address }, Into::into)
    }

    fn wanted(&self, vendor: Vendor) -> &Wanted {
        [&self.wishes.cuda, &self.wishes.hip][vendor as usize]
    }

    fn gdrcopy(&self) -> Result<&GdrCopy, Unavailable> {
        self.gdrcopy.get_or_init(|| GdrCopy::open(&self.wishes.gdrcopy)).as_ref().map_err(Clone::clone)
    }

    /// Opens the drivers that the program has loaded since the last look.
    fn open_loaded(&self) {
        let loads = library_loads();
        if self.loads_seen.load(Acquire) == loads {
            return;
        }
        loaded_libraries()
            .iter()
            .filter_map(|file| vendor_of(file))
            .for_each(|vendor| _ = self.driver(vendor));
        // Pairs with the Acquire above, so that whoever skips the search sees what it opened.
        self.loads_seen.store(loads, Release);
    }
}

fn vendor_of(file: &str) -> Option<Vendor> {
    let is_cuda = file.starts_with("libcuda.so") || file.eq_ignore_ascii_case(cuda::FILE);
    is_cuda.then_some(Vendor::Cuda).or(hip::name_of(file).map(|_| Vendor::Hip))
}
