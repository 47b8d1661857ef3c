//! The eager budget: one pool of memory for the messages of all peers that wait for a receive.
//!
//! A peer's credit is a window on what is still free. The windows shrink as the pool fills, and together they
//! come to about what is left. What is on its way when the pool fills is kept too.

/// The most credit that a peer has at once.
const MAX_WINDOW: usize = 1 << 20;
/// What a waiting message takes beside its buffer: its node, and a run of its own.
pub(super) const MESSAGE_BYTES: usize = 168;

/// Room for a message whose bytes the engine fetches ahead of its receive.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reservation {
    Bytes(usize),
    /// For the one message that may be longer than the pool, since a receive has shown that its user has room.
    Outsize,
}

#[derive(Debug, Default)]
pub(crate) struct Budget {
    size: usize,
    /// What the waiting messages take, whether or not their senders are still there.
    waiting: usize,
    /// What is reserved. It narrows no window, since a stopped sender may hold it for long.
    reserved: usize,
    has_outsize: bool,
    /// How many channels there are.
    peers: usize,
    /// The sum of the shares that [`Budget::widen`] has given. It never exceeds half of `size`.
    shares: usize,
    warning: Warning,
}

/// That the pool is full is said once, until it has been nearly empty again.
#[derive(Debug, Default, PartialEq, Eq)]
enum Warning {
    #[default]
    Ready,
    Due,
    Given,
}

impl Budget {
    pub fn new(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn used(&self) -> usize {
        self.waiting + self.reserved
    }

    fn free(&self) -> usize {
        self.size.saturating_sub(self.waiting)
    }

    #[inline(always)]
    pub(super) fn charge(&mut self, bytes: usize) {
        self.waiting += bytes;
    }

    #[inline(always)]
    pub(super) fn refund(&mut self, bytes: usize) {
        self.waiting -= bytes;
    }

    pub fn add_peer(&mut self) {
        self.peers += 1;
    }

    pub fn remove_peer(&mut self, share: usize) {
        (self.peers, self.shares) = (self.peers - 1, self.shares - share);
    }

    /// Well under an equal part, because a quiet peer keeps the window that it got when there were fewer.
    fn common_share(&self) -> usize {
        self.size / (4 * self.peers.max(1) - 3)
    }

    /// The credit that a peer with this share of its own may have now.
    pub fn window(&self, share: usize) -> usize {
        let share = (self.common_share() + share).min(self.size);
        MAX_WINDOW.min((share as u128 * self.free() as u128 / self.size as u128) as usize)
    }

    /// Adds to the share of a peer that has run short, so that a few busy peers among many quiet ones are not slowed.
    pub fn widen(&mut self, share: &mut usize) {
        let wanted = MAX_WINDOW.saturating_sub(self.common_share() + *share);
        let more = wanted.min((self.size / 2 - self.shares) / 2);
        (*share, self.shares) = (*share + more, self.shares + more);
    }

    /// Whether a peer that asks may send a message of this cost, whatever its window.
    pub fn admits(&mut self, cost: usize) -> bool {
        let is_full = cost > self.free();
        if self.waiting <= self.size / 8 {
            self.warning = Warning::Ready;
        } else if is_full && self.warning == Warning::Ready && self.waiting > self.size / 2 {
            self.warning = Warning::Due;
        }
        !is_full
    }

    /// Whether it is time to say that senders are kept waiting.
    pub fn take_warning(&mut self) -> bool {
        let is_due = self.warning == Warning::Due;
        if is_due {
            self.warning = Warning::Given;
        }
        is_due
    }

    /// Such messages may overdraw the pool by as much again, so that a peer can close though it is full.
    pub fn reserve(&mut self, len: usize, may_be_outsize: bool) -> Option<Reservation> {
        let left = (2 * self.size).checked_sub(self.waiting + self.reserved)?;
        if len <= left {
            self.reserved += len;
            return Some(Reservation::Bytes(len));
        }
        (may_be_outsize && !std::mem::replace(&mut self.has_outsize, true)).then_some(Reservation::Outsize)
    }

    pub fn release(&mut self, reservation: Reservation) {
        match reservation {
            Reservation::Bytes(len) => self.reserved -= len,
            Reservation::Outsize => self.has_outsize = false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 256 << 20;

    #[test]
    fn windows_of_a_thousand_peers_that_came_one_by_one_fit_the_pool() {
        let mut budget = Budget::new(SIZE);
        let windows = [(); 1000].map(|()| {
            budget.add_peer();
            budget.window(0)
        });
        assert_eq!(windows[0], MAX_WINDOW);
        assert!(windows.iter().sum::<usize>() < SIZE);
    }

    #[test]
    fn busy_peer_among_many_gets_a_whole_window_and_all_shrink_as_the_pool_fills() {
        let (mut budget, mut shares) = (Budget::new(SIZE), [0; 5000]);
        shares.iter().for_each(|_| budget.add_peer());
        shares.iter_mut().for_each(|share| budget.widen(share));
        assert_eq!(budget.window(shares[0]), MAX_WINDOW);
        for eighth in (0..=8).rev() {
            assert!(shares.iter().map(|&share| budget.window(share)).sum::<usize>() <= eighth * SIZE / 8);
            budget.charge(SIZE / 8);
        }
    }

    #[test]
    fn full_pool_is_reported_once_until_it_has_drained() {
        let mut budget = Budget::new(SIZE);
        for _ in 0..2 {
            assert!(budget.admits(100) && !budget.take_warning());
            budget.charge(SIZE);
            assert!(!budget.admits(100) && budget.take_warning());
            budget.refund(1000);
            assert!(budget.admits(100) && !budget.admits(2000) && !budget.take_warning());
            budget.refund(SIZE - 1000);
        }
    }

    #[test]
    fn reservations_overdraw_the_pool_once_and_one_may_be_of_any_size() {
        let mut budget = Budget::new(SIZE);
        budget.charge(SIZE);
        let outsize = budget.reserve(9 * SIZE, true).unwrap();
        assert!(budget.reserve(9 * SIZE, true).is_none() && budget.reserve(SIZE + 1, false).is_none());
        budget.release(outsize);
        assert!(budget.reserve(SIZE, false).is_some() && budget.reserve(1, false).is_none());
    }
}
