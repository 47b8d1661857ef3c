//! The kinds of memory that buffers can be in. A kind is a [`Memory`] and a line in [`Kind`].

mod device;
mod host;

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
pub(super) use host::Heap;
use serde::{Deserialize, Serialize};
use weftline::Endpoint;
use weftline::device::Vendor;

use super::buffer::{Buffer, Memory};

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Ordinary heap memory
    #[default]
    Heap,
    /// Memory that the endpoint allocates, which a peer on this host maps
    Endpoint,
    /// Memory of the first NVIDIA GPU
    Cuda,
    /// Memory of the first AMD GPU
    Hip,
}

impl Kind {
    pub fn vendor(self) -> Option<Vendor> {
        match self {
            Self::Cuda => Some(Vendor::Cuda),
            Self::Hip => Some(Vendor::Hip),
            Self::Heap | Self::Endpoint => None,
        }
    }

    pub fn allocate(self, endpoint: &mut Endpoint, len: usize) -> Result<Buffer> {
        let memory: Rc<dyn Memory> = match self {
            Self::Heap => Rc::new(Heap::new(len)?),
            Self::Endpoint => Rc::new(endpoint.allocate(len, weftline::Rights::ALL)?),
            Self::Cuda => Rc::new(RefCell::new(endpoint.gpu(Vendor::Cuda, 0)?.allocate(len)?)),
            Self::Hip => Rc::new(RefCell::new(endpoint.gpu(Vendor::Hip, 0)?.allocate(len)?)),
        };
        // SAFETY: each kind allocated `len` bytes.
        Ok(unsafe { Buffer::new(memory, len) })
    }
}
