//! Running a collective: to its end, or with a handle.

use std::pin::Pin;
use std::sync::PoisonError;
use std::task::{Context, Poll};
use std::time::Duration;

use weftline_collective::{Datatype, Reduction, Side};

use super::collective::{Collective, Element};
use super::roster::Group;
use super::staging::{Staged, Use};
use crate::device::Stream;
use crate::error::Result;
use crate::finished::spent;
use crate::parts::{Bytes, Location};
use crate::services::topics;
use crate::shared::{Wait, limit};
use crate::worker::Guard;

/// A collective's memory, by address. Each side is one part, or a part for each rank's block.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operands<'a> {
    /// Of the elements.
    pub datatype: Datatype,
    /// With none, the collective is in place, in the output.
    pub input: Option<&'a [Bytes]>,
    /// It may share a block with the input only if both are the same rank's.
    pub output: &'a [Bytes],
    /// GPU memory is copied to the host as the collective starts, and back as its wait ends.
    pub location: Location,
    /// The stream whose work on GPU memory comes first.
    pub after: Option<Stream>,
}

impl<'a> Operands<'a> {
    /// On the host.
    #[inline]
    pub fn new(datatype: Datatype, input: Option<&'a [Bytes]>, output: &'a [Bytes]) -> Self {
        Self { datatype, input, output, location: Location::Host, after: None }
    }
}

#[inline(always)]
fn read<T>(values: &[T]) -> [Bytes; 1] {
    [Bytes::new(values.as_ptr().cast(), size_of_val(values))]
}

#[inline(always)]
fn written<T>(values: &mut [T]) -> [Bytes; 1] {
    [Bytes::new(values.as_mut_ptr().cast(), size_of_val(values))]
}

/// A collective that is under way, and keeps its buffers. It gives them back if it ends well.
///
/// If this is dropped the collective goes on, since the other ranks count on it.
#[must_use = "its outcome says whether the collective has failed"]
pub struct Handle<B: Send + 'static> {
    group: Group,
    number: u64,
    /// Until the outcome has been taken.
    kept: Option<(B, Staged)>,
}

