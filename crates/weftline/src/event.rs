//! What an endpoint tells its caller of its peers.

use weftline_proto::{Engine, Peer, PeerEvent};

/// Something that happened to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Its channel has ended, and its pending operations have failed.
    #[non_exhaustive]
    Gone {
        /// Which peer.
        peer: Peer,
        /// One side closed it on purpose.
        orderly: bool,
        /// It had answered. If not, it could not be reached.
        was_reached: bool,
        /// What happened.
        reason: String,
    },
}

impl Event {
    /// The oldest that has not been taken.
    pub(crate) fn next(engine: &mut Engine) -> Option<Self> {
        let PeerEvent::Ended(peer) = engine.next_event()?;
        let ending = engine.ending(peer)?;
        Some(Self::Gone {
            peer,
            orderly: ending.orderly,
            was_reached: ending.had_begun,
            reason: ending.reason.to_string(),
        })
    }
}
