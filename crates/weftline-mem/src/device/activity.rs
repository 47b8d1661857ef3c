//! Copies as activity in traces.

use weftline_trace::Op;
use weftline_trace::hook::{self, Origin};

/// Where a copy goes, and by what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    ToHost,
    ToDevice,
    Direct,
    MappedToHost,
    MappedToDevice,
}

/// A copy under way. Dropping it records the copy as ended.
pub(super) struct Activity {
    origin: Origin,
    way: Way,
    bytes: usize,
}

impl Activity {
    /// `None` unless something is traced.
    #[inline]
    pub(super) fn begin(way: Way, bytes: impl FnOnce() -> usize) -> Option<Self> {
        weftline_trace::is_on().then(|| Self { origin: Origin::now(), way, bytes: bytes() })
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        let text = match self.way {
            Way::ToHost => "device to host",
            Way::ToDevice => "host to device",
            Way::Direct => "device to device",
            Way::MappedToHost => "device to host, by GDRCopy",
            Way::MappedToDevice => "host to device, by GDRCopy",
        };
        hook::record_text(Op::DeviceCopy, self.origin, hook::now(), [self.bytes as u64], text.as_bytes());
    }
}
