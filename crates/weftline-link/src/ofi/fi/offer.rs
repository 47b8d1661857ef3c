//! Loads libfabric, and asks what its providers offer.

use std::ffi::{CStr, CString};
use std::net::IpAddr;
use std::path::Path;
use std::ptr::{NonNull, null, null_mut};
use std::{io, slice};

use weftline_fabric::*;
use weftline_probe::{Library, LibrarySpec, Unavailable, Wanted};

/// Either version of IP. It is newer than the headers that we are checked against.
const FI_SOCKADDR_IP: u32 = 17;

const SPEC: LibrarySpec = LibrarySpec {
    variable: "WEFTLINE_LIBFABRIC",
    names: &["libfabric.so.1"],
    remedy: "install libfabric 1.17 or later (on AWS it is in /opt/amazon/efa)",
};
/// From this one on, EFA lets its device do remote reads.
const NEWEST: u32 = version(1, 18);

/// The library's own functions. All others are in its objects' tables.
#[derive(Clone, Copy)]
pub struct Libfabric {
    version: u32,
    getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const fi_info,
        *mut *mut fi_info,
    ) -> c_int,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(super) fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// # Safety
/// It is null or a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into() }
}

impl Libfabric {
    pub fn load(wanted: &Wanted) -> Result<Self, Unavailable> {
        let library = Library::open(&SPEC, wanted)?;
        // SAFETY: each signature is that of the library's header.
        unsafe {
            Ok(Self {
                version: library.symbol::<extern "C" fn() -> u32>("fi_version")?().min(NEWEST),
                getinfo: library.symbol("fi_getinfo")?,
                dupinfo: library.symbol("fi_dupinfo")?,
                freeinfo: library.symbol("fi_freeinfo")?,
                fabric: library.symbol("fi_fabric")?,
                strerror: library.symbol("fi_strerror")?,
            })
        }
    }

    /// An error that names the call, for a status below zero.
    pub(super) fn check(&self, call: &str, status: impl Into<i64>) -> io::Result<()> {
        match status.into() {
            0.. => Ok(()),
            status => {
                let kind = if status == (-FI_ENOMEM).into() {
                    io::ErrorKind::OutOfMemory
                } else {
                    io::ErrorKind::Other
                };
                Err(io::Error::new(kind, format!("{call}: {}", self.explain(-status as c_int))))
            }
        }
    }

    pub(super) fn explain(&self, error: c_int) -> String {
        // SAFETY: it returns a static string for every number.
        unsafe { text((self.strerror)(error)) }
    }

    fn copy(self, info: *const fi_info) -> Option<Offer> {
        // SAFETY: callers pass null, which makes an empty one, or one of the library's.
        Some(Offer { info: NonNull::new(unsafe { (self.dupinfo)(info) })?, libfabric: self })
    }

    /// Reliable datagrams and remote reads, in no order, with every mode that a provider could ask for.
    pub fn offers(self, provider: Option<&str>, with_gpus: bool) -> Vec<Offer> {
        let offers = self.offers_at(None, provider, with_gpus);
        // On a host with only loopback, a provider of sockets offers itself with no address, and then cannot listen.
        let has_no_address = offers.first().is_some_and(|offer| {
            offer.info().addr_format == FI_SOCKADDR_IP && offer.info().src_addr.is_null()
        });
        if has_no_address { self.offers_at(Some(c"127.0.0.1"), provider, with_gpus) } else { offers }
    }

    fn offers_at(self, source: Option<&CStr>, provider: Option<&str>, with_gpus: bool) -> Vec<Offer> {
        let (Some(hints), Ok(provider)) = (self.copy(null()), provider.map(CString::new).transpose()) else {
            return Vec::new();
        };
        let (hints, mut list) = (hints.info.as_ptr(), null_mut());
        // SAFETY: the hints have all their parts, and the name is taken out of them before they are freed.
        unsafe {
            (*hints).caps = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_REMOTE_READ | FI_REMOTE_COMM;
            (*hints).caps |= if with_gpus { FI_HMEM } else { 0 };
            (*hints).mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA | FI_ASYNC_IOV;
            (*(*hints).ep_attr).r#type = FI_EP_RDM;
            let domain = &mut *(*hints).domain_attr;
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            domain.mr_mode |= if with_gpus { FI_MR_HMEM } else { 0 };
            (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_ENABLED);
            domain.data_progress = FI_PROGRESS_MANUAL;
            (*(*hints).fabric_attr).prov_name =
                provider.as_ref().map_or(null_mut(), |name| name.as_ptr().cast_mut());
            let (node, flags) = source.map_or((null(), 0), |source| (source.as_ptr(), FI_SOURCE));
            let status = (self.getinfo)(self.version, node, null(), flags, hints, &raw mut list);
            (*(*hints).fabric_attr).prov_name = null_mut();
            let Some(first) = NonNull::new(list).filter(|_| status == 0) else { return Vec::new() };
            let all = std::iter::successors(Some(first), |info| NonNull::new(info.as_ref().next));
            let offers = all.filter_map(|info| self.copy(info.as_ptr())).collect();
            (self.freeinfo)(list);
            offers
        }
    }
}

