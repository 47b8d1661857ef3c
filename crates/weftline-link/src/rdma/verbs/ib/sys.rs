//! The part of `infiniband/verbs.h` that we use. `layout.rs` checks it against that header.

use std::ffi::{c_char, c_int, c_void};

use super::declare::{c_constants, c_functions, c_structs};

/// The word after `wr.*.remote_addr`, in which two structs of a C union overlap.
#[repr(C)]
#[derive(Clone, Copy)]
pub union KeyOrOperand {
    pub rkey: u32,
    pub compare_add: u64,
}

c_structs! {
    whole Device = "ibv_device" {
        _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: [u8; 64], dev_name: [u8; 64],
        dev_path: [u8; 256], ibdev_path: [u8; 256],
    }
    whole Context = "ibv_context" {
        device: *mut Device,
        _ops_0: [usize; 7],
        alloc_mw: Option<unsafe extern "C" fn(*mut Pd, u32) -> *mut Mw> = "ops.alloc_mw",
        bind_mw: Option<unsafe extern "C" fn(*mut Qp, *mut Mw, *mut MwBind) -> c_int> = "ops.bind_mw",
        dealloc_mw: Option<unsafe extern "C" fn(*mut Mw) -> c_int> = "ops.dealloc_mw",
        _ops_10: usize,
        poll_cq: Option<unsafe extern "C" fn(*mut Cq, c_int, *mut Completion) -> c_int> = "ops.poll_cq",
        req_notify_cq: Option<unsafe extern "C" fn(*mut Cq, c_int) -> c_int> = "ops.req_notify_cq",
        _ops_13: [usize; 7],
        post_srq_recv: Option<unsafe extern "C" fn(*mut Srq, *mut RecvWr, *mut *mut RecvWr) -> c_int>
            = "ops.post_srq_recv",
        _ops_21: [usize; 4],
        post_send: Option<unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int> = "ops.post_send",
        post_recv: Option<unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int> = "ops.post_recv",
        _ops_27: [usize; 5],
        cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int, mutex: libc::pthread_mutex_t, abi_compat: usize,
    }
    // This table lies just before the context, and grows towards lower addresses.
    tail Extensions = "verbs_context" {
        query_device_ex: Option<unsafe extern "C" fn(*mut Context, *const c_void, *mut DeviceAttrEx, usize) -> c_int>,
        _flows: [usize; 4],
        open_qp: Option<unsafe extern "C" fn(*mut Context, *mut QpOpenAttr) -> *mut Qp>,
        create_qp_ex: Option<unsafe extern "C" fn(*mut Context, *mut QpInitAttrEx) -> *mut Qp>,
        get_srq_num: Option<unsafe extern "C" fn(*mut Srq, *mut u32) -> c_int>,
        create_srq_ex: Option<unsafe extern "C" fn(*mut Context, *mut SrqInitAttrEx) -> *mut Srq>,
        open_xrcd: Option<unsafe extern "C" fn(*mut Context, *mut XrcdInitAttr) -> *mut Xrcd>,
        close_xrcd: Option<unsafe extern "C" fn(*mut Xrcd) -> c_int>,
        _placeholder: u64, sz: usize, context: Context,
    }
    whole DeviceAttr = "ibv_device_attr" {
        fw_ver: [u8; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        _vendor: [u32; 3], max_qp: c_int, max_qp_wr: c_int, device_cap_flags: u32, max_sge: c_int,
        max_sge_rd: c_int, max_cq: c_int, max_cqe: c_int, max_mr: c_int, max_pd: c_int, max_qp_rd_atom: c_int,
        _responder: [c_int; 2], max_qp_init_rd_atom: c_int, _end_to_end: c_int, atomic_cap: u32,
        _other_objects: [c_int; 11], max_srq: c_int, max_srq_wr: c_int, max_srq_sge: c_int, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    prefix DeviceAttrEx = "ibv_device_attr_ex" {
        orig_attr: DeviceAttr, comp_mask: u32, odp_general_caps: u64 = "odp_caps.general_caps",
        rc_odp_caps: u32 = "odp_caps.per_transport_caps.rc_odp_caps", _other_odp_caps: [u32; 3],
        _other_caps: [u64; 16], xrc_odp_caps: u32, phys_port_cnt_ex: u32,
    }
    prefix PortAttr = "ibv_port_attr" {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, port_cap_flags: u32, max_msg_sz: u32,
        _counters: [u32; 2], pkey_tbl_len: u16, lid: u16, sm_lid: u16, _subnet: [u8; 5], active_width: u8,
        active_speed: u8, phys_state: u8, link_layer: u8, flags: u8, port_cap_flags2: u16, _later: [u32; 4],
    }
    whole GidEntry = "ibv_gid_entry" {
        gid: Gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32,
    }
    whole AsyncEvent = "ibv_async_event" { element: usize, event_type: u32 }
    prefix Pd = "ibv_pd" { context: *mut Context }
    prefix Xrcd = "ibv_xrcd" { context: *mut Context }
    prefix Cq = "ibv_cq" { context: *mut Context }
    prefix Srq = "ibv_srq" { context: *mut Context }
    prefix CompChannel = "ibv_comp_channel" { context: *mut Context, fd: c_int }
    prefix Mr = "ibv_mr" { context: *mut Context, _pd: usize, addr: usize, length: usize, handle: u32, lkey: u32, rkey: u32 }
    prefix Mw = "ibv_mw" { context: *mut Context, _pd: usize, rkey: u32 }
    whole MwBind = "ibv_mw_bind" {
        wr_id: u64, send_flags: u32, mr: *mut Mr = "bind_info.mr", addr: u64 = "bind_info.addr",
        length: u64 = "bind_info.length", access: u32 = "bind_info.mw_access_flags",
    }
    prefix Qp = "ibv_qp" { context: *mut Context, _objects: [usize; 5], handle: u32, qp_num: u32 }
    whole XrcdInitAttr = "ibv_xrcd_init_attr" { comp_mask: u32, fd: c_int, oflags: c_int }
    whole SrqInitAttrEx = "ibv_srq_init_attr_ex" {
        srq_context: usize, max_wr: u32 = "attr.max_wr", max_sge: u32 = "attr.max_sge",
        srq_limit: u32 = "attr.srq_limit", comp_mask: u32, srq_type: u32, pd: *mut Pd, xrcd: *mut Xrcd,
        cq: *mut Cq, _tag_matching: [u32; 2],
    }
    whole QpCap = "ibv_qp_cap" {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
    }
    whole QpInitAttrEx = "ibv_qp_init_attr_ex" {
        qp_context: usize, send_cq: *mut Cq, recv_cq: *mut Cq, srq: *mut Srq, cap: QpCap, qp_type: u32,
        sq_sig_all: c_int, comp_mask: u32, pd: *mut Pd, xrcd: *mut Xrcd, _other_kinds: [u64; 7],
    }
    whole QpOpenAttr = "ibv_qp_open_attr" {
        comp_mask: u32, qp_num: u32, xrcd: *mut Xrcd, qp_context: usize, qp_type: u32,
    }
    whole AhAttr = "ibv_ah_attr" {
        dgid: Gid = "grh.dgid", flow_label: u32 = "grh.flow_label", sgid_index: u8 = "grh.sgid_index",
        hop_limit: u8 = "grh.hop_limit", traffic_class: u8 = "grh.traffic_class", _padding: u8, dlid: u16, sl: u8,
        src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    whole QpAttr = "ibv_qp_attr" {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, cap: QpCap, ah_attr: AhAttr, alt_ah_attr: AhAttr, pkey_index: u16,
        _draining: [u8; 4], max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8,
        timeout: u8, retry_cnt: u8, rnr_retry: u8, _alternate: [u8; 2], rate_limit: u32,
    }
    whole Sge = "ibv_sge" { addr: u64, length: u32, lkey: u32 }
    whole SendWr = "ibv_send_wr" {
        wr_id: u64, next: *mut SendWr, sg_list: *mut Sge, num_sge: c_int, opcode: u32, send_flags: u32,
        imm_data: u32, remote_addr: u64 = "wr.atomic.remote_addr", second: KeyOrOperand = "wr.atomic.compare_add",
        swap: u64 = "wr.atomic.swap", atomic_rkey: u32 = "wr.atomic.rkey", _padding: u32,
        remote_srqn: u32 = "qp_type.xrc.remote_srqn", _windows: [u64; 6],
    }
    whole RecvWr = "ibv_recv_wr" { wr_id: u64, next: *mut RecvWr, sg_list: *mut Sge, num_sge: c_int }
    whole Completion = "ibv_wc" {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32,
        _datagram: [u32; 4],
    }
}

impl SendWr {
    /// Sets the key of the remote memory, and an atomic's operands. The opcode says where they go.
    #[inline]
    pub fn set_key(&mut self, remote_key: u32, operands: [u64; 2]) {
        if matches!(self.opcode, WR_ATOMIC_CMP_AND_SWP | WR_ATOMIC_FETCH_AND_ADD) {
            (self.second.compare_add, self.swap, self.atomic_rkey) = (operands[0], operands[1], remote_key);
        } else {
            self.second.rkey = remote_key;
        }
    }

    /// Under XRC, names the receive queue that it is for.
    #[inline(always)]
    pub fn set_queue(&mut self, queue: u32) {
        self.remote_srqn = queue;
    }
}

/// A port's 128-bit address.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Gid(pub [u8; 16]);

c_constants! { "IBV_"
    c_int { TRANSPORT_IB = 0, TRANSPORT_IWARP = 1, FORK_DISABLED = 0 }
    u8 { LINK_LAYER_ETHERNET = 2, QPF_GRH_REQUIRED = 1 }
    u64 { ODP_SUPPORT = 1 }
    u32 {
        DEVICE_MEM_WINDOW = 1 << 17, DEVICE_XRC = 1 << 20, ATOMIC_NONE = 0, PORT_DOWN = 1, PORT_INIT = 2, PORT_ARMED = 3, PORT_ACTIVE = 4,
        ODP_SUPPORT_WRITE = 4, ODP_SUPPORT_READ = 8, MTU_256 = 1, MTU_4096 = 5,
        GID_TYPE_ROCE_V1 = 1, GID_TYPE_ROCE_V2 = 2,
    }
    u32 {
        ACCESS_LOCAL_WRITE = 1, ACCESS_REMOTE_WRITE = 2, ACCESS_REMOTE_READ = 4, ACCESS_REMOTE_ATOMIC = 8,
        ACCESS_MW_BIND = 1 << 4, ACCESS_ON_DEMAND = 1 << 6, ACCESS_RELAXED_ORDERING = 1 << 20, MW_TYPE_1 = 1,
    }
    u32 {
        EVENT_CQ_ERR = 0, EVENT_QP_FATAL = 1, EVENT_QP_ACCESS_ERR = 3,
        EVENT_DEVICE_FATAL = 8, EVENT_PORT_ACTIVE = 9, EVENT_PORT_ERR = 10, EVENT_LID_CHANGE = 11,
        EVENT_PKEY_CHANGE = 12, EVENT_SRQ_ERR = 14, EVENT_QP_LAST_WQE_REACHED = 16, EVENT_GID_CHANGE = 18,
    }
    u32 {
        WC_SUCCESS = 0, WC_LOC_LEN_ERR = 1, WC_LOC_PROT_ERR = 4, WC_WR_FLUSH_ERR = 5, WC_REM_INV_REQ_ERR = 9,
        WC_REM_ACCESS_ERR = 10, WC_REM_OP_ERR = 11, WC_RETRY_EXC_ERR = 12, WC_RNR_RETRY_EXC_ERR = 13,
    }
    u32 {
        XRCD_INIT_ATTR_FD = 1, XRCD_INIT_ATTR_OFLAGS = 2, SRQT_XRC = 1, SRQ_INIT_ATTR_TYPE = 1,
        SRQ_INIT_ATTR_PD = 2, SRQ_INIT_ATTR_XRCD = 4, SRQ_INIT_ATTR_CQ = 8,
        QP_INIT_ATTR_XRCD = 2, QP_OPEN_ATTR_NUM = 1, QP_OPEN_ATTR_XRCD = 2, QP_OPEN_ATTR_CONTEXT = 4,
        QP_OPEN_ATTR_TYPE = 8, QPT_RC = 2, QPT_XRC_SEND = 9, QPT_XRC_RECV = 10,
        QPS_INIT = 1, QPS_RTR = 2, QPS_RTS = 3, QPS_ERR = 6,
    }
    c_int {
        QP_STATE = 1, QP_ACCESS_FLAGS = 1 << 3, QP_PKEY_INDEX = 1 << 4, QP_PORT = 1 << 5, QP_AV = 1 << 7,
        QP_PATH_MTU = 1 << 8, QP_TIMEOUT = 1 << 9, QP_RETRY_CNT = 1 << 10, QP_RNR_RETRY = 1 << 11,
        QP_RQ_PSN = 1 << 12, QP_MAX_QP_RD_ATOMIC = 1 << 13, QP_MIN_RNR_TIMER = 1 << 15, QP_SQ_PSN = 1 << 16,
        QP_MAX_DEST_RD_ATOMIC = 1 << 17, QP_DEST_QPN = 1 << 20,
    }
    u32 {
        WR_RDMA_WRITE = 0, WR_SEND = 2, WR_RDMA_READ = 4, WR_ATOMIC_CMP_AND_SWP = 5, WR_ATOMIC_FETCH_AND_ADD = 6,
        SEND_FENCE = 1, SEND_SIGNALED = 2, SEND_INLINE = 8,
    }
}

// The plain calls that create queues read a prefix of the extended structs, as the header itself relies on.
c_functions! { Functions {
    ibv_get_device_list(*mut c_int) -> *mut *mut Device;
    ibv_free_device_list(*mut *mut Device);
    ibv_open_device(*mut Device) -> *mut Context;
    ibv_close_device(*mut Context) -> c_int;
    ibv_is_fork_initialized() -> c_int;
    ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
    ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    _ibv_query_gid_table(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;
    ibv_query_pkey(*mut Context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
    ibv_ack_async_event(*mut AsyncEvent);
    ibv_wc_status_str(u32) -> *const c_char;
    ibv_alloc_pd(*mut Context) -> *mut Pd;
    ibv_dealloc_pd(*mut Pd) -> c_int;
    ibv_reg_mr(*mut Pd, usize, usize, u32) -> *mut Mr;
    ibv_reg_dmabuf_mr(*mut Pd, u64, usize, u64, c_int, u32) -> *mut Mr;
    ibv_dereg_mr(*mut Mr) -> c_int;
    ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
    ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
    ibv_create_cq(*mut Context, c_int, usize, *mut CompChannel, c_int) -> *mut Cq;
    ibv_destroy_cq(*mut Cq) -> c_int;
    ibv_get_cq_event(*mut CompChannel, *mut *mut Cq, *mut usize) -> c_int;
    ibv_ack_cq_events(*mut Cq, u32);
    ibv_create_srq(*mut Pd, *mut SrqInitAttrEx) -> *mut Srq;
    ibv_destroy_srq(*mut Srq) -> c_int;
    ibv_create_qp(*mut Pd, *mut QpInitAttrEx) -> *mut Qp;
    ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
    ibv_destroy_qp(*mut Qp) -> c_int;
}}
