//! Collectives among the ranks of a job that a launcher has started, in the columns of nccl-tests.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use weftline::config::Bytes;
use weftline::group::{Collective, Group, Kind, Reduction};
use weftline::{Config, SharedEndpoint};

use super::args::{Args, name_of};
use super::report::number;
use crate::output;

const SIZES: [usize; 6] = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20];
const BATCHES: u32 = 8;

#[derive(Serialize)]
struct Row {
    test: String,
    ranks: usize,
    /// The bytes of a rank's longer side.
    size: usize,
    time_us: f64,
    /// The size over the time, and what each rank's link must carry for that, in GB/s.
    algbw: f64,
    busbw: f64,
}

/// Whole numbers, so that every order of adding gives the same.
fn value(rank: usize, at: usize) -> f32 {
    (at % 251 + rank % 64) as f32
}

/// One rank's buffers, of `f32`. A side that has a block for each rank is `size` bytes, or a little less.
struct Trial<'a> {
    group: &'a Group,
    kind: Kind,
    block: usize,
    input: Vec<f32>,
    output: Vec<f32>,
    root: usize,
}

impl<'a> Trial<'a> {
    fn new(group: &'a Group, kind: Kind, size: usize) -> Self {
        let [given, taken] = match kind {
            Kind::Barrier => [0, 0],
            Kind::Broadcast | Kind::Reduce | Kind::AllReduce => [1, 1],
            Kind::Gather | Kind::AllGather => [1, group.size()],
            Kind::Scatter | Kind::ReduceScatter => [group.size(), 1],
            Kind::AllToAll => [group.size(); 2],
        };
        let block = (size / 4 / given.max(taken).max(1)).max(1);
        let input = (0..given * block).map(|at| value(group.rank(), at)).collect();
        Self { group, kind, block, input, output: vec![-1.0; taken * block], root: 0 }
    }

    /// The seconds that the slowest rank takes. The root goes round.
    fn time(&mut self, times: u32) -> Result<f64> {
        self.group.barrier()?;
        let start = Instant::now();
        for _ in 0..times {
            self.root = (self.root + 1) % self.group.size();
            self.group.run(
                Collective::new(self.kind, self.root, Reduction::Sum),
                &self.input,
                &mut self.output,
            )?;
        }
        let mut took = [start.elapsed().as_secs_f64()];
        self.group.all_reduce(&mut took, Reduction::Max)?;
        Ok(took[0])
    }

    fn check(&mut self) -> Result<()> {
        self.output.fill(-1.0);
        self.time(1)?;
        let (rank, block) = (self.group.rank(), self.block);
        let sum = |at| (0..self.group.size()).map(|from| value(from, at)).sum();
        let expected = |at: usize| match self.kind {
            Kind::Reduce | Kind::Gather if rank != self.root => -1.0,
            Kind::Barrier | Kind::Broadcast => value(self.root, at),
            Kind::Reduce | Kind::AllReduce => sum(at),
            Kind::Gather | Kind::AllGather => value(at / block, at % block),
            Kind::Scatter => value(self.root, rank * block + at),
            Kind::ReduceScatter => sum(rank * block + at),
            Kind::AllToAll => value(at / block, rank * block + at % block),
        };
        let wrong = self.output.iter().enumerate().position(|(at, &found)| found != expected(at));
        ensure!(
            wrong.is_none(),
            "{} gave rank {rank} a wrong element {}",
            name_of(self.kind),
            wrong.unwrap_or(0)
        );
        Ok(())
    }

    fn measure(mut self, time: Duration) -> Result<Row> {
        self.check()?;
        let (budget, mut times) = (time.as_secs_f64(), 1);
        while self.time(times)? < budget / f64::from(2 * BATCHES) {
            times *= 2;
        }
        let mut samples = Vec::new();
        while samples.len() < 3 || samples.iter().sum::<f64>() < budget {
            samples.push(self.time(times)?);
        }
        self.check()?;
        samples.sort_by(f64::total_cmp);
        let (seconds, ranks) = (samples[samples.len() / 2] / f64::from(times), self.group.size());
        let (size, others) = (4 * self.input.len().max(self.output.len()), 1.0 - 1.0 / ranks as f64);
        let share = match self.kind {
            Kind::AllReduce => 2.0 * others,
            Kind::Broadcast | Kind::Reduce => 1.0,
            _ => others,
        };
        let algbw = size as f64 / seconds / 1e9;
        Ok(Row { test: name_of(self.kind), ranks, size, time_us: 1e6 * seconds, algbw, busbw: share * algbw })
    }
}

pub fn run(args: &Args, kinds: &[Kind], config: Config) -> Result<()> {
    let group = Group::join(&SharedEndpoint::with_config(config)?)?;
    let example = format!("mpirun -n 4 weftline bench {}", name_of(kinds[0]));
    ensure!(
        group.size() > 1,
        "a collective needs several ranks: start it under a launcher, as in `{example}`"
    );
    let mut rows = Vec::new();
    for &kind in kinds {
        let sizes = if args.size.is_empty() { &SIZES } else { &args.size[..] };
        for &size in &sizes[..if kind == Kind::Barrier { 1 } else { sizes.len() }] {
            rows.push(Trial::new(&group, kind, size).measure(args.time)?);
        }
    }
    // Rank 0 reports only what every rank has found right.
    group.barrier()?;
    let cells = |row: &Row| {
        let names = [row.test.clone(), row.ranks.to_string(), Bytes(row.size).to_string()];
        names.into_iter().chain([row.time_us, row.algbw, row.busbw].map(number)).collect()
    };
    let headings = ["test", "ranks", "size", "time (us)", "algbw (GB/s)", "busbw (GB/s)"];
    match (group.rank(), args.json) {
        (0, true) => output::print_json(&rows),
        (0, false) => output::print(output::table(&headings, &[1, 2, 3, 4, 5], rows.iter().map(cells))),
        _ => Ok(()),
    }
}
