//! `weftline selftest`: checks a link on a site's own adapters, or under a launcher every link between its hosts.

mod checks;
mod cluster;
mod memory;
mod side;
mod speed;
mod verdict;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use weftline::config::VerbsConnect;
use weftline::group::Meeting;
use weftline::{Config, Endpoint, Peer};
use weftline_link::conformance::{CASES, Joined};
use weftline_link::{LinkId, Links};

use self::checks::CHECKS;
use self::side::{PATIENCE, Side};
use crate::{output, parts};

const WAYS: &[(&str, VerbsConnect)] = match LinkId::RDMA {
    LinkId::ND => &[("connector", VerbsConnect::Auto)],
    _ => &[("oob", VerbsConnect::OutOfBand), ("rdmacm", VerbsConnect::Rdmacm), ("xrc", VerbsConnect::Xrc)],
};

#[derive(clap::Args)]
pub struct Args {
    /// The link to check, which may be a plug-in [default: verbs, on Windows nd, or under a launcher every one]
    #[arg(long, value_parser = parts::link_name)]
    link: Option<String>,
    /// Under a launcher, where the first rank writes its report
    #[arg(long, value_name = "FILE", default_value = "weftline-selftest.json")]
    report: PathBuf,
    /// Wait here for another host's `--connect`, and check the fabric between the two
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "connect")]
    listen: Option<String>,
    /// Check the fabric to the host that listens here
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut config = Config::from_env()?;
    let meeting = Meeting::from_env()?;
    if meeting.size() > 1 && args.listen.is_none() && args.connect.is_none() {
        return cluster::run(meeting, &config, args.link.as_deref(), &args.report);
    }
    let link = args.link.as_deref().unwrap_or(LinkId::RDMA.name());
    config.links = Some(vec![link.into()]);
    parts::link(link, &config).with_context(|| format!("{link} cannot be checked"))?;
    let rdma = (link == LinkId::RDMA.name()).then(|| config.rdma_report());
    let mut warnings = rdma.iter().flat_map(|report| &report.warnings);
    warnings.try_for_each(|warning| output::print(format!("note: {warning}")))?;
    let failures = match (&args.listen, &args.connect) {
        (None, None) => match rdma {
            Some(report) => {
                report.ports.iter().map(|port| check_port(&config, &port.name)).sum::<Result<_>>()?
            }
            None => check_here(&config, link)?,
        },
        (Some(at), _) => {
            let mut endpoint = Endpoint::with_config(config)?;
            let listener = endpoint.listen(at, None)?;
            output::print(format!("listening at {}", listener.local_addr()))?;
            let peer = endpoint.accept(&listener)?;
            check_peer(endpoint, peer, false, true)?
        }
        (_, Some(to)) => {
            let mut endpoint = Endpoint::with_config(config)?;
            endpoint.set_timeout(Some(PATIENCE));
            let peer = endpoint.connect(to, None)?;
            check_peer(endpoint, peer, true, true)?
        }
    };
    ensure!(failures == 0, "{failures} of the checks failed");
    output::print("all checks passed")
}

/// Prints the outcome of a check, and returns how many failures it is.
fn tell(name: &str, outcome: Result<()>) -> Result<usize> {
    let name = name.replace('_', " ");
    match outcome {
        Ok(()) => output::print(format!("  ok      {name}")).map(|()| 0),
        Err(error) => output::print(format!("  FAILED  {name}: {error:#}")).map(|()| 1),
    }
}

/// Checks a port against itself, by each way to connect that it has and that the settings allow.
fn check_port(config: &Config, port: &str) -> Result<usize> {
    let (device, number) = port.rsplit_once(':').context("a port's name has no number")?;
    let mut failures = 0;
    for &(way, connect) in WAYS {
        if WAYS.len() > 1 && ![VerbsConnect::Auto, connect].contains(&config.verbs_connect) {
            continue;
        }
        let mut config = config.clone();
        (config.verbs_devices, config.verbs_connect) =
            (vec![(device.into(), Some(number.parse()?))], connect);
        if let Err(why) = config.rdma_report().usable {
            output::print(format!("{port} by {way}: not checked: {}", why.reason))?;
            continue;
        }
        output::print(format!("{port} by {way}"))?;
        failures += check_here(&config, LinkId::RDMA.name())?;
    }
    Ok(failures)
}

fn check_here(config: &Config, link: &str) -> Result<usize> {
    // The API says best why a path does not come up, so it goes first.
    match check_api(config)? {
        0 => check_link(config, link),
        failed => Ok(failed),
    }
}

/// Runs the suite that every link must pass.
fn check_link(config: &Config, link: &str) -> Result<usize> {
    let options = weftline::link_options(config);
    let link =
        (0..).map_while(LinkId::from_index).find(|id| id.name() == link).context("it is not loaded")?;
    let run = |(name, case): &(&str, fn(&mut Joined))| {
        let links = [Links::open(&options)?, Links::open(&options)?];
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Joined::new(links, link))));
        tell(name, outcome.map_err(|_| anyhow!("see the message above")))
    };
    CASES.iter().map(run).sum()
}

fn check_api(config: &Config) -> Result<usize> {
    let (mut leader, mut follower) =
        (Endpoint::with_config(config.clone())?, Endpoint::with_config(config.clone())?);
    let (to_follower, to_leader) = (leader.peer(&follower.address()), follower.peer(&leader.address()));
    thread::scope(|scope| {
        let other = scope.spawn(move || check_peer(follower, to_leader, false, false));
        let failures = check_peer(leader, to_follower, true, true)?;
        Ok(failures + other.join().map_err(|_| anyhow!("the other side panicked"))??)
    })
}

/// Plays one side of each check, up to the first that fails: the two are out of step after that.
fn check_peer(endpoint: Endpoint, peer: Peer, leads: bool, tells_successes: bool) -> Result<usize> {
    let mut side = Side::new(endpoint, peer, leads);
    if let Err(error) = side.agree() {
        return tell("connecting", Err(error));
    }
    for path in side.endpoint.paths(peer).iter().filter(|_| tells_successes) {
        output::print(format!("  path    {} (protection: {})", path.route, path.protection))?;
    }
    for (name, check) in CHECKS {
        let outcome = check(&mut side).and_then(|()| side.meet());
        if (tells_successes || outcome.is_err()) && tell(name, outcome)? > 0 {
            return Ok(1);
        }
    }
    Ok(0)
}
