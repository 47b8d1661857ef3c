//! Fuzz targets for the handshake. `cargo test` tries a few inputs, and `cargo xtask fuzz` many.

use std::time::Instant;

use weftline_sys::net::Socket;
use zerocopy::{FromBytes, IntoBytes};

use super::attempt::{Attempt, Step};
use super::card::{Card, Rails, WireCard};
use super::contact::Contact;
use super::handshake::{Opening, Purpose, Sealed, Session, Speaker, Stance};
use super::own::Own;
use crate::fuzz::edited;
use crate::{Interest, LinkId, Options, Poller};

fn own() -> Own {
    let options = Options { advertise: vec![([192, 0, 2, 1].into(), None)], ..Options::default() };
    Own::new(&options, [Rails::PerInterface; LinkId::COUNT], 9).unwrap()
}

/// A caller with no secret is never let in, on either side of the handshake, however its bytes are cut.
#[test]
fn handshake() {
    let (own, poller) = (own(), Poller::new(0).unwrap());
    let hello = Opening::hello(Purpose::Introduction, [1; 16]);
    let challenge = Opening::challenge(None, [2; 16]);
    // The right secret, from another handshake: a replay.
    let session = Session::new(&own.secret, &hello, &challenge);
    let context = std::panic::AssertUnwindSafe((&own, &poller));
    let inputs = bolero::check!().with_type::<(bool, u16, Vec<(u16, u8)>)>();
    inputs.with_iterations(300).for_each(|&(we_dial, stride, ref edits)| {
        let (own, poller) = *context;
        let (ours, theirs) = Socket::stream_pair().unwrap();
        let socket = poller.watch(ours, 0, Interest::Read).unwrap();
        let (mut attempt, opening, speaker) = match we_dial {
            true => (
                Attempt::dial(socket, false, Purpose::Introduction, own.secret.clone()),
                challenge,
                Speaker::Acceptor,
            ),
            false => (Attempt::accept(socket, false), hello, Speaker::Dialler),
        };
        let script =
            [opening.as_bytes(), session.seal(speaker, Stance::default(), &own.card).as_bytes()].concat();
        let mut step = || match attempt.advance()? {
            Step::Waiting => Ok(()),
            Step::Challenged => Ok(attempt.prove(Stance::default(), &own.card)?),
            Step::Hello(purpose) => attempt.challenge(purpose.map(|purpose| (purpose, own.secret.clone()))),
            Step::Answered(..) | Step::Proved(..) => panic!("it was let in"),
        };
        let outcome = edited(&script, edits).chunks(usize::from(stride % 1024) + 7).try_for_each(|piece| {
            theirs.send(piece).unwrap();
            (0..3).try_for_each(|_| step())
        });
        assert!(outcome.is_err(), "{} bytes led to no verdict", size_of::<Opening>() + size_of::<Sealed>());
    });
}

/// A peer that holds the secret may still send any card.
#[test]
fn card() {
    let own = own();
    bolero::check!().with_type::<Vec<(u16, u8)>>().with_iterations(300).for_each(|edits| {
        let wire = WireCard::read_from_bytes(&edited(own.card.to_wire().as_bytes(), edits)).unwrap();
        let Some(card) = Card::from_wire(&wire) else { return };
        assert_eq!(Card::from_wire(&card.to_wire()).as_ref(), Some(&card));
        let mut contact = Contact::new(card.address, 1);
        contact.learn(card, &own, Instant::now());
        assert!(contact.account(&own).starts_with("tried"));
    });
}
