//! The command line of `weftline bench`, and the rows that it asks for.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use weftline::config::{Bytes, Time};
use weftline::group;

use super::catalog::{self, LARGEST_BYTES, TESTS, Test};
use super::cores::Cores;
use super::crew::Crew;
use super::memory::Kind;

/// The options that only the measuring side takes.
const LEADER_ONLY: [&str; 10] =
    ["tests", "size", "json", "time", "no_p99", "memory", "raw", "blocking", "netns", "connect"];

#[derive(clap::Args)]
pub struct Args {
    /// The tests to run [default: the first six]
    #[arg(value_name = "TEST", value_delimiter = ',', ignore_case = true, value_parser = test_names())]
    tests: Vec<String>,
    /// The links to measure, such as shm,tcp [default: each that is available]
    #[arg(long, value_delimiter = ',', value_parser = crate::parts::link_name)]
    pub link: Vec<String>,
    /// Message sizes, such as 8,64k,1MiB [default: a few for each test]
    #[arg(long, value_delimiter = ',', value_parser = size)]
    pub size: Vec<usize>,
    /// Print an array of rows as JSON
    #[arg(long)]
    pub json: bool,
    /// How long to time each row
    #[arg(long, default_value = "200ms", value_parser = time)]
    pub time: Duration,
    /// Skip the second pass, which times single steps
    #[arg(long)]
    pub no_p99: bool,
    /// Where the buffers are
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub memory: Kind,
    /// Use the raw layer and not the safe API, as any memory but the heap does
    #[arg(long)]
    raw: bool,
    /// With the raw layer, wait in the library, which spins and then sleeps, instead of polling
    #[arg(long)]
    pub blocking: bool,
    /// The CPUs of the first and the second process [default: the first two cores]
    #[arg(long, value_name = "A,B")]
    pub cores: Option<Cores>,
    /// Start the second process in this network namespace, such as /run/netns/blue
    #[arg(long, value_name = "FILE", conflicts_with = "connect")]
    pub netns: Option<PathBuf>,
    /// Be the second process for one run on another host
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = LEADER_ONLY)]
    pub listen: Option<String>,
    /// Measure against the process that listens there
    #[arg(long, value_name = "HOST:PORT")]
    pub connect: Option<String>,
    /// Be the second process for the one that started this
    #[arg(long, hide = true)]
    pub follow: bool,
}

/// A collective, as the command line has it.
pub fn name_of(kind: group::Kind) -> String {
    kind.name().replace('_', "-")
}

fn test_names() -> PossibleValuesParser {
    let tests = TESTS.iter().map(|test| PossibleValue::new(test.name).help(test.about));
    let collective =
        |&kind| PossibleValue::new(&*name_of(kind).leak()).help("A collective, under a launcher");
    let all = PossibleValue::new("all").help("Every test but the collectives");
    PossibleValuesParser::new(tests.chain([all]).chain(group::Kind::ALL.iter().map(collective)))
}

fn size(text: &str) -> Result<usize> {
    let Bytes(size) = text.parse()?;
    ensure!(size <= LARGEST_BYTES, "the largest size is {}", Bytes(LARGEST_BYTES));
    Ok(size)
}

pub fn time(text: &str) -> Result<Duration> {
    let Time(time) = text.parse()?;
    ensure!((Duration::from_millis(1)..=Duration::from_hours(1)).contains(&time), "must be from 1ms to 1h");
    Ok(time)
}

impl Args {
    /// The safe calls that do not block own their memory, so they cannot use the other kinds.
    pub fn is_raw(&self) -> bool {
        self.raw || !matches!(self.memory, Kind::Heap)
    }

    /// Those that are named. They go with no other test.
    pub fn collectives(&self) -> Result<Vec<group::Kind>> {
        let find =
            |name: &String| group::Kind::ALL.iter().find(|&&kind| name_of(kind).eq_ignore_ascii_case(name));
        let kinds = Vec::from_iter(self.tests.iter().filter_map(find).copied());
        let has_pair_options = self.is_raw()
            || self.blocking
            || self.cores.is_some()
            || self.netns.is_some()
            || self.connect.is_some();
        ensure!(
            kinds.is_empty() || (kinds.len() == self.tests.len() && !has_pair_options),
            "collectives go with no other test, and with no option but --size, --time, --link and --json"
        );
        Ok(kinds)
    }

    /// Each test with each of its sizes. A test that was named must be able to run.
    pub fn rows(&self) -> Result<Vec<(&'static Test, usize)>> {
        let mut rows = Vec::new();
        let all = self.tests.iter().any(|name| name.eq_ignore_ascii_case("all"));
        for test in TESTS.iter().map(|test| test.with(self.memory)) {
            let named = self.tests.iter().filter_map(|name| catalog::find(name)).any(|t| t.name == test.name);
            if !(named || all || (self.tests.is_empty() && test.by_default)) {
                continue;
            }
            if self.connect.is_some() && test.main.crew != Crew::Pair {
                ensure!(!named, "{} runs on one host only, so it cannot go with --connect", test.name);
                continue;
            }
            for &size in if self.size.is_empty() { test.sizes } else { &self.size } {
                if (test.takes)(size) {
                    rows.push((test, size));
                } else if named {
                    let sizes: Vec<_> = test.sizes.iter().map(|&size| Bytes(size).to_string()).collect();
                    bail!(
                        "{} cannot run with a size of {}; try {}",
                        test.name,
                        Bytes(size),
                        sizes.join(" or ")
                    );
                }
            }
        }
        Ok(rows)
    }
}
