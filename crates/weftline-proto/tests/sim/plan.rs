//! What kind of run a seed is: its rails, and how often each thing happens in it.

use std::time::Duration;

use weftline_link::{Limits, LinkId};
use weftline_proto::Settings;

use crate::network::{MS, Rail, SECOND, US};
use crate::random::Random;

pub const PEER_TIMEOUT_NS: u64 = 20 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Send,
    Receive,
    Claim,
    Put,
    Get,
    Atomic,
    Flush,
    Cancel,
    Abandon,
    Replace,
    Flood,
    Revoke,
    Disconnect,
    Return,
    Close,
    Cut,
    Outage,
    Partition,
    Narrow,
    Away,
    Crash,
}

#[derive(Debug)]
pub struct Plan {
    pub nodes: usize,
    pub rails: Vec<Rail>,
    pub settings: Settings,
    pub steps: usize,
    /// The longest pause between two steps, and the longest message or access.
    pub pause_ns: u64,
    pub longest: usize,
    weights: Vec<(Action, usize)>,
}

impl Plan {
    pub fn new(random: &mut Random) -> Self {
        use Action::*;
        use LinkId as L;
        let links: &[LinkId] = random.pick(&[
            &[L::TCP][..],
            &[L::TCP, L::TCP],
            &[L::TCP, L::TCP],
            &[L::TCP, L::TCP, L::TCP],
            &[L::UDP],
            &[L::UDP, L::UDP],
            &[L::VERBS, L::TCP],
            &[L::VERBS, L::VERBS, L::TCP],
            &[L::VERBS, L::UDP],
            &[L::SHM],
        ]);
        let rail = |&link: &LinkId| Rail {
            link,
            delay_ns: if link == L::VERBS { 2 * US } else { random.pick(&[10 * US, 10 * US, 200 * US]) },
            bytes_per_us: random.pick(&[100, 1000, 10_000]),
            queue_bytes: random.pick(&[9000, 30_000, 300_000]),
            limits: Limits {
                eager_bytes: random.pick(&[2048, 8192, 20_000]),
                push_bytes: random.pick(&[0, 3000, 25_000]),
                push_waits: link == L::TCP && links.len() == 1,
                ..Limits::default()
            },
            loss_percent: random.pick(&[0, 1, 10, 25]),
            jitter_ns: random.pick(&[0, 20 * US, MS]),
        };
        let rails = links.iter().map(rail).collect();
        // Leaving some actions out altogether lets the others reach deeper states.
        let breakable = usize::from(links != [L::SHM]);
        let mut weights = Vec::new();
        for (action, chance, weight) in [
            (Send, 90, 30),
            (Receive, 85, 30),
            (Claim, 30, 5),
            (Put, 60, 20),
            (Get, 60, 15),
            (Atomic, 60, 15),
            (Flush, 50, 5),
            (Cancel, 30, 10),
            (Abandon, 25, 10),
            (Replace, 25, 10),
            (Flood, 2, 4),
            (Revoke, 8, 2),
            (Disconnect, 15, 2),
            (Return, 50, 4),
            (Close, 20, 1),
            (Cut, 75 * breakable, 12),
            (Outage, 50 * breakable, 5),
            (Partition, 8 * breakable, 2),
            (Narrow, 5 * breakable, 1),
            (Away, 30, 3),
            (Crash, 10, 2),
        ] {
            if random.percent(chance) || action == Send {
                weights.push((action, 1 + random.below(2 * weight)));
            }
        }
        Self {
            nodes: random.pick(&[2, 2, 3]),
            rails,
            settings: Settings {
                eager_budget: random.pick(&[64 << 10, 64 << 10, 1 << 20]),
                close_timeout: None,
                peer_timeout: Some(Duration::from_nanos(PEER_TIMEOUT_NS)),
            },
            steps: 20 + random.below(130),
            pause_ns: random.pick(&[30 * US, MS, MS, 400 * MS]),
            longest: if random.percent(1) { 1_200_000 } else { random.pick(&[300, 12_000, 40_000, 100_000]) },
            weights,
        }
    }

    pub fn next_action(&self, random: &mut Random) -> Action {
        let mut roll = random.below(self.weights.iter().map(|(_, weight)| weight).sum());
        let mut hit = |weight: usize| roll.checked_sub(weight).map(|rest| roll = rest).is_none();
        self.weights.iter().find(|(_, weight)| hit(*weight)).unwrap().0
    }

    /// A length, often right at a limit where the protocol changes.
    pub fn length(&self, random: &mut Random) -> usize {
        let len = match random.below(4) {
            0 => random.below(40),
            1 => random.pick(&[2048, 3000, 8192, 16_384, 20_000, 25_000]) + random.below(3) - 1,
            2 => random.below(self.longest / 8),
            _ => random.below(self.longest),
        };
        len.min(self.longest)
    }
}
