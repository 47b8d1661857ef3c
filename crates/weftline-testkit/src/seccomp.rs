//! The seccomp filter of a strict container.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Has these system calls fail with `EPERM` in this thread, and in all that it starts from now on.
pub fn forbid_system_calls(numbers: &[i64]) {
    const EPERM: u32 = 1;
    let rules = numbers.iter().map(|&number| (number, Vec::new())).collect();
    let processor = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(EPERM), processor);
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}
