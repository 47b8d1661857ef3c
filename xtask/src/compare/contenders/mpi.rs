//! An MPI on one transport, and how to launch a job on it.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;

use super::bare::Bare;
use super::peers::Flavour;
use super::{MPICH_ON_WEFTLINE, OPEN_MPI_ON_WEFTLINE, Role, Setup};

/// An MPI and the variables that choose its transport.
pub struct Stack {
    pub name: String,
    pub role: Role,
    pub flavour: Flavour,
    variables: Vec<(String, String)>,
    /// Of `weftline run`.
    options: &'static [&'static str],
}

impl Stack {
    fn new(flavour: Flavour, name: String) -> Self {
        Self { name, role: Role::Peer, flavour, variables: Vec::new(), options: &[] }
    }

    fn with(mut self, variable: &str, value: &str) -> Self {
        self.variables.push((variable.into(), value.into()));
        self
    }

    /// `weftline run` chooses the other variables, as it would for a user.
    pub fn weftline(flavour: Flavour, link: &str, options: &'static [&'static str]) -> Self {
        let name = if flavour == Flavour::Mpich { MPICH_ON_WEFTLINE } else { OPEN_MPI_ON_WEFTLINE };
        Self { role: Role::Ours, options, ..Self::new(flavour, name.into()) }.with("WEFTLINE_LINKS", link)
    }

    pub fn provider(link: &str) -> Self {
        let name = "Open MPI + provider".into();
        Self { name, ..Self::weftline(Flavour::OpenMpi, link, &["--via", "libfabric"]) }
    }

    pub fn open_mpi(transport: &str, parameters: &[(&str, &str)]) -> Self {
        let stack = Self::new(Flavour::OpenMpi, format!("Open MPI + {transport}"));
        parameters.iter().fold(stack, |stack, (name, value)| stack.with(&format!("OMPI_MCA_{name}"), value))
    }

    pub fn open_mpi_ucx(transports: &str) -> Self {
        let parameters =
            [("pml", "ucx"), ("pml_ucx_tls", "any"), ("pml_ucx_devices", "any"), ("btl", "self")];
        Self::open_mpi("UCX", &parameters).with("UCX_TLS", transports)
    }

    pub fn open_mpi_bare(bare: Bare, programs: &Path) -> Self {
        let stack = Self::open_mpi_ucx("self").with("OMPI_MCA_osc", "sm,ucx");
        let stack = stack.with("LD_PRELOAD", &bare.library(programs).to_string_lossy());
        Self { name: format!("Open MPI + {}", bare.name()), role: Role::Baseline, ..stack }
    }

    pub fn open_mpi_ofi(provider: &str) -> Self {
        let parameters =
            [("pml", "cm"), ("mtl", "ofi"), ("btl", "self"), ("opal_common_ofi_provider_include", provider)];
        Self::open_mpi(&format!("libfabric {provider}"), &parameters).with("FI_PROVIDER", provider)
    }

    pub fn mpich_ofi(provider: &str) -> Self {
        Self::new(Flavour::Mpich, format!("MPICH + libfabric {provider}"))
            .with("MPIR_CVAR_CH4_NETMOD", "ofi")
            .with("MPIR_CVAR_NOLOCAL", "1")
            .with("FI_PROVIDER", provider)
    }

    pub fn mpich_ucx(transports: &str) -> Self {
        Self::new(Flavour::Mpich, "MPICH + UCX".into())
            .with("MPIR_CVAR_CH4_NETMOD", "ucx")
            .with("MPIR_CVAR_NOLOCAL", "1")
            .with("UCX_TLS", transports)
    }

    pub fn mpich_own_shm() -> Self {
        Self::new(Flavour::Mpich, "MPICH".into())
            .with("MPIR_CVAR_CH4_NETMOD", "ofi")
            .with("FI_PROVIDER", "tcp")
    }

    /// Its own shared memory too, beside UCX.
    pub fn mpich_default() -> Self {
        Self::new(Flavour::Mpich, "MPICH by default".into())
    }

    /// With two hosts, half of the ranks go on each. `folder` must last as long as the job.
    pub fn launcher(&self, setup: &Setup, ranks: usize, folder: &Path) -> Result<Command> {
        let (hosts, mpiexec) = (&setup.hosts, self.flavour.root().join("bin/mpiexec"));
        let mut command = hosts.command(0, &mpiexec);
        if self.role == Role::Ours {
            command = hosts.command(0, setup.programs.join("weftline"));
            command.arg("run").args(self.options).arg("--").arg(mpiexec);
        }
        // The ranks pin themselves, to the same cores as every other contender.
        command.args(match self.flavour {
            Flavour::OpenMpi => ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
            Flavour::Mpich => ["-localhost", hosts.address(0), "-bind-to", "none"],
        });
        if hosts.are_two() {
            let shell = hosts.remote_shell(folder)?;
            let slots = format!("{1}:{0},{2}:{0}", ranks / 2, hosts.address(0), hosts.address(1));
            match self.flavour {
                Flavour::OpenMpi => {
                    command.args(["--prtemca", "prte_if_include", hosts.interface(), "--host", &slots]);
                    command.args(["--prtemca", "plm_ssh_agent"]).arg(shell)
                }
                Flavour::Mpich => {
                    command.args(["-hosts", &slots, "-launcher", "rsh", "-launcher-exec"]).arg(shell)
                }
            };
        } else if self.flavour == Flavour::Mpich {
            command.args(["-hosts", hosts.address(0)]);
        }
        command.args(["-n", &ranks.to_string()]).envs(self.variables.iter().cloned()).stdout(Stdio::null());
        Ok(command)
    }
}
