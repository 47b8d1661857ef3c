//! Descriptors that one thread makes readable for another, and sleeping on them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

fn time_until(deadline: Instant) -> Timespec {
    // A timer takes zero to mean never.
    let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
    left.try_into().unwrap_or(Timespec { tv_sec: i32::MAX.into(), tv_nsec: 0 })
}

/// Sleeps until a descriptor is readable, the deadline passes, or a signal is handled.
pub(crate) fn sleep<const N: usize>(descriptors: [BorrowedFd<'_>; N], deadline: Option<Instant>) {
    let mut watched = descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
    let _ = rustix::event::poll(&mut watched, deadline.map(time_until).as_ref());
}

/// Readable from `raise` until `clear`.
pub(crate) struct Signal(OwnedFd);

impl Signal {
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn raise(&self) {
        // It fails only when it is raised already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What the user's own event loop waits for, beyond the links.
pub(crate) struct Alarms {
    /// The helper has finished something that the user has yet to see.
    pub finished: Signal,
    timer: OwnedFd,
}

impl Alarms {
    /// With the descriptor that is readable when `links` or either of these is.
    pub fn new(links: BorrowedFd<'_>) -> io::Result<(Self, OwnedFd)> {
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let (alarms, all) =
            (Self { finished: Signal::new()?, timer }, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        for part in [links, alarms.finished.as_fd(), alarms.timer.as_fd()] {
            epoll::add(&all, part, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok((alarms, all))
    }

    /// Also clears a timer that has gone off.
    pub fn set_timer(&self, deadline: Option<Instant>) {
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: deadline.map(time_until).unwrap_or_default(),
        };
        // It fails only for arguments that are wrong.
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }
}
