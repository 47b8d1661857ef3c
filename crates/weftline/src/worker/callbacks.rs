//! The work in place of an API whose users spin on a progress call, and get callbacks from it.

use weftline_link::{Glance, Reach, Span, SpanMut};
use weftline_proto::{Borrowed, Engine, Envelope, Lane, Peer, Plain};

use super::core::Core;
use super::{Caller, Entered, Guard};
use crate::header::{Filter, Header};
use crate::remote::Remote;

/// What one who glances is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    /// Nothing, so it keeps its core.
    No,
    /// Something that its own caller polls for. That may give the core up itself, so we do only after many glances.
    Polled,
    /// A message that it blocks for, in a loop that does nothing else.
    Blocked,
    /// The same for a flush. A peer seldom answers that at once, so it is not worth a spin on a crowded core.
    Flushing,
}

impl<'a> Caller<'a> {
    /// What a step of progress would find for one who takes raw completions, and has `seen` so much news.
    #[inline(always)]
    pub fn glance(self, seen: u64, waiting: Waiting) -> Option<Glance> {
        let Some(mut entered) = self.enter_untraced() else { return Some(Glance::Unsure) };
        let glance = entered.0.glance(seen);
        let pacer = &mut entered.core().waiters.pacer;
        let must_rest = match (glance, waiting) {
            (Glance::Frame | Glance::LongFrame, _) => {
                pacer.reset();
                false
            }
            (Glance::MaybePacket | Glance::Unsure, _) | (_, Waiting::No) => false,
            (_, Waiting::Polled) => pacer.count_idle(),
            (_, Waiting::Blocked | Waiting::Flushing) => pacer.count_idle() || pacer.yields_at_once(),
        };
        entered.leave();
        (!must_rest).then_some(glance)
    }

    /// Gives up the core if others need it, and glances again.
    pub fn rest(self, seen: u64, waiting: Waiting) -> Glance {
        let Some(mut guard) = self.try_lock() else { return Glance::Unsure };
        if !(waiting == Waiting::Blocked && guard.hold_on()) {
            guard.rest();
        }
        let glance = if guard.flags == 0 { guard.glance(seen) } else { Glance::Unsure };
        if matches!(glance, Glance::Frame | Glance::LongFrame) {
            guard.state().core.end_idleness();
        }
        glance
    }

    /// Takes a step of progress, if the lock is biased to this caller and there is something to do.
    pub fn serve(self) {
        let Some(mut guard) = self.lock_in_place() else { return };
        let core = &mut guard.state().core;
        // The progress thread would take over if its signal were left up.
        if self.worker.needs_more_than_poll(core) || core.links.glance() != Glance::Still {
            guard.help();
        }
    }

    /// As [`Guard::send_filled`], if the lock allows.
    #[inline(always)]
    pub fn send_filled(self, to: (Peer, Header), len: usize, fill: impl FnOnce(SpanMut<'_>) -> bool) -> bool {
        self.lock_in_place().is_some_and(|mut guard| guard.send_filled(to, len, fill))
    }

    /// The lock for work in place that may leave something to settle.
    #[inline(always)]
    pub(super) fn lock_in_place(self) -> Option<Guard<'a>> {
        self.enter_untraced().map(Entered::into_guard)
    }

    /// Has `work` done in place, if the lock allows.
    #[inline(always)]
    fn in_place<T>(
        self,
        work: impl FnOnce(&mut Engine, &mut weftline_link::Links) -> Option<T>,
    ) -> Option<T> {
        let mut entered = self.enter_untraced()?;
        let Core { engine, links, .. } = entered.core();
        let done = work(engine, links);
        entered.leave();
        done
    }

    /// Does a put or a get in place, if it can.
    #[inline(always)]
    pub fn copy_in_place(self, remote: Remote, copy: Plain<'_>) -> bool {
        let at = (remote.key.to_bits(), remote.offset);
        self.in_place(
            #[inline(always)]
            |engine, links| engine.copy_in_place(links, remote.peer, at, copy).then_some(()),
        )
        .is_some()
    }

    /// The message that the next frame brings in place, if no other is ahead of it for this filter. It stays there.
    #[inline(always)]
    pub fn peek_in_place(self, filter: Filter) -> Option<Envelope> {
        self.in_place(
            #[inline(always)]
            |engine, links| engine.peek_next(links, filter.context, filter.pattern()),
        )
    }

    /// As [`Engine::copy_next`].
    #[inline(always)]
    pub fn copy_next(self, reach: Reach, wanted: (u16, SpanMut<'_>)) -> Option<(Envelope, bool)> {
        self.in_place(
            #[inline(always)]
            |engine, links| engine.copy_next(reach, links, wanted),
        )
    }

    /// As [`Engine::borrow_next`].
    #[inline(always)]
    pub fn borrow_next(self, context: u16) -> Option<(Envelope, *const u8)> {
        self.in_place(
            #[inline(always)]
            |engine, links| engine.borrow_next(links, context),
        )
    }

    /// As [`Engine::match_borrowed`], unless an older completion is ready. `take` is shown the message, and the loan
    /// ends unless it says to keep that.
    #[inline(always)]
    pub fn match_borrowed<T>(self, take: impl FnOnce(Borrowed) -> (T, bool)) -> Option<T> {
        self.in_place(
            #[inline(always)]
            |engine, links| {
                if engine.has_completion(Lane::Raw) {
                    return None;
                }
                let (taken, keeps) = take(engine.match_borrowed(links)?);
                if !keeps {
                    links.end_loan();
                }
                Some(taken)
            },
        )
    }

    /// As [`Engine::send_to_own_receive`].
    #[inline(always)]
    pub fn send_to_own_receive(self, to: Peer, header: Header, bytes: Span<'_>) -> Option<(u64, u32)> {
        self.in_place(
            #[inline(always)]
            |engine, links| {
                if links.is_loopback_empty() {
                    engine.send_to_own_receive(to, header.label(), bytes)
                } else {
                    None
                }
            },
        )
    }
}

impl Core {
    /// The caller has had something to do.
    pub fn end_idleness(&mut self) {
        self.waiters.pacer.reset();
    }
}

impl Guard<'_> {
    #[inline(always)]
    fn glance(&mut self, seen: u64) -> Glance {
        let (worker, core) = (self.worker(), &mut self.state().core);
        if worker.needs_more_than_poll(core)
            || core.engine.news() != seen
            || core.engine.has_completion(Lane::Raw)
        {
            return Glance::Unsure;
        }
        core.links.glance()
    }

    /// Spins for a frame in shared memory on a crowded core, while the [odds](super::pace::Odds) are good. Returns
    /// whether one has come.
    fn hold_on(&mut self) -> bool {
        let Core { waiters, links, .. } = &mut self.state().core;
        let polls = if waiters.pacer.is_crowded() { waiters.odds.polls(&waiters.pacer) } else { 0 };
        let left = (0..polls).rfind(|_| {
            std::hint::spin_loop();
            links.glance_at_shm() != Glance::Still
        });
        if polls > 0 {
            waiters.odds.settle(left.unwrap_or(0));
        }
        left.is_some()
    }
}
