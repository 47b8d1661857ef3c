//! Describing a collective, and checking its memory against that.

use std::time::Duration;

use half::{bf16, f16};
use weftline_collective::{Block, Call, Datatype, Exchange, Job, Kind, Reduction, Side};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Error, Result};
use crate::parts::Bytes;

/// What a collective can move. A complex number is `[f32; 2]` or `[f64; 2]`.
pub trait Element: FromBytes + IntoBytes + Immutable + Send + 'static {
    /// How it is combined.
    const DATATYPE: Datatype;
}

/// A `bool` that may hold whatever byte a peer sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Truth(pub u8);

macro_rules! elements {
    ($($type:ty => $name:ident),*) => {
        $(impl Element for $type {
            const DATATYPE: Datatype = Datatype::$name;
        })*
    };
}
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64, [f32; 2] => Complex64, [f64; 2] => Complex128, Truth => Bool);

/// A collective, without its memory. Where a buffer has a block for each rank, those are equal unless there are
/// [counts](Collective::counts).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Collective<'a> {
    kind: Kind,
    root: usize,
    reduction: Reduction,
    /// Of the input and of the output.
    counts: [Option<&'a [usize]>; 2],
    pub(super) timeout: Option<Duration>,
}

#[inline(always)]
fn block_of(part: &Bytes) -> Block {
    Block { start: part.start.expose_provenance(), len: part.len }
}

impl<'a> Collective<'a> {
    /// Any of them. It ignores a root or a reduction that the kind does not have.
    #[inline]
    pub const fn new(kind: Kind, root: usize, reduction: Reduction) -> Self {
        Self { kind, root, reduction, counts: [None; 2], timeout: None }
    }

    /// Ends once every rank has called it.
    pub const fn barrier() -> Self {
        Self::new(Kind::Barrier, 0, Reduction::Sum)
    }

    /// Every rank gets the root's input.
    pub const fn broadcast(root: usize) -> Self {
        Self::new(Kind::Broadcast, root, Reduction::Sum)
    }

    /// The root gets every rank's input, combined.
    pub const fn reduce(root: usize, reduction: Reduction) -> Self {
        Self::new(Kind::Reduce, root, reduction)
    }

    /// Every rank gets that.
    pub const fn all_reduce(reduction: Reduction) -> Self {
        Self::new(Kind::AllReduce, 0, reduction)
    }

    /// The root gets each rank's input, as a block of its output.
    pub const fn gather(root: usize) -> Self {
        Self::new(Kind::Gather, root, Reduction::Sum)
    }

    /// Every rank gets those.
    pub const fn all_gather() -> Self {
        Self::new(Kind::AllGather, 0, Reduction::Sum)
    }

    /// Each rank gets its block of the root's input.
    pub const fn scatter(root: usize) -> Self {
        Self::new(Kind::Scatter, root, Reduction::Sum)
    }

    /// Each rank gets its block of every rank's input, combined.
    pub const fn reduce_scatter(reduction: Reduction) -> Self {
        Self::new(Kind::ReduceScatter, 0, reduction)
    }

    /// Each rank gets its block of each rank's input, as a block of its output.
    pub const fn all_to_all() -> Self {
        Self::new(Kind::AllToAll, 0, Reduction::Sum)
    }

    /// With this many elements in each rank's block. The blocks lie end to end.
    pub const fn counts(self, counts: &'a [usize]) -> Self {
        Self { counts: [Some(counts); 2], ..self }
    }

    /// The same, for an all-to-all whose input and output differ. `None` stands for equal blocks.
    pub const fn both_counts(self, input: Option<&'a [usize]>, output: Option<&'a [usize]>) -> Self {
        Self { counts: [input, output], ..self }
    }

    /// With this limit in place of the group's.
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    #[inline(always)]
    pub(super) fn sides(&self, rank: usize) -> [Side; 2] {
        self.kind.sides(rank == self.root)
    }

    #[cold]
    fn refuse(&self, why: std::fmt::Arguments<'_>) -> Error {
        Error::Invalid(format!("{}: {why}", self.kind.name()))
    }

