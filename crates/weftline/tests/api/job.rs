//! Runs a test as a job: a lead process and its followers, once on each link.
//!
//! Every process is this program again, running only the calling test, so a test must do nothing
//! before it calls [`Plan::run`]. `WEFTLINE_TEST_LINKS=udp` replaces the list of links, and
//! `WEFTLINE_TEST_TIMEOUT=5` has a blocking call that hangs fail, with its line, after 5 seconds.

use std::fmt::{Debug, Display};
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use weftline::{Address, Endpoint, Peer, SharedEndpoint};
use weftline_testkit::{Actor, hear, role, tell, this_test};

use crate::system;

/// The links to test.
pub fn links() -> Vec<String> {
    let list = std::env::var("WEFTLINE_TEST_LINKS").unwrap_or("shm,tcp,udp".into());
    list.split(',').map(|link| link.trim().to_lowercase()).collect()
}

/// An endpoint with this process's settings. The process now ends with its parent, even if stopped.
pub fn open() -> Endpoint {
    system::end_with_parent();
    let mut endpoint = Endpoint::open().unwrap();
    be_patient(&mut endpoint);
    endpoint
}

/// Undoes a `set_timeout`.
pub fn be_patient(endpoint: &mut Endpoint) {
    let seconds = std::env::var("WEFTLINE_TEST_TIMEOUT").ok();
    endpoint.set_timeout(seconds.map(|seconds| Duration::from_secs(seconds.parse().unwrap())));
}

/// The calling test again, with this one link and only loopback.
pub fn on_loopback(link: &str) -> Command {
    let mut command = this_test();
    command.env("WEFTLINE_LINKS", link).env("WEFTLINE_INTERFACES", "lo");
    command
}

/// Runs a job of two processes with the default settings.
pub fn pair(lead: impl FnOnce(Endpoint, &mut Job), follower: impl FnOnce(Endpoint, &mut Job)) {
    Plan::of(2).run(lead, follower);
}

/// As [`pair`], with each endpoint shared.
pub fn sharing(lead: impl FnOnce(SharedEndpoint, &mut Job), follower: impl FnOnce(SharedEndpoint, &mut Job)) {
    Plan::of(2).share(lead, follower);
}

/// Runs a job of one process.
pub fn alone(lead: impl FnOnce(Endpoint, &mut Job)) {
    Plan::of(1).run(lead, |_, _| unreachable!());
}

/// How to start a job.
pub struct Plan {
    processes: usize,
    links: Vec<String>,
    cross_copies: &'static [&'static str],
    settings: Vec<(&'static str, &'static str)>,
    lead_settings: Vec<(&'static str, &'static str)>,
}

/// A lead that is making progress says this, so that a slow machine is not taken for a hang.
pub const BUSY: &str = "busy";

impl Plan {
    pub fn of(processes: usize) -> Self {
        Self { processes, links: links(), cross_copies: &["auto"], settings: vec![], lead_settings: vec![] }
    }

    /// Once, with these links allowed together.
    pub fn links(self, links: &str) -> Self {
        Self { links: vec![links.into()], ..self }
    }

    /// On shared memory, once for each way to move a long message.
    pub fn each_copy(self) -> Self {
        Self { cross_copies: &["auto", "always", "never"], ..self }
    }

    pub fn set(mut self, variable: &'static str, value: &'static str) -> Self {
        self.settings.push((variable, value));
        self
    }

    /// With no progress thread in the lead, so that it can hold a transfer still.
    pub fn manual_lead(mut self) -> Self {
        self.lead_settings.push(("WEFTLINE_PROGRESS", "manual"));
        self
    }

    pub fn run(self, lead: impl FnOnce(Endpoint, &mut Job), follower: impl FnOnce(Endpoint, &mut Job)) {
        match role() {
            None => self.start_leads(),
            Some(role) if role.starts_with("lead") => self.lead(lead),
            Some(_) => {
                let mut endpoint = open();
                tell(endpoint.address());
                let addresses = hear().split(' ').map(|address| address.parse().unwrap()).collect();
                let mut job = Job::new(&mut endpoint, addresses, Vec::new());
                follower(endpoint, &mut job);
            }
        }
    }

