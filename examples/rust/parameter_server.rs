//! Trains a small network with sharded parameter servers and several workers, each a process.
//!
//! One worker is killed halfway, and the rest go on. The result must equal, bit for bit, that of one
//! process which trains on the same batches.
//!
//! `cargo run -p weftline-examples --example parameter_server`

#[path = "parameter_server/model.rs"]
mod model;
#[path = "parameter_server/shard.rs"]
mod shard;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shard::{Order, Tally, Verb};
use weftline::rpc::{Client, Message};
use weftline::{SharedEndpoint, Wait};
use zerocopy::IntoBytes;

const SHARDS: usize = 2;
const WORKERS: usize = 3;
const STEPS: u32 = 100;
const VICTIM: usize = 1;

fn main() -> Result<()> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, index] if role == "shard" => shard::run(index.parse()?),
        [role, index] if role == "worker" => work(index.parse()?),
        _ => launch(),
    }
}

/// One process's way to every shard.
struct Shards {
    clients: Vec<Client>,
    worker: u32,
}

impl Shards {
    fn connect(addresses: &str, worker: usize) -> Result<Self> {
        let endpoint = SharedEndpoint::open()?;
        let client = |address: &str| {
            let client = Client::new(&endpoint, endpoint.peer(&address.parse()?), shard::PORT);
            Ok(client.with_timeout(Some(Duration::from_secs(60))))
        };
        Ok(Self {
            clients: addresses.split_whitespace().map(client).collect::<Result<_>>()?,
            worker: worker as u32,
        })
    }

    /// Calls every shard at once, each with its part of `values`, if there are any.
    fn call(&self, verb: Verb, step: u32, values: Option<&[f32]>) -> Result<Vec<Message>> {
        let order = Order { verb, worker: self.worker, step };
        let body =
            |shard| values.map_or(&[][..], |values| values[model::part(shard, SHARDS)].as_bytes()).to_vec();
        let start = |(shard, client): (usize, &Client)| client.start_call(order.as_bytes(), body(shard));
        let calls = Vec::from_iter(self.clients.iter().enumerate().map(start));
        calls.into_iter().map(|call| Ok(call.wait()?)).collect()
    }

    /// The parameters after `step` steps, and each shard's tally.
    fn pull(&self, step: u32) -> Result<(Vec<f32>, Vec<Tally>)> {
        let (mut parameters, mut tallies) = (vec![0f32; model::PARAMETERS], Vec::new());
        for (index, mut reply) in self.call(Verb::Pull, step, None)?.into_iter().enumerate() {
            reply.read_body(parameters[model::part(index, SHARDS)].as_mut_bytes())?;
            tallies.push(shard::tally(reply.header())?);
        }
        Ok((parameters, tallies))
    }
}

fn gradient(parameters: &[f32], step: u32, worker: usize) -> Vec<f32> {
    model::evaluate(parameters, u64::from(step) * WORKERS as u64 + worker as u64).1
}

fn work(worker: usize) -> Result<()> {
    let mut lines = std::io::stdin().lines();
    let shards = Shards::connect(&lines.next().context("no addresses came")??, worker)?;
    shards.call(Verb::Join, 0, None)?;
    for step in 0..STEPS {
        let (parameters, _) = shards.pull(step)?;
        if (worker, step) == (VICTIM, STEPS / 2) {
            // It holds still, so that it is sure to be killed in the middle of the run.
            println!("halfway");
            lines.next();
        }
        shards.call(Verb::Push, step, Some(&gradient(&parameters, step, worker)))?;
    }
    Ok(())
}

/// The same training in one process. A worker's gradients count for as long as they did at each shard.
fn train_alone(tallies: &[Tally]) -> Vec<f32> {
    let mut parameters = model::initial();
    for step in 0..STEPS {
        let gradients = Vec::from_iter((0..WORKERS).map(|worker| gradient(&parameters, step, worker)));
        for (shard, tally) in tallies.iter().enumerate() {
            let part = model::part(shard, SHARDS);
            let counted = gradients.iter().zip(tally).filter(|&(_, &steps)| step < steps);
            let counted = Vec::from_iter(counted.map(|(gradient, _)| &gradient[part.clone()]));
            model::descend(&mut parameters[part], &counted);
        }
    }
    parameters
}

/// This program again, in a role. It is killed when dropped.
struct Process(Child);

impl Process {
    fn start(role: &str, index: usize) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([role, &index.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(Self(command.spawn()?))
    }

    fn first_line(&mut self) -> Result<String> {
        let line = self.0.stdout.take().and_then(|output| BufReader::new(output).lines().next());
        Ok(line.context("a process ended early")??)
    }

    fn finish(mut self) -> Result<()> {
        let status = self.0.wait()?;
        ensure!(status.success(), "a process failed ({status})");
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn launch() -> Result<()> {
    let start = |role, count| (0..count).map(|index| Process::start(role, index)).collect::<Result<Vec<_>>>();
    let (mut servers, mut workers) = (start("shard", SHARDS)?, start("worker", WORKERS)?);
    // An address holds a secret, so it goes through a pipe and not a command line.
    let addresses = servers.iter_mut().map(Process::first_line).collect::<Result<Vec<_>>>()?.join(" ");
    for Process(worker) in &mut workers {
        writeln!(worker.stdin.as_mut().context("it has a pipe")?, "{addresses}")?;
    }

    workers[VICTIM].first_line()?;
    drop(workers.remove(VICTIM));
    workers.into_iter().try_for_each(Process::finish)?;
    let shards = Shards::connect(&addresses, 0)?;
    let (trained, tallies) = shards.pull(STEPS)?;
    shards.call(Verb::Stop, 0, None)?;
    servers.into_iter().try_for_each(Process::finish)?;

    let (before, after) = (model::test_loss(&model::initial()), model::test_loss(&trained));
    println!("Steps by each worker: {:?}. The loss fell from {before:.3} to {after:.3}.", tallies[0]);
    ensure!(tallies.iter().all(|tally| tally[VICTIM] == STEPS / 2), "the killed worker took other steps");
    ensure!(after < before / 4.0, "the network did not learn");
    ensure!(trained == train_alone(&tallies), "the result differs from that of one process");
    println!("All {} parameters equal those of one process.", trained.len());
    Ok(())
}
