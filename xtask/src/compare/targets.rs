//! What Weftline aims for on each row, and whether a run got there.

use std::collections::BTreeSet;

use super::cases::{
    self, CLEAR_TCP, COLLECTIVES, Case, KIB, KV, KV_TCP, MIB, PATTERNS, PERFTEST, TORCH, TORCH_TCP,
};
use super::contenders::{
    MPICH_ON_WEFTLINE, OPEN_MPI_ON_WEFTLINE, TLS, UCX, UCX_ON_WEFTLINE, WEFTLINE, WEFTLINE_FROM_C, family_of,
    runs_pattern,
};
use super::results::{Results, Role, Row};
use super::units::{figure, times};

/// The longest that a message may wait for a sender that has gone to compute.
const BURST_NS: f64 = 100e3;

/// A bound on a figure: the most for a time, the least for a rate.
#[derive(Clone, Copy)]
enum Goal {
    /// As a ratio to the best peer.
    Peer(f64),
    /// As a ratio to the best of the peers whose names start so. For UCX, those have no MPI above it.
    Named(&'static str, f64),
    /// As a ratio to the baseline.
    Baseline(f64),
    /// In the row's unit.
    Absolute(f64),
    /// A goal, with a harder ratio that is shown and not judged.
    Aiming(&'static Goal, f64),
}

/// Whose figure a target judges.
struct Subject {
    name: &'static str,
    goals: fn(&Case) -> &'static [Goal],
}

const SUBJECTS: &[Subject] = &[
    Subject { name: WEFTLINE, goals: native_goals },
    Subject { name: WEFTLINE_FROM_C, goals: native_goals },
    Subject { name: OPEN_MPI_ON_WEFTLINE, goals: open_mpi_goals },
    Subject { name: MPICH_ON_WEFTLINE, goals: mpi_goals },
];

fn open_mpi_goals(case: &Case) -> &'static [Goal] {
    use Goal::*;
    const MEDIUM: usize = 64 * KIB;
    match (case.link.as_str(), case.test.as_str(), case.size) {
        ("shm", "latency", 8) => &[Aiming(&Peer(1.0), 0.85)],
        ("shm", "rate", 8) => &[Aiming(&Peer(1.1), 1.5)],
        ("shm", "bandwidth", MEDIUM | MIB) => &[Aiming(&Peer(1.5), 2.5)],
        _ => mpi_goals(case),
    }
}

fn mpi_goals(case: &Case) -> &'static [Goal] {
    use Goal::*;
    match (case.link.as_str(), case.test.as_str(), case.size) {
        ("shm" | CLEAR_TCP, "latency" | "allreduce", 8) | (CLEAR_TCP, "bandwidth", MIB) => &[Peer(1.0)],
        ("shm", "rate", 8) => &[Peer(1.2)],
        ("shm", "bandwidth", MIB) => &[Peer(2.0)],
        (CLEAR_TCP, "rate", 8) => &[Peer(4.0)],
        (_, "burst", _) => &[Absolute(BURST_NS)],
        _ => &[],
    }
}

