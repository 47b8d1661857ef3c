//! The network namespace that `--netns` puts the second process in.

use std::net::{IpAddr, TcpListener, TcpStream};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Moves this thread, and the threads that it starts, into the namespace.
pub fn enter(namespace: &Path) -> Result<()> {
    weftline_sys::net::enter_namespace(namespace)
        .with_context(|| format!("cannot enter the network namespace {}", namespace.display()))
}

/// The two ends of a connection, the second of which is in the namespace.
pub fn connection(namespace: &Path) -> Result<[TcpStream; 2]> {
    let listen = || {
        enter(namespace)?;
        Ok(TcpListener::bind((outward_address()?, 0))?)
    };
    let listener: Result<_> = thread::scope(|scope| scope.spawn(listen).join().expect("it does not panic"));
    let listener = listener?;
    Ok([TcpStream::connect_timeout(&listener.local_addr()?, CONNECT_TIMEOUT)?, listener.accept()?.0])
}

fn outward_address() -> Result<IpAddr> {
    let interfaces = weftline_probe::interfaces()?.into_iter().filter(|one| one.up && !one.loopback);
    let mut addresses = interfaces.flat_map(|one| one.addresses).map(|(address, _)| address);
    addresses.find(IpAddr::is_ipv4).context("the namespace has no IPv4 address but loopback")
}
