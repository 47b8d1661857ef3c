//! Recognises a job's launcher, and asks its MPI what it was built with.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub fn is_launcher(word: &str) -> bool {
    let name = word.rsplit('/').next().unwrap_or(word);
    // Distributions add a suffix, as in `mpirun.openmpi` and `mpiexec.hydra`.
    let names = ["mpirun", "mpiexec", "orterun", "prterun", "oshrun", "shmemrun", "srun"];
    names.contains(&name.split('.').next().unwrap_or(name))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Launcher {
    OpenMpi,
    /// MPICH's, with the network modules that it has.
    Hydra {
        has_ucx: bool,
        has_libfabric: bool,
    },
    /// A script or `srun`, which may start any MPI.
    #[default]
    Unknown,
}

/// What an installed Open MPI says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OpenMpi {
    pub has_ucx: bool,
    /// The variables that its files or the environment have it forward: by `mca_base_env_list`, with its delimiter,
    /// and by `-x`.
    pub list: String,
    pub delimiter: String,
    pub flagged: String,
}

#[derive(Clone, Debug, Default)]
pub struct Mpi {
    pub launcher: Launcher,
    /// The launcher's, or if that is unknown, the one on the `PATH`.
    pub open_mpi: Option<OpenMpi>,
}

impl Mpi {
    pub fn of(command: &[OsString]) -> Self {
        let program = command.iter().find(|word| word.to_str().is_some_and(is_launcher));
        let launcher =
            program.map_or(Launcher::Unknown, |program| Launcher::of(&output(program, &["--version"])));
        let info = match (launcher, program) {
            (Launcher::Hydra { .. }, _) => return Self { launcher, open_mpi: None },
            (Launcher::OpenMpi, Some(program)) => beside(program.as_ref(), "ompi_info"),
            _ => "ompi_info".into(),
        };
        let options = ["--parsable", "--internal", "--all"];
        Self { launcher, open_mpi: OpenMpi::of(&output(info.as_ref(), &options)) }
    }
}

/// A program in the folder that really holds another.
fn beside(program: &Path, name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = if program.components().count() > 1 {
        vec![PathBuf::new()]
    } else {
        std::env::split_paths(&path).collect()
    };
    let real = folders.iter().find_map(|folder| folder.join(program).canonicalize().ok());
    real.map(|real| real.with_file_name(name)).filter(|found| found.exists()).unwrap_or(name.into())
}

/// Empty if the program does not run.
fn output(program: &OsStr, options: &[&str]) -> String {
    let output = Command::new(program).args(options).stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}

impl Launcher {
    /// Hydra prints the options with which its MPICH was configured. The default device has libfabric.
    fn of(version: &str) -> Self {
        if ["Open MPI", "OpenRTE", "PRRTE"].iter().any(|name| version.contains(name)) {
            return Self::OpenMpi;
        } else if !version.contains("HYDRA") {
            return Self::Unknown;
        }
        let device =
            version.split("--with-device=").nth(1).and_then(|rest| rest.split(['\'', ' ', '\n']).next());
        let modules = match device {
            None | Some("ch4") => "ofi",
            Some(device) => device.strip_prefix("ch4:").unwrap_or_default(),
        };
        Self::Hydra { has_ucx: modules.contains("ucx"), has_libfabric: modules.contains("ofi") }
    }
}

impl OpenMpi {
    fn of(info: &str) -> Option<Self> {
        let value = |name: &str| {
            let start = format!("mca:mca:base:param:mca_base_env_list{name}:value:");
            // A value that has a colon is quoted.
            let value = info.lines().find_map(|line| line.strip_prefix(&start))?;
            Some(
                value.strip_prefix('"').and_then(|value| value.strip_suffix('"')).unwrap_or(value).to_owned(),
            )
        };
        Some(Self {
            has_ucx: info.contains("mca:pml:ucx:"),
            list: value("")?,
            delimiter: value("_delimiter")?,
            flagged: value("_internal").unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hydra_tells_its_network_modules() {
        for (device, has_ucx, has_libfabric) in [
            ("ch4:ucx", true, false),
            ("ch3:nemesis", false, false),
            ("ch4:ucx,ofi", true, true),
            ("ch4", false, true),
        ] {
            let version =
                format!("HYDRA build details:\n Configure options: '--with-device={device}' '--with-ofi'");
            assert_eq!(Launcher::of(&version), Launcher::Hydra { has_ucx, has_libfabric }, "{device}");
        }
        assert_eq!(Launcher::of("mpirun (Open MPI) 4.1.4"), Launcher::OpenMpi);
        assert_eq!(Launcher::of("slurm 23.02"), Launcher::Unknown);
    }

    #[test]
    fn open_mpi_tells_what_it_forwards() {
        let info = "mca:mca:base:param:mca_base_env_list:value:\"A=x:y;B\"\n\
                    mca:mca:base:param:mca_base_env_list_delimiter:value:;\n";
        let (list, delimiter) = ("A=x:y;B".into(), ";".into());
        assert_eq!(OpenMpi::of(info), Some(OpenMpi { list, delimiter, ..OpenMpi::default() }));
        assert!(OpenMpi::of(&format!("{info}mca:pml:ucx:version:1")).unwrap().has_ucx);
        assert_eq!(OpenMpi::of(""), None);
    }
}
