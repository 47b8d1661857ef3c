//! `weftline metrics`: the counters of this user's processes on this host, for Prometheus.

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tiny_http::{Header, Request, Response, Server};

use crate::{ask, output};

const CONTENT_TYPE: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8";

#[derive(clap::Args)]
pub struct Args {
    /// Replace this file, as node_exporter's textfile collector wants [default: print]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Do so again and again, this often
    #[arg(short, long, value_name = "TIME", requires = "output", value_parser = crate::bench::time)]
    interval: Option<Duration>,
    /// Serve /metrics on this port of 127.0.0.1. With 0 the system chooses one
    #[arg(short, long, conflicts_with = "output")]
    port: Option<u16>,
}

fn text() -> Result<String> {
    Ok(weftline::status::metrics::encode(&ask::totals()?))
}

pub fn run(args: &Args) -> Result<()> {
    match (args.port, &args.output) {
        (Some(port), _) => serve(port),
        (None, Some(file)) => loop {
            replace(file, &text()?).with_context(|| format!("cannot write {}", file.display()))?;
            let Some(interval) = args.interval else { return Ok(()) };
            std::thread::sleep(interval);
        },
        (None, None) => output::print(text()?.trim_end()),
    }
}

/// A reader sees the old text or the new, and never a part.
fn replace(path: &Path, text: &str) -> Result<()> {
    let path = std::path::absolute(path)?;
    anyhow::ensure!(path.metadata().map_or(true, |it| it.is_file()), "it is not a plain file");
    // Made as any file is, since the collector runs as another user.
    let create = |name: &Path| std::fs::File::create_new(name);
    let mut file = tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), create)?;
    file.write_all(text.as_bytes())?;
    Ok(file.persist(path).map(drop)?)
}

fn serve(port: u16) -> Result<()> {
    let server = Server::http((Ipv4Addr::LOCALHOST, port))
        .map_err(|error| anyhow!("cannot listen on port {port} of 127.0.0.1: {error}"))?;
    output::print(format_args!("http://{}/metrics", server.server_addr()))?;
    loop {
        let request = server.recv().context("cannot take a request")?;
        let (status, body) = answer(&request);
        let header: Header = CONTENT_TYPE.parse().expect("it is a header");
        // A scraper that has left will come again.
        let _ = request.respond(Response::from_string(body).with_status_code(status).with_header(header));
    }
}

fn answer(request: &Request) -> (u16, String) {
    if request.url().split('?').next() != Some("/metrics") {
        return (404, "The metrics are at /metrics.\n".into());
    }
    text().map_or_else(|error| (500, format!("{error:#}\n")), |text| (200, text))
}
