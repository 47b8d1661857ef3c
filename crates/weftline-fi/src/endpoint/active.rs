//! An endpoint of any type, as the other objects of its domain see it.

use weftline_sys::descriptor::AsFd;

use super::bindings::Bindings;
use super::{Datagrams, Endpoint};
use crate::abi::FI_EP_MSG;
use crate::bound::Bound;
use crate::boundary::Result;
use crate::cq::Reader;
use crate::name::Name;
use crate::wait::Waiter;

// Boxing the larger would put one more load on every transfer.
#[allow(clippy::large_enum_variant)]
pub enum Active {
    Reliable(Endpoint),
    Datagram(Datagrams),
}

impl Active {
    #[inline(always)]
    pub fn reliable(&mut self) -> Option<&mut Endpoint> {
        if let Self::Reliable(endpoint) = self { Some(endpoint) } else { None }
    }

    pub fn is_connected(&mut self) -> bool {
        self.reliable().is_some_and(|endpoint| endpoint.info.endpoint.r#type == FI_EP_MSG)
    }

    pub fn own(&mut self) -> &mut Bindings {
        match self {
            Self::Reliable(endpoint) => &mut endpoint.own,
            Self::Datagram(endpoint) => &mut endpoint.own,
        }
    }

    pub fn name(&self) -> Name {
        match self {
            Self::Reliable(endpoint) => endpoint.port.name,
            Self::Datagram(endpoint) => endpoint.name,
        }
    }

    /// Makes progress, and delivers what has completed.
    #[inline(always)]
    pub fn progress(&mut self, bound: &mut Bound, reader: &mut Reader) {
        match self {
            Self::Reliable(endpoint) => endpoint.progress(bound, reader),
            Self::Datagram(endpoint) => endpoint.progress(bound, reader),
        }
    }

    /// Prepares to sleep, and says whether nothing has happened that a waiter has yet to see.
    pub fn arm(&mut self, bound: &mut Bound) -> bool {
        match self {
            Self::Reliable(endpoint) => endpoint.arm(bound),
            Self::Datagram(endpoint) => {
                endpoint.arm(bound);
                true
            }
        }
    }

    pub fn be_watched_by(&mut self, waiter: Option<&Waiter>) -> Result<()> {
        let Some(waiter) = waiter else { return Ok(()) };
        let descriptor = match (self.own().descriptor.take(), &mut *self) {
            (Some(descriptor), _) => descriptor,
            (None, Self::Reliable(endpoint)) => endpoint.port.descriptor()?,
            (None, Self::Datagram(endpoint)) => endpoint.descriptor()?,
        };
        waiter.watch((*self.own().descriptor.insert(descriptor)).as_fd())
    }
}
