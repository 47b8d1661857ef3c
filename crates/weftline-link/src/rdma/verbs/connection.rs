//! Connects a path's queue pairs, by the method of its route: see `pairs`, `xrc` and `rdmacm`.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use hashbrown::HashMap;
use zerocopy::little_endian::U32;

use super::ib::{CmId, CompletionQueue, Device, QueuePair, SharedQueue, XrcDomain, sys};
use super::pairs::Way;
use crate::rdma::Rdma;
use crate::rdma::rail::Rail;
use crate::rdma::settings::{ServiceLevel, Settings, VerbsConnect};
use crate::rdma::setup::{out_of_turn, parse};
use crate::rdma::sizes::MOST_INLINE_BYTES;
use crate::rdma::wire::{PairEnd, Terms, fabric, message, method};

/// No call says how much a device can send inline, so each is tried.
const INLINE_SIZES: [u32; 5] = [MOST_INLINE_BYTES, 128, 96, 48, 0];

/// What a path has beside its sender.
#[derive(Default)]
pub struct Connection {
    pub cm_id: Option<CmId>,
    pub xrc_receiver: Option<QueuePair>,
    /// Missing while the subnet is asked.
    pub service_level: Option<u8>,
    /// Under XRC: the peer's offer, until we answer it, and whether it has answered ours.
    pub offer: Option<PairEnd>,
    pub answered: bool,
}

impl Connection {
    pub fn stop_receiving(&mut self, has_regions: bool) {
        // Other processes may hold an XRC pair too, and only halting it keeps the peer from our regions.
        if let Some(receiver) = self.xrc_receiver.take().filter(|_| has_regions) {
            receiver.halt();
        }
    }
}

/// What the connections of a rail share.
pub struct Connections {
    /// Under XRC, with its name on this host.
    domain: Option<(Arc<XrcDomain>, u64)>,
    /// Under rdmacm, one for each local address in use, with its port number.
    pub listeners: HashMap<[u8; 16], (CmId, u16)>,
    /// What the subnet said about the paths to these GIDs.
    pub service_levels: HashMap<[u8; 16], u8>,
    inline_sizes: &'static [u32],
}

/// Opens this user's XRC domain on a device. Also returns a number that all who share it agree on.
fn xrc_domain(device: &Arc<Device>) -> io::Result<(Arc<XrcDomain>, u64)> {
    // Whoever can open the file can send to our receive queues.
    let (file, identity) = weftline_sys::file::open_private_temporary("weftline-xrc")?;
    Ok((XrcDomain::open(device, file.as_fd())?, identity))
}

impl Connections {
    pub fn new(device: &Arc<Device>, settings: &Settings) -> io::Result<Self> {
        let domain = (settings.connect == VerbsConnect::Xrc).then(|| xrc_domain(device)).transpose()?;
        Ok(Self {
            domain,
            listeners: HashMap::new(),
            service_levels: HashMap::new(),
            inline_sizes: &INLINE_SIZES,
        })
    }

    pub fn shared_queue(
        &self,
        completions: &Arc<CompletionQueue>,
        entries: u32,
    ) -> io::Result<Arc<SharedQueue>> {
        SharedQueue::new(completions, entries, self.domain.as_ref().map(|(domain, _)| domain))
    }
}

impl Rail {
    /// Creates a queue pair that sends, of the type `kind`.
    pub fn create_pair(&mut self, kind: u32) -> io::Result<QueuePair> {
        let (shared, sizes) = (self.receiver.shared.as_ref(), self.connections.inline_sizes);
        let mut outcome = Err(io::ErrorKind::Unsupported.into());
        for (place, &inline_bytes) in sizes.iter().enumerate() {
            outcome = QueuePair::new(kind, &self.completions, shared, self.pair_sizes(inline_bytes));
            if outcome.is_ok() {
                self.connections.inline_sizes = &sizes[place..];
                break;
            }
        }
        outcome
    }
}

impl Rdma {
    /// Makes what the peer must know of before the two can connect, and writes it into our terms.
    pub fn prepare_connection(&mut self, slot: usize, index: usize, own: &mut Terms) -> io::Result<()> {
        let (address, rail) = (self.paths[slot].route.own, &mut self.rails[index]);
        own.queue = rail.receiver.shared.as_ref().map_or(0, |shared| shared.number).into();
        own.domain = rail.connections.domain.as_ref().map_or(0, |(_, name)| *name).into();
        if address.method != method::XRC {
            let pair = rail.create_pair(sys::QPT_RC)?;
            own.pair.number = pair.number.into();
            self.attach(slot, index, pair);
        }
        if address.method == method::RDMACM && !self.paths[slot].dialled {
            own.listener = self.listener(index, &address)?.into();
        }
        self.paths[slot].connection.service_level = match self.settings.service_level {
            ServiceLevel::Fixed(level) => Some(level),
            ServiceLevel::PathRecord
                if address.fabric == fabric::INFINIBAND && address.method != method::RDMACM =>
            {
                self.ask_for_service_level(slot, index)?
            }
            _ => Some(0),
        };
        Ok(())
    }

    /// Takes the steps that have become possible, once both sides have the other's terms.
    pub fn advance_connection(&mut self, slot: usize) -> io::Result<()> {
        let path = &mut self.paths[slot];
        let is_connected = path.setup()?.connected;
        match path.route.own.method {
            _ if path.connection.service_level.is_none() => {}
            method::XRC => self.advance_xrc(slot)?,
            method::RDMACM => self.advance_rdmacm(slot)?,
            _ if is_connected => {}
            _ => {
                let (rail, sender) = path.rail.zip(path.sender).ok_or_else(out_of_turn)?;
                let (own, rail) = (path.setup()?.own.pair, &self.rails[rail]);
                let way = Way::of(path, rail, &self.settings)?;
                way.connect(&rail.transmitter.senders[sender].pair, sys::QPT_RC, own, path.peer.pair)?;
                path.setup()?.connected = true;
            }
        }
        Ok(())
    }

    pub fn take_connection_message(&mut self, slot: usize, kind: u8, body: &[u8]) -> io::Result<()> {
        let path = &mut self.paths[slot];
        match (path.route.own.method, kind) {
            (method::XRC, message::OFFER) => path.connection.offer = Some(parse(body)?),
            (method::XRC, message::ANSWER) => self.take_xrc_answer(slot, parse::<U32>(body)?.get())?,
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }
}
