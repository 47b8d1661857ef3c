//! Short cuts for short messages, which spare a blocking caller the making of an operation.
//!
//! Each either does all that the usual call would, or nothing. A traced run takes the usual way.

use weftline_link::Glance;
use weftline_trace::is_on;

use super::SharedEndpoint;
use super::pending::check_space;
use crate::runtime::Core;
use crate::{Envelope, Filter, Header, Peer};

#[doc(hidden)]
impl SharedEndpoint {
    /// Sends a message if that completes it at once. Returns whether it did.
    #[inline]
    pub fn send_short(&self, to: Peer, header: Header, bytes: &[u8]) -> bool {
        let mut state = self.lock();
        let sent = !(is_on() || state.closed)
            && check_space(header.space).is_ok()
            && state.endpoint.send_short_if(false, to, header, bytes.into());
        if sent {
            state.settle();
        }
        sent
    }

    /// Receives a message straight from shared memory, if it comes next and within a moment.
    #[inline]
    pub fn recv_short(&self, filter: Filter, room: &mut [u8]) -> Option<Envelope> {
        let mut state = self.lock();
        if is_on() || state.closed || check_space(filter.space).is_err() || !state.may_glance() {
            return None;
        }
        let (spins, wanted) = (state.spins(), (filter.space, filter.pattern()));
        let Core { engine, links, .. } = &mut *state.endpoint.runtime.enter();
        if !(engine.is_calm() && engine.is_vacant(filter.space)) {
            return None;
        }
        let room = room.into();
        let found = links.glance(
            #[inline(always)]
            |path, reader| engine.take_for_caller(path, reader, wanted, room, spins, false),
        );
        if let Glance::Taken(envelope) = found { Some(envelope) } else { None }
    }
}
