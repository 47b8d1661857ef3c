//! One record that stands for two: a call that moved a whole message at once, and that message's activity.
//!
//! Its values are the endpoint, the remote endpoint, a word of small fields, the tag, the length, the message's
//! number, and for a receive the mask. One that repeats a recent one of its thread is a single word, which costs
//! the collector next to nothing. Readers and tools are given the two records.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use crate::local::{self, Local};
use crate::record::{FIXED_WORDS, Head, Raw};
use crate::switches::SWITCHES;
use crate::{MAX_ARGS, Op, Ops, Record, clock};

/// Numbers among the operations. The last has no values, and says that records before it are missing.
pub(crate) const REPEAT: u8 = 61;
pub(crate) const SENDING: u8 = 62;
pub(crate) const RECEIVING: u8 = 63;
pub(crate) const GAP: u8 = 55;

/// How many of a thread's records a repeat may name.
const PLACES: usize = 32;

/// Some bits of a word: the lowest, and how many.
#[derive(Clone, Copy)]
struct Field(u32, u32);

impl Field {
    #[inline(always)]
    fn put(self, value: u64) -> u64 {
        value << self.0
    }

    #[inline(always)]
    fn fits(self, value: u64) -> bool {
        value >> self.1 == 0
    }

    #[inline(always)]
    fn get(self, word: u64) -> u64 {
        word >> self.0 & ((1 << self.1) - 1)
    }
}

/// The word of small fields.
const PEER: Field = Field(0, 32);
const LINK: Field = Field(32, 3);
const SPACE: Field = Field(35, 12);
const CALL: Field = Field(47, 6);
const HAS_CALL: Field = Field(53, 1);
const HAS_ACTIVITY: Field = Field(54, 1);
const PLACE: Field = Field(55, 5);

/// A repeat, above its operation's number: the place of the record that it repeats, how far its number is past
/// that one's, its length in ticks, and how long after the thread's last paired record it began.
const REPEATED: Field = Field(8, 5);
const STEP: Field = Field(13, 7);
const TICKS: Field = Field(20, 19);
const DELAY: Field = Field(39, 25);

/// What a thread has lately written.
pub(crate) struct Recent {
    /// The endpoint, fields, tag, length and mask; and the number, and the [`Local::lap`] that it was written in.
    places: [[Cell<u64>; 7]; PLACES],
    began: Cell<u64>,
    correlation: Cell<u64>,
}

impl Recent {
    pub const fn new() -> Self {
        Self {
            places: [const { [const { Cell::new(0) }; 7] }; PLACES],
            began: Cell::new(0),
            correlation: Cell::new(0),
        }
    }
}

/// Such a call, under way. If it is dropped, the call is made again the general way.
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
        let activity = if call == Op::Recv { Op::Received } else { Op::Sent };
        let recorded = Ops(SWITCHES.recorded.load(Relaxed));
        let wanted = HAS_CALL.put(recorded.contains(call).into())
            | HAS_ACTIVITY.put(recorded.contains(activity).into());
        let is_plain = local::with(|local| {
            local.correlation.get() == 0 && !local.in_tool.get() && local.external.get().is_none()
        });
        (wanted != 0 && is_plain && !crate::hook::is_called_back(call))
            .then(|| Self { began: clock::ticks(), fields: CALL.put(call as u64) | wanted })
    }

    /// Has the general call that follows count this one's time as its own.
    #[inline(always)]
    pub fn hand_over(self) {
        local::with(|local| local.began_early.set(self.began));
    }

    /// Ends it. The values are those of its activity, and a send has no mask.
    #[inline(always)]
    pub fn end(self, [own, remote, peer, link, space, tag, len, number]: [u64; 8], mask: u64) {
        let (ended, fields) =
            (clock::ticks(), self.fields | PEER.put(peer) | LINK.put(link) | SPACE.put(space));
        let place = (fields ^ tag).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - PLACES.ilog2());
        local::with(
            #[inline(always)]
            |local| {
                let recent = &local.recent;
                let known = &recent.places[place as usize];
                let differs = |index: usize, word: u64| known[index].get() ^ word;
                let step = number.wrapping_sub(known[5].replace(number));
                let ticks = ended.wrapping_sub(self.began);
                let delay = self.began.wrapping_sub(recent.began.replace(self.began));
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
                write_whole(local, [self.began, ended], values);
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

/// Follows one ring's records in order, and so can spell out its repeats.
#[derive(Default)]
pub(crate) struct Repeats {
    places: [Option<[u64; FIXED_WORDS + 7]>; PLACES],
    began: u64,
    correlation: u64,
}

impl Repeats {
    /// The record, or the whole one that it stands for if it is a repeat. `None` if that has been lost.
    pub fn spell_out<'a>(&'a mut self, raw: Raw<'a>) -> Option<Raw<'a>> {
        let word = *raw.numbers.first()?;
        let numbers = match Head(word).op_number() {
            REPEAT => {
                let known = self.places[REPEATED.get(word) as usize].as_mut()?;
                let began = self.began.wrapping_add(DELAY.get(word));
                (known[1], known[2]) = (began, began.wrapping_add(TICKS.get(word)));
                (known[3], known[9]) =
                    (self.correlation.wrapping_add(1), known[9].wrapping_add(STEP.get(word)));
                known
            }
            SENDING | RECEIVING => {
                let whole: [u64; FIXED_WORDS + 7] = raw.numbers.try_into().ok()?;
                self.places[PLACE.get(whole[6]) as usize].insert(whole)
            }
            GAP => {
                *self = Self::default();
                return None;
            }
            _ => return Some(raw),
        };
        (self.began, self.correlation) = (numbers[1], numbers[3]);
        Some(Raw { numbers, text: &[] })
    }
}

/// The activity and the call that one of these stands for. `both` has the activity's operation.
pub(crate) fn split(both: Record<'_>) -> [Option<Record<'_>>; 2] {
    let [own, remote, fields, tag, len, number, mask, _] = both.values;
    let peer = PEER.get(fields);
    let values = [own, remote, peer, LINK.get(fields), SPACE.get(fields), tag, len, number];
    let (activity, call_values): (_, [u64; MAX_ARGS]) = match both.op {
        Op::Received => (Record { values, ..both }, [own, peer, tag, mask, len, 0, 0, 0]),
        _ => (Record { values, end_ns: both.begin_ns, ..both }, [own, peer, tag, len, 0, 0, 0, 0]),
    };
    let call = Op::from_number(CALL.get(fields) as u8).filter(|_| HAS_CALL.get(fields) != 0);
    let call = call.map(|op| Record { op, values: call_values, ..both });
    [(HAS_ACTIVITY.get(fields) != 0).then_some(activity), call]
}
