//! Connects a path's queue pair. The side that was dialled listens, and tells the other where and with what password.

use std::io;

use hashbrown::hash_map::Entry;

use crate::rdma::nd::QueuePair;
use crate::rdma::nd::connector::{Caller, Connector, Listener, Reads};
use crate::rdma::path::Path;
use crate::rdma::rail::Rail;
use crate::rdma::setup::out_of_turn;
use crate::rdma::sizes::MOST_INLINE_BYTES;
use crate::rdma::wire::Terms;
use crate::rdma::{Rdma, Source};

impl Rail {
    /// The provider lowers these to what the peer's adapter can do.
    fn reads(&self) -> Reads {
        Reads { served: self.sizes.reads_served.into(), issued: self.sizes.reads_issued.into() }
    }
}

impl Rdma {
    /// Makes what the peer must know of before the two can connect, and writes it into our terms.
    pub fn prepare_connection(&mut self, slot: usize, index: usize, own: &mut Terms) -> io::Result<()> {
        let (path, rail) = (&self.paths[slot], &mut self.rails[index]);
        if !path.dialled {
            let listener = match rail.connections.0.entry(path.route.own.address) {
                Entry::Occupied(listener) => listener.into_mut(),
                Entry::Vacant(place) => {
                    let report_to = (&self.poller, Source::Device.token(index));
                    place.insert(Listener::new(&rail.port.device, report_to, path.route.own.ip())?)
                }
            };
            own.listener = listener.port.into();
        }
        let sizes = rail.pair_sizes(rail.port.device.info.max_inline_bytes.min(MOST_INLINE_BYTES));
        let pair = QueuePair::new(&rail.completions, rail.receiver.shared.as_ref(), sizes)?;
        self.attach(slot, index, pair);
        Ok(())
    }

    /// The dialler starts to connect, once it has the other's terms.
    pub fn advance_connection(&mut self, slot: usize) -> io::Result<()> {
        let path = &mut self.paths[slot];
        if !path.dialled || std::mem::replace(&mut path.setup()?.begun, true) {
            return Ok(());
        }
        let (rail, sender) = path.rail.zip(path.sender).ok_or_else(out_of_turn)?;
        let rail = &mut self.rails[rail];
        let ends = (path.route.own.ip(), (path.route.yours.ip(), path.peer.listener.get()).into());
        let (reads, report_to) = (rail.reads(), (&self.poller, Source::Manager.token(slot)));
        let pair = &mut rail.transmitter.senders[sender].pair;
        pair.connector = Some(Connector::dial(
            &rail.port.device,
            report_to,
            (&pair.pair, reads),
            ends,
            path.peer.password,
        )?);
        Ok(())
    }

    /// There is none.
    pub fn take_connection_message(&mut self, _slot: usize, _kind: u8, _body: &[u8]) -> io::Result<()> {
        Err(out_of_turn())
    }

    pub fn take_connection_events(&mut self, slot: usize) {
        let Some(lane) = self.lane(slot) else { return };
        let Some(connector) = &mut lane.rail.transmitter.senders[lane.sender].pair.connector else { return };
        let outcome = match connector.advance() {
            Ok(true) => {
                lane.path.setup().map(|setup| setup.connected = true).and_then(|()| self.advance(slot))
            }
            outcome => outcome.map(drop),
        };
        self.check(slot, outcome);
    }

    /// These are the requests that have come to the listeners of a rail.
    pub fn take_device_events(&mut self, index: usize) {
        while let Some(rail) = self.rails.get_mut(index) {
            match rail.connections.0.values_mut().find_map(|listener| listener.next_caller().transpose()) {
                Some(Ok(caller)) => self.take_caller(index, caller),
                Some(Err(error)) => self.lose_rail(index, &error.to_string()),
                None => return,
            }
        }
    }

    /// Gives a request to the path whose password it holds.
    fn take_caller(&mut self, index: usize, caller: Caller) {
        let password = caller.password();
        let waits = |path: &Path| {
            let is_called =
                path.setup.as_ref().is_some_and(|setup| !setup.begun && Some(setup.own.password) == password);
            is_called && !path.dialled && path.rail == Some(index)
        };
        let found = self.paths.iter_mut().find(|(_, path)| waits(path));
        let Some((slot, Path { setup: Some(setup), sender: Some(sender), .. })) = found else {
            return caller.reject();
        };
        setup.begun = true;
        let rail = &mut self.rails[index];
        let (reads, report_to) = (rail.reads(), (&self.poller, Source::Manager.token(slot)));
        let pair = &mut rail.transmitter.senders[*sender].pair;
        let outcome =
            caller.accept(report_to, (&pair.pair, reads)).map(|connector| pair.connector = Some(connector));
        self.check(slot, outcome);
    }
}
