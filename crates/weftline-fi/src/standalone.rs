//! libfabric's own entry points, so that this library can be a program's `libfabric.dll`, with one provider.
//!
//! libfabric has no loader of providers on Windows.

use std::ffi::CStr;
use std::ptr::null_mut;

use weftline_sys::c_library::free;

use crate::abi::*;
use crate::boundary::{Errno, Result, copy_text_out, require, slice, status, text};
use crate::info::list::{LongerDomain, allocate};
use crate::{NAME, VERSION, api, info};

/// The latest release whose additions we know of.
const API_VERSION: u32 = version(2, 6);

#[unsafe(no_mangle)]
extern "C" fn fi_version() -> u32 {
    API_VERSION
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_getinfo(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the caller's contract. The provider's list is whole, and ours to finish.
    status(|| unsafe {
        let fabric = hints.as_ref().and_then(|hints| hints.fabric_attr.as_ref());
        let wanted = fabric.map_or(Ok(None), |fabric| text(fabric.prov_name))?;
        let is_us = |name: &str| name.as_bytes().eq_ignore_ascii_case(NAME.to_bytes());
        // A list that starts with `^` names those that are not wanted.
        let allows = |names: &str| names.starts_with('^') != names.split([';', '^']).any(is_us);
        require(wanted.is_none_or(allows), FI_ENODATA)?;
        let outcome = info::getinfo(api_version, node, service, flags, hints, list);
        require(outcome == 0, -outcome)?;
        for offer in std::iter::successors((*list).as_ref(), |offer| offer.next.as_ref()) {
            (*offer.fabric_attr).prov_name = allocate(NAME.to_bytes_with_nul())?.cast();
            (*offer.fabric_attr).api_version = api_version;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric(
    attributes: *mut fi_fabric_attr,
    opened: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe {
        let api_version = attributes.as_ref().ok_or(Errno(FI_EINVAL))?.api_version;
        let outcome = api::open_fabric(attributes, opened, context);
        require(outcome == 0, -outcome)?;
        (**opened).api_version = api_version;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric2(
    info: *mut fi_info,
    opened: *mut *mut fid_fabric,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        if flags != 0 || info.is_null() {
            -FI_EINVAL
        } else {
            fi_fabric((*info).fabric_attr, opened, context)
        }
    }
}

/// Fills `copy`, which is zeroed, so that it can be freed whenever this stops.
///
/// # Safety
/// `info` and each pointer within it are null or valid. A domain's attributes are those of a list that we made.
unsafe fn copy_into(copy: &mut fi_info, info: &fi_info) -> Result<()> {
    unsafe fn bytes<T>(start: *mut T, len: usize) -> Result<*mut T> {
        if start.is_null() {
            Ok(start)
        } else {
            // SAFETY: as for the caller.
            Ok(allocate(unsafe { slice(start.cast::<u8>(), len) })?.cast())
        }
    }
    // SAFETY: as the caller says.
    unsafe {
        let name = |name: *mut c_char| {
            if name.is_null() { Ok(name) } else { bytes(name, CStr::from_ptr(name).count_bytes() + 1) }
        };
        (copy.caps, copy.mode, copy.addr_format, copy.handle) =
            (info.caps, info.mode, info.addr_format, info.handle);
        (copy.src_addrlen, copy.dest_addrlen) = (info.src_addrlen, info.dest_addrlen);
        copy.src_addr = bytes(info.src_addr, info.src_addrlen)?;
        copy.dest_addr = bytes(info.dest_addr, info.dest_addrlen)?;
        copy.tx_attr = bytes(info.tx_attr, size_of::<fi_tx_attr>())?;
        copy.rx_attr = bytes(info.rx_attr, size_of::<fi_rx_attr>())?;
        if let Some(&endpoint) = info.ep_attr.as_ref() {
            copy.ep_attr = allocate(&[fi_ep_attr { auth_key: null_mut(), ..endpoint }])?;
            (*copy.ep_attr).auth_key = bytes(endpoint.auth_key, endpoint.auth_key_size)?;
        }
        if let Some(&(mut domain)) = info.domain_attr.cast::<LongerDomain>().as_ref() {
            let base = domain.base;
            (domain.base.name, domain.base.auth_key) = (null_mut(), null_mut());
            copy.domain_attr = allocate(&[domain])?.cast();
            (*copy.domain_attr).name = name(base.name)?;
            (*copy.domain_attr).auth_key = bytes(base.auth_key, base.auth_key_size)?;
        }
        if let Some(&fabric) = info.fabric_attr.as_ref() {
            copy.fabric_attr =
                allocate(&[fi_fabric_attr { name: null_mut(), prov_name: null_mut(), ..fabric }])?;
            (*copy.fabric_attr).name = name(fabric.name)?;
            (*copy.fabric_attr).prov_name = name(fabric.prov_name)?;
        }
    }
    Ok(())
}

/// With null, it is `fi_allocinfo`.
#[unsafe(no_mangle)]
unsafe extern "C" fn fi_dupinfo(info: *const fi_info) -> *mut fi_info {
    // SAFETY: the structs hold integers and pointers, for which zero is valid. The rest is the caller's contract.
    unsafe {
        let (mut blank, mut tx, mut rx, mut endpoint, mut domain, mut fabric): (
            fi_info,
            _,
            _,
            _,
            LongerDomain,
            _,
        ) = std::mem::zeroed();
        let Ok(copy) = allocate(&[blank]) else { return null_mut() };
        (blank.tx_attr, blank.rx_attr, blank.ep_attr) = (&raw mut tx, &raw mut rx, &raw mut endpoint);
        (blank.domain_attr, blank.fabric_attr) = ((&raw mut domain).cast(), &raw mut fabric);
        if copy_into(&mut *copy, info.as_ref().unwrap_or(&blank)).is_err() {
            fi_freeinfo(copy);
            return null_mut();
        }
        copy
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_freeinfo(mut list: *mut fi_info) {
    // SAFETY: the caller's contract, by which each pointer is null or has an allocation of its own.
    unsafe {
        while let Some(&info) = list.as_ref() {
            info.ep_attr.as_ref().inspect(|endpoint| free(endpoint.auth_key.cast()));
            info.domain_attr.as_ref().inspect(|domain| {
                [domain.name.cast(), domain.auth_key.cast()].into_iter().for_each(|part| free(part))
            });
            info.fabric_attr.as_ref().inspect(|fabric| {
                [fabric.name, fabric.prov_name].into_iter().for_each(|name| free(name.cast()))
            });
            let parts = [
                info.src_addr,
                info.dest_addr,
                info.tx_attr.cast(),
                info.rx_attr.cast(),
                info.ep_attr.cast(),
            ];
            for part in
                parts.into_iter().chain([info.domain_attr.cast(), info.fabric_attr.cast(), list.cast()])
            {
                free(part);
            }
            list = info.next;
        }
    }
}

/// It has words for the errors that the provider gives.
#[unsafe(no_mangle)]
extern "C" fn fi_strerror(error: c_int) -> *const c_char {
    let words = match error.saturating_abs() {
        0 => c"Success",
        FI_EIO => c"Input or output failed",
        FI_EAGAIN => c"Try again",
        FI_ENOMEM => c"Out of memory",
        FI_EACCES => c"Access was denied, or the key was rejected",
        FI_EBUSY => c"The object is in use",
        FI_EINVAL => c"Invalid argument",
        FI_ENOSYS | FI_EOPNOTSUPP | FI_ENOPROTOOPT => c"The provider does not have that",
        FI_ENOMSG => c"No such message",
        FI_ENODATA => c"No data available",
        FI_EMSGSIZE => c"The message is too long",
        FI_ECONNRESET | FI_ENOTCONN => c"The endpoint is not connected",
        FI_EISCONN => c"The endpoint is connected already",
        FI_ETIMEDOUT => c"The time ran out",
        FI_ECONNREFUSED => c"The connection was refused",
        FI_EHOSTUNREACH => c"The peer cannot be reached",
        FI_ECANCELED => c"The operation was cancelled",
        FI_ETOOSMALL => c"The buffer is too small",
        FI_EOPBADSTATE => c"The object is in the wrong state for that",
        FI_EAVAIL => c"An error is waiting to be read",
        FI_EBADFLAGS => c"The provider does not have those flags",
        FI_ENOEQ | FI_ENOCQ | FI_ENOAV => c"The endpoint lacks a queue or an address vector",
        FI_EDOMAIN => c"The object is of another domain",
        FI_ETRUNC => c"The message was truncated",
        FI_ENOKEY => c"The key is not available",
        _ => c"Another error",
    };
    words.as_ptr()
}

/// It describes only an `fi_info`, in a line, and the version.
#[unsafe(no_mangle)]
unsafe extern "C" fn fi_tostr_r(
    buffer: *mut c_char,
    room: usize,
    value: *const c_void,
    kind: u32,
) -> *mut c_char {
    const FI_TYPE_INFO: u32 = 0;
    const FI_TYPE_VERSION: u32 = 18;
    // SAFETY: the caller's contract.
    unsafe {
        let words = match kind {
            FI_TYPE_INFO if !value.is_null() => {
                let fi_info { caps, mode, addr_format, .. } = *value.cast();
                format!("fi_info: caps {caps:#x}, mode {mode:#x}, address format {addr_format}\n")
            }
            FI_TYPE_VERSION => format!(
                "{}.{}.0 (Weftline {}.{})",
                API_VERSION >> 16,
                API_VERSION as u16,
                VERSION >> 16,
                VERSION as u16
            ),
            _ => format!("(a value of type {kind}, for which Weftline has no text)"),
        };
        copy_text_out(words.as_bytes(), buffer, room);
    }
    buffer
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_tostr(value: *const c_void, kind: u32) -> *mut c_char {
    const ROOM: usize = 128;
    static mut BUFFER: [c_char; ROOM] = [0; ROOM];
    // SAFETY: the caller's contract, by which only one thread at a time uses this call and its result.
    unsafe { fi_tostr_r((&raw mut BUFFER).cast(), ROOM, value, kind) }
}
