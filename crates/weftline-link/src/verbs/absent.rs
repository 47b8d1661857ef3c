//! What stands for the `verbs` link in a build without it.

mod description;
mod settings;

use weftline_probe::Unavailable;

pub use self::description::{RdmaPort, RdmaReport};
pub use self::settings::{GpuDirect, OnDemand, ServiceLevel, Settings, VerbsConnect};
use crate::{Driver, Poller};

pub(crate) type VerbsDriver = dyn Driver;

fn absence() -> Unavailable {
    Unavailable::switched_off("this build has no verbs link", "build with the Cargo feature `verbs`")
}

pub(crate) fn open(_: Poller, _: &Settings) -> Result<(Box<VerbsDriver>, u8), Unavailable> {
    Err(absence())
}

/// Says that the link was left out.
pub fn report(_: &Settings) -> RdmaReport {
    RdmaReport { usable: Err(absence()), ports: Vec::new(), warnings: Vec::new() }
}
