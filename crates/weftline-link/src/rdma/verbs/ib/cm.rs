//! The RDMA connection manager. The queue pairs stay ours: it only tells us their attributes.

use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr, slice};

use weftline_sys::fork::Origin;
use weftline_sys::net::RawAddress;

use super::device::text;
use super::{Handle, check, cm_sys, created, sys};

const RESOLVE_TIMEOUT_MS: c_int = 5000;
const BACKLOG: c_int = 1024;

/// The source of the events of many [`CmId`]s.
pub struct CmChannel {
    api: Arc<cm_sys::Functions>,
    channel: Handle<cm_sys::Channel>,
    origin: Origin,
}

/// Something that happened to a [`CmId`].
pub struct CmEvent {
    pub kind: u32,
    /// The kind and the status, in words.
    pub text: String,
    /// The identifier's label.
    pub label: u64,
    /// For a request to connect: its identifier, which refuses when dropped, and its first eight bytes.
    pub request: Option<(CmId, Option<[u8; 8]>)>,
}

impl CmChannel {
    pub fn open(api: &Arc<cm_sys::Functions>) -> io::Result<Arc<Self>> {
        // SAFETY: it takes no arguments.
        let channel = created("rdma_create_event_channel", unsafe { (api.rdma_create_event_channel)() })?;
        let channel = Self { api: Arc::clone(api), channel, origin: Origin::here() };
        weftline_sys::descriptor::set_non_blocking(&channel)?;
        Ok(Arc::new(channel))
    }

    /// Has the library close the devices that have gone. It opens each for itself, and a removal can wait for that.
    pub fn forget_removed_devices(&self) {
        // SAFETY: the count is optional, and the list is freed once.
        unsafe {
            let list = (self.api.rdma_get_devices)(ptr::null_mut());
            if !list.is_null() {
                (self.api.rdma_free_devices)(list);
            }
        }
    }

    pub fn next_event(self: &Arc<Self>) -> Option<CmEvent> {
        let mut raw = ptr::null_mut();
        // SAFETY: the event, its identifier and its data are valid until we acknowledge it, which we do once.
        unsafe {
            if (self.api.rdma_get_cm_event)(self.channel.raw(), &raw mut raw) != 0 {
                return None;
            }
            let cm_sys::Event { id, event: kind, status, conn, .. } = *raw;
            let name = CStr::from_ptr((self.api.rdma_event_str)(kind)).to_string_lossy();
            let text = format!("{name} (status {status})");
            let request =
                ptr::NonNull::new(id).filter(|_| kind == cm_sys::CM_EVENT_CONNECT_REQUEST).map(|id| {
                    let data = (!conn.private_data.is_null())
                        .then(|| slice::from_raw_parts(conn.private_data, conn.private_data_len.into()));
                    (
                        CmId { id: Handle(id), channel: Arc::clone(self) },
                        data.and_then(<[u8]>::first_chunk).copied(),
                    )
                });
            let event = CmEvent { kind, text, label: (*id).context as u64, request };
            (self.api.rdma_ack_cm_event)(raw);
            Some(event)
        }
    }
}

/// Readable when [`CmChannel::next_event`] has something.
impl AsFd for CmChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }
}

/// A listener, a connection, or a question about a route.
pub struct CmId {
    id: Handle<cm_sys::Id>,
    channel: Arc<CmChannel>,
}

impl CmId {
    fn new(channel: &Arc<CmChannel>, label: u64, port_space: u32) -> io::Result<Self> {
        let (create, mut id) = (channel.api.rdma_create_id, ptr::null_mut());
        // SAFETY: the channel is open, and the call fills `id`.
        check("rdma_create_id", unsafe {
            create(channel.channel.raw(), &raw mut id, label as usize, port_space)
        })?;
        Ok(Self { id: created("rdma_create_id", id)?, channel: Arc::clone(channel) })
    }

    fn api(&self) -> &cm_sys::Functions {
        &self.channel.api
    }

    /// Binds to a local address, and so to the device that has it.
    pub fn bound(channel: &Arc<CmChannel>, label: u64, address: SocketAddr) -> io::Result<Self> {
        let (id, address) = (Self::new(channel, label, cm_sys::PS_TCP)?, RawAddress::from(address));
        // SAFETY: the address is whole.
        check("rdma_bind_addr", unsafe {
            (id.api().rdma_bind_addr)(id.id.raw(), address.as_bytes().as_ptr().cast())
        })?;
        Ok(id)
    }

    /// Starts to find the way from one IP address to another.
    pub fn towards(
        channel: &Arc<CmChannel>,
        label: u64,
        from: SocketAddr,
        to: SocketAddr,
    ) -> io::Result<Self> {
        let (id, from, to) =
            (Self::new(channel, label, cm_sys::PS_TCP)?, RawAddress::from(from), RawAddress::from(to));
        let (from, to) = (from.as_bytes().as_ptr().cast(), to.as_bytes().as_ptr().cast());
        // SAFETY: both addresses are whole.
        let status = unsafe { (id.api().rdma_resolve_addr)(id.id.raw(), from, to, RESOLVE_TIMEOUT_MS) };
        check("rdma_resolve_addr", status).map(|()| id)
    }

