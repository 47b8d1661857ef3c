//! What is counted, and the most that each count may be.

use clap::ValueEnum;

use super::callgrind::Counts;

/// How much dearer than its plain message an API's may be in another situation.
pub const SITUATION_FACTOR: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Api {
    /// `weftline_send` and `weftline_recv`
    CBlocking,
    /// The same with `WEFTLINE_ASYNC`, and `weftline_wait`
    CPosted,
    /// `send` and `recv`
    RustBlocking,
    /// `start_recv`, `start_send` and `wait`
    RustPosted,
    /// The raw layer's `recv`, `send` and `wait`
    Raw,
    /// The futures of a `SharedEndpoint`
    Futures,
    /// `fi_trecv`, `fi_tsend` and `fi_cq_read`
    Provider,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Situation {
    /// Two endpoints, and receives that name their source
    Plain,
    /// Each end has 100 older receives posted, for other tags
    PassedOver,
    /// The receives take a message from anyone
    AnySource,
    /// One endpoint trades messages with each of 64 in turn
    ManyPeers,
    /// As plain, on the verbs link, over a device that does nothing and is not counted
    Verbs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Case {
    pub api: Api,
    pub situation: Situation,
}

/// The most instructions that a message may take.
pub enum Gate {
    Fixed(f64),
    /// So many times what another case takes.
    Times(f64, Case),
}

impl Case {
    fn plain(api: Api) -> Self {
        Self { api, situation: Situation::Plain }
    }

    pub fn gate(self) -> Gate {
        if self.situation != Situation::Plain {
            return Gate::Times(SITUATION_FACTOR, Self::plain(self.api));
        }
        match self.api {
            Api::CBlocking => Gate::Fixed(330.0),
            Api::CPosted => Gate::Fixed(500.0),
            Api::RustBlocking => Gate::Times(1.0, Self::plain(Api::CBlocking)),
            Api::RustPosted | Api::Raw => Gate::Times(1.0, Self::plain(Api::CPosted)),
            Api::Futures | Api::Provider => Gate::Fixed(700.0),
        }
    }
}

/// What is over its gate, where a message may take `most` instructions.
pub fn misses(counts: &Counts, most: f64) -> Vec<&'static str> {
    let checks = [
        ("instructions", counts.each() > most),
        ("system calls", !counts.system_calls.is_empty()),
        ("allocations", counts.allocations > 0),
        ("locked", counts.locked > 0),
    ];
    checks.into_iter().filter(|(_, missed)| *missed).map(|(name, _)| name).collect()
}

#[test]
fn one_event_too_many_is_a_miss() {
    let met = || Counts { messages: 10, instructions: 3300, ..Counts::default() };
    assert!(misses(&met(), 330.0).is_empty());
    assert_eq!(misses(&Counts { instructions: 3301, ..met() }, 330.0), ["instructions"]);
    assert_eq!(
        misses(&Counts { system_calls: [("getpid".into(), 1)].into(), ..met() }, 330.0),
        ["system calls"]
    );
    assert_eq!(misses(&Counts { allocations: 1, locked: 1, ..met() }, 330.0), ["allocations", "locked"]);
}
