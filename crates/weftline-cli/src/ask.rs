//! Finds the endpoints on this host, and asks them questions.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use weftline::status::{MAX_ANSWER_BYTES, PREFIX, Question, Snapshot, Who};
use weftline_sys::descriptor::AsFd;
use weftline_sys::net::CredentialSocket;
use weftline_sys::poll::wait_readable;
use weftline_sys::process::{self, User};

/// An endpoint answers within milliseconds, unless it is stopped, starved or left with no progress thread.
const PATIENCE: Duration = Duration::from_secs(1);
/// A stuck job may be what starves it, so a question about the job waits longer for one that is not stopped.
const PATIENCE_FOR_JOB: Duration = Duration::from_secs(5);
/// Each takes a descriptor.
const ASKED_AT_ONCE: usize = 1024;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    /// As its process sees it, and once it has answered as we do.
    pub pid: u32,
    user: u32,
    /// Its public name.
    pub name: String,
    socket: String,
}

/// Those in this network namespace that are this user's. Root may have everyone's.
pub fn endpoints(of_everyone: bool) -> Result<Vec<Endpoint>> {
    let names = CredentialSocket::names().context("cannot list this host's sockets")?;
    let parse = |socket: &String| {
        let [PREFIX, user, pid, name] = socket.split('.').collect::<Vec<_>>()[..] else { return None };
        let name = format!("{:016x}", u64::from_str_radix(name, 16).ok()?);
        Some(Endpoint { pid: pid.parse().ok()?, user: user.parse().ok()?, name, socket: socket.into() })
    };
    let user = User::current();
    let is_ours = |endpoint: &Endpoint| endpoint.user == user.0 || (of_everyone && user == User::ROOT);
    let mut found: Vec<_> = names.iter().filter_map(parse).filter(is_ours).collect();
    found.sort();
    found.dedup();
    Ok(found)
}

/// Those of one process, which may be another user's if root asks.
pub fn endpoints_of(pid: u32) -> Result<Vec<Endpoint>> {
    let mut all = endpoints(true)?;
    // A process in a container has another number in its socket's name, so ask who is who.
    if all.iter().all(|endpoint| endpoint.pid != pid) {
        all = ask(&all, Question::Totals).into_iter().map(|(endpoint, _)| endpoint).collect();
    }
    all.retain(|endpoint| endpoint.pid == pid);
    anyhow::ensure!(
        !all.is_empty(),
        "process {pid} has no endpoint open, or is another user's, or is in another network namespace"
    );
    Ok(all)
}

/// Each endpoint that is still there, with its answer if it gave one.
pub fn ask(endpoints: &[Endpoint], question: Question) -> Vec<(Endpoint, Option<Vec<Snapshot>>)> {
    let patience = |it: &Endpoint| match question {
        Question::Job(_) if !process::is_stopped(it.pid) => PATIENCE_FOR_JOB,
        _ => PATIENCE,
    };
    let (mut answers, question) = (Vec::new(), serde_json::to_vec(&question).expect("it has no map"));
    for some in endpoints.chunks(ASKED_AT_ONCE) {
        let asked: Vec<_> =
            some.iter().filter_map(|it| Some((it.clone(), it.ask(&question).ok()?))).collect();
        let began = Instant::now();
        for (mut endpoint, socket) in asked {
            let answer = endpoint.await_answer(&socket, began + patience(&endpoint));
            answers.push((endpoint, answer));
        }
    }
    answers
}

/// The totals of this user's endpoints. Those that do not answer have none.
pub fn totals() -> Result<Vec<Snapshot>> {
    let own = |(endpoint, answer): (Endpoint, Option<Vec<Snapshot>>)| {
        let snapshot = answer.and_then(|mut all| all.pop()).unwrap_or_else(|| endpoint.stand_in());
        Snapshot { who: Who { pid: endpoint.pid, ..snapshot.who }, ..snapshot }
    };
    Ok(ask(&endpoints(false)?, Question::Totals).into_iter().map(own).collect())
}

/// Why a process of this host gives no answer, as words that follow its name.
pub fn silence(pid: u32) -> &'static str {
    match process::is_stopped(pid) {
        true => "is stopped, by a signal or a debugger",
        false => "does not answer: it is frozen, or has WEFTLINE_PROGRESS=manual and makes no calls",
    }
}

impl Endpoint {
    fn ask(&self, question: &[u8]) -> Result<CredentialSocket> {
        let socket = CredentialSocket::connect(&self.socket)?;
        // A stopped process's queue may be full of earlier questions.
        let _ = socket.send(question);
        Ok(socket)
    }

    fn await_answer(&mut self, socket: &CredentialSocket, deadline: Instant) -> Option<Vec<Snapshot>> {
        wait_readable([socket.as_fd()], Some(deadline.saturating_duration_since(Instant::now()))).ok()?;
        let mut buffer = vec![0; MAX_ANSWER_BYTES];
        // Anyone can take a socket's name.
        let (answer, sender) =
            socket.receive(&mut buffer).filter(|(_, sender)| sender.user.0 == self.user)?;
        self.pid = sender.pid;
        Some(Snapshot::parse(answer).collect())
    }

    /// What is known of it with no answer.
    pub fn stand_in(&self) -> Snapshot {
        let who = Who { rank: None, host: weftline_sys::host::name(), pid: self.pid };
        Snapshot {
            endpoint: self.name.clone(),
            who,
            program: process::program_name_of(self.pid),
            ..Snapshot::default()
        }
    }
}
