//! Under a launcher: checks and measures every pair of hosts, on every link and port that both have.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weftline::group::{Group, Meeting};
use weftline::{Config, Endpoint, SharedEndpoint, Wait};

use super::checks::CHECKS;
use super::side::Side;
use super::speed::{self, Perftest};
use super::verdict::{self, Pair};
use crate::{output, parts};

/// One way out of a host.
#[derive(Clone, Serialize, Deserialize)]
struct Outlet {
    link: String,
    /// An RDMA port, or a domain of libfabric's.
    port: Option<String>,
    gigabits: Option<f64>,
}

/// All that the report says of a host. No address of an endpoint is in it, since those hold secrets.
#[derive(Serialize, Deserialize)]
struct Host {
    name: String,
    outlets: Vec<Outlet>,
    /// The links and ports that cannot be used and why, and what will make the others slow.
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    weftline: &'static str,
    findings: Vec<String>,
    hosts: Vec<Host>,
    pairs: Vec<Pair>,
}

impl Host {
    fn this(name: String, config: &Config, only: Option<&str>) -> Self {
        let (mut outlets, mut notes) = (Vec::new(), Vec::new());
        for link in
            config.link_names().into_iter().filter(|link| only.map_or(link != "shm", |only| link == only))
        {
            let outlet = |port, gigabits| Outlet { link: link.clone(), port, gigabits };
            match (parts::link(&link, config), &*link) {
                (Err(why), _) => notes.push(format!("{link}: {}", why.reason)),
                (_, "verbs" | "nd") => {
                    let report = config.rdma_report();
                    for port in report.ports {
                        match &port.problem {
                            None => outlets.push(outlet(Some(port.name.clone()), port.gigabits())),
                            Some(problem) => notes.push(format!("{} {problem}", port.name)),
                        }
                    }
                    notes.extend(report.warnings);
                }
                (_, "ofi") => {
                    if let Ok(report) = config.fabric_report() {
                        let gigabits = report.bits_per_second.map(|bits| bits as f64 / 1e9);
                        // Hosts must pair their devices alike, wherever their processes run.
                        let domains = std::collections::BTreeSet::from_iter(report.domains);
                        outlets.extend(domains.into_iter().map(|domain| outlet(Some(domain), gigabits)));
                    }
                }
                _ => outlets.push(outlet(None, None)),
            }
        }
        Self { name, outlets, notes }
    }
}

/// The next value from a rank.
fn hear<T: DeserializeOwned>(group: &Group, from: usize) -> Result<T> {
    let receive = |len| {
        let finished = group.recv(Some(from), 0, vec![0; len]).wait();
        finished.result.map(|_| finished.buffer.into_vec())
    };
    let len = u32::from_le_bytes(receive(4)?.try_into().map_err(|_| anyhow!("rank {from} sent no length"))?);
    Ok(serde_json::from_slice(&receive(len as usize)?)?)
}

fn tell(group: &Group, to: usize, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_vec(value)?;
    group.send(to, 0, (text.len() as u32).to_le_bytes().to_vec()).detach();
    group.send(to, 0, text).detach();
    Ok(())
}

/// Whom host `own` meets in a round, if anyone. In `count` rounds each meets every other once.
fn partner(own: usize, count: usize, round: usize) -> Option<usize> {
    Some((round + count - own) % count).filter(|&other| other != own)
}

/// A meeting with one other host.
struct Match<'a> {
    group: &'a Group,
    config: &'a Config,
    other: usize,
    leads: bool,
}

