//! An endpoint's address: 56 bytes that say who it is and how to get in, and zeros up to 64.
//!
//! | bytes | field |
//! |---|---|
//! | 0 | format version, plus 128 |
//! | 1 | count of IPv4 ways (low four bits) and of IPv6 ways (high four) |
//! | 2..4 | TCP port, big-endian; 0 if there is none |
//! | 4..20 | secret, which is the hash of the endpoint's public key |
//! | 20..26 | host identity |
//! | 26..56 | the IPv4 ways, the IPv6 ways, then zeros |

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::str::FromStr;

use data_encoding::BASE32_NOPAD;

const VERSION: u8 = 2;
/// Added to the version, so that no address starts as a socket address does: `AF_INET` is 2.
const MARK: u8 = 0x80;
const SECRET: Range<usize> = 4..20;
const HOST: Range<usize> = 20..26;
const WAYS: usize = 26;
const PREFIX: &str = "weftline:";

/// All that is needed to reach an endpoint. Whoever holds it may connect, so keep it as a password. It does not let
/// them pose as the endpoint, or read its traffic with others.
///
/// `Display` and `FromStr` are its text form, secret and all. `Debug` hides the secret.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address([u8; Address::BYTES]);

/// What tells an endpoint from others, derived from its secret. Half of it is its public name; the whole is too long
/// for anyone to find another key with the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EndpointId([u64; 2]);

impl EndpointId {
    /// The public name, as traces and handshakes give it.
    pub fn to_bits(self) -> u64 {
        self.0[0]
    }
}

/// Why some bytes or text are not an address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// The binary form has this many bytes.
    #[error("an address has 64 bytes, or 56 in short form, not {0}")]
    Length(usize),
    /// Another release made it.
    #[error(
        "the address has format version {0}, and this release reads version {VERSION}; \
         upgrade Weftline where it is older, and take a new address"
    )]
    Version(u8),
    /// The text is something else.
    #[error("an address starts with \"{PREFIX}\"; to reach a host:port, use connect")]
    Prefix,
    /// It was cut short or changed.
    #[error("the address is damaged; was it copied whole?")]
    Damaged,
}

impl Address {
    /// The length of the binary form.
    pub const BYTES: usize = 64;

    /// The length of the short form, which is the binary form less the zeros that always end it.
    pub const SHORT_BYTES: usize = 56;

    /// Checks the binary form, or the short one.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, AddressError> {
        if ![Self::SHORT_BYTES, Self::BYTES].contains(&bytes.len()) {
            return Err(AddressError::Length(bytes.len()));
        }
        let mut address = Self([0; _]);
        address.0[..bytes.len()].copy_from_slice(bytes);
        match bytes[0] & !MARK {
            VERSION if bytes[0] & MARK != 0 => {}
            VERSION => return Err(AddressError::Damaged),
            other => return Err(AddressError::Version(other)),
        }
        let (v4, v6) = address.counts();
        match WAYS + 4 * v4 + 16 * v6 {
            end @ ..=Self::SHORT_BYTES if bytes[end..].iter().all(|&byte| byte == 0) => Ok(address),
            _ => Err(AddressError::Damaged),
        }
    }

    /// The binary form.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0
    }

    /// The IP addresses that it lists, the best of each family first.
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.ways().map(|way| way.ip())
    }

    /// An address with as many of `ways` as fit, earliest first.
    #[doc(hidden)]
    pub fn new(secret: [u8; 16], host: [u8; 6], port: u16, ways: &[IpAddr]) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for way in ways {
            let room = Self::SHORT_BYTES - WAYS - v4.len() - v6.len();
            match way {
                IpAddr::V4(ip) if room >= 4 => v4.extend(ip.octets()),
                IpAddr::V6(ip) if room >= 16 => v6.extend(ip.octets()),
                _ => {}
            }
        }
        let counts = ((v4.len() / 4) | ((v6.len() / 16) << 4)) as u8;
        let fields = [&[MARK | VERSION, counts][..], &port.to_be_bytes(), &secret, &host, &v4, &v6].concat();
        let mut bytes = [0; Self::BYTES];
        bytes[..fields.len()].copy_from_slice(&fields);
        Self(bytes)
    }

    /// The endpoint's public name.
    #[doc(hidden)]
    pub fn id(&self) -> EndpointId {
        let hash = blake3::derive_key("weftline endpoint id", self.secret());
        EndpointId([0, 8].map(|start| u64::from_le_bytes(std::array::from_fn(|i| hash[start + i]))))
    }

    /// Whether the two endpoints run on one kernel.
    #[doc(hidden)]
    pub fn shares_host_with(&self, other: &Self) -> bool {
        self.host() == other.host()
    }

    pub(crate) fn secret(&self) -> &[u8] {
        &self.0[SECRET]
    }

    pub(crate) fn host(&self) -> &[u8] {
        &self.0[HOST]
    }

    pub(crate) fn port(&self) -> u16 {
        u16::from_be_bytes([self.0[2], self.0[3]])
    }

    pub(crate) fn ways(&self) -> impl Iterator<Item = SocketAddr> {
        let (v4, v6) = self.counts();
        let (fours, rest) = self.0[WAYS..].split_at(4 * v4);
        let fours = fours.as_chunks::<4>().0.iter().map(|&ip| IpAddr::from(ip));
        let sixes = rest.as_chunks::<16>().0.iter().take(v6).map(|&ip| IpAddr::from(ip));
        fours.chain(sixes).map(|ip| SocketAddr::new(ip, self.port()))
    }

    fn counts(&self) -> (usize, usize) {
        (usize::from(self.0[1] & 15), usize::from(self.0[1] >> 4))
    }

    fn check_byte(bytes: &[u8]) -> u8 {
        blake3::hash(bytes).as_bytes()[0]
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let checked = [&self.0[..], &[Self::check_byte(&self.0)]].concat();
        write!(f, "{PREFIX}{}", BASE32_NOPAD.encode(&checked).to_ascii_lowercase())
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (_, digits) = (text.trim().split_at_checked(PREFIX.len()))
            .filter(|(prefix, _)| prefix.eq_ignore_ascii_case(PREFIX))
            .ok_or(AddressError::Prefix)?;
        if digits.len() != BASE32_NOPAD.encode_len(Self::BYTES + 1) {
            return Err(AddressError::Damaged);
        }
        let checked = BASE32_NOPAD.decode(digits.to_ascii_uppercase().as_bytes());
        match checked.as_deref().map(|checked| checked.split_at(Self::BYTES)) {
            Ok((bytes, check)) if check == [Self::check_byte(bytes)] => Self::from_bytes(bytes),
            _ => Err(AddressError::Damaged),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "endpoint {}", self.id())?;
        self.ways().next().map_or(Ok(()), |way| write!(f, " at {way}"))
    }
}

