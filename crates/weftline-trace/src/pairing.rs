//! Writing [paired](crate::paired) records.

use std::sync::atomic::Ordering::Relaxed;

use crate::clock::Ticks;
use crate::local::{self, Local};
use crate::paired::*;
use crate::record::REPEAT;
use crate::switches::{SWITCHES, is_called_back};
use crate::{Op, Ops, clock};

/// A call that may leave one, under way. If it is dropped, the call is made again the general way.
#[derive(Debug)]
#[must_use]
pub struct Paired {
    call: Op,
    began: u64,
}

/// Its record, as far as that is known before it ends. Until then its thread may end no other [`Paired`].
#[derive(Debug)]
#[must_use]
pub struct Draft {
    began: u64,
    /// The length is missing.
    values: [u64; 7],
    /// The word that would stand for it, but for its length in ticks; or 0.
    repeat: u64,
}

impl Paired {
    /// Begins a send, or an [`Op::Recv`], unless a tool must hear of it as it goes.
    #[inline(always)]
    pub fn begin(call: Op) -> Option<Self> {
        is_plain(call).then(|| Self { call, began: clock::ticks() })
    }

    /// The same for a call that takes less time than a reading of the clock. It begins as it ends, unless it
    /// calls [`now`](crate::hook::now) on its way.
    #[inline(always)]
    pub fn begin_brief(call: Op) -> Option<Self> {
        is_plain(call).then(|| {
            local::with(|local| local.call_began.set(0));
            Self { call, began: 0 }
        })
    }

    /// Reads the clock, for [`Self::end`].
    #[inline(always)]
    pub fn now() -> Ticks {
        Ticks(clock::ticks())
    }

    /// Has the general call that follows count this one's time as its own.
    #[inline(always)]
    pub fn hand_over(self) {
        local::with(|local| local.began_early.set(self.began));
    }

    /// Ends it. The values are those of its activity, and a send has no mask.
    #[inline(always)]
    pub fn end(self, ended: Ticks, values @ [.., len, _]: [u64; 8], mask: u64) {
        let began = [self.began, local::with(|local| local.call_began.get())].into_iter().find(|&at| at != 0);
        Self { began: began.unwrap_or(ended.0), ..self }.draft(values, mask).end(ended, len);
    }

    /// Does most of that, for a call that was not brief and can foresee all values but the length. One that is
    /// waiting has the time for it.
    #[inline(always)]
    pub fn draft(&self, [own, remote, peer, link, space, tag, _, number]: [u64; 8], mask: u64) -> Draft {
        let &Self { call, began } = self;
        let fields = CALL.put(call as u64) | PEER.put(peer) | LINK.put(link) | SPACE.put(space);
        let place = (fields ^ tag).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - PLACES.ilog2());
        let repeat = local::with(
            #[inline(always)]
            |Local { recent, .. }| {
                let known = &recent.places[place as usize];
                let differs = |index: usize, word: u64| known[index].get() ^ word;
                let (step, delay) =
                    (number.wrapping_sub(known[5].get()), began.wrapping_sub(recent.began.get()));
                let is_repeat = differs(0, own) | differs(1, fields) | differs(2, tag) | differs(4, mask)
                    == 0
                    && known[7].get() == SWITCHES.recorded.load(Relaxed)
                    && STEP.fits(step)
                    && DELAY.fits(delay)
                    && !recent.correlation.get().is_multiple_of(local::IDS_PER_BLOCK);
                if is_repeat {
                    u64::from(REPEAT) | REPEATED.put(place) | STEP.put(step) | DELAY.put(delay)
                } else {
                    0
                }
            },
        );
        Draft { began, values: [own, remote, fields | PLACE.put(place), tag, 0, number, mask], repeat }
    }
}

impl Draft {
    /// Ends its call, whose message had this length.
    #[inline(always)]
    pub fn end(self, Ticks(ended): Ticks, len: u64) {
        let Self { began, values: [own, remote, fields, tag, _, number, mask], repeat } = self;
        local::with(
            #[inline(always)]
            |local| {
                let (recent, ticks) = (&local.recent, ended.wrapping_sub(began));
                let known = &recent.places[PLACE.get(fields) as usize];
                // A tool that collects may have come since the record that this would repeat.
                if repeat != 0
                    && known[3].get() == len
                    && known[6].get() == local.lap.get()
                    && TICKS.fits(ticks)
                    && !SWITCHES.is_collected.load(Relaxed)
                    && local.write_word(repeat | TICKS.put(ticks))
                {
                    known[5].set(number);
                    recent.began.set(began);
                    recent.correlation.set(recent.correlation.get() + 1);
                } else {
                    write_whole(local, [began, ended], [own, remote, fields, tag, len, number, mask]);
                }
            },
        );
    }
}

#[inline(always)]
fn is_plain(call: Op) -> bool {
    !is_called_back(call)
        && local::with(|local| {
            local.correlation.get() == 0 && !local.in_tool.get() && local.external.get().is_none()
        })
}

#[inline(never)]
fn write_whole(local: &Local, [began, ended]: [u64; 2], mut values: [u64; 7]) {
    let ([own, _, fields, tag, len, number, mask], recent) = (values, &local.recent);
    let (call, recorded) = (CALL.get(fields), SWITCHES.recorded.load(Relaxed));
    let (kind, activity) =
        if call == Op::Recv as u64 { (RECEIVING, Op::Received) } else { (SENDING, Op::Sent) };
    let halves =
        HAS_CALL.put(recorded >> call & 1) | HAS_ACTIVITY.put(Ops(recorded).contains(activity).into());
    if halves == 0 {
        return;
    }
    values[2] |= halves;
    recent.began.set(began);
    recent.correlation.set(local::id_after(recent.correlation.get()));
    // If it is dropped, the lap changes.
    let known =
        [own, fields & !PLACE.put(PLACES as u64 - 1), tag, len, mask, number, local.lap.get(), recorded];
    recent.places[PLACE.get(fields) as usize].iter().zip(known).for_each(|(cell, word)| cell.set(word));
    local.write(kind, [began, ended, recent.correlation.get()], values);
}
