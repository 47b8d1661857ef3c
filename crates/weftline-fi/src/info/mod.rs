//! `fi_getinfo`: what the provider offers, narrowed to what the hints ask for.

pub mod list;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::ptr::null_mut;

pub use list::Info;
use weftline::device::Vendor;
use weftline::{Config, DatagramSocket, Progress};

use crate::abi::*;
use crate::boundary::*;
use crate::name::{Name, is_socket_format};

/// libfabric's private flag on a query from a layer, such as `ofi_rxm`, that would stack on us.
const CORE_PROVIDERS_ONLY: u64 = 1 << 59;

pub const INJECT_BYTES: usize = weftline::limits::MAX_INJECT;
pub const IOV_LIMIT: usize = 16;

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const ACCESSES: u64 = FI_RMA | FI_ATOMIC;
const MESSAGE_DIRECTIONS: u64 = FI_SEND | FI_RECV;
const ACCESS_DIRECTIONS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TX_CAPS: u64 = MESSAGES | ACCESSES | FI_SEND | FI_READ | FI_WRITE | FI_HMEM;
const RX_CAPS: u64 = MESSAGES
    | ACCESSES
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_RMA_EVENT
    | FI_MULTI_RECV
    | FI_DIRECTED_RECV
    | FI_SOURCE
    | FI_HMEM;
const DATAGRAM_CAPS: u64 = FI_MSG | MESSAGE_DIRECTIONS | FI_SOURCE | REACH;

pub const LEVELS: u64 = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
pub const TX_DEFAULT_FLAGS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
pub const DATAGRAM_TX_FLAGS: u64 = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE;
pub const RX_DEFAULT_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

const FREE_ORDERS: u64 =
    FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
/// With any of these, an operation waits until the remote accesses before it have completed.
pub const COSTLY_ORDERS: u64 = (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW)
    | (FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW)
    | (FI_ORDER_SAR | FI_ORDER_SAW);

pub const MAX_MESSAGE_BYTES: usize = isize::MAX as usize;
/// Queues grow as they must. Programs size their own pools by this, unless they asked for more.
pub const QUEUE_DEPTH: usize = 4096;
const MAX_QUEUE_DEPTH: usize = 1 << 20;
const MAX_OBJECTS: usize = 1 << 16;
pub const SHARED_CONTEXT: usize = usize::MAX;

pub unsafe extern "C" fn getinfo(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    status(|| {
        require(flags & CORE_PROVIDERS_ONLY == 0, FI_ENODATA)?;
        // SAFETY: the caller's contract.
        let (hints, node, service, list) =
            unsafe { (Info::read_hints(hints), text(node)?, text(service)?, &mut *list) };
        let hints =
            hints.and_then(|hints| with_names(hints, node, service, flags)).or(Err(Errno(FI_ENODATA)))?;
        *list = null_mut();
        // The last becomes the head of the list, which is the one that MPIs take.
        let reliable = [FI_EP_MSG, FI_EP_RDM].map(|kind| offer(kind, &hints, api_version));
        for offer in [datagram_offer(&hints, api_version)].into_iter().chain(reliable).flatten() {
            *list = offer.publish(*list, None)?;
        }
        require(!list.is_null(), FI_ENODATA)
    })
}

/// Settles the format and both names. A host or a port makes them socket addresses.
fn with_names(mut hints: Info, node: Option<&str>, service: Option<&str>, flags: u64) -> Result<Info> {
    require(hints.format == FI_FORMAT_UNSPEC || is_socket_format(hints.format), FI_ENODATA)?;
    if node.is_some() || service.is_some() {
        let name = Some(Name::resolve(node, service, hints.format, flags)?);
        *(if flags & FI_SOURCE != 0 { &mut hints.source } else { &mut hints.destination }) = name;
    }
    if matches!(hints.format, FI_FORMAT_UNSPEC | FI_SOCKADDR) {
        let unnamed = if hints.format == FI_SOCKADDR { FI_SOCKADDR_IN } else { FI_FORMAT_UNSPEC };
        hints.format = hints.source.or(hints.destination).map_or(unnamed, Name::format);
    }
    require(
        [hints.source, hints.destination].iter().flatten().all(|name| name.format() == hints.format),
        FI_ENODATA,
    )?;
    if is_socket_format(hints.format) && hints.source.is_none() {
        let any = any_address(hints.format);
        // Connecting a datagram socket sends nothing, and has the kernel choose the route.
        let routed = hints.destination.and_then(Name::socket).and_then(|destination| {
            let socket = UdpSocket::bind((any, 0)).ok()?;
            socket.connect(destination).and_then(|()| socket.local_addr()).ok()
        });
        hints.source = Some(Name::Socket((routed.map_or(any, |at| at.ip()), 0).into()));
    }
    Ok(hints)
}

