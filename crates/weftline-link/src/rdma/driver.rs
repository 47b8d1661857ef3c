//! The calls that the engine and the poller make.

use std::io;
use std::time::Instant;

use super::{Rdma, RdmaDriver, Source};
use crate::{
    Access, Chunk, Direct, Driver, Exposure, Fetch, Greeted, Head, Limits, Link, LinkId, PathId, Share, Sink,
    Span,
};

/// Up to here two copies cost less than a rendezvous's round trips.
const EAGER_BYTES: usize = 32 << 10;

impl Link for RdmaDriver {
    fn send(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        (!more && self.send_brief(path, (head, payload), None))
            || self.send_frame(path.slot(), head, payload, more)
    }

    fn bulk_room(&mut self, path: PathId) -> usize {
        self.room_for_bulk(path.slot())
    }

    fn send_bulk(&mut self, path: PathId, chunk: Chunk, parts: &[Span<'_>], more: bool) {
        self.send_chunk(path.slot(), chunk, parts, more);
    }

    fn flush(&mut self) {
        self.flush_all();
    }

    fn holds_frames(&self) -> bool {
        !self.unsettled.is_empty()
    }

    fn limits(&mut self, _path: PathId) -> Limits {
        Limits { eager_bytes: EAGER_BYTES, ..Limits::default() }
    }

    fn close(&mut self, path: PathId) {
        self.close_path(path.slot());
    }

    unsafe fn expose(&mut self, path: PathId, parts: &[Span<'_>], ticket: &mut Vec<u8>) -> Option<Exposure> {
        self.expose_parts(path.slot(), parts, None, ticket)
    }

    fn for_gpus(&mut self, _link: LinkId) -> Option<&mut dyn crate::GpuLink> {
        self.as_gpu_link()
    }

    fn retract(&mut self, exposure: Exposure) {
        self.retract_exposure(exposure.id);
    }

    unsafe fn fetch(&mut self, path: PathId, fetch: Fetch<'_>) -> Direct {
        self.start_fetch(path.slot(), &fetch, None)
    }

    unsafe fn share(&mut self, path: PathId, share: Share<'_>) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.share_region(path.slot(), &share, None) };
    }

    fn unshare(&mut self, key: u64) {
        self.unshare_region(key);
    }

    unsafe fn access(&mut self, path: PathId, key: u64, offset: u64, what: Access<'_>, token: u64) -> Direct {
        self.start_access(path.slot(), key, offset, what, token)
    }
}

impl Driver for RdmaDriver {
    fn adopt(&mut self, greeted: Greeted) -> io::Result<PathId> {
        self.begin_path(greeted)
    }

    fn polls_memory(&self) -> bool {
        true
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        !self.paths.is_empty() && !self.polls_nothing() && self.run(false, sink)
    }

    fn ready(&mut self, token: u32, sink: &mut dyn Sink) -> bool {
        let index = token as usize / Source::ALL.len();
        match Source::ALL[token as usize % Source::ALL.len()] {
            Source::Socket if self.paths.contains(index) => {
                let outcome = self.read_socket(index);
                self.check(index, outcome);
            }
            Source::Socket => {}
            Source::Completions => {
                if let Some(rail) = self.rails.get_mut(index) {
                    rail.armed = false;
                    if let Err(error) = rail.completions.take_notification() {
                        rail.broken.push((None, error.to_string()));
                    }
                }
            }
            Source::Device => self.take_device_events(index),
            Source::Manager => self.take_connection_events(index),
        }
        self.run(false, sink);
        true
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> Option<Instant> {
        if self.paths.is_empty() && self.rails.is_empty() {
            return None;
        }
        let next_check = self.keep_up(now, sink);
        let holds =
            |link: &Rdma, (due, slot)| link.paths.get(slot).is_some_and(|it| it.deadline == Some(due));
        while let Some(&first @ (due, slot)) = self.deadlines.first()
            && (due <= now || !holds(self, first))
        {
            self.deadlines.remove(&first);
            if holds(self, first) {
                self.run(true, sink);
            }
            // That may have changed its stage.
            if holds(self, first) {
                self.expire(slot);
            }
        }
        // No one polls a link whose only paths are closed ones.
        if !(self.news.deaths() == 0 && self.lingering.is_empty()) {
            self.run(true, sink);
        }
        self.deadlines.first().map(|first| first.0).into_iter().chain(next_check).min()
    }

    fn arm(&mut self) {
        for (_, rail) in &mut self.rails {
            if !std::mem::replace(&mut rail.armed, true)
                && let Err(error) = rail.completions.arm()
            {
                rail.broken.push((None, error.to_string()));
            }
        }
    }

    fn rest(&mut self, path: PathId) {
        self.rest_path(path.slot());
    }

    fn drain(&mut self, _path: PathId, sink: &mut dyn Sink) {
        self.run(true, sink);
    }
}
