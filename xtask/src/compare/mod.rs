//! Measures Weftline beside its peers, and writes the figures into the manual.
//!
//! A virtual machine's speed changes from second to second. So all contenders measure one row back to
//! back, every row is measured in several rounds, and a ratio is the median of the rounds' ratios.

mod cases;
mod contenders;
mod plot;
mod report;
mod results;
mod targets;
mod units;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use cases::{Case, LINKS};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
pub use contenders::Flavour;
use contenders::{Hosts, Setup};
use indicatif::{ProgressBar, ProgressStyle};
use results::{Results, Row};

use crate::shell;

/// Rows without a peer have no ratio between programs to steady.
const ROUNDS_ALONE: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Only these links
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(LINKS))]
    link: Vec<String>,
    /// Only these rows: `headline`, `gates`, a test, or TEST:SIZE, as in `latency:8,rate,bandwidth:1M`
    #[arg(long, value_delimiter = ',')]
    rows: Vec<String>,
    /// Only the contenders whose names contain one of these words, as in `weftline,ucx`
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// How often each row is measured
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    /// Milliseconds for each contender on each row of each round
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u64).range(1..=5000))]
    millis: u64,
    /// The Cargo profile that Weftline is built with
    #[arg(long, default_value = "release", value_parser = ["release", "quick"])]
    profile: String,
    /// Install and build, but measure nothing
    #[arg(long, conflicts_with = "no_build")]
    build_only: bool,
    /// Use the programs that an earlier run built
    #[arg(long)]
    no_build: bool,
    /// Write the measured rows into docs/, as a run with no filter always does
    #[arg(long, conflicts_with = "only")]
    publish: bool,
    /// Measure nothing, and report these stored results
    #[arg(long, value_name = "FILE", conflicts_with_all = ["link", "rows", "only", "build_only"])]
    from: Option<PathBuf>,
}

impl Args {
    fn is_whole_run(&self) -> bool {
        self.link.is_empty() && self.rows.is_empty() && self.only.is_empty() && self.from.is_none()
    }

    fn admits(&self, contender: &str) -> bool {
        self.only.is_empty()
            || self.only.iter().any(|word| contender.to_lowercase().contains(&word.trim().to_lowercase()))
    }
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(file) = &args.from {
        return present(Results::read(file)?, args);
    }
    let links =
        LINKS.iter().copied().filter(|link| args.link.is_empty() || args.link.iter().any(|l| l == link));
    let cases = cases::select(&links.collect::<Vec<_>>(), &args.rows)?;
    let target = &shell::target_folder()?;
    let programs = target.join(&args.profile);
    if !args.no_build {
        shell::run(shell::cargo().args(["build", "--profile", &args.profile]))?;
        contenders::install_peers(&programs)?;
        if cases.iter().any(Case::is_python) {
            contenders::build_python(&programs)?;
        }
        if cases.iter().any(Case::is_torch) {
            contenders::install_torch()?;
        }
    }
    if args.build_only {
        return Ok(());
    }

    let cores = weftline_probe::cores(Path::new("/sys"))?;
    let pair = *cores.first_chunk().context("the comparison needs two cores")?;
    let (rows, failures) = measure(cases, &programs, pair, args);
    ensure!(
        failures > 0 || rows.iter().any(|row| !row.series.is_empty()),
        "no chosen contender runs these rows"
    );
    let results = Results::new(machine(cores.len())?, contenders::peer_versions()?, rows);
    let file = target.join("compare.json");
    results.write(&file)?;
    eprintln!("Every round's figures are in {}.", file.display());
    if failures > 0 {
        print(&results);
    }
    ensure!(failures == 0, "{failures} measurements failed; `--from FILE --publish` publishes the rest");
    present(results, args)
}

/// Returns the rows and the number of measurements that failed.
fn measure(cases: Vec<Case>, programs: &Path, cores: [usize; 2], args: &Args) -> (Vec<Row>, usize) {
    let mut rows: Vec<_> = cases.into_iter().map(Row::new).collect();
    let style = ProgressStyle::with_template("{bar:30} {eta:>4} {msg}").expect("the template is valid");
    let bar = ProgressBar::new(rows.len() as u64 * u64::from(args.rounds)).with_style(style);
    let mut failures = 0;
    for rows in rows.chunk_by_mut(|a, b| a.case.link == b.case.link) {
        let link = rows[0].case.link.clone();
        let (hosts, time_per_row) = (Rc::new(Hosts::for_link(&link)), Duration::from_millis(args.millis));
        let setup = Setup {
            link: cases::real_link(&link).into(),
            hosts,
            programs: programs.into(),
            cores,
            time_per_row,
        };
        let mut contenders = contenders::on_link(&link, &setup);
        contenders.retain(|contender| args.admits(contender.name()));
        for round in 0..args.rounds.into() {
            for row in
                bar.wrap_iter(rows.iter_mut()).filter(|row| round < ROUNDS_ALONE || !row.case.is_alone())
            {
                let title = format!("{}: {}", row.case.link, row.case);
                bar.set_message(title.clone());
                for contender in &mut contenders {
                    match contender.measure(&row.case) {
                        Ok(samples) => samples.into_iter().for_each(|sample| row.record(round, sample)),
                        Err(error) => {
                            failures += 1;
                            // The bar is locked meanwhile, so it cannot be asked for its message.
                            bar.suspend(|| eprintln!("{} failed on {title}: {error:#}", contender.name()));
                        }
                    }
                }
            }
            // No one always runs first, or always after the same rival.
            contenders.reverse();
        }
    }
    bar.finish_and_clear();
    (rows, failures)
}

fn machine(cores: usize) -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model =
        cpuinfo.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let kind = if cpuinfo.contains(" hypervisor") { "virtual machine" } else { "machine" };
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let linux = release.split(['-', '\n']).next().unwrap_or_default();
    Ok(format!("a {cores}-core {} {kind} with Linux {linux}", model.unwrap_or(env::consts::ARCH)))
}

fn print(results: &Results) {
    print!("{}", report::contender_tables(results, |row| !row.case.is_alone()));
    print!("{}\n{}", report::figure_tables(results), report::target_table(results));
}

fn present(mut results: Results, args: &Args) -> Result<()> {
    print(&results);
    if !args.publish && !args.is_whole_run() {
        return Ok(());
    }
    let page = shell::root().join("docs/performance.md");
    let stored = page.with_extension("json");
    if !args.is_whole_run() && stored.exists() {
        results.fill_from(Results::read(&stored)?)?;
    }
    fs::write(&page, report::fill_page(&fs::read_to_string(&page)?, &results)?)?;
    plot::draw_sizes(&results, &page.with_extension("svg"))?;
    plot::draw_applications(&results, &page.with_file_name("performance-applications.svg"))?;
    results.write(&stored)
}
