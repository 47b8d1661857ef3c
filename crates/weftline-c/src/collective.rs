//! A group's collectives.

use std::ffi::{c_int, c_void};

use weftline::group::{Collective, Datatype, Group, Handle, Kind, Operands, Reduction};
use weftline::{Error, Result, Wait};

use crate::boundary::{bytes, call, create, given, given_mut, slice, take, timeout};
use crate::group::weftline_group;
use crate::options::{WEFTLINE_ASYNC, weftline_options};
use crate::status::{WEFTLINE_IN_PROGRESS, fail, weftline_status};

/// Which collective.
pub type weftline_collective_kind = u32;
/// Ends once every rank has called it.
pub const WEFTLINE_BARRIER: weftline_collective_kind = 0;
/// Every rank gets the root's input.
pub const WEFTLINE_BROADCAST: weftline_collective_kind = 1;
/// The root gets every rank's input, combined.
pub const WEFTLINE_REDUCE: weftline_collective_kind = 2;
/// Every rank gets that.
pub const WEFTLINE_ALL_REDUCE: weftline_collective_kind = 3;
/// The root gets each rank's input, as a block of its output.
pub const WEFTLINE_GATHER: weftline_collective_kind = 4;
/// Every rank gets those.
pub const WEFTLINE_ALL_GATHER: weftline_collective_kind = 5;
/// Each rank gets its block of the root's input.
pub const WEFTLINE_SCATTER: weftline_collective_kind = 6;
/// Each rank gets its block of every rank's input, combined.
pub const WEFTLINE_REDUCE_SCATTER: weftline_collective_kind = 7;
/// Each rank gets its block of each rank's input, as a block of its output.
pub const WEFTLINE_ALL_TO_ALL: weftline_collective_kind = 8;

/// The type of a collective's elements.
pub type weftline_datatype = u32;
/// `uint8_t`.
pub const WEFTLINE_UINT8: weftline_datatype = 0;
/// `int8_t`.
pub const WEFTLINE_INT8: weftline_datatype = 1;
/// `uint16_t`.
pub const WEFTLINE_UINT16: weftline_datatype = 2;
/// `int16_t`.
pub const WEFTLINE_INT16: weftline_datatype = 3;
/// `uint32_t`.
pub const WEFTLINE_UINT32: weftline_datatype = 4;
/// `int32_t`.
pub const WEFTLINE_INT32: weftline_datatype = 5;
/// `uint64_t`.
pub const WEFTLINE_UINT64: weftline_datatype = 6;
/// `int64_t`.
pub const WEFTLINE_INT64: weftline_datatype = 7;
/// IEEE half precision.
pub const WEFTLINE_FLOAT16: weftline_datatype = 8;
/// The top half of a `float`.
pub const WEFTLINE_BFLOAT16: weftline_datatype = 9;
/// `float`.
pub const WEFTLINE_FLOAT32: weftline_datatype = 10;
/// `double`.
pub const WEFTLINE_FLOAT64: weftline_datatype = 11;
/// Two of `float`.
pub const WEFTLINE_COMPLEX64: weftline_datatype = 12;
/// Two of `double`.
pub const WEFTLINE_COMPLEX128: weftline_datatype = 13;
/// One byte, which is true unless it is zero.
pub const WEFTLINE_BOOL: weftline_datatype = 14;

/// How the ranks' elements are combined. Integers wrap.
pub type weftline_reduction = u32;
/// For truths it is "or".
pub const WEFTLINE_SUM: weftline_reduction = 0;
/// The sum over the number of ranks.
pub const WEFTLINE_AVERAGE: weftline_reduction = 1;
/// For truths it is "and".
pub const WEFTLINE_PRODUCT: weftline_reduction = 2;
/// It is a NaN if any is.
pub const WEFTLINE_MIN: weftline_reduction = 3;
/// It is a NaN if any is.
pub const WEFTLINE_MAX: weftline_reduction = 4;
/// For integers and truths.
pub const WEFTLINE_BIT_AND: weftline_reduction = 5;
/// For integers and truths.
pub const WEFTLINE_BIT_OR: weftline_reduction = 6;
/// For integers and truths.
pub const WEFTLINE_BIT_XOR: weftline_reduction = 7;

