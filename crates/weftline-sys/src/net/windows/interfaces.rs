//! The network interfaces in the adapter table.

use std::ffi::c_void;
use std::iter::successors;
use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::{io, slice};

use windows_sys::Win32::Foundation::{ERROR_BUFFER_OVERFLOW, ERROR_NO_DATA, HANDLE};
use windows_sys::Win32::NetworkManagement::IpHelper::{
    CancelMibChangeNotify2, GAA_FLAG_INCLUDE_GATEWAYS, GAA_FLAG_SKIP_ANYCAST, GAA_FLAG_SKIP_DNS_SERVER,
    GAA_FLAG_SKIP_MULTICAST, GetAdaptersAddresses, IF_TYPE_SOFTWARE_LOOPBACK, IP_ADAPTER_ADDRESSES_LH,
    IP_ADAPTER_UNICAST_ADDRESS_LH, MIB_NOTIFICATION_TYPE, NotifyIpInterfaceChange,
    NotifyUnicastIpAddressChange,
};
use windows_sys::Win32::NetworkManagement::Ndis::IfOperStatusUp;
use windows_sys::Win32::Networking::WinSock::{AF_UNSPEC, IpDadStateDeprecated, IpDadStatePreferred};
use windows_sys::Win32::System::Threading::SetEvent;

use crate::descriptor::{AsFd, BorrowedFd};
use crate::event::Event;
use crate::net::{Interface, RawAddress};
use crate::windows::{check_code, text};

/// Lists every interface, up or not, in order of index.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let flags = GAA_FLAG_INCLUDE_GATEWAYS
        | GAA_FLAG_SKIP_ANYCAST
        | GAA_FLAG_SKIP_MULTICAST
        | GAA_FLAG_SKIP_DNS_SERVER;
    let mut len = 16 << 10;
    let table = loop {
        let mut table = vec![0_u64; (len as usize).div_ceil(8)];
        // SAFETY: it writes no more than it is told.
        match unsafe {
            GetAdaptersAddresses(AF_UNSPEC.into(), flags, null(), table.as_mut_ptr().cast(), &mut len)
        } {
            ERROR_BUFFER_OVERFLOW => {}
            ERROR_NO_DATA => return Ok(Vec::new()),
            code => break check_code(code).map(|()| table)?,
        }
    };
    // SAFETY: the table is a list of adapters, whose pointers are null or lead into it.
    let mut all = unsafe {
        let adapters =
            successors(table.as_ptr().cast::<IP_ADAPTER_ADDRESSES_LH>().as_ref(), |it| it.Next.as_ref());
        Vec::from_iter(adapters.map(|adapter| interface(adapter)))
    };
    all.sort_by_key(|interface| interface.index);
    Ok(all)
}

/// # Safety
/// It is as the system made it.
unsafe fn interface(adapter: &IP_ADAPTER_ADDRESSES_LH) -> Interface {
    let speed_mbps = u32::try_from(adapter.TransmitLinkSpeed / 1_000_000).ok().filter(|&speed| speed > 0);
    // SAFETY: as the caller says.
    unsafe {
        let addresses = successors(adapter.FirstUnicastAddress.as_ref(), |it| it.Next.as_ref());
        Interface {
            name: text(adapter.FriendlyName),
            index: adapter.Ipv6IfIndex.max(adapter.Anonymous1.Anonymous.IfIndex),
            addresses: addresses.filter_map(|it| usable(it)).collect(),
            up: adapter.OperStatus == IfOperStatusUp,
            loopback: adapter.IfType == IF_TYPE_SOFTWARE_LOOPBACK,
            default_route: !adapter.FirstGatewayAddress.is_null(),
            // Loopback's is the greatest number there is.
            mtu: adapter.Mtu.min(u16::MAX.into()),
            speed_mbps,
        }
    }
}

/// # Safety
/// It is as the system made it.
unsafe fn usable(unicast: &IP_ADAPTER_UNICAST_ADDRESS_LH) -> Option<(IpAddr, u8)> {
    // SAFETY: as the caller says.
    let bytes = unsafe {
        slice::from_raw_parts(unicast.Address.lpSockaddr.cast(), unicast.Address.iSockaddrLength as usize)
    };
    let can_be_bound = [IpDadStatePreferred, IpDadStateDeprecated].contains(&unicast.DadState);
    Some((RawAddress::parse(bytes).filter(|_| can_be_bound)?.ip(), unicast.OnLinkPrefixLength))
}

/// Readable when an interface may have gone down, come up or changed its addresses.
#[derive(Debug)]
pub struct InterfaceChanges {
    /// The system's handles for the two kinds of notice, or zeros.
    subscriptions: [usize; 2],
    changed: Event,
}

impl InterfaceChanges {
    /// Starts to listen.
    pub fn open() -> io::Result<Self> {
        unsafe extern "system" fn tell<Row>(event: *const c_void, _: *const Row, _: MIB_NOTIFICATION_TYPE) {
            // SAFETY: the event is open until the subscription has been cancelled, which waits for this call.
            unsafe { SetEvent(event.cast_mut()) };
        }
        let mut this = Self { subscriptions: [0; 2], changed: Event::new()? };
        let (event, mut handles) = (this.changed.raw(), [null_mut(); 2]);
        // SAFETY: each writes only its handle.
        let codes = unsafe {
            [
                NotifyIpInterfaceChange(AF_UNSPEC, Some(tell), event, false, &mut handles[0]),
                NotifyUnicastIpAddressChange(AF_UNSPEC, Some(tell), event, false, &mut handles[1]),
            ]
        };
        this.subscriptions = handles.map(|handle| handle as usize);
        codes.into_iter().try_for_each(check_code).map(|()| this)
    }

    /// Makes it unreadable until the next change. Call [`interfaces`] afterwards to see what changed.
    pub fn clear(&self) {
        self.changed.clear();
    }
}

impl Drop for InterfaceChanges {
    fn drop(&mut self) {
        for subscription in self.subscriptions.into_iter().filter(|&handle| handle != 0) {
            // SAFETY: it is ours, and goes once.
            unsafe { CancelMibChangeNotify2(subscription as HANDLE) };
        }
    }
}

impl AsFd for InterfaceChanges {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changed.as_fd()
    }
}
