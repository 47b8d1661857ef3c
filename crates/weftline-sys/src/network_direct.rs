//! What a client of NetworkDirect needs of Windows itself: the catalog of providers, and overlapped requests.

use std::cell::UnsafeCell;
use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::PathBuf;
use std::ptr::null;
use std::sync::Arc;
use std::{io, mem};

use windows_sys::Win32::Networking::WinSock::{
    AF_INET, AF_INET6, PFL_HIDDEN, PFL_NETWORKDIRECT_PROVIDER, SOCKET_ERROR, WSAENOBUFS, WSAPROTOCOL_INFOW,
    WSAStartup, WSCEnumProtocols, WSCGetProviderPath, XP1_CONNECT_DATA, XP1_GUARANTEED_DELIVERY,
    XP1_GUARANTEED_ORDER, XP1_MESSAGE_ORIENTED,
};
use windows_sys::Win32::System::Environment::ExpandEnvironmentStringsW;
use windows_sys::Win32::System::IO::OVERLAPPED;
use windows_sys::core::GUID;

use crate::event::Event;
use crate::windows::check_code;

/// Room for the longest path there is.
const PATH_UNITS: usize = 1 << 15;

/// The name of a provider or of an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Guid(u32, u16, u16, [u8; 8]);

impl Guid {
    /// From its digits, in the order in which they are written.
    pub const fn new(digits: u128) -> Self {
        Self::of(GUID::from_u128(digits))
    }

    const fn of(guid: GUID) -> Self {
        Self(guid.data1, guid.data2, guid.data3, guid.data4)
    }
}

/// The providers of version 2 that are installed, each with its library.
pub fn providers() -> io::Result<Vec<(Guid, io::Result<PathBuf>)>> {
    // SAFETY: it fills only the struct. Providers use Winsock, and it is never shut down.
    check_code(unsafe { WSAStartup(0x202, &mut mem::zeroed()) } as u32)?;
    let mut providers = Vec::<(Guid, _)>::new();
    for entry in catalog()?.iter().filter(|entry| is_provider(entry)) {
        // One may have an entry for each family of addresses.
        if providers.iter().all(|(known, _)| *known != Guid::of(entry.ProviderId)) {
            providers.push((Guid::of(entry.ProviderId), library_of(&entry.ProviderId)));
        }
    }
    Ok(providers)
}

fn catalog() -> io::Result<Vec<WSAPROTOCOL_INFOW>> {
    let mut entries = Vec::new();
    loop {
        let (mut bytes, mut error) = (size_of_val(&entries[..]) as u32, 0);
        // SAFETY: it fills no more than that many bytes.
        match unsafe { WSCEnumProtocols(null(), entries.as_mut_ptr(), &mut bytes, &mut error) } {
            SOCKET_ERROR if error == WSAENOBUFS => {
                entries.resize((bytes as usize).div_ceil(size_of::<WSAPROTOCOL_INFOW>()), Default::default());
            }
            SOCKET_ERROR => return Err(io::Error::from_raw_os_error(error)),
            count => {
                entries.truncate(count as usize);
                return Ok(entries);
            }
        }
    }
}

fn is_provider(entry: &WSAPROTOCOL_INFOW) -> bool {
    const SERVICE: u32 =
        XP1_GUARANTEED_DELIVERY | XP1_GUARANTEED_ORDER | XP1_MESSAGE_ORIENTED | XP1_CONNECT_DATA;
    const MARKS: u32 = PFL_HIDDEN | PFL_NETWORKDIRECT_PROVIDER;
    entry.dwServiceFlags1 & SERVICE == SERVICE
        && entry.dwProviderFlags & MARKS == MARKS
        // The specification's text has the first, and its header the second.
        && [2, 2 << 16].contains(&entry.iVersion)
        && [AF_INET, AF_INET6].map(i32::from).contains(&entry.iAddressFamily)
        && (entry.iSocketType, entry.iProtocol, entry.iProtocolMaxOffset) == (-1, 0, 0)
}

fn library_of(provider: &GUID) -> io::Result<PathBuf> {
    let (mut stored, mut expanded, mut error) = (vec![0; PATH_UNITS + 1], vec![0; PATH_UNITS], 0);
    // SAFETY: each call fills no more units than it is told, so `stored` ends in a zero.
    let units = unsafe {
        if WSCGetProviderPath(provider, stored.as_mut_ptr(), &mut (PATH_UNITS as i32), &mut error) != 0 {
            return Err(io::Error::from_raw_os_error(error));
        }
        ExpandEnvironmentStringsW(stored.as_ptr(), expanded.as_mut_ptr(), PATH_UNITS as u32) as usize
    };
    match units {
        1..=PATH_UNITS => Ok(OsString::from_wide(&expanded[..units - 1]).into()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// An `OVERLAPPED` that stays where it is, with the event that its requests raise as they end.
pub struct Overlapped {
    raw: Arc<UnsafeCell<OVERLAPPED>>,
    event: Arc<Event>,
}

// SAFETY: the struct is not shared, and holds only numbers and the event's handle.
unsafe impl Send for Overlapped {}

impl Overlapped {
    /// One with an event of its own, since starting a request clears the event.
    pub fn new() -> io::Result<Self> {
        #[expect(
            clippy::arc_with_non_send_sync,
            reason = "unlike a box, it can move while the system writes to it"
        )]
        Ok(Self { raw: Arc::new(UnsafeCell::default()), event: Arc::new(Event::new()?) })
    }

    /// That event.
    pub fn event(&self) -> &Arc<Event> {
        &self.event
    }

    /// Makes it as new.
    ///
    /// # Safety
    /// No request is using it.
    pub unsafe fn reset(&mut self) {
        // SAFETY: as the caller says.
        unsafe { *self.raw.get() = OVERLAPPED { hEvent: self.event.raw(), ..Default::default() } };
    }

    /// What calls take.
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.get().cast()
    }

    /// Keeps it for ever, for a request that could not be ended.
    pub fn leak(&self) {
        mem::forget((Arc::clone(&self.raw), Arc::clone(&self.event)));
    }
}
