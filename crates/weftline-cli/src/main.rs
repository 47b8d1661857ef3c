//! The `weftline` command. Each subcommand is a module with a line in [`Command`].

mod ask;
mod bench;
mod diagnosis;
mod info;
mod manual;
mod metrics;
mod output;
mod parts;
mod rdma;
mod report;
#[cfg_attr(windows, path = "run/windows.rs")]
mod run;
mod selftest;
mod top;
mod trace;
mod why;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Messages and remote memory between processes, over the fastest link at hand.
#[derive(Parser)]
#[command(name = "weftline", version)]
enum Command {
    /// Show what this machine offers, why anything is absent, and every setting
    Info(info::Args),
    /// Measure latency, message rate and bandwidth between two processes, or collectives under a launcher
    Bench(bench::Args),
    /// Start an MPI or NCCL job on Weftline, as in `weftline run -- mpirun -n 4 ./app`
    Run(run::Args),
    /// Record where every message spends its time, as in `weftline trace -o app.pftrace -- ./app`
    Trace(trace::Args),
    /// Sum up a trace: what never ended, who waited for whom, and where the time and bytes went
    Report(report::Args),
    /// Ask every rank of a live job why it is stuck or slow
    Why(why::Args),
    /// Watch this user's processes on this host, or list what one of them waits for
    Top(top::Args),
    /// Give Prometheus the counters of this user's processes on this host
    Metrics(metrics::Args),
    /// Check this site's RDMA adapters or another link, on one host or between two
    Selftest(selftest::Args),
    /// Print the script that completes this command in a shell
    Completions {
        /// The shell that will read it
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a folder, for a package
    #[command(hide = true)]
    ManPages { folder: std::path::PathBuf },
}

fn main() -> ExitCode {
    /// Not more, since some programs visit every number below their limit.
    const DESCRIPTORS: u64 = 1 << 16;
    // For what it starts. That works under the old limit too.
    let _ = weftline_sys::limits::raise_descriptor_limit(DESCRIPTORS);
    let outcome = match Command::parse() {
        Command::Info(args) => info::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Why(args) => why::run(&args),
        Command::Metrics(args) => metrics::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Trace(args) => match trace::run(&args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Run(args) => match run::run(&args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Selftest(args) => selftest::run(&args),
        Command::Completions { shell } => manual::completions(shell),
        Command::ManPages { folder } => manual::pages(&folder),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::ReaderGone>() => ExitCode::SUCCESS,
        Err(error) => {
            let _ = io::Write::write_all(
                &mut io::stderr(),
                format!("weftline: {}\n", describe(&error)).as_bytes(),
            );
            ExitCode::FAILURE
        }
    }
}

/// The error and its causes, less those that an earlier message already quotes.
fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().map(ToString::to_string);
    causes
        .reduce(|text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
        .unwrap_or_default()
}
