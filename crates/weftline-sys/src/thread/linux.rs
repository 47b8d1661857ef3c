//! On Linux.

use std::io;
use std::mem::MaybeUninit;
use std::num::NonZeroUsize;
use std::thread::{Builder, JoinHandle};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Starts a thread that never handles the host program's signals.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let builder = Builder::new().name(name.into());
    // A thread starts with its maker's mask, so no signal can reach it before it could block them itself.
    let _blocked = BlockedSignals::new();
    builder.spawn(work)
}

/// Blocks every signal in this thread until it is dropped.
struct BlockedSignals {
    before: libc::sigset_t,
}

impl BlockedSignals {
    fn new() -> Self {
        // SAFETY: a signal set is plain bits.
        let (mut all, mut before) = unsafe { MaybeUninit::zeroed().assume_init() };
        // SAFETY: it writes only `all`.
        unsafe { libc::sigfillset(&mut all) };
        // SAFETY: both sets are ours, and only this thread's mask changes.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before) };
        Self { before }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: it reads the set, and only this thread's mask changes.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, std::ptr::null_mut()) };
    }
}

/// Has this thread's sleeps end on time, where the system would else add some 50 µs to each.
pub fn sleep_precisely() {
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000));
}

/// An aligned address that no other running thread has. Unlike a thread-local variable in a shared library,
/// it costs no call.
#[inline(always)]
pub fn token() -> NonZeroUsize {
    let address: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the first word of a thread's control block holds its address.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) address, options(pure, readonly, nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        thread_local!(static PLACE: u64 = const { 0 });
        address = PLACE.with(|place| std::ptr::from_ref(place).addr());
    }
    // SAFETY: it is the address of something.
    unsafe { NonZeroUsize::new_unchecked(address) }
}

/// The system's number for this thread.
pub fn id() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

/// The system's name for this thread, padded with zeros.
pub fn name() -> [u8; 16] {
    let mut name = [0; 16];
    // SAFETY: it writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name
}

/// How often this thread has lost its core to another while it could still run.
pub fn involuntary_switches() -> u64 {
    // SAFETY: the struct is plain numbers.
    let mut usage: libc::rusage = unsafe { MaybeUninit::zeroed().assume_init() };
    // SAFETY: it writes only `usage`.
    unsafe { libc::getrusage(libc::RUSAGE_THREAD, &mut usage) };
    usage.ru_nivcsw as u64
}

/// The CPU that this thread is running on.
#[inline]
pub fn current_cpu() -> usize {
    sched_getcpu()
}

/// The CPUs that this thread may run on, ascending.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

/// Confines this thread, and the threads and processes that it starts, to these CPUs.
pub fn confine_to(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        if cpu >= CpuSet::MAX_CPU {
            return Err(super::no_such_cpu(cpu));
        }
        set.set(cpu);
    }
    Ok(sched_setaffinity(None, &set)?)
}

/// Confines at least this thread further.
pub fn confine_thread_to(cpu: usize) -> io::Result<()> {
    confine_to(&[cpu])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocks_sigint() -> bool {
        let mask = BlockedSignals::new();
        // SAFETY: it only reads the set.
        unsafe { libc::sigismember(&mask.before, libc::SIGINT) == 1 }
    }

    #[test]
    fn a_new_thread_has_its_name_and_blocks_signals_while_its_maker_does_not() {
        let before = blocks_sigint();
        let thread = spawn("quiet", || (name(), blocks_sigint())).unwrap();
        assert_eq!(thread.join().unwrap(), (*b"quiet\0\0\0\0\0\0\0\0\0\0\0", true));
        assert_eq!(blocks_sigint(), before);
    }
}
