//! Runs a loop under callgrind, and reads what its calling thread did.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const ALLOCATORS: [&str; 6] = ["malloc", "calloc", "realloc", "aligned_alloc", "memalign", "posix_memalign"];

/// What the calling thread did, over all the counted messages.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counts {
    pub messages: u64,
    pub instructions: u64,
    /// By name.
    pub system_calls: BTreeMap<String, u64>,
    pub allocations: u64,
    pub locked: u64,
}

impl Counts {
    /// Instructions for one message.
    pub fn each(&self) -> f64 {
        self.instructions as f64 / self.messages as f64
    }

    fn events(&self) -> u64 {
        self.system_calls.values().sum::<u64>() + self.allocations + self.locked
    }
}

/// The progress thread's period is scaled by this. Callgrind is some fifty times slower, and more so once 64 such
/// threads have taken over: a turn of all peers must then still fit a period, or they would never let go.
pub const SLOWDOWN: &str = "200";

/// What goes before a program to have it counted into its working folder.
///
/// Valgrind runs one thread at a time, so whenever a progress thread runs, the caller seems to have gone
/// away. Under the batch policy a thread that wakes does not displace the caller.
///
/// System calls come from the log, since `--collect-systime` charges some of one thread's to another.
pub const LAUNCHER: &str = "timeout 300 chrt --batch 0 valgrind -q --tool=callgrind --separate-threads=yes \
    --collect-bus=yes --compress-strings=no --dump-instr=yes --callgrind-out-file=counts \
    --zero-before=zero_counts --dump-before=stop_counting --trace-syscalls=yes --log-file=log";

/// Runs a command that has [`LAUNCHER`] before its program, and copies the profile to `keep`.
///
/// It gives the quietest of the loop's rounds. A caller that loses its core for a while is taken to
/// have gone away, which is no steady state; a cost that the library has by itself shows in every round.
pub fn count(command: &mut Command, keep: Option<&Path>) -> Result<Counts> {
    let scratch = tempfile::tempdir()?;
    let said = crate::shell::output(command.current_dir(&scratch))?;
    let messages = said.lines().last().and_then(|line| line.parse().ok());
    let messages = messages.context("the loop did not say how long it was")?;
    let log = fs::read(scratch.path().join("log"))?;
    let mut rounds = Vec::new();
    for (round, system_calls) in system_calls(&String::from_utf8_lossy(&log)).into_iter().enumerate() {
        // Dumps are numbered from 1, and so are threads.
        let file = scratch.path().join(format!("counts.{}-01", round + 1));
        let profile = fs::read_to_string(&file).context("there is no profile")?;
        rounds.push((Counts { system_calls, ..parse(&profile, messages)? }, file));
    }
    let quietest = rounds.into_iter().min_by_key(|(counts, _)| (counts.events(), counts.instructions));
    let (counts, profile) =
        quietest.context("valgrind's log does not show where counting started and stopped")?;
    if let Some(file) = keep {
        fs::copy(profile, file)?;
    }
    Ok(counts)
}

/// The first thread's calls between each pair of its writes to stdout.
fn system_calls(log: &str) -> Vec<BTreeMap<String, u64>> {
    let (mut rounds, mut counting) = (Vec::new(), None::<BTreeMap<String, u64>>);
    // Each looks like `SYSCALL[pid,thread](number) name ( arguments`, and need not start a line.
    for entry in log.split("SYSCALL[") {
        let Some((_, call)) = entry.split_once(",1](") else { continue };
        let mut words = call.split([' ', '(', ',']).filter(|word| !word.is_empty()).skip(1);
        let name = words.next().unwrap_or_default().trim_start_matches("sys_");
        match (name, words.next().unwrap_or_default(), &mut counting) {
            ("write", "1", Some(_)) => rounds.extend(counting.take()),
            ("write", "1", None) => counting = Some(BTreeMap::new()),
            // The end of a call that blocked.
            ("...", ..) => {}
            // Outside valgrind, the vDSO reads these clocks without the kernel.
            ("clock_gettime", "0" | "1" | "4" | "5" | "6" | "7", _) => {}
            (_, _, Some(calls)) => *calls.entry(name.to_owned()).or_default() += 1,
            _ => {}
        }
    }
    rounds
}

