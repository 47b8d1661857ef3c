//! Reads back the Perfetto traces that `weftline trace` writes, one event at a time.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

use anyhow::{Context, Result};
use prost::Message;
use weftline::status::Snapshot;
use weftline_trace::Op;

use super::summary::{Item, Summary};
use crate::trace::perfetto::{self as pf, Event, Packet};

/// No packet of ours is nearly this long.
const MAX_PACKET_BYTES: u64 = 1 << 20;

/// `None` at the end, wherever that is, and at anything that is no packet.
fn next_packet(input: &mut impl BufRead, buffer: &mut Vec<u8>) -> io::Result<Option<Packet>> {
    let mut read = || {
        let mut bytes = input.by_ref().bytes();
        if bytes.next().transpose()? != Some(pf::PACKET_KEY) {
            return Ok(None);
        }
        let mut len = 0;
        for (shift, byte) in (0..28).step_by(7).zip(bytes) {
            let byte = byte?;
            len |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 && len < MAX_PACKET_BYTES {
                buffer.resize(len as usize, 0);
                input.read_exact(buffer)?;
                return Ok(Packet::decode(&buffer[..]).ok());
            }
        }
        Ok(None)
    };
    // The second is how a compressed trace's damage shows.
    read().or_else(|error: io::Error| match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput => Ok(None),
        _ => Err(error),
    })
}

#[derive(Default)]
struct Reader {
    /// The process of each track, as an index into the summary's.
    owners: HashMap<u64, usize>,
    by_pid: HashMap<u64, usize>,
    /// Every sequence has the same names, and a track of its own.
    annotations: HashMap<u64, String>,
    words: HashMap<u64, String>,
    default_tracks: HashMap<u32, u64>,
    open: HashMap<u64, Vec<(u64, Event)>>,
}

pub fn summarize(mut input: impl BufRead) -> Result<Summary> {
    let (mut buffer, mut reader) = (Vec::new(), Reader::default());
    let first = next_packet(&mut input, &mut buffer)?.and_then(|packet| packet.track);
    let length_ns =
        first.and_then(|it| it.name.strip_prefix(pf::FIRST_TRACK)?.strip_prefix(' ')?.parse().ok());
    let mut summary =
        Summary::new(length_ns.context("it is not a trace from this release's `weftline trace`")?);
    while let Some(packet) = next_packet(&mut input, &mut buffer)? {
        if packet.track.as_ref().is_some_and(|track| track.name == pf::LAST_TRACK && track.parent == 0) {
            return Ok(summary);
        }
        reader.packet(packet, &mut summary);
    }
    summary.warnings.push("the trace is cut short or damaged; this is what it holds".into());
    Ok(summary)
}

impl Reader {
    /// It returns an `Option` only so that `?` can pass over what is not ours.
    fn packet(&mut self, packet: Packet, summary: &mut Summary) -> Option<()> {
        if let Some(track) = packet.track {
            if let Some(process) = &track.process {
                self.by_pid.insert(process.pid.into(), summary.add_process(process.pid, &process.name));
            }
            let pid = track.process.map(|it| it.pid).or(track.thread.map(|it| it.pid));
            let owner = pid.map_or(self.owners.get(&track.parent), |pid| self.by_pid.get(&pid.into()));
            self.owners.insert(track.uuid, *owner?);
        }
        if let Some(interned) = packet.interned {
            self.annotations.extend(interned.annotation_names.into_iter().map(|name| (name.iid, name.text)));
            self.words.extend(interned.words.into_iter().map(|name| (name.iid, name.text)));
            self.default_tracks.insert(packet.sequence, packet.defaults?.event?.track);
        }
        let (event, at_ns) = (packet.event?, packet.timestamp?);
        let track = event.track.or_else(|| self.default_tracks.get(&packet.sequence).copied())?;
        let open = self.open.entry(track).or_default();
        let (begin_ns, event) = match event.kind {
            pf::BEGIN => {
                open.push((at_ns, event));
                return None;
            }
            pf::END => open.pop()?,
            pf::INSTANT => (at_ns, event),
            _ => return None,
        };
        let (depth, process) = (open.len(), *self.owners.get(&track)?);
        let Some(number) = event.name_iid.or(event.category_iid) else {
            let count =
                event.annotations.first().and_then(|count| count.number).map(|count| format!("{count} "));
            let (name, lack) =
                (&summary.processes[process].label, weftline_trace::printable(event.name?.as_bytes()));
            summary.warnings.push(format!("{name}: {}{lack}", count.unwrap_or_default()));
            return None;
        };
        let mut item = Item {
            op: Op::from_number(number.try_into().ok()?)?,
            name: event.name.as_deref().unwrap_or(""),
            process,
            depth,
            begin_ns,
            took_ns: at_ns.saturating_sub(begin_ns),
            count: 1,
            bytes: None,
            link: "",
            peer: None,
            failed: false,
            message: event.flow.or(event.ended_flow),
        };
        for annotation in &event.annotations {
            match self.annotations.get(&annotation.name_iid)?.as_str() {
                "bytes" => item.bytes = annotation.number,
                "link" => {
                    item.link = annotation.word_iid.and_then(|iid| self.words.get(&iid)).map_or("", |it| it)
                }
                "error" => item.failed = true,
                "count" => item.count = annotation.number?,
                pf::PART_OF if matches!(item.op, Op::Sent | Op::Received) => {
                    item.name = annotation.text.as_deref()?
                }
                pf::SNAPSHOT => {
                    summary.snapshots.extend(Snapshot::parse(annotation.text.as_ref()?.as_bytes()));
                    return None;
                }
                pf::PROCESS => item.peer = self.by_pid.get(&annotation.number?).copied(),
                pf::POSTED_NS => item.took_ns = annotation.number?,
                _ => {}
            }
        }
        if item.op == Op::Received {
            item.begin_ns = at_ns.saturating_sub(item.took_ns);
        }
        summary.add(&item);
        None
    }
}