impl fmt::Display for EndpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.to_bits())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Address {
        Address::new([0xab; 16], *b"host42", 4000, &["fd00::1".parse().unwrap(), [10, 0, 0, 7].into()])
    }

    #[test]
    fn binary_form_is_pinned() {
        let mut expected =
            [&[0x82, 0x11, 0x0f, 0xa0][..], &[0xab; 16], b"host42", &[10, 0, 0, 7, 0xfd]].concat();
        expected.resize(64, 0);
        expected[45] = 1;
        assert_eq!(sample().to_bytes()[..], expected);
        let ways: Vec<_> = sample().ways().map(|way| way.to_string()).collect();
        assert_eq!(ways, ["10.0.0.7:4000", "[fd00::1]:4000"]);
    }

    #[test]
    fn first_version_is_refused_by_name() {
        let mut bytes = sample().to_bytes();
        bytes[0] = 1;
        let text = Address(bytes).to_string();
        for error in [Address::from_bytes(&bytes).unwrap_err(), text.parse::<Address>().unwrap_err()] {
            assert!(error.to_string().contains("version 1, and this release reads version 2; upgrade"));
        }
    }

    #[test]
    fn text_survives_case_and_line_ends() {
        let typed = format!("  {}\r\n", sample().to_string().to_uppercase());
        assert_eq!(typed.parse(), Ok(sample()));
    }

    #[test]
    fn damaged_text_is_refused() {
        let text = sample().to_string();
        assert_eq!(text[..text.len() - 1].parse::<Address>(), Err(AddressError::Damaged));
        assert_eq!(text.replacen("vov", "vav", 1).parse::<Address>(), Err(AddressError::Damaged));
        assert_eq!("node7:4000".parse::<Address>(), Err(AddressError::Prefix));
    }

    #[test]
    fn debug_hides_the_secret() {
        assert_eq!(format!("{:?}", sample()), format!("endpoint {} at 10.0.0.7:4000", sample().id()));
    }

    #[test]
    fn ways_that_do_not_fit_are_left_out() {
        let many: Vec<IpAddr> = (0..20).map(|i| [10, 0, i, 1].into()).collect();
        let address = Address::new([1; 16], [0; 6], 1, &many);
        assert_eq!(address.ways().map(|way| way.ip()).collect::<Vec<_>>(), many[..7]);
        assert_eq!(Address::from_bytes(&address.to_bytes()[..Address::SHORT_BYTES]), Ok(address));
    }
}
