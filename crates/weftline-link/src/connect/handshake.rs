//! The four messages by which two endpoints prove who they are, and agree on keys.
//!
//! ```text
//! dialler: hello (what it wants)    acceptor: challenge (or a refusal)
//! dialler: proof (its card)         acceptor: answer (its verdict and card)
//! ```
//!
//! The first three carry the [key exchange](super::noise), and the last is sealed under its keys. Each has a head that
//! ends with the length of its body. A later release may append to what any of them says. This file does no I/O.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use super::card::{Card, WireCard};
use super::features::Features;
use crate::{LinkId, plugin};

const MAGIC: [u8; 8] = *b"WEFTLINE";
/// The version of everything that peers exchange. Later releases keep it, and agree on features.
pub const WIRE_VERSION: u16 = 2;
/// The longest message.
pub(super) const MAX_MESSAGE_BYTES: usize = 4096;

/// Why a handshake ended without a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("what answers there is not Weftline")]
    Stranger,
    #[error(
        "it speaks wire version {0}, and this release speaks version {WIRE_VERSION}; \
         upgrade Weftline where it is older"
    )]
    Version(u16),
    #[error("another endpoint answers there")]
    OtherEndpoint,
    #[error("that port is an endpoint's own, and takes no connection by key")]
    NotListening,
    #[error("the two sides hold different keys, or the handshake was tampered with")]
    WrongKey,
    #[error("the handshake failed its integrity check, so it was tampered with or damaged on the way")]
    Altered,
    #[error("what answers there knows the address, but lacks its owner's key")]
    Impostor,
    #[error("it is at its limit of open descriptors; raise that there with `ulimit -n`")]
    Full,
}

/// What the dialler wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A path to the endpoint with this public name, proved by its address's secret.
    Path { target: u64, link: LinkId, rail: u8 },
    /// Only to swap cards, proved by a listener's key.
    Introduction,
}

/// The head of a hello or a challenge, but for the length. With that it has the size that version 1 waits for, so
/// each version can refuse the other by name.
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
    reserved: [u8; 14],
}

impl Opening {
    fn new(code: u8) -> Self {
        Self { magic: MAGIC, version: WIRE_VERSION.into(), code, ..Self::new_zeroed() }
    }

    pub fn hello(purpose: Purpose) -> Self {
        match purpose {
            Purpose::Path { target, link, rail } => {
                let plugin = plugin::tag_of(link);
                Self { link: link.index() as u8, rail, plugin, target: target.into(), ..Self::new(0) }
            }
            Purpose::Introduction => Self::new(1),
        }
    }

    pub fn challenge(refusal: Option<Refusal>) -> Self {
        let code = match refusal {
            None => 0,
            Some(Refusal::NotListening) => 1,
            Some(Refusal::Full) => 3,
            Some(Refusal::WrongKey) => 4,
            Some(Refusal::Altered) => 5,
            Some(_) => 2,
        };
        Self::new(code)
    }

    /// Whether `bytes` could be the start of an opening.
    pub fn may_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic)
    }

    pub fn check(&self) -> Result<(), Refusal> {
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
                Ok(Purpose::Path { target: self.target.get(), link, rail: self.rail })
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
            2 => Err(Refusal::OtherEndpoint),
            4 => Err(Refusal::WrongKey),
            _ => Err(Refusal::Altered),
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
    pub features: Features,
}

/// What a proof or an answer says.
#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Statement {
    features: U64,
    yields: u8,
    is_stale: u8,
    epochs: [U64; 2],
    card: WireCard,
}

impl Statement {
    pub fn new(Stance { epochs, yields, is_stale, features }: Stance, card: &Card) -> Self {
        let (features, epochs) = (features.0.into(), [epochs.own.into(), epochs.peer.into()]);
        Self { features, yields: yields.into(), is_stale: is_stale.into(), epochs, card: card.to_wire() }
    }

    pub fn read(bytes: &[u8]) -> Result<(Stance, Card), Refusal> {
        let (said, _) = Self::read_from_prefix(bytes).map_err(|_| Refusal::Stranger)?;
        let [own, peer] = said.epochs.map(U64::get);
        let stance = Stance {
            epochs: Epochs { own, peer },
            yields: said.yields != 0,
            is_stale: said.is_stale != 0,
            features: Features(said.features.get()),
        };
        Ok((stance, Card::from_wire(&said.card).ok_or(Refusal::Stranger)?))
    }
}

#[cfg(test)]
mod tests {
    use super::super::card::Way;
    use super::*;
    use crate::Address;
    use crate::Rails;

    fn card() -> Card {
        let ways =
            ["10.0.0.1:9", "[fd00::2]:10"].map(|way| Way { socket: way.parse().unwrap(), interface: 3 });
        let mut links = [Rails::None; LinkId::COUNT];
        (links[2], links[3]) = (Rails::Fixed(2), Rails::PerInterface);
        Card { address: Address::new([0x5a; 16], [0; 6], 9, &[]), links, ways: ways.into() }
    }

    #[test]
    fn hello_is_pinned() {
        let purpose = Purpose::Path { target: 0x0102, link: LinkId::TCP, rail: 4 };
        let hello = Opening::hello(purpose);
        assert_eq!(hello.as_bytes(), [&b"WEFTLINE\x02\0\0\x03\x04\0\0\0\x02\x01"[..], &[0; 20]].concat());
        assert_eq!(hello.read_hello(), Ok(purpose));
    }

    #[test]
    fn statement_of_a_later_release_may_say_more() {
        let (epochs, features) = (Epochs { own: 3, peer: 4 }, Features(1 << 40 | 5));
        let stance = Stance { epochs, yields: true, is_stale: false, features };
        let bytes = [Statement::new(stance, &card()).as_bytes(), b"and more"].concat();
        assert_eq!(bytes[..11], *b"\x05\0\0\0\0\x01\0\0\x01\0\x03");
        assert_eq!(Statement::read(&bytes), Ok((stance, card())));
    }
}
