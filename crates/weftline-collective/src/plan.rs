//! One rank's steps, and which must wait for which.

use crate::block::Block;
use crate::call::Job;
use crate::reduce::{self, Combine};

/// At most this many steps are under way at once.
const WINDOW: usize = 32;
/// The steps of so many jobs are kept.
const KEPT: usize = 8;

/// Work on this rank's own memory.
#[derive(Clone, Copy, Debug)]
pub enum Local {
    /// From the first to the second.
    Copy(Block, Block),
    /// Fills it with zeros.
    Clear(Block),
    /// Combines elements, or changes their width.
    Combine(Combine),
}

impl Local {
    /// # Safety
    /// Its blocks can be read, and the one that it fills can be written.
    #[inline]
    pub unsafe fn run(&self) {
        // SAFETY: as the caller says. A plan has no local step on an empty block, whose address may be null.
        unsafe {
            match self {
                Self::Copy(from, to) => to.as_ptr().copy_from(from.as_ptr(), from.len),
                Self::Clear(block) => block.as_ptr().write_bytes(0, block.len),
                Self::Combine(combine) => reduce::run(combine),
            }
        }
    }
}

/// What a step does. Two ranks' messages match in order.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// To a rank.
    Send(usize, Block),
    /// From a rank.
    Receive(usize, Block),
    /// It is over as soon as it has started.
    Local(Local),
}

impl Action {
    /// Whether it must wait for an earlier message, which is all that can be under way.
    fn follows(&self, earlier: &Self) -> bool {
        let (reads, writes) = match *self {
            // It says only that its sender has heard from others.
            Self::Send(_, Block { len: 0, .. }) => return matches!(earlier, Self::Receive(..)),
            Self::Send(_, from) => ([from; 2], Block::default()),
            Self::Receive(_, to) | Self::Local(Local::Clear(to)) => ([Block::default(); 2], to),
            Self::Local(Local::Copy(from, to)) => ([from; 2], to),
            Self::Local(Local::Combine(Combine { left, right, to, .. })) => {
                ([left, right.unwrap_or(left)], to)
            }
        };
        match *earlier {
            Self::Send(_, read) => read.overlaps(writes),
            Self::Receive(_, written) => [reads[0], reads[1], writes].iter().any(|&it| written.overlaps(it)),
            Self::Local(_) => false,
        }
    }
}

/// One entry of a plan.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// It starts once the step before it has, and so many from the plan's start are over.
    pub after: usize,
}

/// One rank's part in a collective. By its last step, word has come from every rank by way of steps that were over.
#[derive(Debug, Default)]
pub struct Plan {
    steps: Vec<Step>,
    /// Recent jobs and their steps. Those of the one at `current` are in `steps` instead.
    kept: [(Option<Job>, Vec<Step>); KEPT],
    current: usize,
    oldest: usize,
    /// The steps keep partial results in it. It grows to suit the largest job.
    scratch: Vec<u8>,
    /// Where its first whole line is, and how much from there has been given out.
    start: usize,
    used: usize,
}

impl Plan {
    /// In order.
    #[inline]
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The step after a receive, if that is all that wants its bytes: as it would be, were they at `start`.
    #[inline]
    pub fn sole_reader(&self, receive: usize, start: usize) -> Option<Local> {
        let [first, second] = self.steps.get(receive..)?.first_chunk()?;
        let (Action::Receive(_, room), Action::Local(Local::Combine(mut combine))) =
            (first.action, second.action)
        else {
            return None;
        };
        // Only an operand's slot is received into and combined at once.
        let operand = [Some(&mut combine.left), combine.right.as_mut()]
            .into_iter()
            .flatten()
            .find(|it| **it == room)?;
        operand.start = start;
        Some(Local::Combine(combine))
    }

    /// Takes up the steps that are kept for a job, or else the room of the oldest. Returns whether it had them.
    #[inline]
    pub(crate) fn recall(&mut self, job: &Job) -> bool {
        let is_for_job = |place: &usize| self.kept[*place].0.as_ref() == Some(job);
        if is_for_job(&self.current) {
            return true;
        }
        let found = (0..KEPT).find(is_for_job);
        let place = found.unwrap_or_else(|| {
            self.oldest = (self.oldest + 1) % KEPT;
            self.oldest
        });
        std::mem::swap(&mut self.steps, &mut self.kept[self.current].1);
        std::mem::swap(&mut self.steps, &mut self.kept[place].1);
        self.current = place;
        found.is_some()
    }

    pub(crate) fn remember(&mut self, job: &Job) {
        let kept = self.kept[self.current].0.get_or_insert_with(|| Job::new(job.call));
        kept.call = job.call;
        kept.inputs.clone_from(&job.inputs);
        kept.outputs.clone_from(&job.outputs);
    }

    /// Has `write` add the steps, and then again if the scratch has had to grow.
    pub(crate) fn rewrite(&mut self, write: impl Fn(&mut Self)) {
        loop {
            self.steps.clear();
            self.used = 0;
            write(self);
            if self.used + 64 <= self.scratch.capacity() {
                return;
            }
            // The steps that are kept point into the old scratch.
            self.kept.iter_mut().for_each(|(job, _)| *job = None);
            self.scratch = Vec::with_capacity(self.used + 64);
            self.start = self.scratch.as_mut_ptr().expose_provenance().next_multiple_of(64);
        }
    }

    /// Room that nothing else in the plan has.
    pub(crate) fn room(&mut self, len: usize) -> Block {
        let start = self.start + self.used;
        self.used += len.next_multiple_of(64);
        Block { start, len }
    }

    pub(crate) fn push(&mut self, action: Action) {
        let least =
            self.steps.last().map_or(0, |last| last.after).max(self.steps.len().saturating_sub(WINDOW));
        let awaited = self.steps[least..].iter().rposition(|earlier| action.follows(&earlier.action));
        self.steps.push(Step { action, after: awaited.map_or(least, |at| least + at + 1) });
    }

    pub(crate) fn send(&mut self, to: usize, bytes: Block) {
        self.push(Action::Send(to, bytes));
    }

    pub(crate) fn receive(&mut self, from: usize, room: Block) {
        self.push(Action::Receive(from, room));
    }

    pub(crate) fn copy(&mut self, from: Block, to: Block) {
        if from.len > 0 && from.start != to.start {
            self.push(Action::Local(Local::Copy(from, to)));
        }
    }

    pub(crate) fn combine(&mut self, combine: Combine) {
        if combine.count > 0 {
            self.push(Action::Local(Local::Combine(combine)));
        }
    }
}
