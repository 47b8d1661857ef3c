//! A client and a server that check every byte that they exchange, and the handle that steers them.

use std::collections::VecDeque;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

use weftline::{
    Address, Atomic, Endpoint, Filter, Header, Key, Level, Path, PathCounters, Peer, Remote, Rights,
};
use weftline_testkit::{Actor, Host, PATIENCE, Rig, role, tell};

/// A variable without its `WEFTLINE_`, and its value.
pub type Setting = (&'static str, &'static str);

pub const LONGEST: usize = 1 << 20;
/// A message's immediate data says what the server is to do with it.
const ECHO: u64 = 0;
const KEEP: u64 = 1;
const STOP: u64 = 2;
const STORY_EVENTS: usize = 200;

/// The bytes of message or put number `number`.
pub fn content(number: u64, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        (0..LONGEST as u64 / 4)
            .flat_map(|word| word.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes())
            .collect()
    });
    &NOISE[number as usize * 4099 % LONGEST..][..len]
}

/// Runs `test`, unless this process is one of its children: then it plays its role.
pub fn unless_child(test: impl FnOnce()) {
    match role().as_deref() {
        Some("server") => serve(),
        Some("relay") => crate::relay::run(),
        Some("flood") => crate::figures::handshakes::flood(),
        Some(_) => drive(),
        None => test(),
    }
}

fn serve() {
    let mut endpoint = Endpoint::open().unwrap();
    let region = endpoint.register(vec![0; 8 + LONGEST], Rights::ALL).unwrap();
    tell(format!("{} {}", endpoint.address(), region.key().to_bits()));
    let mut receives: VecDeque<_> =
        (0..8).map(|_| endpoint.start_recv(Filter::ANY, vec![0; LONGEST])).collect();
    for number in 0.. {
        let finished = endpoint.wait(receives.pop_front().unwrap()).unwrap();
        let (envelope, buffer) = (finished.result.unwrap().unwrap(), finished.buffer.into_vec());
        assert_eq!(envelope.tag, number, "a message was lost, repeated or reordered");
        assert!(buffer[..envelope.len] == *content(number, envelope.len), "message {number} has wrong bytes");
        match envelope.data {
            Some(ECHO) => endpoint.send(envelope.peer, number, &buffer[..envelope.len]).unwrap(),
            Some(KEEP) => {}
            _ => return,
        }
        receives.push_back(endpoint.start_recv(Filter::ANY, buffer));
    }
}

struct Client<'a> {
    endpoint: &'a mut Endpoint,
    server: Peer,
    region: Remote,
    messages: u64,
    additions: u64,
}