fn native_goals(case: &Case) -> &'static [Goal] {
    use Goal::*;
    const MEDIUM: usize = 64 * KIB;
    const LARGE: usize = 16 * MIB;
    match (case.link.as_str(), case.test.as_str(), case.size) {
        (TORCH, "allreduce-2" | "allreduce-4", ..=MEDIUM) => &[Aiming(&Peer(8.0), 20.0)],
        (TORCH, "allreduce-2" | "allreduce-4", MIB) => &[Aiming(&Peer(4.0), 8.0)],
        (TORCH, "allreduce-2" | "allreduce-4", _) => &[Aiming(&Peer(2.0), 4.0)],
        (TORCH, "ddp-2" | "ddp-4", _) => &[Peer(1.3)],
        (KV, "pages", _) => &[Peer(2.0)],
        (KV_TCP, "pages", _) => &[Peer(1.0)],
        (KV, "start", _) => &[Absolute(10_000.0)],
        (KV, "poll", _) => &[Absolute(300.0)],
        ("shm", "latency", 8) => &[Aiming(&Named(UCX, 0.9), 0.7), Baseline(1.2)],
        ("shm", "rate", 8) => &[Aiming(&Named(UCX, 1.5), 3.0)],
        ("shm", "bandwidth", MEDIUM | MIB | LARGE) => &[Aiming(&Peer(1.5), 2.5)],
        (_, "threads", _) => &[Aiming(&Named(UCX, 1.0), 2.0)],
        (_, "traced-latency", _) => &[Aiming(&Baseline(1.5), 1.2)],
        (_, "burst", _) => &[Absolute(BURST_NS)],
        ("tcp", "latency", 8) => &[Peer(1.15)],
        ("tcp", "rate", 8) => &[Peer(4.0)],
        ("tcp", "bandwidth", MIB) => &[Aiming(&Peer(0.7), 1.0), Named(TLS, 1.2)],
        (CLEAR_TCP, "latency", 8) => &[Peer(1.0), Baseline(1.1)],
        (CLEAR_TCP, "rate", 8) => &[Peer(10.0)],
        (CLEAR_TCP, "bandwidth", MEDIUM | MIB | LARGE) | ("shm" | CLEAR_TCP, "rewrite", _) => &[Peer(1.0)],
        ("udp", "latency", 8) => &[Peer(1.0)],
        ("udp", "bandwidth", MEDIUM | MIB | LARGE) => &[Peer(2.0)],
        ("shm", "stream-latency", _) => &[Baseline(0.2)],
        ("shm", "stream-bandwidth", _) => &[Baseline(2.0)],
        (CLEAR_TCP, "stream-latency", _) => &[Baseline(1.1)],
        (CLEAR_TCP, "stream-bandwidth", _) => &[Baseline(0.9)],
        ("shm", "rpc", _) => &[Baseline(1.4), Peer(0.1)],
        (CLEAR_TCP, "rpc", _) => &[Baseline(1.3)],
        (_, "python-latency", _) => &[Peer(1.0), Baseline(0.2)],
        (_, "python-bandwidth", _) => &[Baseline(0.9)],
        (_, "list", _) => &[Baseline(0.7)],
        (_, "idle", _) => &[Absolute(1.0)],
        (_, "one-core", _) => &[Absolute(10_000.0)],
        (_, "match-posted" | "match-unexpected", _) => &[Baseline(3.0)],
        _ => &[],
    }
}

/// One target, judged.
pub struct Verdict {
    pub link: String,
    pub row: String,
    pub goal: String,
    pub aim: String,
    pub measured: String,
    pub met: bool,
}

/// Judges every target whose figures are among the results.
pub fn judge(results: &Results) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    for link in results.links() {
        for subject in SUBJECTS {
            for row in results.rows_of(link) {
                verdicts
                    .extend((subject.goals)(&row.case).iter().filter_map(|goal| goal.judge(row, subject)));
            }
        }
        let summaries: &[_] = match link {
            PATTERNS => &[
                (OPEN_MPI_ON_WEFTLINE, Summary::Mean, 0.8),
                (OPEN_MPI_ON_WEFTLINE, Summary::Worst, 1.15),
                (MPICH_ON_WEFTLINE, Summary::Worst, 1.1),
            ],
            PERFTEST => &[(UCX_ON_WEFTLINE, Summary::Worst, 1.0)],
            _ => &[],
        };
        verdicts.extend(
            summaries.iter().filter_map(|&(name, summary, most)| summary.judge(results, link, name, most)),
        );
        verdicts.extend(sweeps(link).iter().filter_map(|sweep| sweep.judge(results, link)));
    }
    verdicts
}

impl Goal {
    fn judge(self, row: &Row, subject: &Subject) -> Option<Verdict> {
        let ours = row.named(subject.name)?;
        let verdict = |bound: f64, value: f64, goal: String, measured: String| Verdict {
            link: row.case.link.clone(),
            row: label(subject.name, &row.case.to_string()),
            aim: String::new(),
            goal: format!("{} {goal}", if row.more_is_better() { "≥" } else { "≤" }),
            measured,
            met: row.speed(value) >= row.speed(bound),
        };
        Some(match self {
            Self::Peer(bound) => {
                let (peer, ratio) = row.best_peer(ours, family_of(subject.name))?;
                verdict(
                    bound,
                    ratio,
                    format!("{bound}× best peer"),
                    format!("{} {}", times(ratio), peer.name),
                )
            }
            Self::Named(name, bound) => {
                let (peer, ratio) = row.best_peer(ours, name)?;
                verdict(bound, ratio, format!("{bound}× {name}"), format!("{} {}", times(ratio), peer.name))
            }
            Self::Baseline(bound) => {
                let (baseline, ratio) = row.baseline(ours)?;
                verdict(bound, ratio, format!("{bound}× {}", baseline.name), times(ratio))
            }
            Self::Absolute(bound) => {
                let value = ours.median()?;
                let mut measured = figure(value, &row.unit);
                // Meeting the bound may still be a loss.
                if let Some((peer, _)) = row.best_peer(ours, UCX) {
                    measured += &format!(", where {} takes {}", peer.name, figure(peer.median()?, &row.unit));
                }
                verdict(bound, value, figure(bound, &row.unit), measured)
            }
            Self::Aiming(goal, aim) => Verdict { aim: format!("{aim}×"), ..goal.judge(row, subject)? },
        })
    }
}

