//! Versions, configurations and contexts. Weftline's own settings apply, and UCX's do not.

use std::sync::Arc;

use super::{File, Out, name_of};
use crate::abi::*;
use crate::context::{Context, RequestSpace};
use crate::status::{call, guard, invalid};
use crate::worker::Request;

/// The release of UCX whose header this follows.
const VERSION: [c_uint; 3] = [1, 22, 0];
const MAX_REQUEST_BYTES: usize = 1 << 20;

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<'_, c_uint>, minor: Out<'_, c_uint>, release: Out<'_, c_uint>) {
    [major, minor, release].into_iter().zip(VERSION).for_each(|(place, number)| _ = place.write(number));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attr: Masked<'_, ucp_lib_attr_t>) -> Status {
    set!(attr.max_thread_level = UCS_THREAD_MODE_MULTI, if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(
    _prefix: *const c_char,
    _file: *const c_char,
    config: Out<'_, *const c_void>,
) -> Status {
    config.write(std::ptr::dangling());
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(_config: *const c_void) {}

/// Programs tune UCX's protocols with it, and many stop if it fails.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(
    _config: *const c_void,
    _name: *const c_char,
    _value: *const c_char,
) -> Status {
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(_config: *const c_void, file: File, _title: *const c_char, flags: c_uint) {
    // One who asks for the settings alone may parse each line as one.
    if flags & (UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_DOC) != 0 {
        guard((), || file.print("Weftline takes no UCX_* settings. `weftline info` shows its own."));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_init_version(
    _major: c_uint,
    _minor: c_uint,
    params: Masked<'_, ucp_params_t>,
    _config: *const c_void,
    context: Out<'_, *const Context>,
) -> Status {
    call(|| {
        let space = RequestSpace {
            bytes: get!(params.request_size if UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            init: get!(params.request_init if UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            cleanup: get!(params.request_cleanup if UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        };
        if space.bytes > MAX_REQUEST_BYTES {
            return Err(invalid(format_args!(
                "a request_size of {} is over {MAX_REQUEST_BYTES}",
                space.bytes
            )));
        }
        let name = get!(params.name if UCP_PARAM_FIELD_NAME);
        // SAFETY: the manual makes it a string.
        let name = unsafe { name_of(name) };
        let features = get!(params.features if UCP_PARAM_FIELD_FEATURES).unwrap_or(0);
        let sender_mask =
            get!(params.tag_sender_mask if UCP_PARAM_FIELD_TAG_SENDER_MASK).filter(|&mask| mask != 0);
        context.write(Arc::into_raw(Arc::new(Context::new(name, features, sender_mask, space)?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_cleanup(context: *const Context) {
    // SAFETY: `ucp_init_version` gave it, and it is not used again.
    guard((), || drop(unsafe { Arc::from_raw(context) }));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: &Context, attr: Masked<'_, ucp_context_attr_t>) -> Status {
    set!(attr.request_size = Request::BYTES, if UCP_ATTR_FIELD_REQUEST_SIZE);
    set!(attr.thread_mode = UCS_THREAD_MODE_MULTI, if UCP_ATTR_FIELD_THREAD_MODE);
    set!(attr.memory_types = context.memory_types(), if UCP_ATTR_FIELD_MEMORY_TYPES);
    set!(attr.name = context.name, if UCP_ATTR_FIELD_NAME);
    set!(attr.device_counter_size = 0, if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(_context: &Context, file: File) {
    let text =
        concat!("UCP context on Weftline ", env!("CARGO_PKG_VERSION"), ". `weftline info` shows its links.");
    guard((), || file.print(text));
}