impl Match<'_> {
    fn swap<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<T> {
        tell(self.group, self.other, value)?;
        hear(self.group, self.other)
    }

    /// Both sides make the same swaps, whatever fails in between.
    fn play(&self, hosts: [&Host; 2], outlets: [&Outlet; 2]) -> Result<Pair> {
        let end = |side: usize| {
            [hosts[side].name.clone()]
                .into_iter()
                .chain(outlets[side].port.clone())
                .collect::<Vec<_>>()
                .join(" ")
        };
        let mut pair = Pair { link: outlets[0].link.clone(), ends: [0, 1].map(end), ..Pair::default() };
        let endpoint =
            self.open(outlets[0]).map_err(|error| format!("{} cannot open it: {error:#}", pair.ends[0]));
        let theirs = self
            .swap(&endpoint.as_ref().map(|endpoint| endpoint.address().to_string()).map_err(Clone::clone))?;
        let outcome = endpoint.and_then(|mut endpoint| {
            let peer = endpoint.peer(&theirs?.parse().map_err(|_| "the other rank sent no address")?);
            check(&mut Side::new(endpoint, peer, self.leads), &mut pair).map_err(|error| format!("{error:#}"))
        });
        let line = outlets[0].gigabits.or_else(|| interface_gigabits(&pair.route));
        let (their_outcome, back, their_line) = self.swap(&(outcome.clone(), pair.gigabits[0], line))?;
        (pair.failure, pair.gigabits[1]) = (outcome.and(their_outcome).err(), back);
        pair.line_gigabits = line.zip(their_line).map(|(ours, theirs)| ours.min(theirs));
        if let ("verbs", Some(port)) = (&*pair.link, &outlets[0].port) {
            pair.ib_write_bw_gigabits = self.perftest(port, &pair.route)?;
        }
        Ok(pair)
    }

    fn open(&self, outlet: &Outlet) -> Result<Endpoint> {
        let mut config = self.config.clone();
        config.links = Some(vec![outlet.link.clone()]);
        match (&*outlet.link, outlet.port.as_deref()) {
            ("verbs" | "nd", Some(port)) => {
                let (device, number) = port.rsplit_once(':').context("a port's name has no number")?;
                config.verbs_devices = vec![(device.into(), Some(number.parse()?))];
            }
            (_, domain) => config.libfabric_domains = domain.into_iter().map(String::from).collect(),
        }
        Ok(Endpoint::with_config(config)?)
    }

    /// It runs on the GID that our own path chose.
    fn perftest(&self, port: &str, route: &str) -> Result<Option<f64>> {
        let ports = self.config.rdma_report().ports;
        let gids =
            ports.iter().filter(|it| it.name == port && it.fabric == "RoCE").flat_map(|port| &port.gids);
        let is_ours = |(_, gid, kind): &&(u32, std::net::Ipv6Addr, &str)| {
            route.contains(&format!(" {} to ", gid.to_canonical())) && route.contains(kind)
        };
        let gid = gids.clone().find(is_ours).map(|(index, ..)| *index);
        let server = (!self.leads && !route.is_empty()).then(|| Perftest::serve(port, gid)).flatten();
        let socket = self.swap(&server.as_ref().map(|(_, socket)| *socket))?;
        let figure =
            socket.and_then(|socket| Perftest::measure(port, gid, (&self.group.hosts()[self.other], socket)));
        self.swap(&())?;
        Ok(figure)
    }
}

fn check(side: &mut Side, pair: &mut Pair) -> Result<()> {
    side.agree().context("connecting")?;
    pair.route = side.endpoint.paths(side.peer).first().map(|path| path.route.clone()).unwrap_or_default();
    for (name, check) in CHECKS {
        check(side).and_then(|()| side.meet()).with_context(|| name.replace('_', " "))?;
    }
    (pair.memories, pair.latency_us) =
        (side.memories.iter().map(|&kind| kind.into()).collect(), speed::latency(side)?);
    for leader_sends in [true, false] {
        if side.leads == leader_sends {
            pair.gigabits[0] = speed::give_stream(side)?;
        } else {
            speed::take_stream(side)?;
        }
    }
    side.meet()
}

/// The speed of the interface that a socket's route starts from.
fn interface_gigabits(route: &str) -> Option<f64> {
    let own: std::net::IpAddr = route.split(' ').next()?.parse().ok()?;
    let interfaces = weftline_probe::interfaces().ok()?;
    Some(
        f64::from(interfaces.iter().find(|it| it.addresses.iter().any(|(ip, _)| *ip == own))?.speed_mbps?)
            / 1e3,
    )
}

