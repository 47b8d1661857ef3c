//! The words for processes and waits, which errors, `weftline why` and the trace's report share.

use std::fmt;

use weftline_proto::Identity;

use super::snapshot::{Party, Wait, What, Who};

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.is_known() {
            return write!(f, "endpoint {}", self.host);
        }
        Identity { rank: self.rank, pid: self.pid, user: 0, host: self.host.clone() }.fmt(f)
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.who {
            Some(who) => who.fmt(f),
            None => Who::unknown(&self.endpoint).fmt(f),
        }
    }
}

impl fmt::Display for What {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

/// As long as a person needs it.
pub fn age(seconds: f64) -> String {
    match seconds {
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        ..9.95 => format!("{seconds:.1} s"),
        ..600.0 => format!("{seconds:.0} s"),
        ..36_000.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}

/// `a`, `a and b`, or `a, b and c`.
pub fn listed(items: &[String]) -> String {
    match items.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => items.concat(),
    }
}

impl Wait {
    /// The rank in the whole job that its tag names.
    pub fn rank_in_tag(&self) -> Option<u32> {
        self.subject.source.filter(|_| self.subject.scope.is_empty() && self.peer.is_none())
    }

    /// Whom it waits for, or whom a message came from.
    pub fn whom(&self) -> String {
        match (&self.peer, self.subject.source) {
            (Some(peer), _) => peer.to_string(),
            (None, Some(rank)) if self.subject.scope.is_empty() => format!("rank {rank}"),
            (None, Some(rank)) => format!("rank {rank} of the communicator"),
            (None, None) if self.subject.is_collective => "the others".into(),
            (None, None) => "any sender".into(),
        }
    }

    /// What follows "waits for rank 2".
    pub fn occasion(&self) -> String {
        let subject = &self.subject;
        match self.what {
            _ if subject.is_collective => format!("in {subject}"),
            What::Notification => format!("to put with {subject}"),
            What::Send => format!("to receive {subject}"),
            What::QueuedSend => format!("to make room for {subject}"),
            What::Arriving => format!("to send the rest of {subject}"),
            What::Put | What::Get | What::Flush => format!("to answer a {}", self.what),
            What::Atomic => "to answer an atomic".into(),
            What::Call => format!("to answer a call to {subject}"),
            What::Read => format!("to write to a stream of {subject}"),
            What::Write => format!("to read a stream of {subject}"),
            _ => format!("on {subject}"),
        }
    }

    /// What follows "holds", if it is held.
    pub fn holding(&self) -> String {
        let (noun, joint) = match self.what {
            What::Request => ("call", "to"),
            _ if self.subject.is_collective => ("message", "of"),
            _ => ("message", "with"),
        };
        let count = if self.count == 1 { format!("a {noun}") } else { format!("{} {noun}s", self.count) };
        format!("{count} {joint} {}", self.subject)
    }
}

/// What one endpoint knows of why a wait has run out. It is empty if nothing waits.
pub(crate) fn timeout(waits: &[Wait]) -> String {
    const NAMED: usize = 3;
    let (held, awaited): (Vec<_>, Vec<_>) = waits.iter().partition(|wait| wait.what.is_held());
    // The call that has timed out is the one that blocks, if any is known to.
    let awaited = awaited.iter().filter(|wait| wait.blocks == awaited[0].blocks).take(NAMED);
    let mut clauses = Vec::new();
    for wait in awaited {
        clauses.push(format!("it waited {} for {} {}", age(wait.age_s), wait.whom(), wait.occasion()));
        clauses
            .extend(wait.peer.iter().filter_map(|peer| Some(format!("{peer} {}", peer.trouble.as_ref()?))));
    }
    if !held.is_empty() {
        let named = Vec::from_iter(
            held.iter().take(NAMED).map(|wait| format!("{} from {}", wait.holding(), wait.whom())),
        );
        clauses.push(format!("this endpoint holds {}", listed(&named)));
    }
    clauses.join("; ")
}

#[test]
fn ages_keep_two_or_three_figures() {
    let ages = [0.0204, 0.9996, 5.04, 9.96, 93.2, 4000.0, 90_000.0].map(age);
    assert_eq!(ages.join(","), "20 ms,1.0 s,5.0 s,10 s,93 s,67 min,25 h");
}
