//! What the launcher that started this process says of its job.

use crate::error::{Error, Result};

/// This process's place in a job.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Launched {
    pub rank: usize,
    pub size: usize,
    /// The same for every rank, and another for any other job or attempt.
    pub job: String,
}

struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// Hydra has no variable for it.
    job: &'static [&'static str],
}

/// Each of these may run under those that follow it, and inherit their variables.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Launcher { rank: "PMI_RANK", size: "PMI_SIZE", job: &[] },
    // A batch script has a rank too, and no step.
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        job: &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// Where the proxies of a Hydra job reach their launcher.
fn hydras_address() -> Option<String> {
    weftline_sys::process::ancestors_arguments().find_map(|words| {
        let at = words.iter().position(|word| word == "--control-port")?;
        words.get(at + 1).cloned()
    })
}

/// `None` if no launcher has started it.
pub(crate) fn launched() -> Result<Option<Launched>> {
    read(|name| std::env::var(name).ok(), hydras_address)
}

fn read(
    variable: impl Fn(&str) -> Option<String>,
    hydra: impl Fn() -> Option<String>,
) -> Result<Option<Launched>> {
    let number = |name: &str, text: String| {
        text.trim()
            .parse()
            .map_err(|_| Error::Invalid(format!("{name} is {text:?}, which is no whole number")))
    };
    let mut nameless = None;
    for Launcher { rank, size, job } in LAUNCHERS {
        let (Some(rank_text), Some(size_text)) = (variable(rank), variable(size)) else { continue };
        let mut launched =
            Launched { rank: number(rank, rank_text)?, size: number(size, size_text)?, job: rank.into() };
        let names = job.iter().map(|name| variable(name).unwrap_or_default());
        match if job.is_empty() { hydra() } else { Some(Vec::from_iter(names).join(" ")) } {
            Some(name) => launched.job += &format!(" {name}"),
            // Slurm sets Hydra's variables too.
            None => {
                nameless = Some(launched);
                continue;
            }
        }
        return Ok(Some(launched));
    }
    Ok(nameless)
}

#[test]
fn the_innermost_launcher_counts_and_a_restart_is_another_job() {
    let read = |text: &str, hydra: Option<&str>| {
        let variable = |name: &str| {
            text.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(Into::into)
        };
        read(variable, || hydra.map(Into::into)).map(|it| it.map(|it| (it.rank, it.size, it.job)))
    };
    let place = |text: &str, hydra| read(text, hydra).unwrap().map(|it| (it.0, it.1));
    let slurm = "SLURM_PROCID=1,SLURM_STEP_NUM_TASKS=2,SLURM_JOB_ID=9,PMI_RANK=3,PMI_SIZE=4";
    assert_eq!([place(slurm, None), place(slurm, Some("a:1"))], [Some((1, 2)), Some((3, 4))]);
    assert_eq!(place(&format!("{slurm},RANK= 5,WORLD_SIZE=8\r"), None), Some((5, 8)));
    assert_eq!(place("SLURM_PROCID=0,SLURM_NTASKS=4", None), None);
    let attempt =
        |count| read(&format!("RANK=0,WORLD_SIZE=2,TORCHELASTIC_RESTART_COUNT={count}"), None).unwrap();
    assert_ne!(attempt(0), attempt(1));
    assert!(read("RANK=one,WORLD_SIZE=2", None).unwrap_err().to_string().contains("RANK is \"one\""));
}