impl Client<'_> {
    /// Runs rounds of traffic, and between them follows orders.
    fn obey(&mut self, orders: &Receiver<String>) -> weftline::Result<()> {
        let mut round: fn(&mut Self) -> weftline::Result<()> = Self::mix;
        let (mut rounds, mut longest, mut story) = (0, Duration::ZERO, VecDeque::new());
        loop {
            let start = Instant::now();
            round(self)?;
            (rounds, longest) = (rounds + 1, longest.max(start.elapsed()));
            match orders.try_recv().as_deref() {
                Ok("status") => {
                    let (paths, PathCounters { failovers, down, rejected, .. }) =
                        self.paths_and_story(&mut story);
                    let on = |rail: usize, path: &Path| path.route.contains(&format!("10.77.{rail}.2"));
                    let lead = usize::from(paths.first().is_some_and(|lead| on(1, lead)));
                    let rails =
                        (0..Rig::RAILS).filter(|&rail| paths.iter().any(|path| on(rail, path))).count();
                    let longest_us = std::mem::take(&mut longest).as_micros();
                    let story: String = story.iter().map(String::as_str).collect();
                    tell(format!(
                        "{rounds} {longest_us} {lead} {rails} {failovers} {down} {rejected}|{story}"
                    ));
                }
                Ok("mix") => round = Self::mix,
                Ok("ping") => round = Self::ping,
                Ok("stream") => tell(self.stream(Duration::from_millis(400))),
                Ok("long stream") => tell(self.stream(Duration::from_secs(8))),
                Ok(_) | Err(TryRecvError::Disconnected) => break,
                Err(TryRecvError::Empty) => {}
            }
        }
        let (_, header) = self.next_header(STOP);
        self.endpoint.send(self.server, header.level(Level::Matched), &[])
    }

    /// Looks again until no path has changed meanwhile, so that the three agree.
    fn paths_and_story(&mut self, story: &mut VecDeque<String>) -> (Vec<Path>, PathCounters) {
        loop {
            let counters = self.endpoint.path_counters(self.server);
            story.extend(
                std::iter::from_fn(|| self.endpoint.next_path_change()).map(|change| format!("{change};")),
            );
            story.drain(..story.len().saturating_sub(STORY_EVENTS));
            let paths = self.endpoint.paths(self.server);
            if counters == self.endpoint.path_counters(self.server) {
                return (paths, counters);
            }
        }
    }

    fn next_header(&mut self, order: u64) -> (u64, Header) {
        self.messages += 1;
        (self.messages - 1, Header::tag(self.messages - 1).data(order))
    }

    /// One short message, there and back.
    fn ping(&mut self) -> weftline::Result<()> {
        let (number, header) = self.next_header(ECHO);
        self.endpoint.send(self.server, header, content(number, 8))?;
        let mut echo = [0; 8];
        let envelope = self.endpoint.recv(Filter::ANY.peer(self.server), &mut echo)?;
        assert_eq!((envelope.tag, &echo[..]), (number, content(number, 8)));
        Ok(())
    }

    /// Messages of every protocol in both directions, a put and atomics, all in flight at once.
    fn mix(&mut self) -> weftline::Result<()> {
        let (mut echoes, mut others, mut additions) = (Vec::new(), Vec::new(), Vec::new());
        let put = content(self.messages, 1 + self.messages as usize * 7919 % 300_000);
        others.push(self.endpoint.start_put(self.region.at(8), put.to_vec(), None));
        for longest in [1, 100, 9000, 70_000, 700_000, 100] {
            let (number, header) = self.next_header(ECHO);
            let message = content(number, number as usize * 7919 % longest);
            echoes.push((
                number,
                message,
                self.endpoint.start_recv(Filter::ANY.peer(self.server), vec![0; longest]),
            ));
            others.push(self.endpoint.start_send(self.server, header, message.to_vec()));
            additions.push(self.endpoint.start_atomic(self.region, Atomic::FetchAdd(1_u64)));
        }
        others.push(self.endpoint.start_flush(self.server));
        for (number, message, receive) in echoes {
            let finished = self.endpoint.wait(receive)?;
            let envelope = finished.result?.unwrap();
            assert_eq!(envelope.tag, number, "an echo was lost, repeated or reordered");
            assert!(finished.buffer.into_vec()[..envelope.len] == *message, "echo {number} has wrong bytes");
        }
        for addition in additions {
            let finished = self.endpoint.wait(addition)?;
            finished.result?;
            assert_eq!(
                finished.buffer.into_vec()[..],
                self.additions.to_ne_bytes(),
                "an atomic ran twice, or out of turn"
            );
            self.additions += 1;
        }
        others.into_iter().try_for_each(|operation| self.endpoint.wait(operation)?.result.map(drop))?;
        let mut read = vec![0; put.len()];
        self.endpoint.get(self.region.at(8), &mut read)?;
        assert!(read == put, "a get did not read what had been put");
        Ok(())
    }

    /// Sends long messages one way for about this long, and returns the megabytes a second.
    fn stream(&mut self, time: Duration) -> f64 {
        let (start, mut sent, mut sending) = (Instant::now(), 0, VecDeque::new());
        let mut spare = vec![vec![0; LONGEST]; 4];
        while start.elapsed() < time || !sending.is_empty() {
            if let Some(mut buffer) = spare.pop().filter(|_| start.elapsed() < time) {
                let (number, header) = self.next_header(KEEP);
                buffer.copy_from_slice(content(number, LONGEST));
                sending.push_back(self.endpoint.start_send(
                    self.server,
                    header.level(Level::Delivered),
                    buffer,
                ));
                sent += LONGEST;
            } else if let Some(send) = sending.pop_front() {
                let finished = self.endpoint.wait(send).unwrap();
                finished.result.unwrap();
                spare.push(finished.buffer.into_vec());
            }
        }
        sent as f64 / start.elapsed().as_secs_f64() / 1e6
    }
}

