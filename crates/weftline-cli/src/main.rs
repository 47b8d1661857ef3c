//! The `weftline` command. Each subcommand is a module with a line in [`Command`].

mod bench;
mod info;
mod output;
mod parts;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Messages and remote memory between processes, over the fastest link at hand.
#[derive(Parser)]
#[command(name = "weftline", version)]
enum Command {
    /// Show what this machine offers, why anything is absent, and every setting
    Info(info::Args),
    /// Measure latency, message rate and bandwidth between two processes
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Info(args) => info::run(&args),
        Command::Bench(args) => bench::run(&args),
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
