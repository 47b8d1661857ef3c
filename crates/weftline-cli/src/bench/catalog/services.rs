//! Streams and calls, through their blocking interfaces, on a shared endpoint beside the benchmark's own.

use std::collections::VecDeque;
use std::io::{Read, Write};

use anyhow::Result;
use weftline::rpc::{Client, MAX_HEADER, Server};
use weftline::stream::{Listener, Stream};
use weftline::{Buffer, Peer, SharedEndpoint, Wait};

use super::{Baseline, KIB, MIB, Test, messages, one_way, pair, window, window_bandwidth};
use crate::bench::floors::Traffic;
use crate::bench::side::Side;
use crate::bench::timing::Figure;

const PORT: u16 = 1;

pub const STREAM_LATENCY: Test = Test {
    name: "stream-latency",
    about: "Half the round trip of a write to a stream",
    by_default: false,
    sizes: &[8],
    takes: |size| size > 0,
    main: pair(stream_latency),
    baseline: Baseline::Socket(|_| Traffic::PingPong, one_way),
};

pub const STREAM_BANDWIDTH: Test = Test {
    name: "stream-bandwidth",
    about: "Bytes a second through a stream, in windows of 64 writes",
    by_default: false,
    sizes: &[64 * KIB, MIB],
    takes: |size| size > 0,
    main: pair(stream_bandwidth),
    baseline: Baseline::Socket(|size| Traffic::Window(window(size)), window_bandwidth),
};

pub const RPC: Test = Test {
    name: "rpc",
    about: "The whole round trip of a call and its reply",
    by_default: false,
    sizes: &[32, MIB],
    takes: |_| true,
    main: pair(call),
    baseline: Baseline::Easier(
        "tagged ping-pong",
        pair(|side| messages::ping_pong(side).map(|half| Figure { value: 2.0 * half.value, ..half })),
    ),
};

pub const RPC_RATE: Test = Test {
    name: "rpc-rate",
    about: "Calls a second, with 64 in flight",
    by_default: false,
    sizes: &[32],
    takes: |size| size <= MAX_HEADER,
    main: pair(call_rate),
    baseline: Baseline::None,
};

/// Opens an endpoint on each side, and has `prepare` use it before the other side can.
pub fn join<T>(
    side: &mut Side,
    prepare: fn(&SharedEndpoint, u16) -> weftline::Result<T>,
) -> Result<(SharedEndpoint, Peer, T)> {
    let (endpoint, other) = (SharedEndpoint::with_config(side.wire.config.clone())?, side.peer());
    let prepared = prepare(&endpoint, PORT)?;
    side.wire.tell(other, &endpoint.address().to_string())?;
    let peer = endpoint.peer(&side.wire.hear::<String>(Some(other))?.1.parse()?);
    Ok((endpoint, peer, prepared))
}

fn open_stream(side: &mut Side) -> Result<Stream> {
    let (endpoint, peer, listener) = join(side, Listener::new)?;
    Ok(if side.leads() { Stream::open(&endpoint, peer, PORT) } else { listener.accept() }?)
}

fn stream_latency(side: &mut Side) -> Result<Figure> {
    let (size, leads, stream) = (side.job.size, side.leads(), open_stream(side)?);
    let (out, arrived) = (side.source(size)?, side.buffer(size)?);
    let write = || Ok(out.with_bytes(|bytes| (&stream).write_all(bytes))??);
    let mut turn = 0;
    let timing = side.time(|_| {
        turn += 1;
        out.stamp(turn)?;
        if leads {
            write()?;
        }
        arrived.with_bytes(|room| (&stream).read_exact(room))??;
        arrived.check_stamp(turn)?;
        if leads { Ok(()) } else { write() }
    })?;
    arrived.check_pattern()?;
    Ok(one_way(timing, size))
}

fn stream_bandwidth(side: &mut Side) -> Result<Figure> {
    let (size, leads, stream) = (side.job.size, side.leads(), open_stream(side)?);
    let buffer = if leads { side.source(size) } else { side.buffer(size) }?;
    let mut turn = 0;
    let timing = side.time(|_| {
        for _ in 0..window(size) {
            turn += 1;
            if leads {
                buffer.stamp(turn)?;
                buffer.with_bytes(|bytes| (&stream).write_all(bytes))??;
            } else {
                buffer.with_bytes(|room| (&stream).read_exact(room))??;
                buffer.check_stamp(turn)?;
            }
        }
        Ok(if leads { (&stream).read_exact(&mut [0]) } else { (&stream).write_all(&[0]) }?)
    })?;
    buffer.check_pattern()?;
    Ok(window_bandwidth(timing, size))
}

/// Answers this many calls a step, each with what it brought.
fn echo(side: &mut Side, server: &Server, calls: usize) -> Result<Figure> {
    let (size, mut body) = (side.job.size, Vec::new());
    let mut header = [0; MAX_HEADER];
    let timing = side.time(|_| {
        for _ in 0..calls {
            let mut request = server.recv()?;
            if size <= MAX_HEADER {
                let header = &mut header[..request.header().len()];
                header.copy_from_slice(request.header());
                request.reply(header)?;
            } else {
                body.resize(size, 0);
                request.read_body(&mut body)?;
                let finished = request.reply_with(&[], std::mem::take(&mut body)).wait();
                body = finished.into_vec()?;
            }
        }
        Ok(())
    })?;
    Ok(timing.time_each(calls))
}

/// The bytes are the header if they fit one, and else the body.
fn call(side: &mut Side) -> Result<Figure> {
    let (size, (endpoint, peer, server)) = (side.job.size, join(side, Server::new)?);
    if !side.leads() {
        return echo(side, &server, 1);
    }
    let (client, out, arrived) = (Client::new(&endpoint, peer, PORT), side.source(size)?, side.buffer(size)?);
    let mut turn = 0;
    let timing = side.time(|_| {
        turn += 1;
        out.stamp(turn)?;
        if size <= MAX_HEADER {
            let reply = out.with_bytes(|bytes| client.call(bytes, &[]))??;
            arrived.with_bytes(|room| room.copy_from_slice(reply.header()))?;
        } else {
            let mut reply = out.with_bytes(|bytes| client.call(&[], bytes))??;
            arrived.with_bytes(|room| reply.read_body(room))??;
        }
        arrived.check_stamp(turn)
    })?;
    arrived.check_pattern()?;
    Ok(timing.time_each(1))
}

fn call_rate(side: &mut Side) -> Result<Figure> {
    let (size, (endpoint, peer, server)) = (side.job.size, join(side, Server::new)?);
    if !side.leads() {
        return echo(side, &server, window(size));
    }
    let (client, out, arrived) = (Client::new(&endpoint, peer, PORT), side.source(size)?, side.buffer(size)?);
    let (mut turn, mut calls) = (0, VecDeque::new());
    let timing = side.time(|_| {
        for _ in 0..window(size) {
            turn += 1;
            out.stamp(turn)?;
            calls.push_back((turn, out.with_bytes(|bytes| client.start_call(bytes, Buffer::default()))?));
        }
        calls.drain(..).try_for_each(|(turn, call)| {
            let reply = call.wait()?;
            arrived.with_bytes(|room| room.copy_from_slice(reply.header()))?;
            arrived.check_stamp(turn)
        })
    })?;
    arrived.check_pattern()?;
    Ok(timing.rate(window(size)))
}
