//! Sorts endpoints into jobs and processes, and works out who waits for whom.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use petgraph::unionfind::UnionFind;
use weftline::status::{Snapshot, Standing, Wait, What, Who};

use crate::output::plain;

/// A program that has called this lately is taken to be in a call, since some wait in slices.
const LATELY_S: f64 = 0.25;
const SILENT: &str = "does not answer: it is stopped, or cannot be reached";
const REFUSES: &str =
    "will not say what it does: it is in no job or group with its peer, and has another key file";

/// One endpoint, now and a moment before.
pub struct Observed {
    now: Snapshot,
    before: Option<Snapshot>,
    /// Why it has said nothing.
    silence: Option<String>,
}

impl Observed {
    pub fn new(before: Option<Snapshot>, now: Snapshot) -> Self {
        Self { before: before.filter(|it| !it.refuses), silence: now.refuses.then(|| REFUSES.into()), now }
    }

    pub fn silent(known: Snapshot, why: &str) -> Self {
        Self { now: known, before: None, silence: Some(why.into()) }
    }

    fn has_moved(&self) -> bool {
        self.before.as_ref().is_some_and(|before| before.moved != self.now.moved)
    }

    /// The share of the time between the two that its program spent outside Weftline.
    fn share_away(&self) -> Option<f64> {
        let (before, now) = (self.before.as_ref()?, &self.now);
        Some(((now.away_s - before.away_s) / (now.uptime_s - before.uptime_s)).clamp(0.0, 1.0))
            .filter(|it| it.is_finite())
    }

