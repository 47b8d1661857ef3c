//! What a path and a rail keep for their connections.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use hashbrown::HashMap;

use super::ib::{CmId, CompletionQueue, Device, QueuePair, SharedQueue, XrcDomain};
use crate::rdma::settings::{Settings, VerbsConnect};
use crate::rdma::sizes::MOST_INLINE_BYTES;
use crate::rdma::wire::PairEnd;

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
    pub domain: Option<(Arc<XrcDomain>, u64)>,
    /// Under rdmacm, one for each local address in use, with its port number.
    pub listeners: HashMap<[u8; 16], (CmId, u16)>,
    /// What the subnet said about the paths to these GIDs.
    pub service_levels: HashMap<[u8; 16], u8>,
    pub inline_sizes: &'static [u32],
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
