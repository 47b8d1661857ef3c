//! The variables that start a recording. They hold for the whole process, and are read once.

use std::path::PathBuf;
use std::sync::OnceLock;

use crate::Ops;
use crate::warn::warn;

const DIRECTORY: &str = "WEFTLINE_TRACE";
const OPS: &str = "WEFTLINE_TRACE_OPS";
const BUFFER: &str = "WEFTLINE_TRACE_BUFFER";

/// The environment variables that tracing reads.
pub const VARIABLES: [&str; 3] = [DIRECTORY, OPS, BUFFER];

/// Where launchers put a process's rank. Each of these may run under those that follow it.
const RANK_VARIABLES: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];

/// The rank that its launcher gave this process.
pub fn rank() -> Option<u64> {
    RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.trim().parse().ok())
}

pub(crate) struct Settings {
    pub directory: Option<PathBuf>,
    pub ops: Ops,
    /// A power of two.
    pub ring_words: usize,
}

impl Settings {
    pub fn get() -> &'static Self {
        static SETTINGS: OnceLock<Settings> = OnceLock::new();
        SETTINGS.get_or_init(Self::from_env)
    }

    fn from_env() -> Self {
        let directory = std::env::var_os(DIRECTORY).filter(|directory| !directory.is_empty());
        let ring_bytes = read(BUFFER, |text| {
            let bytes = parse_size::Config::new().with_binary().parse_size(text).ok();
            bytes
                .filter(|bytes| (64 << 10..=1 << 30).contains(bytes))
                .ok_or("not a size from 64 KiB to 1 GiB")
        });
        Self {
            // The program may move before its first record.
            directory: directory.and_then(|directory| std::path::absolute(directory).ok()),
            ops: read(OPS, str::parse).unwrap_or(Ops::ALL),
            ring_words: (ring_bytes.unwrap_or(8 << 20) as usize / 8).next_power_of_two(),
        }
    }
}

/// There is no caller to return an error to, so a wrong value draws a warning.
fn read<T, E: std::fmt::Display>(variable: &str, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
    let value = std::env::var_os(variable)?;
    let text = value.to_string_lossy();
    let parsed = parse(Some(text.trim()).filter(|text| !text.is_empty())?);
    parsed.map_err(|problem| warn(format_args!("{variable}={text:?} is ignored: {problem}"))).ok()
}
