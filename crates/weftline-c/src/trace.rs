//! Tracing. `cargo header` makes `include/weftline_trace.h` from this file and the table of operations.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::LazyLock;

use weftline::Error;
use weftline::trace::{self, Op, Ops, Phase, RangeId, Record, Tool};

use crate::boundary::{call, create, free, given, offer, out, text};
use crate::status::weftline_status;

/// A set of operations: `WEFTLINE_TRACE_BIT(op)` for each, or whole domains, joined with `|`.
pub type weftline_trace_ops = u64;

/// A callback's phase: before the call does anything. A marker has only this one.
pub const WEFTLINE_TRACE_ENTER: c_int = 0;
/// A callback's phase: after the call has done everything.
pub const WEFTLINE_TRACE_EXIT: c_int = 1;

/// One call, activity or marker. Later releases may add fields at its end.
#[repr(C)]
pub struct weftline_trace_record {
    /// The size of this struct in the library that made it.
    pub size: usize,
    /// What it is: a `WEFTLINE_TRACE_OP_` number.
    pub op: u32,
    /// The kernel's number for the thread that recorded it.
    pub thread: u32,
    /// When it began, in nanoseconds of `CLOCK_MONOTONIC`.
    pub begin_ns: u64,
    /// When it ended. For a moment, and on entry to a call, it is `begin_ns`.
    pub end_ns: u64,
    /// The same for a call and for the activity that it set off. It is 0 if no traced call did.
    pub correlation: u64,
    /// The operation's values, as `weftline_trace_arg_name` names them, and then zeros.
    pub values: [u64; 8],
    /// A name as the program gave it. It has no terminator, and need not be UTF-8.
    pub text: *const c_char,
    /// Its length in bytes.
    pub text_len: usize,
}

/// A tool's registration.
pub struct weftline_trace_tool(Tool);

/// Hears of one end of a call, on the thread that makes it. It must not use that call's endpoint.
/// The record lasts until it returns.
pub type weftline_trace_callback =
    Option<unsafe extern "C" fn(phase: c_int, record: *const weftline_trace_record, user: *mut c_void)>;

/// Gets some records of one thread, in the order that they ended. They last until it returns.
pub type weftline_trace_consumer = Option<
    unsafe extern "C" fn(records: *const *const weftline_trace_record, count: usize, user: *mut c_void),
>;

impl From<&Record<'_>> for weftline_trace_record {
    fn from(record: &Record<'_>) -> Self {
        let &Record { op, thread, begin_ns, end_ns, correlation, values, text, .. } = record;
        let (size, text_len, text) = (size_of::<Self>(), text.len(), text.as_ptr().cast());
        Self { size, op: op as u32, thread, begin_ns, end_ns, correlation, values, text, text_len }
    }
}

fn op_of(number: u32) -> Option<Op> {
    Op::from_number(number.try_into().ok()?)
}

/// # Safety
/// `name` is null, or a C string that outlives the result.
unsafe fn bytes_of<'a>(name: *const c_char) -> &'a [u8] {
    // SAFETY: as the caller says.
    if name.is_null() { &[] } else { unsafe { CStr::from_ptr(name) }.to_bytes() }
}

fn terminated(name: Option<&str>) -> *const c_char {
    static NAMES: LazyLock<Vec<CString>> = LazyLock::new(|| {
        let names = Op::ALL.iter().flat_map(|op| op.args().iter().map(|arg| arg.name()).chain([op.name()]));
        names.flat_map(CString::new).collect()
    });
    NAMES.iter().find(|known| known.to_str().ok() == name).map_or(std::ptr::null(), |known| known.as_ptr())
}

/// Has `callback` called as each of these calls begins and ends, and at each of these markers. What it
/// calls is not called back. Activities have no callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_subscribe(
    ops: weftline_trace_ops,
    callback: weftline_trace_callback,
    user: *mut c_void,
    tool: *mut *mut weftline_trace_tool,
) -> weftline_status {
    let user = user.expose_provenance();
    let subscribe = || {
        let callback = callback.ok_or_else(|| Error::Invalid("`callback` is null".into()))?;
        Ok(weftline_trace_tool(trace::subscribe(Ops::from_bits(ops), move |phase, record| {
            let phase = if phase == Phase::Enter { WEFTLINE_TRACE_ENTER } else { WEFTLINE_TRACE_EXIT };
            // SAFETY: by the contract it may be called until the tool is freed.
            unsafe { callback(phase, &record.into(), std::ptr::with_exposed_provenance_mut(user)) }
        })))
    };
    // SAFETY: the contract.
    unsafe { create(tool, "tool", subscribe) }
}

