//! What a rank asks of its group.

use std::fmt;

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::block::Block;

macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($(#[$its:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, TryFromBytes, IntoBytes, Immutable)]
        #[repr(u8)]
        pub enum $name {
            $(#[doc = concat!("`", $text, "`.")] $(#[$its])* $variant,)*
        }

        impl $name {
            /// Each, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// As errors give it.
            pub fn name(self) -> &'static str {
                [$($text),*][self as usize]
            }
        }
    };
}

named! {
    /// Which collective.
    Kind {
        Barrier = "barrier",
        Broadcast = "broadcast",
        Reduce = "reduce",
        AllReduce = "all_reduce",
        Gather = "gather",
        AllGather = "all_gather",
        Scatter = "scatter",
        ReduceScatter = "reduce_scatter",
        AllToAll = "all_to_all",
    }
}

named! {
    /// The type of a collective's elements.
    Datatype {
        U8 = "uint8",
        I8 = "int8",
        U16 = "uint16",
        I16 = "int16",
        U32 = "uint32",
        I32 = "int32",
        U64 = "uint64",
        I64 = "int64",
        F16 = "float16",
        Bf16 = "bfloat16",
        F32 = "float32",
        F64 = "float64",
        /// Two `f32`.
        Complex64 = "complex64",
        /// Two `f64`.
        Complex128 = "complex128",
        /// One byte, which is true unless it is zero.
        Bool = "bool",
    }
}

named! {
    /// How the ranks' elements are combined. Integers wrap.
    Reduction {
        /// For `bool` it is "or".
        Sum = "sum",
        /// The sum over the number of ranks. For integers it is rounded towards zero.
        Average = "avg",
        /// For `bool` it is "and".
        Product = "prod",
        /// It is a NaN if any is.
        Min = "min",
        /// It is a NaN if any is.
        Max = "max",
        And = "and",
        Or = "or",
        Xor = "xor",
    }
}

impl Datatype {
    /// In bytes.
    #[inline]
    pub fn size(self) -> usize {
        use Datatype::*;
        match self {
            U8 | I8 | Bool => 1,
            U16 | I16 | F16 | Bf16 => 2,
            U32 | I32 | F32 => 4,
            U64 | I64 | F64 | Complex64 => 8,
            Complex128 => 16,
        }
    }

    /// Whether a reduction has a meaning for it.
    #[inline]
    pub fn allows(self, reduction: Reduction) -> bool {
        use {Datatype::*, Reduction::*};
        match self {
            F16 | Bf16 | F32 | F64 => !matches!(reduction, And | Or | Xor),
            Complex64 | Complex128 => matches!(reduction, Sum | Average | Product),
            Bool => reduction != Average,
            _ => true,
        }
    }

    /// Whether its partial results are kept as `f32`.
    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }
}

/// What a rank has of a collective's input, or of its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Nothing.
    None,
    /// One block.
    One,
    /// A block for each rank.
    Each,
}

impl Kind {
    /// Whether it has a root.
    #[inline]
    pub fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether it has a reduction.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::Reduce | Self::AllReduce | Self::ReduceScatter)
    }

    /// A rank's input and output.
    #[inline]
    pub fn sides(self, is_root: bool) -> [Side; 2] {
        let at_root = |side| if is_root { side } else { Side::None };
        match self {
            Self::Barrier => [Side::None; 2],
            Self::Broadcast => [at_root(Side::One), Side::One],
            Self::Reduce => [Side::One, at_root(Side::One)],
            Self::AllReduce => [Side::One; 2],
            Self::Gather => [Side::One, at_root(Side::Each)],
            Self::AllGather => [Side::One, Side::Each],
            Self::Scatter => [at_root(Side::Each), Side::One],
            Self::ReduceScatter => [Side::Each, Side::One],
            Self::AllToAll => [Side::Each; 2],
        }
    }
}

/// A collective without its memory. Ranks send each other these when their calls differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Call {
    /// Which.
    pub kind: Kind,
    /// Of its elements.
    pub datatype: Datatype,
    /// A sum, if it has none.
    pub reduction: Reduction,
    filler: u8,
    /// Zero, if it has none.
    pub root: u32,
    /// The elements of its longer side.
    count: u64,
    /// Stands for the lengths that every rank knows.
    lengths: u64,
}

/// Each bit of the result depends on every bit of both.
#[inline]
fn mix(state: u64, word: u64) -> u64 {
    let product = u128::from(state ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

impl Call {
    /// It leaves out the root or the reduction of a kind that has none.
    #[inline]
    pub fn new(kind: Kind, datatype: Datatype, reduction: Reduction, root: u32) -> Self {
        let reduction = if kind.reduces() { reduction } else { Reduction::Sum };
        let root = if kind.is_rooted() { root } else { 0 };
        Self { kind, datatype, reduction, filler: 0, root, count: 0, lengths: 0 }
    }

    /// Measured, if it is of a kind whose sides are one block of this length, or none.
    #[inline]
    pub(crate) fn of_whole(self, len: usize) -> Self {
        let count = (len >> self.datatype.size().trailing_zeros()) as u64;
        Self { count, lengths: count, ..self }
    }

    /// Equal for the ranks that agree, in the collective with this number.
    #[inline]
    pub fn digest(&self, number: u64) -> u64 {
        let words: [u64; 3] = zerocopy::transmute!(*self);
        mix(mix(mix(0, number), words[0]), self.lengths)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.name())?;
        if self.kind == Kind::Barrier {
            return Ok(());
        }
        write!(f, "({} {}", self.count, self.datatype.name())?;
        if self.kind.reduces() {
            write!(f, ", {}", self.reduction.name())?;
        }
        if self.kind.is_rooted() {
            write!(f, ", root {}", self.root)?;
        }
        f.write_str(")")
    }
}

/// A call with one rank's memory. An input and an output overlap only if they are the same block, and belong to the same
/// rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    /// What to do.
    pub call: Call,
    /// As many as its [side](Kind::sides) has.
    pub inputs: Vec<Block>,
    /// Likewise.
    pub outputs: Vec<Block>,
}

impl Job {
    /// One with no blocks yet.
    pub fn new(call: Call) -> Self {
        Self { call, inputs: Vec::new(), outputs: Vec::new() }
    }

    /// Notes the blocks' lengths in the call. It fails with two of them that should be equal.
    #[inline]
    pub fn measure(&mut self, rank: usize) -> Result<(), [usize; 2]> {
        let (call, sides) = (&mut self.call, [&self.inputs, &self.outputs]);
        let total = |blocks: &Vec<Block>| blocks.iter().map(|block| block.len).sum::<usize>();
        let longer = total(sides[0]).max(total(sides[1]));
        call.count = (longer >> call.datatype.size().trailing_zeros()) as u64;
        let of_each =
            |blocks: &Vec<Block>| blocks.iter().fold(0, |state, block| mix(state, block.len as u64));
        call.lengths = match call.kind {
            Kind::Gather | Kind::Scatter | Kind::AllToAll => 0,
            Kind::AllGather => of_each(sides[1]),
            Kind::ReduceScatter => of_each(sides[0]),
            _ => call.count,
        };
        match sides.map(|blocks| blocks.get(rank).or(blocks.first())) {
            [Some(input), Some(output)] if input.len != output.len => Err([input.len, output.len]),
            _ => Ok(()),
        }
    }
}
