//! On Windows, which has none of these limits.

use std::io;

use super::Limit;

const NONE: Limit = Limit { soft: None, hard: None };

/// Bytes that this process may lock.
pub fn locked_memory_limit() -> Limit {
    NONE
}

/// Descriptors that this process may hold open.
pub fn descriptor_limit() -> Limit {
    NONE
}

/// It has nothing to do.
pub fn raise_descriptor_limit(_wanted: u64) -> io::Result<()> {
    Ok(())
}

/// Bytes that this process may map.
pub fn memory_limit() -> Option<u64> {
    None
}

/// Whether [`locked_memory_limit`] does not apply to this process.
pub fn may_lock_any_memory() -> bool {
    true
}

/// Whether this process is known to have the privilege to debug any other.
pub fn may_trace_any_process() -> bool {
    false
}

/// Whether this process lets others of its user debug it.
pub fn is_dumpable() -> bool {
    true
}

/// How far debugging is restricted, where 0 is not at all.
pub fn ptrace_scope() -> u8 {
    0
}
