//! Chooses a provider and its devices, and says why when there is none.

use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Once;

use weftline_probe::{Unavailable, Wanted};

use super::fi::{Libfabric, Offer};

const MAX_RAILS: usize = 4;
/// Those that reach no other host, or want settings of their own. They are used only by name.
const UNSUITED: [&str; 5] = ["shm", "sm2", "lnx", "sockets", "ofi_mrail"];

/// The link's settings.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Where `libfabric` comes from.
    pub libfabric: Wanted,
    /// The one provider that may be used, as `fi_info -p` names it, or `efa-direct`.
    pub provider: Option<String>,
    /// The domains that may be used. Empty allows all.
    pub domains: Vec<String>,
    /// Whether to ask for a provider that reaches GPU memory, even if this host shows no GPU.
    pub expects_gpus: bool,
    /// The most user memory that stays registered between transfers, for each domain.
    pub cache_bytes: usize,
    /// Whether that cache may start a thread to watch the address space.
    pub may_watch: bool,
    /// libfabric's own cache of registrations may be on, and hear only of pages that go through the C library.
    pub has_blind_cache: bool,
}

impl Settings {
    pub(crate) fn is_required(&self) -> bool {
        self.libfabric.is_required() || (self.provider.is_some() && self.libfabric != Wanted::No)
    }
}

/// What the link would run on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FabricReport {
    /// The provider, as `WEFTLINE_LIBFABRIC_PROVIDER` names it.
    pub provider: String,
    /// Its domains, nearest first.
    pub domains: Vec<String>,
    /// The speed of the first in bits a second, if the provider says.
    pub bits_per_second: Option<u64>,
    /// Whether it reaches GPU memory.
    pub reaches_gpus: bool,
}

/// Looks for a provider as a link with these settings would.
pub fn report(settings: &Settings) -> Result<FabricReport, Unavailable> {
    let offers = offers(settings)?;
    let mut domains = Vec::from_iter(offers.iter().map(Offer::domain));
    domains.dedup();
    let first = &offers[0];
    Ok(FabricReport {
        provider: first.label(),
        domains,
        bits_per_second: first.speed(),
        reaches_gpus: first.reaches_gpus(),
    })
}

/// The provider and the name of a device in `sysfs` that no link of our own can drive.
fn foreign_device(sysfs: &Path) -> Option<(&'static str, String)> {
    let devices = |class: &str| fs::read_dir(sysfs.join("class").join(class)).into_iter().flatten().flatten();
    let is_efa = |device: &fs::DirEntry| {
        fs::read_link(device.path().join("device/driver")).is_ok_and(|driver| driver.ends_with("efa"))
    };
    let found = devices("infiniband").find(is_efa).map(|device| ("efa", device));
    let (provider, device) = found.or_else(|| devices("cxi").next().map(|device| ("cxi", device)))?;
    Some((provider, device.file_name().to_string_lossy().into()))
}

/// Whether long messages may be read. It tells once of a reason that the user can mend.
pub(super) fn reads(offer: &Offer, settings: &Settings) -> bool {
    static WARNED: Once = Once::new();
    let may_be_stale = settings.has_blind_cache && offer.caches_registrations();
    if may_be_stale {
        WARNED.call_once(|| {
            weftline_trace::log_later!(
                WARN,
                "{} copies long messages, since libfabric's cache can hand out stale pages: set FI_MR_CACHE_MAX_COUNT=0",
                offer.label()
            )
        });
    }
    offer.survives_reads() && !may_be_stale
}

/// Tells of hardware that goes unused, once.
pub(crate) fn report_absence(why: &Unavailable) {
    static WARNED: Once = Once::new();
    match foreign_device(Path::new("/sys")).filter(|_| !why.switched_off) {
        Some((_, device)) => WARNED.call_once(|| {
            weftline_trace::log_later!(WARN, "{device} goes unused, and traffic takes tcp: {why}")
        }),
        None => weftline_trace::log_later!(DEBUG, "no ofi link: {why}"),
    }
}

