//! The libraries that a job can be put on Weftline through, and the settings that do it.
//!
//! One set serves every MPI, since each ignores the others' variables, and since `srun` or a script
//! does not tell us which one will run.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

pub type Environment = BTreeMap<OsString, OsString>;

pub const PRELOAD: &str = "LD_PRELOAD";
pub const NETMOD: &str = "MPIR_CVAR_CH4_NETMOD";

/// With these forced, an MPI that cannot use our library stops instead of choosing something else.
const FOR_UCX: &[(&str, &str)] = &[
    ("OMPI_MCA_pml", "ucx"),
    // Or it takes UCX only on the adapters that it knows.
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
    // `sm` serves the windows that are shared memory by definition.
    ("OMPI_MCA_osc", "sm,ucx"),
    (NETMOD, "ucx"),
];
const FOR_LIBFABRIC: &[(&str, &str)] = &[
    ("OMPI_MCA_pml", "cm"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_opal_common_ofi_provider_include", "weftline"),
    ("OMPI_MCA_osc", "sm,rdma"),
    ("OMPI_MCA_btl", "self,ofi"),
    ("OMPI_MCA_osc_rdma_btls", "ofi"),
    // Or Open MPI 4 aborts on an accumulate that is neither a sum nor a swap.
    ("OMPI_MCA_osc_rdma_acc_use_amo", "0"),
    (NETMOD, "ofi"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Library {
    /// UCX's interface, in a library that is preloaded
    Ucx,
    /// The libfabric provider
    Libfabric,
    /// NCCL or RCCL, through the network plug-in.
    #[value(skip)]
    Nccl,
}

impl Library {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ucx => "UCX's interface",
            Self::Libfabric => "the libfabric provider",
            Self::Nccl => "the NCCL plug-in",
        }
    }

    /// What it loads.
    pub fn file(self) -> &'static str {
        match self {
            Self::Ucx => "libweftline_ucp.so",
            Self::Libfabric => "libweftline_fi.so",
            Self::Nccl => "libnccl-net-weftline.so",
        }
    }

    /// Where that is, under an install's library folder.
    pub fn subfolder(self) -> &'static str {
        match self {
            Self::Ucx => "weftline",
            Self::Libfabric => "libfabric",
            Self::Nccl => "",
        }
    }

    /// The loader of the file, and the characters at which it splits a list of paths.
    pub fn loader(self) -> (&'static str, &'static [char]) {
        match self {
            Self::Ucx => ("the dynamic loader", &[':', ' ']),
            Self::Libfabric => ("libfabric", &[':']),
            Self::Nccl => ("NCCL", &[',']),
        }
    }

    /// Of the variables that every rank needs.
    pub fn prefix(self) -> &'static str {
        if self == Self::Nccl { "NCCL_" } else { "FI_" }
    }

    /// Why a job that ended well might never have loaded the file.
    pub fn likely_bypass(self) -> &'static str {
        match self {
            Self::Ucx => "its MPI does not load libucp.so.0 or libfabric",
            Self::Libfabric => "its MPI was built without libfabric",
            Self::Nccl => {
                "it made no NCCL communicator, or it changed NCCL_NET and NCCL chose another network"
            }
        }
    }

    /// What makes a program that has this interface find the file, which `dir` holds.
    pub fn loading(self, environment: &Environment, dir: &Path) -> Environment {
        let file = dir.join(self.file()).into_os_string();
        let after_own = |name: &str, ours: &OsStr| {
            let own = environment.get(OsStr::new(name)).filter(|own| !own.is_empty());
            (name.into(), own.map_or(ours.into(), |own| [own, ours].join(OsStr::new(":"))))
        };
        Environment::from(match self {
            // AddressSanitizer ends a program in which any library comes before its own.
            Self::Ucx => {
                [after_own(PRELOAD, &file), after_own("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref())]
            }
            Self::Libfabric => {
                [("FI_PROVIDER".into(), "weftline".into()), ("FI_PROVIDER_PATH".into(), dir.into())]
            }
            // With the network named, an NCCL that cannot use the plug-in stops instead of falling back. The plug-in is
            // a path, because our folder in LD_LIBRARY_PATH could change the job's other libraries.
            Self::Nccl => [("NCCL_NET".into(), "Weftline".into()), ("NCCL_NET_PLUGIN".into(), file)],
        })
    }

    /// That, and what makes each MPI choose it.
    pub fn settings(self, environment: &Environment, dir: &Path) -> Environment {
        // Each has one setting of the user's that is another way to Weftline, and so is kept. Open MPI 4 can serve
        // windows by messages, and NCCL 2.20 takes only a name.
        let (forced, (kept_name, kept_value)) = match self {
            Self::Ucx => (FOR_UCX, ("OMPI_MCA_osc", "sm,pt2pt")),
            Self::Libfabric => (FOR_LIBFABRIC, ("OMPI_MCA_osc", "sm,pt2pt")),
            Self::Nccl => (&[][..], ("NCCL_NET_PLUGIN", "weftline")),
        };
        let mut settings = self.loading(environment, dir);
        settings.extend(forced.iter().map(|&(name, value)| (name.into(), value.into())));
        // A batch job started with `--export=NONE` passes that choice on to `srun`.
        settings.insert("SLURM_EXPORT_ENV".into(), "ALL".into());
        if environment.get(OsStr::new(kept_name)).is_some_and(|value| value == kept_value) {
            settings.insert(kept_name.into(), kept_value.into());
        }
        settings
    }

    /// Settings that spare a job time, and that the user may override.
    pub fn defaults(self) -> &'static [(&'static str, &'static str)] {
        // Nothing would use the other BTLs, and they are slow to start.
        if self == Self::Ucx { &[("OMPI_MCA_btl", "self")] } else { &[] }
    }
}
