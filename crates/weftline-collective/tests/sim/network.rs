//! Runs every rank's plan over a network that buffers nothing, and so finds any plan that needs it to.

use std::collections::{HashMap, VecDeque};

use weftline_collective::{Action, Block, Job, Plan, Sizes, Topology};

/// What the busiest rank did.
#[derive(Debug, Default)]
pub struct Cost {
    /// The longest chain of messages in which each had to wait for the one before.
    pub trips: usize,
    pub sent_bytes: usize,
    /// The most that one host sent to the others.
    pub far_bytes: usize,
}

/// The ranks that have been heard from, and after how many trips.
#[derive(Clone)]
struct Word(Vec<u64>, usize);

struct Rank {
    plan: Plan,
    started: usize,
    retired: usize,
    /// For each step that is over, what it has brought.
    ended: Vec<Option<Option<Word>>>,
    known: Word,
    sent_bytes: usize,
}

impl Rank {
    /// Waits for the first `count` steps. Returns whether they are over.
    fn retire(&mut self, count: usize) -> bool {
        while self.retired < count {
            let Some(brought) = self.ended[self.retired].take() else { return false };
            if let Some(Word(heard, trips)) = brought {
                self.known.0.iter_mut().zip(heard).for_each(|(known, heard)| *known |= heard);
                self.known.1 = self.known.1.max(trips + 1);
            }
            self.retired += 1;
        }
        true
    }
}

#[derive(Default)]
struct Edge {
    sends: VecDeque<(usize, Block, Word)>,
    receives: VecDeque<(usize, Block)>,
}

/// Also checks that each rank hears from all before it ends.
pub fn run(hosts: &[usize], sizes: Sizes, jobs: &mut [Job]) -> Cost {
    let size = hosts.len();
    let mut ranks = Vec::from_iter(jobs.iter_mut().enumerate().map(|(rank, job)| {
        let (mut plan, mut heard) = (Plan::default(), vec![0; size.div_ceil(64)]);
        job.measure(rank).unwrap();
        plan.write(&Topology::new(rank, hosts), sizes, job);
        heard[rank / 64] = 1 << (rank % 64);
        let ended = vec![None; plan.steps().len()];
        Rank { plan, started: 0, retired: 0, ended, known: Word(heard, 0), sent_bytes: 0 }
    }));
    assert!(jobs.iter().all(|job| job.call.digest(7) == jobs[0].call.digest(7)));
    let (mut edges, mut far_bytes) = (HashMap::<_, Edge>::new(), vec![0; size]);
    let mut ready = VecDeque::from_iter(0..size);
    while let Some(own) = ready.pop_front() {
        while let rank = &mut ranks[own]
            && let Some(&step) = rank.plan.steps().get(rank.started)
            && rank.retire(step.after)
        {
            let index = rank.started;
            rank.started += 1;
            let (from, to) = match step.action {
                Action::Local(local) => {
                    // SAFETY: the jobs' memory outlives this call.
                    unsafe { local.run() };
                    rank.ended[index] = Some(None);
                    continue;
                }
                Action::Send(to, bytes) => {
                    rank.sent_bytes += bytes.len;
                    far_bytes[hosts[own]] += if hosts[to] == hosts[own] { 0 } else { bytes.len };
                    edges.entry((own, to)).or_default().sends.push_back((index, bytes, rank.known.clone()));
                    (own, to)
                }
                Action::Receive(from, room) => {
                    edges.entry((from, own)).or_default().receives.push_back((index, room));
                    (from, own)
                }
            };
            let edge = edges.get_mut(&(from, to)).unwrap();
            if edge.sends.is_empty() || edge.receives.is_empty() {
                continue;
            }
            let ((send, bytes, word), (receive, room)) =
                (edge.sends.pop_front().unwrap(), edge.receives.pop_front().unwrap());
            if edge.sends.is_empty() && edge.receives.is_empty() {
                edges.remove(&(from, to));
            }
            assert!(from != to && bytes.len == room.len, "{from} sent {bytes:?} into {room:?} of {to}");
            // SAFETY: as above.
            unsafe { room.as_ptr().copy_from(bytes.as_ptr(), bytes.len) };
            (ranks[from].ended[send], ranks[to].ended[receive]) = (Some(None), Some(Some(word)));
            ready.push_back(from + to - own);
        }
    }
    let mut cost = Cost { far_bytes: far_bytes.into_iter().max().unwrap(), ..Cost::default() };
    for (own, rank) in ranks.iter_mut().enumerate() {
        let len = rank.ended.len();
        assert!(rank.retire(len), "rank {own} hangs at step {} of {:?}", rank.retired, rank.plan.steps());
        assert_eq!(
            rank.known.0.iter().map(|bits| bits.count_ones() as usize).sum::<usize>(),
            size,
            "rank {own}"
        );
        (cost.trips, cost.sent_bytes) = (cost.trips.max(rank.known.1), cost.sent_bytes.max(rank.sent_bytes));
    }
    cost
}
