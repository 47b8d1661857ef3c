//! What an endpoint tells others of itself: the command on its host, the job's other ranks, and traces.
//!
//! It is all part of housekeeping, so it costs a message nothing.

mod relay;
mod stats;
mod view;

use std::time::{Duration, Instant};

use weftline_link::{Interest, Links, Watched};
use weftline_proto::Identity;
use weftline_sys::net::CredentialSocket;
use weftline_sys::process::User;
use weftline_trace::Op;
use weftline_trace::hook::{self, Origin};

use self::relay::Relay;
pub(crate) use self::view::Witness;
use self::view::{Extent, Profile, View};
use super::core::Core;
use super::sighting::Sighting;
use crate::config::Config;
use crate::report::Report;
use crate::status::{Dialect, Job, MAX_ANSWER_BYTES, PREFIX, Question, Snapshot, words};
use crate::{expiry, launcher};

/// A process that is killed has left a trace and a report that are no older than this.
const SAMPLE_GAP: Duration = Duration::from_millis(500);
/// A record's text may be no longer.
const MOST_TRACED_BYTES: usize = 4096;

pub(crate) struct Monitor {
    profile: Profile,
    socket: Option<Watched<CredentialSocket>>,
    relay: Relay,
    report: Option<Report>,
    next_sample: Instant,
    /// `WEFTLINE_STATS` has yet to be heeded.
    owes_stats: bool,
}

/// An endpoint works without one.
fn open_socket(links: &Links) -> Option<Watched<CredentialSocket>> {
    let (user, process, name) = (User::current().0, std::process::id(), links.address().id());
    CredentialSocket::bind(&format!("{PREFIX}.{user}.{process}.{name}"))
        .and_then(|socket| links.poller().watch(socket, Links::KNOCK, Interest::Read))
        .inspect_err(|error| {
            weftline_trace::log_later!(INFO, "`weftline top` and `why` will not see this endpoint: {error}")
        })
        .ok()
}

impl Monitor {
    pub fn new(core: &mut Core, config: &Config) -> Self {
        let identity = Identity {
            rank: hook::rank().and_then(|rank| rank.try_into().ok()),
            pid: std::process::id(),
            user: User::current().0,
            host: weftline_sys::host::name(),
        };
        core.engine.set_identity(&identity);
        crate::log::introduce(&identity);
        let job = launcher::launched().ok().flatten().map(|launched| Job {
            name: blake3::hash(launched.job.as_bytes()).to_hex()[..16].into(),
            size: launched.size as u32,
        });
        let program = weftline_sys::process::program_name();
        let key_file = config.key_file.clone().or_else(|| crate::key_file::default_path().ok());
        Self {
            profile: Profile { identity, program, job, dialect: Dialect::Plain },
            socket: open_socket(&core.links),
            relay: Relay::new(key_file),
            report: None,
            next_sample: Instant::now(),
            owes_stats: config.stats,
        }
    }

    pub fn set_dialect(&mut self, dialect: Dialect) {
        (self.profile.dialect, self.next_sample) = (dialect, Instant::now());
    }

    /// Keeps `weftline run` told of what this endpoint carries for the interface of this name.
    pub fn start_report(&mut self, interface: &str) {
        self.report = Report::start(interface);
    }

    /// An endpoint that no launcher has placed takes its place in the first group that it joins.
    pub fn take_rank(&mut self, core: &mut Core, rank: usize, size: usize) {
        let Profile { identity, job, .. } = &mut self.profile;
        if identity.rank.is_none() {
            (identity.rank, *job) = (Some(rank as u32), Some(Job { name: String::new(), size: size as u32 }));
            core.engine.set_identity(identity);
            crate::log::introduce(identity);
        }
    }

    /// Does what is due. Returns whether anything was sent, and when to come again.
    #[inline]
    pub fn serve(&mut self, core: &mut Core, witness: Option<&dyn Witness>) -> (bool, Option<Instant>) {
        if core.links.take_knock() {
            self.answer(core, witness);
        }
        let (sent, relays) = self.relay.serve(core, &self.profile, witness);
        let samples = (self.report.is_some() || weftline_trace::is_on()) && !core.is_closed();
        if samples && self.next_sample <= core.last_housekeeping {
            self.next_sample = core.last_housekeeping + SAMPLE_GAP;
            self.update_report(core, false);
            self.trace(core, witness, false);
        }
        (sent, relays.into_iter().chain(samples.then_some(self.next_sample)).min())
    }

    /// Answers one question on the socket.
    #[cold]
    fn answer(&mut self, core: &mut Core, witness: Option<&dyn Witness>) {
        let (Some(socket), mut buffer) = (&self.socket, [0; 256]) else { return };
        let Some((question, asker)) = socket.receive(&mut buffer) else { return };
        if asker.user != User::current() && asker.user != User::ROOT {
            return;
        }
        let answer = match serde_json::from_slice(question) {
            Ok(Question::Totals) => self.totals(core, witness).into_json(MAX_ANSWER_BYTES),
            Ok(Question::Pending) => {
                View::new(core, &self.profile, witness).snapshot(Extent::WHOLE).into_json(MAX_ANSWER_BYTES)
            }
            Ok(Question::Job(survey)) => self.relay.collect(core, &self.profile, witness, survey),
            Err(_) => Vec::new(),
        };
        // An empty datagram would look like none.
        let _ = socket.reply(&asker, if answer.is_empty() { b"\n" } else { &answer });
    }

    pub fn totals(&self, core: &Core, witness: Option<&dyn Witness>) -> Snapshot {
        let view = View::new(core, &self.profile, witness);
        Snapshot { totals: Some(view.totals()), ..view.snapshot(Extent::BRIEF) }
    }

    /// A wait has run out: on `this`, or on whatever a thread is blocked on.
    #[cold]
    pub fn explain_expiry(
        &self,
        core: &Core,
        witness: Option<&dyn Witness>,
        this: Result<Sighting, super::Topic>,
    ) {
        let waits = View::new(core, &self.profile, witness).waits_at_expiry(this);
        expiry::note(words::timeout(&waits), &core.timeouts);
    }

    fn trace(&self, core: &Core, witness: Option<&dyn Witness>, is_last: bool) {
        if weftline_trace::is_on() && hook::is_recorded(Op::Status) {
            let snapshot =
                Snapshot { is_last, ..View::new(core, &self.profile, witness).snapshot(Extent::BRIEF) };
            let (now, text) =
                (Origin { at: hook::now(), correlation: 0 }, snapshot.into_json(MOST_TRACED_BYTES));
            hook::record_text(Op::Status, now, now.at, [core.name], &text);
        }
    }

    pub fn update_report(&self, core: &Core, is_final: bool) {
        if let Some(report) = &self.report {
            let traffic = core.engine.total_traffic().into_iter().map(|(link, it)| (link.name(), it));
            report.update(&Vec::from_iter(traffic), is_final);
        }
    }

    /// The endpoint is about to close, or the process to exit. What waits now has never ended.
    pub fn begin_closing(&self, core: &Core, witness: Option<&dyn Witness>) {
        if !core.is_closed() {
            self.trace(core, witness, true);
        }
    }

    /// All has been sent that ever will be.
    pub fn finish(&mut self, core: &Core) {
        self.update_report(core, true);
        (self.report, self.socket) = (None, None);
        if std::mem::take(&mut self.owes_stats) {
            stats::print(&core.engine, core.name, &self.profile.identity);
        }
    }
}