pub fn any_address(format: u32) -> IpAddr {
    if format == FI_SOCKADDR_IN6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

fn subset(wanted: u64, offered: u64) -> Option<u64> {
    (wanted & !offered == 0).then_some(wanted)
}

/// Our limit, if that is enough.
fn enough(wanted: usize, limit: usize) -> Option<usize> {
    (wanted <= limit).then_some(limit)
}

fn or_default(wanted: u32, default: u32, last: u32) -> Option<u32> {
    (wanted <= last).then_some(if wanted == 0 { default } else { wanted })
}

/// This starts no driver.
fn has_gpu_library() -> bool {
    let drivers = Config::from_env().map(|config| config.gpu_drivers());
    drivers.is_ok_and(|drivers| Vendor::ALL.into_iter().any(|vendor| drivers.library(vendor).is_ok()))
}

/// The capabilities asked for, with what they imply. Asking for no kind of transfer asks for all.
pub fn capabilities(kind: u32, hints: &Info) -> Option<u64> {
    let mut offered = TX_CAPS | RX_CAPS | REACH;
    match kind {
        FI_EP_MSG => offered &= !(FI_DIRECTED_RECV | FI_SOURCE),
        FI_EP_DGRAM => offered = DATAGRAM_CAPS,
        _ => {}
    }
    if hints.endpoint.rx_ctx_cnt == SHARED_CONTEXT {
        offered &= !(FI_TAGGED | FI_MULTI_RECV | FI_HMEM);
    }
    let wanted = hints.caps | hints.tx.caps | hints.rx.caps | hints.domain.caps;
    // Descriptors tell a GPU's memory from the host's, so that host memory costs no question to a driver.
    let may_want_gpus =
        (wanted & FI_HMEM != 0 || wanted & !REACH == 0) && hints.domain.mr_mode & FI_MR_HMEM != 0;
    if !(may_want_gpus && has_gpu_library()) {
        offered &= !FI_HMEM;
    }
    // Counting keeps adapters from making accesses by themselves, so it is only for those who ask.
    offered &= wanted | !FI_RMA_EVENT;
    let mut caps = subset(wanted, offered)?;
    if caps & (MESSAGES | ACCESSES) == 0 {
        caps |= if caps & !REACH == 0 { offered } else { offered & (MESSAGES | ACCESSES) };
    }
    for (kinds, directions) in [(MESSAGES, MESSAGE_DIRECTIONS), (ACCESSES, ACCESS_DIRECTIONS)] {
        if caps & kinds != 0 && caps & directions == 0 {
            caps |= directions;
        }
    }
    Some(caps | REACH)
}

fn offer(kind: u32, hints: &Info, api_version: u32) -> Option<Info> {
    let Info { tx, rx, endpoint, .. } = hints;
    let shares_receives = kind == FI_EP_MSG && endpoint.rx_ctx_cnt == SHARED_CONTEXT;
    let protocol = FI_PROV_SPECIFIC | u32::from_be_bytes(*b"\0wft");
    let fits = [FI_EP_UNSPEC, kind].contains(&endpoint.r#type)
        && [0, protocol].contains(&endpoint.protocol)
        && endpoint.protocol_version <= 1
        && endpoint.auth_key_size == 0
        && tx.comp_order | rx.comp_order == 0;
    let caps = capabilities(kind, hints).filter(|_| fits)?;
    let order = subset(tx.msg_order | rx.msg_order, FREE_ORDERS | COSTLY_ORDERS)? | FREE_ORDERS;
    let depth = |wanted: usize| enough(wanted, MAX_QUEUE_DEPTH).map(|_| wanted.max(QUEUE_DEPTH));
    Some(Info {
        caps,
        tx: fi_tx_attr {
            caps: caps & TX_CAPS,
            mode: 0,
            op_flags: subset(tx.op_flags, TX_DEFAULT_FLAGS)?,
            msg_order: order,
            inject_size: enough(tx.inject_size, INJECT_BYTES)?,
            size: depth(tx.size)?,
            iov_limit: enough(tx.iov_limit, IOV_LIMIT)?,
            rma_iov_limit: enough(tx.rma_iov_limit, 1)?,
            ..*tx
        },
        rx: fi_rx_attr {
            caps: caps & RX_CAPS,
            mode: 0,
            op_flags: subset(rx.op_flags, RX_DEFAULT_FLAGS)?,
            msg_order: order,
            size: depth(rx.size)?,
            iov_limit: enough(rx.iov_limit, IOV_LIMIT)?,
            ..*rx
        },
        endpoint: fi_ep_attr {
            r#type: kind,
            protocol,
            protocol_version: 1,
            max_msg_size: enough(endpoint.max_msg_size, MAX_MESSAGE_BYTES)?,
            msg_prefix_size: 0,
            max_order_raw_size: enough(endpoint.max_order_raw_size, MAX_MESSAGE_BYTES)?,
            max_order_war_size: enough(endpoint.max_order_war_size, MAX_MESSAGE_BYTES)?,
            max_order_waw_size: enough(endpoint.max_order_waw_size, MAX_MESSAGE_BYTES)?,
            // Alternating bits say that each of the 64 is a field of its own, which satisfies any format.
            mem_tag_format: if endpoint.mem_tag_format == 0 {
                0xaaaa_aaaa_aaaa_aaaa
            } else {
                endpoint.mem_tag_format
            },
            tx_ctx_cnt: enough(endpoint.tx_ctx_cnt, 1)?,
            rx_ctx_cnt: if shares_receives { SHARED_CONTEXT } else { enough(endpoint.rx_ctx_cnt, 1)? },
            ..*endpoint
        },
        domain: domain_offer(kind, caps, &hints.domain, api_version)?,
        ..*hints
    })
}

/// What a reliable endpoint would offer, cut down to what a plain UDP datagram can do.
fn datagram_offer(hints: &Info, api_version: u32) -> Option<Info> {
    let Info { tx, rx, endpoint, domain, .. } = hints;
    let fits = [0, FI_PROTO_UDP].contains(&endpoint.protocol)
        && tx.msg_order | rx.msg_order == 0
        && tx.op_flags & !DATAGRAM_TX_FLAGS == 0
        && rx.op_flags & !FI_COMPLETION == 0
        && tx.rma_iov_limit | domain.cq_data_size == 0;
    let most =
        enough(endpoint.max_msg_size.max(tx.inject_size), DatagramSocket::MAX_BYTES).filter(|_| fits)?;
    let mut hints = *hints;
    (hints.endpoint.protocol, hints.tx.inject_size) = (0, 0);
    if hints.format == FI_FORMAT_UNSPEC {
        hints.format = FI_SOCKADDR_IN;
    }
    let mut info = offer(FI_EP_DGRAM, &with_names(hints, None, None, 0).ok()?, api_version)?;
    (info.tx.msg_order, info.rx.msg_order, info.tx.rma_iov_limit, info.domain.cq_data_size) = (0, 0, 0, 0);
    info.tx.inject_size = most;
    info.endpoint = fi_ep_attr {
        protocol: FI_PROTO_UDP,
        max_msg_size: most,
        max_order_raw_size: 0,
        max_order_war_size: 0,
        max_order_waw_size: 0,
        mem_tag_format: 0,
        ..info.endpoint
    };
    Some(info)
}

fn domain_offer(kind: u32, caps: u64, wanted: &fi_domain_attr, api_version: u32) -> Option<fi_domain_attr> {
    let progress = |wanted| match wanted {
        FI_PROGRESS_AUTO => {
            Config::from_env().is_ok_and(|c| c.progress != Progress::Manual).then_some(wanted)
        }
        // Version 2 added one more, by which the program promises to serialise more than we need.
        _ => or_default(wanted, FI_PROGRESS_MANUAL, FI_PROGRESS_MANUAL + 1),
    };
    let mr_mode = match wanted.mr_mode {
        FI_MR_BASIC | FI_MR_SCALABLE => wanted.mr_mode,
        _ if api_version < version(1, 5) => FI_MR_SCALABLE,
        // Either way works. Our keys are taken where the program allows, since they cannot be guessed.
        offered => {
            // GASNet stops unless these three are all set or all clear.
            let basic = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED;
            let taken = if offered & basic == basic { basic } else { basic & !FI_MR_ALLOCATED };
            offered & (taken | if caps & FI_HMEM != 0 { FI_MR_HMEM } else { 0 })
        }
    };
    Some(fi_domain_attr {
        // Open MPI's one-sided component leaves this open, and then takes no lock.
        threading: or_default(wanted.threading, FI_THREAD_SAFE, FI_THREAD_ENDPOINT)?,
        control_progress: progress(wanted.control_progress)?,
        data_progress: progress(wanted.data_progress)?,
        resource_mgmt: or_default(wanted.resource_mgmt, FI_RM_ENABLED, FI_RM_ENABLED)?,
        // Left open, this says that either type works.
        av_type: or_default(wanted.av_type, FI_AV_UNSPEC, FI_AV_TABLE)?,
        mr_mode,
        mr_key_size: enough(wanted.mr_key_size, 8)?,
        cq_data_size: enough(wanted.cq_data_size, 8)?,
        cq_cnt: enough(wanted.cq_cnt, MAX_OBJECTS)?,
        ep_cnt: enough(wanted.ep_cnt, MAX_OBJECTS)?,
        tx_ctx_cnt: enough(wanted.tx_ctx_cnt, MAX_OBJECTS)?,
        rx_ctx_cnt: enough(wanted.rx_ctx_cnt, MAX_OBJECTS)?,
        max_ep_tx_ctx: enough(wanted.max_ep_tx_ctx, 1)?,
        max_ep_rx_ctx: enough(wanted.max_ep_rx_ctx, 1)?,
        max_ep_stx_ctx: enough(wanted.max_ep_stx_ctx, 0)?,
        max_ep_srx_ctx: enough(wanted.max_ep_srx_ctx, if kind == FI_EP_MSG { MAX_OBJECTS } else { 0 })?,
        cntr_cnt: enough(wanted.cntr_cnt, MAX_OBJECTS)?,
        mr_iov_limit: enough(wanted.mr_iov_limit, 1)?,
        caps: REACH,
        mode: 0,
        auth_key_size: enough(wanted.auth_key_size, 0)?,
        max_err_data: wanted.max_err_data.max(256),
        mr_cnt: wanted.mr_cnt.max(MAX_OBJECTS),
        ..*wanted
    })
}
