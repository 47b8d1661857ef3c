//! Windows of tagged messages through the safe API, whose non-blocking calls own their buffers.

use std::mem::take;
use std::sync::Arc;

use anyhow::{Context, Result};
use weftline::Filter;

use super::{KIB, MIB, window};
use crate::bench::pattern::{check_pattern, check_stamp, patterned, stamp};
use crate::bench::side::Side;
use crate::bench::timing::Timing;
use crate::bench::wire::tag;

/// Operations cannot share a vector, as those of the OSU benchmarks share their one buffer. So only as many are
/// in flight as stay in the cache that it does: the first level for short messages, and else the second.
fn depth(size: usize) -> usize {
    let bytes = if size <= SHORT_BYTES { 16 * KIB } else { 256 * KIB };
    (bytes / size.max(1)).clamp(2, window(size))
}

const SHORT_BYTES: usize = 8 * KIB;

pub fn stream(side: &mut Side) -> Result<Timing> {
    let size = side.job.size;
    match side.leads() {
        true if size <= SHORT_BYTES => send_vectors(side),
        true => send_shared(side),
        false if size < MIB => receive_posted(side),
        false => receive_blocking(side),
    }
}

fn send_vectors(side: &mut Side) -> Result<Timing> {
    let (size, peer) = (side.job.size, side.peer());
    let (mut vectors, mut turn) = (vec![patterned(size); depth(size)], 0);
    side.time(|wire| {
        turn += 1;
        vectors.iter_mut().for_each(|bytes| stamp(bytes, turn));
        let endpoint = &mut wire.endpoint;
        for bytes in &mut vectors {
            endpoint.start_send(peer, tag::DATA, take(bytes));
        }
        for _ in vectors.len()..window(size) {
            let bytes = endpoint.wait_any()?.into_vec()?;
            endpoint.start_send(peer, tag::DATA, bytes);
        }
        for bytes in &mut vectors {
            *bytes = endpoint.wait_any()?.into_vec()?;
        }
        wire.await_signal(peer, tag::WINDOW)
    })
}

fn send_shared(side: &mut Side) -> Result<Timing> {
    let (size, peer) = (side.job.size, side.peer());
    let (mut bytes, mut sends, mut turn) = (Arc::<[u8]>::from(patterned(size)), Vec::new(), 0);
    side.time(|wire| {
        turn += 1;
        stamp(Arc::get_mut(&mut bytes).context("a send kept its buffer")?, turn);
        sends.extend((0..window(size)).map(|_| wire.endpoint.start_send(peer, tag::DATA, bytes.clone())));
        for send in sends.drain(..) {
            wire.endpoint.wait(send)?.result?;
        }
        wire.await_signal(peer, tag::WINDOW)
    })
}

fn receive_posted(side: &mut Side) -> Result<Timing> {
    let (size, peer) = (side.job.size, side.peer());
    let (filter, depth) = (Filter::tag(tag::DATA).peer(peer), depth(size));
    let (mut vectors, mut turn) = (vec![vec![0; size]; depth], 0);
    let timing = side.time(|wire| {
        turn += 1;
        let endpoint = &mut wire.endpoint;
        for room in &mut vectors {
            endpoint.start_recv(filter, take(room));
        }
        for _ in depth..window(size) {
            let room = endpoint.wait_any()?.into_vec()?;
            endpoint.start_recv(filter, room);
        }
        for arrived in &mut vectors {
            *arrived = endpoint.wait_any()?.into_vec()?;
        }
        check_stamp(&vectors[depth - 1], turn)?;
        wire.signal(peer, tag::WINDOW)
    })?;
    vectors.iter().try_for_each(|arrived| check_pattern(arrived))?;
    Ok(timing)
}

fn receive_blocking(side: &mut Side) -> Result<Timing> {
    let (size, peer) = (side.job.size, side.peer());
    let (arrived, mut turn) = (side.buffer(size)?, 0);
    let timing = side.time(|wire| {
        turn += 1;
        (0..window(size)).try_for_each(|_| wire.receive(peer, tag::DATA, &arrived))?;
        arrived.check_stamp(turn)?;
        wire.signal(peer, tag::WINDOW)
    })?;
    arrived.check_pattern()?;
    Ok(timing)
}
