//! Memory regions. One that peers may use is registered, under one key, with each endpoint of its domain.

use weftline::raw::{Bytes, Registration};

use crate::abi::*;
use crate::boundary::*;
use crate::endpoint::Active;
use crate::port::explain;

pub struct Region {
    pub bytes: Bytes,
    pub registration: Registration,
}

impl Region {
    pub fn open_on(&self, endpoint: &mut Active) -> Result<()> {
        if let Some(endpoint) = endpoint.reliable()
            && endpoint.info.caps & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0
        {
            let mut registration = self.registration;
            registration.is_counted = endpoint.counts_accesses();
            // SAFETY: the program keeps the memory until it closes the region, which revokes it.
            unsafe { endpoint.port.inner.raw().register(self.bytes, registration) }.map_err(explain)?;
        }
        Ok(())
    }
}