    /// Starts to find the way between two InfiniBand ports, which need no IP addresses.
    pub fn towards_gid(
        channel: &Arc<CmChannel>,
        label: u64,
        ends: [sys::Gid; 2],
        partition: u16,
    ) -> io::Result<Self> {
        let id = Self::new(channel, label, cm_sys::PS_IB)?;
        let [from, to] = ends.map(|sib_addr| cm_sys::IbAddress {
            sib_family: libc::AF_IB as u16,
            sib_pkey: partition.to_be(),
            sib_addr,
            // The port space, and any port in it.
            sib_sid: (u64::from(cm_sys::PS_IB) << 16).to_be(),
            sib_sid_mask: (u64::MAX << 16).to_be(),
            ..Default::default()
        });
        let (from, to) = ((&raw const from).cast(), (&raw const to).cast());
        // SAFETY: both addresses are whole.
        let status = unsafe { (id.api().rdma_resolve_addr)(id.id.raw(), from, to, RESOLVE_TIMEOUT_MS) };
        check("rdma_resolve_addr", status).map(|()| id)
    }

    pub fn relabel(&mut self, label: u64) {
        // SAFETY: the field is its owner's to set.
        unsafe { (*self.id.raw()).context = label as usize };
    }

    /// The name of the device that it is bound to, and the port.
    pub fn port(&self) -> Option<(String, u8)> {
        // SAFETY: the identifier keeps its device's context open.
        unsafe {
            let context = (*self.id.raw()).verbs.as_ref()?;
            Some((text(&(*context.device).name), (*self.id.raw()).port_num))
        }
    }

    /// Starts to listen, and returns the port number that it got.
    pub fn listen(&self) -> io::Result<u16> {
        // SAFETY: the identifier is alive.
        unsafe {
            check("rdma_listen", (self.api().rdma_listen)(self.id.raw(), BACKLOG))?;
            Ok(u16::from_be((self.api().rdma_get_src_port)(self.id.raw())))
        }
    }

    pub fn resolve_route(&self, mut traffic_class: u8) -> io::Result<()> {
        let (level, option) = (cm_sys::OPTION_ID, cm_sys::OPTION_ID_TOS);
        // SAFETY: the identifier is alive, and the option is one byte.
        unsafe {
            if traffic_class != 0 {
                let value = (&raw mut traffic_class).cast();
                check(
                    "rdma_set_option",
                    (self.api().rdma_set_option)(self.id.raw(), level, option, value, 1),
                )?;
            }
            check("rdma_resolve_route", (self.api().rdma_resolve_route)(self.id.raw(), RESOLVE_TIMEOUT_MS))
        }
    }

    /// The service level in the subnet's record of the resolved route.
    pub fn service_level(&self) -> Option<u8> {
        // SAFETY: the records live as long as the identifier.
        unsafe {
            let cm_sys::Id { path_rec, num_paths, .. } = *self.id.raw();
            path_rec.as_ref().filter(|_| num_paths > 0).map(|record| record.sl)
        }
    }

    /// What this connection's queue pair needs to enter `qp_state`.
    pub fn attributes(&self, qp_state: u32) -> io::Result<(sys::QpAttr, c_int)> {
        let (mut change, mut mask) = (sys::QpAttr { qp_state, ..Default::default() }, 0);
        // SAFETY: the call fills both.
        let status = unsafe { (self.api().rdma_init_qp_attr)(self.id.raw(), &raw mut change, &raw mut mask) };
        check("rdma_init_qp_attr", status).map(|()| (sys::QpAttr { qp_state, ..change }, mask))
    }

    /// Asks to connect. `terms` may hold no private data of its own.
    pub fn connect(&self, terms: cm_sys::ConnParam, greeting: [u8; 8]) -> io::Result<()> {
        let mut terms = cm_sys::ConnParam { private_data: greeting.as_ptr(), private_data_len: 8, ..terms };
        // SAFETY: the call copies the greeting.
        check("rdma_connect", unsafe { (self.api().rdma_connect)(self.id.raw(), &raw mut terms) })
    }

    pub fn accept(&self, terms: cm_sys::ConnParam) -> io::Result<()> {
        let mut terms = cm_sys::ConnParam { private_data: ptr::null(), private_data_len: 0, ..terms };
        // SAFETY: the identifier is alive.
        check("rdma_accept", unsafe { (self.api().rdma_accept)(self.id.raw(), &raw mut terms) })
    }

    /// Tells the accepting side that our queue pair is ready.
    pub fn establish(&self) -> io::Result<()> {
        // SAFETY: the identifier is alive.
        check("rdma_establish", unsafe { (self.api().rdma_establish)(self.id.raw()) })
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        if !self.channel.origin.is_inherited() {
            // SAFETY: all its events were acknowledged as they were taken. The kernel disconnects or refuses.
            unsafe { (self.api().rdma_destroy_id)(self.id.raw()) };
        }
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: each identifier held the channel, so all are gone.
            unsafe { (self.api.rdma_destroy_event_channel)(self.channel.raw()) };
        }
    }
}
