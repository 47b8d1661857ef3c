use std::time::{Duration, Instant};

use super::*;
use crate::cipher::{self, Cipher};
use crate::conformance::{Arrival, Recorder};
use crate::stream::Decoder;
use crate::{Flow, Head, LinkId, PathEvent, PathId};

pub fn ends(cipher: Cipher) -> [(Writer, Reader); 2] {
    cipher::pair(cipher).map(|keys| (Writer::new(keys.sending), Reader::new(keys.receiving)))
}

fn feed(reader: &mut Reader, wire: &[u8], stride: usize, sink: &mut Recorder) -> io::Result<()> {
    let (mut decoder, mut kept) = (Decoder::default(), Vec::new());
    for piece in wire.chunks(stride) {
        kept.extend(piece);
        let mut flow = Flow::Pause;
        while flow == Flow::Pause {
            let used;
            (used, flow) = reader.feed(&mut decoder, PathId::new(LinkId::TCP, 0), &mut kept, sink)?;
            kept.drain(..used);
        }
        assert!(kept.len() < MAX_RECORD_BYTES);
    }
    Ok(())
}

/// What a stream delivers when it comes in pieces of `stride` bytes, and how it fails.
pub fn read(
    mut reader: Reader,
    wire: &[u8],
    stride: usize,
    pauses: bool,
) -> (Vec<Arrival>, Option<Rejected>) {
    let mut sink = Recorder { pauses, ..Recorder::default() };
    let error = feed(&mut reader, wire, stride, &mut sink).err();
    (sink.arrivals, error.map(|error| Rejected::of(&error).unwrap()))
}

fn record(writer: &mut Writer) -> Vec<u8> {
    let mut wire = Vec::new();
    writer.frame(Head { code: 1, words: &[] }, b"pay 100"[..].into(), &mut wire);
    writer.finish(&mut wire);
    wire
}

#[test]
fn record_that_is_repeated_moved_left_out_or_sent_back_is_rejected() {
    let orders = [([0, 1, 2], 3), ([0, 0, 1], 1), ([1, 0, 2], 0), ([0, 2, 1], 1), ([3, 1, 2], 0)];
    for (order, delivered) in orders {
        let [(mut ours, _), (mut theirs, reader)] = ends(Cipher::Aes128Gcm);
        let records = [record(&mut ours), record(&mut ours), record(&mut ours), record(&mut theirs)];
        assert_eq!(records[0][..HEAD_BYTES], [15, 0, 0, 0]);
        let (arrivals, error) = read(reader, &order.map(|index| &records[index][..]).concat(), 5, false);
        assert_eq!(
            (arrivals.len(), error),
            (delivered, (delivered < 3).then_some(Rejected::Here)),
            "{order:?}"
        );
    }
}

#[test]
fn rejection_is_told_to_the_sender() {
    let ([(mut writer, _), (_, reader)], mut wire) = (ends(Cipher::Aes128Gcm), Vec::new());
    writer.rejection(&mut wire);
    assert_eq!(read(reader, &wire, 99, false).1, Some(Rejected::There));
}

#[test]
fn records_with_no_receipt_fall_into_doubt_and_a_late_one_ends_it() {
    let [(mut ours, mut our_reader), (mut theirs, mut their_reader)] = ends(Cipher::Aes128Gcm);
    let (start, mut out, mut back) = (Instant::now(), record(&mut ours), Vec::new());
    let at = |seconds| start + Duration::from_secs(seconds);
    let checks = [(0, false), (5, true), (6, false), (7, false), (9, false)];
    let events =
        checks.map(|(seconds, is_moving)| ours.check(at(seconds), our_reader.tally, is_moving, &mut out));
    assert_eq!(events, [None, None, None, Some(PathEvent::Doubted(true)), None]);
    assert!(!ours.needs_checks(our_reader.tally));

    feed(&mut their_reader, &out, 999, &mut Recorder::default()).unwrap();
    assert_eq!(
        [10, 11].map(|seconds| theirs.check(at(seconds), their_reader.tally, false, &mut back)),
        [None, None]
    );
    feed(&mut our_reader, &back, 999, &mut Recorder::default()).unwrap();
    assert!(ours.needs_checks(our_reader.tally));
    assert_eq!(ours.check(at(12), our_reader.tally, false, &mut out), Some(PathEvent::Doubted(false)));
    assert!(!ours.needs_checks(our_reader.tally) && !theirs.needs_checks(their_reader.tally));
}

#[test]
fn doubt_shows_the_reader_any_cut_in_the_last_record() {
    for kept in [0, 2, 30] {
        let [(mut writer, _), (_, reader)] = ends(Cipher::Aes128Gcm);
        let (start, mut wire) = (Instant::now(), Vec::new());
        let chunk = crate::Chunk { transfer: 0, offset: 0 };
        let bytes = vec![0; MAX_BODY_BYTES];
        writer.bulk_head(chunk, &[bytes[..].into()], &mut wire);
        writer.bulk(bytes[..].into(), &mut wire);
        wire.truncate(wire.len() - MAX_RECORD_BYTES + kept);
        for seconds in [0, 3] {
            writer.check(start + Duration::from_secs(seconds), Tally::default(), false, &mut wire);
        }
        assert_eq!(read(reader, &wire, 999, false), (Vec::new(), Some(Rejected::Here)));
    }
}
