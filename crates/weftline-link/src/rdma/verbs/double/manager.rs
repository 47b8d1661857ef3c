//! The double's librdmacm: connections on iWARP, and InfiniBand's path records.
//!
//! The first adapter owns the IPv4 loopback address. Soft-RoCE covers the manager's other ways.

use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_void};

use super::super::ib::cm_sys::{self, ConnParam, Event, Id};
use super::{Kind, Mailbox, RECORDED_SERVICE_LEVEL, World, get, gid, set, status, sys, world};

pub const FUNCTIONS: cm_sys::Functions = cm_sys::Functions {
    rdma_create_event_channel: create_channel,
    rdma_destroy_event_channel: destroy_channel,
    rdma_get_cm_event: next_event,
    rdma_ack_cm_event: destroy,
    rdma_event_str: event_text,
    rdma_create_id: create_id,
    rdma_destroy_id: destroy,
    rdma_set_option: set_option,
    rdma_bind_addr: bind,
    rdma_listen: listen,
    rdma_get_src_port: source_port,
    rdma_resolve_addr: resolve_address,
    rdma_resolve_route: resolve_route,
    rdma_init_qp_attr: attributes,
    rdma_connect: connect,
    rdma_accept: accept,
    rdma_establish: establish,
    rdma_get_devices: no_devices,
    rdma_free_devices: free_devices,
};

/// It opens none of its own.
extern "C" fn no_devices(_: *mut c_int) -> *mut *mut c_void {
    std::ptr::null_mut()
}

extern "C" fn free_devices(_: *mut *mut c_void) {
    status(|world| world.require(false, "there was no list to free"));
}

#[derive(Default)]
pub struct Manager {
    channels: HashMap<usize, Mailbox<Event>>,
    /// By port number.
    listeners: HashMap<u16, *mut Id>,
    /// The port number that an identifier is resolved to, and whether its route is.
    targets: HashMap<*mut Id, (u16, bool)>,
    /// For each request: who made it, and on what terms.
    requests: HashMap<*mut Id, (*mut Id, ConnParam)>,
}

impl World {
    fn report(&mut self, id: *mut Id, event: u32, conn: ConnParam) {
        self.manager.channels.get_mut(&get(id).channel.addr()).unwrap().push(Event {
            id,
            event,
            conn,
            ..Default::default()
        });
    }

    fn attach(&self, id: *mut Id, device: usize) {
        let verbs =
            Box::into_raw(Box::new(sys::Context { device: self.devices[device], ..Default::default() }));
        set(id, Id { verbs, port_num: 1, ..get(id) });
    }
}

extern "C" fn destroy<T>(object: *mut T) -> c_int {
    status(|world| world.destroy(object))
}

extern "C" fn create_channel() -> *mut cm_sys::Channel {
    world(|world| {
        let events = Mailbox::new();
        let channel = world.create(cm_sys::Channel { fd: events.descriptor() }, &[]);
        world.manager.channels.insert(channel.addr(), events);
        channel
    })
}

extern "C" fn destroy_channel(channel: *mut cm_sys::Channel) {
    destroy(channel);
}

extern "C" fn next_event(channel: *mut cm_sys::Channel, out: *mut *mut Event) -> c_int {
    status(|world| {
        loop {
            let event = world.manager.channels.get_mut(&channel.addr()).unwrap().pop()?;
            if event.event == cm_sys::CM_EVENT_CONNECT_REQUEST {
                world.parents.insert(event.id.addr(), vec![channel.addr()]);
            }
            // The events of a destroyed identifier go with it.
            if world.parents.contains_key(&event.id.addr()) {
                set(out, world.create(event, &[event.id.addr()]));
                return Ok(());
            }
        }
    })
}

extern "C" fn event_text(_: u32) -> *const c_char {
    c"an event".as_ptr()
}

extern "C" fn create_id(channel: *mut cm_sys::Channel, out: *mut *mut Id, context: usize, ps: u32) -> c_int {
    set(
        out,
        world(|world| world.create(Id { channel, context, ps, ..Default::default() }, &[channel.addr()])),
    );
    0
}

extern "C" fn set_option(_: *mut Id, level: c_int, name: c_int, _: *mut c_void, len: usize) -> c_int {
    status(|world| {
        world.require((level, name, len) == (cm_sys::OPTION_ID, cm_sys::OPTION_ID_TOS, 1), "bad option")
    })
}

extern "C" fn bind(id: *mut Id, address: *const c_void) -> c_int {
    let address = get(address.cast::<libc::sockaddr_in>());
    status(|world| {
        if (address.sin_family.into(), u32::from_be(address.sin_addr.s_addr))
            != (libc::AF_INET, libc::INADDR_LOOPBACK)
        {
            return Err(libc::ENODEV);
        }
        world.attach(id, 0);
        Ok(())
    })
}

