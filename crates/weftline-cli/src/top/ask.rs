//! Finds the endpoints on this host, and asks them questions.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, SendFlags, SocketAddrUnix};
use weftline::status::{self, MAX_ANSWER_BYTES, PREFIX};
use weftline_trace::printable;

/// An endpoint answers within milliseconds, unless it is stopped, starved or left with no helper.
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
    let table = std::fs::read("/proc/net/unix").context("cannot read /proc/net/unix")?;
    let parse = |line: &str| {
        let socket = line.rsplit_once(" @")?.1;
        let [PREFIX, user, pid, name] = socket.split('.').collect::<Vec<_>>()[..] else { return None };
        let name = format!("{:016x}", u64::from_str_radix(name, 16).ok()?);
        Some(Endpoint { pid: pid.parse().ok()?, user: user.parse().ok()?, name, socket: socket.into() })
    };
    let mut found: Vec<_> = String::from_utf8_lossy(&table).lines().filter_map(parse).collect();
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
    fn ask(&self, question: &str) -> Result<OwnedFd> {
        let socket = status::socket()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(self.socket.as_bytes())?)?;
        // A stopped process's queue may be full of earlier questions.
        let _ = net::send(&socket, question.as_bytes(), SendFlags::NOSIGNAL);
        Ok(socket)
    }

    fn await_answer(&mut self, socket: &OwnedFd, deadline: Instant) -> Option<String> {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()?;
        poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&left)).ok()?;
        let mut buffer = vec![0; MAX_ANSWER_BYTES];
        // Anyone can take a socket's name.
        let (answer, sender, _) =
            status::receive(socket, &mut buffer).filter(|it| it.1.uid.as_raw() == self.user)?;
        self.pid = sender.pid.as_raw_pid() as u32;
        Some(answer.split(|&byte| byte == b'\n').map(|line| printable(line) + "\n").collect())
    }

    pub fn program(&self) -> String {
        printable(std::fs::read(format!("/proc/{}/comm", self.pid)).unwrap_or_default().trim_ascii_end())
    }
}
