//! One of the two endpoints in a check, and the steps that checks share.

use std::time::Duration;

use anyhow::{Result, ensure};
use weftline::{Endpoint, Key, Peer, Remote};

const MEETING: u64 = 1;
pub const DATA: u64 = 2;
/// Changes with the checks, which both sides must have alike.
const VERSION: u64 = 2;
/// How long a step may take before it counts as failed.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Side {
    pub endpoint: Endpoint,
    pub peer: Peer,
    /// Tells the two sides apart.
    pub leads: bool,
    /// The kinds of memory that have been checked.
    pub memories: Vec<&'static str>,
}

/// Bytes that differ with `seed`, and from page to page.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..4099_usize)
        .map(|place| ((place + 4099 * seed).wrapping_mul(2_654_435_761) >> 13) as u8)
        .collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

impl Side {
    pub fn new(mut endpoint: Endpoint, peer: Peer, leads: bool) -> Self {
        endpoint.set_timeout(Some(PATIENCE));
        Self { endpoint, peer, leads, memories: vec!["host"] }
    }

    /// Gives the peer a number, and returns its own.
    pub fn swap(&mut self, number: u64) -> Result<u64> {
        let mut theirs = [0; 8];
        self.endpoint.send(self.peer, MEETING, &number.to_le_bytes())?;
        self.endpoint.recv(MEETING, &mut theirs)?;
        Ok(u64::from_le_bytes(theirs))
    }

    /// Waits until the peer has come as far.
    pub fn meet(&mut self) -> Result<()> {
        self.swap(0).map(drop)
    }

    pub fn agree(&mut self) -> Result<()> {
        let theirs = self.swap(VERSION)?;
        ensure!(theirs == VERSION, "the other side's selftest is version {theirs}, not {VERSION}");
        Ok(())
    }

    /// What this side sends in a round, and what it should get.
    pub fn patterns(&self, round: usize, len: usize) -> [Vec<u8>; 2] {
        [self.leads, !self.leads].map(|leads| pattern(2 * round + usize::from(leads), len))
    }

    /// Sends and receives at once.
    pub fn cross(&mut self, round: usize, len: usize) -> Result<()> {
        let ([ours, theirs], mut got) = (self.patterns(round, len), vec![0; len]);
        let send = self.endpoint.start_send(self.peer, DATA, ours);
        let envelope = self.endpoint.recv(DATA, &mut got)?;
        ensure!(envelope.len == len && got == theirs, "a message of {len} bytes came with other bytes");
        Ok(self.endpoint.wait(send)?.result.map(drop)?)
    }

    /// The peer's region, in return for the key of ours.
    pub fn trade(&mut self, key: Key) -> Result<Remote> {
        Ok(Remote::new(self.peer, Key::from_bits(self.swap(key.to_bits())?)))
    }
}
