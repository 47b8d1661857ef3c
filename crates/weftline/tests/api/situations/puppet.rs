//! A process with one endpoint that does as it is told, so that a test need only say where it runs.

use std::fmt::Display;
use std::process::Command;

use weftline::{Endpoint, Filter, Peer};
use weftline_testkit::{Actor, Host, role, tell, this_test};

use crate::job::open;
use crate::listen::KEY;
use crate::support::*;

/// In a child, obeys the parent and never returns. A test calls this first.
pub fn obey_if_child() {
    if role().is_some() {
        obey(open());
    }
}

pub fn obey(mut endpoint: Endpoint) -> ! {
    tell(endpoint.address());
    let mut last = None;
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let (verb, object) = line.split_once(' ').unwrap_or((&line, ""));
        let outcome = match verb {
            "listen" => {
                endpoint.listen(object, KEY).map(|door| Box::leak(door.into()).local_addr().to_string())
            }
            "call" => {
                let peer = endpoint.peer(&object.parse().unwrap());
                ask(&mut endpoint, *last.insert(peer))
            }
            "connect" => {
                endpoint.connect(object, KEY).and_then(|peer| ask(&mut endpoint, *last.insert(peer)))
            }
            "answer" => {
                endpoint.probe(Filter::ANY).and_then(|from| echo(&mut endpoint, *last.insert(from.peer)))
            }
            "hear-last" => endpoint.recv(Filter::ANY.peer(last.unwrap()), &mut []).map(|_| "heard".into()),
            "hear" => {
                let peer = endpoint.peer(&object.parse().unwrap());
                endpoint.recv(Filter::ANY.peer(peer), &mut []).map(|_| "heard".into())
            }
            "protection" => Ok(endpoint.paths(last.unwrap())[0].protection.to_string()),
            "pid" => Ok(std::process::id().to_string()),
            _ => panic!("no such order: {line}"),
        };
        tell(outcome.unwrap_or_else(|error| format!("error: {error}")));
    }
    std::process::exit(0);
}

fn paths(endpoint: &mut Endpoint, peer: Peer) -> String {
    let paths = endpoint.paths(peer).into_iter().map(|path| format!("{} {}", path.link, path.route));
    paths.collect::<Vec<_>>().join("; ")
}

const LENGTHS: [usize; 3] = [8, 20_000, LONG];

fn ask(endpoint: &mut Endpoint, peer: Peer) -> weftline::Result<String> {
    for len in LENGTHS {
        endpoint.send(peer, 1, &pattern(len, 1))?;
        assert_same(&endpoint.recv_vec(Filter::tag(2).peer(peer), len)?.1, &pattern(len, 2));
    }
    Ok(paths(endpoint, peer))
}

fn echo(endpoint: &mut Endpoint, peer: Peer) -> weftline::Result<String> {
    for len in LENGTHS {
        assert_same(&endpoint.recv_vec(Filter::tag(1).peer(peer), len)?.1, &pattern(len, 1));
        endpoint.send(peer, 2, &pattern(len, 2))?;
    }
    Ok(paths(endpoint, peer))
}

/// The calling test on `host`, in the new namespaces that `unshare` makes of `flags`, after `script`.
pub fn container(host: &Host, flags: &str, script: &str) -> Command {
    let (mut command, test) = (host.command("unshare"), this_test());
    // The script may mount something over this program, so it is opened first.
    let script = format!("exec 9<\"$0\"\n{script}\nexec /proc/self/fd/9 \"$@\"");
    command.args(flags.split(' ')).args(["sh", "-ec", &script]).arg(test.get_program()).args(test.get_args());
    command
}

/// The parent's handle on such a process. Dropping it kills that with SIGKILL.
pub struct Puppet {
    pub actor: Actor,
    pub address: String,
}

impl Puppet {
    pub fn start(command: &mut Command) -> Self {
        Self::in_role("puppet", command)
    }

    pub fn in_role(role: &str, command: &mut Command) -> Self {
        let mut actor = Actor::start(role, command);
        Self { address: actor.hear(), actor }
    }

    pub fn on(host: &Host) -> Self {
        Self::start(&mut host.this_test())
    }

    pub fn order(&mut self, line: impl Display) -> String {
        self.actor.tell(line);
        self.actor.hear()
    }

    /// Trades verified messages with `other`, found by its address. Returns the paths in use.
    #[track_caller]
    pub fn call(&mut self, other: &mut Self) -> String {
        self.trade(format!("call {}", other.address), other)
    }

    /// As [`Puppet::call`], with `other` found where it listens.
    #[track_caller]
    pub fn connect(&mut self, at: &str, other: &mut Self) -> String {
        self.trade(format!("connect {at}"), other)
    }

    #[track_caller]
    fn trade(&mut self, order: String, other: &mut Self) -> String {
        other.actor.tell("answer");
        let paths = self.order(order);
        assert!(!paths.starts_with("error"), "{paths}");
        assert_eq!(
            other.actor.hear().split(' ').next(),
            paths.split(' ').next(),
            "the two use different links"
        );
        paths
    }

    /// Checks that a receive from the last peer that it traded with fails.
    #[track_caller]
    pub fn assert_bereaved(&mut self) {
        assert_starts(&self.order("hear-last"), "error: process ");
    }
}

#[track_caller]
pub fn assert_starts(text: &str, start: &str) {
    assert!(text.starts_with(start), "{text:?} does not start with {start:?}");
}
