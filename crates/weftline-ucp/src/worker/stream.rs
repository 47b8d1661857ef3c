//! The receiving side of an endpoint's stream: the bytes that have come, and the receives that wait for them.

use std::collections::VecDeque;

use weftline::raw::Raw;

use super::block::Kept;
use super::request::{Ending, Request};
use crate::abi::*;
use crate::datatype::Sink;
use crate::status::Result;

pub struct Receive {
    pub request: Request,
    pub sink: Sink,
    /// It takes a multiple of this many bytes.
    pub unit: usize,
    pub waits_for_all: bool,
}

#[derive(Default)]
pub struct Stream {
    chunks: VecDeque<Kept>,
    /// The bytes in those.
    unread: usize,
    pub receives: VecDeque<Receive>,
    /// Its endpoint is among those that `ucp_stream_worker_poll` will give.
    pub is_listed: bool,
}

impl Stream {
    pub fn has_unread(&self) -> bool {
        self.unread > 0
    }

    pub fn push(&mut self, chunk: Kept) {
        self.unread += chunk.range.len();
        self.chunks.extend((!chunk.range.is_empty()).then_some(chunk));
    }

    pub fn pop(&mut self) -> Option<Kept> {
        self.chunks.pop_front().inspect(|chunk| self.unread -= chunk.range.len())
    }

    /// Fills the oldest receive, if enough has come for it. It has yet to be [finished](Receive::finish).
    pub fn serve(&mut self, raw: &mut Raw<'_>) -> Option<(Receive, Result<usize>)> {
        let Receive { sink, unit, waits_for_all, .. } = self.receives.front()?;
        let room = sink.parts.len();
        let len = room.min(self.unread / unit * unit);
        if len < room && (*waits_for_all || len == 0) {
            return None;
        }
        let (mut done, mut outcome) = (0, Ok(len));
        while done < len {
            let chunk = &mut self.chunks[0];
            let part = chunk.range.len().min(len - done);
            outcome = sink.write(raw, done, &chunk.bytes()[..part]).and(outcome);
            (chunk.range.start, done) = (chunk.range.start + part, done + part);
            self.chunks.pop_front_if(|chunk| chunk.range.is_empty());
        }
        self.unread -= len;
        Some((self.receives.pop_front()?, outcome))
    }
}

impl Receive {
    /// It runs the caller's code.
    pub fn finish(self, filled: Result<usize>) -> (Request, Ending) {
        let unpacked = self.sink.finish(filled.unwrap_or(0));
        let status = filled.and(unpacked).err().unwrap_or(UCS_OK);
        (self.request, Ending { status, ..Ending::received(0, filled.unwrap_or(0)) })
    }
}