/// One figure for all of a link's rows, of their times as ratios to each row's best peer.
#[derive(Clone, Copy)]
enum Summary {
    Mean,
    Worst,
}

impl Summary {
    /// The figure, the slowest row, and how many are over `most`, unless some row is missing. Where `name` has not
    /// run, `subject` stands in for it.
    fn of(
        self,
        results: &Results,
        link: &str,
        [name, subject]: [&str; 2],
        most: f64,
    ) -> Option<(f64, Case, usize)> {
        let time = |case: Case| {
            let row = results.rows.iter().find(|row| row.case == case)?;
            let series = row.named(name).or(row.named(subject))?;
            Some((row.speed(row.best_peer(series, family_of(subject))?.1).recip(), case))
        };
        let ratios: Vec<_> = rows_for(subject, link).map(time).collect::<Option<_>>()?;
        let (worst, case) = ratios.iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
        let mean = ratios.iter().map(|(ratio, _)| ratio).sum::<f64>() / ratios.len() as f64;
        let over = ratios.iter().filter(|(ratio, _)| *ratio > most).count();
        Some((if matches!(self, Self::Mean) { mean } else { *worst }, case.clone(), over))
    }

    fn judge(self, results: &Results, link: &str, subject: &str, most: f64) -> Option<Verdict> {
        let (value, case, over) = self.of(results, link, [subject; 2], most)?;
        let (row, mut measured) = match self {
            Self::Mean => ("mean time", times(value)),
            Self::Worst => (
                "worst time",
                format!("{} at {case}; {over} of {} over", times(value), rows_for(subject, link).count()),
            ),
        };
        let floors =
            results.rows_of(link).flat_map(|row| row.with_role(Role::Baseline)).map(|series| &series.name);
        for floor in BTreeSet::from_iter(floors.filter(|name| family_of(name) == family_of(subject))) {
            let figure = self.of(results, link, [floor, subject], most)?.0;
            measured += &format!("; {} {}", floor.rsplit(" + ").next()?, times(figure));
        }
        let (row, goal) = (label(subject, row), format!("≤ {most}× best peer"));
        Some(Verdict { link: link.into(), row, goal, aim: String::new(), measured, met: value <= most })
    }
}

fn rows_for(subject: &str, link: &str) -> impl Iterator<Item = Case> {
    cases::all(link).into_iter().filter(|case| runs_pattern(subject, case))
}

fn label(subject: &str, row: &str) -> String {
    if subject == WEFTLINE { row.into() } else { format!("{subject}: {row}") }
}

/// A bound on the speeds of many rows, as ratios to each one's best peer: on the least of them, or else on their mean.
struct Sweep {
    subject: &'static str,
    name: String,
    /// How the rows' tests start.
    tests: Vec<&'static str>,
    is_mean: bool,
    least: f64,
    aim: f64,
}

fn sweeps(link: &str) -> Vec<Sweep> {
    let sweep = |subject, name: &str, tests: &[_], least, aim| Sweep {
        subject,
        name: name.into(),
        tests: tests.to_vec(),
        is_mean: false,
        least,
        aim,
    };
    match link {
        "shm" | CLEAR_TCP => [WEFTLINE, WEFTLINE_FROM_C]
            .into_iter()
            .flat_map(|subject| {
                ["latency", "bandwidth"]
                    .map(|test| sweep(subject, &format!("{test}, every size"), &[test], 0.9, 1.1))
            })
            .collect(),
        COLLECTIVES => vec![
            Sweep { is_mean: true, ..sweep(WEFTLINE_FROM_C, "mean", &[""], 1.3, 2.0) },
            sweep(WEFTLINE_FROM_C, "every row", &[""], 0.9, 2.0),
        ],
        TORCH => {
            let tests = ["allgather", "reducescatter", "broadcast", "alltoall"];
            vec![sweep(WEFTLINE, "the other collectives, every size", &tests, 1.5, 4.0)]
        }
        TORCH_TCP => vec![sweep(WEFTLINE, "every row", &[""], 0.9, 1.5)],
        _ => Vec::new(),
    }
}

