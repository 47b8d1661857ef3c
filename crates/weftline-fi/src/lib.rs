//! Weftline as an external libfabric provider, `libweftline_fi.so`.
//!
//! `api` holds libfabric's entry points, and the modules beside it hold the state that those act on. Start
//! with `domain::State`, which holds every object of a domain, and `endpoint::Endpoint`, which turns
//! libfabric's transfers into those of Weftline's raw layer. The handles that C sees are indices into
//! that state.

mod api;
mod av;
mod bound;
mod boundary;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod fabric;
mod failure;
mod info;
mod lock;
mod mr;
mod name;
mod pool;
mod port;
#[cfg(windows)]
mod standalone;
mod wait;

use std::ffi::CStr;

// The C API is part of this library, so that a process that uses both has one Weftline.
use weftline_c as _;
use weftline_fabric as abi;

/// The name of the provider, of its fabric and of its domain.
const NAME: &CStr = c"weftline";
const VERSION: u32 =
    abi::version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR")));

/// libfabric writes into `context`.
static mut PROVIDER: abi::fi_provider = abi::fi_provider {
    version: VERSION,
    // `fi_getinfo` skips a provider that is older than its caller, and any 2.x keeps the ABI.
    fi_version: abi::version(2, 0xffff),
    context: [0; 4],
    name: NAME.as_ptr(),
    getinfo: info::getinfo,
    fabric: api::open_fabric,
    cleanup,
};

/// The entry point that libfabric looks for.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut abi::fi_provider {
    // libfabric unloads its providers at exit, whatever is still open.
    weftline_sys::library::keep_this_code_loaded();
    &raw mut PROVIDER
}

/// Endpoints that are still open may be in use by other threads, or belong to a forked child's parent.
/// They are left alone, and `build.rs` keeps their code loaded.
extern "C" fn cleanup() {}

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("Cargo's version fields are numbers"),
    }
}
