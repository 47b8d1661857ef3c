//! Two ranks, each a child process, and what they leave in their logs and reports.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use weftline_nccl::abi::MAX_REQUESTS;
use weftline_testkit::{Actor, PATIENCE, role, this_test};

/// Runs `body` in the test proper, and a rank in each of its children.
pub fn unless_rank(body: impl FnOnce()) {
    match role() {
        Some(version) => crate::rank::serve(version.parse().unwrap()),
        None => body(),
    }
}

/// This test again, kept to loopback and to these links.
pub fn on_loopback(links: &str) -> Command {
    let mut command = this_test();
    command.env("WEFTLINE_INTERFACES", "lo").env("WEFTLINE_LINKS", links);
    command
}

/// Gives each child the line that the other has said.
pub fn cross([first, second]: &mut [Actor; 2], prefix: &str) {
    let (from_first, from_second) = (first.hear(), second.hear());
    first.tell(format_args!("{prefix}{from_second}"));
    second.tell(format_args!("{prefix}{from_first}"));
}

pub struct Job {
    pub ranks: [Actor; 2],
    folder: Folder,
}

/// Holds `log` and `reports`.
pub struct Folder(TempDir);

impl Job {
    /// Starts the ranks, each on its version of the table.
    pub fn start(ranks: [(Command, u32); 2]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let reports = folder.path().join("reports");
        fs::create_dir(&reports).unwrap();
        let ranks = ranks.map(|(mut command, version)| {
            let log = File::options().create(true).append(true).open(folder.path().join("log")).unwrap();
            Actor::start(
                &version.to_string(),
                command.env(weftline::report::FOLDER_VARIABLE, &reports).stderr(log),
            )
        });
        let mut job = Self { ranks, folder: Folder(folder) };
        job.connect();
        job
    }

    fn connect(&mut self) {
        let [channels, _] = self.ranks.each_mut().map(|rank| rank.hear().parse().unwrap());
        for _ in 0_usize..channels {
            cross(&mut self.ranks, "");
        }
    }

    /// Waits until every connection has checked more messages than can be in flight.
    pub fn advance(&mut self) {
        let count = |answer: &str| answer.parse::<usize>().unwrap_or_else(|_| panic!("a rank {answer}"));
        for rank in 0..2 {
            let start = count(&self.ask_until(rank, |_| true));
            self.ask_until(rank, |answer| count(answer) > start + 3 * MAX_REQUESTS);
        }
    }

    /// Waits until a call of this rank's has failed, and returns its status and warning.
    pub fn failure(&mut self, rank: usize) -> String {
        self.ask_until(rank, |answer| answer.starts_with("failed"))
    }

    fn ask_until(&mut self, rank: usize, is_wanted: impl Fn(&str) -> bool) -> String {
        let start = Instant::now();
        loop {
            self.ranks[rank].tell("count");
            let answer = self.ranks[rank].hear();
            if is_wanted(&answer) {
                return answer;
            }
            assert!(start.elapsed() < PATIENCE, "rank {rank} is stuck at {answer}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Stops the traffic, and checks that all that was sent has come.
    pub fn drain(&mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.tell("stop"));
        cross(&mut self.ranks, "drain ");
        self.ranks.iter_mut().for_each(|rank| assert_eq!(rank.hear(), "drained"));
    }

    /// After `drain` or a failure: closes the communicator, and makes another in the same processes.
    pub fn rebuild(&mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.tell("again"));
        self.connect();
    }

    pub fn finish(mut self) -> Folder {
        self.drain();
        self.ranks.iter_mut().for_each(|rank| rank.tell("end"));
        self.ranks.into_iter().for_each(Actor::finish);
        self.folder
    }
}

impl Folder {
    pub fn log(&self) -> String {
        fs::read_to_string(self.0.path().join("log")).unwrap()
    }

    /// The links that the reports say have carried bytes, as in `tcp,verbs`.
    pub fn links(&self) -> String {
        let mut links = BTreeSet::new();
        for entry in fs::read_dir(self.0.path().join("reports")).unwrap() {
            let report = fs::read_to_string(entry.unwrap().path()).unwrap();
            let rows = report.strip_prefix("weftline-report 2 shut\n").expect("a finished report").lines();
            let used = rows.filter(|row| !row.ends_with(" 0"));
            links.extend(used.map(|row| row.split(' ').next().unwrap().to_owned()));
        }
        Vec::from_iter(links).join(",")
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprint!("The ranks' log:\n{}", self.log());
        }
    }
}
