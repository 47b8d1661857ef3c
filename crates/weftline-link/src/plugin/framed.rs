//! Frames and bulk over a plug-in's stream of bytes.

use std::io;
use std::time::Instant;

use super::calls::Pipe;
use crate::cipher::Keys;
use crate::records::{self, MAX_RECORD_BYTES, Reader, Writer};
use crate::stream::{self, Decoder};
use crate::{Chunk, Flow, Head, Interest, PathEvent, PathId, Sink, Span, Watched};

/// On an encrypted path, a record more.
const INBOX_BYTES: usize = 32 << 10;
/// With this much waiting for the plug-in, the path is full. It is also the longest piece of bulk.
const FULL_BYTES: usize = 128 << 10;
/// So that a stream leaves time for other peers, and for the caller.
const READS_PER_POLL: usize = 8;

pub struct Framed {
    pipe: Watched<Pipe>,
    /// What the plug-in has yet to take.
    outbox: Vec<u8>,
    inbox: Box<[u8]>,
    /// The bytes of the inbox that are not yet delivered.
    start: usize,
    end: usize,
    decoder: Decoder,
    /// Everything passes through these, if the path is encrypted.
    writer: Option<Box<Writer>>,
    reader: Option<Box<Reader>>,
    /// The plug-in has taken part of a backlog since the last check.
    is_moving: bool,
    /// Why it can send no more. What has come is delivered first.
    pub fault: Option<io::Error>,
}

impl Framed {
    pub fn new(pipe: Watched<Pipe>, keys: Option<Keys>) -> Self {
        let inbox = vec![0; INBOX_BYTES + if keys.is_some() { MAX_RECORD_BYTES } else { 0 }].into();
        let ((writer, reader), (outbox, decoder)) = (records::halves(keys), Default::default());
        Self { pipe, outbox, inbox, start: 0, end: 0, decoder, writer, reader, is_moving: false, fault: None }
    }

    /// See [`Writer::needs_checks`].
    pub fn needs_checks(&self) -> bool {
        self.writer
            .as_ref()
            .zip(self.reader.as_ref())
            .is_some_and(|(writer, reader)| writer.needs_checks(reader.tally))
    }

    /// See [`Writer::check`].
    pub fn check(&mut self, now: Instant) -> Option<PathEvent> {
        let (tally, is_moving) = (self.reader.as_ref()?.tally, std::mem::take(&mut self.is_moving));
        let event = self.writer.as_mut()?.check(now, tally, is_moving, &mut self.outbox);
        self.flush();
        event
    }

    /// See [`Writer::rejection`].
    pub fn send_rejection(&mut self) {
        self.writer.iter_mut().for_each(|writer| writer.rejection(&mut self.outbox));
        self.flush();
    }

    pub fn send(&mut self, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        let fits = self.bulk_room() > 0;
        if fits {
            records::encode(self.writer.as_deref_mut(), head, payload, &mut self.outbox);
        }
        if !(fits && more) {
            self.flush();
        }
        fits
    }

    pub fn bulk_room(&self) -> usize {
        if self.fault.is_none() && self.outbox.len() < FULL_BYTES { FULL_BYTES } else { 0 }
    }

    /// On a clear path, it copies only what the plug-in does not take at once.
    pub fn send_bulk(&mut self, chunk: Chunk, parts: &[Span<'_>]) {
        if let Some(writer) = &mut self.writer {
            writer.bulk_head(chunk, parts, &mut self.outbox);
            parts.iter().for_each(|&part| writer.bulk(part, &mut self.outbox));
            self.flush();
            return;
        }
        stream::encode_bulk_head(chunk, parts.iter().map(|part| part.len()).sum(), &mut self.outbox);
        self.flush();
        for &part in parts.iter().filter(|part| !part.is_empty()) {
            let taken = if self.outbox.is_empty() { offer(&self.pipe, part, &mut self.fault) } else { 0 };
            part.skip(taken).append_to(&mut self.outbox);
        }
    }

    /// Returns whether anything went.
    pub fn flush(&mut self) -> bool {
        self.writer.iter_mut().for_each(|writer| writer.finish(&mut self.outbox));
        let taken = offer(&self.pipe, self.outbox[..].into(), &mut self.fault);
        self.outbox.drain(..taken);
        self.is_moving |= taken > 0 && !self.outbox.is_empty();
        taken > 0
    }

    pub fn arm(&mut self) {
        let armed = self.pipe.arm(!self.outbox.is_empty());
        if let Err(error) = armed.and_then(|interest| self.pipe.set_interest(interest)) {
            self.fault.get_or_insert(error);
        }
    }

    /// Room is mostly there, and would keep the descriptor ready.
    pub fn disarm(&mut self) {
        if let Err(error) = self.pipe.set_interest(Interest::Read) {
            self.fault.get_or_insert(error);
        }
    }

    /// Delivers what has come, and returns whether anything had.
    pub fn deliver(&mut self, path: PathId, sink: &mut dyn Sink) -> io::Result<bool> {
        let mut moved = false;
        for _ in 0..READS_PER_POLL {
            let unread = &mut self.inbox[self.start..self.end];
            let (used, flow) =
                records::feed(self.reader.as_deref_mut(), &mut self.decoder, path, unread, sink)?;
            self.start += used;
            moved |= used > 0;
            if flow == Flow::Pause
                || (used > 0 && self.decoder.bulk_ahead().is_none() && self.end < self.inbox.len())
            {
                return Ok(true);
            }
            match self.read(path, sink)? {
                None => return if moved { Ok(true) } else { self.fault.take().map_or(Ok(false), Err) },
                Some(Flow::Pause) => return Ok(true),
                Some(Flow::Continue) => moved = true,
            }
        }
        Ok(true)
    }

    /// One call of the plug-in, straight to where the bytes belong if that is known. `None` if none came.
    fn read(&mut self, path: PathId, sink: &mut dyn Sink) -> io::Result<Option<Flow>> {
        self.inbox.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let mut result = Ok(0);
        let landed = self.decoder.bulk_ahead().filter(|_| self.reader.is_none()).and_then(|(chunk, left)| {
            sink.land(path, chunk, left, &mut |parts| {
                let mut total = 0;
                for &part in parts.iter().filter(|part| !part.is_empty()) {
                    match self.pipe.receive(part) {
                        Ok(len) if len == part.len() => total += len,
                        Ok(len) => {
                            total += len;
                            break;
                        }
                        Err(error) => {
                            result = Err(error);
                            return total;
                        }
                    }
                }
                result = Ok(total);
                total
            })
        });
        let len = if landed.is_some() {
            result.inspect(|&len| self.decoder.bulk_arrived(len))?
        } else {
            self.pipe.receive((&mut self.inbox[self.end..]).into()).inspect(|len| self.end += len)?
        };
        Ok((len > 0).then(|| landed.unwrap_or(Flow::Continue)))
    }
}

/// Gives the plug-in as much of `bytes` as it takes, and returns how much that was.
fn offer(pipe: &Pipe, bytes: Span<'_>, fault: &mut Option<io::Error>) -> usize {
    let mut taken = 0;
    while taken < bytes.len() && fault.is_none() {
        match pipe.send(bytes.skip(taken)) {
            Ok(0) => break,
            Ok(len) => taken += len,
            Err(error) => *fault = Some(error),
        }
    }
    taken
}
