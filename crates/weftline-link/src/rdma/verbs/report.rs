//! What people are told of ports and of failed completions.

use std::fs;

use super::RAISE_THE_LIMIT;
use super::ib::sys;
use super::survey::Port;
use crate::rdma::description::RdmaPort;
use crate::rdma::route::fabric_name;
use crate::rdma::settings::{Settings, VerbsConnect};
use crate::rdma::sizes::{AMPLE_LOCKED_BYTES, lockable_bytes};

pub fn describe(port: &Port) -> RdmaPort {
    let (device, limits) = (&port.device, &port.device.limits.orig_attr);
    let features = [
        (limits.max_srq > 0, "shared receive queue"),
        (device.has_atomics(), "atomics"),
        (limits.device_cap_flags & sys::DEVICE_XRC != 0, "XRC"),
        (device.has_on_demand_paging(VerbsConnect::Auto), "on-demand paging"),
    ];
    let rate = fs::read_to_string(device.entry.folder.join(format!("ports/{}/rate", port.number)));
    RdmaPort {
        name: port.name(),
        fabric: match port.attributes.link_layer {
            _ if port.may_be_iwarp() => "iWARP",
            sys::LINK_LAYER_ETHERNET => "RoCE",
            _ => "InfiniBand",
        },
        state: port.state(),
        rate: rate.ok().map(|rate| rate.trim().into()),
        mtu: 128 << port.attributes.active_mtu.min(sys::MTU_4096),
        numa_node: port.node,
        gids: port
            .gids
            .iter()
            .map(|gid| (gid.gid_index, gid.gid.0.into(), fabric_name(port.fabric_of(gid))))
            .collect(),
        features: features.into_iter().filter_map(|(present, name)| present.then_some(name)).collect(),
        problem: port.access.clone().err(),
    }
}

pub fn warnings(port: &Port, settings: &Settings) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(bytes) = lockable_bytes().filter(|&bytes| bytes < AMPLE_LOCKED_BYTES) {
        let kib = bytes >> 10;
        warnings.push(format!("only {kib} KiB can be locked, so longer messages are copied through a small pool; {RAISE_THE_LIMIT}"));
    }
    if !port.device.survives_fork() {
        warnings.push("this kernel does not keep pinned pages across fork, so messages are copied; use Linux 5.13 or later, or set RDMAV_FORK_SAFE=1".into());
    }
    if settings.cache_bytes == 0 || !settings.may_watch {
        warnings.push(
            "registrations are not cached, as WEFTLINE_VERBS_CACHE is 0 or WEFTLINE_PROGRESS is manual"
                .into(),
        );
    } else if let Err(why) = weftline_mem::registration::check_watchable() {
        warnings.push(format!("only regions stay registered: {why}; use Linux 5.11 or later (6.10 on Arm), and let the container call userfaultfd"));
    }
    warnings
}

pub fn explain_completion(port: &Port, completion: &sys::Completion) -> String {
    let guess = match completion.status {
        sys::WC_RETRY_EXC_ERR => {
            "the peer has ended, a cable or switch is down, or the two sides differ in GID, MTU or partition"
        }
        sys::WC_RNR_RETRY_EXC_ERR => "the peer has stopped receiving",
        sys::WC_REM_ACCESS_ERR => "the peer revoked the memory while it was being accessed",
        sys::WC_REM_INV_REQ_ERR | sys::WC_REM_OP_ERR => {
            "the peer has closed, or its adapter refuses this operation"
        }
        sys::WC_LOC_PROT_ERR => "a buffer was unmapped while it was in use",
        sys::WC_LOC_LEN_ERR => "the peer sent more than a packet holds, or the two sides differ in MTU",
        // Its errors come as the end of the connection.
        sys::WC_WR_FLUSH_ERR if port.may_be_iwarp() => {
            "the peer has ended, a port is down, or the peer revoked the memory while it was being accessed"
        }
        sys::WC_WR_FLUSH_ERR => "the queue pair had failed before, as when its port goes down",
        _ => "the adapter or its driver is at fault; see the kernel's log",
    };
    let status = port.device.status_text(completion.status);
    format!("{status} (vendor code {:#x}); likely {guess}", completion.vendor_err)
}
