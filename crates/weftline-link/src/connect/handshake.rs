//! The four messages by which two endpoints prove a secret to each other without sending it.
//!
//! ```text
//! dialler: Hello (nonce)        acceptor: Challenge (nonce)
//! dialler: Sealed (its card)    acceptor: Sealed (its verdict and card)
//! ```
//!
//! A card holds its owner's secret, so it is enciphered and then authenticated, under keys derived
//! from the secret being proved and both openings. The dialler proves first, so a stranger who calls
//! learns nothing to guess against. Every message has a fixed size. This file does no I/O.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use super::card::{Card, WireCard};
use crate::{EndpointId, LinkId, plugin};

const MAGIC: [u8; 8] = *b"WEFTLINE";
/// The version of everything that peers exchange: this handshake, the frames and the segments.
pub const WIRE_VERSION: u16 = 2;

/// Why a handshake ended without a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("what answers there is not Weftline")]
    Stranger,
    #[error("it speaks wire version {0}, and this release speaks version {WIRE_VERSION}")]
    Version(u16),
    #[error("another endpoint answers there")]
    OtherEndpoint,
    #[error("that port is an endpoint's own, and takes no connection by key")]
    NotListening,
    #[error("the two sides hold different keys")]
    WrongKey,
    #[error("it is at its limit of open descriptors; raise that there with `ulimit -n`")]
    Full,
}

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

/// What the dialler wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A path to this endpoint, proved by its address's secret.
    Path { target: EndpointId, link: LinkId, rail: u8 },
    /// Only to swap cards, proved by a listener's key.
    Introduction,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Opening {
    magic: [u8; 8],
    version: U16,
    /// Hello: 0 for a path, 1 for an introduction. Challenge: 0 to go on, else a refusal.
    code: u8,
    link: u8,
    rail: u8,
    plugin: plugin::Tag,
    target: U64,
    nonce: [u8; 16],
}

impl Opening {
    fn new(code: u8, nonce: [u8; 16]) -> Self {
        let version = WIRE_VERSION.into();
        Self { magic: MAGIC, version, code, link: 0, rail: 0, plugin: [0; 3], target: 0.into(), nonce }
    }

    pub fn hello(purpose: Purpose, nonce: [u8; 16]) -> Self {
        match purpose {
            Purpose::Path { target, link, rail } => {
                let plugin = plugin::tag_of(link);
                Self {
                    link: link.index() as u8,
                    rail,
                    plugin,
                    target: target.0.into(),
                    ..Self::new(0, nonce)
                }
            }
            Purpose::Introduction => Self::new(1, nonce),
        }
    }

    pub fn challenge(refusal: Option<Refusal>, nonce: [u8; 16]) -> Self {
        let code = match refusal {
            None => 0,
            Some(Refusal::NotListening) => 1,
            Some(Refusal::Full) => 3,
            Some(_) => 2,
        };
        Self::new(code, nonce)
    }

    /// Whether `bytes` could be the start of an opening.
    pub fn may_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic)
    }

    fn check(&self) -> Result<(), Refusal> {
        match self.version.get() {
            _ if self.magic != MAGIC => Err(Refusal::Stranger),
            WIRE_VERSION => Ok(()),
            other => Err(Refusal::Version(other)),
        }
    }

    pub fn read_hello(&self) -> Result<Purpose, Refusal> {
        self.check()?;
        match (self.code, LinkId::from_index(self.link.into())) {
            (0, Some(link)) => {
                // No card has `self`, so a call for a plug-in that we lack only swaps cards.
                let link = plugin::translate(link, self.plugin).unwrap_or(LinkId::SELF);
                Ok(Purpose::Path { target: EndpointId(self.target.get()), link, rail: self.rail })
            }
            (1, _) => Ok(Purpose::Introduction),
            _ => Err(Refusal::Stranger),
        }
    }

    pub fn read_challenge(&self) -> Result<(), Refusal> {
        self.check()?;
        match self.code {
            0 => Ok(()),
            1 => Err(Refusal::NotListening),
            3 => Err(Refusal::Full),
            _ => Err(Refusal::OtherEndpoint),
        }
    }
}

/// One side's number for a channel, and the other's, or zero while that is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Epochs {
    pub own: u64,
    pub peer: u64,
}