    /// The waits that hold its program up.
    fn stuck(&self, least_age_s: f64) -> Vec<&Wait> {
        let is_in_call = self.now.idle_s < LATELY_S;
        let polls_in_vain = is_in_call && !self.has_moved();
        let old = self.now.waits.iter().filter(|wait| !wait.what.is_held() && wait.age_s >= least_age_s);
        let is_certain = |wait: &&Wait| {
            // A thread that serves anyone is only idle, as long as others are at work.
            (wait.blocks && (wait.peer.is_some() || polls_in_vain))
                || matches!(wait.what, What::Collective | What::Call)
                || (is_in_call && wait.subject.name.starts_with("MPI_"))
        };
        let (certain, mut others): (Vec<_>, Vec<_>) = old.partition(is_certain);
        if !certain.is_empty() || !polls_in_vain {
            return certain;
        }
        // One that polls may have posted a receive long ago, for much later.
        let newest = others.iter().map(|wait| wait.age_s).fold(f64::INFINITY, f64::min);
        others.retain(|wait| wait.age_s <= 1.25 * newest + least_age_s);
        others
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    /// With words that follow its name.
    Silent(String),
    /// It last called this many seconds ago.
    Away(f64),
    Moving,
    /// It is in a call, and nothing moves.
    Still,
}

pub struct Process {
    pub who: Who,
    pub state: State,
    pub share_away: Option<f64>,
    /// What holds it up, each with the process that it waits for, if that is known.
    pub stuck: Vec<(Wait, Option<usize>)>,
    /// Messages and calls that it has not taken, each with its sender.
    pub held: Vec<(Wait, Option<usize>)>,
    pub groups: Vec<Standing>,
}

pub struct Job {
    endpoints: Vec<Observed>,
    pub(super) processes: Vec<Process>,
    /// The ranks of which nothing is known.
    pub(super) unreached: Vec<u32>,
}

/// Endpoints are of one job if they share a launcher, a group or a process, or one names the other.
pub fn jobs(mut all: Vec<Observed>, least_age_s: f64) -> Vec<Job> {
    add_named_peers(&mut all);
    let (mut sets, mut first_with) = (UnionFind::new(all.len()), HashMap::new());
    for (index, Observed { now, silence, .. }) in all.iter().enumerate() {
        let launcher = now.job.iter().map(|job| job.name.clone()).filter(|name| !name.is_empty());
        let groups = now.groups.iter().map(|standing| standing.group.clone());
        let process =
            (now.who.pid != 0 && silence.is_none()).then(|| format!("{} {}", now.who.host, now.who.pid));
        let names = now.parties().map(|peer| &peer.endpoint).chain([&now.endpoint]).cloned();
        for bond in launcher.chain(groups).chain(process).chain(names) {
            sets.union(*first_with.entry(bond).or_insert(index), index);
        }
    }
    let mut jobs = BTreeMap::<_, Vec<_>>::new();
    all.into_iter()
        .enumerate()
        .for_each(|(index, it)| jobs.entry(sets.find_mut(index)).or_default().push(it));
    // A stranger that refuses, and that nobody waits for, is no job of this user's.
    let ours = jobs.into_values().filter(|endpoints| endpoints.iter().any(|it| !it.now.refuses));
    let mut jobs = Vec::from_iter(ours.map(|endpoints| Job::new(endpoints, least_age_s)));
    jobs.sort_by_key(|job| (!job.is_stuck(), std::cmp::Reverse(job.processes.len())));
    jobs
}

/// Adds the endpoints that others name and that have not answered, and gives silent ones the ranks that others know.
fn add_named_peers(all: &mut Vec<Observed>) {
    let mut places: HashMap<_, _> =
        all.iter().enumerate().map(|(index, it)| (it.now.endpoint.clone(), index)).collect();
    let awaited = |it: &Observed| Vec::from_iter(it.now.waits.iter().flat_map(|wait| wait.peer.clone()));
    let ranks = |it: &Observed| Vec::from_iter(it.now.peers.iter().filter(|_| it.now.job.is_some()).cloned());
    for party in Vec::from_iter(all.iter().flat_map(awaited).chain(all.iter().flat_map(ranks))) {
        let place = *places.entry(party.endpoint.clone()).or_insert_with(|| {
            all.push(Observed::silent(
                Snapshot { endpoint: party.endpoint.clone(), ..Snapshot::default() },
                SILENT,
            ));
            all.len() - 1
        });
        let Observed { now, silence: Some(silence), .. } = &mut all[place] else { continue };
        if let Some(who) = party.who.filter(|_| now.who.rank.is_none()) {
            now.who = who;
        }
        if let Some(trouble) = party.trouble.filter(|_| silence == SILENT) {
            *silence = trouble;
        }
    }
    for Observed { now, .. } in all.iter_mut().filter(|it| it.now.who == Who::default()) {
        now.who = Who::unknown(&now.endpoint);
    }
}

impl Job {
    fn new(endpoints: Vec<Observed>, least_age_s: f64) -> Self {
        let mut by_who = BTreeMap::<_, Vec<_>>::new();
        endpoints.iter().for_each(|it| by_who.entry(&it.now.who).or_default().push(it));
        let (mut by_name, mut by_rank) = (HashMap::new(), HashMap::new());
        for (index, (who, own)) in by_who.iter().enumerate() {
            by_name.extend(own.iter().map(|it| (&it.now.endpoint, index)));
            by_rank.extend(who.rank.map(|rank| (rank, index)));
        }
        let with_target = |wait: &Wait| {
            let named = wait.peer.as_ref().and_then(|peer| by_name.get(&peer.endpoint));
            (wait.clone(), named.or_else(|| by_rank.get(&wait.rank_in_tag()?)).copied())
        };
        let process = |(&who, own): (&&Who, &Vec<&Observed>)| {
            let heard = Vec::from_iter(own.iter().filter(|it| it.silence.is_none()));
            let idle_s = heard.iter().map(|it| it.now.idle_s).fold(f64::INFINITY, f64::min);
            let state = match &own[0].silence {
                Some(why) if heard.is_empty() => State::Silent(why.clone()),
                _ if idle_s >= LATELY_S => State::Away(idle_s),
                _ if heard.iter().any(|it| it.has_moved()) => State::Moving,
                _ => State::Still,
            };
            Process {
                who: who.clone(),
                state,
                share_away: heard.iter().filter_map(|it| it.share_away()).reduce(f64::min),
                stuck: heard.iter().flat_map(|it| it.stuck(least_age_s)).map(with_target).collect(),
                held: heard
                    .iter()
                    .flat_map(|it| &it.now.waits)
                    .filter(|it| it.what.is_held())
                    .map(with_target)
                    .collect(),
                groups: heard.iter().flat_map(|it| it.now.groups.clone()).collect(),
            }
        };
        let processes = by_who.iter().map(process).collect();
        let size = endpoints.iter().filter_map(|it| Some(it.now.job.as_ref()?.size)).max().unwrap_or(0);
        let unreached = (0..size.min(1 << 24)).filter(|rank| !by_rank.contains_key(rank)).collect();
        Self { processes, unreached, endpoints }
    }

    pub fn has_endpoint(&self, name: &str) -> bool {
        self.endpoints.iter().any(|it| it.now.endpoint == name)
    }

    /// The answers.
    pub fn snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        self.endpoints.iter().filter(|it| it.silence.is_none()).map(|it| &it.now)
    }

    /// Whether some process has been held up for a while.
    pub fn is_stuck(&self) -> bool {
        self.processes.iter().any(|process| !process.stuck.is_empty())
    }

    /// Such as `app, 4 ranks on 2 hosts`.
    pub fn title(&self) -> String {
        let program = self.endpoints.iter().map(|it| &it.now.program).find(|it| !it.is_empty());
        let hosts =
            BTreeSet::from_iter(self.processes.iter().filter(|it| it.who.is_known()).map(|it| &it.who.host));
        let has_ranks = self.processes.iter().all(|it| it.who.rank.is_some());
        let count = self.processes.len() + self.unreached.len();
        let noun =
            [["process", "processes"], ["rank", "ranks"]][usize::from(has_ranks)][usize::from(count > 1)];
        let place = match Vec::from_iter(hosts)[..] {
            _ if !self.unreached.is_empty() => String::new(),
            [host] => format!(" on host {host}"),
            ref hosts => format!(" on {} hosts", hosts.len()),
        };
        plain(&format!("{}, {count} {noun}{place}", program.map_or("A job", String::as_str)))
    }
}
