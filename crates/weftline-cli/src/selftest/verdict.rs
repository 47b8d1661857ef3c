//! What was measured between each pair of hosts, and which host or port is to blame for what is slow.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::output::table;

/// A pair is slow below these parts of the median pair of its link, of `ib_write_bw`, and of an RDMA port's line rate.
const OF_MEDIAN: f64 = 0.7;
const OF_PERFTEST: f64 = 0.7;
const OF_LINE_RATE: f64 = 0.5;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pair {
    pub link: String,
    /// Each is a host, then its port if the link has those.
    pub ends: [String; 2],
    pub route: String,
    pub memories: Vec<String>,
    pub failure: Option<String>,
    pub latency_us: f64,
    /// From the first end, and from the second.
    pub gigabits: [f64; 2],
    /// The lesser of the two ports'.
    pub line_gigabits: Option<f64>,
    pub ib_write_bw_gigabits: Option<f64>,
}

impl Pair {
    fn speed(&self) -> f64 {
        self.gigabits[0].min(self.gigabits[1])
    }

    fn slowness(&self, median: f64) -> Option<String> {
        // A socket is bound by its processor long before a fast wire is full.
        let line = self.line_gigabits.filter(|_| ["verbs", "nd", "ofi"].contains(&&*self.link));
        let marks = [
            (Some(median), OF_MEDIAN, "the median pair"),
            (self.ib_write_bw_gigabits, OF_PERFTEST, "ib_write_bw"),
            (line, OF_LINE_RATE, "the line rate"),
        ];
        marks.into_iter().find_map(|(mark, part, name)| {
            mark.filter(|mark| self.speed() < part * mark)
                .map(|mark| format!("{:.2} Gb/s beside {mark:.2} for {name}", self.speed()))
        })
    }
}

/// One line for each end whose pairs all fail or are slow while others are well, and for each other such pair.
pub fn findings(pairs: &[Pair]) -> Vec<String> {
    let mut by_link = BTreeMap::<_, Vec<_>>::new();
    pairs.iter().for_each(|pair| by_link.entry(&pair.link).or_default().push(pair));
    let mut found = Vec::new();
    for (link, pairs) in by_link {
        let mut speeds =
            Vec::from_iter(pairs.iter().filter(|pair| pair.failure.is_none()).map(|pair| pair.speed()));
        speeds.sort_by(f64::total_cmp);
        // With one slow host among three, two of the three pairs are slow.
        let median =
            speeds.get((speeds.len() / 2).max(speeds.len().min(3).saturating_sub(1))).copied().unwrap_or(0.0);
        let trouble = |pair: &Pair| match &pair.failure {
            Some(failure) => Some(format!("fails: {failure}")),
            None => pair.slowness(median).map(|how| format!("is slow: {how}")),
        };
        let troubles = Vec::from_iter(pairs.iter().map(|pair| trouble(pair)));
        // By end: how many pairs it is in, and how many of those are well.
        let mut counts = BTreeMap::<_, [usize; 2]>::new();
        for (pair, trouble) in pairs.iter().zip(&troubles) {
            for end in &pair.ends {
                let [all, well] = counts.entry(end).or_default();
                (*all, *well) = (*all + 1, *well + usize::from(trouble.is_none()));
            }
        }
        let is_to_blame =
            |end: &&String| counts[end][0] > 1 && counts[end][1] == 0 && troubles.contains(&None);
        let mut blamed = Vec::new();
        for (pair, trouble) in pairs.iter().zip(&troubles).filter_map(|(pair, it)| Some((pair, it.as_ref()?)))
        {
            match pair.ends.iter().find(is_to_blame) {
                Some(end) if blamed.contains(&end) => {}
                Some(end) => {
                    found.push(format!("{end}, with every other host, on {link} {trouble}"));
                    blamed.push(end);
                }
                None => found.push(format!("{} to {} on {link} {trouble}", pair.ends[0], pair.ends[1])),
            }
        }
    }
    found
}

pub fn text(pairs: &[Pair]) -> String {
    let figure =
        |gigabits: Option<f64>| gigabits.map_or_else(String::new, |gigabits| format!("{gigabits:.2}"));
    let row = |pair: &Pair| {
        let ours = |figure: f64| Some(figure).filter(|_| pair.failure.is_none());
        let figures = [
            ours(pair.latency_us),
            ours(pair.gigabits[0]),
            ours(pair.gigabits[1]),
            pair.line_gigabits,
            pair.ib_write_bw_gigabits,
        ];
        let checks = if pair.failure.is_some() {
            "FAILED".into()
        } else {
            format!("ok: {}", pair.memories.join(", "))
        };
        [pair.link.clone()]
            .into_iter()
            .chain(pair.ends.clone())
            .chain(figures.map(figure))
            .chain([checks])
            .collect()
    };
    let headings = ["link", "from", "to", "latency, us", "Gb/s", "back", "line", "ib_write_bw", "checks"];
    table(&headings, &[3, 4, 5, 6, 7], pairs.iter().map(row))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(hosts: usize, speed: impl Fn([usize; 2]) -> f64) -> Vec<Pair> {
        let ends = (0..hosts).flat_map(|one| (one + 1..hosts).map(move |other| [one, other]));
        let pair = |ends: [usize; 2]| Pair {
            link: "verbs".into(),
            ends: ends.map(|host| format!("n{host} mlx5_0:1")),
            gigabits: [95.0, speed(ends)],
            line_gigabits: Some(100.0),
            ..Pair::default()
        };
        ends.map(pair).collect()
    }

    #[test]
    fn slow_port_is_named_once_and_a_slow_pair_as_a_pair() {
        for hosts in [3, 4, 9] {
            assert_eq!(findings(&cluster(hosts, |_| 90.0)), [""; 0]);
            let found = findings(&cluster(hosts, |ends| if ends.contains(&1) { 55.0 } else { 90.0 }));
            assert_eq!(
                found,
                [
                    "n1 mlx5_0:1, with every other host, on verbs is slow: 55.00 Gb/s beside 90.00 for the median pair"
                ]
            );
            let found = findings(&cluster(hosts, |ends| if ends == [0, 2] { 55.0 } else { 90.0 }));
            assert!(
                found.len() == 1 && found[0].starts_with("n0 mlx5_0:1 to n2 mlx5_0:1 on verbs is slow"),
                "{found:?}"
            );
        }
    }

    #[test]
    fn evenly_slow_cluster_is_held_against_perftest_and_the_wire() {
        let mut pairs = cluster(2, |_| 40.0);
        assert!(findings(&pairs)[0].ends_with("40.00 Gb/s beside 100.00 for the line rate"));
        pairs[0].ib_write_bw_gigabits = Some(93.0);
        assert!(findings(&pairs)[0].ends_with("beside 93.00 for ib_write_bw"));
        pairs[0].failure = Some("why".into());
        assert_eq!(findings(&pairs), ["n0 mlx5_0:1 to n1 mlx5_0:1 on verbs fails: why"]);
    }
}
