//! Providers, their adapters, and memory that an adapter may touch.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle, RawHandle};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::{io, ptr, slice};

use weftline_sys::library::SharedLibrary;
use weftline_sys::net::RawAddress;

use super::request::Request;
use super::spi::{self, AdapterInfo, Guid, Interface, Object, Raw, Status};
use super::sys;
use crate::Poller;
use crate::rdma::VerbsConnect;
use crate::rdma::trace::Pinning;

/// # Safety
/// `query` is a method of `object`.
unsafe fn addresses(object: Raw, query: spi::QueryAddressList) -> Result<Vec<IpAddr>, Status> {
    let mut list = vec![0_u64; 64];
    loop {
        let mut bytes = size_of_val(&list[..]) as u32;
        // SAFETY: as the caller says. It fills no more than that many bytes.
        match unsafe { query(object, list.as_mut_ptr(), &mut bytes) } {
            Status::SUCCESS => break,
            Status::BUFFER_OVERFLOW if bytes as usize > size_of_val(&list[..]) => {
                list.resize((bytes as usize).div_ceil(8), 0)
            }
            failure => return Err(failure),
        }
    }
    // After the count, each address has its place and its length.
    let entries = list[1..].as_chunks().0.iter().take(list[0] as u32 as usize);
    let parse = |&[start, len]: &[u64; 2]| {
        // SAFETY: the provider has put an address of that length there, inside the list.
        RawAddress::parse(unsafe {
            slice::from_raw_parts(list.as_ptr().cast::<u8>().with_addr(start as usize), len as u32 as usize)
        })
    };
    Ok(entries.filter_map(parse).map(|address| address.ip()).collect())
}

/// Calls `with` on an address as methods take it.
pub fn with_address<T>(address: SocketAddr, with: impl FnOnce(*const u8, u32) -> T) -> T {
    let address = RawAddress::from(address);
    with(address.as_bytes().as_ptr(), address.as_bytes().len() as u32)
}

pub struct Provider(Object<spi::Provider>);

impl Provider {
    pub fn load(id: Guid, file: &Path) -> io::Result<Self> {
        // SAFETY: an administrator has installed it, and the specification gives the entry's signature.
        let provider = unsafe {
            let entry = SharedLibrary::open(file)?.symbol::<spi::GetClassObject>("DllGetClassObject");
            Object::new(|interface, object| {
                entry.map_or(Status::NOT_SUPPORTED, |entry| entry(&id, interface, object))
            })
        };
        provider
            .map(Self)
            .map_err(|status| io::Error::other(format!("{}: DllGetClassObject: {status}", file.display())))
    }

    /// Each adapter's number, and its addresses.
    pub fn adapters(&self) -> Vec<(u64, Vec<IpAddr>)> {
        let (Self(provider), mut adapters) = (self, Vec::<(u64, Vec<IpAddr>)>::new());
        // SAFETY: it is the provider's method.
        for ip in unsafe { addresses(provider.raw(), provider.query_address_list) }.unwrap_or_default() {
            let mut id = 0;
            // SAFETY: the address is whole.
            let resolve =
                |address, len| unsafe { (provider.resolve_address)(provider.raw(), address, len, &mut id) };
            if with_address((ip, 0).into(), resolve) == Status::SUCCESS {
                match adapters.iter_mut().find(|(known, _)| *known == id) {
                    Some((_, ips)) => ips.push(ip),
                    None => adapters.push((id, vec![ip])),
                }
            }
        }
        adapters
    }

    pub fn open(&self, id: u64, name: String) -> io::Result<Arc<Device>> {
        let (mut info, mut file) = (AdapterInfo::default(), ptr::null_mut());
        info.version = 1;
        // SAFETY: each call fills only what it is lent, and the file is then ours to close.
        let (adapter, file) = unsafe {
            let adapter = Object::<spi::Adapter>::new(|interface, object| {
                (self.0.open_adapter)(self.0.raw(), interface, id, object)
            });
            let adapter = adapter.map_err(|status| status.error("OpenAdapter"))?;
            (adapter.query)(adapter.raw(), &mut info, &mut (size_of::<AdapterInfo>() as u32))
                .check("Query")?;
            (adapter.create_overlapped_file)(adapter.raw(), &mut file).check("CreateOverlappedFile")?;
            (adapter, OwnedHandle::from_raw_handle(file))
        };
        let (registering, is_removed) = (Mutex::new(Request::new()?), AtomicBool::new(false));
        Ok(Arc::new(Device { name, info, registering, is_removed, file, adapter }))
    }
}

