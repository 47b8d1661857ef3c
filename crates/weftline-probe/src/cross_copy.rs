//! Whether one process may copy from another's memory, and what forbids it.

use std::io;

use weftline_sys::limits;
use weftline_sys::process::{CopyError, read_memory};

use crate::Unavailable;

/// Whether this process and another of the same user and launcher may copy from each other's memory.
///
/// # Errors
/// What forbids it.
pub fn cross_copy() -> Result<(), Unavailable> {
    CopyRules {
        own_copy: copy_from_self(),
        yama_scope: limits::ptrace_scope(),
        may_trace_any: limits::may_trace_any_process(),
        dumpable: limits::is_dumpable(),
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
            2 => yama("run `sysctl kernel.yama.ptrace_scope=1`, or grant CAP_SYS_PTRACE"),
            0 | 1 if self.dumpable => Ok(()),
            0 | 1 => Err(Unavailable::absent(
                "this process is not dumpable, as happens after a change of user",
                "call prctl(PR_SET_DUMPABLE, 1), or grant CAP_SYS_PTRACE",
            )),
        }
    }
}

fn copy_from_self() -> io::Result<()> {
    let (from, mut to) = ([1_u8], [0_u8]);
    let remote = [from.as_ptr().expose_provenance(), from.len()];
    match read_memory(std::process::id() as i32, &mut [to.as_mut_slice().into()], &[remote]) {
        Ok(_) => Ok(()),
        Err(CopyError::BadRange(error) | CopyError::Refused(error)) => Err(error),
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
        assert_eq!(allowed(false), [true, true, false, false]);
        assert_eq!(allowed(true), [true, true, true, false]);
    }

    #[test]
    fn each_obstacle_is_named() {
        let reason = |rules: CopyRules| rules.verdict().unwrap_err().reason;
        let refused = Err(io::ErrorKind::PermissionDenied.into());
        assert!(reason(CopyRules { own_copy: refused, ..rules(0, true) }).contains("seccomp"));
        assert!(reason(rules(2, false)).contains("ptrace_scope is 2"));
        assert!(reason(CopyRules { dumpable: false, ..rules(0, false) }).contains("not dumpable"));
    }
}
