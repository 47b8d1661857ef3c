//! Puts what holds a job up into sentences, causes first.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::graph::DiGraph;
use serde::Serialize;
use weftline::status::words::{age, listed};
use weftline::status::{Wait, What};

use super::job::{Job, Process, State};
use super::names::{capitalized, names, runs};
use crate::output::plain;

/// So many findings of one kind are shown, and so many processes or waits are described within one.
const FEW: usize = 3;
/// A straggler is outside Weftline for this much more of the time than most others.
const STRAGGLERS_LEAD: f64 = 0.4;
/// And it has called within the time that the job was watched.
const LONGEST_LAG_S: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A message has come, and its receiver waits for another like it.
    Mismatch,
    Collective,
    Cycle,
    /// Processes wait for one that itself waits for nothing, or for anyone.
    Wait,
    /// They wait for others that wait.
    Behind,
    Silent,
    Straggler,
    /// Nothing is stuck, or it cannot be seen.
    Remark,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub text: String,
    /// The ranks that wait, and those that they wait for.
    pub waiting: Vec<u32>,
    pub awaited: Vec<u32>,
}

/// The findings' sentences, in which a count stands for most of each kind. It names the option that shows them, if any does.
pub fn sentences(findings: Vec<Finding>, option: Option<&str>) -> Vec<String> {
    let (mut lines, hint) =
        (Vec::new(), option.map_or(String::new(), |option| format!(", which {option} shows")));
    for alike in findings.chunk_by(|one, next| one.kind == next.kind) {
        let shown = if alike.len() > FEW + 1 { FEW } else { alike.len() };
        lines.extend(alike[..shown].iter().map(|finding| finding.text.clone()));
        lines.extend(
            (shown < alike.len()).then(|| format!("There are {} more like that{hint}.", alike.len() - shown)),
        );
    }
    lines
}

/// Indices into the job's processes.
type Set = BTreeSet<usize>;

/// Some processes that wait for one thing, those that they wait for, and the longest that any has.
struct Waiters<'a> {
    set: Set,
    targets: Set,
    example: &'a Wait,
    longest_s: f64,
}

/// One wait: its process, and that which it waits for.
type Edge<'a> = (usize, &'a Wait, Option<usize>);

fn grouped<'a, K: Ord>(
    edges: impl Iterator<Item = Edge<'a>>,
    key: impl Fn(Edge<'a>) -> K,
) -> Vec<Waiters<'a>> {
    let mut groups = BTreeMap::new();
    for edge @ (from, wait, to) in edges {
        let empty = || Waiters { set: Set::new(), targets: Set::new(), example: wait, longest_s: 0.0 };
        let group = groups.entry(key(edge)).or_insert_with(empty);
        group.set.insert(from);
        group.targets.extend(to);
        group.longest_s = group.longest_s.max(wait.age_s);
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|group| std::cmp::Reverse(group.set.len()));
    groups
}

fn agreeing(set: &Set, one: &'static str, many: &'static str) -> &'static str {
    if set.len() == 1 { one } else { many }
}

/// The findings so far, and the processes that they have accounted for.
struct Writer<'a> {
    job: &'a Job,
    findings: Vec<Finding>,
    named: Set,
}

impl Job {
    pub fn findings(&self) -> Vec<Finding> {
        let mut writer = Writer { job: self, findings: Vec::new(), named: Set::new() };
        writer.mismatches();
        writer.collectives();
        writer.cycles();
        writer.waits();
        writer.silences();
        if !writer.straggler() && !self.is_stuck() {
            writer.all_clear();
        }
        writer.blind_spots();
        writer.findings
    }
}

