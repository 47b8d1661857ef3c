//! The arithmetic of reductions, in the widest vectors that the processor has.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::block::Block;
use crate::call::{Datatype, Reduction};

/// So many elements are read, combined and written at a time, so the result may take an operand's place.
const BATCH: usize = 64;

/// Combines two blocks of `count` elements into a third. One of half precision that is twice as long holds `f32`.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    pub(crate) datatype: Datatype,
    pub(crate) reduction: Reduction,
    pub(crate) count: usize,
    pub(crate) left: Block,
    /// With none, the left is only converted.
    pub(crate) right: Option<Block>,
    pub(crate) to: Block,
    /// For the last step of an average, the number of ranks, and otherwise one.
    pub(crate) divisor: u32,
}

/// What elements are combined as.
trait Number: Copy + Default {
    fn apply(self, reduction: Reduction, other: Self) -> Self;

    fn divide(self, divisor: u32) -> Self;
}

macro_rules! integers {
    ($($type:ty as $wide:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn apply(self, reduction: Reduction, other: Self) -> Self {
                match reduction {
                    Reduction::Sum | Reduction::Average => self.wrapping_add(other),
                    Reduction::Product => self.wrapping_mul(other),
                    Reduction::Min => self.min(other),
                    Reduction::Max => self.max(other),
                    Reduction::And => self & other,
                    Reduction::Or => self | other,
                    Reduction::Xor => self ^ other,
                }
            }

            #[inline(always)]
            fn divide(self, divisor: u32) -> Self {
                (self as $wide / <$wide>::from(divisor)) as Self
            }
        }
    )*};
}
integers!(u8 as u64, u16 as u64, u32 as u64, u64 as u64, i8 as i64, i16 as i64, i32 as i64, i64 as i64);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn apply(self, reduction: Reduction, other: Self) -> Self {
                let choose = |is_ours: bool| if is_ours | self.is_nan() { self } else { other };
                match reduction {
                    Reduction::Product => self * other,
                    Reduction::Min => choose(self <= other),
                    Reduction::Max => choose(self >= other),
                    _ => self + other,
                }
            }

            #[inline(always)]
            fn divide(self, divisor: u32) -> Self {
                self / divisor as Self
            }
        }

        impl Number for [$type; 2] {
            #[inline(always)]
            fn apply(self, reduction: Reduction, [c, d]: Self) -> Self {
                let [a, b] = self;
                if reduction == Reduction::Product { [a * c - b * d, a * d + b * c] } else { [a + c, b + d] }
            }

            #[inline(always)]
            fn divide(self, divisor: u32) -> Self {
                self.map(|part| part.divide(divisor))
            }
        }
    )*};
}
floats!(f32, f64);

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
struct Truth(u8);

impl Number for Truth {
    #[inline(always)]
    fn apply(self, reduction: Reduction, other: Self) -> Self {
        let (ours, theirs) = (self.0 != 0, other.0 != 0);
        Self(u8::from(match reduction {
            Reduction::Product | Reduction::Min | Reduction::And => ours & theirs,
            Reduction::Xor => ours ^ theirs,
            _ => ours | theirs,
        }))
    }

    #[inline(always)]
    fn divide(self, _: u32) -> Self {
        self
    }
}

/// How elements lie in memory, at any alignment. Each call is for `N` of them from `at`, in a block of `count`.
trait Format {
    type Number: Number;

    unsafe fn read<const N: usize>(block: Block, count: usize, at: usize) -> [Self::Number; N];

    unsafe fn write<const N: usize>(block: Block, count: usize, at: usize, values: [Self::Number; N]);
}

impl<T: Number> Format for T {
    type Number = T;

