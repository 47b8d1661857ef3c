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
    began: u64,
    fields: u64,
}

impl Paired {
    /// Begins a send, or an [`Op::Recv`], unless a tool must hear of it as it goes or neither half is wanted.
    #[inline(always)]
    pub fn begin(call: Op) -> Option<Self> {
        Self::fields(call).map(|fields| Self { began: clock::ticks(), fields })
    }

    /// The same for a call that takes less time than a reading of the clock. It begins as it ends, unless it
    /// calls [`now`](crate::hook::now) on its way.
    #[inline(always)]
    pub fn begin_brief(call: Op) -> Option<Self> {
        let fields = Self::fields(call)?;
        local::with(|local| local.call_began.set(0));
        Some(Self { began: 0, fields })
    }

    /// Reads the clock, for [`Self::end`].
    #[inline(always)]
    pub fn now() -> Ticks {
        Ticks(clock::ticks())
    }

    #[inline(always)]
    fn fields(call: Op) -> Option<u64> {
        let activity = if call == Op::Recv { Op::Received } else { Op::Sent };
        let recorded = Ops(SWITCHES.recorded.load(Relaxed));
        let wanted = HAS_CALL.put(recorded.contains(call).into())
            | HAS_ACTIVITY.put(recorded.contains(activity).into());
        let is_plain = local::with(|local| {
            local.correlation.get() == 0 && !local.in_tool.get() && local.external.get().is_none()
        });
        (wanted != 0 && is_plain && !is_called_back(call)).then(|| CALL.put(call as u64) | wanted)
    }

    /// Has the general call that follows count this one's time as its own.
    #[inline(always)]
    pub fn hand_over(self) {
        local::with(|local| local.began_early.set(self.began));
    }

    /// Ends it. The values are those of its activity, and a send has no mask.
    #[inline(always)]
    pub fn end(
        self,
        Ticks(ended): Ticks,
        [own, remote, peer, link, space, tag, len, number]: [u64; 8],
        mask: u64,
    ) {
        let fields = self.fields | PEER.put(peer) | LINK.put(link) | SPACE.put(space);
        let place = (fields ^ tag).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - PLACES.ilog2());
        local::with(
            #[inline(always)]
            |local| {
                let began =
                    [self.began, local.call_began.get()].into_iter().find(|&at| at != 0).unwrap_or(ended);
                let recent = &local.recent;
                let known = &recent.places[place as usize];
                let differs = |index: usize, word: u64| known[index].get() ^ word;
                let step = number.wrapping_sub(known[5].replace(number));
                let ticks = ended.wrapping_sub(began);
                let delay = began.wrapping_sub(recent.began.replace(began));
                let correlation = recent.correlation.get() + 1;
                let repeat = REPEATED.put(place) | STEP.put(step) | TICKS.put(ticks) | DELAY.put(delay);
                // A tool that collects may have come since the record that this would repeat.
                if differs(0, own) | differs(1, fields) | differs(2, tag) | differs(3, len) | differs(4, mask)
                    == 0
                    && known[6].get() == local.lap.get()
                    && STEP.fits(step)
                    && TICKS.fits(ticks)
                    && DELAY.fits(delay)
                    && !recent.correlation.get().is_multiple_of(local::IDS_PER_BLOCK)
                    && !SWITCHES.is_collected.load(Relaxed)
                    && local.write_word(u64::from(REPEAT) | repeat)
                {
                    return recent.correlation.set(correlation);
                }
                let values = [own, remote, fields | PLACE.put(place), tag, len, number, mask];
                write_whole(local, [began, ended], values);
            },
        );
    }
}

#[inline(never)]
fn write_whole(local: &Local, [began, ended]: [u64; 2], values: [u64; 7]) {
    let ([own, _, fields, tag, len, number, mask], recent) = (values, &local.recent);
    let kind = if CALL.get(fields) == Op::Recv as u64 { RECEIVING } else { SENDING };
    recent.correlation.set(local::id_after(recent.correlation.get()));
    // If it is dropped, the lap changes.
    let known = [own, fields & !PLACE.put(PLACES as u64 - 1), tag, len, mask, number, local.lap.get()];
    recent.places[PLACE.get(fields) as usize].iter().zip(known).for_each(|(cell, word)| cell.set(word));
    local.write(kind, [began, ended, recent.correlation.get()], values);
}
