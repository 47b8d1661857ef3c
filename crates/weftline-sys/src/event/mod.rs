//! Descriptors that become readable when another thread says so, or when a time has passed.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::descriptor::AsFd;
    use crate::poll::{is_readable, wait_readable};

    #[test]
    fn one_clear_undoes_every_raise() {
        let event = Event::new().unwrap();
        assert!(!is_readable(&event));
        event.raise();
        event.raise();
        assert!(is_readable(&event));
        event.clear();
        assert!(!is_readable(&event));
    }

    #[test]
    fn a_timer_with_no_delay_goes_off_and_setting_it_clears_it() {
        let timer = Timer::new().unwrap();
        for later in [None, Some(Duration::MAX)] {
            timer.set(Some(Duration::ZERO));
            assert!(wait_readable([timer.as_fd()], Some(Duration::from_secs(60))).unwrap());
            timer.set(later);
            assert!(!is_readable(&timer));
        }
    }
}
