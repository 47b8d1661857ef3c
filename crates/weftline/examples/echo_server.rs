//! A server on a `host:port` echoes its clients' messages, and waits for none of them in particular.

use weftline::{Endpoint, Event, Filter, Result};

const KEY: Option<&[u8]> = Some(b"with None, both sides read the user's key file");
const CLIENTS: usize = 3;
const MAX_LEN: usize = 1 << 20;

fn client(server_at: std::net::SocketAddr, number: usize) -> Result<()> {
    let mut endpoint = Endpoint::open()?;
    let server = endpoint.connect(server_at, KEY)?;
    let message = vec![number as u8; 100_000 * number];
    endpoint.send(server, 7, &message)?;
    assert!(endpoint.recv_vec(Filter::tag(7).peer(server), MAX_LEN)?.1 == message);
    endpoint.close()
}

fn main() -> Result<()> {
    let mut server = Endpoint::open()?;
    let listener = server.listen("127.0.0.1:0", KEY)?;
    let at = listener.local_addr();
    let clients: Vec<_> = (0..CLIENTS).map(|number| std::thread::spawn(move || client(at, number))).collect();

    // A started operation owns its buffer, and hands it back when it finishes.
    let mut receive = server.start_recv_vec(Filter::ANY, MAX_LEN);
    let mut echoed = 0;
    while echoed < CLIENTS {
        let finished = server.wait_any()?;
        if finished.operation == receive {
            receive = server.start_recv_vec(Filter::ANY, MAX_LEN);
        }
        match finished.result {
            Ok(Some(message)) => {
                println!("{} bytes from {:?}", message.len, message.peer);
                server.start_send(message.peer, message.tag, finished.buffer);
            }
            Ok(None) => echoed += 1,
            Err(error) => return Err(error),
        }
    }

    clients.into_iter().try_for_each(|client| client.join().expect("a client panicked"))?;
    while let Some(Event::Gone { peer, reason, .. }) = server.next_event() {
        println!("{peer:?} has gone: {reason}");
    }
    Ok(())
}
