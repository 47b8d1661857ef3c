//! What the tests ask of Linux.

use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};

pub const NO_FILE: &str = "No such file";

pub fn end_with_parent() {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

pub fn stop(child: u32) {
    let pid = Pid::from_raw(child as i32).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    assert!(waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
}

pub fn resume(child: u32) {
    kill_process(Pid::from_raw(child as i32).unwrap(), Signal::CONT).unwrap();
}

/// The processor time that this process has used.
pub fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}

pub fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// What follows `name` in a file of `/proc`.
pub fn proc_field(file: &str, name: &str) -> String {
    let text = std::fs::read_to_string(format!("/proc/{file}")).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().into()
}
