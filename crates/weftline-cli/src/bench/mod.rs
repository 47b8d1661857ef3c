//! `weftline bench`: moves verified data between processes, and sets each figure beside a baseline.
//!
//! The leader, which the user started, keeps the time. It sends each [`Job`] to its followers, and all
//! run the same function from [`catalog`].

mod args;
mod buffer;
mod catalog;
mod collectives;
mod cores;
mod crew;
mod floors;
mod memory;
mod netns;
mod orders;
mod pages;
mod pattern;
mod report;
mod side;
mod team;
mod timing;
mod wire;

use anyhow::{Context, Result, ensure};
pub use args::{Args, time};
use catalog::{Baseline, Test};
use cores::Cores;
use crew::Crew;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use report::Row;
use side::Job;
use team::Team;
use timing::{Figure, Pace};
use weftline::Config;
use weftline::config::Bytes;

use crate::{output, parts};

pub fn run(args: &Args) -> Result<()> {
    // The leader has printed any warnings, and passes on what the site's file set.
    let mut config = if args.follow { Config::from_vars(std::env::vars_os()) } else { Config::from_env() }?;
    if !args.link.is_empty() {
        config.links = Some(args.link.clone());
    }
    if let kinds @ [_, ..] = &args.collectives()?[..] {
        return collectives::run(args, kinds, config);
    } else if args.follow {
        if let Some(namespace) = &args.netns {
            netns::enter(namespace)?;
        }
        return team::follow(&config);
    }
    let cores = args.cores.map_or_else(Cores::choose, Ok)?;
    if let Some(at) = &args.listen {
        cores::pin(&[cores.second])?;
        return team::listen(at, &config);
    }

    let cases = args.rows()?;
    let links =
        if args.connect.is_some() { Vec::new() } else { usable_links(&config, !args.link.is_empty())? };
    if cfg!(debug_assertions) && !args.json {
        eprintln!("This build is not optimised, so its figures mean little. Build with --release.");
    }
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
    let bar = ProgressBar::new((cases.len() * links.len().max(1)) as u64);
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    let mut run = Run { args, config: &config, cores, bar, rows: Vec::new() };
    let outcome = match &args.connect {
        Some(server) => run.between_hosts(server, &cases),
        None => {
            links.iter().enumerate().try_for_each(|(index, link)| run.on_this_host(link, &cases, index == 0))
        }
    };
    run.bar.finish_and_clear();
    // What was measured before a failure is still worth having.
    if !run.rows.is_empty() {
        if args.json { output::print_json(&run.rows) } else { output::print(report::table(&run.rows)) }?;
    }
    outcome
}

/// The links that can be measured. If they were `named`, each must be.
fn usable_links(config: &Config, named: bool) -> Result<Vec<String>> {
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for link in config.link_names().into_iter().filter(|link| config.allows_link(link)) {
        match parts::link(&link, config) {
            Ok(_) => usable.push(link),
            Err(why) => reasons.push(format!("{link} cannot be used: {why}")),
        }
    }
    ensure!(!usable.is_empty() && (!named || reasons.is_empty()), reasons.join("\n"));
    Ok(usable)
}

struct Run<'a> {
    args: &'a Args,
    config: &'a Config,
    cores: Cores,
    bar: ProgressBar,
    rows: Vec<Row>,
}

impl Run<'_> {
    fn between_hosts(&mut self, server: &str, cases: &[(&'static Test, usize)]) -> Result<()> {
        cores::pin(&[self.cores.first])?;
        let mut team = Team::connect(server, self.config)?;
        for &(test, size) in cases {
            self.row(server, test, size, |_, job| Ok((team.run(job)?, team.link())))?;
        }
        team.dismiss()
    }

    fn on_this_host(&mut self, link: &str, cases: &[(&'static Test, usize)], is_first: bool) -> Result<()> {
        let (config, cores, netns) = (self.config, self.cores, self.args.netns.as_deref());
        let mut current: Option<(Crew, Team)> = None;
        for &(test, size) in cases {
            // A test without a link needs to run only once.
            if test.main.crew == Crew::Alone && !is_first {
                self.bar.inc(1);
                continue;
            }
            self.row(link, test, size, |crew, job| {
                if let Some((_, team)) = current.take_if(|(had, _)| *had != crew) {
                    team.dismiss()?;
                }
                let (_, team) = match &mut current {
                    Some(current) => current,
                    None => current.insert((crew, Team::start(crew, link, cores, netns, config)?)),
                };
                Ok((team.run(job)?, team.link()))
            })?;
        }
        current.map_or(Ok(()), |(_, team)| team.dismiss())
    }

    /// Measures a test and its baseline. `measure` runs a job, and says which link carried it.
    fn row(
        &mut self,
        place: &str,
        test: &'static Test,
        size: usize,
        mut measure: impl FnMut(Crew, &Job) -> Result<(Figure, &'static str)>,
    ) -> Result<()> {
        let label = format!("{} of {} on {place}", test.name, Bytes(size));
        self.bar.set_message(label.clone());
        let Args { time, no_p99, memory, blocking, .. } = *self.args;
        let pace = Pace { time, with_p99: !no_p99 };
        let raw = self.args.is_raw();
        let job = Job {
            test: test.name.into(),
            easier: false,
            size,
            memory,
            pace,
            raw,
            blocking,
            roster: Vec::new(),
        };
        let (figure, link) = measure(test.main.crew, &job).context(label.clone())?;

        let pace = Pace { time, with_p99: false };
        // The floors spin on two cores of this host.
        let has_floor = self.args.connect.is_none() && self.cores.first != self.cores.second;
        let baseline = match test.baseline {
            Baseline::Floor(traffic, figure) | Baseline::Socket(traffic, figure) if has_floor && size > 0 => {
                let is_local_socket = link == "shm" && matches!(test.baseline, Baseline::Socket(..));
                let link = if is_local_socket { "unix" } else { link };
                let floor =
                    floors::measure(link, traffic(size), size, self.cores, self.args.netns.as_deref(), pace);
                floor.map(|floor| floor.map(|(name, timing)| (name, figure(timing, size))))
            }
            Baseline::Easier(name, variant) => measure(variant.crew, &Job { easier: true, pace, ..job })
                .map(|(figure, _)| Some((name, figure))),
            Baseline::ByLink(name, variant) => measure(variant.crew, &Job { easier: true, pace, ..job })
                .map(|(figure, _)| Some((name(link), figure))),
            _ => Ok(None),
        };
        let baseline = baseline.with_context(|| format!("the baseline for {label}"))?;
        self.rows.push(Row::new(test.name, link, size, figure, baseline));
        self.bar.inc(1);
        Ok(())
    }
}