/// What a side says beside its card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stance {
    /// A dialler gives the peer's only once it has had a path. An introduction has none.
    pub epochs: Epochs,
    /// The acceptor makes no path of this call, as when it crossed one that stays.
    pub yields: bool,
    /// The acceptor has ended the channel, and makes a path only to say so.
    pub is_stale: bool,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Contents {
    yields: u8,
    is_stale: u8,
    epochs: [U64; 2],
    card: WireCard,
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Sealed {
    contents: Contents,
    tag: [u8; 32],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Speaker {
    Dialler,
    Acceptor,
}

/// The keys of one handshake.
pub(super) struct Session([u8; 32]);

impl Session {
    pub fn new(secret: &Secret, hello: &Opening, challenge: &Opening) -> Self {
        Self(blake3::keyed_hash(&secret.0, [*hello, *challenge].as_bytes()).into())
    }

    fn encipher(&self, speaker: Speaker, contents: &mut Contents) {
        let mut pad = [0; size_of::<Contents>()];
        blake3::Hasher::new_keyed(&self.0).update(&[0, speaker as u8]).finalize_xof().fill(&mut pad);
        contents.as_mut_bytes().iter_mut().zip(pad).for_each(|(byte, pad)| *byte ^= pad);
    }

    fn tag(&self, speaker: Speaker, contents: &Contents) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.0).update(&[1, speaker as u8]).update(contents.as_bytes()).finalize()
    }

    pub fn seal(&self, speaker: Speaker, stance: Stance, card: &Card) -> Sealed {
        let Stance { epochs, yields, is_stale } = stance;
        let epochs = [epochs.own.into(), epochs.peer.into()];
        let mut contents =
            Contents { yields: yields.into(), is_stale: is_stale.into(), epochs, card: card.to_wire() };
        self.encipher(speaker, &mut contents);
        Sealed { tag: self.tag(speaker, &contents).into(), contents }
    }

    pub fn open(&self, speaker: Speaker, sealed: &Sealed) -> Result<(Stance, Card), Refusal> {
        // `Hash` compares in constant time.
        if self.tag(speaker, &sealed.contents) != sealed.tag {
            return Err(Refusal::WrongKey);
        }
        let mut contents = sealed.contents.clone();
        self.encipher(speaker, &mut contents);
        let [own, peer] = contents.epochs.map(U64::get);
        let stance = Stance {
            epochs: Epochs { own, peer },
            yields: contents.yields != 0,
            is_stale: contents.is_stale != 0,
        };
        Ok((stance, Card::from_wire(&contents.card).ok_or(Refusal::Stranger)?))
    }
}

#[cfg(test)]
mod tests {
    use super::super::card::{Rails, Way};
    use super::*;
    use crate::Address;

    fn session(key: &[u8], nonce: u8) -> Session {
        let hello = Opening::hello(Purpose::Introduction, [1; 16]);
        Session::new(&Secret::new(key), &hello, &Opening::challenge(None, [nonce; 16]))
    }

    fn card() -> Card {
        let ways =
            ["10.0.0.1:9", "[fd00::2]:10"].map(|way| Way { socket: way.parse().unwrap(), interface: 3 });
        let mut links = [Rails::None; LinkId::COUNT];
        (links[2], links[3]) = (Rails::Fixed(2), Rails::PerInterface);
        Card { address: Address::new([0x5a; 16], [0; 6], 9, &[]), links, ways: ways.into() }
    }

    #[test]
    fn hello_is_pinned() {
        let purpose = Purpose::Path { target: EndpointId(0x0102), link: LinkId::TCP, rail: 4 };
        let hello = Opening::hello(purpose, *b"0123456789abcdef");
        assert_eq!(hello.as_bytes(), b"WEFTLINE\x02\0\0\x03\x04\0\0\0\x02\x01\0\0\0\0\0\x000123456789abcdef");
        assert_eq!(hello.read_hello(), Ok(purpose));
    }

    #[test]
    fn card_opens_only_with_the_same_key_nonces_and_speaker() {
        let stance = Stance { epochs: Epochs { own: 3, peer: 4 }, yields: true, is_stale: false };
        let sealed = session(b"key", 2).seal(Speaker::Dialler, stance, &card());
        assert_eq!(session(b"key", 2).open(Speaker::Dialler, &sealed), Ok((stance, card())));
        for (key, nonce, speaker) in
            [(b"kex", 2, Speaker::Dialler), (b"key", 3, Speaker::Dialler), (b"key", 2, Speaker::Acceptor)]
        {
            assert_eq!(session(key, nonce).open(speaker, &sealed), Err(Refusal::WrongKey));
        }
        assert!(!sealed.as_bytes().windows(4).any(|window| window == [0x5a; 4]), "the secret shows");
    }
}
