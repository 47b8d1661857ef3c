//! Fuzz targets for the handshake. `cargo test` tries a few inputs, and `cargo xtask fuzz` many.

use std::time::Instant;

use weftline_sys::net::Socket;
use zerocopy::{FromBytes, IntoBytes};

use super::attempt::{Attempt, Failure, Step};
use super::card::{Card, WireCard};
use super::contact::Contact;
use super::features::Features;
use super::handshake::{Purpose, Stance};
use super::noise::Secret;
use super::own::{Interfaces, Own};
use crate::Rails;
use crate::fuzz::edited;
use crate::{Interest, LinkId, Options, Poller};

pub(super) fn own() -> Own {
    let options = Options { advertise: vec![([192, 0, 2, 1].into(), None)], ..Options::default() };
    let interfaces = Interfaces::choose(&options, true).unwrap();
    Own::new(&options, [Rails::PerInterface; LinkId::COUNT], interfaces, 9).unwrap()
}

/// What an end has been told by the time that it lets the other in, if it gets so far.
pub(super) type Outcome = Option<Result<(Stance, Card), String>>;

pub(super) fn stance() -> Stance {
    Stance { features: Features(1), ..Stance::default() }
}

fn step(slot: &mut Option<Attempt>, own: &Own, secret: &Secret) -> Result<Option<(Stance, Card)>, Failure> {
    let Some(attempt) = slot else { return Ok(None) };
    match attempt.advance(&own.identity)? {
        Step::Waiting => {}
        Step::Challenged => attempt.prove(stance(), &own.card)?,
        Step::Hello(purpose) => attempt.challenge(
            purpose.map(|it| (it, secret.clone())),
            &own.identity,
            &mut Default::default(),
        )?,
        Step::Proved(_, said, card) => {
            slot.take().unwrap().answer(stance(), &own.card)?;
            return Ok(Some((said, card)));
        }
        Step::Answered(said, card) => return Ok(Some((said, card))),
    }
    Ok(None)
}

/// Runs a handshake in which each end proves a secret. `relay` gets each message with its number, and returns the
/// pieces to pass on.
pub(super) fn shake(
    ends: [(&Own, &Secret); 2],
    purpose: Purpose,
    mut relay: impl FnMut(usize, &[u8]) -> Vec<Vec<u8>>,
) -> [Outcome; 2] {
    let poller = Poller::new(0).unwrap();
    let [(dialler, near), (acceptor, far)] = [(); 2].map(|()| Socket::stream_pair().unwrap());
    let [dialler, acceptor] =
        [dialler, acceptor].map(|socket| poller.watch(socket, 0, Interest::Read).unwrap());
    let mut attempts =
        [Attempt::dial(dialler, false, purpose, ends[0].1.clone()), Attempt::accept(acceptor, false)]
            .map(Some);
    let (taps, mut outcomes, mut bytes) = ([near, far], [None, None], [0; 4096]);
    let mut turn = |side: usize| {
        if outcomes[side].is_none() {
            let (own, secret) = ends[side];
            outcomes[side] = step(&mut attempts[side], own, secret).map_err(|it| it.to_string()).transpose();
        }
    };
    turn(0);
    for number in 0..4 {
        let (from, to) = (number % 2, 1 - number % 2);
        let len = taps[from].receive(&mut bytes).unwrap_or(0);
        for piece in if len > 0 { relay(number, &bytes[..len]) } else { Vec::new() } {
            let _ = taps[to].send(&piece);
            turn(to);
        }
    }
    outcomes
}

/// However its messages are altered, cut up or taken from an earlier one, a handshake tells each end only what the
/// other has said. Left alone, it ends well.
#[test]
fn handshake() {
    let (client, server) = (own(), own());
    let purpose = Purpose::Path { target: server.id.to_bits(), link: LinkId::TCP, rail: 0 };
    let (ends, mut earlier) = ([(&client, &server.secret), (&server, &server.secret)], Vec::new());
    shake(ends, purpose, |_, message| {
        earlier.push(message.to_vec());
        vec![message.to_vec()]
    });
    let ends = std::panic::AssertUnwindSafe(ends);
    let inputs = bolero::check!().with_type::<(u8, bool, u16, Vec<(u16, u8)>)>();
    inputs.with_iterations(300).for_each(|&(victim, is_replayed, stride, ref edits)| {
        let (victim, mut is_intact) = (usize::from(victim % 5), true);
        let outcomes = shake(*ends, purpose, |number, message| {
            let passed = match (number == victim, is_replayed) {
                (false, _) => message.to_vec(),
                (true, false) => edited(message, &edits[..edits.len().min(2)]),
                (true, true) => earlier[number].clone(),
            };
            is_intact &= passed == message;
            passed.chunks(usize::from(stride % 1024) + 7).map(Vec::from).collect()
        });
        for (side, outcome) in outcomes.iter().enumerate() {
            let truth = Some(Ok((stance(), Card::from_wire(&ends[1 - side].0.card.to_wire()).unwrap())));
            assert!(*outcome == truth || (!is_intact && !matches!(outcome, Some(Ok(_)))), "{outcome:?}");
        }
        // Nothing rests on the challenge's unused fields.
        let is_harmless = is_intact || (victim == 1 && !is_replayed);
        assert!(is_harmless || !matches!(outcomes[0], Some(Ok(_))), "message {victim} was let through");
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
