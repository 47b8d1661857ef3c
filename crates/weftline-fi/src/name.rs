//! An endpoint's name: Weftline's own address, or a socket address for programs that give host and port.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use weftline::{Address, AddressError};
use weftline_sys::net::{FAMILY_V4, FAMILY_V6};

use crate::abi::*;
use crate::boundary::{Errno, Result, require, slice};

/// Of a `sockaddr_in` and a `sockaddr_in6`.
const V4_BYTES: usize = 16;
const V6_BYTES: usize = 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    Native(Address),
    Socket(SocketAddr),
}

pub fn is_socket_format(format: u32) -> bool {
    matches!(format, FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6)
}

impl Name {
    /// Stands for a native name in `fi_info`, since none exists before its endpoint does.
    pub const ANY: [u8; Address::SHORT_BYTES] = [0; Address::SHORT_BYTES];

    pub fn parse_or_any(bytes: &[u8]) -> Result<Option<Self>> {
        if bytes == Self::ANY { Ok(None) } else { Self::parse(bytes).map(Some) }
    }

    /// No native address starts as a socket address of these two families does.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[at + index])
        }
        require(bytes.len() >= V4_BYTES, FI_EINVAL)?;
        let port = u16::from_be_bytes(field(bytes, 2));
        Ok(match c_int::from(u16::from_ne_bytes(field(bytes, 0))) {
            FAMILY_V4 => Self::Socket((field::<4>(bytes, 4), port).into()),
            FAMILY_V6 if bytes.len() >= V6_BYTES => {
                let scope = u32::from_ne_bytes(field(bytes, 24));
                Self::Socket(SocketAddrV6::new(field::<16>(bytes, 8).into(), port, 0, scope).into())
            }
            _ => Self::Native(Address::from_bytes(bytes).map_err(|error| {
                // The number alone would not tell anyone to upgrade.
                if error == AddressError::Version(1) {
                    tracing::warn!("a peer's name is refused: {error}");
                }
                Errno(FI_EINVAL)
            })?),
        })
    }

    /// Reads a name that comes without its length. Returns that length, even if the name is invalid.
    ///
    /// # Safety
    /// `start` points to a whole name of this format.
    pub unsafe fn read(start: *const c_void, format: u32) -> (Result<Self>, usize) {
        // SAFETY: every name is longer than this.
        let family = c_int::from(unsafe { start.cast::<u16>().read_unaligned() });
        let len = match (family, format) {
            (FAMILY_V4, _) => V4_BYTES,
            (FAMILY_V6, _) | (_, FI_SOCKADDR_IN6) => V6_BYTES,
            (_, FI_SOCKADDR | FI_SOCKADDR_IN) => V4_BYTES,
            _ => Address::SHORT_BYTES,
        };
        // SAFETY: promised by the caller.
        (Self::parse(unsafe { slice(start.cast(), len) }), len)
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let head = |family: c_int, port: u16| [(family as u16).to_ne_bytes(), port.to_be_bytes()].concat();
        match self {
            Self::Native(address) => address.to_bytes()[..Address::SHORT_BYTES].to_vec(),
            Self::Socket(SocketAddr::V4(at)) => {
                [&head(FAMILY_V4, at.port())[..], &at.ip().octets(), &[0; 8]].concat()
            }
            Self::Socket(SocketAddr::V6(at)) => {
                let scope = at.scope_id().to_ne_bytes();
                [&head(FAMILY_V6, at.port())[..], &[0; 4], &at.ip().octets(), &scope].concat()
            }
        }
    }

    pub fn socket(self) -> Option<SocketAddr> {
        if let Self::Socket(at) = self { Some(at) } else { None }
    }

    pub fn format(self) -> u32 {
        match self {
            Self::Native(_) => FI_FORMAT_UNSPEC,
            Self::Socket(SocketAddr::V4(_)) => FI_SOCKADDR_IN,
            Self::Socket(SocketAddr::V6(_)) => FI_SOCKADDR_IN6,
        }
    }

    /// Looks up a host and a port number. With no host, it is every address if `passive`, else loopback.
    pub fn resolve(node: Option<&str>, service: Option<&str>, format: u32, flags: u64) -> Result<Self> {
        if let Some(address) = node.and_then(|node| node.parse().ok()) {
            return Ok(Self::Native(address));
        }
        let port = service.map_or(Ok(0), |service| service.trim().parse()).map_err(|_| Errno(FI_EINVAL))?;
        let ips: Vec<IpAddr> = match node.map(str::trim) {
            None if flags & FI_SOURCE != 0 => {
                vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
            }
            None => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            Some(node) if flags & FI_NUMERICHOST != 0 => node.parse().into_iter().collect(),
            Some(node) => {
                let found = std::net::ToSocketAddrs::to_socket_addrs(&(node, port));
                found.into_iter().flatten().map(|at| at.ip()).collect()
            }
        };
        let names = ips.into_iter().map(|ip| Self::Socket((ip, port).into()));
        let fitting =
            names.filter(|name| matches!(format, FI_FORMAT_UNSPEC | FI_SOCKADDR) || name.format() == format);
        // Both ends must choose alike, so IPv4 goes first whatever the resolver's order.
        fitting.min_by_key(|name| name.format()).ok_or(Errno(FI_EINVAL))
    }
}

/// Programs log this, so a native name's secret is left out.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Native(address) => write!(f, "{address:?}"),
            Self::Socket(at @ SocketAddr::V4(_)) => write!(f, "fi_sockaddr_in://{at}"),
            Self::Socket(at) => write!(f, "fi_sockaddr_in6://{at}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn socket_names_are_laid_out_as_the_systems() {
        for text in ["10.1.2.3:4000", "[fe80::7%3]:65535"] {
            let at: SocketAddr = text.parse().unwrap();
            let system = weftline_sys::net::RawAddress::from(at);
            let bytes = system.as_bytes();
            assert_eq!(Name::Socket(at).to_bytes(), bytes);
            assert_eq!(Name::parse(bytes), Ok(Name::Socket(at)));
            assert_eq!(Name::parse(&bytes[..bytes.len() - 1]), Err(Errno(FI_EINVAL)));
        }
    }

    #[test]
    fn native_name_with_no_ip_address_is_no_socket_name() {
        let mut config = weftline::Config::default();
        config.links = Some(vec!["shm".into()]);
        let address = weftline::Endpoint::with_config(config).unwrap().address();
        assert_eq!(address.to_bytes()[1], 0);
        assert_eq!(Name::parse(&address.to_bytes()), Ok(Name::Native(address)));
    }

    #[test]
    fn a_lookup_keeps_to_the_format() {
        let resolve =
            |node, format, flags| Name::resolve(node, Some(" 80"), format, flags).map(|n| n.to_string());
        assert_eq!(resolve(None, FI_FORMAT_UNSPEC, FI_SOURCE).unwrap(), "fi_sockaddr_in://0.0.0.0:80");
        assert_eq!(resolve(None, FI_SOCKADDR_IN6, 0).unwrap(), "fi_sockaddr_in6://[::1]:80");
        assert_eq!(resolve(Some("::1"), FI_SOCKADDR_IN, 0), Err(Errno(FI_EINVAL)));
        assert_eq!(resolve(Some("localhost"), FI_SOCKADDR, FI_NUMERICHOST), Err(Errno(FI_EINVAL)));
    }
}
