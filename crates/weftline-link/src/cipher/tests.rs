use data_encoding::HEXLOWER;

use super::*;

const CIPHERS: [Cipher; 2] = [Cipher::Aes128Gcm, Cipher::ChaCha20Poly1305];

fn hex(text: &str) -> Vec<u8> {
    HEXLOWER.decode(text.as_bytes()).unwrap()
}

fn seal(key: RecordKey<'_>, clear: &[u8], plain: &[u8]) -> Vec<u8> {
    let mut sealed = Vec::new();
    key.seal_onto(clear, plain.into(), &mut sealed);
    sealed
}

/// Test case 4 of McGrew and Viega's "The Galois/Counter Mode of Operation", and section 2.8.2 of RFC 8439.
#[test]
fn ciphers_give_their_published_tags() {
    let gcm = hex(
        "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a721c3c0c95956809532fcf0e2449a6b525\
         b16aedf5aa0de657ba637b39",
    );
    let chacha =
        b"Ladies and Gentlemen of the class of '99: If I could offer you only one tip for the future, \
                   sunscreen would be it.";
    let vectors = [
        (
            [hex("cafebabefacedbaddecaf888"), hex("feffe9928665731c6d6a8f9467308308").repeat(2)],
            (hex("feedfacedeadbeeffeedfacedeadbeefabaddad2"), &gcm[..]),
            "5bc94fbc3221a5db94fae95ae7121a47",
        ),
        (
            [hex("070000004041424344454647"), (0x80..0xa0).collect()],
            (hex("50515253c0c1c2c3c4c5c6c7"), &chacha[..]),
            "1ae10b594f09e26a7e902ecbd0600691",
        ),
    ];
    for (cipher, (material, (clear, plain), tag)) in CIPHERS.into_iter().zip(vectors) {
        // The record's number undoes this.
        let mut material: [u8; MATERIAL_BYTES] = material.concat().try_into().unwrap();
        material[10] ^= 5;
        let key = Key::new(cipher, &material);
        let mut sealed = seal(key.for_record(5 << 8), &clear, plain);
        assert_eq!(sealed[plain.len()..], hex(tag));
        let mut in_place = plain.to_vec();
        let tag = key.for_record(5 << 8).seal_in_place(&clear, in_place.as_mut_slice().into());
        assert_eq!([&in_place[..], &tag].concat(), sealed);
        assert_eq!(key.for_record(5 << 8).open_in_place(&clear, &mut sealed), Some(plain));
    }
}

#[test]
fn no_two_directions_uses_paths_or_records_share_a_stream() {
    let mut streams = std::collections::HashSet::new();
    for (cipher, secret) in CIPHERS.into_iter().flat_map(|cipher| [(cipher, 1), (cipher, 3)]) {
        for label in ["path", "set-up", "answer"] {
            let keys = Shared::new(([secret; 32], [secret + 1; 32]), true).keys(label, cipher);
            for mut sequence in [keys.sending, keys.receiving].map(Sequence::new) {
                (0..200).for_each(|_| {
                    assert!(streams.insert(seal(sequence.next(), &[], &[0; 16])[..16].to_vec()))
                });
            }
        }
    }
}

#[test]
fn keys_change_by_count_and_the_old_one_opens_nothing_later() {
    let ([ours, theirs], mut opened) = (pair(Cipher::Aes128Gcm), Vec::new());
    let (mut sending, mut receiving) = (Sequence::new(ours.sending), theirs.receiving);
    for number in FIRST_RECORD..=2 * RECORDS_PER_KEY {
        let key = sending.next();
        if number % RECORDS_PER_KEY == 0 {
            let sealed = seal(key, &[], b"x");
            assert!(!receiving.for_record(number).open_onto(&[], &sealed, &mut opened));
            receiving = receiving.successor();
            assert!(receiving.for_record(number).open_onto(&[], &sealed, &mut opened));
        }
    }
    assert_eq!(opened, b"xx");
}
