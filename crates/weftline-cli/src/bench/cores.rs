//! Which cores the processes run on.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result};

/// The cores of the first and the second process. They may be the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cores {
    pub first: usize,
    pub second: usize,
}

impl Cores {
    /// The first two physical cores that this process may use, or its only one twice.
    pub fn choose() -> Result<Self> {
        let cores = weftline_probe::cores(Path::new("/sys"))?;
        let first = *cores.first().context("this process may run on no CPU")?;
        Ok(Self { first, second: *cores.get(1).unwrap_or(&first) })
    }
}

impl FromStr for Cores {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, second) = text.split_once(',').unwrap_or((text, text));
        match (first.trim().parse(), second.trim().parse()) {
            (Ok(first), Ok(second)) => Ok(Self { first, second }),
            _ => Err("expected one CPU number or two, such as 0,1"),
        }
    }
}

/// Confines this thread, and the threads and processes that it starts, to these CPUs.
pub fn pin(cpus: &[usize]) -> Result<()> {
    weftline_sys::thread::confine_to(cpus).with_context(|| format!("cannot run on CPU {cpus:?}; see --cores"))
}