extern "C" fn listen(id: *mut Id, _: c_int) -> c_int {
    status(|world| {
        let port = world.number() as u16;
        world.manager.listeners.insert(port, id);
        world.require(!get(id).verbs.is_null(), "listening before binding")
    })
}

extern "C" fn source_port(id: *mut Id) -> u16 {
    world(|world| world.manager.listeners.iter().find(|(_, listener)| **listener == id).unwrap().0.to_be())
}

extern "C" fn resolve_address(id: *mut Id, from: *const c_void, to: *const c_void, _: c_int) -> c_int {
    status(|world| {
        let mut port = 0;
        if get(id).ps == cm_sys::PS_IB {
            let [from, to] = [from, to].map(|address| get(address.cast::<cm_sys::IbAddress>()));
            let is_known = |address: cm_sys::IbAddress| {
                c_int::from(address.sib_family) == libc::AF_IB
                    && world.adapters.iter().any(|it| it.partitions.contains(&u16::from_be(address.sib_pkey)))
                    && (0..world.adapters.len())
                        .any(|device| gid(Kind::InfiniBand, device) == address.sib_addr)
            };
            world.require(is_known(from) && is_known(to), "bad InfiniBand address")?;
        } else {
            port = u16::from_be(get(to.cast::<libc::sockaddr_in>()).sin_port);
            world.attach(id, 0);
        }
        world.manager.targets.insert(id, (port, false));
        world.report(id, cm_sys::CM_EVENT_ADDR_RESOLVED, ConnParam::default());
        Ok(())
    })
}

extern "C" fn resolve_route(id: *mut Id, _: c_int) -> c_int {
    status(|world| {
        world.require(world.manager.targets.contains_key(&id), "a route before an address")?;
        world.manager.targets.get_mut(&id).unwrap().1 = true;
        let record = cm_sys::PathRecord { sl: RECORDED_SERVICE_LEVEL, ..Default::default() };
        set(id, Id { path_rec: Box::into_raw(Box::new(record)), num_paths: 1, ..get(id) });
        world.report(id, cm_sys::CM_EVENT_ROUTE_RESOLVED, ConnParam::default());
        Ok(())
    })
}

/// As Linux's `iw_cm_init_qp_attr`, which leaves the last step to the adapter.
extern "C" fn attributes(_: *mut Id, change: *mut sys::QpAttr, mask: *mut c_int) -> c_int {
    let qp_access_flags = sys::ACCESS_REMOTE_READ | sys::ACCESS_REMOTE_WRITE;
    set(change, sys::QpAttr { qp_access_flags, port_num: 1, ..get(change) });
    set(
        mask,
        sys::QP_PORT
            | if get(change).qp_state == sys::QPS_RTS { 0 } else { sys::QP_STATE | sys::QP_ACCESS_FLAGS },
    );
    0
}

extern "C" fn connect(id: *mut Id, terms: *mut ConnParam) -> c_int {
    status(|world| {
        let (port, has_route) = world.manager.targets[&id];
        world.require(has_route, "connecting before the route is resolved")?;
        let (terms, listener) = (get(terms), world.manager.listeners[&port]);
        let data =
            (0..terms.private_data_len.into()).map(|place| get(terms.private_data.wrapping_add(place)));
        let request = Box::into_raw(Box::new(get(listener)));
        world.manager.requests.insert(request, (id, terms));
        let private_data = data.collect::<Vec<_>>().leak().as_ptr();
        world.report(request, cm_sys::CM_EVENT_CONNECT_REQUEST, ConnParam { private_data, ..terms });
        Ok(())
    })
}

extern "C" fn accept(id: *mut Id, terms: *mut ConnParam) -> c_int {
    status(|world| {
        let (dialler, theirs) = world.manager.requests[&id];
        for (id, own, other, accepted) in
            [(dialler, theirs, get(terms), false), (id, get(terms), theirs, true)]
        {
            let pair = world.pairs.get_mut(&own.qp_num).ok_or(libc::ECONNRESET)?;
            let was_prepared = matches!(pair.attributes.qp_state, sys::QPS_INIT | sys::QPS_RTR);
            (pair.attributes.qp_state, pair.attributes.dest_qp_num, pair.must_listen) =
                (sys::QPS_RTS, other.qp_num, accepted);
            (pair.attributes.max_rd_atomic, pair.attributes.max_dest_rd_atomic) =
                (own.initiator_depth, own.responder_resources);
            world.require(was_prepared, "connecting a pair that is not idle")?;
            world.report(id, cm_sys::CM_EVENT_ESTABLISHED, ConnParam::default());
        }
        Ok(())
    })
}

extern "C" fn establish(_: *mut Id) -> c_int {
    status(|world| world.require(false, "iWARP has no third step"))
}
