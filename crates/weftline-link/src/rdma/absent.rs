//! What stands for the RDMA link in a build without it.

mod description;
mod settings;

use weftline_probe::Unavailable;

pub use self::description::{RdmaPort, RdmaReport};
pub use self::settings::{GpuDirect, OnDemand, ServiceLevel, Settings, VerbsConnect};
use crate::{Driver, Head, PathId, Poller, Span};

/// No value has this type.
pub(crate) type RdmaDriver = dyn Absent;

pub(crate) trait Absent: Driver {}

impl RdmaDriver {
    pub fn has_paths(&self) -> bool {
        false
    }

    pub fn send_brief(&mut self, _: PathId, _: (Head<'_>, Span<'_>), _: Option<&mut Vec<u64>>) -> bool {
        false
    }

    pub fn await_brief(&mut self, _: u32) -> bool {
        false
    }

    pub fn take_brief<T>(&mut self, _: impl FnOnce(PathId, Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        None
    }
}

fn absence() -> Unavailable {
    Unavailable::switched_off("this build has no RDMA link", "build with the Cargo feature `verbs`")
}

pub(crate) fn open(_: Poller, _: &Settings) -> Result<(Box<RdmaDriver>, u8), Unavailable> {
    Err(absence())
}

/// Says that the link was left out.
pub fn report(_: &Settings) -> RdmaReport {
    RdmaReport { usable: Err(absence()), ports: Vec::new(), warnings: Vec::new() }
}
