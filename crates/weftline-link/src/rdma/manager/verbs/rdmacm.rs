//! What goes through the kernel's connection manager: connections by rdmacm, and path records.

use std::io;
use std::sync::Arc;

use crate::Interest;
use crate::rdma::path::slot_of;
use crate::rdma::settings::ServiceLevel;
use crate::rdma::setup::out_of_turn;
use crate::rdma::verbs::ib::{CmChannel, CmEvent, CmId, cm_sys, sys};
use crate::rdma::verbs::pairs::{NOT_READY_RETRIES, RETRIES, Way};
use crate::rdma::wire::{PortAddress, method};
use crate::rdma::{Rdma, Source};

/// Marks the label of a listener, whose other bits are its rail. A path's label is its token.
const LISTENER: u64 = 1 << 31;

fn label(token: u32) -> u64 {
    u64::from(token) & !LISTENER
}

impl Rdma {
    fn cm_channel(&mut self) -> io::Result<Arc<CmChannel>> {
        let channel = match self.system.cm_channel.take() {
            Some(channel) => channel,
            None => self.poller.watch(
                self.system.libraries.cm_channel()?,
                Source::Manager.token(0),
                Interest::Read,
            )?,
        };
        Ok(Arc::clone(self.system.cm_channel.insert(channel)))
    }

    /// The port number at which a rail listens on `port_address`.
    pub fn listener(&mut self, rail: usize, port_address: &PortAddress) -> io::Result<u16> {
        if let Some((_, port)) = self.rails[rail].connections.listeners.get(&port_address.address) {
            return Ok(*port);
        }
        let id = CmId::bound(&self.cm_channel()?, LISTENER | rail as u64, (port_address.ip(), 0).into())?;
        let port = id.listen()?;
        self.rails[rail].connections.listeners.insert(port_address.address, (id, port));
        Ok(port)
    }

    /// The service level to a path's peer if it is known. If not, asks the subnet.
    pub fn ask_for_service_level(&mut self, slot: usize, rail: usize) -> io::Result<Option<u8>> {
        let route = self.paths[slot].route;
        let known = self.rails[rail].connections.service_levels.get(&route.yours.address).copied();
        if known.is_none() {
            let (channel, partition) = (self.cm_channel()?, route.own.partition.get());
            let (path, ends) = (
                &mut self.paths[slot],
                [route.own, route.yours].map(|port_address| sys::Gid(port_address.address)),
            );
            path.connection.cm_id = Some(CmId::towards_gid(&channel, label(path.token), ends, partition)?);
        }
        Ok(known)
    }

    /// The dialler starts to find its way. The other side accepts, once the request has come.
    pub fn advance_rdmacm(&mut self, slot: usize) -> io::Result<()> {
        let (channel, path) = (self.cm_channel()?, &mut self.paths[slot]);
        if (!path.dialled && path.connection.cm_id.is_none())
            || std::mem::replace(&mut path.setup()?.begun, true)
        {
            return Ok(());
        }
        if path.dialled {
            let (from, to) = ((path.route.own.ip(), 0), (path.route.yours.ip(), path.peer.listener.get()));
            path.connection.cm_id = Some(CmId::towards(&channel, label(path.token), from.into(), to.into())?);
            return Ok(());
        }
        let terms = self.move_pair(slot, &[sys::QPS_INIT, sys::QPS_RTR, sys::QPS_RTS])?;
        self.paths[slot].connection.cm_id.as_ref().ok_or_else(out_of_turn)?.accept(terms)
    }

    /// One channel serves all the paths.
    pub fn take_connection_events(&mut self, _slot: usize) {
        while let Some(event) = self.system.cm_channel.as_ref().and_then(|channel| channel.next_event()) {
            let slot = slot_of(event.label as u32);
            if let Some((id, password)) = event.request {
                self.take_request(id, password);
            } else if event.label & LISTENER != 0 {
                if let (cm_sys::CM_EVENT_DEVICE_REMOVAL, Some(rail)) = (event.kind, self.rails.get(slot)) {
                    self.lose_device(&Arc::clone(&rail.port.device), "the device was removed");
                }
            } else if self
                .paths
                .get(slot)
                .is_some_and(|path| label(path.token) == event.label && path.connection.cm_id.is_some())
            {
                let outcome = self.take_cm_event(slot, &event).and_then(|()| self.advance(slot));
                self.check(slot, outcome);
            }
        }
    }