impl<'a> Writer<'a> {
    fn processes(&self) -> impl Iterator<Item = (usize, &'a Process)> + use<'a> {
        self.job.processes.iter().enumerate()
    }

    fn edges(&self) -> impl Iterator<Item = Edge<'a>> + use<'a> {
        self.processes()
            .flat_map(|(from, process)| process.stuck.iter().map(move |(wait, to)| (from, wait, *to)))
    }

    fn those(&self, is_chosen: impl Fn(usize, &Process) -> bool) -> Set {
        self.processes()
            .filter(|&(index, process)| is_chosen(index, process))
            .map(|(index, _)| index)
            .collect()
    }

    fn names(&self, set: &Set) -> String {
        names(set.iter().map(|&index| &self.job.processes[index].who))
    }

    fn name(&self, index: usize) -> String {
        self.names(&[index].into())
    }

    fn whom(&self, wait: &Wait, target: Option<usize>) -> String {
        target.map_or_else(|| wait.whom(), |target| self.name(target))
    }

    fn add(&mut self, kind: Kind, (waiting, awaited): (&Set, &Set), text: String) {
        let ranks = |set: &Set| set.iter().filter_map(|&index| self.job.processes[index].who.rank).collect();
        let text = plain(&capitalized(&text));
        self.findings.push(Finding { kind, text, waiting: ranks(waiting), awaited: ranks(awaited) });
        // A mismatch leaves the rest of the story to be told, as does naming a process that itself waits.
        if kind != Kind::Mismatch {
            self.named.extend(
                waiting.iter().chain(awaited.iter().filter(|&&it| self.job.processes[it].stuck.is_empty())),
            );
        }
    }

    /// What a process is doing, as words that follow its name.
    fn doing(&self, process: &Process) -> String {
        match (&process.state, process.stuck.first()) {
            (State::Silent(why), _) => why.clone(),
            (_, Some((wait, _))) if wait.subject.is_collective => format!("is in {}", wait.subject),
            (_, Some((wait, to))) => format!("waits for {} {}", self.whom(wait, *to), wait.occasion()),
            (&State::Away(idle_s), _) => format!("last called Weftline {} ago", age(idle_s)),
            (State::Moving, _) => "is busy with other messages".into(),
            (State::Still, _) => "is in a call with no operation pending".into(),
        }
    }

    /// Such as `rank 2 on host b, which is stopped`.
    fn described(&self, set: &Set) -> String {
        let one = |&index: &usize| {
            let process = &self.job.processes[index];
            format!("{}, which {}", process.who, self.doing(process))
        };
        match set.first() {
            Some(first) if set.len() > FEW => format!("{}. The first is {}", self.names(set), one(first)),
            _ => Vec::from_iter(set.iter().map(one)).join("; and for "),
        }
    }

    fn mismatches(&mut self) {
        for (index, process) in self.processes() {
            let receives = process.stuck.iter().filter(|(wait, _)| {
                matches!(wait.what, What::Receive | What::Probe) && !wait.subject.is_collective
            });
            let messages = || {
                process
                    .held
                    .iter()
                    .filter(|(held, _)| held.what == What::Unexpected && !held.subject.is_collective)
            };
            let near_miss = receives
                .flat_map(|receive| messages().map(move |message| (receive, message)))
                .find(|((wait, awaited), (held, sender))| {
                    awaited.is_none() || awaited == sender || wait.subject.name == held.subject.name
                });
            let Some(((wait, awaited), (held, sender))) = near_miss else { continue };
            let holding = format!("{} from {}", held.holding(), self.whom(held, *sender));
            let from = if awaited == sender {
                String::new()
            } else {
                format!(" from {}", self.whom(wait, *awaited))
            };
            let text = format!("{} holds {holding}, and waits for {}{from}.", self.name(index), wait.subject);
            self.add(Kind::Mismatch, (&[index].into(), &sender.iter().copied().collect()), text);
        }
    }

    fn collectives(&mut self) {
        let mut found = Vec::new();
        let edges = self.edges().filter(|edge| edge.1.subject.is_collective);
        for Waiters { set, targets, example, longest_s } in
            grouped(edges, |(_, it, _)| (&it.subject.group, it.subject.to_string()))
        {
            let subject = &example.subject;
            let standing =
                |process: &Process| process.groups.iter().find(|it| it.group == subject.group).cloned();
            let mut absent = self.those(|index, process| match standing(process) {
                Some(standing) => standing.started < subject.number,
                None => targets.contains(&index) && !set.contains(&index),
            });
            if absent.is_empty() && !subject.group.is_empty() {
                // They have started it, and are held up in an earlier one.
                absent = targets.difference(&set).copied().collect();
            } else if absent.is_empty() && subject.scope.is_empty() {
                // An MPI's tags may not name the rank, and some of its ranks wait where we cannot see them.
                absent = self.those(|index, it| {
                    !set.contains(&index) && (it.state != State::Still || !it.stuck.is_empty())
                });
            }
            let inside = format!(
                "{} {} been in it for {}",
                self.names(&set),
                agreeing(&set, "has", "have"),
                age(longest_s)
            );
            let text = match absent.is_empty() {
                true => format!(
                    "{subject} has not ended, and no rank is known to be missing. {}.",
                    capitalized(&inside)
                ),
                false => {
                    format!("{subject} waits for {}. {}.", self.described(&absent), capitalized(&inside))
                }
            };
            found.push((set, absent, text));
        }
        // An MPI builds some collectives from others, and the one that lacks a rank is the cause of the rest.
        found.sort_by_key(|(_, absent, _)| absent.iter().all(|&it| !self.job.processes[it].stuck.is_empty()));
        found.into_iter().for_each(|(set, absent, text)| self.add(Kind::Collective, (&set, &absent), text));
    }

    fn cycles(&mut self) {
        let graph = DiGraph::<(), ()>::from_edges(
            self.edges().filter_map(|(from, _, to)| Some((from as u32, to? as u32))),
        );
        let mut cycles = Vec::from_iter(
            petgraph::algo::kosaraju_scc(&graph)
                .iter()
                .map(|nodes| Set::from_iter(nodes.iter().map(|node| node.index()))),
        );
        cycles.sort_by_key(|set| (std::cmp::Reverse(set.len()), set.first().copied()));
        for set in cycles {
            let stuck = |&from: &usize| {
                self.job.processes[from].stuck.iter().map(move |(wait, to)| (from, wait, *to))
            };
            let inside = Vec::from_iter(
                set.iter().flat_map(stuck).filter(|edge| edge.2.is_some_and(|to| set.contains(&to))),
            );
            // Ranks in collectives wait for each other by design.
            if inside.iter().all(|edge| edge.1.subject.is_collective) {
                continue;
            }
            let shortest = age(inside.iter().map(|edge| edge.1.age_s).fold(f64::INFINITY, f64::min));
            let (who, occasion) = (self.names(&set), inside[0].1.occasion());
            let text = if set.len() == 1 {
                format!("{who} has waited for itself {occasion}, for {shortest}.")
            } else if inside.iter().all(|edge| edge.1.occasion() == occasion) {
                format!("{who} wait for each other in a cycle, {occasion}, for {shortest}.")
            } else {
                format!(
                    "{who} wait for each other in a cycle, for {shortest}: {}.",
                    self.spelled_out(&inside)
                )
            };
            self.add(Kind::Cycle, (&set, &set), text);
        }
    }

    fn spelled_out(&self, edges: &[Edge<'_>]) -> String {
        let step = |&(from, wait, to): &Edge<'_>| {
            format!("{} waits for {} {}", self.name(from), self.whom(wait, to), wait.occasion())
        };
        let steps =
            edges.iter().take(FEW + 1).map(step).chain((edges.len() > FEW + 1).then(|| "so on".into()));
        listed(&Vec::from_iter(steps))
    }

    fn waits(&mut self) {
        let job = self.job;
        let ends_a_chain = |edge: &Edge<'_>| edge.2.is_none_or(|to| job.processes[to].stuck.is_empty());
        let edges = self.edges().filter(|edge| !edge.1.subject.is_collective && ends_a_chain(edge));
        for Waiters { set, targets, example, longest_s } in
            grouped(edges, |(_, it, to)| (to, it.whom(), it.occasion()))
        {
            let whom = targets
                .first()
                .map_or_else(|| example.whom(), |&target| job.processes[target].who.to_string());
            let verb = agreeing(&set, "has", "have");
            let mut text = format!(
                "{} {verb} waited {} for {whom} {}.",
                self.names(&set),
                age(longest_s),
                example.occasion()
            );
            if let Some(&target) = targets.first() {
                let (name, process) = (capitalized(&self.name(target)), &job.processes[target]);
                let is_queued =
                    |(held, _): &(Wait, _)| held.what == What::Request && held.subject == example.subject;
                text += &match example.what {
                    What::Call if matches!(process.state, State::Silent(_)) => {
                        format!(" {name} {}.", self.doing(process))
                    }
                    What::Call if process.held.iter().any(is_queued) => {
                        format!(" {name} has not taken it from its queue, and {}.", self.doing(process))
                    }
                    What::Call => format!(" {name} has taken it, and its handler has not answered."),
                    _ => format!(" {name} {}.", self.doing(process)),
                };
            }
            self.add(Kind::Wait, (&set, &targets), text);
        }
        let behind = self.those(|index, it| !it.stuck.is_empty() && !self.named.contains(&index));
        let edges = Vec::from_iter(self.edges().filter(|edge| behind.contains(&edge.0)));
        let text = match edges.len() {
            0 => return,
            1..=FEW => format!("Behind that, {}.", self.spelled_out(&edges)),
            _ => format!("{} {} behind that.", self.names(&behind), agreeing(&behind, "waits", "wait")),
        };
        self.add(Kind::Behind, (&behind, &Set::new()), text);
    }

    fn silences(&mut self) {
        let mut by_cause = BTreeMap::<_, Set>::new();
        for (index, process) in self.processes().filter(|(index, _)| !self.named.contains(index)) {
            if let State::Silent(why) = &process.state {
                by_cause.entry(why).or_default().insert(index);
            }
        }
        for (why, set) in by_cause {
            let text = match Vec::from_iter(set.iter().copied())[..] {
                [only] => format!("{} {why}.", self.job.processes[only].who),
                _ => format!("Each of {} {why}.", self.names(&set)),
            };
            self.add(Kind::Silent, (&Set::new(), &set), text);
        }
        if !self.job.unreached.is_empty() {
            let awaited = self.job.unreached.clone();
            let text = format!(
                "No answer came from {}, to which no rank that answered has a path. It may have ended, be stopped, or not have opened an endpoint.",
                runs(awaited.iter().copied())
            );
            self.findings.push(Finding { kind: Kind::Silent, text, waiting: Vec::new(), awaited });
        }
    }

    /// Returns whether there is one.
    fn straggler(&mut self) -> bool {
        let moving = self.those(|_, it| it.state == State::Moving);
        let mut shares = Vec::from_iter(self.job.processes.iter().filter_map(|it| it.share_away));
        shares.sort_by(f64::total_cmp);
        let usual = shares.get(shares.len().saturating_sub(1) / 2).copied().unwrap_or(1.0);
        let slow = self.those(|_, it| it.share_away.is_some_and(|share| share >= usual + STRAGGLERS_LEAD));
        let has_come = |&index: &usize| !matches!(self.job.processes[index].state, State::Away(idle_s) if idle_s > LONGEST_LAG_S);
        if let (Some(&first), false, true) = (slow.first(), moving.is_empty(), slow.iter().all(has_come)) {
            let who =
                if slow.len() == 1 { self.job.processes[first].who.to_string() } else { self.names(&slow) };
            let least =
                slow.iter().filter_map(|&index| self.job.processes[index].share_away).fold(1.0, f64::min);
            let text = format!(
                "The job moves, at the pace of {who}. In the last second {} spent {:.0}% of the time outside Weftline, while most others spent {:.0}% or more waiting in it.",
                agreeing(&slow, "it", "each"),
                100.0 * least,
                100.0 * (1.0 - usual)
            );
            self.add(Kind::Straggler, (&moving.difference(&slow).copied().collect(), &slow), text);
            return true;
        }
        false
    }

    fn all_clear(&mut self) {
        let (none, moving) = (Set::new(), self.those(|_, it| it.state == State::Moving));
        let idle_s =
            |process: &Process| if let State::Away(idle_s) = process.state { Some(idle_s) } else { None };
        let away = self.those(|_, it| idle_s(it).is_some());
        if self.job.processes.iter().all(|it| matches!(it.state, State::Silent(_))) {
            return;
        }
        let mut text = String::from("Nothing has waited for long in Weftline.");
        if !moving.is_empty() {
            text += " Messages are moving.";
        }
        if let Some(least_s) = self.job.processes.iter().filter_map(idle_s).reduce(f64::min) {
            let or_more = agreeing(&away, "", " or more");
            text += &format!(
                " {} last called it {} ago{or_more}.",
                capitalized(&self.names(&away)),
                age(least_s)
            );
        }
        self.add(Kind::Remark, (&none, &none), text);
    }

    /// The ranks that an MPI keeps polling, for something that it has not told us of.
    fn blind_spots(&mut self) {
        let Some(dialect) = self.job.snapshots().map(|it| it.dialect).find(|it| it.is_mpi()) else { return };
        let set = self.those(|_, it| it.state == State::Still && it.stuck.is_empty());
        let place = match dialect.is_mpich() {
            true => "MPICH's own shared memory, which `weftline run --rank-per-node` would replace",
            false => "a window in shared memory",
        };
        if !set.is_empty() {
            let verb = agreeing(&set, "waits", "wait");
            let text = format!(
                "{} {verb} in the MPI for something that Weftline does not see, such as a probe or {place}.",
                self.names(&set)
            );
            self.add(Kind::Remark, (&set, &Set::new()), text);
        }
    }
}
