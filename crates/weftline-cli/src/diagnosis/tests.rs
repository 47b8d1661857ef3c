//! Jobs that are made up, for the shapes that are dear to run.

use weftline::status::{Dialect, Job, Reading, Snapshot, Wait, What, Who};

use super::{Observed, jobs, sentences};

fn rank(rank: u32, size: u32, waits: Vec<Wait>) -> Snapshot {
    Snapshot {
        endpoint: format!("{rank:016x}"),
        who: Who { rank: Some(rank), host: format!("node{}", rank / 8), pid: 100 + rank },
        job: Some(Job { name: "job".into(), size }),
        dialect: Dialect::OpenMpiUcx,
        waits,
        ..Snapshot::default()
    }
}

fn receive(from: u32, tag: u32, age_s: f64) -> Wait {
    let subject = Reading { name: format!("tag {tag}"), source: Some(from), ..Reading::default() };
    Wait { what: What::Receive, subject, count: 1, age_s, ..Wait::default() }
}

fn said(snapshots: impl Iterator<Item = Snapshot>) -> Vec<String> {
    let observed = snapshots.map(|now| Observed::new(Some(Snapshot { moved: 0, ..now.clone() }), now));
    let [job] = &jobs(observed.collect(), 1.0)[..] else { panic!("it is one job") };
    sentences(job.findings(), None)
}

#[test]
fn a_thousand_ranks_in_a_ring_take_one_line() {
    let ring = (0..1000).map(|at| rank(at, 1000, vec![receive((at + 1) % 1000, 42, 93.0)]));
    assert_eq!(said(ring), ["Ranks 0 to 999 wait for each other in a cycle, on tag 42, for 93 s."]);
}

#[test]
fn a_thousand_ranks_that_are_stuck_in_every_way_fit_a_screen() {
    for seed in 1..20u64 {
        let mut state = seed;
        let mut next = move || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as u32 % 1000
        };
        let job = (0..1000).filter(|at| at % 97 != 5).map(|at| match next() % 4 {
            0 => Snapshot { idle_s: 40.0, ..rank(at, 1000, Vec::new()) },
            1 => rank(at, 1000, vec![receive(at ^ 1, next(), 9.0)]),
            _ => rank(
                at,
                1000,
                vec![receive(next(), 1, 9.0), Wait { what: What::Unexpected, ..receive(next(), 1, 9.0) }],
            ),
        });
        let lines = said(job);
        let rows: usize = lines.iter().map(|line| line.len().div_ceil(98)).sum();
        assert!((10..24).contains(&rows), "seed {seed}: {lines:#?}");
    }
}

#[test]
fn receives_that_were_posted_for_later_make_no_cycle() {
    let waits = |at: u32| vec![receive((at + 1) % 2, 9, 500.0)];
    let busy = (0..2).map(|at| Snapshot { moved: 7, ..rank(at, 2, waits(at)) });
    assert_eq!(said(busy), ["Nothing has waited for long in Weftline. Messages are moving."]);

    let held_up = (0..2).map(|at| rank(at, 3, [waits(at), vec![receive(2, 1, 40.0)]].concat()));
    assert_eq!(
        said(held_up.chain([Snapshot { idle_s: 41.0, ..rank(2, 3, Vec::new()) }])),
        [
            "Ranks 0 and 1 have waited 40 s for rank 2 on host node0 on tag 1. Rank 2 last called Weftline 41 s ago."
        ]
    );
}

#[test]
fn a_rank_of_another_communicator_is_not_taken_for_the_worlds_and_a_peers_text_stays_text() {
    let mut wait = receive(1, 3, 5.0);
    wait.subject.scope = "communicator 4\x1b[2J".into();
    assert_eq!(
        said((0..2).map(|at| rank(at, 2, vec![wait.clone()]))),
        [
            r"Ranks 0 and 1 have waited 5.0 s for rank 1 of the communicator on tag 3 of communicator 4\u{1b}[2J."
        ]
    );
}