/// Has `consumer` given the records of these operations, on the library's collecting thread or in
/// `weftline_trace_flush`. If it is too slow the buffers fill, and records are dropped and counted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_collect(
    ops: weftline_trace_ops,
    consumer: weftline_trace_consumer,
    user: *mut c_void,
    tool: *mut *mut weftline_trace_tool,
) -> weftline_status {
    let user = user.expose_provenance();
    let collect = || {
        let consumer = consumer.ok_or_else(|| Error::Invalid("`consumer` is null".into()))?;
        Ok(weftline_trace_tool(trace::collect(Ops::from_bits(ops), move |batch| {
            let records: Vec<weftline_trace_record> = batch.records.iter().map(Into::into).collect();
            let list: Vec<_> = records.iter().map(std::ptr::from_ref).collect();
            // SAFETY: by the contract it may be called until the tool is freed.
            unsafe { consumer(list.as_ptr(), list.len(), std::ptr::with_exposed_provenance_mut(user)) }
        })))
    };
    // SAFETY: the contract.
    unsafe { create(tool, "tool", collect) }
}

/// Changes what a tool hears of, from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_select(
    tool: *mut weftline_trace_tool,
    ops: weftline_trace_ops,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { given(tool, "tool") }.map(|tool| tool.0.select(Ops::from_bits(ops))))
}

/// Delivers what is outstanding, and ends a tool. Unless a tool's code calls this, it waits for that
/// tool's code to return on every thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_tool_free(tool: *mut weftline_trace_tool) {
    // SAFETY: the contract.
    unsafe { free(tool) }
}

/// Changes what goes to the file that `WEFTLINE_TRACE` asked for: 0 pauses it.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_trace_select_for_file(ops: weftline_trace_ops) {
    trace::select_for_file(Ops::from_bits(ops));
}

/// Reads a list such as "api,marker,-poll".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_parse_ops(
    list: *const c_char,
    ops: *mut weftline_trace_ops,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (list, ops) = unsafe { (text(list, "list")?, out(ops, "ops")?) };
        ops.write(list.parse::<Ops>().map_err(|error| Error::Invalid(error.to_string()))?.to_bits());
        Ok(())
    })
}

/// Gives the file and the collecting tools every record made so far. In a tool's code it does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_trace_flush() {
    trace::flush();
}

/// How many records this process has lost to a full buffer or a full disk.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_trace_dropped() -> u64 {
    trace::dropped()
}

/// An operation's name, which is static; or null if there is no such operation.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_trace_op_name(op: u32) -> *const c_char {
    terminated(op_of(op).map(Op::name))
}

/// The name of one of an operation's values, which is static; or null past the last.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_trace_arg_name(op: u32, index: usize) -> *const c_char {
    terminated(op_of(op).and_then(|op| op.args().get(index)).map(|arg| arg.name()))
}

/// Prints a record as `send(peer=1, tag=7, ...)`. As `snprintf` does, it writes at most `size` bytes
/// with the terminator, and returns the whole text's length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_format(
    record: *const weftline_trace_record,
    buffer: *mut c_char,
    size: usize,
) -> usize {
    // SAFETY: by the contract it is null or one that we gave, and its text is still there.
    let line = unsafe { record.as_ref() }.and_then(|record| unsafe {
        let text = crate::boundary::slice(record.text.cast(), record.text_len, "text").ok()?;
        Some(Record::new(op_of(record.op)?, record.values, text).to_string())
    });
    let line = line.unwrap_or_default();
    // SAFETY: the contract. It refuses a buffer that is null or empty.
    let _ = unsafe {
        crate::boundary::write_text(&line[..line.floor_char_boundary(size.saturating_sub(1))], buffer, size)
    };
    line.len()
}

/// Ties `id` to each call that this thread makes until the matching `weftline_trace_pop_id`: each gets
/// a `WEFTLINE_TRACE_OP_EXTERNAL` record with its correlation id.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_trace_push_id(id: u64) {
    trace::push_external_id(id);
}

/// Undoes the latest `weftline_trace_push_id`, and stores its id unless `id` is null. It returns
/// false if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_pop_id(id: *mut u64) -> bool {
    // SAFETY: the contract.
    trace::pop_external_id().map(|popped| unsafe { offer(id, popped) }).is_some()
}

/// As `weftline_trace_pop_id`, but leaves the id there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_current_id(id: *mut u64) -> bool {
    // SAFETY: the contract.
    trace::external_id().map(|current| unsafe { offer(id, current) }).is_some()
}

/// Marks this moment on this thread's track.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_mark(name: *const c_char) {
    // SAFETY: the contract.
    trace::mark(unsafe { bytes_of(name) });
}

/// Begins a range inside this thread's open ones, and returns how many of those there are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_push_range(name: *const c_char) -> c_int {
    // SAFETY: the contract.
    trace::push_range(unsafe { bytes_of(name) }).try_into().unwrap_or(c_int::MAX)
}

/// Ends this thread's innermost range, and returns what its push did; or -1 if none is open.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_trace_pop_range() -> c_int {
    trace::pop_range().map_or(-1, |depth| depth.try_into().unwrap_or(c_int::MAX))
}

/// Begins a range that need not nest, and returns its id, which is never 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_trace_start_range(name: *const c_char) -> u64 {
    // SAFETY: the contract.
    trace::start_range(unsafe { bytes_of(name) }).0
}

/// Ends it, from any thread.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_trace_stop_range(id: u64) {
    trace::stop_range(RangeId(id));
}
