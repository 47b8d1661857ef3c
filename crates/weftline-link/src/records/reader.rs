//! Opens records where they lie, and delivers from each only once its tag has been checked.

use std::io;

use super::{HEAD_BYTES, Rejected, Tally, kind, open, record_len};
use crate::cipher::{Generation, Sequence, TAG_BYTES};
use crate::stream::Decoder;
use crate::{Flow, PathId, Sink};

pub struct Reader {
    keys: Sequence,
    /// What a pause has left of the record that was opened last.
    unread: usize,
    /// How many bytes it is done with.
    passed: u64,
    pub tally: Tally,
}

impl Reader {
    pub fn new(key: Generation) -> Self {
        Self { keys: Sequence::new(key), unread: 0, passed: 0, tally: Tally::default() }
    }

    /// As [`Decoder::feed`], for a stream of records.
    pub fn feed<S: Sink + ?Sized>(
        &mut self,
        decoder: &mut Decoder,
        path: PathId,
        bytes: &mut [u8],
        sink: &mut S,
    ) -> io::Result<(usize, Flow)> {
        let (mut used, mut flow) = (0, Flow::Continue);
        while flow == Flow::Continue {
            if self.unread == 0 {
                let len = record_len(&bytes[used..])?;
                let Some(record) = bytes.get_mut(used..used + len) else { break };
                self.unread = self.take(record)?;
                used += if self.unread == 0 { len } else { HEAD_BYTES };
                continue;
            }
            let taken;
            (taken, flow) =
                decoder.feed(path, &bytes[used..used + self.unread], sink).map_err(io::Error::other)?;
            self.unread -= taken;
            used += taken + if self.unread == 0 { TAG_BYTES } else { 0 };
            if self.unread > 0 && flow == Flow::Continue {
                return Err(io::Error::other("the peer sent a record that ends inside a frame"));
            }
        }
        self.tally.heard = self.passed + bytes.len() as u64;
        self.passed += used as u64;
        Ok((used, flow))
    }

    /// Returns how much data the record holds.
    fn take(&mut self, record: &mut [u8]) -> io::Result<usize> {
        let (kind, body) = open(&mut self.keys, record)?;
        match (kind, body.first_chunk()) {
            (kind::DATA, _) => {
                self.tally.here += 1;
                return Ok(body.len());
            }
            (kind::RECEIPT, Some(&count)) => self.tally.there = u64::from_le_bytes(count),
            (kind::REJECTION, _) => return Err(Rejected::There.into()),
            _ => return Err(io::Error::other(format!("the peer sent a malformed record (kind {kind})"))),
        }
        Ok(0)
    }
}
