//! Finds the endpoints on this host, and asks them questions.

use std::time::{Duration, Instant};
use weftline_sys::descriptor::AsFd;

use anyhow::{Context, Result};
use weftline::status::{MAX_ANSWER_BYTES, PREFIX};
use weftline_sys::net::CredentialSocket;
use weftline_sys::poll::wait_readable;
use weftline_trace::printable;

/// An endpoint answers within milliseconds, unless it is stopped, starved or left with no progress thread.
const PATIENCE: Duration = Duration::from_secs(1);
/// Each takes a descriptor.
const ASKED_AT_ONCE: usize = 256;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    /// As its process sees it, and once it has answered as we do.
    pub pid: u32,
    pub user: u32,
    /// Its public name.
    pub name: String,
    socket: String,
}

/// Those of every user in this network namespace.
pub fn endpoints() -> Result<Vec<Endpoint>> {
    let names = CredentialSocket::names().context("cannot list this host's sockets")?;
    let parse = |socket: &String| {
        let [PREFIX, user, pid, name] = socket.split('.').collect::<Vec<_>>()[..] else { return None };
        let name = format!("{:016x}", u64::from_str_radix(name, 16).ok()?);
        Some(Endpoint { pid: pid.parse().ok()?, user: user.parse().ok()?, name, socket: socket.into() })
    };
    let mut found: Vec<_> = names.iter().filter_map(parse).collect();
    found.sort();
    found.dedup();
    Ok(found)
}

/// Each endpoint that is still there, with its answer if it gave one.
pub fn ask(endpoints: &[Endpoint], question: &str) -> Vec<(Endpoint, Option<String>)> {
    let mut answers = Vec::new();
    for some in endpoints.chunks(ASKED_AT_ONCE) {
        let asked: Vec<_> = some.iter().filter_map(|it| Some((it.clone(), it.ask(question).ok()?))).collect();
        let deadline = Instant::now() + PATIENCE;
        for (mut endpoint, socket) in asked {
            let answer = endpoint.await_answer(&socket, deadline);
            answers.push((endpoint, answer));
        }
    }
    answers
}

impl Endpoint {
    fn ask(&self, question: &str) -> Result<CredentialSocket> {
        let socket = CredentialSocket::connect(&self.socket)?;
        // A stopped process's queue may be full of earlier questions.
        let _ = socket.send(question.as_bytes());
        Ok(socket)
    }

    fn await_answer(&mut self, socket: &CredentialSocket, deadline: Instant) -> Option<String> {
        wait_readable([socket.as_fd()], Some(deadline.saturating_duration_since(Instant::now()))).ok()?;
        let mut buffer = vec![0; MAX_ANSWER_BYTES];
        // Anyone can take a socket's name.
        let (answer, sender) =
            socket.receive(&mut buffer).filter(|(_, sender)| sender.user.0 == self.user)?;
        self.pid = sender.pid;
        Some(answer.split(|&byte| byte == b'\n').map(|line| printable(line) + "\n").collect())
    }

    pub fn program(&self) -> String {
        printable(weftline_sys::process::program_name_of(self.pid).as_bytes())
    }
}
