//! The attributes of a path's queue pairs, from its route, both devices' limits and the settings.

use std::io;
use std::time::Duration;

use crate::rdma::path::Path;
use crate::rdma::rail::Rail;
use crate::rdma::settings::Settings;
use crate::rdma::verbs::ib::sys;
use crate::rdma::verbs::pairs::{REMOTE_ACCESS, Way};

/// A device waits 4.096 µs times two to this power, which is at least `timeout`. Zero would be for ever.
fn timeout_code(timeout: Duration) -> u8 {
    timeout.as_nanos().div_ceil(4096).next_power_of_two().ilog2().clamp(1, 31) as u8
}

impl Way {
    pub fn of(path: &mut Path, rail: &Rail, settings: &Settings) -> io::Result<Self> {
        let Self(mut attributes) = Self::between(&rail.port, &path.route.own, &path.route.yours);
        let has_atomics = rail.port.device.has_atomics();
        (attributes.ah_attr.sl, attributes.ah_attr.traffic_class) =
            (path.connection.service_level.unwrap_or(0), settings.traffic_class);
        Ok(Self(sys::QpAttr {
            qp_access_flags: REMOTE_ACCESS | if has_atomics { sys::ACCESS_REMOTE_ATOMIC } else { 0 },
            max_dest_rd_atomic: rail.sizes.reads_served,
            max_rd_atomic: rail.sizes.reads_issued.min(path.peer.reads).max(1),
            timeout: timeout_code(settings.ack_timeout),
            ..attributes
        }))
    }
}
