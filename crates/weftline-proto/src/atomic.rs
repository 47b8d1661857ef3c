//! Atomic operations on arrays of numbers, run by this processor.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Mutex, PoisonError};

use weftline_link::{Access, SpanMut};
use zerocopy::IntoBytes;

use crate::Target;
use crate::limits::MAX_ATOMIC_BYTES;

macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident { $($(#[$item_doc:meta])* $item:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub enum $name { $($(#[$item_doc])* $item),* }

        impl $name {
            /// In the order of their numbers on the wire.
            const ALL: &[Self] = &[$(Self::$item),*];
        }
    };
}

numbered! {
    /// The type of an atomic operation's elements.
    Datatype { I8, U8, I16, U16, I32, U32, I64, U64, F32, F64 }
}

numbered! {
    /// What an atomic operation makes of each element and its operand. Integers wrap.
    AtomicOp {
        /// Leaves it as it is, and takes no operands.
        Read,
        Swap, Min, Max, Add, Multiply, LogicalOr, LogicalAnd, LogicalXor, BitOr, BitAnd, BitXor,
        /// Swaps if the value to compare equals the element.
        SwapIfEqual,
        SwapIfNotEqual,
        /// Swaps if the value to compare is less than or equal to the element; and so on.
        SwapIfLessOrEqual,
        SwapIfLess, SwapIfGreaterOrEqual, SwapIfGreater,
        /// Swaps the bits that are set in the value to compare.
        SwapMasked,
    }
}

impl Datatype {
    /// An element's size in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether `op` means something for this type: the operations on bits need integers.
    pub fn supports(self, op: AtomicOp) -> bool {
        use AtomicOp::{BitAnd, BitOr, BitXor, SwapMasked};
        !(matches!(self, Self::F32 | Self::F64) && matches!(op, BitOr | BitAnd | BitXor | SwapMasked))
    }
}

impl AtomicOp {
    /// How many values it takes for each element: none, an operand, or that and one to compare.
    pub fn arity(self) -> usize {
        usize::from(self != Self::Read) + usize::from(self as u8 >= Self::SwapIfEqual as u8)
    }
}

/// An atomic operation, with its operands.
#[derive(Debug)]
pub struct AtomicRequest {
    /// What to do to each element.
    pub op: AtomicOp,
    /// What they are.
    pub datatype: Datatype,
    /// How many there are.
    pub count: usize,
    /// Every operand, and then every value to compare.
    pub operands: smallvec::SmallVec<[u8; 16]>,
    /// Room for what the elements were.
    pub old: Option<Target>,
}

impl AtomicRequest {
    pub(crate) fn len(&self) -> usize {
        self.count.saturating_mul(self.datatype.size())
    }

    pub(crate) fn operation(&self) -> Operation {
        Operation(self.op, self.datatype)
    }

    pub(crate) fn is_valid(&self) -> bool {
        let room = self.old.as_ref().is_none_or(|old| old.len() == self.len());
        self.len() <= MAX_ATOMIC_BYTES && room && self.operation().fits(self.len(), self.operands.len())
    }

    /// Runs it in another process's memory. Elements that are not aligned must be left to their owner.
    pub(crate) fn apply(&mut self, elements: SpanMut<'_>) -> Option<()> {
        let (operation, old) = (self.operation(), &mut self.old);
        operation.is_aligned(elements).then(|| {
            operation.apply(elements, &self.operands, |offset, value| {
                _ = old.as_mut().map(|old| old.write(offset, value.into()))
            })
        })
    }

    /// The same operation for a network card, if it is one of the two that they have.
    pub(crate) fn for_device(&mut self) -> Option<Access<'_>> {
        let old = self
            .old
            .as_mut()
            .filter(|_| self.count == 1 && matches!(self.datatype, Datatype::U64 | Datatype::I64))?
            .whole()?;
        match (self.op, self.operands.as_chunks().0) {
            (AtomicOp::Add, &[add]) => Some(Access::FetchAdd { add: u64::from_ne_bytes(add), old }),
            (AtomicOp::SwapIfEqual, &[new, expected]) => Some(Access::CompareSwap {
                expected: u64::from_ne_bytes(expected),
                new: u64::from_ne_bytes(new),
                old,
            }),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Operation(AtomicOp, Datatype);

/// Runs `$op` on each element as a `$number`, stored in an `$atomic` of `$bits`.
macro_rules! run {
    ($op:expr, $arguments:expr, $number:ty, $atomic:ty, $bits:ty, $add:expr, $multiply:expr) => {{
        const SIZE: usize = size_of::<$number>();
        let (elements, operands, mut old): (SpanMut<'_>, &[u8], _) = $arguments;
        let (operands, count) = (operands.as_chunks::<SIZE>().0, elements.len() / SIZE);
        for index in 0..count {
            // SAFETY: it lies within the span and is aligned. Whatever else touches it at the same
            // time is another process's or a device's doing, which the region's owner allowed.
            let element = unsafe { <$atomic>::from_ptr(elements.as_ptr().add(index * SIZE).cast()) };
            let [operand, compare] =
                [index, count + index].map(|at| operands.get(at).copied().unwrap_or([0; SIZE]));
            let (x, c) = (<$number>::from_ne_bytes(operand), <$number>::from_ne_bytes(compare));
            let (x_bits, c_bits) = (<$bits>::from_ne_bytes(operand), <$bits>::from_ne_bytes(compare));
            let change = |bits: $bits| {
                let (was, zero) = (<$number>::from_ne_bytes(bits.to_ne_bytes()), 0 as $number);
                let number = |value: $number| Some(<$bits>::from_ne_bytes(value.to_ne_bytes()));
                let truth = |value: bool| number(u8::from(value) as $number);
                match $op {
                    AtomicOp::Read => None,
                    AtomicOp::Swap => Some(x_bits),
                    AtomicOp::Min => (x < was).then_some(x_bits),
                    AtomicOp::Max => (x > was).then_some(x_bits),
                    AtomicOp::Add => number($add(was, x)),
                    AtomicOp::Multiply => number($multiply(was, x)),
                    AtomicOp::LogicalOr => truth(was != zero || x != zero),
                    AtomicOp::LogicalAnd => truth(was != zero && x != zero),
                    AtomicOp::LogicalXor => truth((was != zero) != (x != zero)),
                    AtomicOp::BitOr => Some(bits | x_bits),
                    AtomicOp::BitAnd => Some(bits & x_bits),
                    AtomicOp::BitXor => Some(bits ^ x_bits),
                    AtomicOp::SwapIfEqual => (c == was).then_some(x_bits),
                    AtomicOp::SwapIfNotEqual => (c != was).then_some(x_bits),
                    AtomicOp::SwapIfLessOrEqual => (c <= was).then_some(x_bits),
                    AtomicOp::SwapIfLess => (c < was).then_some(x_bits),
                    AtomicOp::SwapIfGreaterOrEqual => (c >= was).then_some(x_bits),
                    AtomicOp::SwapIfGreater => (c > was).then_some(x_bits),
                    AtomicOp::SwapMasked => Some(x_bits & c_bits | bits & !c_bits),
                }
            };
            let (Ok(was) | Err(was)) = element.fetch_update(SeqCst, SeqCst, change);
            old(index * SIZE, &was.to_ne_bytes()[..]);
        }
    }};
    ($op:expr, $arguments:expr, $number:ty, $atomic:ty, $bits:ty) => {
        run!($op, $arguments, $number, $atomic, $bits, <$number>::wrapping_add, <$number>::wrapping_mul)
    };
}

impl Operation {
    pub fn only_reads(self) -> bool {
        self.0 == AtomicOp::Read
    }

    pub fn to_wire(self, fetch: bool) -> u64 {
        self.0 as u64 | (self.1 as u64) << 8 | u64::from(fetch) << 16
    }

    pub fn from_wire(word: u64) -> Option<(Self, bool)> {
        let (op, datatype) =
            (AtomicOp::ALL.get(word as u8 as usize)?, Datatype::ALL.get((word >> 8) as u8 as usize)?);
        Some((Self(*op, *datatype), word >> 16 != 0))
    }

    /// Whether it can run on `len` bytes of elements with this many of operands.
    pub fn fits(self, len: usize, operand_len: usize) -> bool {
        self.1.supports(self.0) && len.is_multiple_of(self.1.size()) && operand_len == len * self.0.arity()
    }

    fn is_aligned(self, elements: SpanMut<'_>) -> bool {
        elements.as_ptr().addr().is_multiple_of(self.1.size())
    }

    /// Runs it, and tells `old` the offset and bytes of what each element was.
    pub fn apply(self, elements: SpanMut<'_>, operands: &[u8], old: impl FnMut(usize, &[u8])) {
        if self.is_aligned(elements) {
            self.apply_aligned(elements, operands, old)
        } else {
            self.apply_to_copy(elements, operands, old)
        }
    }

    /// Not every processor has unaligned atomics. So these take turns, whichever endpoint they came to.
    #[cold]
    fn apply_to_copy(self, elements: SpanMut<'_>, operands: &[u8], old: impl FnMut(usize, &[u8])) {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut before, size) = (Vec::new(), self.1.size());
        elements.span().append_to_words(&mut before);
        let mut after = before.clone();
        self.apply_aligned(SpanMut::from(after.as_mut_bytes()).take(elements.len()), operands, old);
        let pairs = before.as_bytes().chunks(size).zip(after.as_bytes().chunks(size));
        for (index, (_, new)) in pairs.enumerate().filter(|(_, (was, new))| was != new) {
            elements.skip(index * size).copy_from(new.into());
        }
    }

    fn apply_aligned(self, elements: SpanMut<'_>, operands: &[u8], old: impl FnMut(usize, &[u8])) {
        assert!(self.is_aligned(elements));
        let (op, arguments) = (self.0, (elements, operands, old));
        match self.1 {
            Datatype::I8 => run!(op, arguments, i8, AtomicU8, u8),
            Datatype::U8 => run!(op, arguments, u8, AtomicU8, u8),
            Datatype::I16 => run!(op, arguments, i16, AtomicU16, u16),
            Datatype::U16 => run!(op, arguments, u16, AtomicU16, u16),
            Datatype::I32 => run!(op, arguments, i32, AtomicU32, u32),
            Datatype::U32 => run!(op, arguments, u32, AtomicU32, u32),
            Datatype::I64 => run!(op, arguments, i64, AtomicU64, u64),
            Datatype::U64 => run!(op, arguments, u64, AtomicU64, u64),
            Datatype::F32 => run!(op, arguments, f32, AtomicU32, u32, std::ops::Add::add, std::ops::Mul::mul),
            Datatype::F64 => run!(op, arguments, f64, AtomicU64, u64, std::ops::Add::add, std::ops::Mul::mul),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operation_gives_its_result_on_signed_integers() {
        // On the elements 6 and -3, with the operands 5 and 0, compared with 6 and -4.
        let expected = [
            [6, -3],
            [5, 0],
            [5, -3],
            [6, 0],
            [11, -3],
            [30, 0],
            [1, 1],
            [1, 0],
            [0, 1],
            [7, -3],
            [4, 0],
            [3, -3],
        ];
        let compared = [[5, -3], [6, 0], [5, 0], [6, 0], [5, -3], [6, -3], [4, 1]];
        for (&op, expected) in AtomicOp::ALL.iter().zip([&expected[..], &compared].concat()) {
            for start in [2, 3] {
                let (mut memory, mut old) = ([0u16; 4], Vec::new());
                let elements = &mut memory.as_mut_bytes()[start..][..4];
                elements.copy_from_slice([6i16, -3].as_bytes());
                let operands = &[5i16, 0, 6, -4].as_bytes()[..4 * op.arity()];
                Operation(op, Datatype::I16)
                    .apply((&mut *elements).into(), operands, |_, was| old.extend(was));
                let expected: [i16; 2] = expected;
                assert_eq!((&*elements, &old[..]), (expected.as_bytes(), [6i16, -3].as_bytes()), "{op:?}");
                elements.fill(0);
                assert_eq!(memory, [0; 4]);
            }
        }
    }

    #[test]
    fn floats_add_as_floats() {
        let mut elements = [1.5f64];
        Operation(AtomicOp::Add, Datatype::F64).apply(
            elements.as_mut_bytes().into(),
            (-4.0f64).as_bytes(),
            |_, _| (),
        );
        assert_eq!(elements, [-2.5]);
    }
}
