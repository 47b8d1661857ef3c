//! Weftline through its safe Rust API, and the floors, both from `weftline bench`.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Case, Contender, PATIENCE, Role, Sample, Setup, WEFTLINE};

pub struct Native(pub Setup);

#[derive(Deserialize)]
struct Row {
    value: f64,
    unit: String,
    p99: Option<f64>,
    baseline: Option<f64>,
    baseline_name: Option<String>,
}

impl Native {
    /// Runs one row. With a folder for `records`, tracing is on.
    fn bench(&self, case: &Case, records: Option<&Path>) -> Result<Row> {
        let Setup { programs, hosts, cores: [first, second], time_per_row, .. } = &self.0;
        let mut bench = hosts.command(0, "timeout");
        bench.arg(PATIENCE.as_secs().to_string()).arg(programs.join("weftline"));
        bench.args(["bench", &case.test, "--link", &self.0.link, "--json"]);
        bench.args(["--cores", &format!("{first},{second}")]);
        bench.args(["--time", &format!("{}us", time_per_row.as_micros())]);
        if hosts.are_two() {
            bench.arg("--netns").arg(hosts.proc_file(1, "ns/net"));
        }
        if !case.is_alone() {
            bench.args(["--size", &case.size.to_string(), "--no-p99"]);
        }
        bench.env("WEFTLINE_TRACE", records.unwrap_or(Path::new("")));
        let output =
            bench.stderr(Stdio::piped()).output().with_context(|| format!("cannot start {bench:?}"))?;
        ensure!(
            output.status.success(),
            "{}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        parse(&output.stdout)
    }

    fn traced_latency(&self, case: &Case) -> Result<Row> {
        let (latency, records) = (Case { test: "latency".into(), ..case.clone() }, tempfile::tempdir()?);
        let (off, on) = (self.bench(&latency, None)?, self.bench(&latency, Some(records.path()))?);
        ensure!(fs::read_dir(&records)?.count() >= 2, "the two processes did not both leave records");
        Ok(Row { baseline: Some(off.value), baseline_name: Some("tracing off".into()), ..on })
    }
}

fn parse(json: &[u8]) -> Result<Row> {
    let [row]: [Row; 1] = serde_json::from_slice(json).context("expected one row")?;
    Ok(row)
}

impl Contender for Native {
    fn name(&self) -> &str {
        WEFTLINE
    }

    fn measure(&mut self, case: &Case) -> Result<Vec<Sample>> {
        let row = match case.test.as_str() {
            "traced-latency" => self.traced_latency(case)?,
            "allreduce" => return Ok(Vec::new()),
            _ if case.is_python() => return Ok(Vec::new()),
            _ => self.bench(case, None)?,
        };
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

#[test]
fn row_of_the_first_release_opens() {
    let json = r#"[{"version":1,"test":"latency","link":"shm","size":8,"value":115.5,"unit":"ns",
                    "p99":140.0,"baseline":60.0,"baseline_name":"cache-line floor"}]"#;
    let row = parse(json.as_bytes()).unwrap();
    assert_eq!((row.value, row.p99, row.baseline), (115.5, Some(140.0), Some(60.0)));
}
