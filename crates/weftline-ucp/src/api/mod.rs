//! The functions of `ucp.h`. Each trusts its arguments as far as UCX's manual lets it: a handle comes as a reference.

mod access;
mod active;
mod context;
mod deprecated;
mod endpoint;
mod memory;
mod request;
mod stream;
mod tag;
mod unsupported;
mod worker;

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::net::SocketAddr;

use weftline_sys::net::RawAddress;

use crate::abi::*;
use crate::status::{Result, invalid};

/// Where a result goes.
type Out<'a, T> = &'a mut MaybeUninit<T>;

/// A `FILE *` that is open for writing.
#[repr(transparent)]
struct File(*mut c_void);

impl File {
    fn print(&self, text: &str) {
        unsafe extern "C" {
            fn fputs(text: *const c_char, file: *mut c_void) -> c_int;
        }
        let lines = String::from_iter(text.lines().map(|line| format!("# {line}\n")));
        // SAFETY: only C can make a `File`, and vouches for it.
        CString::new(lines).into_iter().for_each(|lines| _ = unsafe { fputs(lines.as_ptr(), self.0) });
    }
}

/// The start of a name that the caller has given, if it has.
///
/// # Safety
/// It is null, or a C string.
unsafe fn name_of(given: Option<*const c_char>) -> Name {
    let mut name = Name::default();
    // SAFETY: as the caller says.
    let given =
        given.filter(|given| !given.is_null()).map_or(c"weftline", |given| unsafe { CStr::from_ptr(given) });
    let len = given.count_bytes().min(name.len() - 1);
    name[..len].copy_from_slice(&given.to_bytes()[..len]);
    name
}

/// # Safety
/// It points to that many bytes, if to any.
unsafe fn socket_of(given: ucs_sock_addr_t) -> Result<SocketAddr> {
    // SAFETY: as the caller says.
    let bytes = (!given.addr.is_null())
        .then(|| unsafe { std::slice::from_raw_parts(given.addr, given.addrlen as usize) });
    bytes.and_then(RawAddress::parse).ok_or_else(|| invalid("a socket address is neither IPv4's nor IPv6's"))
}

fn storage_of(socket: SocketAddr) -> SockAddrStorage {
    let (mut bytes, raw) = ([0; size_of::<SockAddrStorage>()], RawAddress::from(socket));
    bytes[..raw.as_bytes().len()].copy_from_slice(raw.as_bytes());
    std::array::from_fn(|word| u64::from_ne_bytes(bytes.as_chunks().0[word]))
}
