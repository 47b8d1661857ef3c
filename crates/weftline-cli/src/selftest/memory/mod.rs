//! The checks that change the address space under the link's registrations.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

use std::process::Command;

use anyhow::{Result, ensure};
use weftline::PageBuffer;

#[cfg(unix)]
use self::linux::{Fork, IDLE_SHELL, replace_pages};
#[cfg(windows)]
use self::windows::{Fork, IDLE_SHELL, replace_pages};
use super::side::{DATA, Side};

/// Long enough to go by RDMA, with a cache or without.
const LEN: usize = 256 << 10;

/// Moves a round's bytes from the leader's `buffer` to the follower's, and other bytes back.
fn there_and_back(side: &mut Side, round: usize, buffer: &mut [u8]) -> Result<()> {
    let [ours, theirs] = side.patterns(round, buffer.len());
    for leader_sends in [true, false] {
        if side.leads == leader_sends {
            buffer.copy_from_slice(&ours);
            side.endpoint.send(side.peer, DATA, buffer)?;
        } else {
            side.endpoint.recv(DATA, buffer)?;
            ensure!(*buffer == theirs, "round {round} moved pages that the address no longer has");
        }
    }
    Ok(())
}

pub fn reused_addresses_are_never_stale(side: &mut Side) -> Result<()> {
    let mut buffer = PageBuffer::zeroed(LEN)?;
    for round in 0..5 {
        there_and_back(side, round, &mut buffer)?;
        if !replace_pages(&mut buffer, round)? {
            drop(buffer);
            buffer = PageBuffer::zeroed(LEN)?;
        }
    }
    // So large that `free` always gives it back to the kernel, which tends to offer the address again.
    (5..8).try_for_each(|round| there_and_back(side, round, &mut vec![0; 64 << 20][100..][..LEN]))
}

pub fn fork_and_system_in_mid_transfer_corrupt_nothing(side: &mut Side) -> Result<()> {
    let (mut ours, mut got) = (vec![0; LEN], vec![0; LEN]);
    for round in 0..3 {
        let [fresh, theirs] = side.patterns(round, LEN);
        // The same registered pages each round, written after the last round's fork.
        ours.copy_from_slice(&fresh);
        let start = ours.as_ptr();
        let receive = side.endpoint.start_recv(DATA, got);
        let send = side.endpoint.start_send(side.peer, DATA, ours);
        // SAFETY: the send holds those bytes until it is waited for.
        let child = unsafe { Fork::expecting(start, &fresh) }?;
        ensure!(Command::new(IDLE_SHELL[0]).args(&IDLE_SHELL[1..]).status()?.success(), "a shell failed");
        let [sent, received] = [side.endpoint.wait(send)?, side.endpoint.wait(receive)?];
        sent.result.and(received.result)?;
        (ours, got) = (sent.buffer.into_vec(), received.buffer.into_vec());
        // While the child lives, this is what would part the pages from their registration.
        ours.fill(0);
        let child_agrees = child.wait()?;
        ensure!(got == theirs, "round {round} brought other bytes");
        ensure!(child_agrees, "the child saw other bytes");
    }
    Ok(())
}