/// An open adapter. Whatever is made from it holds it.
pub struct Device {
    name: String,
    pub info: AdapterInfo,
    registering: Mutex<Request>,
    is_removed: AtomicBool,
    /// The one on which its objects run their overlapped requests.
    file: OwnedHandle,
    adapter: Object<spi::Adapter>,
}

impl Device {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Until a call has said otherwise.
    pub fn is_present(&self) -> bool {
        !self.is_removed.load(Relaxed)
    }

    pub fn watch(self: Arc<Self>, _: &Poller, _token: u32) -> io::Result<Arc<Self>> {
        Ok(self)
    }

    pub fn has_atomics(&self) -> bool {
        false
    }

    pub fn has_on_demand_paging(&self, _: VerbsConnect) -> bool {
        false
    }

    /// Nothing forks.
    pub fn survives_fork(&self) -> bool {
        true
    }

    pub(super) fn addresses(&self) -> io::Result<Vec<IpAddr>> {
        // SAFETY: it is the adapter's method.
        let listed = unsafe { addresses(self.adapter.raw(), self.adapter.query_address_list) };
        listed.map_err(|status| self.error("QueryAddressList", status))
    }

    /// As [`Status::check`], and it notes the adapter's removal.
    pub(super) fn check(&self, method: &str, status: Status) -> io::Result<()> {
        if status == Status::SUCCESS { Ok(()) } else { Err(self.error(method, status)) }
    }

    fn error(&self, method: &str, status: Status) -> io::Error {
        self.is_removed.fetch_or(status == Status::DEVICE_REMOVED, Relaxed);
        status.error(method)
    }

    /// Has `create` make an object. It is given the adapter, the interface, the file, and where the object goes.
    ///
    /// # Safety
    /// As for [`Object::new`].
    pub(super) unsafe fn create<T: Interface>(
        &self,
        method: &str,
        create: impl FnOnce(&Object<spi::Adapter>, &Guid, RawHandle, &mut Raw) -> Status,
    ) -> io::Result<Object<T>> {
        // SAFETY: the caller's promise is the same.
        let made = unsafe {
            Object::new(|interface, object| {
                create(&self.adapter, interface, self.file.as_raw_handle(), object)
            })
        };
        made.map_err(|status| self.error(method, status))
    }

    /// Runs a request on a region to its end.
    fn run(&self, region: &Object<spi::MemoryRegion>, call: impl FnOnce(Raw) -> Status) -> Status {
        let mut request = self.registering.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: both callers are below, and call the region.
        unsafe { request.start(region, call) };
        request.wait()
    }
}

/// A range that an adapter knows by its tokens.
pub struct Registration {
    pub local_key: u32,
    pub remote_key: u32,
    region: Object<spi::MemoryRegion>,
    device: Arc<Device>,
}

impl Registration {
    /// # Safety
    /// Whoever is given a key can use `access` on these bytes until this value is dropped.
    pub unsafe fn new(device: &Arc<Device>, range: Range<usize>, access: u32) -> io::Result<Self> {
        const KNOWN: u32 = sys::ACCESS_LOCAL_WRITE
            | sys::ACCESS_REMOTE_READ
            | sys::ACCESS_REMOTE_WRITE
            | sys::ACCESS_READ_SINK;
        if range.len() > device.info.max_registration_bytes {
            return Err(io::Error::other(format!(
                "the adapter registers at most {} bytes",
                device.info.max_registration_bytes
            )));
        }
        // Secured memory could not be freed while it is in our cache, which lets go of it only after that.
        let (flags, pinning) = (access & KNOWN | spi::DO_NOT_SECURE_VM, Pinning::begin(&range));
        // SAFETY: the provider checks the range, and the tokens are those of a region that is registered.
        unsafe {
            let region: Object<spi::MemoryRegion> =
                device.create("CreateMemoryRegion", |adapter, interface, file, object| {
                    (adapter.create_memory_region)(adapter.raw(), interface, file, object)
                })?;
            let status = device.run(&region, |overlapped| {
                (region.register)(region.raw(), range.start, range.len(), flags, overlapped)
            });
            pinning.end(device.check("Register", status))?;
            let (local_key, remote_key) =
                ((region.get_local_token)(region.raw()), (region.get_remote_token)(region.raw()));
            Ok(Self { local_key, remote_key, region, device: Arc::clone(device) })
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: it is registered. The call fails only under a memory window, and we bind none.
        self.device.run(&self.region, |overlapped| unsafe {
            (self.region.deregister)(self.region.raw(), overlapped)
        });
    }
}
