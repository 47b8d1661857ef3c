//! A record as tools see it, and as the words that a ring holds.
//!
//! The words are a head (operation, count of values, length of text), begin, end, correlation id, the
//! values, and the text padded to a whole word. A [repeat](crate::paired) is one word.

use std::fmt::{self, Write};

use zerocopy::IntoBytes;

use crate::clock::Scale;
use crate::{Arg, Op};

/// The most values that an operation has.
pub const MAX_ARGS: usize = 8;
/// A name is cut to this many bytes.
pub const MAX_TEXT: usize = 4096;
/// The words before the values.
pub(crate) const FIXED_WORDS: usize = 4;
/// The number, among the operations, of a record that is one word.
pub(crate) const REPEAT: u8 = 61;

/// One call, activity or marker. `Display` prints it as `send(peer=1, tag=7, …)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record<'a> {
    /// What it is.
    pub op: Op,
    /// The kernel's number for the thread that recorded it.
    pub thread: u32,
    /// When it began, by the clock of [`now_ns`](crate::now_ns).
    pub begin_ns: u64,
    /// When it ended. For a moment, and on entry to a call, it is `begin_ns`.
    pub end_ns: u64,
    /// The same for a call and for the activity that it set off. It is 0 if no traced call did.
    pub correlation: u64,
    /// A value for each of [`Op::args`], and then zeros.
    pub values: [u64; MAX_ARGS],
    /// A name as the program gave it, which need not be UTF-8. See [`printable`].
    pub text: &'a [u8],
}

impl Record<'_> {
    /// Each value, with what it means.
    pub fn args(&self) -> impl Iterator<Item = (Arg, u64)> + use<> {
        self.op.args().iter().copied().zip(self.values)
    }

    /// A record with no times, thread or correlation id, for printing.
    pub fn new(op: Op, values: [u64; MAX_ARGS], text: &[u8]) -> Record<'_> {
        Record { op, thread: 0, begin_ns: 0, end_ns: 0, correlation: 0, values, text }
    }

    /// A copy with another text: one that outlives its batch, say.
    pub fn with_text<'b>(&self, text: &'b [u8]) -> Record<'b> {
        let Self { op, thread, begin_ns, end_ns, correlation, values, .. } = *self;
        Record { op, thread, begin_ns, end_ns, correlation, values, text }
    }

    /// One value, if the operation has it.
    pub fn get(&self, wanted: Arg) -> Option<u64> {
        self.args().find(|(arg, _)| *arg == wanted).map(|(_, value)| value)
    }
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = (!self.text.is_empty()).then(|| format!("\"{}\"", printable(self.text)));
        let args = self.args().map(|(arg, value)| format!("{}={}", arg.name(), arg.value(value)));
        write!(f, "{}({})", self.op.name(), text.into_iter().chain(args).collect::<Vec<_>>().join(", "))
    }
}

/// A name as text that is safe on a terminal: control characters, and bytes that are not UTF-8, become
/// escapes such as `\n` and `\xff`.
pub fn printable(name: &[u8]) -> String {
    let mut text = String::with_capacity(name.len());
    for chunk in name.utf8_chunks() {
        for letter in chunk.valid().chars() {
            if letter.is_control() { text.extend(letter.escape_default()) } else { text.push(letter) }
        }
        chunk.invalid().iter().for_each(|byte| _ = write!(text, "\\x{byte:02x}"));
    }
    text
}

/// A record's first word.
#[derive(Clone, Copy)]
pub(crate) struct Head(pub u64);

impl Head {
    #[inline(always)]
    pub fn new(op: u8, values: usize, text_len: usize) -> Self {
        Self(u64::from(op) | (values as u64) << 8 | (text_len as u64) << 16)
    }

    #[inline(always)]
    pub fn op_number(self) -> u8 {
        self.0 as u8
    }

    /// How many words come before the text.
    #[inline(always)]
    pub fn numbers(self) -> usize {
        FIXED_WORDS + usize::from((self.0 >> 8) as u8)
    }

    #[inline(always)]
    pub fn text_len(self) -> usize {
        (self.0 >> 16) as usize
    }

    #[inline(always)]
    pub fn words(self) -> usize {
        self.numbers() + self.text_len().div_ceil(8)
    }

    #[inline(always)]
    pub fn is_possible(self) -> bool {
        self.op_number() < 64 && self.numbers() <= FIXED_WORDS + MAX_ARGS && self.text_len() <= MAX_TEXT
    }
}

/// A record's words before its text, and its text.
#[derive(Clone, Copy)]
pub(crate) struct Raw<'a> {
    pub numbers: &'a [u64],
    pub text: &'a [u8],
}

impl<'a> Raw<'a> {
    /// Takes a record off the front of `words`, if a whole one is there.
    #[inline(always)]
    pub fn take(words: &mut &'a [u64]) -> Option<Self> {
        let head = Head(*words.first()?);
        if head.op_number() == REPEAT {
            return Some(Self { numbers: words.split_off(..1)?, text: &[] });
        } else if !head.is_possible() {
            return None;
        }
        let (numbers, text) = words.split_off(..head.words())?.split_at(head.numbers());
        Some(Self { numbers, text: &text.as_bytes()[..head.text_len()] })
    }

    /// The record, taken to be of this operation.
    pub fn decode_as(self, op: Op, thread: u32, scale: &Scale) -> Option<Record<'a>> {
        let (&[_, begin, end, correlation], given) = self.numbers.split_first_chunk()?;
        let values = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
        let [begin_ns, end_ns] = [begin, end].map(|time| if op == Op::Span { time } else { scale.ns(time) });
        Some(Record {
            op,
            thread,
            begin_ns,
            end_ns: end_ns.max(begin_ns),
            correlation,
            values,
            text: self.text,
        })
    }
}

#[test]
fn names_print_as_text() {
    assert_eq!(printable(b"\"<b>\xc3\xa9\xff\n\x1b[2J"), r#""<b>é\xff\n\u{1b}[2J"#);
}
