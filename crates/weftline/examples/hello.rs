//! Two processes trade a message. The first starts the second, and hands it its address.

use std::process::Command;

use weftline::{Endpoint, Filter};

const GREETING: u64 = 1;
const REPLY: u64 = 2;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut endpoint = Endpoint::open()?;

    if let Ok(address) = std::env::var("PARENT_ADDRESS") {
        let parent = endpoint.peer(&address.parse()?);
        endpoint.send(parent, GREETING, b"hello")?;
        let (_, reply) = endpoint.recv_vec(Filter::tag(REPLY).peer(parent), 1024)?;
        assert_eq!(reply, b"hello yourself");
        return Ok(());
    }

    // An address holds a secret, so it stays off the command line, which other users can read.
    let mut child = Command::new(std::env::current_exe()?)
        .env("PARENT_ADDRESS", endpoint.address().to_string())
        .spawn()?;
    let (envelope, greeting) = endpoint.recv_vec(GREETING, 1024)?;
    let link = endpoint.paths(envelope.peer)[0].link;
    println!("{:?} came by {link}", String::from_utf8_lossy(&greeting));
    endpoint.send(envelope.peer, REPLY, b"hello yourself")?;
    assert!(child.wait()?.success());
    Ok(())
}
