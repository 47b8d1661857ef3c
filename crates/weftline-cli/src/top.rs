//! `weftline top`: this user's processes on this host, and what one of them waits for.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use weftline::status::metrics::{Process, by_process};
use weftline::status::words::age;
use weftline::status::{LinkTotals, Question, Snapshot, Totals, Wait, Who};

use crate::ask;
use crate::output::{self, plain, size};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Args {
    /// List what this process waits for, and the messages that it has not received
    #[arg(long, value_name = "PID", conflicts_with_all = ["interval", "count"])]
    pending: Option<u32>,
    /// The time over which rates are taken
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = crate::bench::time)]
    interval: Duration,
    /// Stop after this many tables [default: never on a terminal, and otherwise 1]
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Print each table as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(pid) = args.pending {
        return pending(pid, args.json);
    }
    let is_live = std::io::stdout().is_terminal() && args.count.is_none() && !args.json;
    let mut before = Sample::take()?;
    for _ in 0..args.count.unwrap_or(if is_live { u64::MAX } else { 1 }) {
        std::thread::sleep(args.interval.saturating_sub(before.at.elapsed()));
        let now = Sample::take()?;
        let rows = now.rows(&before);
        match args.json {
            true => output::print(serde_json::json!({ "version": 1, "processes": rows }))?,
            false => {
                output::print(format_args!("{}{}", if is_live { CLEAR_SCREEN } else { "" }, table(&rows)))?
            }
        }
        before = now;
    }
    Ok(())
}

struct Sample {
    at: Instant,
    processes: BTreeMap<Who, Process>,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    who: &'a Who,
    #[serde(flatten)]
    process: &'a Process,
    per_second: LinkTotals,
}

impl Sample {
    fn take() -> Result<Self> {
        Ok(Self { at: Instant::now(), processes: by_process(&ask::totals()?) })
    }

    fn rows(&self, before: &Self) -> Vec<Row<'_>> {
        let seconds = (self.at - before.at).as_secs_f64();
        let earlier = BTreeMap::from_iter(before.processes.iter().map(|(who, it)| (who.pid, &it.totals)));
        let row = |(who, process)| {
            let (who, process): (&Who, &Process) = (who, process);
            // One that is new has done everything since; of one that was silent, nothing is known.
            let then = earlier.get(&who.pid).and_then(|then| then.as_ref().or(process.totals.as_ref()));
            let rate = |count: fn(&LinkTotals) -> u64| {
                let sum = |totals: Option<&Totals>| {
                    totals.iter().flat_map(|it| it.links.values()).map(count).fold(0, u64::saturating_add)
                };
                (sum(process.totals.as_ref()).saturating_sub(sum(then)) as f64 / seconds).ceil() as u64
            };
            let per_second = LinkTotals {
                messages_sent: rate(|it| it.messages_sent),
                bytes_sent: rate(|it| it.bytes_sent),
                messages_received: rate(|it| it.messages_received),
                bytes_received: rate(|it| it.bytes_received),
            };
            Row { who, process, per_second }
        };
        self.processes.iter().map(row).collect()
    }
}

fn table(rows: &[Row<'_>]) -> String {
    if rows.is_empty() {
        return "This user has no endpoint open in this network namespace.".into();
    }
    let names = |keys: Vec<&str>| plain(&keys.join(","));
    let cells = |Row { who, process, per_second: rates }: &Row<'_>| {
        let rank = who.rank.map(|rank| rank.to_string()).unwrap_or_default();
        let mut row = vec![rank, plain(&who.host), who.pid.to_string(), plain(&process.program)];
        let Some(totals) = &process.totals else { return [row, vec!["no answer".into()]].concat() };
        row.extend([rates.messages_sent.to_string(), size(rates.bytes_sent)]);
        row.extend([rates.messages_received.to_string(), size(rates.bytes_received)]);
        row.extend([totals.peers, totals.posted, totals.unexpected, totals.sending].map(|it| it.to_string()));
        row.extend(
            [process.oldest_wait_s, process.idle_s].map(|it| if it > 0.0 { age(it) } else { "-".into() }),
        );
        row.push(names(totals.paths.keys().map(String::as_str).collect()));
        row
    };
    let headings = [
        "rank",
        "host",
        "pid",
        "program",
        "sent/s",
        "out/s",
        "received/s",
        "in/s",
        "peers",
        "posted",
        "unexpected",
        "sending",
        "waiting",
        "away",
        "paths",
    ];
    let figures = Vec::from_iter([0, 2].into_iter().chain(4..14));
    let mut table = output::table(&headings, &figures, rows.iter().map(cells));
    for Row { who, .. } in rows.iter().filter(|row| row.process.totals.is_none()) {
        table += &format!("\nProcess {} {}.", who.pid, ask::silence(who.pid));
    }
    table
}

fn pending(pid: u32, json: bool) -> Result<()> {
    let answers = ask::ask(&ask::endpoints_of(pid)?, Question::Pending);
    let silent = answers.iter().filter(|(_, answer)| answer.is_none()).count();
    let snapshots: Vec<Snapshot> = answers.into_iter().flat_map(|(_, answer)| answer).flatten().collect();
    ensure!(!snapshots.is_empty(), "process {pid} {}", ask::silence(pid));
    if json {
        return output::print(serde_json::json!({ "version": 1, "endpoints": snapshots }));
    }
    let Snapshot { who, program, .. } = snapshots.iter().max_by_key(|it| it.who.rank).expect("there is one");
    let title = plain(&format!("{who} ({program}, pid {pid})"));
    let rows = Vec::from_iter(snapshots.iter().flat_map(|it| &it.waits).map(pending_row));
    if rows.is_empty() {
        output::print(format_args!("{title} has nothing pending."))?;
    } else {
        let table =
            output::table(&["what", "peer", "link", "for", "count", "bytes", "age"], &[4, 5, 6], rows);
        output::print(format_args!("{title}\n{table}"))?;
    }
    if let more @ 1.. = snapshots.iter().map(|it| it.more).sum::<u64>() {
        output::print(format_args!("and {more} more rows"))?;
    }
    if silent > 0 {
        output::print(format_args!("{silent} of its endpoints did not answer."))?;
    }
    Ok(())
}

fn pending_row(wait: &Wait) -> Vec<String> {
    let link = wait.peer.as_ref().map_or("", |peer| &peer.link);
    let words =
        [wait.what.to_string(), wait.whom(), link.into(), wait.subject.to_string()].map(|it| plain(&it));
    [&words[..], &[wait.count.to_string(), size(wait.bytes), age(wait.age_s)]].concat()
}
