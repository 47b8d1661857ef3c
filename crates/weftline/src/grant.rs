//! Grants: keys to some regions that can be taken back while the regions stay open.

use std::sync::Arc;

use weftline_link::Rights;
use weftline_trace::Op;
use zerocopy::IntoBytes;

use crate::error::{Error, Result};
use crate::remote::Key;
use crate::worker::{Caller, Core, Worker};

/// New keys to some of an endpoint's regions, for one request. Dropping it revokes it.
///
/// Once that has returned, no byte is written through its keys on any link, and its notifications that have not been
/// taken are gone. Closing one of the regions revokes the key to that.
#[must_use = "dropping it revokes it"]
pub struct Grant {
    keys: Vec<Key>,
    endpoint: Arc<Worker>,
}

impl Grant {
    pub(crate) fn new(
        endpoint: &Arc<Worker>,
        caller: Caller<'_>,
        regions: &[Key],
        rights: Rights,
    ) -> Result<Self> {
        if regions.is_empty() {
            return Err(Error::Invalid("a grant needs a region".into()));
        }
        let mut pairs = vec![[0u64; 2]; regions.len()];
        Key::randomise(pairs.as_mut_bytes())?;
        for (pair, region) in pairs.iter_mut().zip(regions) {
            pair[0] = region.to_bits();
        }
        caller.lock_open()?.state().core.engine.grant(&pairs, rights)?;
        Ok(Self {
            keys: pairs.iter().map(|pair| Key::from_bits(pair[1])).collect(),
            endpoint: endpoint.clone(),
        })
    }

    /// What a peer needs: one key for each region, in their order.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// Revokes it now. Doing so again changes nothing.
    pub fn revoke(&self) {
        let _call = self.endpoint.enter_call(Op::Revoke, [0; 2]);
        if let Some(mut guard) = self.endpoint.visit() {
            let Core { engine, links, .. } = &mut *guard;
            engine.revoke(links, self.keys.iter().map(|key| key.to_bits()));
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.revoke();
    }
}

impl std::fmt::Debug for Grant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grant").field("regions", &self.keys.len()).finish_non_exhaustive()
    }
}