impl Group {
    /// Takes the lock unless it is `held`, and queues the collective.
    #[inline(always)]
    unsafe fn submit<'a>(
        &'a self,
        collective: &Collective<'_>,
        operands: Operands<'_>,
        staged: &mut Staged,
        held: Option<Guard<'a>>,
    ) -> Result<(Guard<'a>, u64)> {
        let (mut sides, mut copies) = ((operands.input, operands.output), None);
        if operands.location != Location::Host {
            // SAFETY: as the caller says.
            let (input, output) = copies.insert(unsafe { self.stage(collective, operands, staged) }?);
            sides = (input.as_deref(), output);
        }
        let mut guard = held.map_or_else(|| self.endpoint().lock(), Ok)?;
        let timeout = collective.timeout.or_else(|| self.timeout());
        let fill = |job: &mut _| collective.fill(job, (self.rank(), self.size()), operands.datatype, sides);
        let number = guard.services().submit(self.0.ticket.id, timeout, fill)?;
        Ok((guard, number))
    }

    #[cold]
    unsafe fn stage(
        &self,
        collective: &Collective<'_>,
        Operands { input, output, location, after, .. }: Operands<'_>,
        staged: &mut Staged,
    ) -> Result<(Option<Vec<Bytes>>, Vec<Bytes>)> {
        let [reads, writes] = collective.sides(self.rank()).map(|side| side != Side::None);
        let tools = (&self.0.staging, self.endpoint().worker().drivers);
        // SAFETY: as the caller says.
        let mut stage = |parts, is_read, is_written| unsafe {
            staged.stage(tools, parts, (location, after), Use { is_read, is_written })
        };
        let input = input.map(|input| stage(input, reads, false)).transpose()?;
        let output = stage(output, reads && input.is_none(), writes)?;
        Ok((input, output))
    }

    /// Runs a collective on any memory, to its end.
    ///
    /// # Safety
    /// The input can be read and the output written, and nothing else writes the one or uses the other meanwhile.
    #[inline(always)]
    pub unsafe fn run_raw(&self, collective: Collective<'_>, operands: Operands<'_>) -> Result<()> {
        let Operands { datatype, input, output, location, .. } = operands;
        let mut held = None;
        if location == Location::Host
            && let Some(exchange) = collective.exchange((self.rank(), self.size()), datatype, (input, output))
        {
            let mut guard = self.endpoint().lock()?;
            // SAFETY: as the caller says.
            if unsafe { guard.exchange_now(self.0.ticket.id, &exchange) } {
                return Ok(());
            }
            held = Some(guard);
        }
        // SAFETY: as the caller says.
        unsafe { self.run_queued(&collective, operands, held) }
    }

    /// The lock is `held` if an exchange may have begun, so that nothing comes between that and its place in the queue.
    #[inline(never)]
    unsafe fn run_queued<'a>(
        &'a self,
        collective: &Collective<'_>,
        operands: Operands<'_>,
        held: Option<Guard<'a>>,
    ) -> Result<()> {
        /// Ends the loan if a waker or a logger panics.
        struct Loan<'a>(Guard<'a>, u32, bool);
        impl Drop for Loan<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                if self.2 {
                    self.0.services().abort_group(self.1, "panicked in a collective");
                }
            }
        }
        let mut staged = Staged::default();
        // SAFETY: as the caller says.
        let (guard, number) = unsafe { self.submit(collective, operands, &mut staged, held) }?;
        let mut loan = Loan(guard, self.0.ticket.id, true);
        let outcome = loan.0.await_collective(loan.1, number, None).expect("it has no time limit");
        loan.2 = false;
        drop(loan);
        if staged.is_empty() { outcome } else { outcome.and_then(|()| staged.write_back(&self.0.staging)) }
    }

    /// Starts a collective on any memory.
    ///
    /// # Safety
    /// As for [`Group::run_raw`], until `owner` is given back or dropped.
    pub unsafe fn start_raw<B: Send>(
        &self,
        collective: Collective<'_>,
        operands: Operands<'_>,
        owner: B,
    ) -> Result<Handle<B>> {
        self.free_orphans();
        let mut staged = Staged::default();
        // SAFETY: as the caller says.
        let (mut guard, number) = unsafe { self.submit(&collective, operands, &mut staged, None) }?;
        // First, so that a panic leaves the memory with the group.
        let handle = Handle { group: self.clone(), number, kept: Some((owner, staged)) };
        guard.services().advance_group(self.0.ticket.id);
        drop(guard);
        Ok(handle)
    }

    fn free_orphans(&self) {
        let mut orphans = self.0.orphans.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(mut guard) = (!orphans.is_empty()).then(|| self.endpoint().try_lock()).flatten() else {
            return;
        };
        let is_over = |orphan: &mut (u64, _)| guard.services().outcome(self.0.ticket.id, orphan.0).is_some();
        let ended = Vec::from_iter(orphans.extract_if(.., is_over));
        drop((guard, orphans));
        drop(ended);
    }

    /// Runs a collective. A rank that has no input or no output in it may give an empty one.
    #[inline]
    pub fn run<T: Element>(&self, collective: Collective<'_>, input: &[T], output: &mut [T]) -> Result<()> {
        // SAFETY: they are borrowed, and any bytes are elements.
        unsafe { self.run_raw(collective, Operands::new(T::DATATYPE, Some(&read(input)), &written(output))) }
    }

    /// The same in one buffer. If that has a block for each rank, the other side is this rank's own.
    #[inline]
    pub fn run_in_place<T: Element>(&self, collective: Collective<'_>, values: &mut [T]) -> Result<()> {
        // SAFETY: as in `run`.
        unsafe { self.run_raw(collective, Operands::new(T::DATATYPE, None, &written(values))) }
    }

    /// Starts what [`Group::run`] does. It goes on while the caller computes.
    pub fn start<T: Element>(
        &self,
        collective: Collective<'_>,
        input: Vec<T>,
        mut output: Vec<T>,
    ) -> Result<Handle<[Vec<T>; 2]>> {
        let sides = (read(&input), written(&mut output));
        // SAFETY: the handle keeps the vectors, whose elements stay where they are.
        unsafe {
            self.start_raw(collective, Operands::new(T::DATATYPE, Some(&sides.0), &sides.1), [input, output])
        }
    }

    /// Starts what [`Group::run_in_place`] does.
    pub fn start_in_place<T: Element>(
        &self,
        collective: Collective<'_>,
        mut values: Vec<T>,
    ) -> Result<Handle<Vec<T>>> {
        let output = written(&mut values);
        // SAFETY: as in `start`.
        unsafe { self.start_raw(collective, Operands::new(T::DATATYPE, None, &output), values) }
    }

    /// Waits until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run_in_place::<u8>(Collective::barrier(), &mut [])
    }

    /// Replaces every rank's values with the root's.
    pub fn broadcast<T: Element>(&self, values: &mut [T], root: usize) -> Result<()> {
        self.run_in_place(Collective::broadcast(root), values)
    }

    /// Replaces every rank's values with those of all ranks, combined.
    pub fn all_reduce<T: Element>(&self, values: &mut [T], reduction: Reduction) -> Result<()> {
        self.run_in_place(Collective::all_reduce(reduction), values)
    }

    /// Every rank's values, in the order of the ranks.
    pub fn all_gather<T: Element>(&self, values: &[T]) -> Result<Vec<T>> {
        let mut all = Vec::from_iter(std::iter::repeat_with(T::new_zeroed).take(values.len() * self.size()));
        self.run(Collective::all_gather(), values, &mut all).map(|()| all)
    }
}

impl<B: Send> Handle<B> {
    fn end(&mut self, outcome: Result<()>) -> Result<B> {
        let (owner, mut staged) = self.kept.take().ok_or_else(spent)?;
        outcome.and_then(|()| staged.write_back(&self.group.0.staging)).map(|()| owner)
    }
}

impl<B: Send> Unpin for Handle<B> {}

impl<B: Send> Future for Handle<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let (id, number) = (self.group.0.ticket.id, self.number);
        let outcome = self
            .group
            .endpoint()
            .lock()?
            .poll(topics::group(id), context, |state| state.services().outcome(id, number));
        outcome.map_or(Poll::Pending, |outcome| Poll::Ready(self.end(outcome)))
    }
}

impl<B: Send> Wait for Handle<B> {
    fn wait_for(&mut self, timeout: Duration) -> Option<Result<B>> {
        let outcome = match self.group.endpoint().lock() {
            Ok(mut guard) => guard.await_collective(self.group.0.ticket.id, self.number, limit(timeout))?,
            Err(error) => Err(error),
        };
        Some(self.end(outcome))
    }
}

impl<B: Send> Drop for Handle<B> {
    fn drop(&mut self) {
        if let Some(kept) = self.kept.take() {
            self.group
                .0
                .orphans
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push((self.number, Box::new(kept)));
        }
    }
}

impl<B: Send> std::fmt::Debug for Handle<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "collective {} of {:?}", self.number + 1, self.group)
    }
}
