//! Sealed records, for links that carry a stream of bytes.
//!
//! A record is a head of four bytes, a body that is enciphered, and a tag over both. The head has the body's length
//! in its low 24 bits and the record's kind in the rest. Records are numbered by their place, so one that is repeated,
//! moved, left out or sent back fails its check as an altered one does. No frame straddles two records; bulk may.

mod control;
#[cfg(test)]
mod fuzz;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::io;

pub use self::control::Control;
pub use self::reader::Reader;
pub use self::writer::Writer;
use crate::cipher::{Keys, Sequence, TAG_BYTES};
use crate::stream::{self, Decoder};
use crate::{Flow, Head, PathId, Sink, Span};

const HEAD_BYTES: usize = 4;
/// Longer bodies seal no faster, and a reader can use no byte of one before its last.
const MAX_BODY_BYTES: usize = 32 << 10;
/// A reader needs room for this much.
pub const MAX_RECORD_BYTES: usize = HEAD_BYTES + MAX_BODY_BYTES + TAG_BYTES;

mod kind {
    pub const DATA: u8 = 0;
    /// Starts with the count of data records that the sender has opened.
    pub const RECEIPT: u8 = 1;
    /// The sender's last: a record has failed its check there.
    pub const REJECTION: u8 = 2;
}

/// Why a path has ended, if it was for a record that failed its check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("a record failed its integrity check, so it was tampered with or damaged on the way")]
    Here,
    #[error("a record failed the peer's integrity check, so it was tampered with or damaged on the way")]
    There,
}

impl Rejected {
    pub fn of(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().copied()
    }
}

impl From<Rejected> for io::Error {
    fn from(rejected: Rejected) -> Self {
        Self::other(rejected)
    }
}

/// What a reader knows that its writer needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// How many data records it has opened, and how many the peer says it has.
    here: u64,
    there: u64,
    /// How many bytes have come.
    heard: u64,
}

/// The two halves of a path's end, if it has keys. They are boxed, so that a clear path stays small.
pub fn halves(keys: Option<Keys>) -> (Option<Box<Writer>>, Option<Box<Reader>>) {
    keys.map(|keys| (Box::new(Writer::new(keys.sending)), Box::new(Reader::new(keys.receiving)))).unzip()
}

/// Appends a frame to `out`, through the path's writer if it has one.
#[inline]
pub fn encode(writer: Option<&mut Writer>, head: Head<'_>, payload: Span<'_>, out: &mut Vec<u8>) {
    match writer {
        Some(writer) => writer.frame(head, payload, out),
        None => stream::encode(head, payload, out),
    }
}

/// [`Decoder::feed`], through the path's reader if it has one.
#[inline]
pub fn feed<S: Sink + ?Sized>(
    reader: Option<&mut Reader>,
    decoder: &mut Decoder,
    path: PathId,
    bytes: &mut [u8],
    sink: &mut S,
) -> io::Result<(usize, Flow)> {
    match reader {
        Some(reader) => reader.feed(decoder, path, bytes, sink),
        None => decoder.feed(path, bytes, sink).map_err(io::Error::other),
    }
}

fn head(kind: u8, len: usize) -> [u8; HEAD_BYTES] {
    debug_assert!(len <= MAX_BODY_BYTES);
    (u32::from(kind) << 24 | len as u32).to_le_bytes()
}

/// Appends a whole record.
fn seal_onto(keys: &mut Sequence, kind: u8, body: Span<'_>, out: &mut Vec<u8>) {
    let head = head(kind, body.len());
    out.extend_from_slice(&head);
    keys.next().seal_onto(&head, body, out);
}

/// The length of the record that `bytes` start, or of its head until that is whole.
fn record_len(bytes: &[u8]) -> Result<usize, Rejected> {
    match bytes.first_chunk().map(|&head| u32::from_le_bytes(head) as usize % (1 << 24)) {
        None => Ok(HEAD_BYTES),
        Some(len @ ..=MAX_BODY_BYTES) => Ok(HEAD_BYTES + len + TAG_BYTES),
        Some(_) => Err(Rejected::Here),
    }
}

/// Opens a whole record where it lies, and returns its kind and body.
fn open<'a>(keys: &mut Sequence, record: &'a mut [u8]) -> Result<(u8, &'a [u8]), Rejected> {
    let (head, sealed) = record.split_at_mut(HEAD_BYTES);
    Ok((head[3], keys.next().open_in_place(head, sealed).ok_or(Rejected::Here)?))
}
