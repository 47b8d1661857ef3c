//! The stream's unacknowledged bytes, stored as the datagrams that carry them.
//!
//! Datagrams lie end to end in blocks, each behind room for its header, so that a run of them goes
//! to the kernel in one piece without another copy.

use std::collections::VecDeque;

use super::WINDOW_DATAGRAMS;
use super::header::{FIRST, HEADER_BYTES};
use crate::Span;

/// Enough blocks for one pipe at full speed.
const POOLED_BLOCKS: usize = 64;

/// Spare blocks, shared by all pipes so that an idle one holds none.
#[derive(Default)]
pub struct Pool(Vec<Vec<u8>>);

struct Datagram {
    block: u32,
    offset: u16,
    len: u16,
    losses: u8,
}

pub struct Outbox {
    blocks: VecDeque<Vec<u8>>,
    /// The most that one holds.
    block_bytes: usize,
    first_block: u32,
    datagrams: VecDeque<Datagram>,
    /// The number of `datagrams[0]`. The peer has everything before it.
    pub first: u64,
    /// The first datagram that has never been sent. From here on the last one may still grow.
    pub unsent: u64,
    pub unsent_bytes: usize,
    /// The size of datagrams `first..unsent`, which the peer may have to hold.
    pub sent_bytes: usize,
}

impl Outbox {
    pub fn new(block_bytes: usize) -> Self {
        Self {
            block_bytes,
            blocks: VecDeque::new(),
            first_block: 0,
            datagrams: VecDeque::new(),
            first: FIRST,
            unsent: FIRST,
            unsent_bytes: 0,
            sent_bytes: 0,
        }
    }

    /// One past the last datagram that the peer's window admits.
    pub fn sendable_end(&self) -> u64 {
        self.first + self.datagrams.len().min(WINDOW_DATAGRAMS) as u64
    }

    pub fn len_of(&self, number: u64) -> usize {
        self.get(number).len.into()
    }

    fn get(&self, number: u64) -> &Datagram {
        &self.datagrams[(number - self.first) as usize]
    }

    /// Counts one more loss of a datagram and returns how many it has had.
    pub fn count_loss(&mut self, number: u64) -> u8 {
        let losses = &mut self.datagrams[(number - self.first) as usize].losses;
        *losses = losses.saturating_add(1);
        *losses
    }

    pub fn write(&mut self, mut bytes: Span<'_>, datagram_bytes: usize, pool: &mut Pool) {
        while !bytes.is_empty() {
            let room = match self.datagrams.back().filter(|_| self.unsent_bytes > 0) {
                Some(last) => {
                    datagram_bytes.min(self.block_bytes - usize::from(last.offset)) - usize::from(last.len)
                }
                None => 0,
            };
            if room == 0 {
                self.start_datagram(datagram_bytes.min(HEADER_BYTES + bytes.len()), pool);
                continue;
            }
            let piece = bytes.take(room);
            bytes = bytes.skip(room);
            piece.append_piece_to(self.blocks.back_mut().expect("a datagram has a block"));
            self.datagrams.back_mut().expect("room lies in a datagram").len += piece.len() as u16;
            self.unsent_bytes += piece.len();
        }
    }

    /// What would fill the last block, or a new one, after `head_bytes` more.
    pub fn room_in_block(&self, head_bytes: usize, datagram_bytes: usize) -> usize {
        let payload_in = |bytes: usize| {
            bytes / datagram_bytes * (datagram_bytes - HEADER_BYTES)
                + (bytes % datagram_bytes).saturating_sub(HEADER_BYTES)
        };
        let room = self.datagrams.back().map_or(0, |last| {
            let (start, len) = (usize::from(last.offset), usize::from(last.len));
            if self.unsent_bytes > 0 {
                payload_in(self.block_bytes - start) - (len - HEADER_BYTES)
            } else {
                payload_in(self.block_bytes - start - len)
            }
        });
        if room > head_bytes { room - head_bytes } else { payload_in(self.block_bytes) - head_bytes }
    }

    fn start_datagram(&mut self, expected_bytes: usize, pool: &mut Pool) {
        if self.blocks.back().is_none_or(|block| block.len() + expected_bytes > self.block_bytes) {
            self.blocks.push_back(pool.0.pop().unwrap_or_default());
        }
        let last = self.blocks.len() - 1;
        let block = &mut self.blocks[last];
        self.datagrams.push_back(Datagram {
            block: self.first_block.wrapping_add(last as u32),
            offset: block.len() as u16,
            len: HEADER_BYTES as u16,
            losses: 0,
        });
        block.extend_from_slice(&[0; HEADER_BYTES]);
        self.unsent_bytes += HEADER_BYTES;
    }

    /// The longest run from `start` that the kernel can split again: adjacent datagrams of one size,
    /// of which the last may be shorter. It has at least one datagram, and else keeps within the limits.
    pub fn run(&mut self, start: u64, end: u64, max_bytes: usize) -> &mut [u8] {
        let head = self.get(start);
        let (block, offset, stride) = (head.block, usize::from(head.offset), head.len);
        let (mut bytes, mut previous_len) = (usize::from(stride), stride);
        for number in start + 1..end {
            let next = self.get(number);
            let fits = bytes + usize::from(next.len) <= max_bytes;
            if !fits || next.block != block || previous_len != stride || next.len > stride {
                break;
            }
            bytes += usize::from(next.len);
            previous_len = next.len;
        }
        &mut self.blocks[block.wrapping_sub(self.first_block) as usize][offset..offset + bytes]
    }

    /// Forgets the datagrams before `ack`, which must all have been sent, and returns their size.
    pub fn release(&mut self, ack: u64, pool: &mut Pool) -> usize {
        let count = (ack - self.first) as usize;
        let bytes = self.datagrams.drain(..count).map(|datagram| usize::from(datagram.len)).sum::<usize>();
        (self.first, self.sent_bytes) = (ack, self.sent_bytes - bytes);
        let in_use = self.datagrams.front().map(|datagram| datagram.block);
        while in_use != Some(self.first_block)
            && let Some(mut block) = self.blocks.pop_front()
        {
            self.first_block = self.first_block.wrapping_add(1);
            if pool.0.len() < POOLED_BLOCKS {
                block.clear();
                pool.0.push(block);
            }
        }
        bytes
    }
}
