//! The limits that the system puts on this process, and the privileges that lift them.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;

/// A resource limit. `None` means unlimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// The limit in force.
    pub soft: Option<u64>,
    /// How far the process may raise it.
    pub hard: Option<u64>,
}

/// Whether this much memory could be allocated now.
pub fn can_allocate(bytes: usize) -> bool {
    let mut room = Vec::<u8>::new();
    // The compiler would leave out an allocation that nothing looks at.
    room.try_reserve_exact(bytes).is_ok() && std::hint::black_box(&room).capacity() >= bytes
}