/// Keeps each server that the parent names busy, until that server fails or the parent says stop.
fn drive() {
    let (sender, orders) = channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let mut endpoint = Endpoint::open().unwrap();
    for greeting in &orders {
        let (address, key) = greeting.split_once(' ').expect("the last server has failed");
        let server = endpoint.peer(&address.parse::<Address>().unwrap());
        let region = Remote::new(server, Key::from_bits(key.parse().unwrap()));
        let mut client = Client { endpoint: &mut endpoint, server, region, messages: 0, additions: 0 };
        match client.obey(&orders) {
            Ok(()) => return,
            Err(error) => tell(format!("failed: {error}")),
        }
    }
}

/// What the client reports.
#[derive(Debug)]
pub struct Status {
    pub rounds: u64,
    /// The longest round since the last report.
    pub longest: Duration,
    pub lead_rail: usize,
    /// How many rails have a path.
    pub paths: usize,
    pub failovers: u64,
    pub paths_lost: u64,
    pub rejected: u64,
    /// The latest path events.
    pub story: String,
}

/// A client on the left host that keeps a server on the right one busy.
pub struct Job {
    pub client: Actor,
    pub server: Actor,
}

impl Job {
    pub fn start(rig: &Rig, settings: &[Setting]) -> Self {
        Self::join(&mut Self::command(&rig.left, settings), Self::start_server(rig, settings))
    }

    pub fn command(host: &Host, settings: &[Setting]) -> Command {
        let mut command = host.this_test();
        command.envs(settings.iter().map(|(name, value)| (format!("WEFTLINE_{name}"), value)));
        command
    }

    /// Also returns what a client needs to know of it.
    pub fn start_server(rig: &Rig, settings: &[Setting]) -> (Actor, String) {
        Self::start_server_on(&rig.right, settings)
    }

    pub fn start_server_on(host: &Host, settings: &[Setting]) -> (Actor, String) {
        let mut server = Actor::start("server", &mut Self::command(host, settings));
        let greeting = server.hear();
        (server, greeting)
    }

    pub fn join(client: &mut Command, (server, greeting): (Actor, String)) -> Self {
        let mut client = Actor::start("client", client);
        client.tell(greeting);
        Self { client, server }
    }

    pub fn status(&mut self) -> Status {
        self.client.tell("status");
        let line = self.client.hear();
        let (numbers, story) = line.split_once('|').unwrap_or_else(|| panic!("the client {line}"));
        let numbers: Vec<u64> = numbers.split(' ').map(|number| number.parse().unwrap()).collect();
        let [rounds, longest_us, lead_rail, paths, failovers, paths_lost, rejected] = numbers[..] else {
            panic!("{line}")
        };
        let (lead_rail, paths, longest) =
            (lead_rail as usize, paths as usize, Duration::from_micros(longest_us));
        Status { rounds, longest, lead_rail, paths, failovers, paths_lost, rejected, story: story.into() }
    }

    /// Waits until `holds`, with traffic flowing. `longest` covers the whole wait.
    pub fn until(&mut self, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
        let (start, first) = (Instant::now(), self.status());
        let mut longest = first.longest;
        loop {
            let status = self.status();
            longest = longest.max(status.longest);
            if status.rounds > first.rounds && holds(&status) {
                return Status { longest, ..status };
            }
            assert!(start.elapsed() < PATIENCE, "waited in vain for {what}: {status:?}");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn until_paths(&mut self, count: usize) -> Status {
        self.until("every path", |status| status.paths == count)
    }

    /// One way, in megabytes a second.
    pub fn bandwidth(&mut self) -> f64 {
        self.client.tell("stream");
        self.client.hear().parse().unwrap()
    }

    pub fn finish(mut self) {
        self.client.tell("stop");
        self.client.finish();
        self.server.finish();
    }
}
