//! One endpoint at one moment. Traces store these, so a field may be added but never changed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weftline_proto::Identity;

use super::tags::{Dialect, Reading};

/// A process.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Who {
    pub rank: Option<u32>,
    pub host: String,
    pub pid: u32,
}

impl Who {
    /// Stands for the process of an endpoint that has never been connected.
    pub fn unknown(endpoint: &str) -> Self {
        Self { rank: None, host: endpoint.into(), pid: 0 }
    }

    pub fn is_known(&self) -> bool {
        self.rank.is_some() || self.pid != 0
    }
}

impl From<&Identity> for Who {
    fn from(Identity { rank, pid, host, .. }: &Identity) -> Self {
        Self { rank: *rank, host: host.clone(), pid: *pid }
    }
}

/// What a launcher started, or else the first group that the endpoint joined.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    /// The same for all its ranks. Only a launcher gives one.
    pub name: String,
    pub size: u32,
}

/// A peer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Party {
    /// Its public name.
    pub endpoint: String,
    /// `None` if it has never been connected.
    pub who: Option<Who>,
    /// The link that messages take.
    pub link: String,
    /// Why nothing can reach it, as words that follow its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<String>,
}

/// What waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum What {
    Collective,
    Receive,
    Probe,
    Notification,
    Send,
    QueuedSend,
    Arriving,
    Put,
    Get,
    Atomic,
    Flush,
    Call,
    Read,
    Write,
    /// A message, for a receive.
    Unexpected,
    /// A call, for its server to take it.
    Request,
    /// Something that a later release knows.
    #[default]
    #[serde(other)]
    Other,
}

impl What {
    /// Whether it waits for the endpoint's own program, and not for a peer.
    pub fn is_held(self) -> bool {
        matches!(self, Self::Unexpected | Self::Request)
    }
}

/// Operations or messages that wait for one thing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wait {
    pub what: What,
    /// `None` if any peer will do, or if only the tag names one.
    pub peer: Option<Party>,
    pub subject: Reading,
    pub count: u64,
    pub bytes: u64,
    /// That of the oldest. It may be up to a sixteenth too low.
    pub age_s: f64,
    /// A thread is known to be blocked on it. One that polls may be too.
    pub blocks: bool,
}

/// How far a member of a group has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    /// The same for all its members.
    pub group: String,
    pub size: u32,
    /// How many collectives have ended here, and how many have been started.
    pub done: u64,
    pub started: u64,
}

/// What one link has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkTotals {
    pub messages_sent: u64,
    pub bytes_sent: u64,
    pub messages_received: u64,
    pub bytes_received: u64,
}

/// Counts since the endpoint opened, and the depths of its queues now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub links: BTreeMap<String, LinkTotals>,
    /// How many paths are up, by `link:protection`.
    pub paths: BTreeMap<String, u64>,
    pub puts: u64,
    pub gets: u64,
    pub atomics: u64,
    /// Operations that have failed, by their cause.
    pub errors: BTreeMap<String, u64>,
    pub timeouts: u64,
    pub failed_peers: u64,
    pub failovers: u64,
    pub rejected_records: u64,
    pub peers: u64,
    pub posted: u64,
    pub unexpected: u64,
    pub sending: u64,
    pub pool_bytes: u64,
    pub pool_used_bytes: u64,
}

impl Totals {
    /// Adds those of another endpoint.
    pub fn add(&mut self, other: &Self) {
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        for (name, more) in &other.links {
            let link = self.links.entry(name.clone()).or_default();
            add(&mut link.messages_sent, more.messages_sent);
            add(&mut link.bytes_sent, more.bytes_sent);
            add(&mut link.messages_received, more.messages_received);
            add(&mut link.bytes_received, more.bytes_received);
        }
        for (sums, more) in [(&mut self.paths, &other.paths), (&mut self.errors, &other.errors)] {
            more.iter().for_each(|(name, &count)| add(sums.entry(name.clone()).or_default(), count));
        }
        macro_rules! add_fields {
            ($($field:ident),*) => { $(add(&mut self.$field, other.$field);)* };
        }
        add_fields!(puts, gets, atomics, timeouts, failed_peers, failovers, rejected_records);
        add_fields!(peers, posted, unexpected, sending, pool_bytes, pool_used_bytes);
    }
}

/// An endpoint's answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    /// Its public name.
    pub endpoint: String,
    pub who: Who,
    /// It does not take the peer that asked for one of its own job, and says nothing more.
    pub refuses: bool,
    /// It is closing, or its process is exiting. Only a trace has such a snapshot.
    pub is_last: bool,
    pub program: String,
    pub job: Option<Job>,
    pub dialect: Dialect,
    pub uptime_s: f64,
    /// How long ago the program last called, which is zero while it waits or polls.
    pub idle_s: f64,
    /// The sum of all the times that it has left progress to our thread.
    pub away_s: f64,
    /// Grows whenever anything is sent or received.
    pub moved: u64,
    /// Those that matter most come first.
    pub waits: Vec<Wait>,
    /// How many more there are, at least.
    pub more: u64,
    pub groups: Vec<Standing>,
    /// A few of its peers. Ranks choose different ones, so that between them they name one that is silent.
    pub peers: Vec<Party>,
    pub totals: Option<Totals>,
}

impl Snapshot {
    /// One line of JSON, less what does not fit `most_bytes`.
    pub(crate) fn into_json(mut self, most_bytes: usize) -> Vec<u8> {
        loop {
            let json = serde_json::to_vec(&self).expect("its maps have text for keys");
            let lens = [self.waits.len(), self.peers.len(), self.groups.len()];
            if json.len() <= most_bytes || lens == [0; 3] {
                return json;
            }
            let [waits, peers, groups] = lens.map(|len| len * 3 / 4);
            self.more += (lens[0] - waits) as u64;
            self.waits.truncate(waits);
            self.peers.truncate(peers);
            self.groups.truncate(groups);
        }
    }

    /// The peers that it names.
    pub fn parties(&self) -> impl Iterator<Item = &Party> {
        self.waits.iter().flat_map(|wait| &wait.peer).chain(&self.peers)
    }

    /// Those that an answer holds.
    pub fn parse(lines: &[u8]) -> impl Iterator<Item = Self> {
        lines.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
    }
}

#[test]
fn a_long_snapshot_is_cut_to_fit_and_a_later_releases_is_read() {
    let json = Snapshot { waits: vec![Wait::default(); 500], ..Snapshot::default() }.into_json(4000);
    let cut = Snapshot::parse(&json).next().unwrap();
    assert!(json.len() <= 4000 && !cut.waits.is_empty() && cut.waits.len() as u64 + cut.more == 500);

    let later =
        br#"{"who":{"rank":2,"rack":9},"dialect":"new","waits":[{"what":"new"},{"what":"queued-send"}]}"#;
    let read = Snapshot::parse(later).next().unwrap();
    assert_eq!((read.who.rank, read.dialect), (Some(2), Dialect::Plain));
    assert_eq!([read.waits[0].what, read.waits[1].what], [What::Other, What::QueuedSend]);
}
