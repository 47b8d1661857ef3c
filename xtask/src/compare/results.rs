//! Every figure of every round, as stored, and the ratios between contenders.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::cases::{self, Case, LINKS};

/// Version 1 has the same form, but measured the raw layer, and tcp on loopback.
const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
pub struct Results {
    version: u32,
    pub machine: String,
    pub peers: Vec<String>,
    pub rows: Vec<Row>,
}

/// One case. All its figures come from one run.
#[derive(Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    pub unit: String,
    pub series: Vec<Series>,
}

/// One contender's figure in each round. A round that failed has none.
#[derive(Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub role: Role,
    pub rounds: Vec<Option<f64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Weftline, alone or under an MPI.
    Ours,
    Peer,
    /// The machine's floor, or Weftline's own figure in an easier case.
    Baseline,
    /// Weftline's 99th percentile.
    Tail,
}

/// One figure of one round.
pub struct Sample {
    pub name: String,
    pub role: Role,
    pub unit: String,
    pub value: f64,
}

impl Results {
    pub fn new(machine: String, peers: Vec<String>, rows: Vec<Row>) -> Self {
        Self { version: VERSION, machine, peers, rows }
    }

    pub fn read(file: &Path) -> Result<Self> {
        let parse = || {
            let json: serde_json::Value = serde_json::from_slice(&fs::read(file)?)?;
            ensure!(
                (1..=VERSION).any(|version| json["version"] == version),
                "it has version {}, and this reads up to {VERSION}",
                json["version"]
            );
            Ok(serde_json::from_value(json)?)
        };
        parse().with_context(|| format!("cannot read {}", file.display()))
    }

    pub fn write(&self, file: &Path) -> Result<()> {
        // A line for each row keeps the file short and its diffs readable.
        let json = serde_json::to_string(self)?.replace("{\"link\":", "\n{\"link\":");
        fs::write(file, json + "\n").with_context(|| format!("cannot write {}", file.display()))
    }

    /// Adds the rows of an earlier run that this one lacks, if the machine and its peers are unchanged.
    /// Figures of two methods are never mixed.
    pub fn fill_from(&mut self, earlier: Self) -> Result<()> {
        if earlier.version != self.version {
            return Ok(());
        }
        ensure!(
            earlier.machine == self.machine && earlier.peers.iter().all(|peer| self.peers.contains(peer)),
            "the published figures come from another machine or other peers; only a whole run can replace them"
        );
        self.rows.extend(earlier.rows);
        let mut take = |case| Some(self.rows.remove(self.rows.iter().position(|row| row.case == case)?));
        self.rows = LINKS.iter().flat_map(|link| cases::all(link)).filter_map(&mut take).collect();
        Ok(())
    }

    pub fn links(&self) -> Vec<&str> {
        let mut links: Vec<_> = self.rows.iter().map(|row| row.case.link.as_str()).collect();
        links.dedup();
        links
    }

    pub fn rows_of<'a>(&'a self, link: &'a str) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().filter(move |row| row.case.link == link)
    }
}

impl Row {
    pub fn new(case: Case) -> Self {
        Self { case, unit: String::new(), series: Vec::new() }
    }

    pub fn record(&mut self, round: usize, Sample { name, role, unit, value }: Sample) {
        self.unit = unit;
        let index = self.series.iter().position(|series| series.name == name).unwrap_or_else(|| {
            self.series.push(Series { name, role, rounds: Vec::new() });
            self.series.len() - 1
        });
        self.series[index].rounds.resize(round, None);
        self.series[index].rounds.push(Some((value * 1e3).round() / 1e3));
    }

    pub fn more_is_better(&self) -> bool {
        self.unit.ends_with("/s")
    }

