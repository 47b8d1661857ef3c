//! What the link does on verbs, and does without on NetworkDirect.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use weftline_mem::device::Block;

use super::{Device, Port, Registration};
use crate::GpuLink;
use crate::rdma::wire::PortAddress;
use crate::rdma::{Rdma, Work};

/// A memory window is shut by a request on the path's own queue pair, which its peer could hold up. So each exposure
/// has a registration of its own.
pub enum Binder {}
pub enum Window {}

impl Binder {
    pub fn new(_: &Port, _: &PortAddress) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn works(&self) -> bool {
        match *self {}
    }

    pub unsafe fn open(&mut self, _: u64, _: Arc<Registration>, _: Range<usize>) -> Option<Window> {
        match *self {}
    }

    pub fn shut(&mut self, _: u64, _: Window) {}

    pub fn forget(&mut self, _: u64) {}
}

impl Window {
    pub fn remote_key(&self) -> u32 {
        match *self {}
    }
}

/// The interface cannot register a GPU's memory, which is therefore staged.
#[derive(Default)]
pub struct GpuPins;

impl GpuPins {
    pub fn cached(&mut self, _: &Arc<Device>, _: &Block, _: u32, _: &mut Work) -> Option<Arc<Registration>> {
        None
    }

    pub fn sweep(&mut self) {}
}

pub unsafe fn register_gpu_memory(_: &Arc<Device>, _: &Block, _: u32, _: &mut Work) -> Option<Registration> {
    None
}

impl Rdma {
    pub fn as_gpu_link(&mut self) -> Option<&mut dyn GpuLink> {
        None
    }
}

/// A path has nothing beside its queue pair, which owns its connector.
#[derive(Default)]
pub struct Connection;

impl Connection {
    pub fn stop_receiving(&mut self, _has_regions: bool) {}
}
