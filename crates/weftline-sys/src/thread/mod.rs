//! Starting the library's own threads, and what the scheduler knows of the calling one.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;

/// Lets all that came before finish, and then spends about this many cycles. A pause instruction is too coarse
/// for that, and its length differs tenfold between processors. A bare loop takes twice as long when it is badly
/// aligned, or the core's other thread is busy; a chain of multiplications does not.
#[inline(always)]
pub fn delay(cycles: u32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64, and the rest touches one register.
    unsafe {
        std::arch::x86_64::_mm_lfence();
        let mut product = 1u64;
        for _ in 0..cycles / 12 {
            std::arch::asm!(".rept 4", "imul {0}, {0}", ".endr", inout(reg) product, options(nomem, nostack));
        }
        if cycles >= 12 {
            std::arch::x86_64::_mm_lfence();
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    for _ in 0..cycles / 32 {
        std::hint::spin_loop();
    }
}

fn no_such_cpu(cpu: usize) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidInput, format!("there is no CPU {cpu}"))
}
