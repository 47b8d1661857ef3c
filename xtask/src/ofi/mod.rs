//! `cargo xtask ofi`: the ofi link beside a bare program on the same provider of libfabric's, on loopback.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use weftline_testkit::Network;

use crate::shell;

const MOST_LATENCY: f64 = 1.2;
const LEAST_BANDWIDTH: f64 = 0.9;

#[derive(clap::Args)]
pub struct Args {
    /// The providers to measure
    #[arg(default_values = ["tcp", "udp;ofi_rxd"])]
    providers: Vec<String>,
    /// The folder with the libfabric.so.1 that both use [default: the system's]
    #[arg(long, value_name = "FOLDER")]
    libfabric: Option<PathBuf>,
    /// How many times each is run, in turns
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    /// The Cargo profile that Weftline is built with
    #[arg(long, default_value = "release", value_parser = ["quick", "release"])]
    profile: String,
}

pub fn run(args: &Args) -> Result<()> {
    shell::run(shell::cargo().args(["build", "--profile", &args.profile]))?;
    let folder = shell::target_folder()?.join(&args.profile);
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-Wall", "-Werror", "-o"]).arg(folder.join("bare_ofi"));
    shell::run(cc.arg(shell::root().join("xtask/src/ofi/bare.c")).arg("-lfabric"))?;
    let host = Network::new().host();
    for provider in &args.providers {
        let command = |program: &str| {
            let mut command = host.command(folder.join(program));
            command
                .env("LD_LIBRARY_PATH", args.libfabric.clone().unwrap_or_default())
                .env("WEFTLINE_LIBFABRIC_PROVIDER", provider);
            command
        };
        let ours = |test: &str, size: &str| -> Result<f64> {
            let words =
                ["bench", test, "--link", "ofi", "--size", size, "--time", "400ms", "--no-p99", "--json"];
            let text = shell::output(command("weftline").args(words))?;
            let figure = text
                .split_once("\"value\":")
                .and_then(|(_, rest)| rest.split([',', '}', '\n']).next()?.trim().parse().ok());
            figure.with_context(|| format!("weftline bench printed {text}"))
        };
        let mut rounds = Vec::new();
        for _ in 0..args.rounds {
            let bare = shell::output(command("bare_ofi").args([provider, "0", "1"]))?;
            let bare = bare.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
            let (latency, bandwidth) = (ours("latency", "8")?, ours("bandwidth", "1m")?);
            let safely = bare.get(2).map_or(f64::NAN, |safely| safely / bare[1]);
            rounds.push([latency, latency / bare[0], bandwidth, bandwidth / bare[1], safely]);
        }
        let [latency, slower, bandwidth, faster, safely] = std::array::from_fn(|column| {
            rounds.sort_by(|one, other| one[column].total_cmp(&other[column]));
            rounds[rounds.len() / 2][column]
        });
        let verdict = |is_met| if is_met { "met" } else { "missed" };
        println!(
            "{provider}: 8 B in {latency:.0} ns, {slower:.2}x bare ({})",
            verdict(slower <= MOST_LATENCY)
        );
        println!(
            "{provider}: 1 MiB at {bandwidth:.0} MB/s, {faster:.2}x bare ({})",
            verdict(faster >= LEAST_BANDWIDTH)
        );
        if !safely.is_nan() {
            println!(
                "{provider}: this library's reads crash when a connection ends; without them the bare program is at \
                 {safely:.2}x ({}), and we are at {:.2}x that",
                verdict(safely >= LEAST_BANDWIDTH),
                faster / safely
            );
        }
    }
    Ok(())
}
