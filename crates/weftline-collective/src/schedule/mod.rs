//! Choosing a way for each collective, by its size and its group's hosts.
//!
//! A rank starts all of a batch's sends and receives before it waits for any, and every rank has the same batches. So
//! no plan needs a message to be buffered.

mod blocks;
mod doubling;
mod rooted;

use crate::block::Block;
use crate::call::{Datatype, Job, Kind, Reduction};
use crate::plan::{Action, Local, Plan};
use crate::reduce::Combine;
use crate::topology::Topology;

/// So many peers are traded with at once.
const BATCH: usize = 4;

/// Where the ways change, in bytes. Each is a multiple of 64.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The most that goes whole to each partner.
    pub short: usize,
    /// The step of a pipeline.
    pub piece: usize,
}

impl Sizes {
    /// What measures best (`weftline bench all-reduce`).
    pub fn of(topology: &Topology) -> Self {
        match (topology.is_on_one_host(), topology.size()) {
            (true, 2) => Self { short: 8 << 10, piece: 64 << 10 },
            (true, _) => Self { short: 8 << 10, piece: 256 << 10 },
            (false, _) => Self { short: 32 << 10, piece: 512 << 10 },
        }
    }
}

/// A plan that is being written.
struct Writer<'a> {
    plan: &'a mut Plan,
    topology: &'a Topology,
    sizes: Sizes,
    datatype: Datatype,
    reduction: Reduction,
}

/// A result that is being gathered from a known number of operands.
struct Total {
    count: usize,
    value: Block,
    /// How many more there are, and where the result waits for them.
    left: usize,
    partial: Block,
    /// Where it goes at last, and whether it then has every rank's.
    to: Block,
    is_final: bool,
}

impl Plan {
    /// As [`Plan::write`], with the same topology and sizes each time. A program's loop repeats its jobs, so the steps of
    /// the last few are kept.
    #[inline]
    pub fn turn_to(&mut self, topology: &Topology, sizes: Sizes, job: &Job) {
        if !self.recall(job) {
            self.write(topology, sizes, job);
            self.remember(job);
        }
    }

    /// Replaces the steps with those of a job that has been [measured](Job::measure).
    pub fn write(&mut self, topology: &Topology, sizes: Sizes, job: &Job) {
        let (datatype, reduction) = (job.call.datatype, job.call.reduction);
        self.rewrite(|plan| Writer { plan, topology, sizes, datatype, reduction }.write(job));
    }
}

impl Writer<'_> {
    fn write(&mut self, Job { call, inputs, outputs }: &Job) {
        let (root, rank) = (call.root as usize, self.topology.rank());
        let (input, output) = (inputs.first().copied(), outputs.first().copied());
        if self.topology.size() == 1 {
            return input.zip(output).into_iter().for_each(|(from, to)| self.plan.copy(from, to));
        }
        let is_short =
            |blocks: &[Block]| blocks.iter().map(|block| block.len).sum::<usize>() <= self.sizes.short;
        let doubles = |blocks| is_short(blocks) && !self.topology.has_one_round();
        match call.kind {
            Kind::Barrier => self.barrier(),
            Kind::Broadcast => self.broadcast(root, input, outputs[0]),
            Kind::Gather => self.gather(root, inputs[0], outputs),
            Kind::Scatter => self.scatter(root, inputs, outputs[0]),
            Kind::AllToAll => self.all_to_all(inputs, outputs),
            Kind::AllReduce | Kind::Reduce if is_short(inputs) => {
                let output = output.unwrap_or_else(|| self.plan.room(inputs[0].len));
                self.double(inputs[0], output);
            }
            Kind::AllReduce => self.reduce_in_pieces(inputs[0], output, None),
            Kind::Reduce => self.reduce_in_pieces(inputs[0], output, Some(root)),
            Kind::ReduceScatter if doubles(inputs) => {
                let all = self.plan.room(inputs.iter().map(|block| block.len).sum());
                places(all, inputs).for_each(|(place, block)| self.plan.copy(block, place));
                self.double(all, all);
                places(all, inputs).skip(rank).take(1).for_each(|(own, _)| self.plan.copy(own, outputs[0]));
            }
            Kind::ReduceScatter => self.reduce_scatter(inputs, outputs[0]),
            Kind::AllGather if doubles(outputs) => {
                // Each rank gives zeros but for its own block.
                (self.datatype, self.reduction) = (Datatype::U8, Reduction::Or);
                let all = self.plan.room(outputs.iter().map(|block| block.len).sum());
                self.plan.push(Action::Local(Local::Clear(all)));
                places(all, outputs).skip(rank).take(1).for_each(|(own, _)| self.plan.copy(inputs[0], own));
                self.double(all, all);
                places(all, outputs).for_each(|(place, block)| self.plan.copy(place, block));
            }
            Kind::AllGather => self.all_gather(inputs[0], |rank| outputs[rank]),
        }
    }

    /// The bytes of a partial result, for an operand of this length.
    fn widened(&self, len: usize) -> usize {
        if self.datatype.is_half() { 2 * len } else { len }
    }

    fn count_of(&self, len: usize) -> usize {
        len >> self.datatype.size().trailing_zeros()
    }

    fn combine(&mut self, count: usize, (left, right): (Block, Option<Block>), to: Block, is_final: bool) {
        let divides = is_final && self.reduction == Reduction::Average;
        let divisor = if divides { self.topology.size() as u32 } else { 1 };
        self.plan.combine(Combine {
            datatype: self.datatype,
            reduction: self.reduction,
            count,
            left,
            right,
            to,
            divisor,
        });
    }

    fn add(&mut self, total: &mut Total, operand: Block) {
        total.left -= 1;
        let to = if total.left == 0 { total.to } else { total.partial };
        self.combine(total.count, (total.value, Some(operand)), to, total.is_final && total.left == 0);
        total.value = to;
    }
}

/// Each block, after its place when they lie end to end in `all`.
fn places(all: Block, blocks: &[Block]) -> impl Iterator<Item = (Block, Block)> {
    blocks.iter().scan(0, move |end, &block| {
        *end += block.len;
        Some((all.part(*end - block.len, block.len), block))
    })
}

/// The distances from 1 up to `len`, a few at a time.
fn batches(len: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (1..len).step_by(BATCH).map(move |first| first..len.min(first + BATCH))
}

#[test]
fn steps_that_are_kept_equal_those_written_afresh_though_the_scratch_grows() {
    let (topology, mut plan) = (Topology::new(1, [0; 3]), Plan::default());
    let sizes = Sizes::of(&topology);
    for turn in 0..200usize {
        let block = Block { start: 1 << 30, len: 64 << (turn * turn % (3 + turn / 16)) };
        let call = crate::call::Call::new(Kind::AllReduce, Datatype::F32, Reduction::Sum, 0);
        let mut job = Job { call, inputs: vec![block], outputs: vec![block] };
        job.measure(1).unwrap();
        plan.turn_to(&topology, sizes, &job);
        let kept = format!("{:?}", plan.steps());
        plan.write(&topology, sizes, &job);
        assert_eq!(kept, format!("{:?}", plan.steps()), "turn {turn}");
    }
}
