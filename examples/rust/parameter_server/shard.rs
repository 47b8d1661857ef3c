//! A server that keeps one part of the parameters, and takes a step once every live worker has pushed.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use weftline::rpc::{Request, Server};
use weftline::{Event, Peer, SharedEndpoint, Wait};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::{SHARDS, WORKERS, model};

pub const PORT: u16 = 1;
const THREADS: usize = 2;

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u32)]
pub enum Verb {
    /// Says which worker the caller is.
    Join,
    /// The body is this worker's gradient for the step.
    Push,
    /// The reply comes once that many steps have been taken. Its body is the parameters, and its
    /// header a [`Tally`].
    Pull,
    Stop,
}

/// The header of every request.
#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Order {
    pub verb: Verb,
    pub worker: u32,
    pub step: u32,
}

/// How many steps each worker has taken part in.
pub type Tally = [u32; WORKERS];

#[derive(Default)]
struct Worker {
    peer: Option<Peer>,
    gone: bool,
    gradient: Option<Vec<f32>>,
}

struct Shard {
    index: usize,
    step: u32,
    parameters: Vec<f32>,
    workers: [Worker; WORKERS],
    tally: Tally,
    /// The pulls that wait, each for this step.
    pulls: Vec<(u32, Request)>,
}

impl Shard {
    fn advance(&mut self) {
        let gradients = Vec::from_iter(self.workers.iter().filter_map(|worker| worker.gradient.as_deref()));
        if !gradients.is_empty() && self.workers.iter().all(|worker| worker.gone || worker.gradient.is_some())
        {
            model::descend(&mut self.parameters, &gradients);
            self.step += 1;
            for (worker, steps) in self.workers.iter_mut().zip(&mut self.tally) {
                *steps += u32::from(worker.gradient.take().is_some());
            }
        }
        // Every reply is sent from the one copy.
        let mut copy: Option<Arc<[u8]>> = None;
        for (_, pull) in self.pulls.extract_if(.., |(step, _)| *step <= self.step) {
            let copy = copy.get_or_insert_with(|| self.parameters.as_bytes().into());
            pull.reply_with(self.tally.as_bytes(), copy.clone()).detach();
        }
    }

    fn lose(&mut self, peer: Peer, orderly: bool, reason: &str) {
        if let Some(worker) = self.workers.iter().position(|worker| worker.peer == Some(peer)) {
            if !orderly {
                eprintln!("shard {}: lost worker {worker} at step {}: {reason}", self.index, self.step);
            }
            self.workers[worker].gone = true;
            self.advance();
        }
    }
}

fn handle(shard: &Mutex<Shard>, server: &Server, mut request: Request) -> Result<()> {
    let Some(Order { verb, worker, step }) =
        Order::try_read_from_bytes(request.header()).ok().filter(|order| (order.worker as usize) < WORKERS)
    else {
        return Ok(request.fail("the header is not an order")?);
    };
    let lock = || shard.lock().expect("no handler panics");
    match verb {
        Verb::Join => lock().workers[worker as usize].peer = Some(request.peer()),
        Verb::Push => {
            let mut gradient = vec![0f32; lock().parameters.len()];
            // Straight from the worker's buffer, with the shard free for others meanwhile.
            let len = request.read_body(gradient.as_mut_bytes())?;
            let mut shard = lock();
            ensure!((len, step) == (gradient.as_bytes().len(), shard.step), "a push is short or late");
            shard.workers[worker as usize].gradient = Some(gradient);
            shard.advance();
        }
        Verb::Pull => {
            let mut shard = lock();
            shard.pulls.push((step, request));
            shard.advance();
            return Ok(());
        }
        Verb::Stop => server.close(),
    }
    Ok(request.reply(&[])?)
}

pub fn run(index: usize) -> Result<()> {
    let endpoint = SharedEndpoint::open()?;
    let server = Server::new(&endpoint, PORT)?;
    println!("{}", endpoint.address());
    let parameters = model::initial()[model::part(index, SHARDS)].to_vec();
    let (workers, tally, pulls) = Default::default();
    let shard = Mutex::new(Shard { index, step: 0, parameters, workers, tally, pulls });
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while let Ok(event) = endpoint.event().wait() {
                if let Event::Gone { peer, orderly, reason, .. } = event {
                    shard.lock().expect("no handler panics").lose(peer, orderly, &reason);
                }
            }
        });
        server.serve(THREADS, |request| {
            if let Err(error) = handle(&shard, &server, request) {
                eprintln!("shard {index}: {error}");
            }
        });
        Ok(endpoint.close()?)
    })
}

/// Reads the header of a pull's reply.
pub fn tally(header: &[u8]) -> Result<Tally> {
    Tally::read_from_bytes(header).map_err(|_| anyhow::anyhow!("the header is not a tally"))
}
