//! The kinds of memory that buffers can be in. A kind is a [`Memory`] and a line in [`Kind`].

mod host;

use std::rc::Rc;

use anyhow::Result;
pub(super) use host::Heap;
use serde::{Deserialize, Serialize};
use weftline::Endpoint;

use super::buffer::{Buffer, Memory};

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Ordinary heap memory
    #[default]
    Heap,
    /// Memory that the endpoint allocates, which a peer on this host maps
    Endpoint,
}

impl Kind {
    pub fn allocate(self, endpoint: &mut Endpoint, len: usize) -> Result<Buffer> {
        let memory: Rc<dyn Memory> = match self {
            Self::Heap => Rc::new(Heap::new(len)?),
            Self::Endpoint => Rc::new(endpoint.allocate(len, weftline::Rights::ALL)?),
        };
        // SAFETY: each kind allocated `len` bytes.
        Ok(unsafe { Buffer::new(memory, len) })
    }
}
