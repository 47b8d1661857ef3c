//! What Weftline aims for on each row, and whether a run got there.

use super::cases::{self, Case, KIB, MIB};
use super::contenders::{MPICH_ON_WEFTLINE, OPEN_MPI_ON_WEFTLINE, WEFTLINE, family_of};
use super::report::{figure, times};
use super::results::{Results, Role, Row};

/// No size may be slower than this share of the best peer's speed.
const SLOWEST_SHARE: f64 = 0.95;
/// Where the floor itself is too low for a target, this share of the floor meets it.
const FLOOR_SHARE: f64 = 0.9;

/// A bound on a figure: the most for a time, the least for a rate.
#[derive(Clone, Copy)]
enum Goal {
    /// As a ratio to the best peer.
    Peer(f64),
    /// As `Peer`, but no more than the floor allows.
    PeerOrFloor(f64),
    /// As a ratio to the baseline.
    Baseline(f64),
    /// In the row's unit.
    Absolute(f64),
}

/// Whose figure a target judges.
struct Subject {
    name: &'static str,
    goals: fn(&Case) -> &'static [Goal],
}

const SUBJECTS: &[Subject] = &[
    Subject { name: WEFTLINE, goals: native_goals },
    Subject { name: OPEN_MPI_ON_WEFTLINE, goals: mpi_goals },
    Subject { name: MPICH_ON_WEFTLINE, goals: mpi_goals },
];

fn mpi_goals(case: &Case) -> &'static [Goal] {
    use Goal::*;
    match (case.link.as_str(), case.test.as_str(), case.size) {
        ("shm" | "tcp", "latency" | "allreduce", 8) | ("tcp", "bandwidth", MIB) => &[Peer(1.0)],
        ("shm", "rate", 8) => &[Peer(1.2)],
        ("shm", "bandwidth", MIB) => &[Peer(2.0)],
        ("tcp", "rate", 8) => &[Peer(3.0)],
        (_, "absent", _) => &[Absolute(2e6)],
        _ => &[],
    }
}

fn native_goals(case: &Case) -> &'static [Goal] {
    use Goal::*;
    const MEDIUM: usize = 64 * KIB;
    const LARGE: usize = 16 * MIB;
    match (case.link.as_str(), case.test.as_str(), case.size) {
        ("shm", "latency", 8) => &[Peer(0.9), Baseline(1.2)],
        ("shm", "rate", 8) => &[Peer(3.0)],
        ("shm", "bandwidth", MEDIUM | MIB) => &[PeerOrFloor(2.5)],
        ("shm", "bandwidth", LARGE) => &[PeerOrFloor(1.7)],
        ("tcp", "latency", 8) => &[Peer(1.0), Baseline(1.1)],
        ("tcp", "rate", 8) => &[Peer(10.0)],
        ("tcp", "bandwidth", MEDIUM | MIB | LARGE) | ("shm" | "tcp", "rewrite", _) => &[Peer(1.0)],
        ("udp", "latency", 8) => &[Peer(1.0)],
        ("udp", "bandwidth", MEDIUM | MIB | LARGE) => &[Peer(2.0)],
        ("shm", "stream-latency", _) => &[Baseline(0.2)],
        ("shm", "stream-bandwidth", _) => &[Baseline(2.0)],
        ("tcp", "stream-latency", _) => &[Baseline(1.1)],
        ("tcp", "stream-bandwidth", _) => &[Baseline(0.91)],
        ("shm", "rpc", _) => &[Baseline(1.3), Peer(0.1)],
        ("tcp", "rpc", _) => &[Baseline(1.3)],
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
        if matches!(link, "shm" | "tcp") {
            verdicts
                .extend(["latency", "bandwidth"].iter().filter_map(|test| judge_sweep(results, link, test)));
        }
    }
    verdicts
}

impl Goal {
    fn judge(self, row: &Row, subject: &Subject) -> Option<Verdict> {
        let ours = row.named(subject.name)?;
        let label = if subject.name == WEFTLINE {
            row.case.to_string()
        } else {
            format!("{}: {}", subject.name, row.case)
        };
        let verdict = |bound: f64, value: f64, goal: String, measured: String| Verdict {
            link: row.case.link.clone(),
            row: label,
            goal: format!("{} {goal}", if row.more_is_better() { "≥" } else { "≤" }),
            measured,
            met: row.speed(value) >= row.speed(bound),
        };
        Some(match self {
            Self::Peer(bound) | Self::PeerOrFloor(bound) => {
                let (peer, ratio) = row.best_peer(ours, family_of(subject.name))?;
                let measured = format!("{} {}", times(ratio), peer.name);
                let floor = row
                    .with_role(Role::Baseline)
                    .find_map(|floor| Some((floor.ratio_to(peer)?, ours.ratio_to(floor)?)));
                match (self, floor) {
                    (Self::PeerOrFloor(_), Some((reach, share))) if reach < bound && ratio < bound => {
                        let goal = format!("{FLOOR_SHARE}× floor, which is under {bound}× best peer");
                        verdict(FLOOR_SHARE, share, goal, format!("{} floor, {measured}", times(share)))
                    }
                    _ => verdict(bound, ratio, format!("{bound}× best peer"), measured),
                }
            }
            Self::Baseline(bound) => {
                let (baseline, ratio) = row.baseline(ours)?;
                verdict(bound, ratio, format!("{bound}× {}", baseline.name), times(ratio))
            }
            Self::Absolute(bound) => {
                let value = ours.median()?;
                verdict(bound, value, figure(bound, &row.unit), figure(value, &row.unit))
            }
        })
    }
}

/// Judges a test's slowest size, if every size was measured.
fn judge_sweep(results: &Results, link: &str, test: &str) -> Option<Verdict> {
    let speed = |case: &Case| {
        let row = results.rows.iter().find(|row| row.case == *case)?;
        Some((row.speed(row.best_peer(row.named(WEFTLINE)?, "")?.1), case.size))
    };
    let speeds: Vec<_> =
        cases::all(link).iter().filter(|case| case.test == test).map(speed).collect::<Option<_>>()?;
    let (slowest, size) = *speeds.iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
    let under = speeds.iter().filter(|(speed, _)| *speed < SLOWEST_SHARE).count();
    Some(Verdict {
        link: link.into(),
        row: format!("{test}, every size"),
        goal: format!("≥ {SLOWEST_SHARE}× best peer's speed"),
        measured: format!(
            "least {} at {}; {under} of {} under",
            times(slowest),
            cases::size_label(size),
            speeds.len()
        ),
        met: under == 0,
    })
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
            ("p", Role::Peer, &[peer]),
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
    fn floor_lowers_a_bandwidth_target_only_when_it_is_too_low() {
        let met = |figures| met(vec![three("bandwidth", MIB, "MB/s", figures)]);
        assert_eq!(met([25.0, 10.0, 40.0]), [true]);
        assert_eq!(met([24.0, 10.0, 26.0]), [false]);
        assert_eq!(met([19.0, 10.0, 20.0]), [true]);
        assert_eq!(met([17.0, 10.0, 20.0]), [false]);
    }

    #[test]
    fn one_slow_size_misses_the_sweep() {
        for (slowest_ns, expected) in [(105.0, true), (106.0, false)] {
            let sizes =
                cases::all("shm").into_iter().filter(|case| case.test == "latency").map(|case| case.size);
            let ours = |size| if size == KIB { slowest_ns } else { 50.0 };
            let rows = sizes.map(|size| three("latency", size, "ns", [ours(size), 100.0, 50.0]));
            assert_eq!(met(rows.collect()), [true, true, expected]);
        }
    }
}
