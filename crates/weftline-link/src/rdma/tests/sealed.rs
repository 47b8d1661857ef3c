//! Paths that are encrypted.

use super::super::verbs::double::Kind;
use super::bench::{Bench, End, any_fabric, pattern, usual};
use crate::{Link, PathEvent, Protection, Rights, Share};

fn encrypted_pair() -> (Bench, [End; 2]) {
    let mut bench = Bench::new([usual(), usual()]);
    bench.protection = Protection::Aes128Gcm;
    let ends = bench.join(0, 1);
    (bench, ends)
}

#[test]
fn adapter_is_given_no_clear_bytes_and_no_memory_of_the_users() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, ends @ [left, right]) = encrypted_pair();
    let (from, mut into) = (pattern(300_000), vec![0; 300_000]);
    bench.send(left, &from[..5000]);
    let rail = &bench.link(left).rails[0];
    let buffers = (0..rail.sizes.send_buffers).map(|buffer| rail.transmitter.buffer(buffer).span().to_vec());
    let staged = buffers.filter(|bytes| bytes[100..116] != [0; 16]).collect::<Vec<_>>().concat();
    assert!(!staged.is_empty() && !staged.windows(16).any(|window| window == &from[..16]));
    assert!(bench.receive(right, 1) == [&from[..5000]]);

    assert_eq!(bench.transfer(ends, &[&from], 0, &[into[..].as_mut().into()]), None);
    let (bytes, rights) = (from[..].into(), Rights::READ);
    // SAFETY: the bytes outlive the bench's use of them.
    unsafe {
        bench
            .link(left)
            .share(left.1, Share { key: 1, bytes, base: 0, rights, native_atomics: false, backing: None })
    };
    assert_eq!(bench.link(left).work.registrations, 0);
}

#[test]
fn packet_that_is_out_of_its_place_ends_the_path_and_both_ends_say_why() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, ends @ [left, right]) = encrypted_pair();
    bench.assert_carries(ends);
    bench.link(left).paths[left.1.slot()].sealing.as_mut().unwrap().sending.next();
    bench.send(left, b"pay 100");
    for end in [right, left] {
        assert!(bench.death(end).contains("tampered with"));
        assert!(bench.nodes[end.0].sink.events.contains(&(end.1, PathEvent::Rejected(1))));
    }
    assert_eq!(bench.nodes[right.0].sink.arrivals, []);
}
