//! A context: what its workers have in common, and the memory that each of them opens to peers.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;
use weftline::device::{Place, Vendor};
use weftline::raw::{Bytes, Location, Registration, SharedMemory};
use weftline::{Config, Key, Log, RawEndpoint, Rights};
use weftline_sys::memory::SharedMapping;

use crate::abi::*;
use crate::status::{Result, complain, explain};

/// The caller's own part of each request.
#[derive(Clone, Copy, Default)]
pub struct RequestSpace {
    pub bytes: usize,
    pub init: Option<RequestHook>,
    pub cleanup: Option<RequestHook>,
}

pub struct Context {
    pub name: Name,
    pub features: u64,
    /// The bits of a tag that tell its sender, if the caller has said.
    pub sender_mask: Option<u64>,
    pub request_space: RequestSpace,
    pub config: Config,
    /// Those whose libraries are installed. With none, no buffer needs asking about.
    pub gpus: Vec<Vendor>,
    members: Mutex<Members>,
}

/// Each region is open on each endpoint, under one key.
#[derive(Default)]
struct Members {
    endpoints: Vec<RawEndpoint>,
    regions: HashMap<Key, Arc<Memory>>,
}

/// `ucp_mem_h`.
pub struct Memory {
    pub address: usize,
    pub len: usize,
    pub memory_type: c_uint,
    pub key: Key,
    rights: Rights,
    /// If we allocated it: the segment, and its second mapping if the caller chose the address.
    allocation: Option<(Arc<SharedMemory>, Option<SharedMapping>)>,
}

impl Memory {
    /// # Safety
    /// The bytes stay valid until it is unmapped.
    pub unsafe fn given(bytes: Bytes, memory_type: c_uint, rights: Rights) -> Result<Self> {
        let key = Key::from_bits(getrandom::u64().map_err(|error| complain(UCS_ERR_IO_ERROR, error))?);
        Ok(Self {
            address: bytes.start.expose_provenance(),
            len: bytes.len,
            memory_type,
            key,
            rights,
            allocation: None,
        })
    }

    /// # Safety
    /// Nothing uses what is mapped `at` that address now.
    pub unsafe fn allocate(len: usize, at: Option<*mut u8>, rights: Rights) -> Result<Self> {
        let failed = |error| {
            complain(UCS_ERR_NO_MEMORY, format_args!("cannot allocate {len} bytes for peers: {error}"))
        };
        let segment = SharedMemory::new(len, rights != Rights::READ).map_err(failed)?;
        // SAFETY: as the caller says.
        let again = at.map(|address| unsafe { segment.again_at(address) }).transpose().map_err(failed)?;
        let bytes = Bytes::new(at.unwrap_or(segment.bytes().as_ptr()), len);
        // SAFETY: it keeps its mappings.
        let memory = unsafe { Self::given(bytes, UCS_MEMORY_TYPE_HOST, rights) }?;
        Ok(Self { allocation: Some((segment.into(), again)), ..memory })
    }

    /// Whether peers on this host can map it.
    pub fn is_shared(&self) -> bool {
        self.allocation.is_some() && self.rights.contains(Rights::READ)
    }

    fn open_on(&self, endpoint: &RawEndpoint) -> Result {
        let mut registration = Registration::new(self.rights);
        (registration.key, registration.base) = (Some(self.key), self.address as u64);
        registration.location = location_of(self.memory_type);
        let bytes = Bytes::new(std::ptr::with_exposed_provenance(self.address), self.len);
        // SAFETY: the raw layer stays on this thread, and the bytes are valid until `Context::unmap` revokes them.
        let registered = unsafe {
            match &self.allocation {
                Some((segment, _)) => endpoint.raw().register_shared(segment, registration),
                None => endpoint.raw().register(bytes, registration),
            }
        };
        registered.map(drop).map_err(explain)
    }
}

pub fn location_of(memory_type: c_uint) -> Location {
    match memory_type {
        UCS_MEMORY_TYPE_HOST => Location::Host,
        UCS_MEMORY_TYPE_CUDA | UCS_MEMORY_TYPE_ROCM => Location::Device,
        _ => Location::Unknown,
    }
}

impl Context {
    pub fn new(
        name: Name,
        features: u64,
        sender_mask: Option<u64>,
        request_space: RequestSpace,
    ) -> Result<Self> {
        let mut config = Config::from_env().map_err(explain)?;
        // UCX's receives name no peer, so a job that loses one could hang in silence.
        config.log.get_or_insert(Log::Warn);
        let drivers = config.gpu_drivers();
        let gpus = Vendor::ALL.into_iter().filter(|&vendor| drivers.library(vendor).is_ok()).collect();
        Ok(Self { name, features, sender_mask, request_space, config, gpus, members: Mutex::default() })
    }

    fn members(&self) -> MutexGuard<'_, Members> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn memory_types(&self) -> u64 {
        let of = |vendor: &Vendor| match vendor {
            Vendor::Cuda => 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED,
            _ => 1 << UCS_MEMORY_TYPE_ROCM | 1 << UCS_MEMORY_TYPE_ROCM_MANAGED,
        };
        self.gpus.iter().fold(1 << UCS_MEMORY_TYPE_HOST, |types, vendor| types | of(vendor))
    }

    pub fn memory_type_at(&self, address: *const u8) -> Result<c_uint> {
        let place = (!self.gpus.is_empty()).then(|| self.config.gpu_drivers().locate(address.addr()));
        Ok(match place.transpose().map_err(explain)? {
            Some(Place::Device(allocation)) if allocation.vendor == Vendor::Cuda => UCS_MEMORY_TYPE_CUDA,
            Some(Place::Device(_)) => UCS_MEMORY_TYPE_ROCM,
            _ => UCS_MEMORY_TYPE_HOST,
        })
    }

    pub fn join(&self, endpoint: RawEndpoint) -> Result {
        let mut members = self.members();
        members.regions.values().try_for_each(|memory| memory.open_on(&endpoint))?;
        members.endpoints.push(endpoint);
        Ok(())
    }

    pub fn leave(&self, endpoint: &RawEndpoint) {
        self.members().endpoints.retain(|member| member.shared().address() != endpoint.shared().address());
    }

    /// Returns its handle, which lasts until it is unmapped.
    pub fn map(&self, memory: Memory) -> Result<*const Memory> {
        let (mut members, memory) = (self.members(), Arc::new(memory));
        members.regions.insert(memory.key, memory.clone());
        if let Err(status) = members.endpoints.iter().try_for_each(|endpoint| memory.open_on(endpoint)) {
            members.close(memory.key);
            return Err(status);
        }
        Ok(Arc::as_ptr(&memory))
    }

    pub fn unmap(&self, key: Key) {
        self.members().close(key);
    }
}

impl Members {
    fn close(&mut self, key: Key) {
        self.endpoints.iter().for_each(|endpoint| endpoint.shared().revoke(key));
        self.regions.remove(&key);
    }
}

impl Drop for Context {
    /// A worker that was never destroyed must not serve memory that is gone.
    fn drop(&mut self) {
        let mut members = self.members();
        Vec::from_iter(members.regions.keys().copied()).into_iter().for_each(|key| members.close(key));
    }
}
