//! The seccomp filter of a strict container.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// Has these system calls fail with `EPERM` in this thread, and in all that it starts from now on.
pub fn forbid_system_calls(numbers: &[i64]) {
    forbid(numbers.iter().map(|&number| (number, Vec::new())).collect());
}

/// The same for one system call, but only with this first argument.
pub fn forbid_system_call_with(number: i64, first_argument: u64) {
    let condition = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, first_argument);
    forbid([(number, vec![SeccompRule::new(vec![condition.unwrap()]).unwrap()])].into());
}

fn forbid(rules: BTreeMap<i64, Vec<SeccompRule>>) {
    const EPERM: u32 = 1;
    let processor = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(EPERM), processor);
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}
