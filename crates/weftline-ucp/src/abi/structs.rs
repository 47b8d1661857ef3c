//! The structs, as far as their fields are used. Releases are given as in [`constants`](super::constants).

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::{HasMask, Status};

pub type Name = [u8; 32];
pub type SockAddrStorage = [u64; 16];
pub type PackedAddress = [u8; weftline::Address::SHORT_BYTES];
pub type RequestHook = unsafe extern "C" fn(*mut c_void);
pub type ActiveCallback =
    unsafe extern "C" fn(*mut c_void, *const u8, usize, *mut u8, usize, *const ucp_am_recv_param_t) -> Status;
pub type OldActiveCallback =
    unsafe extern "C" fn(*mut c_void, *mut u8, usize, *const c_void, c_uint) -> Status;

macro_rules! structs {
    ($(struct $name:ident $(since $minor:literal)? { $($field:ident: $type:ty $(; since $later:literal)?,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        #[cfg(test)]
        pub(super) fn facts() -> Vec<weftline_testkit::CFact> {
            let mut facts = Vec::new();
            $(
                let since = 0 $(+ $minor)?;
                $(
                    let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                    let field = weftline_testkit::CFact::of_field(stringify!($name), stringify!($field), offset, size);
                    facts.extend(field.map(|fact| fact.only_if(format!("UCP_API_MINOR >= {}", since $(+ $later)?))));
                )*
            )*
            facts
        }
    };
}

structs! {
    struct ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: Option<RequestHook>,
        request_cleanup: Option<RequestHook>,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
        name: *const c_char,
    }
    struct ucp_lib_attr_t {
        field_mask: u64,
        max_thread_level: c_uint,
    }
    struct ucp_context_attr_t {
        field_mask: u64,
        request_size: usize,
        thread_mode: c_uint,
        memory_types: u64,
        name: Name,
        device_counter_size: usize; since 22,
    }
    struct ucp_worker_params_t {
        field_mask: u64,
        thread_mode: c_uint,
        cpu_mask: [u64; 16],
        events: c_uint,
        user_data: *mut c_void,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
        am_alignment: usize,
        client_id: u64,
    }
    struct ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: c_uint,
        address_flags: u32,
        address: *mut PackedAddress,
        address_length: usize,
        max_am_header: usize,
        name: Name,
        max_debug_string: usize,
    }
    struct ucp_worker_address_attr_t {
        field_mask: u64,
        worker_uid: u64,
    }
    struct ucp_listener_params_t {
        field_mask: u64,
        sockaddr: ucs_sock_addr_t,
        accept_handler: ucp_listener_accept_handler_t,
        conn_handler: ucp_listener_conn_handler_t,
    }
    struct ucp_listener_attr_t {
        field_mask: u64,
        sockaddr: SockAddrStorage,
    }
    struct ucp_conn_request_attr_t {
        field_mask: u64,
        client_address: SockAddrStorage,
        client_id: u64,
    }
    struct ucp_ep_params_t {
        field_mask: u64,
        address: *const PackedAddress,
        err_mode: c_uint,
        err_handler: ucp_err_handler_t,
        user_data: *mut c_void,
        flags: c_uint,
        sockaddr: ucs_sock_addr_t,
        conn_request: *mut c_void,
        name: *const c_char,
    }
    struct ucp_ep_attr_t {
        field_mask: u64,
        name: Name,
        local_sockaddr: SockAddrStorage,
        remote_sockaddr: SockAddrStorage,
        transports: ucp_transports_t; since 14,
        user_data: *mut c_void; since 17,
    }
    struct ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut u8,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_uint,
    }
    struct ucp_mem_attr_t {
        field_mask: u64,
        address: *mut u8,
        length: usize,
        mem_type: c_uint,
    }
    struct ucp_memh_pack_params_t since 14 {
        field_mask: u64,
        flags: u64,
    }
    struct ucp_datatype_attr_t since 17 {
        field_mask: u64,
        packed_size: usize,
        buffer: *mut u8,
        count: usize,
    }
    struct ucp_request_attr_t {
        field_mask: u64,
        debug_string: *mut u8,
        debug_string_size: usize,
        status: Status,
        mem_type: c_uint,
    }
    struct ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<ActiveCallback>,
        arg: *mut c_void,
    }
    struct ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        cb: *const c_void,
        datatype: u64,
        user_data: *mut c_void,
        reply_buffer: *mut u8,
        memory_type: c_uint,
        recv_info: *mut c_void,
    }
    struct ucp_tag_recv_info_t {
        sender_tag: u64,
        length: usize,
    }
    struct ucp_am_recv_param_t {
        recv_attr: u64,
        reply_ep: *const c_void,
    }
    struct ucp_stream_poll_ep_t {
        ep: *const c_void,
        user_data: *mut c_void,
        flags: c_uint,
        reserved: [u8; 16],
    }
    struct ucs_sock_addr_t {
        addr: *const u8,
        addrlen: u32,
    }
    struct ucp_err_handler_t {
        cb: Option<unsafe extern "C" fn(*mut c_void, *const c_void, Status)>,
        arg: *mut c_void,
    }
    struct ucp_listener_accept_handler_t {
        cb: Option<unsafe extern "C" fn(*const c_void, *mut c_void)>,
        arg: *mut c_void,
    }
    struct ucp_listener_conn_handler_t {
        cb: Option<unsafe extern "C" fn(*mut c_void, *mut c_void)>,
        arg: *mut c_void,
    }
    struct ucp_transport_entry_t since 14 {
        transport_name: *const c_char,
        device_name: *const c_char,
    }
    struct ucp_transports_t since 14 {
        entries: *mut u8,
        num_entries: c_uint,
        entry_size: usize,
    }
    struct ucp_generic_dt_ops_t {
        start_pack: unsafe extern "C" fn(*mut c_void, *const u8, usize) -> *mut c_void,
        start_unpack: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> *mut c_void,
        packed_size: unsafe extern "C" fn(*mut c_void) -> usize,
        pack: unsafe extern "C" fn(*mut c_void, usize, *mut u8, usize) -> usize,
        unpack: unsafe extern "C" fn(*mut c_void, usize, *const u8, usize) -> Status,
        finish: unsafe extern "C" fn(*mut c_void),
    }
}

macro_rules! have_masks {
    ($mask:ty: $($name:ty),*) => {$(impl HasMask for $name { type Mask = $mask; })*};
}

have_masks!(u32: ucp_request_param_t);
have_masks!(u64: ucp_params_t, ucp_lib_attr_t, ucp_context_attr_t, ucp_worker_params_t, ucp_worker_attr_t, ucp_worker_address_attr_t);
have_masks!(u64: ucp_listener_params_t, ucp_listener_attr_t, ucp_conn_request_attr_t, ucp_ep_params_t, ucp_ep_attr_t, ucp_mem_map_params_t);
have_masks!(u64: ucp_mem_attr_t, ucp_memh_pack_params_t, ucp_datatype_attr_t, ucp_request_attr_t, ucp_am_handler_param_t);
