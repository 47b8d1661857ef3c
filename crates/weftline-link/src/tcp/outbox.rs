//! A connection's way out: a lone frame goes at once, and a burst in one system call.

use std::io;
use std::time::Instant;

use weftline_sys::net::Socket;

use super::socket;
use crate::burst::Burst;
use crate::records::{self, Tally, Writer};
use crate::{Chunk, Head, PathEvent, Span, stream};

/// A burst is written when it reaches this size: just under two of the kernel's largest packets.
const WRITE_BYTES: usize = 120 << 10;
/// Bulk that is copied goes in pieces of just under five of those.
pub const BULK_BYTES: usize = 310 << 10;
/// Clear bulk is not, and all that a sender pushes to another host takes one call. What the kernel refuses must be copied.
pub(super) const CLEAR_BULK_BYTES: usize = 512 << 10;
/// Sealed bulk is written whenever it fills two of those packets. Writes are then spread evenly between the sealing,
/// which spares a kernel that paces most of its timers, and the receiver opens one while the next is sealed.
const SEALED_BYTES: usize = 125 << 10;
/// With this much refused by the kernel, the outbox is full.
const FULL_BYTES: usize = 256 << 10;
/// Within one host nothing is paced, and the kernel seldom refuses.
const BULK_BYTES_ON_HOST: usize = 1 << 20;

pub(super) struct Outbox {
    pub on_host: bool,
    bytes: Vec<u8>,
    /// How many of them the kernel has taken.
    taken: usize,
    /// Everything passes through it, if the path is encrypted.
    records: Option<Box<Writer>>,
    burst: Burst,
    /// The kernel refused some of the last write.
    pub blocked: bool,
    /// Something was written since the connection's health was last good.
    pub unconfirmed: bool,
}

impl Outbox {
    pub fn new(on_host: bool, records: Option<Box<Writer>>) -> Self {
        let (bytes, burst) = Default::default();
        Self { on_host, bytes, taken: 0, records, burst, blocked: false, unconfirmed: false }
    }

    /// Drops what waits, once the socket has failed.
    pub fn discard(&mut self) {
        self.seal();
        *self = Self::new(self.on_host, self.records.take());
    }

    pub fn waiting(&self) -> usize {
        self.bytes.len() - self.taken
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline]
    pub fn queue(&mut self, head: Head<'_>, payload: Span<'_>) {
        records::encode(self.records.as_deref_mut(), head, payload, &mut self.bytes);
    }

    /// See [`Writer::rejection`].
    pub fn queue_rejection(&mut self) {
        self.records.iter_mut().for_each(|records| records.rejection(&mut self.bytes));
    }

    /// See [`Writer::check`].
    pub fn check(&mut self, now: Instant, tally: Tally, is_moving: bool) -> Option<PathEvent> {
        self.records.as_mut()?.check(now, tally, is_moving, &mut self.bytes)
    }

    pub fn needs_checks(&self, tally: Tally) -> bool {
        self.unconfirmed || self.records.as_ref().is_some_and(|records| records.needs_checks(tally))
    }

    pub fn send(
        &mut self,
        socket: &Socket,
        head: Head<'_>,
        payload: Span<'_>,
        more: bool,
    ) -> io::Result<bool> {
        if self.waiting() >= FULL_BYTES {
            return Ok(false);
        }
        self.queue(head, payload);
        let may_wait = more || self.burst.may_hold(Instant::now);
        if !self.blocked && (self.waiting() >= WRITE_BYTES || !may_wait) {
            self.write(socket, &[])?;
        }
        Ok(true)
    }

    pub fn bulk_room(&self) -> usize {
        match self.records {
            _ if self.blocked => 0,
            Some(_) => BULK_BYTES,
            None if self.on_host => BULK_BYTES_ON_HOST,
            None => CLEAR_BULK_BYTES,
        }
    }

    pub fn send_bulk(
        &mut self,
        socket: &Socket,
        chunk: Chunk,
        parts: &[Span<'_>],
        more: bool,
    ) -> io::Result<()> {
        if let Some(records) = &mut self.records {
            records.bulk_head(chunk, parts, &mut self.bytes);
            parts.iter().try_for_each(|&part| self.seal_part(socket, part))?;
            return if more || self.blocked { Ok(()) } else { self.write(socket, &[]) };
        }
        let (len, start) =
            (parts.iter().map(|part| part.len()).sum(), parts.first().map_or(0, |it| it.as_ptr().addr()));
        // The kernel copies a write to the start of a page. On AMD's processors that takes twenty times as long
        // if the bytes land 1 to 31 bytes further into their page than they came from.
        let padding = start.wrapping_sub(self.waiting() + stream::BULK_HEAD_BYTES) % 64;
        stream::encode_padded_bulk_head(chunk, len, padding as u8, &mut self.bytes);
        self.write(socket, parts)
    }

    /// Seals one part of some bulk, and writes as it goes.
    fn seal_part(&mut self, socket: &Socket, mut rest: Span<'_>) -> io::Result<()> {
        while !rest.is_empty() {
            if !self.blocked && self.waiting() >= SEALED_BYTES {
                self.write(socket, &[])?;
            }
            let room = if self.blocked { rest.len() } else { SEALED_BYTES - self.waiting() };
            self.records.iter_mut().for_each(|records| records.bulk(rest.take(room), &mut self.bytes));
            rest = rest.skip(room);
        }
        Ok(())
    }

    /// Writes what waits, and ends the burst.
    pub fn flush(&mut self, socket: &Socket) -> io::Result<()> {
        let mut burst = std::mem::take(&mut self.burst);
        let flushed =
            burst.end(Instant::now, || if self.is_empty() { Ok(()) } else { self.write(socket, &[]) });
        self.burst = burst;
        flushed
    }

    #[inline]
    fn seal(&mut self) {
        self.records.iter_mut().for_each(|records| records.finish(&mut self.bytes));
    }

    fn write(&mut self, socket: &Socket, parts: &[Span<'_>]) -> io::Result<()> {
        self.seal();
        let written = socket::write(socket, &self.bytes[self.taken..], parts)?;
        if self.burst.is_open() {
            self.burst.note_write(Instant::now());
        }
        let mut of_parts = written.saturating_sub(self.waiting());
        self.taken += written - of_parts;
        if self.taken >= self.waiting() {
            self.bytes.drain(..self.taken);
            self.taken = 0;
        }
        for part in parts {
            part.skip(of_parts).append_to(&mut self.bytes);
            of_parts = of_parts.saturating_sub(part.len());
        }
        (self.blocked, self.unconfirmed) = (!self.is_empty(), true);
        Ok(())
    }

    /// Frees the buffer of a connection that has gone quiet.
    pub fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
    }
}
