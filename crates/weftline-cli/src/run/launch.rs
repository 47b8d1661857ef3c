//! A job's command and settings.

use std::ffi::{OsStr, OsString};

use anyhow::{Context, Result, bail, ensure};
use weftline::report::FOLDER_VARIABLE;

use super::forward::{MCA_OPTIONS, forward};
use super::launcher::{Mpi, is_launcher};
use super::library::{Environment, Library, PRELOAD};

/// What `weftline trace` sets.
const INJECTED: &[&str] = &[PRELOAD, "NVTX_INJECTION64_PATH", "CUDA_INJECTION64_PATH", "HSA_TOOLS_LIB"];

#[derive(Debug)]
pub struct Launch {
    pub command: Vec<OsString>,
    pub settings: Environment,
}

impl Launch {
    /// The job must have `settings`.
    pub fn plan(
        library: Library,
        mpi: &Mpi,
        command: &[OsString],
        environment: &Environment,
        mut settings: Environment,
    ) -> Result<Self> {
        let mut command = command.to_vec();
        let first =
            command.iter().position(|word| word.to_str().is_some_and(is_launcher)).unwrap_or(command.len());
        let words: Vec<_> = command[first..].iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let options: Vec<&str> = words.iter().map(AsRef::as_ref).collect();
        for at in check_overrides(&options, &settings)? {
            command[first + at].extend([OsStr::new(":"), &settings[OsStr::new(PRELOAD)]]);
        }
        refuse_withheld_environment(&options, environment)?;
        for &(name, value) in
            library.defaults().iter().filter(|default| !environment.contains_key(OsStr::new(default.0)))
        {
            settings.insert(name.into(), value.into());
        }

        let injected = if environment.contains_key(OsStr::new("WEFTLINE_TRACE")) { INJECTED } else { &[] };
        let is_needed = |name: &&str| {
            let is_ours = [PRELOAD, "ASAN_OPTIONS", FOLDER_VARIABLE].contains(name)
                && settings.contains_key(OsStr::new(name));
            is_ours
                || name.starts_with(library.prefix())
                || name.starts_with("WEFTLINE_")
                || injected.contains(name)
        };
        let names =
            settings.keys().chain(environment.keys()).filter_map(|name| name.to_str()).filter(is_needed);
        let names = Vec::from_iter(std::collections::BTreeSet::from_iter(names.map(String::from)));
        Ok(Self { command: forward(&names, mpi, &command, environment, &mut settings), settings })
    }

    pub fn for_shell(&self) -> Result<String> {
        let quote = |word: &OsString| {
            let text = word.to_str().with_context(|| format!("{} is not UTF-8", word.display()))?;
            anyhow::Ok(shlex::try_quote(text)?.into_owned())
        };
        let mut script = String::new();
        for (name, value) in &self.settings {
            script += &format!("export {}={}\n", name.display(), quote(value)?);
        }
        Ok(script + &self.command.iter().map(quote).collect::<Result<Vec<_>>>()?.join(" "))
    }
}

/// A launcher's options beat its environment, so one of them could undo a setting of ours. Returns the places of
/// those that preload other libraries, which ours can join.
fn check_overrides(options: &[&str], settings: &Environment) -> Result<Vec<usize>> {
    let assignment =
        |text: &str| text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
    let mut preloads = Vec::new();
    for at in 0..options.len() {
        let (assignments, value_at): (Vec<(String, String)>, _) = match options[at..] {
            [option, name, value, ..] if MCA_OPTIONS.contains(&option) => {
                let name = name.replace("mtl_ofi_provider_", "opal_common_ofi_provider_");
                (vec![(format!("OMPI_MCA_{name}"), value.to_owned())], None)
            }
            ["-x" | "-env" | "-genv", both, ..] if both.contains('=') => {
                (Vec::from_iter(assignment(both)), Some(at + 1))
            }
            ["-env" | "-genv", name, value, ..] => (vec![(name.to_owned(), value.to_owned())], Some(at + 2)),
            _ => (
                export_list(&options[at..])
                    .into_iter()
                    .flat_map(|l| l.split(','))
                    .filter_map(assignment)
                    .collect(),
                None,
            ),
        };
        for (name, value) in assignments {
            match (settings.get(OsStr::new(&name)).filter(|ours| **ours != *value), value_at) {
                (None, _) => {}
                (Some(_), Some(value_at)) if name == PRELOAD => preloads.push(value_at),
                (Some(_), _) if name == "ASAN_OPTIONS" => {}
                (Some(ours), _) => bail!(
                    "`{}` sets {name} to `{value}`, but Weftline needs `{}`: remove that option",
                    options[at],
                    ours.display()
                ),
            }
        }
    }
    Ok(preloads)
}

