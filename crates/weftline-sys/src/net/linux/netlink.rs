//! Reads the kernel's routing tables. Unlike `/sys`, they are always those of the caller's namespace.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_BYTES: usize = 16;
/// The kernel fills at most 32 KiB of a dump at a time.
const DATAGRAM_BYTES: usize = 32 << 10;

pub fn open(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags | SocketFlags::CLOEXEC, None)?)
}

/// One row of a table: a fixed part, then attributes.
pub struct Row<'a> {
    pub fixed: &'a [u8],
    attributes: &'a [u8],
}

impl Row<'_> {
    pub fn attribute(&self, kind: u16) -> Option<&[u8]> {
        let mut rest = self.attributes;
        loop {
            let len = usize::from(u16_at(rest, 0)?);
            let value = rest.get(4..len)?;
            if u16_at(rest, 2)? == kind {
                return Some(value);
            }
            rest = rest.get(len.next_multiple_of(4)..)?;
        }
    }
}

/// Visits each row of the table that `request` names, whose fixed parts have `fixed_bytes`.
pub fn dump(
    socket: &OwnedFd,
    request: u16,
    fixed_bytes: usize,
    mut visit: impl FnMut(Row),
) -> io::Result<()> {
    let mut question = vec![0; HEADER_BYTES + fixed_bytes];
    question[..4].copy_from_slice(&((HEADER_BYTES + fixed_bytes) as u32).to_ne_bytes());
    question[4..6].copy_from_slice(&request.to_ne_bytes());
    question[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    retry_on_intr(|| net::send(socket, &question, SendFlags::empty()))?;

    let malformed = || io::Error::new(io::ErrorKind::InvalidData, "malformed netlink reply");
    let mut datagram = vec![0; DATAGRAM_BYTES];
    loop {
        let (received, _) = retry_on_intr(|| net::recv(socket, &mut datagram[..], RecvFlags::empty()))?;
        let mut rest = &datagram[..received];
        while let (Some(len), Some(kind)) = (u32_at(rest, 0), u16_at(rest, 4)) {
            let body = rest.get(HEADER_BYTES..len as usize).ok_or_else(malformed)?;
            if matches!(kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return match u32_at(body, 0).unwrap_or(0).cast_signed() {
                    0 => Ok(()),
                    negated => Err(io::Error::from_raw_os_error(-negated)),
                };
            }
            let (fixed, attributes) = body.split_at_checked(fixed_bytes).ok_or_else(malformed)?;
            visit(Row { fixed, attributes });
            rest = rest.get((len as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

pub fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
