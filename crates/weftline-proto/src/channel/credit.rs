//! Eager credit: how much each side lets the other have on its way, as a window on its budget.
//!
//! A message that goes without credit completes only once it is received. So it goes that way only if the
//! peer's budget was full after it was posted, and never because news of credit is late. A sender that is
//! short therefore asks, and the answer settles the matter for the sends that were queued when it asked.

use crate::limits::eager_cost;

/// Totals since the channel began, in the units of [`eager_cost`].
// The fields that every short message touches come first.
#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct Credit {
    /// What our messages have cost. It never exceeds `limit`.
    spent: u64,
    /// What the peer's messages have cost that have come.
    arrived: u64,
    /// Once `arrived` reaches this, the peer is due another grant.
    grant_at: u64,
    /// The peer's highest grant.
    limit: u64,
    /// Our highest. A peer whose messages pass it has failed.
    granted: u64,
    /// The peer has made its first grant.
    is_greeted: bool,
    /// The peer's own share of our budget.
    pub share: usize,
    /// Sends up to this id found the peer's budget full after they were posted.
    refused_through: u64,
    /// The one question that the peer has yet to answer.
    question: Option<Question>,
}

/// How things stood when the peer was asked.
#[derive(Clone, Copy, Debug)]
struct Question {
    last_queued: u64,
    spent: u64,
}

/// Whether a message has credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Allowance {
    Granted,
    /// The peer may have more than we have heard of.
    Unknown,
    Refused,
}

impl Credit {
    pub fn is_greeted(&self) -> bool {
        self.is_greeted
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Whether the send with this id may go eagerly.
    pub fn allowance(&self, id: u64, len: usize) -> Allowance {
        if self.total_with(len) <= self.limit {
            Allowance::Granted
        } else if id > self.refused_through {
            Allowance::Unknown
        } else {
            Allowance::Refused
        }
    }

    /// What will have been spent once a message of this length has gone.
    #[inline(always)]
    pub fn total_with(&self, len: usize) -> u64 {
        self.spent + eager_cost(len)
    }

    #[inline(always)]
    pub fn spend(&mut self, len: usize) {
        self.spent = self.total_with(len);
        debug_assert!(self.spent <= self.limit);
    }

    /// Takes the grant in an acknowledgement. Returns whether it is the first.
    pub fn on_grant(&mut self, limit: u64) -> bool {
        // Acknowledgements may overtake each other on different paths.
        self.limit = self.limit.max(limit);
        !std::mem::replace(&mut self.is_greeted, true)
    }

    /// Begins a question for the sends up to `last_queued`, unless one is open. Returns whether it did.
    pub fn ask(&mut self, last_queued: u64) -> bool {
        let is_new = self.question.is_none();
        self.question.get_or_insert(Question { last_queued, spent: self.spent });
        is_new
    }

    pub fn on_answer(&mut self, limit: u64) {
        self.limit = self.limit.max(limit);
        // It says nothing of messages that have gone since the question.
        if let Some(question) = self.question.take()
            && question.spent == self.spent
        {
            self.refused_through = question.last_queued;
        }
    }

    /// Counts the peer's messages that have come, by their cost. The caller sees to a grant.
    #[inline(always)]
    pub fn count_arrived(&mut self, cost: u64) {
        self.arrived += cost;
    }

    pub fn has_granted(&self) -> bool {
        self.grant_at > 0
    }

    pub fn is_overdrawn(&self) -> bool {
        self.arrived > self.granted
    }

    /// Whether a grant is due once this much more has come.
    #[inline(always)]
    pub fn is_due_after(&self, cost: u64) -> bool {
        self.arrived + cost >= self.grant_at
    }

    /// The limit that gives the peer this window. None is ever taken back.
    pub fn limit_for(&self, window: usize) -> u64 {
        self.granted.max(self.arrived + window as u64)
    }

    /// The peer has been told that limit.
    pub fn note_grant(&mut self, limit: u64) {
        self.granted = limit;
        self.grant_at = self.arrived + (limit.saturating_sub(self.arrived) / 4).max(1);
    }
}

#[cfg(test)]
mod tests {
    use super::Allowance::{Granted, Refused, Unknown};
    use super::*;

    const LEN: usize = 872;
    const COST: u64 = 1000;

    /// A sender that has spent all of a budget of four messages.
    fn exhausted() -> Credit {
        let mut credit = Credit::default();
        assert!(credit.on_grant(4 * COST));
        for id in 1..=4 {
            assert_eq!(credit.allowance(id, LEN), Granted);
            credit.spend(LEN);
        }
        credit
    }

    #[test]
    fn send_is_refused_only_by_an_answer_to_a_question_asked_after_it_was_posted() {
        let mut credit = exhausted();
        assert_eq!(credit.allowance(5, LEN), Unknown);
        assert!(credit.ask(6) && !credit.ask(7));
        credit.on_answer(4 * COST);
        assert_eq!([5, 6, 7].map(|id| credit.allowance(id, LEN)), [Refused, Refused, Unknown]);
        assert!(credit.ask(7));
    }

    #[test]
    fn answer_that_brings_credit_lets_the_send_go_eagerly() {
        let mut credit = exhausted();
        credit.ask(5);
        credit.on_answer(5 * COST);
        assert_eq!(credit.allowance(5, LEN), Granted);
    }

    #[test]
    fn answer_refuses_nothing_if_messages_have_gone_since_the_question() {
        let mut credit = exhausted();
        credit.ask(6);
        credit.on_grant(5 * COST);
        credit.spend(LEN);
        credit.on_answer(5 * COST);
        assert_eq!(credit.allowance(6, LEN), Unknown);
    }

    #[test]
    fn answer_that_nobody_asked_for_refuses_nothing() {
        let mut credit = exhausted();
        credit.on_answer(0);
        assert_eq!((credit.allowance(5, LEN), credit.limit()), (Unknown, 4 * COST));
    }

    #[test]
    fn receiver_grants_after_each_quarter_of_the_window_and_takes_nothing_back() {
        let mut credit = Credit::default();
        credit.note_grant(credit.limit_for(8 * COST as usize));
        credit.count_arrived(COST);
        assert_eq!([credit.is_due_after(0), credit.is_due_after(COST)], [false, true]);
        assert_eq!([0, 8 * COST as usize].map(|window| credit.limit_for(window)), [8 * COST, 9 * COST]);
        credit.count_arrived(7 * COST);
        assert!(!credit.is_overdrawn());
        credit.count_arrived(1);
        assert!(credit.is_overdrawn());
    }
}
