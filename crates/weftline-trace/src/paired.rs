//! One record that stands for two: a call that moved a whole message at once, and that message's activity.
//!
//! Its values are the endpoint, the remote endpoint, a word of small fields, the tag, the length, the message's
//! number, and for a receive the mask. One that repeats a recent one of its thread is a single word, which costs
//! the collector next to nothing. Readers and tools are given the two records.

use std::cell::Cell;

use crate::clock::Scale;
use crate::record::{FIXED_WORDS, Head, REPEAT, Raw};
use crate::{MAX_ARGS, Op, Record};

/// Numbers among the operations. The last has no values, and says that records before it are missing.
pub(crate) const SENDING: u8 = 62;
pub(crate) const RECEIVING: u8 = 63;
pub(crate) const GAP: u8 = 55;

/// How many of a thread's records a repeat may name.
pub(crate) const PLACES: usize = 32;

/// Some bits of a word: the lowest, and how many.
#[derive(Clone, Copy)]
pub(crate) struct Field(u32, u32);

impl Field {
    #[inline(always)]
    pub fn put(self, value: u64) -> u64 {
        value << self.0
    }

    #[inline(always)]
    pub fn fits(self, value: u64) -> bool {
        value >> self.1 == 0
    }

    #[inline(always)]
    pub fn get(self, word: u64) -> u64 {
        word >> self.0 & ((1 << self.1) - 1)
    }
}

/// The word of small fields.
pub(crate) const PEER: Field = Field(0, 32);
pub(crate) const LINK: Field = Field(32, 3);
pub(crate) const SPACE: Field = Field(35, 12);
pub(crate) const CALL: Field = Field(47, 6);
pub(crate) const HAS_CALL: Field = Field(53, 1);
pub(crate) const HAS_ACTIVITY: Field = Field(54, 1);
pub(crate) const PLACE: Field = Field(55, 5);

/// A repeat, above its operation's number: the place of the record that it repeats, how far its number is past
/// that one's, its length in ticks, and how long after the thread's last paired record it began.
pub(crate) const REPEATED: Field = Field(8, 5);
pub(crate) const STEP: Field = Field(13, 7);
pub(crate) const TICKS: Field = Field(20, 19);
pub(crate) const DELAY: Field = Field(39, 25);

/// What a thread has lately written.
pub(crate) struct Recent {
    /// The endpoint, fields, tag, length and mask; and the number, the [`Local::lap`] that it was written in, and the
    /// operations that were being recorded.
    pub places: [[Cell<u64>; 8]; PLACES],
    pub began: Cell<u64>,
    pub correlation: Cell<u64>,
}

impl Recent {
    pub const fn new() -> Self {
        Self {
            places: [const { [const { Cell::new(0) }; 8] }; PLACES],
            began: Cell::new(0),
            correlation: Cell::new(0),
        }
    }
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

impl<'a> Raw<'a> {
    /// The records that it stands for: none if its operation is one that a later release added.
    pub fn decode(self, thread: u32, scale: &Scale) -> impl Iterator<Item = Record<'a>> + Clone + use<'a> {
        let records = match self.numbers.first().map(|&head| Head(head).op_number()) {
            Some(SENDING) => self.decode_as(Op::Sent, thread, scale).map(split),
            Some(RECEIVING) => self.decode_as(Op::Received, thread, scale).map(split),
            number => number.and_then(Op::from_number).map(|op| [self.decode_as(op, thread, scale), None]),
        };
        records.into_iter().flatten().flatten()
    }
}

/// The activity and the call that one of these stands for. `both` has the activity's operation.
fn split(both: Record<'_>) -> [Option<Record<'_>>; 2] {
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
