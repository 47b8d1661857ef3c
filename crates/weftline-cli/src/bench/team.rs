//! Starts or reaches the other processes of a measurement.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use weftline::{Config, Peer};

use super::cores::{self, Cores};
use super::crew::Crew;
use super::orders;
use super::side::Job;
use super::timing::Figure;
use super::wire::Wire;
use crate::output;

/// The leader's endpoint and its followers.
pub struct Team {
    // First, so that after a failure they are gone before the endpoint tries to flush to them.
    children: Vec<Follower>,
    wire: Wire,
    followers: Vec<Peer>,
    roster: Vec<String>,
    shares_cores: bool,
}

impl Team {
    /// Starts the followers on this host.
    pub fn start(
        crew: Crew,
        link: &str,
        cores: Cores,
        netns: Option<&Path>,
        config: &Config,
    ) -> Result<Self> {
        let Cores { first, second } = cores;
        let mut config = config.clone();
        config.links = Some(vec![link.into()]);
        let (own_cpus, their_cpus, count): (&[_], &[_], _) = match crew {
            Crew::Pair | Crew::LocalPair => (&[first], &[second], 1),
            Crew::OneCore => (&[first], &[first], 1),
            Crew::Sharing(processes) => (&[first, second], &[first, second], processes - 1),
            Crew::Alone => {
                // Its tests are of matching, so no message should wait for credit.
                config.eager_budget = 1 << 30;
                (&[first], &[first], 0)
            }
        };
        cores::pin(their_cpus)?;
        let mut children = (0..count).map(|_| Follower::start(&config, netns)).collect::<Result<Vec<_>>>()?;
        cores::pin(own_cpus)?;
        let mut wire = Wire::open(&config)?;
        let mut roster = vec![wire.address()];
        for child in &mut children {
            roster.push(child.address()?);
        }
        let followers = roster[1..].iter().map(|address| wire.peer(address)).collect::<Result<_>>()?;
        Ok(Self { children, wire, followers, roster, shares_cores: count > 0 && own_cpus == their_cpus })
    }

    /// Reaches the one follower that listens at `server`.
    pub fn connect(server: &str, config: &Config) -> Result<Self> {
        let mut wire = Wire::open(config)?;
        let followers =
            vec![wire.endpoint.connect(server, None).with_context(|| format!("--connect {server}"))?];
        Ok(Self { children: Vec::new(), wire, followers, roster: Vec::new(), shares_cores: false })
    }

    pub fn run(&mut self, job: &Job) -> Result<Figure> {
        let job =
            Job { roster: self.roster.clone(), blocking: job.blocking || self.shares_cores, ..job.clone() };
        orders::lead(&mut self.wire, &self.followers, &job)
    }

    /// The link that short messages to the first follower take.
    pub fn link(&mut self) -> &'static str {
        let Some(&follower) = self.followers.first() else { return "self" };
        self.wire.endpoint.paths(follower).first().map_or("none", |path| path.link)
    }

    /// Lets the followers go, and checks that they ended well.
    pub fn dismiss(mut self) -> Result<()> {
        orders::dismiss(&mut self.wire, &self.followers)?;
        self.wire.close()?;
        for Follower(child) in &mut self.children {
            let status = child.wait()?;
            ensure!(status.success(), "the second process failed ({status})");
        }
        Ok(())
    }
}

/// A copy of this program that runs [`follow`].
struct Follower(Child);

impl Follower {
    fn start(config: &Config, netns: Option<&Path>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench", "--follow"]).stdin(Stdio::null()).stdout(Stdio::piped());
        if let Some(namespace) = netns {
            command.arg("--netns").arg(namespace);
        }
        command.envs(config.settings().into_iter().map(|setting| (setting.variable, setting.value)));
        command.spawn().map(Self).context("cannot start the second process")
    }

    /// An address holds a secret, so it comes through a pipe and not a command line.
    fn address(&mut self) -> Result<String> {
        let line = self.0.stdout.take().and_then(|pipe| BufReader::new(pipe).lines().next());
        Ok(line.context("the second process ended while starting")??)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Serves the process that started this one.
pub fn follow(config: &Config) -> Result<()> {
    // Had the leader died before this, printing the address would fail.
    weftline_sys::process::end_with_parent()?;
    let mut wire = Wire::open(config)?;
    output::print(wire.address())?;
    orders::follow(&mut wire, None)?;
    wire.close()
}

/// Serves one run of `weftline bench --connect`.
pub fn listen(at: &str, config: &Config) -> Result<()> {
    let mut wire = Wire::open(config)?;
    let listener = wire.endpoint.listen(at, None).with_context(|| format!("--listen {at}"))?;
    eprintln!("Listening on {}.", listener.local_addr());
    let leader = wire.endpoint.accept(&listener)?;
    drop(listener);
    orders::follow(&mut wire, Some(leader))?;
    wire.close()
}
