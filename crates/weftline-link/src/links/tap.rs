//! The sink that links deliver to, between them and the engine.

use crate::connect::Connector;
use crate::{Chunk, Flow, Head, PathEvent, PathId, PeerSink, Sink, Span, SpanMut};

/// Shows a path's news to the connector on its way to the engine.
pub(super) struct Tap<'a, S> {
    pub sink: &'a mut S,
    pub connector: &'a mut Connector,
    pub stillborn: &'a mut Vec<PathId>,
}

impl<S: PeerSink> Sink for Tap<'_, S> {
    #[inline(always)]
    fn frame(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>) -> Flow {
        self.sink.frame(path, head, payload)
    }

    fn bulk(&mut self, path: PathId, chunk: Chunk, bytes: Span<'_>) -> Flow {
        self.sink.bulk(path, chunk, bytes)
    }

    fn land(
        &mut self,
        path: PathId,
        chunk: Chunk,
        len: usize,
        fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Flow> {
        self.sink.land(path, chunk, len, fill)
    }

    #[inline(never)]
    fn event(&mut self, path: PathId, event: PathEvent) {
        if !matches!(event, PathEvent::Finished { .. } | PathEvent::Shared(_) | PathEvent::Unshared(_)) {
            match (self.connector.observe(path, &event), &event) {
                (Some(to), PathEvent::Up(_)) => self.sink.introduce(path, to),
                (None, PathEvent::Up(_) | PathEvent::Down(_)) if !self.sink.knows(path) => {
                    return self.stillborn.push(path);
                }
                _ => {}
            }
        }
        self.sink.event(path, event);
    }
}
