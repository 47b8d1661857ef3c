//! A fuzz target for a stream of records. `cargo test` tries a few inputs, and `cargo xtask fuzz` many.

use super::tests::{ends, read};
use super::*;
use crate::cipher::Cipher;
use crate::conformance::Recorder;
use crate::fuzz::edited;
use crate::{Chunk, Head, LinkId, MAX_PAYLOAD, PathId, Sink, Span};

/// Wherever a stream is cut, it delivers what was written. If it is altered, it delivers just the records before that.
#[test]
fn records() {
    let inputs = bolero::check!().with_type::<(bool, bool, u16, Vec<(u8, u16)>, Option<(u16, u8)>)>();
    inputs.with_iterations(200).for_each(|&(has_aes, pauses, stride, ref steps, edit)| {
        let [(mut writer, _), (_, reader)] =
            ends(if has_aes { Cipher::Aes128Gcm } else { Cipher::ChaCha20Poly1305 });
        let (mut wire, mut expected, path) = (Vec::new(), Recorder::default(), PathId::new(LinkId::TCP, 0));
        // At each flush, the length of the stream and what it holds.
        let mut flushes = vec![(0, 0)];
        for (number, &(kind, len)) in (0..).zip(steps.iter().take(12).chain(&[(3, 0)])) {
            let bytes = vec![number as u8; len.into()];
            let (all, chunk) = (Span::from(&bytes[..]), Chunk { transfer: number, offset: 0 });
            if kind % 2 == 0 && len > 0 {
                let parts = [all.take(kind.into()), all.skip(kind.into())];
                writer.bulk_head(chunk, &parts, &mut wire);
                parts.into_iter().for_each(|part| writer.bulk(part, &mut wire));
                expected.bulk(path, chunk, all);
            } else {
                let (head, payload) =
                    (Head { code: 1, words: &[number] }, all.take(all.len() % (MAX_PAYLOAD + 1)));
                writer.frame(head, payload, &mut wire);
                expected.frame(path, head, payload);
            }
            if kind % 4 == 3 {
                writer.finish(&mut wire);
                flushes.push((wire.len(), expected.arrivals.len()));
            }
        }
        // The padding stands for later records, which a length that has grown waits for.
        let mut passed = edited(&wire, edit.as_slice());
        let changed_at = wire.iter().zip(&passed).position(|(a, b)| a != b);
        passed.resize(wire.len() + changed_at.map_or(0, |_| MAX_RECORD_BYTES), 0);
        let (arrivals, error) = read(reader, &passed, usize::from(stride) + 64, pauses);
        let Some(changed_at) = changed_at else {
            return assert!(error.is_none() && arrivals == expected.arrivals);
        };
        let sound = flushes.iter().rfind(|(end, _)| *end <= changed_at).unwrap().1;
        let spoilt = flushes.iter().find(|(end, _)| *end > changed_at).unwrap().1;
        assert_eq!(error, Some(Rejected::Here));
        assert!((sound..=spoilt).contains(&arrivals.len()));
        // The last may be part of some bulk.
        let whole = sound.max(arrivals.len().saturating_sub(1));
        assert!(arrivals[..whole] == expected.arrivals[..whole]);
    });
}