pub fn run(mut meeting: Meeting, config: &Config, only: Option<&str>, file: &Path) -> Result<()> {
    // The ranks' own talk must not depend on what is on trial.
    let mut plain = config.clone();
    plain.links = Some(vec!["tcp".into()]);
    let group = meeting.join(&SharedEndpoint::new(Endpoint::with_config(plain)?)?)?;
    let mut names = group.hosts();
    if names.iter().all(|name| *name == names[0]) {
        names.iter_mut().enumerate().for_each(|(rank, name)| *name += &format!(" rank {rank}"));
    }
    // The first rank on each host stands for it.
    let mut seen = std::collections::HashSet::new();
    let ranks = Vec::from_iter((0..names.len()).filter(|&rank| seen.insert(&names[rank])));
    let mut failed = [0_u8];
    if let Some(own) = ranks.iter().position(|&rank| rank == group.rank()) {
        let (host, mut pairs) = (Host::this(names[group.rank()].clone(), config, only), Vec::new());
        for other in (0..ranks.len()).filter_map(|round| partner(own, ranks.len(), round)) {
            let meeting = Match { group: &group, config, other: ranks[other], leads: own < other };
            let theirs = meeting.swap(&host)?;
            for link in std::collections::BTreeSet::from_iter(
                host.outlets.iter().chain(&theirs.outlets).map(|it| &it.link),
            ) {
                let [ours, others] = [&host, &theirs]
                    .map(|host| Vec::from_iter(host.outlets.iter().filter(|it| it.link == *link)));
                let played =
                    ours.iter().zip(&others).map(|(one, other)| meeting.play([&host, &theirs], [one, other]));
                let mut played = played.collect::<Result<Vec<_>>>()?;
                played.extend((ours.len() != others.len()).then(|| Pair {
                    link: link.clone(),
                    ends: [host.name.clone(), theirs.name.clone()],
                    failure: Some(format!(
                        "one has {} usable ports and the other {}",
                        ours.len(),
                        others.len()
                    )),
                    ..Pair::default()
                }));
                pairs.extend(played.into_iter().filter(|_| meeting.leads));
            }
        }
        tell(&group, 0, &(host, pairs))?;
    }
    let written = (group.rank() == 0).then(|| write_report(&group, &ranks, file)).transpose();
    failed[0] = matches!(written, Err(_) | Ok(Some(1..))).into();
    group.broadcast(&mut failed, 0)?;
    let count = written?.unwrap_or(0);
    ensure!(count == 0, "{count} findings, which {} also has", file.display());
    ensure!(failed == [0], "the first rank has reported findings");
    Ok(())
}

/// Returns how many findings there are.
fn write_report(group: &Group, ranks: &[usize], file: &Path) -> Result<usize> {
    let all = ranks.iter().map(|&rank| hear::<(Host, Vec<Pair>)>(group, rank)).collect::<Result<Vec<_>>>()?;
    let (hosts, pairs): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    let mut pairs = pairs.concat();
    pairs.sort_by(|one, other| (&one.link, &one.ends).cmp(&(&other.link, &other.ends)));
    let mut findings = verdict::findings(&pairs);
    findings
        .extend(pairs.is_empty().then(|| format!("no link could be checked: {}", hosts[0].notes.join("; "))));
    output::print(verdict::text(&pairs))?;
    let report = Report { version: 1, weftline: env!("CARGO_PKG_VERSION"), findings, hosts, pairs };
    report.findings.iter().try_for_each(output::print)?;
    std::fs::write(file, serde_json::to_string_pretty(&report)?)
        .with_context(|| format!("cannot write {}", file.display()))?;
    if report.findings.is_empty() {
        output::print(format!("all checks passed; the report is {}", file.display()))?;
    }
    Ok(report.findings.len())
}

#[test]
fn each_host_meets_every_other_once_and_both_in_the_same_round() {
    for count in 2..9 {
        for own in 0..count {
            let met = (0..count).filter_map(|round| {
                partner(own, count, round).filter(|&other| partner(other, count, round) == Some(own))
            });
            assert!(
                std::collections::BTreeSet::from_iter(met)
                    .into_iter()
                    .eq((0..count).filter(|&other| other != own))
            );
        }
    }
}