    /// One rank's part, if that is an exchange and [`Self::fill`] would find nothing wrong with it.
    #[inline(always)]
    pub(super) fn exchange(
        &self,
        (rank, size): (usize, usize),
        datatype: Datatype,
        (input, output): (Option<&[Bytes]>, &[Bytes]),
    ) -> Option<Exchange> {
        let ([from], [to]) = (input.unwrap_or(output), output) else { return None };
        let is_right = from.len == to.len && to.len & (datatype.size() - 1) == 0 && self.root < size;
        let block = |part, side| if side == Side::None { Block::default() } else { block_of(part) };
        let ([given, taken], call) =
            (self.sides(rank), Call::new(self.kind, datatype, self.reduction, self.root as u32));
        (is_right && datatype.allows(call.reduction))
            .then(|| Exchange::new(call, block(from, given), block(to, taken)))?
    }

    /// Describes one rank's part. With no input, that is in the output's memory.
    #[inline(always)]
    pub(super) fn fill(
        &self,
        job: &mut Job,
        (rank, size): (usize, usize),
        datatype: Datatype,
        (input, output): (Option<&[Bytes]>, &[Bytes]),
    ) -> Result<()> {
        if self.kind.is_rooted() && self.root >= size {
            return Err(
                self.refuse(format_args!("a group of {size} has no rank {} to be the root", self.root))
            );
        } else if self.kind.reduces() && !datatype.allows(self.reduction) {
            return Err(self.refuse(format_args!("{} has no {}", datatype.name(), self.reduction.name())));
        }
        job.call = Call::new(self.kind, datatype, self.reduction, self.root as u32);
        let (Job { inputs, outputs, .. }, sides) = (&mut *job, self.sides(rank));
        let cut = |side: usize, parts, blocks: &mut _| {
            self.cut((sides[side], side), parts, (size, datatype), blocks)
        };
        match (input, sides) {
            (None, [Side::One, Side::Each]) => {
                cut(1, output, outputs)?;
                inputs.splice(.., [outputs[rank]]);
            }
            (None, [Side::Each, Side::One]) => {
                cut(0, output, inputs)?;
                outputs.splice(.., [inputs[rank]]);
            }
            _ => cut(0, input.unwrap_or(output), inputs).and_then(|()| cut(1, output, outputs))?,
        }
        if input.is_none() && sides == [Side::Each; 2] && inputs != outputs {
            return Err(self.refuse(format_args!(
                "in place, the counts of the input and of the output must be the same"
            )));
        }
        job.measure(rank).map_err(|lens| {
            let [given, taken] = lens.map(|len| len / datatype.size());
            self.refuse(format_args!(
                "this rank's own block has {given} elements in the input, and {taken} in the output"
            ))
        })
    }

    /// Lists the blocks of one side, whose memory is one part or a part for each.
    #[inline(always)]
    fn cut(
        &self,
        (side, index): (Side, usize),
        parts: &[Bytes],
        (size, datatype): (usize, Datatype),
        blocks: &mut Vec<Block>,
    ) -> Result<()> {
        let (name, unit) = (["input", "output"][index], datatype.size());
        blocks.clear();
        if side == Side::None {
            return Ok(());
        } else if let Some(odd) = parts.iter().find(|part| part.len & (unit - 1) != 0) {
            return Err(self.refuse(format_args!(
                "the {name} has {} bytes, which is no whole number of {}",
                odd.len,
                datatype.name()
            )));
        }
        match (side, parts, self.counts[index]) {
            (Side::One, [whole], _) => blocks.push(block_of(whole)),
            (Side::Each, [whole], Some(counts)) => {
                let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
                if counts.len() != size || total != whole.len / unit {
                    return Err(self.refuse(format_args!(
                        "the {name} has {} elements for {size} ranks, and its counts are {total} for {}",
                        whole.len / unit,
                        counts.len()
                    )));
                }
                let mut rest = block_of(whole);
                blocks.extend(counts.iter().map(|count| {
                    let after = rest.part(count * unit, usize::MAX);
                    std::mem::replace(&mut rest, after).part(0, count * unit)
                }));
            }
            (Side::Each, [whole], None) if whole.len.is_multiple_of(size * unit) => {
                blocks.extend(
                    (0..size).map(|rank| block_of(whole).part(whole.len / size * rank, whole.len / size)),
                );
            }
            (Side::Each, [whole], None) => {
                return Err(self.refuse(format_args!(
                    "the {name} has {} elements, which {size} ranks cannot share equally",
                    whole.len / unit
                )));
            }
            (Side::Each, _, _) if parts.len() == size => blocks.extend(parts.iter().map(block_of)),
            _ => {
                return Err(
                    self.refuse(format_args!("the {name} is {} buffers, in a group of {size}", parts.len()))
                );
            }
        }
        Ok(())
    }
}