    pub fn named(&self, name: &str) -> Option<&Series> {
        self.series.iter().find(|series| series.name == name)
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Series> {
        self.series.iter().filter(move |series| series.role == role)
    }

    /// A ratio of figures as a ratio of speeds, in which more is always better.
    pub fn speed(&self, ratio: f64) -> f64 {
        if self.more_is_better() { ratio } else { ratio.recip() }
    }

    /// Of the peers whose names start with `family`, the one that `ours` fares worst against, and that ratio.
    ///
    /// Taking each round's best peer would instead reward whichever was luckiest in it.
    pub fn best_peer(&self, ours: &Series, family: &str) -> Option<(&Series, f64)> {
        let peers = self.with_role(Role::Peer).filter(|peer| peer.name.starts_with(family));
        let ratios = peers.filter_map(|peer| Some((peer, ours.ratio_to(peer)?)));
        ratios.min_by(|a, b| self.speed(a.1).total_cmp(&self.speed(b.1)))
    }

    /// The baseline, and the ratio of `ours` to it.
    pub fn baseline(&self, ours: &Series) -> Option<(&Series, f64)> {
        self.with_role(Role::Baseline).find_map(|baseline| Some((baseline, ours.ratio_to(baseline)?)))
    }
}

impl Series {
    pub fn median(&self) -> Option<f64> {
        median(self.rounds.iter().flatten().copied())
    }

    /// The median of the ratios within each round.
    pub fn ratio_to(&self, other: &Self) -> Option<f64> {
        median(self.rounds.iter().zip(&other.rounds).filter_map(|(&own, &other)| Some(own? / other?)))
    }
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A row on shm. A figure of 0 is a failed round.
    pub fn row(test: &str, size: usize, unit: &str, series: &[(&str, Role, &[f64])]) -> Row {
        let mut row = Row::new(Case { link: "shm".into(), test: test.into(), size });
        for &(name, role, values) in series {
            for (round, &value) in values.iter().enumerate().filter(|(_, value)| **value > 0.0) {
                row.record(round, Sample { name: name.into(), role, unit: unit.into(), value });
            }
        }
        row
    }

    #[test]
    fn ratios_pair_figures_of_the_same_round() {
        let ours = ("ours", Role::Ours, &[100.0, 900.0, 400.0, 300.0][..]);
        let row = row("latency", 8, "ns", &[ours, ("peer", Role::Peer, &[200.0, 0.0, 800.0, 100.0])]);
        assert_eq!(row.series[0].ratio_to(&row.series[1]), Some(0.5));
        assert_eq!(row.series[0].median(), Some(350.0));
    }

    #[test]
    fn best_peer_depends_on_the_unit() {
        let series =
            [("ours", Role::Ours, &[4.0][..]), ("low", Role::Peer, &[2.0]), ("high", Role::Peer, &[8.0])];
        for (unit, name, ratio) in [("ns", "low", 2.0), ("MB/s", "high", 0.5)] {
            let row = row("any", 8, unit, &series);
            let (peer, found) = row.best_peer(&row.series[0], "").unwrap();
            assert_eq!((peer.name.as_str(), found), (name, ratio));
        }
    }

    #[test]
    fn slice_replaces_only_its_own_rows() {
        let figure = |test, value| row(test, 8, "ns", &[("ours", Role::Ours, &[value])]);
        let on = |machine: &str, rows| Results::new(machine.into(), Vec::new(), rows);
        let mut slice = on("here", vec![figure("rate", 3.0)]);
        slice.fill_from(on("here", vec![figure("latency", 1.0), figure("rate", 2.0)])).unwrap();
        assert_eq!(
            slice.rows.iter().map(|row| row.series[0].median().unwrap()).collect::<Vec<_>>(),
            [1.0, 3.0]
        );
        assert!(slice.fill_from(on("there", Vec::new())).is_err());
        slice.fill_from(Results { version: 1, ..on("here", vec![figure("bandwidth", 4.0)]) }).unwrap();
        assert_eq!(slice.rows.len(), 2);
    }

    #[test]
    fn file_of_a_later_version_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        Results::new("here".into(), Vec::new(), vec![row("rate", 8, "", &[])]).write(file.path()).unwrap();
        assert_eq!(Results::read(file.path()).unwrap().rows[0].case.test, "rate");
        fs::write(file.path(), r#"{"version":1,"machine":"here","peers":[],"rows":[]}"#).unwrap();
        assert_eq!(Results::read(file.path()).unwrap().version, 1);
        fs::write(file.path(), r#"{"version":3}"#).unwrap();
        assert!(format!("{:#}", Results::read(file.path()).err().unwrap()).contains("has version 3"));
    }
}