    /// As [`Plan::run`], with each endpoint shared.
    pub fn share(
        self,
        lead: impl FnOnce(SharedEndpoint, &mut Job),
        follower: impl FnOnce(SharedEndpoint, &mut Job),
    ) {
        self.run(
            |endpoint, job| lead(SharedEndpoint::new(endpoint).unwrap(), job),
            |endpoint, job| follower(SharedEndpoint::new(endpoint).unwrap(), job),
        );
    }

    fn start_leads(&self) {
        for link in &self.links {
            for cross_copy in if link == "shm" { self.cross_copies } else { &["auto"] } {
                let mut command = on_loopback(link);
                command.env("WEFTLINE_CROSS_COPY", cross_copy);
                command.envs(self.settings.iter().chain(&self.lead_settings).copied());
                let mut lead =
                    Actor::start(&format!("lead on {link} (cross copy {cross_copy})"), &mut command);
                assert_eq!(
                    std::iter::repeat_with(|| lead.hear()).find(|line| line != BUSY).unwrap(),
                    "passed"
                );
                lead.finish();
            }
        }
    }

    fn lead(&self, body: impl FnOnce(Endpoint, &mut Job)) {
        let mut endpoint = open();
        let mut command = this_test();
        self.lead_settings.iter().for_each(|(variable, _)| _ = command.env_remove(variable));
        let mut followers: Vec<_> =
            (1..self.processes).map(|rank| Actor::start(&format!("follower {rank}"), &mut command)).collect();
        let mut addresses = vec![endpoint.address().to_string()];
        addresses.extend(followers.iter_mut().map(Actor::hear));
        followers.iter_mut().for_each(|follower| follower.tell(addresses.join(" ")));
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        let mut job = Job::new(&mut endpoint, addresses, followers.into_iter().map(Some).collect());
        body(endpoint, &mut job);
        job.followers.into_iter().flatten().for_each(Actor::finish);
        tell("passed");
    }
}

/// One process's view of its job. It talks to the others through pipes, not through Weftline.
pub struct Job {
    /// The lead is 0.
    pub rank: usize,
    /// For the lead the first follower, and for a follower the lead.
    pub peer: Peer,
    /// By rank.
    pub peers: Vec<Peer>,
    pub addresses: Vec<Address>,
    pub link: String,
    followers: Vec<Option<Actor>>,
}

impl Job {
    fn new(endpoint: &mut Endpoint, addresses: Vec<Address>, followers: Vec<Option<Actor>>) -> Self {
        let peers: Vec<_> = addresses.iter().map(|address| endpoint.peer(address)).collect();
        let rank = addresses.iter().position(|&address| address == endpoint.address()).unwrap();
        let peer = peers[usize::from(rank == 0) % peers.len()];
        Self { rank, peer, peers, addresses, link: std::env::var("WEFTLINE_LINKS").unwrap(), followers }
    }

    /// From the lead to every follower, or from a follower to the lead.
    pub fn tell(&mut self, line: impl Display) {
        match self.rank {
            0 => self.followers.iter_mut().flatten().for_each(|follower| follower.tell(&line)),
            _ => tell(line),
        }
    }

    /// From [`Job::peer`].
    pub fn hear<T: FromStr<Err: Debug>>(&mut self) -> T {
        if self.rank == 0 { self.first().hear() } else { hear() }.parse().unwrap()
    }

    /// Waits until every process that is left has called this.
    pub fn meet(&mut self) {
        self.followers.iter_mut().flatten().for_each(|follower| assert_eq!(follower.hear(), "here"));
        self.tell("here");
        if self.rank != 0 {
            assert_eq!(hear(), "here");
        }
    }

    fn first(&mut self) -> &mut Actor {
        self.followers[0].as_mut().expect("it has been killed")
    }

    /// Stops every thread of the first follower.
    pub fn stop(&mut self) {
        system::stop(self.first().id());
    }

    pub fn resume(&mut self) {
        system::resume(self.first().id());
    }

    /// Kills the first follower with SIGKILL, and waits until it has gone.
    pub fn kill(&mut self) {
        if cfg!(windows) {
            // At a point from which Wine closes its sockets.
            self.stop();
        }
        self.followers[0] = None;
    }

    /// Waits for the first follower to end by itself.
    pub fn outlive(&mut self) {
        self.followers[0].take().unwrap().finish();
    }
}
