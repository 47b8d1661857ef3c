//! Weftline through its Rust API, and the floors, both from `weftline bench`.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Case, Contender, Role, Sample, Setup, WEFTLINE};

pub struct Native(pub Setup);

#[derive(Deserialize)]
struct Row {
    value: f64,
    unit: String,
    p99: Option<f64>,
    baseline: Option<f64>,
    baseline_name: Option<String>,
}

impl Contender for Native {
    fn name(&self) -> &str {
        WEFTLINE
    }

    fn measure(&mut self, case: &Case) -> Result<Vec<Sample>> {
        if case.is_mpi_only() || case.is_python() {
            return Ok(Vec::new());
        }
        let Setup { programs, cores: [first, second], time_per_row } = &self.0;
        let mut bench = Command::new(programs.join("weftline"));
        bench.args([
            "bench",
            &case.test,
            "--link",
            &case.link,
            "--json",
            "--cores",
            &format!("{first},{second}"),
        ]);
        bench.args(["--time", &format!("{}us", time_per_row.as_micros())]);
        if !case.is_alone() {
            bench.args(["--size", &case.size.to_string(), "--no-p99"]);
        }
        let output =
            bench.stderr(Stdio::piped()).output().with_context(|| format!("cannot start {bench:?}"))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
        let [row]: [Row; 1] = serde_json::from_slice(&output.stdout).context("expected one row")?;

        let sample =
            |name: &str, role, value| Sample { name: name.into(), role, unit: row.unit.clone(), value };
        let mut samples = vec![sample(WEFTLINE, Role::Ours, row.value)];
        samples.extend(row.p99.map(|p99| sample("p99", Role::Tail, p99)));
        samples.extend(
            row.baseline_name.as_ref().zip(row.baseline).map(|(name, v)| sample(name, Role::Baseline, v)),
        );
        Ok(samples)
    }
}