fn export_list<'a>(options: &[&'a str]) -> Option<&'a str> {
    match options {
        ["--export", list, ..] => Some(list),
        [option, ..] => option.strip_prefix("--export="),
        [] => None,
    }
}

/// Hydra and `srun` pass the whole environment on, unless told otherwise.
fn refuse_withheld_environment(options: &[&str], environment: &Environment) -> Result<()> {
    const WITHHELD: &str = "would keep Weftline's settings from the ranks";
    let srun = options.first().is_some_and(|launcher| launcher.ends_with("srun"));
    for (at, option) in options.iter().enumerate() {
        ensure!(
            !["-envnone", "-genvnone", "-envlist", "-genvlist"].contains(option),
            "`{option}` {WITHHELD}: remove that option"
        );
        if let Some(list) = export_list(&options[at..]).filter(|_| srun) {
            let has_all = list.split(',').any(|item| item.eq_ignore_ascii_case("all"));
            ensure!(has_all, "`--export={list}` {WITHHELD}: use `--export=ALL`");
        }
    }
    for name in ["HYDRA_ENV", "SRUN_EXPORT_ENV"] {
        if let Some(value) = environment.get(OsStr::new(name)) {
            let has_all = value.to_string_lossy().split(',').any(|item| item.eq_ignore_ascii_case("all"));
            ensure!(has_all, "{name}={} {WITHHELD}: unset it", value.display());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(library: Library, command: &str, environment: &[(&str, &str)]) -> Result<Launch> {
        let command: Vec<OsString> = command.split(' ').map(Into::into).collect();
        let environment = environment.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let settings = library.settings(&environment, "/opt/it's".as_ref());
        Launch::plan(library, &Mpi::default(), &command, &environment, settings)
    }

    fn forwarded(library: Library, environment: &[(&str, &str)]) -> OsString {
        plan(library, "sh job", environment).unwrap().settings
            [OsStr::new("OMPI_MCA_mca_base_env_list_internal")]
        .clone()
    }

    #[test]
    fn the_users_settings_are_forwarded_with_ours() {
        let environment =
            [("WEFTLINE_LINKS", "tcp"), ("FI_PROVIDER", "tcp"), ("HOME", "/"), ("NCCL_DEBUG", "WARN")];
        assert_eq!(
            forwarded(Library::Libfabric, &environment),
            "FI_PROVIDER;FI_PROVIDER_PATH;WEFTLINE_LINKS"
        );
        assert_eq!(forwarded(Library::Ucx, &environment[..1]), "ASAN_OPTIONS;LD_PRELOAD;WEFTLINE_LINKS");
        assert_eq!(forwarded(Library::Nccl, &environment[1..]), "NCCL_DEBUG;NCCL_NET;NCCL_NET_PLUGIN");
        assert_eq!(
            plan(Library::Libfabric, "app", &environment).unwrap().settings[OsStr::new("FI_PROVIDER")],
            "weftline"
        );
    }

    #[test]
    fn gpu_tracers_are_forwarded_only_under_a_trace() {
        let traced = [("WEFTLINE_TRACE", "/t"), ("CUDA_INJECTION64_PATH", "a.so"), ("HSA_TOOLS_LIB", "a.so")];
        assert_eq!(
            forwarded(Library::Libfabric, &traced),
            "CUDA_INJECTION64_PATH;FI_PROVIDER;FI_PROVIDER_PATH;HSA_TOOLS_LIB;WEFTLINE_TRACE"
        );
        assert_eq!(forwarded(Library::Libfabric, &traced[1..]), "FI_PROVIDER;FI_PROVIDER_PATH");
    }

    #[test]
    fn our_library_is_preloaded_after_the_users() {
        let launch = plan(Library::Ucx, "mpirun app", &[(PRELOAD, "a.so")]).unwrap();
        assert_eq!(launch.settings[OsStr::new(PRELOAD)], "a.so:/opt/it's/libweftline_ucp.so");
        for option in ["-x LD_PRELOAD=b.so", "-genv LD_PRELOAD b.so"] {
            let command = plan(Library::Ucx, &format!("mpirun {option} app"), &[]).unwrap().command;
            assert_eq!(
                command.join(OsStr::new(" ")),
                *format!("mpirun {option}:/opt/it's/libweftline_ucp.so app")
            );
        }
    }

    #[test]
    fn options_that_lead_elsewhere_are_refused_by_name() {
        use Library::*;
        for (library, command, cause) in [
            (Ucx, "mpirun --mca pml ob1 app", "OMPI_MCA_pml to `ob1`"),
            (Ucx, "srun --export=ALL,LD_PRELOAD=a.so app", "LD_PRELOAD to `a.so`"),
            (Libfabric, "time /usr/bin/mpirun.openmpi -mca btl self,tcp app", "OMPI_MCA_btl"),
            (Libfabric, "mpirun --mca mtl_ofi_provider_include tcp app", "provider_include to `tcp`"),
            (Libfabric, "mpirun -x FI_PROVIDER=verbs app", "FI_PROVIDER to `verbs`"),
            (Libfabric, "mpiexec -genv MPIR_CVAR_CH4_NETMOD ucx app", "MPIR_CVAR_CH4_NETMOD"),
            (Libfabric, "srun --export=ALL,FI_PROVIDER=tcp app", "FI_PROVIDER to `tcp`"),
            (Nccl, "mpirun -x NCCL_NET=IB app", "NCCL_NET to `IB`"),
            (Ucx, "mpiexec -genvnone app", "-genvnone"),
            (Ucx, "srun --export=NONE app", "--export=NONE"),
            (Ucx, "srun --export PATH app", "--export=PATH"),
        ] {
            let error = plan(library, command, &[]).unwrap_err().to_string();
            assert!(error.contains(cause), "{command}: {error}");
        }
        assert!(
            plan(Ucx, "mpiexec app", &[("HYDRA_ENV", "none")]).unwrap_err().to_string().contains("HYDRA_ENV")
        );
    }

    #[test]
    fn an_nccl_job_keeps_its_mpi_and_a_plug_in_given_by_name() {
        let launch =
            plan(Library::Nccl, "mpirun --mca pml ob1 app", &[("NCCL_NET_PLUGIN", "weftline")]).unwrap();
        assert_eq!(launch.settings[OsStr::new("NCCL_NET_PLUGIN")], "weftline");
    }

    #[test]
    fn harmless_options_pass() {
        for command in
            ["mpirun --mca pml ucx --mca btl ^uct app --export x", "srun --export=all,A=1 -x node3 app"]
        {
            assert_eq!(plan(Library::Ucx, command, &[]).unwrap().command.join(OsStr::new(" ")), command);
        }
    }

    #[test]
    fn the_printed_script_keeps_text_as_text() {
        let script =
            plan(Library::Libfabric, "printenv FI_PROVIDER_PATH $(id);", &[]).unwrap().for_shell().unwrap();
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(output.stdout, b"/opt/it's\n");
        assert!(script.ends_with("'$(id);'"), "{script}");
    }
}
