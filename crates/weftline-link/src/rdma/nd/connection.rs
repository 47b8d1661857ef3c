//! What a rail keeps for its connections.

use std::io;
use std::sync::Arc;

use hashbrown::HashMap;

use super::connector::Listener;
use super::{CompletionQueue, Device, SharedQueue};
use crate::rdma::Settings;

/// What the connections of a rail share: a listener for each local address in use.
pub struct Connections(pub HashMap<[u8; 16], Listener>);

impl Connections {
    pub fn new(_: &Arc<Device>, _: &Settings) -> io::Result<Self> {
        Ok(Self(HashMap::new()))
    }

    pub fn shared_queue(&self, completions: &CompletionQueue, entries: u32) -> io::Result<Arc<SharedQueue>> {
        SharedQueue::new(completions, entries)
    }
}
