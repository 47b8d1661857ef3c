//! The part of `rdma/rdma_cma.h` that we use. `layout.rs` checks it against that header.

use std::ffi::{c_char, c_int, c_void};

use super::declare::{c_constants, c_functions, c_structs};
use super::sys::{Context, Gid, QpAttr};

c_structs! {
    whole Channel = "rdma_event_channel" { fd: c_int }
    prefix Id = "rdma_cm_id" {
        verbs: *mut Context, channel: *mut Channel, context: usize, qp: usize,
        _addresses: [u64; 37], path_rec: *mut PathRecord = "route.path_rec", num_paths: c_int = "route.num_paths",
        _padding: u32, ps: u32, port_num: u8,
    }
    whole ConnParam = "rdma_conn_param" {
        private_data: *const u8, private_data_len: u8, responder_resources: u8, initiator_depth: u8,
        flow_control: u8, retry_count: u8, rnr_retry_count: u8, srq: u8, qp_num: u32,
    }
    prefix Event = "rdma_cm_event" {
        id: *mut Id, listen_id: *mut Id, event: u32, status: c_int, conn: ConnParam = "param.conn",
    }
    prefix PathRecord = "ibv_sa_path_rec" { dgid: Gid, sgid: Gid, _route: [u8; 22], pkey: u16, sl: u8 }
    whole IbAddress = "sockaddr_ib" {
        sib_family: u16, sib_pkey: u16, sib_flowinfo: u32, sib_addr: Gid, sib_sid: u64, sib_sid_mask: u64,
        sib_scope_id: u64,
    }
}

c_constants! { "RDMA_"
    u32 { PS_TCP = 0x106, PS_IB = 0x13f }
    c_int { OPTION_ID = 0, OPTION_ID_TOS = 0 }
    u32 {
        CM_EVENT_ADDR_RESOLVED = 0, CM_EVENT_ROUTE_RESOLVED = 2, CM_EVENT_CONNECT_REQUEST = 4,
        CM_EVENT_CONNECT_RESPONSE = 5, CM_EVENT_ESTABLISHED = 9, CM_EVENT_DEVICE_REMOVAL = 11,
        CM_EVENT_ADDR_CHANGE = 14, CM_EVENT_TIMEWAIT_EXIT = 15,
    }
}

c_functions! { Functions {
    rdma_create_event_channel() -> *mut Channel;
    rdma_destroy_event_channel(*mut Channel);
    rdma_get_cm_event(*mut Channel, *mut *mut Event) -> c_int;
    rdma_ack_cm_event(*mut Event) -> c_int;
    rdma_event_str(u32) -> *const c_char;
    rdma_create_id(*mut Channel, *mut *mut Id, usize, u32) -> c_int;
    rdma_destroy_id(*mut Id) -> c_int;
    rdma_set_option(*mut Id, c_int, c_int, *mut c_void, usize) -> c_int;
    rdma_bind_addr(*mut Id, *const c_void) -> c_int;
    rdma_listen(*mut Id, c_int) -> c_int;
    rdma_get_src_port(*mut Id) -> u16;
    rdma_resolve_addr(*mut Id, *const c_void, *const c_void, c_int) -> c_int;
    rdma_resolve_route(*mut Id, c_int) -> c_int;
    rdma_init_qp_attr(*mut Id, *mut QpAttr, *mut c_int) -> c_int;
    rdma_connect(*mut Id, *mut ConnParam) -> c_int;
    rdma_accept(*mut Id, *mut ConnParam) -> c_int;
    rdma_establish(*mut Id) -> c_int;
    rdma_get_devices(*mut c_int) -> *mut *mut c_void;
    rdma_free_devices(*mut *mut c_void);
}}