    /// Gives a request to the path whose password it holds. Dropping any other refuses it.
    fn take_request(&mut self, mut id: CmId, password: Option<[u8; 8]>) {
        let waiting = self.paths.iter_mut().find(|(_, path)| {
            let knows_password =
                path.setup.as_ref().is_some_and(|setup| Some(setup.own.password) == password);
            knows_password
                && path.route.own.method == method::RDMACM
                && !path.dialled
                && path.connection.cm_id.is_none()
        });
        let Some((slot, path)) = waiting else { return };
        id.relabel(label(path.token));
        path.connection.cm_id = Some(id);
        let outcome = self.advance(slot);
        self.check(slot, outcome);
    }

    fn take_cm_event(&mut self, slot: usize, event: &CmEvent) -> io::Result<()> {
        let path = &mut self.paths[slot];
        let (id, rail) = path.connection.cm_id.as_ref().zip(path.rail).ok_or_else(out_of_turn)?;
        match event.kind {
            cm_sys::CM_EVENT_ADDR_RESOLVED => id.resolve_route(self.settings.traffic_class)?,
            cm_sys::CM_EVENT_ROUTE_RESOLVED if path.route.own.method != method::RDMACM => {
                let level = id
                    .service_level()
                    .ok_or_else(|| io::Error::other("the subnet has no record of the path"))?;
                self.rails[rail].connections.service_levels.insert(path.route.yours.address, level);
                (path.connection.cm_id, path.connection.service_level) = (None, Some(level));
            }
            cm_sys::CM_EVENT_ROUTE_RESOLVED => {
                let terms = self.move_pair(slot, &[sys::QPS_INIT])?;
                let path = &self.paths[slot];
                path.connection.cm_id.as_ref().ok_or_else(out_of_turn)?.connect(terms, path.peer.password)?;
            }
            // iWARP skips this one, and moves the pair itself.
            cm_sys::CM_EVENT_CONNECT_RESPONSE => {
                self.move_pair(slot, &[sys::QPS_INIT, sys::QPS_RTR, sys::QPS_RTS])?;
                let path = &mut self.paths[slot];
                path.connection.cm_id.as_ref().ok_or_else(out_of_turn)?.establish()?;
                path.setup()?.connected = true;
            }
            cm_sys::CM_EVENT_ESTABLISHED => path.setup()?.connected = true,
            cm_sys::CM_EVENT_ADDR_CHANGE | cm_sys::CM_EVENT_TIMEWAIT_EXIT => {}
            cm_sys::CM_EVENT_DEVICE_REMOVAL => {
                self.lose_device(&Arc::clone(&self.rails[rail].port.device), "the device was removed");
            }
            _ if path.setup.is_none() => {
                return Err(io::Error::other(format!("the peer closed the path: {}", event.text)));
            }
            _ => {
                let guess = "there may be no route between these addresses, or no subnet manager";
                return Err(io::Error::other(format!("rdmacm reports {}; {guess}", event.text)));
            }
        }
        Ok(())
    }

    /// Moves a path's pair through `states`, with the manager's attributes. Returns the terms to connect on.
    fn move_pair(&mut self, slot: usize, states: &[u32]) -> io::Result<cm_sys::ConnParam> {
        let path = &mut self.paths[slot];
        let (rail, sender) = path.rail.zip(path.sender).ok_or_else(out_of_turn)?;
        let rail = &self.rails[rail];
        let (Way(ours), pair) =
            (Way::of(path, rail, &self.settings)?, &rail.transmitter.senders[sender].pair);
        let id = path.connection.cm_id.as_ref().ok_or_else(out_of_turn)?;
        if let Some((device, number)) = id.port()
            && format!("{device}:{number}") != rail.port.name()
        {
            return Err(io::Error::other(format!(
                "the routing table leads through {device}:{number} instead"
            )));
        }
        for &state in states {
            let (mut change, mask) = id.attributes(state)?;
            if let ServiceLevel::Fixed(level) = self.settings.service_level {
                change.ah_attr.sl = level;
            }
            (change.path_mtu, change.timeout) = (change.path_mtu.min(ours.path_mtu), ours.timeout);
            (change.max_rd_atomic, change.max_dest_rd_atomic) = (ours.max_rd_atomic, ours.max_dest_rd_atomic);
            // Bits above these are the kernel's own, and some kernels let them slip.
            pair.modify(change, mask & (2 * sys::QP_DEST_QPN - 1))?;
        }
        Ok(cm_sys::ConnParam {
            responder_resources: ours.max_dest_rd_atomic,
            initiator_depth: ours.max_rd_atomic,
            retry_count: RETRIES,
            rnr_retry_count: NOT_READY_RETRIES,
            srq: rail.receiver.shared.is_some().into(),
            qp_num: pair.number,
            ..Default::default()
        })
    }
}
