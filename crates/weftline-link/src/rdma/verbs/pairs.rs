//! Takes a queue pair through its states, when the addresses were exchanged out of band.

use std::io;

use super::ib::{QueuePair, sys};
use super::survey::Port;
use crate::rdma::route::same_subnet;
use crate::rdma::wire::{PairEnd, PortAddress, fabric};

pub const REMOTE_ACCESS: u32 = sys::ACCESS_REMOTE_READ | sys::ACCESS_REMOTE_WRITE;
pub const RETRIES: u8 = 7;
/// This value means no limit. Credits should leave it unused.
pub const NOT_READY_RETRIES: u8 = 7;
/// 0.64 ms.
const NOT_READY_DELAY: u8 = 12;
const HOP_LIMIT: u8 = 64;

/// The attributes that a route gives its queue pairs.
pub struct Way(pub sys::QpAttr);

impl Way {
    /// For a pair that sends no packet. An address of rdmacm's may not be a GID, and then any will do.
    pub fn to_itself(port: &Port, own: &PortAddress) -> Self {
        let gid = port.gids.iter().rfind(|gid| gid.gid.0 == own.address).or(port.gids.first());
        let own = gid.map_or(*own, |gid| PortAddress {
            address: gid.gid.0,
            gid_index: gid.gid_index as u8,
            ..*own
        });
        Self::between(port, &own, &own)
    }

    pub fn between(port: &Port, own: &PortAddress, theirs: &PortAddress) -> Self {
        let mut address = sys::AhAttr { dlid: theirs.lid.get(), port_num: port.number, ..Default::default() };
        if own.fabric != fabric::INFINIBAND
            || own.needs_routing | theirs.needs_routing != 0
            || !same_subnet(own, theirs)
        {
            (address.is_global, address.dgid, address.sgid_index, address.hop_limit) =
                (1, sys::Gid(theirs.address), own.gid_index, HOP_LIMIT);
        }
        Self(sys::QpAttr {
            pkey_index: own.partition_index.get(),
            port_num: port.number,
            ah_attr: address,
            path_mtu: u32::from(own.mtu.min(theirs.mtu)).clamp(sys::MTU_256, sys::MTU_4096),
            min_rnr_timer: NOT_READY_DELAY,
            retry_cnt: RETRIES,
            rnr_retry: NOT_READY_RETRIES,
            ..Default::default()
        })
    }

    /// Makes a new pair of the type `kind` ready. Each type takes its own part of the attributes.
    pub fn connect(&self, pair: &QueuePair, kind: u32, own: PairEnd, theirs: PairEnd) -> io::Result<()> {
        let (sends, receives) = (kind != sys::QPT_XRC_RECV, kind != sys::QPT_XRC_SEND);
        let only = |applies, mask| if applies { mask } else { 0 };
        let attributes = sys::QpAttr {
            dest_qp_num: theirs.number.get(),
            rq_psn: theirs.first_packet.get(),
            sq_psn: own.first_packet.get(),
            ..self.0
        };
        let enter =
            |qp_state, mask| pair.modify(sys::QpAttr { qp_state, ..attributes }, sys::QP_STATE | mask);
        enter(sys::QPS_INIT, sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_ACCESS_FLAGS)?;
        let serving = only(receives, sys::QP_MAX_DEST_RD_ATOMIC | sys::QP_MIN_RNR_TIMER);
        enter(sys::QPS_RTR, sys::QP_AV | sys::QP_PATH_MTU | sys::QP_DEST_QPN | sys::QP_RQ_PSN | serving)?;
        let issuing = only(sends, sys::QP_RETRY_CNT | sys::QP_RNR_RETRY | sys::QP_MAX_QP_RD_ATOMIC);
        enter(sys::QPS_RTS, sys::QP_TIMEOUT | sys::QP_SQ_PSN | issuing)
    }
}