impl Sweep {
    /// Unless some row is missing.
    fn judge(&self, results: &Results, link: &str) -> Option<Verdict> {
        let speed = |case: Case| {
            let row = results.rows.iter().find(|row| row.case == case)?;
            Some((row.speed(row.best_peer(row.named(self.subject)?, "")?.1), case))
        };
        let is_ours = |case: &Case| self.tests.iter().any(|test| case.test.starts_with(test));
        let speeds: Vec<_> =
            cases::all(link).into_iter().filter(is_ours).map(speed).collect::<Option<_>>()?;
        let (slowest, case) = speeds.iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
        let (value, measured) = if self.is_mean {
            let mean = speeds.iter().map(|(speed, _)| speed).sum::<f64>() / speeds.len() as f64;
            (mean, times(mean))
        } else {
            let under = speeds.iter().filter(|(speed, _)| *speed < self.least).count();
            let floor = results.rows.iter().find(|row| row.case == *case).and_then(|row| {
                let floor = row.baseline(row.named(self.subject)?)?.0;
                Some(format!("; {} {}", floor.name, times(row.speed(row.best_peer(floor, "")?.1))))
            });
            let floor = floor.filter(|_| link == COLLECTIVES).unwrap_or_default();
            (
                *slowest,
                format!("least {} at {case}{floor}; {under} of {} under", times(*slowest), speeds.len()),
            )
        };
        let (row, goal) = (label(self.subject, &self.name), format!("≥ {}× best peer's speed", self.least));
        Some(Verdict {
            link: link.into(),
            row,
            aim: format!("{}×", self.aim),
            goal,
            measured,
            met: value >= self.least,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::results::tests::row;
    use super::*;

    fn met(rows: Vec<Row>) -> Vec<bool> {
        judge(&Results::new(String::new(), Vec::new(), rows)).iter().map(|verdict| verdict.met).collect()
    }

    fn three(test: &str, size: usize, unit: &str, [ours, peer, floor]: [f64; 3]) -> Row {
        let series = [
            (WEFTLINE, Role::Ours, &[ours][..]),
            (UCX, Role::Peer, &[peer]),
            ("f", Role::Baseline, &[floor]),
        ];
        row(test, size, unit, &series)
    }

    #[test]
    fn latency_is_bounded_from_above_by_peer_and_floor() {
        assert_eq!(met(vec![three("latency", 8, "ns", [89.0, 100.0, 70.0])]), [true, false]);
        assert_eq!(met(vec![three("latency", 8, "ns", [91.0, 100.0, 80.0])]), [false, true]);
    }

    #[test]
    fn slow_baseline_does_not_excuse_a_bandwidth() {
        assert_eq!(met(vec![three("bandwidth", MIB, "MB/s", [15.0, 10.0, 40.0])]), [true]);
        assert_eq!(met(vec![three("bandwidth", MIB, "MB/s", [14.9, 10.0, 5.0])]), [false]);
    }

    #[test]
    fn c_is_judged_apart_from_rust() {
        let series = [
            (WEFTLINE, Role::Ours, &[15.0][..]),
            (WEFTLINE_FROM_C, Role::Ours, &[14.0]),
            (UCX, Role::Peer, &[10.0]),
        ];
        assert_eq!(met(vec![row("rate", 8, "msg/s", &series)]), [true, false]);
    }

    #[test]
    fn one_slow_pattern_misses_the_worst_though_the_mean_is_met() {
        for (slowest_ns, expected) in [(114.0, true), (116.0, false)] {
            let rows = cases::all(PATTERNS).into_iter().enumerate().map(|(index, case)| {
                let ours = [if index == 3 { slowest_ns } else { 50.0 }];
                let series =
                    [(OPEN_MPI_ON_WEFTLINE, Role::Ours, &ours[..]), ("Open MPI + sm", Role::Peer, &[100.0])];
                Row { case, ..row("", 8, "ns", &series) }
            });
            assert_eq!(met(rows.collect()), [true, expected]);
        }
    }

    #[test]
    fn a_floor_is_shown_beside_the_mean_and_gains_nothing_in_rows_that_it_lacks() {
        let rows = cases::all(PATTERNS).into_iter().enumerate().map(|(index, case)| {
            let series = [
                (OPEN_MPI_ON_WEFTLINE, Role::Ours, &[100.0][..]),
                ("Open MPI + sm", Role::Peer, &[100.0]),
                ("Open MPI + bare", Role::Baseline, &[50.0]),
            ];
            Row { case, ..row("", 8, "ns", &series[..2 + index % 2]) }
        });
        let verdicts = judge(&Results::new(String::new(), Vec::new(), rows.collect()));
        assert_eq!((verdicts[0].measured.as_str(), verdicts[0].met), ("1.00×; bare 0.75×", false));
    }

    #[test]
    fn one_slow_size_misses_the_sweep() {
        for (slowest_ns, expected) in [(111.0, true), (112.0, false)] {
            let sizes =
                cases::all("shm").into_iter().filter(|case| case.test == "latency").map(|case| case.size);
            let ours = |size| if size == KIB { slowest_ns } else { 50.0 };
            let rows = sizes.map(|size| three("latency", size, "ns", [ours(size), 100.0, 50.0]));
            assert_eq!(met(rows.collect()), [true, true, expected]);
        }
    }
}