/// One provider's offers, of which there is at least one. The nearest come first.
pub(super) fn offers(settings: &Settings) -> Result<Vec<Offer>, Unavailable> {
    Unavailable::unless_linux()?;
    let hardware = foreign_device(Path::new("/sys"));
    // Loading libfabric takes long, and some of its providers install signal handlers.
    if hardware.is_none() && settings.libfabric == Wanted::Guess && !settings.is_required() {
        return Err(Unavailable::absent(
            "no EFA or Slingshot device",
            "name another provider in WEFTLINE_LIBFABRIC_PROVIDER",
        ));
    }
    let named = settings.provider.as_deref();
    let wanted =
        named.or(hardware.map(|(provider, _)| provider)).map(|name| name.trim_end_matches("-direct"));
    let fits = |offer: &Offer| {
        let label = offer.label();
        let core = label.split(';').next().unwrap_or_default();
        core != "weftline"
            && named.map_or(!UNSUITED.contains(&core), |name| !name.starts_with("efa") || name == label)
            && (settings.domains.is_empty() || settings.domains.contains(&offer.domain()))
    };
    let libfabric = Libfabric::load(&settings.libfabric)?;
    let has_gpus =
        settings.expects_gpus || ["/dev/nvidiactl", "/dev/kfd"].iter().any(|node| Path::new(node).exists());
    let ask = |gpus| {
        Some(Vec::from_iter(libfabric.offers(wanted, gpus).into_iter().filter(fits)))
            .filter(|offers| !offers.is_empty())
    };
    let mut offers = has_gpus.then(|| ask(true)).flatten().or_else(|| ask(false)).ok_or_else(|| {
        let provider = wanted.map_or("provider other than ours".into(), |name| format!("provider {name:?}"));
        Unavailable::absent(
            format!("libfabric has no {provider} with reliable datagrams and remote reads here"),
            "check `fi_info -t FI_EP_RDM -c FI_RMA`, FI_PROVIDER and the WEFTLINE_LIBFABRIC_* settings",
        )
    })?;
    let label = offers[0].label();
    offers.retain(|offer| offer.label() == label);
    let node = weftline_probe::own_numa_node();
    offers.sort_by_cached_key(|offer| {
        (offer.numa_node().is_some_and(|it| Some(it) != node), !offer.ip().is_none_or(|ip| ip.is_ipv4()))
    });
    // A provider lists a device again for each variant of its protocol, best first.
    let mut seen = hashbrown::HashSet::new();
    offers.retain(|offer| seen.insert((offer.domain(), offer.ip())));
    Ok(offers)
}

/// How many of `offers` a path's number chooses among.
pub(super) fn rails(offers: &[Offer]) -> usize {
    offers.iter().filter(|offer| offer.numa_node() == offers[0].numa_node()).count().min(MAX_RAILS)
}

/// The offer for a path: the one at the address that its socket has, or else the one with its number.
pub(super) fn for_path(offers: &[Offer], socket: Option<IpAddr>, rail: u8) -> usize {
    let at_socket = offers.iter().position(|offer| offer.ip().is_some() && offer.ip() == socket);
    at_socket.unwrap_or(usize::from(rail) % rails(offers))
}

#[test]
fn only_devices_that_verbs_cannot_drive_call_for_libfabric() {
    let sysfs = tempfile::tempdir().unwrap();
    let add = |device: &str, driver: &str| {
        let folder = sysfs.path().join("class").join(device).join("device");
        fs::create_dir_all(&folder).unwrap();
        std::os::unix::fs::symlink(format!("../../bus/pci/drivers/{driver}"), folder.join("driver")).unwrap();
        foreign_device(sysfs.path())
    };
    assert_eq!(add("infiniband/mlx5_0", "mlx5_core"), None);
    assert_eq!(add("cxi/cxi0", "cxi_ss1"), Some(("cxi", "cxi0".into())));
    assert_eq!(add("infiniband/rdmap0s6", "efa"), Some(("efa", "rdmap0s6".into())));
}
