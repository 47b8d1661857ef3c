//! `weftline why`: asks every rank of the jobs on this host what it waits for, and says what is wrong.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use weftline::status::{Question, Snapshot, Survey};

use crate::ask::{self, Endpoint};
use crate::diagnosis::{self, Job, Observed};
use crate::output;

/// Two answers this far apart show who moves. What has waited for less is not stuck.
const WATCH: Duration = Duration::from_secs(1);
/// Answers are fetched this often, until all have come or none has for the second time. A peer that keeps sending
/// them is given the third.
const FETCH_GAP: Duration = Duration::from_millis(20);
const QUIET: Duration = Duration::from_millis(1500);
const LONGEST_SURVEY: Duration = Duration::from_secs(60);
/// On a host that is slow to answer, it must also have been quiet for this many of the slowest fetches.
const QUIET_FETCHES: u32 = 4;

#[derive(clap::Args)]
pub struct Args {
    /// Ask only the job of this process [default: all this user's jobs that have a process on this host]
    pid: Option<u32>,
    /// Print every finding, and not only the first few of each kind
    #[arg(long)]
    all: bool,
    /// Print the findings, and each endpoint's answer, as JSON
    #[arg(long)]
    json: bool,
}

/// What one question has brought, by the endpoints' names.
#[derive(Default)]
struct Answers {
    snapshots: BTreeMap<String, Snapshot>,
    /// The endpoints of this host that gave none.
    silent: Vec<Endpoint>,
}

impl Answers {
    /// Whether some job has a rank that has not answered.
    fn lack_ranks(&self) -> bool {
        let mut jobs = BTreeMap::<_, HashSet<_>>::new();
        for snapshot in self.snapshots.values() {
            if let Some((job, rank)) = snapshot.job.as_ref().zip(snapshot.who.rank) {
                jobs.entry((&job.name, job.size)).or_default().insert(rank);
            }
        }
        jobs.iter().any(|(&(_, size), ranks)| ranks.len() < size as usize)
    }

    /// Whether an answer names an endpoint that may yet give its own.
    fn lack_peers(&self) -> bool {
        let mut named = self.snapshots.values().flat_map(Snapshot::parties);
        named.any(|peer| peer.trouble.is_none() && !self.snapshots.contains_key(&peer.endpoint))
    }
}

fn survey(endpoints: &[Endpoint], is_wide: bool) -> Result<Answers> {
    let question = Question::Job(Survey { id: getrandom::u64()?, is_wide });
    let (mut answers, mut asked, began) = (Answers::default(), endpoints.to_vec(), Instant::now());
    let (mut last_news, mut quiet) = (began, QUIET);
    loop {
        let (mut has_news, silent, fetched) = (false, answers.silent.len(), Instant::now());
        for (endpoint, answer) in ask::ask(&std::mem::take(&mut asked), question) {
            let Some(snapshots) = answer else {
                answers.silent.push(endpoint);
                continue;
            };
            asked.push(endpoint);
            for snapshot in snapshots {
                // It may refuse one peer and answer another.
                if answers
                    .snapshots
                    .get(&snapshot.endpoint)
                    .is_none_or(|old| old.refuses && !snapshot.refuses)
                {
                    answers.snapshots.insert(snapshot.endpoint.clone(), snapshot);
                    (has_news, last_news) = (true, Instant::now());
                }
            }
        }
        if answers.silent.len() == silent {
            quiet = quiet.max(fetched.elapsed() * QUIET_FETCHES);
        }
        let is_whole = !(has_news || answers.lack_ranks() || answers.lack_peers());
        if is_whole || last_news.elapsed() > quiet || began.elapsed() > LONGEST_SURVEY {
            return Ok(answers);
        }
        std::thread::sleep(FETCH_GAP);
    }
}

fn observe(endpoints: &[Endpoint]) -> Result<Vec<Observed>> {
    // Endpoints that no launcher or group has joined know each other by it. If it cannot be made, they say that they refuse.
    weftline::status::make_key_file();
    let mut first = survey(endpoints, false)?;
    std::thread::sleep(WATCH);
    let heard = Vec::from_iter(endpoints.iter().filter(|it| !first.silent.contains(it)).cloned());
    let second = survey(&heard, first.lack_ranks())?;
    let silent =
        first.silent.iter().chain(&second.silent).filter(|it| !second.snapshots.contains_key(&it.name));
    let mut all = Vec::from_iter(silent.map(|it| Observed::silent(it.stand_in(), ask::silence(it.pid))));
    all.extend(
        second.snapshots.into_values().map(|now| Observed::new(first.snapshots.remove(&now.endpoint), now)),
    );
    Ok(all)
}

pub fn run(args: &Args) -> Result<()> {
    let wanted = args.pid.map(ask::endpoints_of).transpose()?;
    // A rank may have no path to the others of its host, so all are asked.
    let endpoints = ask::endpoints(wanted.is_some())?;
    ensure!(
        !endpoints.is_empty(),
        "this user has no endpoint open on this host: run this on a host of the job, in its network namespace. \
         An MPI job uses Weftline only under `weftline run`"
    );
    let mut jobs = diagnosis::jobs(observe(&endpoints)?, WATCH.as_secs_f64());
    jobs.retain(|job| {
        wanted.as_ref().is_none_or(|wanted| wanted.iter().any(|it| job.has_endpoint(&it.name)))
    });
    ensure!(!jobs.is_empty(), "the job has ended");
    if args.json {
        let describe = |job: &Job| {
            let endpoints = Vec::from_iter(job.snapshots());
            json!({ "title": job.title(), "is_stuck": job.is_stuck(), "findings": job.findings(), "endpoints": endpoints })
        };
        return output::print_json(
            &json!({ "version": 1, "jobs": Vec::from_iter(jobs.iter().map(describe)) }),
        );
    }
    let section = |job: &Job| {
        let sentences = match args.all {
            true => job.findings().into_iter().map(|finding| finding.text).collect(),
            false => diagnosis::sentences(job.findings(), Some("--all")),
        };
        format!("{}:\n{}", job.title(), sentences.iter().map(|it| output::wrapped(it)).collect::<String>())
    };
    output::print(Vec::from_iter(jobs.iter().map(section)).join("\n").trim_end())
}