/// One rank's part in a collective. Start from `{sizeof(weftline_collective)}`. What a kind or a rank does not have is
/// ignored.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct weftline_collective {
    /// `sizeof(weftline_collective)`, so that later releases can add fields.
    pub size: usize,
    /// `WEFTLINE_BARRIER`, or one of those after it.
    pub kind: weftline_collective_kind,
    /// `WEFTLINE_UINT8`, or one of those after it.
    pub datatype: weftline_datatype,
    /// `WEFTLINE_SUM`, or one of those after it.
    pub reduction: weftline_reduction,
    /// A rank.
    pub root: usize,
    /// If it is null or the output itself, and its count is 0 or the output's, the collective is in place. Where the output
    /// has a block for each rank, the other side is then this rank's own. Otherwise the two must not overlap.
    pub input: *const c_void,
    /// Its elements, in all.
    pub input_count: usize,
    /// Where the result goes.
    pub output: *mut c_void,
    /// Its elements, in all.
    pub output_count: usize,
    /// The elements of each rank's block of the input, which lie end to end. With null they are equal.
    pub input_counts: *const usize,
    /// The same for the output.
    pub output_counts: *const usize,
}

/// A collective that is under way. One thread may use it at a time.
pub struct weftline_handle(Handle<()>);

#[inline(always)]
fn one_of<T: Copy>(all: &[T], number: u32, name: &str) -> Result<T> {
    all.get(number as usize)
        .copied()
        .ok_or_else(|| Error::Invalid(format!("no {name} has the number {number}")))
}

impl weftline_collective {
    #[inline(always)]
    fn of(
        kind: weftline_collective_kind,
        output: *mut c_void,
        count: usize,
        datatype: weftline_datatype,
    ) -> Self {
        let (input, input_counts, output_counts) = (std::ptr::null(), std::ptr::null(), std::ptr::null());
        let (size, output_count) = (size_of::<Self>(), count);
        Self {
            size,
            kind,
            datatype,
            reduction: 0,
            root: 0,
            input,
            input_count: 0,
            output,
            output_count,
            input_counts,
            output_counts,
        }
    }

    /// # Safety
    /// The contract.
    unsafe fn read(this: *const Self) -> Result<Self> {
        // SAFETY: as the caller says. The size comes first in every release.
        unsafe {
            if *given(this.cast::<usize>(), "collective")? != size_of::<Self>() {
                return Err(Error::Invalid(
                    "the collective's size is not sizeof(weftline_collective)".into(),
                ));
            }
            Ok(*this)
        }
    }

    /// Shows `start` the collective as Rust has it.
    ///
    /// # Safety
    /// The contract.
    #[inline(always)]
    unsafe fn with<T>(
        self,
        (group, options): (*mut weftline_group, *const weftline_options),
        start: impl FnOnce(&Group, Collective<'_>, Operands<'_>) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: as the caller says.
        let (group, options) = unsafe { (&given(group, "group")?.0, weftline_options::read(options)?) };
        if options.has(WEFTLINE_ASYNC) {
            return Err(Error::Invalid(
                "a collective takes no WEFTLINE_ASYNC: use weftline_group_start".into(),
            ));
        }
        let (kind, datatype) =
            (one_of(Kind::ALL, self.kind, "collective")?, one_of(Datatype::ALL, self.datatype, "datatype")?);
        let counts = |counts: *const usize| {
            // SAFETY: as the caller says.
            (!counts.is_null()).then(|| unsafe { slice(counts, group.size(), "counts") }).transpose()
        };
        let collective =
            Collective::new(kind, self.root, one_of(Reduction::ALL, self.reduction, "reduction")?);
        let side = |start, count: usize, name| {
            bytes(start, count.saturating_mul(datatype.size()), name).map(|it| [it])
        };
        let output = side(self.output, self.output_count, "output")?;
        let is_in_place = (self.input.is_null() || self.input == self.output)
            && [0, self.output_count].contains(&self.input_count);
        let input = (!is_in_place).then(|| side(self.input, self.input_count, "input")).transpose()?;
        let (mut given, mut taken) = (counts(self.input_counts)?, counts(self.output_counts)?);
        if is_in_place {
            (given, taken) = (given.or(taken), taken.or(given));
        }
        let (mut operands, post) =
            (Operands::new(datatype, input.as_ref().map(|it| &it[..]), &output), options.post());
        (operands.location, operands.after) = (post.location, post.after);
        start(group, collective.both_counts(given, taken), operands)
    }

