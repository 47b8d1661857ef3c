//! Fuzz targets for addresses and framing. `cargo test` tries a few inputs, and `cargo xtask fuzz` many.

use crate::conformance::Recorder;
use crate::stream::{Decoder, MAX_FRAME_BYTES};
use crate::{Address, LinkId, PathId};

/// `edits` applied to `valid`, since random bytes seldom get past a first check.
pub(crate) fn edited(valid: &[u8], edits: &[(u16, u8)]) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    edits.iter().for_each(|&(at, byte)| bytes[usize::from(at) % valid.len()] = byte);
    bytes
}

#[test]
fn address() {
    let valid = Address::new([7; 16], [8; 6], 9, &[[10, 0, 0, 1].into(), [0xfd; 16].into()]);
    let inputs = bolero::check!().with_type::<(Vec<u8>, Vec<(u16, u8)>)>();
    inputs.with_iterations(1000).for_each(|(raw, edits)| {
        let binary = [raw.clone(), edited(&valid.to_bytes(), edits)];
        let text = [raw.clone(), edited(valid.to_string().as_bytes(), edits)];
        let parsed = text.iter().flat_map(|text| String::from_utf8_lossy(text).parse());
        for address in binary.iter().flat_map(|bytes| Address::from_bytes(bytes)).chain(parsed) {
            assert_eq!(address.to_string().parse(), Ok(address));
            let (secret, host) = (address.secret().try_into().unwrap(), address.host().try_into().unwrap());
            assert_eq!(Address::new(secret, host, address.port(), &Vec::from_iter(address.ips())), address);
        }
    });
}

/// A stream means the same wherever it is cut, and never asks for more than a frame to be kept.
#[test]
fn stream() {
    let inputs = bolero::check!().with_type::<(u8, Vec<(u8, u8, u8, Vec<u8>)>, Vec<(u16, u8)>)>();
    inputs.with_iterations(500).for_each(|(stride, records, edits)| {
        let mut bytes = vec![0; 8];
        for (code, count, len, rest) in records {
            bytes.extend([*code | 0xfe, 0xff, if code % 2 == 1 { 2 } else { count % 8 }, 0, *len, 0, 0, 0]);
            bytes.extend(
                rest.iter()
                    .chain([&0])
                    .cycle()
                    .take(8 * usize::from(bytes[bytes.len() - 6]) + usize::from(*len)),
            );
        }
        let bytes = edited(&bytes, edits);
        let decode = |stride: usize| {
            let (mut decoder, mut sink, mut kept) = (Decoder::default(), Recorder::default(), Vec::new());
            let outcome = bytes.chunks(stride).try_for_each(|piece| {
                kept.extend(piece);
                let (used, _) = decoder.feed(PathId::new(LinkId::TCP, 0), &kept, &mut sink)?;
                kept.drain(..used);
                assert!(kept.len() < MAX_FRAME_BYTES);
                Ok::<_, crate::stream::Malformed>(())
            });
            (outcome, sink.arrivals)
        };
        assert_eq!(decode(usize::from(*stride) + 1), decode(usize::MAX));
    });
}
