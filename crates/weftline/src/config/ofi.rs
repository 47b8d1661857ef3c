//! What the settings of the ofi link become.

use weftline_link::ofi::{self, FabricReport, Settings};
use weftline_probe::Unavailable;

use super::{Config, Progress, Wanted};

impl Config {
    /// What the `ofi` link of an endpoint with these settings would run on.
    ///
    /// # Errors
    /// Why it would have none.
    pub fn fabric_report(&self) -> Result<FabricReport, Unavailable> {
        ofi::report(&self.ofi_settings())
    }

    pub(crate) fn ofi_settings(&self) -> Settings {
        Settings {
            libfabric: self.wanted_for("ofi", &self.libfabric),
            provider: self.libfabric_provider.clone(),
            domains: self.libfabric_domains.clone(),
            expects_gpus: self.cuda.is_required() || self.hip.is_required(),
            cache_bytes: self.verbs_cache,
            may_watch: self.progress != Progress::Manual,
        }
    }

    /// With no other link to fall back on, the reason for a library's absence is the error to give.
    pub(super) fn wanted_for(&self, link: &str, library: &Wanted) -> Wanted {
        let is_alone = self.links.as_ref().is_some_and(|links| links.len() == 1) && self.allows_link(link);
        if is_alone && *library == Wanted::Guess { Wanted::Yes } else { library.clone() }
    }
}