    #[inline(always)]
    unsafe fn read<const N: usize>(block: Block, _: usize, at: usize) -> [T; N] {
        // SAFETY: the caller vouches for them, and any bits are a number.
        unsafe { block.as_ptr().cast::<T>().add(at).cast::<[T; N]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn write<const N: usize>(block: Block, _: usize, at: usize, values: [T; N]) {
        // SAFETY: the caller vouches for the room.
        unsafe { block.as_ptr().cast::<T>().add(at).cast::<[T; N]>().write_unaligned(values) }
    }
}

macro_rules! halves {
    ($($type:ty),*) => {$(
        impl Format for $type {
            type Number = f32;

            #[inline(always)]
            unsafe fn read<const N: usize>(block: Block, count: usize, at: usize) -> [f32; N] {
                // SAFETY: the caller vouches for the block, whose length gives its elements' size.
                unsafe {
                    if block.len != 2 * count {
                        return f32::read(block, count, at);
                    }
                    let mut wide = [0.0; N];
                    u16::read::<N>(block, count, at).map(<$type>::from_bits).convert_to_f32_slice(&mut wide);
                    wide
                }
            }

            #[inline(always)]
            unsafe fn write<const N: usize>(block: Block, count: usize, at: usize, values: [f32; N]) {
                // SAFETY: as in `read`.
                unsafe {
                    if block.len != 2 * count {
                        return f32::write(block, count, at, values);
                    }
                    let mut narrow = [<$type>::ZERO; N];
                    narrow.convert_from_f32_slice(&values);
                    u16::write(block, count, at, narrow.map(<$type>::to_bits));
                }
            }
        }
    )*};
}
halves!(f16, bf16);

/// With no reduction, it only converts.
#[inline(always)]
unsafe fn combine_batch<F: Format, const N: usize>(work: &Combine, reduction: Option<Reduction>, at: usize) {
    // SAFETY: the caller vouches for `N` elements from `at` in each block.
    unsafe {
        let mut values = F::read::<N>(work.left, work.count, at);
        if let Some(reduction) = reduction {
            let others = F::read::<N>(work.right.unwrap_or(work.left), work.count, at);
            for index in 0..N {
                let value = values[index].apply(reduction, others[index]);
                values[index] =
                    if reduction == Reduction::Average { value.divide(work.divisor) } else { value };
            }
        }
        F::write(work.to, work.count, at, values);
    }
}

#[inline(always)]
unsafe fn combine_as<F: Format>(work: Combine, reduction: Option<Reduction>) {
    let whole = work.count - work.count % BATCH;
    // SAFETY: each batch lies within the blocks that the caller vouches for.
    unsafe {
        for at in (0..whole).step_by(BATCH) {
            combine_batch::<F, BATCH>(&work, reduction, at);
        }
        for at in whole..work.count {
            combine_batch::<F, 1>(&work, reduction, at);
        }
    }
}

/// Each reduction has a loop of its own. A branch inside would send the vectors through the stack.
#[inline(always)]
unsafe fn combine_all<F: Format>(work: Combine) {
    macro_rules! loops {
        ($($name:ident),*) => {
            // SAFETY: as the caller says.
            unsafe {
                match work.reduction {
                    _ if work.right.is_none() => combine_as::<F>(work, None),
                    Reduction::Average if work.divisor != 1 => combine_as::<F>(work, Some(Reduction::Average)),
                    Reduction::Average | Reduction::Sum => combine_as::<F>(work, Some(Reduction::Sum)),
                    $(Reduction::$name => combine_as::<F>(work, Some(Reduction::$name)),)*
                }
            }
        };
    }
    loops!(Product, Min, Max, And, Or, Xor)
}

unsafe fn combine<F: Format>(work: &Combine) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq")]
        unsafe fn in_512_bits<F: Format>(work: &Combine) {
            // SAFETY: as the caller says.
            unsafe { combine_all::<F>(*work) }
        }
        #[target_feature(enable = "avx2")]
        unsafe fn in_256_bits<F: Format>(work: &Combine) {
            // SAFETY: as the caller says.
            unsafe { combine_all::<F>(*work) }
        }
        let is_long = work.count >= BATCH;
        // SAFETY: the caller vouches for the blocks, and the processor has the features.
        unsafe {
            if is_long && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq") {
                return in_512_bits::<F>(work);
            } else if is_long && is_x86_feature_detected!("avx2") {
                return in_256_bits::<F>(work);
            }
        }
    }
    // SAFETY: as the caller says.
    unsafe { combine_all::<F>(*work) }
}

/// # Safety
/// The operands can be read and the result written. Each holds its count of elements.
pub unsafe fn run(work: &Combine) {
    let kernel = match work.datatype {
        Datatype::U8 => combine::<u8>,
        Datatype::I8 => combine::<i8>,
        Datatype::U16 => combine::<u16>,
        Datatype::I16 => combine::<i16>,
        Datatype::U32 => combine::<u32>,
        Datatype::I32 => combine::<i32>,
        Datatype::U64 => combine::<u64>,
        Datatype::I64 => combine::<i64>,
        Datatype::F16 => combine::<f16>,
        Datatype::Bf16 => combine::<bf16>,
        Datatype::F32 => combine::<f32>,
        Datatype::F64 => combine::<f64>,
        Datatype::Complex64 => combine::<[f32; 2]>,
        Datatype::Complex128 => combine::<[f64; 2]>,
        Datatype::Bool => combine::<Truth>,
    };
    // SAFETY: as the caller says.
    unsafe { kernel(work) }
}
