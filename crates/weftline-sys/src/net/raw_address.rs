//! Socket addresses as C libraries take them.

use std::net::SocketAddr;

use socket2::{SockAddr, SockAddrStorage};

/// A `sockaddr_in` or a `sockaddr_in6`.
#[derive(Debug)]
pub struct RawAddress(SockAddr);

impl RawAddress {
    /// The address in a C library's struct, if it is a whole one of those two.
    pub fn parse(bytes: &[u8]) -> Option<SocketAddr> {
        let mut storage = SockAddrStorage::zeroed();
        let len = bytes.len().min(storage.size_of() as usize);
        // SAFETY: the storage is plain bytes, and at least that many.
        let address = unsafe {
            std::ptr::from_mut(&mut storage).cast::<u8>().copy_from(bytes.as_ptr(), len);
            SockAddr::new(storage, len as _)
        };
        address.as_socket().filter(|&found| len >= Self::from(found).as_bytes().len())
    }

    /// The whole struct, suitably aligned.
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: the address holds that many bytes, and `socket2` zeroes them before it sets the fields.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() as usize) }
    }
}

impl From<SocketAddr> for RawAddress {
    fn from(address: SocketAddr) -> Self {
        Self(address.into())
    }
}

#[test]
fn only_a_whole_struct_is_read_back() {
    for text in ["10.1.2.3:80", "[fe80::1%2]:443"] {
        let address: SocketAddr = text.parse().unwrap();
        let bytes = RawAddress::from(address).as_bytes().to_vec();
        assert_eq!(RawAddress::parse(&bytes), Some(address));
        assert_eq!(RawAddress::parse(&[&bytes[..], &[0; 200]].concat()), Some(address));
        assert!((0..bytes.len()).all(|len| RawAddress::parse(&bytes[..len]).is_none()));
    }
}
