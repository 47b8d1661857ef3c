//! What a thread or a task may wait for from the services.

use crate::worker::Topic;

/// A client has given up a call.
pub const CANCELLATIONS: Topic = Topic::Service(0, 0);

/// Bytes, or the end, of this stream.
pub fn readable(stream: u64) -> Topic {
    Topic::Service(1, stream)
}

/// Its acceptance, room in it, or the end of its sends.
pub fn writable(stream: u64) -> Topic {
    Topic::Service(2, stream)
}

/// A stream to accept at this port.
pub fn streams(port: u16) -> Topic {
    Topic::Service(3, port.into())
}

/// The end of this call.
pub fn call(id: u64) -> Topic {
    Topic::Service(4, id)
}

/// A request to serve at this port.
pub fn requests(port: u16) -> Topic {
    Topic::Service(5, port.into())
}

/// The end of one of this group's collectives.
pub fn group(id: u32) -> Topic {
    Topic::Service(6, id.into())
}
