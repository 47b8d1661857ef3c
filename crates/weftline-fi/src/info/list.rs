//! Converts between `fi_info`, which the caller frees with libc's `free`, and a plain value.

use std::ffi::CStr;
use std::mem::zeroed;
use std::ptr::null_mut;

use crate::NAME;
use crate::abi::*;
use crate::boundary::{Errno, Result, require, slice};
use crate::name::Name;

/// Later versions of libfabric copy their own, longer structs out of ours, and must find zeroes.
const ROOM_TO_GROW: usize = 512;

/// An `fi_info`. The pointers within its attributes are null.
#[derive(Clone, Copy)]
pub struct Info {
    pub caps: u64,
    pub format: u32,
    pub source: Option<Name>,
    pub destination: Option<Name>,
    pub handle: *mut fid,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub endpoint: fi_ep_attr,
    pub domain: fi_domain_attr,
}

// SAFETY: `handle` is only handed back to the program, and the other pointers are null.
unsafe impl Send for Info {}

/// `fi_domain_attr` with the fields that libfabric 2 appended.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct LongerDomain {
    pub base: fi_domain_attr,
    max_ep_auth_key: usize,
    max_group_id: u32,
    max_cntr_value: u64,
    max_err_cntr_value: u64,
}

impl Default for Info {
    /// Hints that ask for nothing.
    fn default() -> Self {
        // SAFETY: the attributes are integers and pointers, for which zero is valid.
        let (tx, rx, endpoint, domain) = unsafe { zeroed() };
        let (source, destination, handle) = (None, None, null_mut());
        Self { caps: 0, format: FI_FORMAT_UNSPEC, source, destination, handle, tx, rx, endpoint, domain }
    }
}

impl Info {
    /// Fails if `info` names another fabric or domain, or has an address that is not one of ours.
    ///
    /// # Safety
    /// `info` and each pointer within it are null or valid.
    pub unsafe fn read(info: *const fi_info) -> Result<Self> {
        let mut copy = Self::default();
        // SAFETY: promised by the caller.
        let Some(info) = (unsafe { info.as_ref() }) else { return Ok(copy) };
        // SAFETY: promised by the caller.
        let (tx, rx, endpoint, domain, fabric) = unsafe {
            let (tx, rx, endpoint) = (info.tx_attr.as_ref(), info.rx_attr.as_ref(), info.ep_attr.as_ref());
            (tx, rx, endpoint, info.domain_attr.as_ref(), info.fabric_attr.as_ref())
        };
        for name in [domain.map(|domain| domain.name), fabric.map(|fabric| fabric.name)].into_iter().flatten()
        {
            // SAFETY: promised by the caller.
            require(name.is_null() || unsafe { CStr::from_ptr(name) } == NAME, FI_EINVAL)?;
        }
        let name = |start: *mut c_void, len| {
            // SAFETY: promised by the caller.
            if start.is_null() { Ok(None) } else { Name::parse_or_any(unsafe { slice(start.cast(), len) }) }
        };
        copy.source = name(info.src_addr, info.src_addrlen)?;
        copy.destination = name(info.dest_addr, info.dest_addrlen)?;
        (copy.caps, copy.format, copy.handle) = (info.caps, info.addr_format, info.handle);
        copy.tx = *tx.unwrap_or(&copy.tx);
        copy.rx = *rx.unwrap_or(&copy.rx);
        copy.endpoint = fi_ep_attr { auth_key: null_mut(), ..*endpoint.unwrap_or(&copy.endpoint) };
        let domain = *domain.unwrap_or(&copy.domain);
        copy.domain = fi_domain_attr { domain: null_mut(), name: null_mut(), auth_key: null_mut(), ..domain };
        Ok(copy)
    }

    /// As [`Info::read`]. A program that gives no hints is shown everything, with the mode that it takes.
    ///
    /// # Safety
    /// As for [`Info::read`].
    pub unsafe fn read_hints(hints: *const fi_info) -> Result<Self> {
        // SAFETY: promised by the caller.
        let mut copy = unsafe { Self::read(hints) }?;
        if hints.is_null() {
            copy.domain.mr_mode = FI_MR_HMEM;
        }
        Ok(copy)
    }

    /// Makes a list node. libfabric fills in the provider's name and versions on the way out of
    /// `fi_getinfo`; a node that takes another way needs `api_version` for us to do so.
    pub fn publish(&self, next: *mut fi_info, api_version: Option<u32>) -> Result<*mut fi_info> {
        let source = self.source.map_or(Name::ANY.to_vec(), Name::to_bytes);
        let destination = self.destination.map(Name::to_bytes);
        let name = || allocate(NAME.to_bytes_with_nul()).map(<*mut u8>::cast);
        let domain = LongerDomain {
            base: fi_domain_attr { name: name()?, ..self.domain },
            max_ep_auth_key: 0,
            max_group_id: 0,
            max_cntr_value: u64::MAX,
            max_err_cntr_value: u64::MAX,
        };
        let fabric = fi_fabric_attr {
            fabric: null_mut(),
            name: name()?,
            prov_name: if api_version.is_some() { name()? } else { null_mut() },
            prov_version: crate::VERSION,
            api_version: api_version.unwrap_or(0),
        };
        allocate(&[fi_info {
            next,
            caps: self.caps,
            mode: 0,
            addr_format: self.format,
            src_addrlen: source.len(),
            dest_addrlen: destination.as_ref().map_or(0, Vec::len),
            src_addr: allocate(&source)?.cast(),
            dest_addr: destination.map_or(Ok(null_mut()), |bytes| allocate(&bytes))?.cast(),
            handle: self.handle,
            tx_attr: allocate(&[self.tx])?,
            rx_attr: allocate(&[self.rx])?,
            ep_attr: allocate(&[self.endpoint])?,
            domain_attr: allocate(&[domain])?.cast(),
            fabric_attr: allocate(&[fabric])?,
            nic: null_mut(),
        }])
    }
}

pub fn allocate<T>(values: &[T]) -> Result<*mut T> {
    let memory = weftline_sys::c_library::allocate(size_of_val(values) + ROOM_TO_GROW).cast::<T>();
    if memory.is_null() {
        return Err(Errno(FI_ENOMEM));
    }
    // SAFETY: the memory is fresh, large enough, and aligned for any C type.
    unsafe { memory.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    Ok(memory)
}