fn parse(profile: &str, messages: u64) -> Result<Counts> {
    let field = |name: &str| {
        let line = profile.lines().find_map(|line| line.strip_prefix(name));
        line.map(str::split_whitespace).with_context(|| format!("the profile has no {name:?} line"))
    };
    let total = |event: &str| -> Result<u64> {
        let column = field("events:")?.position(|name| name == event);
        let column = column.with_context(|| format!("callgrind did not count {event}"))?;
        // Zeros at the end of a line are left out.
        Ok(field("totals:")?.nth(column).map_or(Ok(0), str::parse)?)
    };
    let (mut allocations, mut callee) = (0, "");
    let of_device = count_within(profile, "device_")?;
    for line in profile.lines() {
        if let Some(name) = line.strip_prefix("cfn=") {
            // A symbol's version, or the depth of a recursion, may follow.
            callee = name.split(['@', '\'']).next().unwrap_or(name);
        } else if let Some(call) = line.strip_prefix("calls=")
            && ALLOCATORS.contains(&callee)
        {
            allocations += call.split(' ').next().unwrap_or(call).parse::<u64>()?;
        }
    }
    let instructions = total("Ir")? - of_device;
    ensure!(instructions > messages, "callgrind counted next to nothing");
    Ok(Counts { messages, instructions, allocations, locked: total("Ge")?, ..Counts::default() })
}

/// The instructions of the functions whose names start so, but for their calls.
fn count_within(profile: &str, start: &str) -> Result<u64> {
    let (mut count, mut is_within, mut lines) = (0, false, profile.lines());
    while let Some(line) = lines.next() {
        if let Some(name) = line.strip_prefix("fn=") {
            is_within = name.starts_with(start);
        } else if line.starts_with("calls=") {
            lines.next();
        } else if is_within && !line.starts_with(char::is_alphabetic) {
            // After the address and the line.
            count += line.split(' ').nth(2).map_or(Ok(0), str::parse)?;
        }
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profile_gives_each_count() {
        let profile = "events: Ir Ge\nfn=main\ncfn=malloc\ncalls=3 0x10 0\n0x1 0 90\ncfn=free\ncalls=3 0x20 0\n\
                       cfn=realloc@@GLIBC_2.2.5\ncalls=2 0x30 0\ntotals: 900 7\n";
        let counts =
            Counts { messages: 2, instructions: 900, allocations: 5, locked: 7, ..Counts::default() };
        assert_eq!(parse(profile, 2).unwrap(), counts);
        assert_eq!(parse(&profile.replace("900 7", "900"), 2).unwrap().locked, 0);
        assert!(parse(&profile.replace(" Ge", ""), 2).is_err());
        let device = "fn=device_poll\n0x5 1 30\n+2 * 10\ncalls=1 0x9 0\n+1 * 500\nfn=main";
        assert_eq!(parse(&profile.replace("fn=main", device), 2).unwrap().instructions, 860);
    }

    #[test]
    fn only_the_callers_system_calls_between_the_marks_count() {
        let log = "SYSCALL[7,1](39) sys_getpid ()[sync] --> Success(0x7)
                   SYSCALL[7,1](1) sys_write ( 1, 0x4a, 9 ) --> [async] ...
                   SYSCALL[7,1](1) ... [async] --> Success(0x9)
                   SYSCALL[7,1](39) sys_getpid ()[sync] --> Success(0x7)
                   SYSCALL[7,11](202) sys_futex ( 0x4b, 137 ) --> [async] ...
                   SYSCALL[7,1](228) sys_clock_gettime( 1, 0x1f )[sync] --> Success(0x0)
                   SYSCALL[7,1](228) sys_clock_gettime( 2, 0x1f )[sync] --> Success(0x0)
                   SYSCALL[7,1](1) sys_write ( 1, 0x4a, 6 ) --> [async] ...
                   SYSCALL[7,1](231) exit_group( 0 )";
        let expected = [("clock_gettime".into(), 1), ("getpid".into(), 1)];
        assert_eq!(system_calls(log), [expected.into()]);
        assert!(system_calls(&log.replace("( 1, 0x4a, 6", "( 2, 0x4a, 6")).is_empty());
    }
}
