//! Each link, kind of memory and optional part, with the check that says whether it can be used.

use serde::Serialize;
use weftline::config::LINKS;
use weftline::device::Vendor;
use weftline::{Config, CrossCopy, Endpoint, Wanted};
use weftline_link::LinkId;
use weftline_probe::{Library, LibrarySpec, Unavailable};

/// A few words on what was found, or why it cannot be used.
pub type Finding = Result<String, Unavailable>;

#[derive(Serialize)]
pub struct Part {
    pub name: String,
    /// `available`, `absent` or `switched off`.
    pub state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
    #[serde(skip)]
    required: bool,
}

impl Part {
    fn new(name: &str, finding: Finding) -> Self {
        let (state, detail, reason, remedy) = match finding {
            Ok(detail) => ("available", Some(detail), None, None),
            Err(why) => (
                if why.switched_off { "switched off" } else { "absent" },
                None,
                Some(why.reason),
                Some(why.remedy),
            ),
        };
        Self { name: name.escape_debug().to_string(), state, detail, reason, remedy, required: false }
    }

    fn optional(name: &'static str, wanted: &Wanted, finding: Finding) -> Self {
        Self { required: wanted.is_required(), ..Self::new(name, finding) }
    }

    pub fn is_required_but_absent(&self) -> bool {
        self.required && self.reason.is_some()
    }

    /// The detail, or the reason with the remedy on a second line.
    pub fn explanation(&self) -> String {
        let remedy = self.remedy.as_ref().map(|remedy| format!("remedy: {remedy}"));
        [self.detail.clone(), self.reason.clone(), remedy]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("\n")
    }
}

pub fn links(config: &Config) -> Vec<Part> {
    let built_in = LINKS.iter().map(|name| Part::new(name, link(name, config)));
    let plugins = config.plugins().into_iter();
    let loadable = plugins
        .map(|plugin| Part::new(&plugin.name, allowed(&plugin.name, config).and_then(|()| plugin.check())));
    built_in.chain(loadable).collect()
}

fn allowed(link: &str, config: &Config) -> Result<(), Unavailable> {
    config.allows_link(link).then_some(()).ok_or_else(|| {
        Unavailable::switched_off("WEFTLINE_LINKS leaves it out", "add it to WEFTLINE_LINKS, or unset that")
    })
}

/// Reads an option that names one link.
pub fn link_name(text: &str) -> Result<String, String> {
    let names = Config::from_env().map_err(|error| error.to_string())?.link_names();
    let found = names.iter().find(|name| name.eq_ignore_ascii_case(text));
    found.cloned().ok_or_else(|| format!("possible values: {}", names.join(", ")))
}

pub fn link(name: &str, config: &Config) -> Finding {
    allowed(name, config)?;
    if let Some(plugin) = config.plugins().iter().find(|plugin| plugin.name == name) {
        return plugin.check();
    }
    let detail = match name {
        "shm" => "between processes on this host".into(),
        "verbs" => return rdma(LinkId::VERBS, config),
        "nd" => return rdma(LinkId::ND, config),
        "ofi" => return ofi(config),
        _ => over_interfaces(config)?,
    };
    // Only this link is on trial, so another part that is required and absent must not fail it.
    let mut alone = config.clone();
    alone.links = Some(vec![name.into()]);
    for wanted in [&mut alone.verbs, &mut alone.rdmacm, &mut alone.cuda, &mut alone.hip, &mut alone.gdrcopy] {
        *wanted = Wanted::No;
    }
    alone.stats = false;
    match Endpoint::with_config(alone) {
        Ok(_) => Ok(detail),
        Err(error) => Err(Unavailable::absent(error.to_string(), "check the settings and limits")),
    }
}

fn rdma(link: LinkId, config: &Config) -> Finding {
    link.check_system()?;
    config.rdma_report().usable.map(|()| "over RDMA".into())
}

fn ofi(config: &Config) -> Finding {
    let report = config.fabric_report()?;
    let gpus = if report.reaches_gpus { ", with GPU memory" } else { "" };
    Ok(format!("over libfabric's {} on {}{gpus}", report.provider, report.domains.join(", ")))
}

fn over_interfaces(config: &Config) -> Finding {
    let all = weftline_probe::interfaces().map_err(|error| {
        Unavailable::absent(format!("cannot list the interfaces: {error}"), "allow netlink sockets")
    })?;
    let allowed =
        weftline_probe::choose_interfaces(&config.interfaces, &all).into_iter().map(|(_, found)| found);
    let usable = allowed.filter(|found| found.up && !found.addresses.is_empty());
    match usable.map(|found| found.name).collect::<Vec<_>>().join(", ") {
        names if !names.is_empty() => Ok(format!("over {names}")),
        _ if config.interfaces.is_empty() => Err(Unavailable::absent(
            "no interface is up with an address",
            "bring one up, as with `ip link set lo up`",
        )),
        _ => Err(Unavailable::absent(
            "no interface in WEFTLINE_INTERFACES is up with an address",
            "correct or unset it",
        )),
    }
}

pub fn memory(config: &Config) -> Vec<Part> {
    let host =
        Part::new("host", Ok("any memory of the process, or memory that an endpoint allocates".into()));
    let gpu = |vendor: Vendor| {
        let drivers = config.gpu_drivers();
        let small = match (vendor, drivers.check_gdrcopy()) {
            (Vendor::Cuda, Ok(())) => "by GDRCopy".into(),
            (Vendor::Cuda, Err(why)) => {
                format!("by the driver's copy, as there is no GDRCopy ({})", why.reason)
            }
            _ => "by the driver's copy".to_owned(),
        };
        Part::new(
            vendor.name(),
            drivers.describe(vendor).map(|gpus| format!("{gpus}\nsmall messages go {small}")),
        )
    };
    [host].into_iter().chain(Vendor::ALL.map(gpu)).collect()
}

pub fn optional(config: &Config) -> Vec<Part> {
    let drivers = config.gpu_drivers();
    let library = |name, wanted, variable, names, remedy| {
        let opened = Library::open(&LibrarySpec { variable, names, remedy }, wanted);
        Part::optional(name, wanted, opened.map(|library| library.path().display().to_string()))
    };
    vec![
        Part::optional("verbs", &config.verbs, rdma(LinkId::VERBS, config)),
        library("rdmacm", &config.rdmacm, "WEFTLINE_RDMACM", &["librdmacm.so.1"], "install rdma-core"),
        Part::optional("libfabric", &config.libfabric, ofi(config)),
        Part::optional("cuda", &config.cuda, drivers.library(Vendor::Cuda)),
        Part::optional("hip", &config.hip, drivers.library(Vendor::Hip)),
        Part::optional(
            "gdrcopy",
            &config.gdrcopy,
            drivers.check_gdrcopy().map(|()| "for small messages in CUDA memory".into()),
        ),
    ]
}

pub fn cross_copy(config: &Config) -> Part {
    let finding = if config.cross_copy == CrossCopy::Never {
        Err(Unavailable::switched_off("WEFTLINE_CROSS_COPY=never", "unset WEFTLINE_CROSS_COPY"))
    } else {
        let call = if weftline_sys::IS_LINUX { "process_vm_readv" } else { "ReadProcessMemory" };
        weftline_probe::cross_copy().map(|()| format!("{call} is allowed")).map_err(|mut why| {
            why.reason += "; large messages go through shared buffers instead";
            why
        })
    };
    Part::new("cross-process copy", finding)
}
