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
            has_blind_cache: has_blind_cache(|name| std::env::var(name).ok()),
        }
    }

    /// With no other link to fall back on, the reason for a library's absence is the error to give.
    pub(super) fn wanted_for(&self, link: &str, library: &Wanted) -> Wanted {
        let is_alone = self.links.as_ref().is_some_and(|links| links.len() == 1) && self.allows_link(link);
        if is_alone && *library == Wanted::Guess { Wanted::Yes } else { library.clone() }
    }
}

/// By default libfabric patches the C library. So it misses a system call that is made directly, and the target of an `mremap`.
fn has_blind_cache(variable: impl Fn(&str) -> Option<String>) -> bool {
    variable("FI_MR_CACHE_MAX_COUNT").as_deref() != Some("0")
        && !matches!(variable("FI_MR_CACHE_MONITOR").as_deref(), Some("disabled" | "userfaultfd" | "kdreg2"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn libfabrics_cache_is_trusted_only_when_it_is_off_or_told_by_the_kernel() {
        for (name, value, is_blind) in [
            ("FI_PROVIDER", "cxi", true),
            ("FI_MR_CACHE_MAX_COUNT", "0", false),
            ("FI_MR_CACHE_MAX_COUNT", "1024", true),
            ("FI_MR_CACHE_MONITOR", "memhooks", true),
            ("FI_MR_CACHE_MONITOR", "kdreg2", false),
        ] {
            assert_eq!(
                super::has_blind_cache(|asked| (asked == name).then(|| value.into())),
                is_blind,
                "{name}={value}"
            );
        }
    }
}
