//! On Linux.

use std::io;

use rustix::process::{self, DumpableBehavior, Resource};
use rustix::thread::{CapabilitySet, capabilities};

use super::Limit;

/// Bytes that this process may lock, which bounds what it can register with a network card.
pub fn locked_memory_limit() -> Limit {
    limit(Resource::Memlock)
}

/// Descriptors that this process may hold open, which bounds its peers.
pub fn descriptor_limit() -> Limit {
    limit(Resource::Nofile)
}

/// Raises the soft limit on descriptors to `wanted`, or as far towards it as it may go. It is for a program to call, and
/// never a library.
pub fn raise_descriptor_limit(wanted: u64) -> io::Result<()> {
    let Limit { soft, hard } = descriptor_limit();
    let current = soft.map(|soft| soft.max(wanted.min(hard.unwrap_or(u64::MAX))));
    Ok(process::setrlimit(Resource::Nofile, process::Rlimit { current, maximum: hard })?)
}

/// Bytes that this process may map, or that may be its data if that is less.
pub fn memory_limit() -> Option<u64> {
    limit(Resource::As).soft.into_iter().chain(limit(Resource::Data).soft).min()
}

/// Fails if a file of this length would pass the process's limit, for which the kernel would send it a signal.
pub(crate) fn check_file_size(len: u64) -> io::Result<()> {
    match limit(Resource::Fsize).soft {
        Some(most) if len > most => Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("this process may make no file of more than {most} bytes; raise that with `ulimit -f`"),
        )),
        _ => Ok(()),
    }
}

/// Whether [`locked_memory_limit`] does not apply to this process.
pub fn may_lock_any_memory() -> bool {
    has_capability(CapabilitySet::IPC_LOCK)
}

/// Whether this process has the privilege to debug any other.
pub fn may_trace_any_process() -> bool {
    has_capability(CapabilitySet::SYS_PTRACE)
}

/// Whether this process lets others of its user debug it.
pub fn is_dumpable() -> bool {
    matches!(process::dumpable_behavior(), Ok(DumpableBehavior::Dumpable))
}

/// How far Yama restricts debugging, from 0 for not at all to 3 for wholly.
pub fn ptrace_scope() -> u8 {
    crate::host::read_line("/proc/sys/kernel/yama/ptrace_scope").parse().unwrap_or(0)
}

fn limit(resource: Resource) -> Limit {
    let limit = process::getrlimit(resource);
    Limit { soft: limit.current, hard: limit.maximum }
}

fn has_capability(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|own| own.effective.contains(capability))
}
