//! Eager credit: how much of its budget each side lets the other's unreceived messages hold.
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
    /// What the peer's messages cost that have since left the budget.
    freed: u64,
    /// Once `freed` reaches this, the peer is due another grant.
    grant_at: u64,
    /// The peer's highest grant.
    limit: u64,
    /// What the peer's messages hold here now. A peer that takes it past our budget has failed.
    held: u64,
    /// The peer's first grant, which is all the credit that it ever has to give at once.
    peer_budget: Option<u64>,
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
    /// Whether the peer has made its first grant.
    pub fn is_greeted(&self) -> bool {
        self.peer_budget.is_some()
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Whether the send with this id may go eagerly.
    pub fn allowance(&self, id: u64, len: usize) -> Allowance {
        if eager_cost(len) > self.peer_budget.unwrap_or(0) {
            Allowance::Refused
        } else if self.total_with(len) <= self.limit {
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
        let is_first = !self.is_greeted();
        self.peer_budget.get_or_insert(limit);
        is_first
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

    /// Counts a message of the peer's that may have to wait. Returns whether the budget has room for it.
    pub fn hold(&mut self, len: usize, budget: usize) -> bool {
        self.held += eager_cost(len);
        self.held <= budget as u64
    }

    /// Such a message has stopped waiting. Its credit is still to be freed.
    pub fn unhold(&mut self, len: usize) {
        self.held -= eager_cost(len);
    }

    /// Frees a message's credit. Returns whether a grant is due.
    #[inline(always)]
    pub fn free(&mut self, len: usize) -> bool {
        self.freed += eager_cost(len);
        self.freed >= self.grant_at
    }

    /// Whether freeing this much makes a grant due.
    #[inline(always)]
    pub fn is_due_after(&self, cost: u64) -> bool {
        self.freed + cost >= self.grant_at
    }

    /// Frees this much. The caller sees to a grant.
    #[inline(always)]
    pub fn free_cost(&mut self, cost: u64) {
        self.freed += cost;
    }

    /// The limit to tell the peer.
    pub fn grant(&self, budget: usize) -> u64 {
        self.freed + budget as u64
    }

    /// An acknowledgement has carried that.
    pub fn granted(&mut self, budget: usize) {
        self.grant_at = self.freed + budget as u64 / 4;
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
    fn message_longer_than_the_first_grant_needs_no_question() {
        let mut credit = exhausted();
        assert!(!credit.on_grant(100 * COST) && !credit.on_grant(COST));
        assert_eq!((credit.allowance(5, 4000), credit.limit()), (Refused, 100 * COST));
    }

    #[test]
    fn receiver_holds_no_more_than_its_budget_and_grants_after_each_quarter() {
        let (mut credit, budget) = (Credit::default(), 8 * COST as usize);
        credit.granted(budget);
        assert!((0..8).all(|_| credit.hold(LEN, budget)));
        credit.unhold(LEN);
        assert_eq!([credit.free(LEN), credit.free(LEN)], [false, true]);
        assert_eq!(credit.grant(budget), 10 * COST);
        assert!(credit.hold(LEN, budget) && !credit.hold(0, budget));
    }
}
