//! The protocol's limits. A peer that passes one has broken the protocol.

pub use weftline_proto::limits::*;

/// How many independent sets of tags there are.
pub const SPACES: usize = 8;
/// On a shared endpoint, this space carries the bodies of calls, and the next all else of streams and calls.
pub const BODY_SPACE: u8 = 6;
#[doc(hidden)]
pub const SERVICE_SPACE: u8 = 7;

/// The contexts past the spaces. No user's tag is in them.
pub(crate) mod contexts {
    /// The data of collectives, messages between two ranks of a group, and forming groups.
    pub const COLLECTIVES: u16 = 8;
    pub const GROUP_MESSAGES: u16 = 9;
    pub const FORMING: u16 = 10;
    /// The two messages of tensors. The bytes go first, tagged with a number that the manifest has as its data. So a
    /// manifest whose bytes are not waiting has been cancelled.
    pub const MANIFESTS: u16 = 11;
    pub const TENSORS: u16 = 12;
}