    #[inline(always)]
    unsafe fn run(self, group: *mut weftline_group, options: *const weftline_options) -> Result<()> {
        // SAFETY: as the caller says.
        unsafe {
            self.with(
                (group, options),
                #[inline(always)]
                |group, collective, operands| group.run_raw(collective, operands),
            )
        }
    }
}

/// Runs a collective to its end. Of the options, those for GPU memory count.
///
/// Once one has failed, so do all that follow it, on every rank. The status is then `WEFTLINE_PEER_FAILED`,
/// `WEFTLINE_MISMATCH`, `WEFTLINE_TIMED_OUT` or `WEFTLINE_CANCELLED`, and `weftline_last_error` names the ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_run(
    group: *mut weftline_group,
    collective: *const weftline_collective,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { weftline_collective::read(collective)?.run(group, options) })
}

/// Starts one, which goes on while the caller computes. Its memory is in use until `weftline_handle_wait` has ended it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_group_start(
    group: *mut weftline_group,
    collective: *const weftline_collective,
    options: *const weftline_options,
    handle: *mut *mut weftline_handle,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(handle, "handle", || {
            weftline_collective::read(collective)?
                .with((group, options), |group, collective, operands| {
                    group.start_raw(collective, operands, ())
                })
                .map(weftline_handle)
        })
    }
}

/// Waits for a collective. Unless the status is `WEFTLINE_IN_PROGRESS`, it has ended and the handle has been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_handle_wait(
    handle: *mut weftline_handle,
    timeout_ms: c_int,
) -> weftline_status {
    let mut is_over = true;
    // SAFETY: the contract.
    let status = call(|| unsafe {
        let outcome =
            given_mut(handle, "handle")?.0.wait_for(timeout(timeout_ms).unwrap_or(std::time::Duration::MAX));
        is_over = outcome.is_some();
        outcome.inspect(|_| drop(take(handle))).unwrap_or(Ok(()))
    });
    if is_over { status } else { fail(WEFTLINE_IN_PROGRESS, "the collective is still under way".into()) }
}

/// Waits until every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_barrier(group: *mut weftline_group) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { given(group, "group") }?.0.barrier())
}

/// Replaces every rank's `len` bytes with the root's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_broadcast(
    group: *mut weftline_group,
    bytes: *mut c_void,
    len: usize,
    root: usize,
) -> weftline_status {
    let collective = weftline_collective {
        root,
        ..weftline_collective::of(WEFTLINE_BROADCAST, bytes, len, WEFTLINE_UINT8)
    };
    // SAFETY: the contract.
    call(
        #[inline(always)]
        || unsafe { collective.run(group, std::ptr::null()) },
    )
}

/// Gives every rank the `count` elements of all ranks' inputs, combined. The input may be the output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_all_reduce(
    group: *mut weftline_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    datatype: weftline_datatype,
    reduction: weftline_reduction,
) -> weftline_status {
    let in_place = weftline_collective::of(WEFTLINE_ALL_REDUCE, output, count, datatype);
    // SAFETY: the contract.
    call(|| unsafe {
        weftline_collective { input, input_count: count, reduction, ..in_place }.run(group, std::ptr::null())
    })
}

#[test]
fn the_numbers_are_those_of_rust() {
    assert_eq!(
        [WEFTLINE_ALL_REDUCE, WEFTLINE_ALL_TO_ALL],
        [Kind::AllReduce, Kind::AllToAll].map(|it| it as u32)
    );
    assert_eq!([WEFTLINE_INT64, WEFTLINE_BOOL], [Datatype::I64, Datatype::Bool].map(|it| it as u32));
    assert_eq!([WEFTLINE_MIN, WEFTLINE_BIT_XOR], [Reduction::Min, Reduction::Xor].map(|it| it as u32));
}
