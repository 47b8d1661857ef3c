//! The network interfaces of the calling thread's namespace.

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{RecvFlags, SocketFlags};

use super::netlink::{self, Row, u16_at, u32_at};
use crate::net::Interface;

// Sizes of the kernel's `ifinfomsg`, `ifaddrmsg`, `rtmsg` and `rtnexthop`.
const LINK_BYTES: usize = 16;
const ADDRESS_BYTES: usize = 8;
const ROUTE_BYTES: usize = 12;
const NEXT_HOP_BYTES: usize = 8;

/// Lists every interface, up or not, in order of index.
///
/// # Errors
/// The kernel refused a netlink socket or query.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let socket = netlink::open(SocketFlags::empty())?;
    let mut all = Vec::new();
    let mut addresses = Vec::new();
    let mut default_routes = Vec::new();
    netlink::dump(&socket, libc::RTM_GETLINK, LINK_BYTES, |row| all.extend(link(&row, &socket)))?;
    netlink::dump(&socket, libc::RTM_GETADDR, ADDRESS_BYTES, |row| addresses.extend(address(&row)))?;
    netlink::dump(&socket, libc::RTM_GETROUTE, ROUTE_BYTES, |row| {
        default_routes.extend(default_exits(&row))
    })?;
    for interface in &mut all {
        let own = addresses.iter().filter(|(index, _)| *index == interface.index);
        interface.addresses = own.map(|(_, address)| *address).collect();
        interface.default_route = default_routes.contains(&interface.index);
    }
    all.sort_by_key(|interface| interface.index);
    Ok(all)
}

/// Readable when an interface may have gone down, come up or changed its addresses.
#[derive(Debug)]
pub struct InterfaceChanges(OwnedFd);

impl InterfaceChanges {
    /// Starts to listen.
    pub fn open() -> io::Result<Self> {
        let socket = netlink::open(SocketFlags::NONBLOCK)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups.cast_unsigned()))?;
        Ok(Self(socket))
    }

    /// Makes it unreadable until the next change. Call [`interfaces`] afterwards to see what changed.
    pub fn clear(&self) {
        // The notices only say when to look, so one that overflowed the queue is not missed.
        while let Ok(_) | Err(Errno::NOBUFS) = rustix::net::recv(&self.0, &mut [0; 1], RecvFlags::empty()) {}
    }
}

impl AsFd for InterfaceChanges {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn link(row: &Row, socket: &OwnedFd) -> Option<Interface> {
    let name = CStr::from_bytes_until_nul(row.attribute(libc::IFLA_IFNAME)?).ok()?;
    let flags = u32_at(row.fixed, 8)?.cast_signed();
    let up = flags & libc::IFF_UP != 0 && flags & libc::IFF_LOWER_UP != 0;
    Some(Interface {
        name: name.to_string_lossy().into_owned(),
        index: u32_at(row.fixed, 4)?,
        up,
        loopback: flags & libc::IFF_LOOPBACK != 0,
        mtu: u32_at(row.attribute(libc::IFLA_MTU)?, 0)?,
        speed_mbps: if up { speed_mbps(socket, name) } else { None },
        ..Interface::default()
    })
}

/// An interface's index and one of its addresses, unless that cannot be bound yet.
fn address(row: &Row) -> Option<(u32, (IpAddr, u8))> {
    let &[family, prefix, flags, ..] = row.fixed else { return None };
    if u32::from(flags) & (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED) != 0 {
        return None;
    }
    // On a point-to-point link, IFA_ADDRESS is the far end's.
    let bytes = row.attribute(libc::IFA_LOCAL).or_else(|| row.attribute(libc::IFA_ADDRESS))?;
    let ip = match family.into() {
        libc::AF_INET => IpAddr::from(*bytes.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*bytes.first_chunk::<16>()?),
        _ => return None,
    };
    Some((u32_at(row.fixed, 4)?, (ip, prefix)))
}

/// The indices of the interfaces that a route leaves through, if it is a default route.
fn default_exits(row: &Row) -> Vec<u32> {
    let &[_, 0, _, _, libc::RT_TABLE_MAIN, _, _, libc::RTN_UNICAST, ..] = row.fixed else {
        return Vec::new();
    };
    let mut exits = Vec::from_iter(row.attribute(libc::RTA_OIF).and_then(|index| u32_at(index, 0)));
    let mut hops = row.attribute(libc::RTA_MULTIPATH).unwrap_or_default();
    while let (Some(len), Some(index)) = (u16_at(hops, 0), u32_at(hops, 4)) {
        exits.push(index);
        hops = hops.get(usize::from(len).max(NEXT_HOP_BYTES)..).unwrap_or_default();
    }
    exits
}

fn speed_mbps(socket: &OwnedFd, name: &CStr) -> Option<u32> {
    // In the kernel's `ethtool_cmd`, the two halves of the speed lie apart.
    const ETHTOOL_GSET: u32 = 1;
    const SPEED_LOW: usize = 12;
    const SPEED_HIGH: usize = 28;
    let mut command = [0_u8; 44];
    command[..4].copy_from_slice(&ETHTOOL_GSET.to_ne_bytes());

    // SAFETY: `ifreq` is plain data, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.to_bytes()) {
        *to = *from as libc::c_char;
    }
    request.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
    // SAFETY: the kernel reads `request` and writes one `ethtool_cmd`, the size of `command`.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } != 0 {
        return None;
    }
    let speed = u32::from(u16_at(&command, SPEED_HIGH)?) << 16 | u32::from(u16_at(&command, SPEED_LOW)?);
    (speed != 0 && speed != u32::MAX).then_some(speed)
}
