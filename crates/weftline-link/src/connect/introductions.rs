//! Calls to a `host:port`, which ask who listens there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weftline_sys::net::Socket;

use super::attempt::Failure;
use super::greetings::{Callee, Role};
use super::handshake::{Purpose, Refusal};
use super::noise::Secret;
use super::{Connector, Notice};

const RETRY: Duration = Duration::from_millis(100);

struct Introduction {
    secret: Secret,
    /// It waits for a server that is not up yet.
    is_patient: bool,
    /// How each candidate last failed.
    failures: BTreeMap<SocketAddr, String>,
    /// The candidates that are to be called again.
    resting: BTreeSet<SocketAddr>,
}

#[derive(Default)]
pub(super) struct Introductions {
    by_request: HashMap<u64, Introduction>,
    /// Some may be of introductions that have ended.
    retries: BTreeSet<(Instant, u64, SocketAddr)>,
}

impl Connector {
    /// Asks who listens at any of `candidates`. It ends in [`Notice::Introduced`], or by `abandon`.
    pub fn introduce(&mut self, request: u64, candidates: &[SocketAddr], secret: Secret, is_patient: bool) {
        let resting = candidates.iter().copied().collect();
        let introduction = Introduction { secret, is_patient, failures: BTreeMap::new(), resting };
        self.introductions.by_request.insert(request, introduction);
        candidates.iter().for_each(|&at| self.call_candidate(request, at));
    }

    fn call_candidate(&mut self, request: u64, at: SocketAddr) {
        let Some(introduction) = self.introductions.by_request.get_mut(&request) else { return };
        if introduction.resting.remove(&at) {
            let (secret, never) =
                (introduction.secret.clone(), Instant::now() + Duration::from_secs(1 << 30));
            self.call(
                Socket::connect_tcp(at),
                Role::Introduce(request, at),
                (Purpose::Introduction, secret),
                never,
            );
        }
    }

    /// Makes the calls that are due again, and returns when the next is.
    pub(super) fn retry_introductions(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(_, request, at)) = self.introductions.retries.first().filter(|first| first.0 <= now)
        {
            self.introductions.retries.pop_first();
            self.call_candidate(request, at);
        }
        self.introductions.retries.first().map(|first| first.0)
    }

    pub(super) fn introduction_failed(
        &mut self,
        request: u64,
        at: SocketAddr,
        failure: &Failure,
        now: Instant,
    ) {
        let Some(introduction) = self.introductions.by_request.get_mut(&request) else { return };
        let is_new = introduction.failures.insert(at, failure.to_string()) != Some(failure.to_string());
        let tries_again = match failure {
            Failure::Refused(Refusal::Full) => true,
            // One damaged byte could have caused it.
            Failure::Refused(Refusal::Altered | Refusal::WrongKey) if is_new => true,
            Failure::Refused(Refusal::NotListening) | Failure::Io(_) => introduction.is_patient,
            // The server is up, and waiting would not change its answer.
            Failure::Refused(_) => {
                if std::mem::take(&mut introduction.is_patient) {
                    introduction.resting.retain(|at| !introduction.failures.contains_key(at));
                }
                false
            }
        };
        if tries_again {
            introduction.resting.insert(at);
            self.introductions.retries.insert((now + RETRY, request, at));
        } else if introduction.resting.is_empty()
            && self.greetings.calls_to(Callee::Introduction(request)).next().is_none()
        {
            let (tried, _) = self.abandon(request);
            self.notices.push_back(Notice::Introduced(request, Err(tried)));
        }
    }

    /// Stops an introduction. Returns what was tried, and whether any of that failed.
    pub fn abandon(&mut self, request: u64) -> (String, bool) {
        let introduction = self.introductions.by_request.remove(&request);
        let mut tried = introduction.map_or_else(BTreeMap::new, |introduction| introduction.failures);
        let any_failed = !tried.is_empty();
        for greeting in self.greetings.remove_calls_to(Callee::Introduction(request)) {
            if let Role::Introduce(_, at) = greeting.role {
                tried.entry(at).or_insert_with(|| "no answer".into());
            }
        }
        (Vec::from_iter(tried.iter().map(|(at, failure)| format!("{at}: {failure}"))).join("; "), any_failed)
    }
}