/// One device, as one provider would drive it.
pub struct Offer {
    pub(super) info: NonNull<fi_info>,
    pub(super) libfabric: Libfabric,
}

// SAFETY: it is plain memory of its own.
unsafe impl Send for Offer {}

impl Offer {
    pub(super) fn info(&self) -> &fi_info {
        // SAFETY: it is ours until we are dropped.
        unsafe { self.info.as_ref() }
    }

    pub(super) fn parts(&self) -> (&fi_tx_attr, &fi_rx_attr, &fi_ep_attr, &fi_domain_attr, &fi_fabric_attr) {
        let info = self.info();
        // SAFETY: a provider's answer has all its parts.
        unsafe { (&*info.tx_attr, &*info.rx_attr, &*info.ep_attr, &*info.domain_attr, &*info.fabric_attr) }
    }

    /// The provider's name. EFA has two fabrics, which cannot reach each other.
    pub fn label(&self) -> String {
        let (.., fabric) = self.parts();
        // SAFETY: both are strings.
        let (provider, fabric) = unsafe { (text(fabric.prov_name), text(fabric.name)) };
        if fabric == "efa-direct" { fabric } else { provider }
    }

    pub fn domain(&self) -> String {
        // SAFETY: it is a string.
        unsafe { text(self.parts().3.name) }
    }

    pub fn reaches_gpus(&self) -> bool {
        self.info().caps & FI_HMEM != 0
    }

    /// Before 1.18, the tcp and net providers crash when a connection ends in the middle of a read.
    pub fn survives_reads(&self) -> bool {
        self.libfabric.version >= version(1, 18)
            || !matches!(self.label().split(';').next(), Some("tcp" | "net"))
    }

    /// Whether libfabric's cache stands behind the registrations that we ask for. On EFA it does not.
    pub fn caches_registrations(&self) -> bool {
        matches!(self.label().split(';').next(), Some("cxi" | "verbs"))
    }

    /// Whether a registration pins pages, and so takes time.
    pub fn pins(&self) -> bool {
        self.parts().3.mr_mode & FI_MR_ALLOCATED != 0
    }

    /// Its address, if the provider's are those of sockets.
    pub fn ip(&self) -> Option<IpAddr> {
        let fi_info { addr_format, src_addr, src_addrlen, .. } = *self.info();
        let start =
            NonNull::new(src_addr).filter(|_| matches!(addr_format, FI_SOCKADDR..=FI_SOCKADDR_IN6))?;
        // SAFETY: it has this length.
        let bytes = unsafe { slice::from_raw_parts(start.as_ptr().cast::<u8>(), src_addrlen) };
        match c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
            weftline_sys::net::FAMILY_V4 => Some(IpAddr::from(*bytes.get(4..)?.first_chunk::<4>()?)),
            weftline_sys::net::FAMILY_V6 => Some(IpAddr::from(*bytes.get(8..)?.first_chunk::<16>()?)),
            _ => None,
        }
    }

    pub fn speed(&self) -> Option<u64> {
        // SAFETY: each is null or valid.
        Some(unsafe { self.info().nic.as_ref()?.link_attr.as_ref()? }.speed as u64).filter(|&speed| speed > 0)
    }

    pub fn numa_node(&self) -> Option<u32> {
        // SAFETY: each is null or valid.
        let bus = unsafe { self.info().nic.as_ref()?.bus_attr.as_ref() }
            .filter(|bus| bus.bus_type == FI_BUS_PCI)?;
        let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
        let folder =
            format!("/sys/bus/pci/devices/{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}");
        weftline_probe::pci::numa_node(Path::new(&folder))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: it is ours, and goes once.
        unsafe { (self.libfabric.freeinfo)(self.info.as_ptr()) };
    }
}
