//! Devices: listing and opening them, their limits, ports and asynchronous events.

use std::ffi::{CStr, c_int};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::{io, ptr};

use weftline_sys::fork::Origin;

use super::{Handle, check, created, sys};
use crate::rdma::VerbsConnect;
use crate::{Interest, Poller, Watched};

/// A device's entry in the library's list.
#[derive(Clone, Debug)]
pub struct DeviceEntry {
    pub name: String,
    pub transport: c_int,
    /// Its folder in sysfs.
    pub folder: PathBuf,
    /// The folder of its character device, which is the first thing to go when it is removed.
    pub node_folder: PathBuf,
}

pub(super) fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).map(|text| text.to_string_lossy().into_owned()).unwrap_or_default()
}

/// Opens each device that `wanted` accepts.
pub fn devices(
    api: &Arc<sys::Functions>,
    mut wanted: impl FnMut(&DeviceEntry) -> bool,
) -> io::Result<Vec<(DeviceEntry, io::Result<Arc<Device>>)>> {
    let mut count = 0;
    // SAFETY: the call fills `count`.
    let list = created("ibv_get_device_list", unsafe { (api.ibv_get_device_list)(&raw mut count) })?;
    // SAFETY: the list holds `count` devices until it is freed.
    let listed = unsafe { std::slice::from_raw_parts(list.raw(), count as usize) };
    let mut found = Vec::new();
    for &device in listed {
        // SAFETY: as above.
        let sys::Device { name, transport_type, ibdev_path, dev_path, .. } = unsafe { &*device };
        let (folder, node_folder) = (text(ibdev_path).into(), text(dev_path).into());
        let entry = DeviceEntry { name: text(name), transport: *transport_type, folder, node_folder };
        if wanted(&entry) {
            // SAFETY: as above. An open device outlives the list.
            let context = created("ibv_open_device", unsafe { (api.ibv_open_device)(device) });
            found.push((entry.clone(), context.and_then(|context| Device::new(api, entry, context))));
        }
    }
    // SAFETY: nothing refers to the list now.
    unsafe { (api.ibv_free_device_list)(list.raw()) };
    Ok(found)
}

/// Something that happened to a device, a port or a queue pair.
pub struct AsyncEvent {
    pub kind: u32,
    /// The port's or the queue pair's number, for their events.
    pub subject: u32,
}

/// An open device and its one protection domain.
pub struct Device {
    pub entry: DeviceEntry,
    pub limits: sys::DeviceAttrEx,
    pub(super) api: Arc<sys::Functions>,
    pub(super) context: Handle<sys::Context>,
    domain: Option<Handle<sys::Pd>>,
    pub(super) origin: Origin,
}

impl Device {
    fn new(
        api: &Arc<sys::Functions>,
        entry: DeviceEntry,
        context: Handle<sys::Context>,
    ) -> io::Result<Arc<Self>> {
        let (api, limits) = (Arc::clone(api), sys::DeviceAttrEx::default());
        let mut device = Self { entry, limits, api, context, domain: None, origin: Origin::here() };
        let (context, limits) = (device.context.raw(), &raw mut device.limits);
        let extended = device.extensions().and_then(|table| table.query_device_ex);
        // SAFETY: the context is open, and each call fills no more than its part of `limits`.
        unsafe {
            if extended.is_none_or(|query| query(context, ptr::null(), limits, size_of_val(&*limits)) != 0) {
                check("ibv_query_device", (device.api.ibv_query_device)(context, limits.cast()))?;
            }
            device.domain = Some(created("ibv_alloc_pd", (device.api.ibv_alloc_pd)(context))?);
        }
        weftline_sys::descriptor::set_non_blocking(&device)?;
        Ok(Arc::new(device))
    }

    pub(super) fn domain(&self) -> *mut sys::Pd {
        self.domain.map_or(ptr::null_mut(), Handle::raw)
    }

    /// A copy of the driver's table of later operations, if it has one.
    pub(super) fn extensions(&self) -> Option<sys::Extensions> {
        let context = self.context.raw();
        // SAFETY: an `abi_compat` of all ones promises that the table ends at the context, with its size last.
        unsafe {
            let table = context.wrapping_byte_sub(std::mem::offset_of!(sys::Extensions, context));
            let table = table.cast::<sys::Extensions>();
            ((*context).abi_compat == usize::MAX && (*table).sz >= size_of::<sys::Extensions>())
                .then(|| *table)
        }
    }

    pub fn name(&self) -> &str {
        &self.entry.name
    }

