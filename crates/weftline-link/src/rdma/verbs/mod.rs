//! The `verbs` link's own part: InfiniBand, RoCE and iWARP, through libibverbs. Only `ib` calls C.

mod connection;
#[cfg(test)]
pub mod double;
mod gpu;
pub mod ib;
pub mod pairs;
mod report;
mod survey;
mod windows;

use std::path::PathBuf;
use std::sync::Arc;

use weftline_probe::Unavailable;

pub use self::connection::{Connection, Connections};
pub use self::gpu::{GpuPins, register as register_gpu_memory};
use self::ib::CmChannel;
pub use self::ib::{
    CompletionQueue, Device, QueuePair, RawPair, RawQueue, Registration, SharedQueue, Window, sys,
};
pub use self::report::{describe, explain_completion, warnings};
use self::survey::Libraries;
pub use self::survey::Port;
pub use self::windows::Binder;
use super::Settings;
use crate::Watched;

pub const RAISE_THE_LIMIT: &str = "raise the locked-memory limit: `ulimit -l unlimited`, memlock in \
    /etc/security/limits.conf, LimitMEMLOCK=infinity in a systemd unit, or `docker run --ulimit memlock=-1`";
pub const CHECK_THE_PORTS: &str = "check the ports with `ibv_devinfo -v`, and the WEFTLINE_VERBS_* settings";

pub type WatchedDevice = Watched<Arc<Device>>;

/// What a link has of the libraries.
pub struct System {
    /// The folder in sysfs of the first GPU whose memory has come here. Ports are then near or far from that.
    gpu: Option<PathBuf>,
    pub cm_channel: Option<Watched<Arc<CmChannel>>>,
    pub libraries: Libraries,
}

impl System {
    pub fn load(settings: &Settings) -> Result<Self, Unavailable> {
        Ok(Self { gpu: None, cm_channel: None, libraries: Libraries::load(settings)? })
    }

    /// Opens the devices that the settings allow, except those that are `open` already.
    pub fn open_devices(
        &self,
        settings: &Settings,
        open: &[String],
    ) -> Result<Vec<Arc<Device>>, Unavailable> {
        self.libraries.open_devices(settings, open)
    }

    pub fn ports<'a>(
        &self,
        settings: &Settings,
        devices: impl Iterator<Item = (usize, &'a Arc<Device>)>,
    ) -> Vec<Port> {
        survey::ports(&self.libraries, settings, self.gpu.as_deref(), devices)
    }

    pub fn forget_removed_devices(&self) {
        self.cm_channel.iter().for_each(|channel| channel.forget_removed_devices());
    }
}
