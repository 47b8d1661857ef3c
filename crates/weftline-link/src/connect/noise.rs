//! The key exchange: Noise's XX pattern, with a shared secret from its first message on.
//!
//! ```text
//! dialler:  psk, e
//! acceptor: e, ee, s, es
//! dialler:  s, se
//! ```
//!
//! A caller without the secret fails at the first message, which costs no exchange of keys and shows it no public key.
//! So the hash of that key can be both an address's secret and its pin.

use std::io;

use snow::{Builder, HandshakeState};
use zeroize::Zeroizing;

use crate::cipher::{Resolver, Shared};

const PROTOCOL: &str = "Noise_XXpsk0_25519_ChaChaPoly_SHA256";
/// The most that a message adds to its payload.
const OVERHEAD_BYTES: usize = 96;

/// A secret to prove: an address's, or a listener's.
#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    /// The secret that these bytes stand for.
    pub fn new(material: &[u8]) -> Self {
        Self(blake3::derive_key("weftline handshake secret", material))
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The hash of a public key, as an address holds it.
pub(super) type Pin = [u8; 16];

fn pin_of(public: &[u8]) -> Pin {
    let hash = blake3::derive_key("weftline address secret", public);
    std::array::from_fn(|index| hash[index])
}

fn builder<'a>() -> Builder<'a> {
    Builder::with_resolver(PROTOCOL.parse().expect("it names a protocol"), Box::new(Resolver))
}

/// An endpoint's private key, which never leaves its process.
pub(super) struct Identity(Zeroizing<Vec<u8>>);

impl Identity {
    pub fn generate() -> io::Result<(Self, Pin)> {
        let pair = builder().generate_keypair().map_err(failed)?;
        Ok((Self(pair.private.into()), pin_of(&pair.public)))
    }
}

fn failed(error: snow::Error) -> io::Error {
    io::Error::other(format!("the key exchange failed: {error}"))
}

/// One end of one exchange.
pub(super) struct Noise(Box<HandshakeState>);

impl Noise {
    /// Both ends must give the same `secret` and `prologue`.
    pub fn new(identity: &Identity, secret: &Secret, prologue: &[u8], dials: bool) -> io::Result<Self> {
        Self::build(builder(), identity, secret, prologue, dials).map_err(failed)
    }

    fn build<'a>(
        builder: Builder<'a>,
        identity: &'a Identity,
        secret: &'a Secret,
        prologue: &'a [u8],
        dials: bool,
    ) -> Result<Self, snow::Error> {
        let builder = builder.local_private_key(&identity.0)?.psk(0, &secret.0)?.prologue(prologue)?;
        Ok(Self(Box::new(if dials { builder.build_initiator() } else { builder.build_responder() }?)))
    }

    pub fn write(&mut self, payload: &[u8]) -> io::Result<Vec<u8>> {
        let mut message = vec![0; payload.len() + OVERHEAD_BYTES];
        let len = self.0.write_message(payload, &mut message).map_err(failed)?;
        message.truncate(len);
        Ok(message)
    }

    /// Returns the payload, if the message is genuine.
    pub fn read(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        let mut payload = vec![0; message.len()];
        let len = self.0.read_message(message, &mut payload).ok()?;
        payload.truncate(len);
        Some(payload)
    }

    /// That of the key which the other end has proved to hold.
    pub fn peer_pin(&self) -> Option<Pin> {
        self.0.get_remote_static().map(pin_of)
    }

    /// Whether the other end owns the address whose secret this is.
    pub fn peer_owns(&self, secret: &Secret) -> bool {
        self.peer_pin().is_some_and(|pin| blake3::Hash::from(Secret::new(&pin).0) == secret.0)
    }

    pub fn finish(mut self) -> Shared {
        assert!(self.0.is_handshake_finished());
        Shared::new(self.0.dangerously_get_raw_split(), self.0.is_initiator())
    }
}

#[cfg(test)]
mod tests {
    use data_encoding::HEXLOWER;

    use super::*;

    /// The figures are this protocol's vector in `vectors.txt` of flynn/noise, an implementation in Go.
    #[test]
    fn exchange_gives_the_published_messages() {
        let counting = |first: u8| Vec::from_iter(first..first + 32);
        let secret = Secret(*b"!verysecretverysecretverysecret!");
        let mut ends = [(0, 0x20, true), (1, 0x41, false)].map(|(fixed, ephemeral, dials)| {
            let (identity, ephemeral) = (Identity(counting(fixed).into()), counting(ephemeral));
            let builder = builder().fixed_ephemeral_key_for_testing_only(&ephemeral);
            Noise::build(builder, &identity, &secret, b"notsecret", dials).unwrap()
        });
        let messages = [
            "358072d6365880d1aeea329adf9121383851ed21a28e3b75e965d0d2cd1662547f533cf20723ac4407c87f43dc5dc6f6\
             d1867a322a706af81adb",
            "64b101b1d0be5a8704bd078f9895001fc03e8e9f9522f188dd128d9846d4846622df46c0ac1e0fc71795a84e37cc0e96\
             3d131c8e84c02cd5cfcfe8def3fe128b59d623ffc18ae67b1acba43eb87910b02dc6c1642ae7e8ae8c8e861ed15d8d6b\
             65ff99f73d8286cc9819",
            "462127adbe047db3d1fce0581b5447d99b606c591545a7719132e0c91fe93d1294b31017013e8ac0a697b42922a5fe20\
             4111b0bfa4fdeb4704a4b5492137b40088f810ee4d1a58882e25",
        ];
        for (turn, expected) in messages.into_iter().enumerate() {
            let payload = format!("test_msg_{turn}").into_bytes();
            let message = ends[turn % 2].write(&payload).unwrap();
            assert_eq!(HEXLOWER.encode(&message), expected);
            assert_eq!(ends[1 - turn % 2].read(&message), Some(payload));
        }
    }
}