    pub fn is_present(&self) -> bool {
        self.entry.node_folder.exists()
    }

    /// Has its events reported under `token`.
    pub fn watch(self: Arc<Self>, poller: &Poller, token: u32) -> io::Result<Watched<Arc<Self>>> {
        poller.watch(self, token, Interest::Read)
    }

    pub fn has_atomics(&self) -> bool {
        self.limits.orig_attr.atomic_cap != sys::ATOMIC_NONE
    }

    /// Whether it can read and write memory that is not pinned, for pairs that are connected in this way.
    pub fn has_on_demand_paging(&self, connect: VerbsConnect) -> bool {
        const NEEDED: u32 = sys::ODP_SUPPORT_READ | sys::ODP_SUPPORT_WRITE;
        let limits = &self.limits;
        let operations = if connect == VerbsConnect::Xrc { limits.xrc_odp_caps } else { limits.rc_odp_caps };
        limits.odp_general_caps & sys::ODP_SUPPORT != 0 && operations & NEEDED == NEEDED
    }

    /// Whether the pages of a registration stay with this process when it forks.
    pub fn survives_fork(&self) -> bool {
        // SAFETY: it takes no arguments.
        unsafe { (self.api.ibv_is_fork_initialized)() != sys::FORK_DISABLED }
    }

    pub fn port(&self, number: u8) -> io::Result<sys::PortAttr> {
        let mut port = sys::PortAttr::default();
        // SAFETY: the context is open, and the call fills `port`.
        check("ibv_query_port", unsafe {
            (self.api.ibv_query_port)(self.context.raw(), number, &raw mut port)
        })?;
        Ok(port)
    }

    /// The GIDs of all its ports.
    pub fn gids(&self) -> io::Result<Vec<sys::GidEntry>> {
        let ports = 1..=self.limits.orig_attr.phys_port_cnt;
        let room = ports.map(|port| Ok(self.port(port)?.gid_tbl_len as usize)).sum::<io::Result<usize>>()?;
        let mut table = vec![sys::GidEntry::default(); room];
        let (query, entry_size) = (self.api._ibv_query_gid_table, size_of::<sys::GidEntry>());
        // SAFETY: the context is open, and the call fills at most `room` entries.
        let count = unsafe { query(self.context.raw(), table.as_mut_ptr(), room, 0, entry_size) };
        check("ibv_query_gid_table", -count.min(0) as c_int)?;
        table.truncate(count as usize);
        Ok(table)
    }

    pub fn partition_key(&self, port: u8, index: u16) -> io::Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and the call fills `key`.
        let status =
            unsafe { (self.api.ibv_query_pkey)(self.context.raw(), port, index.into(), &raw mut key) };
        check("ibv_query_pkey", status).map(|()| u16::from_be(key))
    }

    /// The next asynchronous event. An error means that the kernel has taken the device away.
    pub fn next_event(&self) -> io::Result<Option<AsyncEvent>> {
        let mut event = sys::AsyncEvent::default();
        // SAFETY: the context is open, and the call fills `event`.
        let status = unsafe { (self.api.ibv_get_async_event)(self.context.raw(), &raw mut event) };
        match check("ibv_get_async_event", status) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            outcome => outcome?,
        }
        let element = &raw const event.element;
        // SAFETY: the kind says what the union holds, and a queue pair lives until its event is acknowledged.
        let subject = unsafe {
            match event.event_type {
                sys::EVENT_QP_FATAL..=sys::EVENT_QP_ACCESS_ERR | sys::EVENT_QP_LAST_WQE_REACHED => {
                    (**element.cast::<*const sys::Qp>()).qp_num
                }
                _ => *element.cast::<u32>(),
            }
        };
        // SAFETY: each event is acknowledged once.
        unsafe { (self.api.ibv_ack_async_event)(&raw mut event) };
        Ok(Some(AsyncEvent { kind: event.event_type, subject }))
    }

    /// The library's words for a completion's status.
    pub fn status_text(&self, status: u32) -> String {
        // SAFETY: it returns a static string for every value.
        unsafe { CStr::from_ptr((self.api.ibv_wc_status_str)(status)) }.to_string_lossy().into_owned()
    }
}

/// Readable when [`Device::next_event`] has something.
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.context.raw()).async_fd) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: every object made from this device held it, so all are gone.
            unsafe {
                if let Some(domain) = &self.domain {
                    (self.api.ibv_dealloc_pd)(domain.raw());
                }
                (self.api.ibv_close_device)(self.context.raw());
            }
        }
    }
}
