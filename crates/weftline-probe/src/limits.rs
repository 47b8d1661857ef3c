//! Limits that the kernel puts on this process.

use std::{fs, io};

use rustix::process::{self, DumpableBehavior, Resource};
use rustix::thread::{self, CapabilitySet};

use crate::Unavailable;

/// A resource limit. `None` means unlimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// The limit in force.
    pub soft: Option<u64>,
    /// How far the process may raise it.
    pub hard: Option<u64>,
}

/// Bytes that this process may lock, which bounds what it can register with a network card.
pub fn locked_memory_limit() -> Limit {
    limit(Resource::Memlock)
}

/// Descriptors that this process may hold open, which bounds its peers.
pub fn descriptor_limit() -> Limit {
    limit(Resource::Nofile)
}

fn limit(resource: Resource) -> Limit {
    let limit = process::getrlimit(resource);
    Limit { soft: limit.current, hard: limit.maximum }
}

/// Whether this process and another of the same user may copy from each other's memory.
///
/// # Errors
/// What forbids it.
pub fn cross_copy() -> Result<(), Unavailable> {
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let may_trace_any =
        thread::capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::SYS_PTRACE));
    CopyRules {
        own_copy: copy_from_self(),
        yama_scope: yama.ok().and_then(|scope| scope.trim().parse().ok()).unwrap_or(0),
        may_trace_any,
        dumpable: matches!(process::dumpable_behavior(), Ok(DumpableBehavior::Dumpable)),
    }
    .verdict()
}

struct CopyRules {
    own_copy: io::Result<()>,
    yama_scope: u8,
    may_trace_any: bool,
    dumpable: bool,
}

impl CopyRules {
    fn verdict(self) -> Result<(), Unavailable> {
        // The kernel always lets a process read itself, so only a filter or a missing call fails here.
        if let Err(error) = self.own_copy {
            return Err(Unavailable::absent(
                format!("process_vm_readv is refused, probably by a seccomp filter: {error}"),
                "allow process_vm_readv and process_vm_writev in the container's seccomp profile",
            ));
        }
        let yama = |remedy| {
            Err(Unavailable::absent(
                format!("Yama's kernel.yama.ptrace_scope is {}", self.yama_scope),
                remedy,
            ))
        };
        match self.yama_scope {
            3.. => yama("set it to 0 in /etc/sysctl.d and reboot"),
            _ if self.may_trace_any => Ok(()),
            1 | 2 => yama("run `sysctl kernel.yama.ptrace_scope=0`, or grant CAP_SYS_PTRACE"),
            0 if self.dumpable => Ok(()),
            0 => Err(Unavailable::absent(
                "this process is not dumpable, as happens after a change of user",
                "call prctl(PR_SET_DUMPABLE, 1), or grant CAP_SYS_PTRACE",
            )),
        }
    }
}

fn copy_from_self() -> io::Result<()> {
    let (mut from, mut to) = (1_u8, 0_u8);
    let local = libc::iovec { iov_base: (&raw mut to).cast(), iov_len: 1 };
    let remote = libc::iovec { iov_base: (&raw mut from).cast(), iov_len: 1 };
    // SAFETY: each vector names one live byte of this frame.
    match unsafe { libc::process_vm_readv(process::getpid().as_raw_pid(), &local, 1, &remote, 1, 0) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(yama_scope: u8, may_trace_any: bool) -> CopyRules {
        CopyRules { own_copy: Ok(()), yama_scope, may_trace_any, dumpable: true }
    }

    #[test]
    fn capability_overrides_every_yama_scope_but_the_last() {
        let allowed = |capable| [0, 1, 2, 3].map(|scope| rules(scope, capable).verdict().is_ok());
        assert_eq!(allowed(false), [true, false, false, false]);
        assert_eq!(allowed(true), [true, true, true, false]);
    }

    #[test]
    fn each_obstacle_is_named() {
        let reason = |rules: CopyRules| rules.verdict().unwrap_err().reason;
        let refused = Err(io::Error::from_raw_os_error(libc::EPERM));
        assert!(reason(CopyRules { own_copy: refused, ..rules(0, true) }).contains("seccomp"));
        assert!(reason(rules(1, false)).contains("ptrace_scope is 1"));
        assert!(reason(CopyRules { dumpable: false, ..rules(0, false) }).contains("not dumpable"));
    }
}
