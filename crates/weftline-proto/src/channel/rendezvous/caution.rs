//! Whether to push a message behind others, by how the pushes before it fared.

/// After a push that found no receive, this many transfers pass before one is pushed behind others.
const CAUTIOUS_TRANSFERS: u16 = 256;
/// A push in vain costs about what this many others save.
const VAIN_COST: u8 = 8;
/// With no more debt than this, caution ends with the burst.
const PARDONED_DEBT: u8 = 64;

#[derive(Debug, Default)]
pub struct Caution {
    transfers_left: u16,
    /// What pushes in vain have cost, less what later pushes saved.
    debt: u8,
}

impl Caution {
    pub fn allows_push(&self) -> bool {
        self.transfers_left == 0
    }

    /// A transfer starts. The first of a burst has no send waiting before it.
    pub fn note_transfer(&mut self, is_first: bool, is_pushed: bool) {
        let is_pardoned = is_first && self.debt <= PARDONED_DEBT;
        self.transfers_left = if is_pardoned { 0 } else { self.transfers_left.saturating_sub(1) };
        self.debt = self.debt.saturating_sub(is_pushed.into());
    }

    pub fn note_vain_push(&mut self) {
        (self.transfers_left, self.debt) = (CAUTIOUS_TRANSFERS, self.debt.saturating_add(VAIN_COST));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts 16 transfers, and says how many were pushed. Of those, the first `vain` find no receive.
    fn burst(caution: &mut Caution, vain: usize) -> usize {
        let mut pushed = 0;
        for place in 0..16 {
            let is_pushed = place == 0 || caution.allows_push();
            caution.note_transfer(place == 0, is_pushed);
            pushed += usize::from(is_pushed);
        }
        (0..vain.min(pushed)).for_each(|_| caution.note_vain_push());
        pushed
    }

    #[test]
    fn a_rare_push_in_vain_does_not_slow_the_next_burst() {
        let mut caution = Caution::default();
        for round in 0..100 {
            assert_eq!(burst(&mut caution, if round % 4 == 0 { 3 } else { 0 }), 16);
        }
    }

    #[test]
    fn a_receiver_that_is_always_late_gets_few_pushes() {
        let mut caution = Caution::default();
        assert_eq!(burst(&mut caution, 16), 16);
        assert!((0..100).all(|_| burst(&mut caution, 16) == 1));
    }
}
