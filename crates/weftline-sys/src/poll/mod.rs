//! Waiting for descriptors to become ready. Readiness is by level.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod relay;
#[cfg(windows)]
mod windows;

use std::time::Duration;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::relay::{AsyncHandle, Pollable};
#[cfg(windows)]
pub use self::windows::*;
use crate::descriptor::AsFd;

/// `POLLOUT`, as the system's `poll` has it.
pub const WRITABLE: u16 = if cfg!(windows) { 0x10 } else { 4 };

/// What makes a descriptor ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Nothing: it is not in the set.
    None,
    /// Input, its end, or an error.
    Read,
    /// Those, or room to write.
    ReadWrite,
}

/// Whether `descriptor` is readable now.
pub fn is_readable(descriptor: impl AsFd) -> bool {
    wait_readable([descriptor.as_fd()], Some(Duration::ZERO)).unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Event;

    fn ready(set: &PollSet) -> Vec<u64> {
        let mut tokens = Vec::new();
        set.for_each_ready(|token| tokens.push(token));
        assert_eq!(is_readable(set), !tokens.is_empty());
        tokens
    }

    #[test]
    fn a_descriptor_is_reported_while_it_is_ready_for_what_was_asked() {
        let (set, event) = (PollSet::new().unwrap(), Event::new().unwrap());
        set.add(&event, 7).unwrap();
        assert_eq!(set.add(&event, 7).unwrap_err().kind(), std::io::ErrorKind::AlreadyExists);
        assert_eq!(ready(&set), []);

        set.change(&event, u64::MAX, Interest::Read, Interest::ReadWrite).unwrap();
        // Only on Linux has an event room to write.
        assert_eq!(ready(&set), Vec::from_iter(crate::IS_LINUX.then_some(u64::MAX)));

        set.change(&event, 7, Interest::ReadWrite, Interest::Read).unwrap();
        event.raise();
        assert!(wait_readable([set.as_fd()], Some(Duration::from_secs(60))).unwrap());
        assert_eq!((ready(&set), ready(&set)), (vec![7], vec![7]));

        set.remove(&event).unwrap();
        assert_eq!(ready(&set), []);
    }
}
