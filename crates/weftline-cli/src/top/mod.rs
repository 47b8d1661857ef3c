//! `weftline top`: this user's live endpoints, and what a hung process is waiting for.

mod ask;

use std::collections::{BTreeMap, HashMap};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weftline_sys::process::User;
use weftline_trace::Arg;

use self::ask::{Endpoint, ask, endpoints};
use crate::output::{self, size};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
const SILENCE: &str = "its process is stopped, or has WEFTLINE_PROGRESS=manual and is making no calls";

#[derive(clap::Args)]
pub struct Args {
    /// Show this process's unmatched sends and receives, by peer and tag
    #[arg(long, value_name = "PID", conflicts_with_all = ["interval", "count"])]
    pending: Option<u32>,
    /// The time over which rates are taken
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = crate::bench::time)]
    interval: Duration,
    /// Stop after this many tables [default: never on a terminal, and otherwise 1]
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(pid) = args.pending {
        return pending(pid);
    }
    let is_live = std::io::stdout().is_terminal() && args.count.is_none();
    let mut before = Sample::take()?;
    for _ in 0..args.count.unwrap_or(if is_live { u64::MAX } else { 1 }) {
        std::thread::sleep(args.interval.saturating_sub(before.at.elapsed()));
        let now = Sample::take()?;
        output::print(format_args!("{}{}", if is_live { CLEAR_SCREEN } else { "" }, now.table(&before)))?;
        before = now;
    }
    Ok(())
}

/// The words after `key`, for each line that begins with it.
fn lines<'a>(answer: &'a str, key: &'a str) -> impl Iterator<Item = Vec<&'a str>> {
    answer
        .lines()
        .filter_map(move |line| Some(line.strip_prefix(key)?.strip_prefix(' ')?.split(' ').collect()))
}

/// By link: messages and bytes sent, and then received.
fn traffic(answer: &str) -> BTreeMap<&str, Vec<u64>> {
    lines(answer, "link")
        .map(|words| (words[0], words[1..].iter().flat_map(|it| it.parse()).collect()))
        .collect()
}

struct Sample {
    at: Instant,
    answers: Vec<(Endpoint, Option<String>)>,
}

impl Sample {
    fn take() -> Result<Self> {
        let (at, mut found) = (Instant::now(), endpoints()?);
        found.retain(|endpoint| endpoint.user == User::current().0);
        Ok(Self { at, answers: ask(&found, "totals") })
    }

    fn table(&self, before: &Self) -> String {
        if self.answers.is_empty() {
            return "This user has no endpoint open in this network namespace.".into();
        }
        let seconds = (self.at - before.at).as_secs_f64();
        let earlier: HashMap<_, _> =
            before.answers.iter().map(|(it, answer)| (&it.name, answer.as_deref())).collect();
        let row = |(endpoint, answer): &(Endpoint, Option<String>)| {
            let answer = answer.as_deref().unwrap_or_default();
            let rank = lines(answer, "rank").flatten().collect();
            let mut row = vec![endpoint.pid.to_string(), rank, endpoint.program(), endpoint.name.clone()];
            let Some(depths) = lines(answer, "depths").next() else {
                return [row, vec!["no answer".into()]].concat();
            };
            // One that is new has done everything since; of one that was silent, nothing is known.
            let (now, then) =
                (traffic(answer), traffic(earlier.get(&endpoint.name).map_or("", |it| it.unwrap_or(answer))));
            let rate = |index: usize| {
                let [now, then] = [&now, &then].map(|links| {
                    links
                        .values()
                        .flat_map(|it| it.get(index))
                        .fold(0u64, |sum, more| sum.saturating_add(*more))
                });
                (now.saturating_sub(then) as f64 / seconds).ceil() as u64
            };
            row.push(Vec::from_iter(now.keys().copied()).join(","));
            row.extend([rate(0).to_string(), size(rate(1)), rate(2).to_string(), size(rate(3))]);
            row.extend(depths.into_iter().take(4).map(Into::into));
            let paths = lines(answer, "paths").filter_map(|words| Some(words.get(..2)?.join(":")));
            row.push(Vec::from_iter(paths).join(","));
            row
        };
        let headings = [
            "pid",
            "rank",
            "program",
            "endpoint",
            "links",
            "sent/s",
            "out/s",
            "received/s",
            "in/s",
            "peers",
            "posted",
            "unexpected",
            "sending",
            "protection",
        ];
        let mut table =
            output::table(&headings, &[0, 1, 5, 6, 7, 8, 9, 10, 11, 12], self.answers.iter().map(row));
        if self.answers.iter().any(|(_, answer)| answer.is_none()) {
            table += &format!("\nWhere there is no answer, {SILENCE}.");
        }
        table
    }
}

fn pending(pid: u32) -> Result<()> {
    let (user, mut all) = (User::current(), endpoints()?);
    all.retain(|endpoint| endpoint.user == user.0 || user == User::ROOT);
    // A process in a container has another number in its socket's name, so ask who is who.
    if all.iter().all(|endpoint| endpoint.pid != pid) {
        all = ask(&all, "totals").into_iter().map(|(endpoint, _)| endpoint).collect();
    }
    let answers = ask(&Vec::from_iter(all.iter().filter(|endpoint| endpoint.pid == pid).cloned()), "pending");
    ensure!(
        !answers.is_empty(),
        "process {pid} has no endpoint open, or is another user's, or is in another network namespace"
    );
    ensure!(answers.iter().any(|(_, answer)| answer.is_some()), "no endpoint of {pid} answers: {SILENCE}");
    let pids = all.iter().map(|endpoint| (&*endpoint.name, endpoint.pid)).collect();
    for (endpoint, answer) in answers {
        let title = format!("Endpoint {} of {} [{pid}]", endpoint.name, endpoint.program());
        let Some(answer) = answer else {
            output::print(format_args!("{title} does not answer."))?;
            continue;
        };
        let rows: Vec<_> = lines(&answer, "pending").filter_map(|words| pending_row(&words, &pids)).collect();
        if rows.is_empty() {
            output::print(format_args!("{title} has nothing pending."))?;
            continue;
        }
        let table =
            output::table(&["what", "peer", "link", "space", "tag", "count", "bytes"], &[3, 5, 6], rows);
        output::print(format_args!("{title}\n{table}"))?;
        for more in lines(&answer, "more").flatten().filter(|&more| more != "0") {
            output::print(format_args!("and {more} more rows"))?;
        }
    }
    Ok(())
}

fn pending_row(words: &[&str], pids: &HashMap<&str, u32>) -> Option<Vec<String>> {
    let &[what, count, bytes, space, tag, mask, peer, name, link, ..] = words else { return None };
    let peer = match pids.get(name) {
        _ if peer == "-" => "any".into(),
        Some(pid) => format!("{peer} (pid {pid})"),
        None => format!("{peer} (endpoint {name})"),
    };
    let tag = match (tag.parse(), mask.parse()) {
        (Ok(tag), Ok(u64::MAX)) => Arg::Tag.value(tag).to_string(),
        (_, Ok(0)) => "any".into(),
        (Ok(tag), Ok(mask)) => format!("{tag:#x} under {mask:#x}"),
        _ => "-".into(),
    };
    Some(vec![what.into(), peer, link.into(), space.into(), tag, count.into(), size(bytes.parse().ok()?)])
}
