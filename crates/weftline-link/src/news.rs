//! What a link that runs on completion queues has to report of its paths, and in what order.

use std::collections::VecDeque;

use crate::{PathEvent, PathId, Sink};

/// How far a path has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    SettingUp,
    Up,
    /// What has arrived is still delivered. `Down` follows.
    Failed,
    /// `Down` has been reported.
    Down,
    /// The engine has closed it, and its last frames are on their way.
    Lingering,
    /// It only waits to give back its receive buffers.
    #[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "only RDMA shares receive buffers"))]
    Closed,
}

#[derive(Default)]
pub struct News {
    /// These come before a path's arrivals.
    events: VecDeque<(PathId, PathEvent)>,
    /// A path's end comes after all that it brought. Each has its reason.
    deaths: Vec<(PathId, String)>,
}

impl News {
    pub fn push(&mut self, path: PathId, event: PathEvent) {
        self.events.push_back((path, event));
    }

    pub fn push_death(&mut self, path: PathId, reason: String) {
        self.deaths.push((path, reason));
    }

    /// The path has been closed, and its number may be another's soon.
    pub fn forget(&mut self, path: PathId) {
        self.events.retain(|(about, _)| *about != path);
        self.deaths.retain(|(dead, _)| *dead != path);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.deaths.is_empty()
    }

    /// How many ends wait. Take this before delivering arrivals, and report so many afterwards.
    #[inline(always)]
    pub fn deaths(&self) -> usize {
        self.deaths.len()
    }

    /// Returns whether there were any.
    #[inline]
    pub fn report_events(&mut self, sink: &mut dyn Sink) -> bool {
        let any = !self.events.is_empty();
        while let Some((path, event)) = self.events.pop_front() {
            sink.event(path, event);
        }
        any
    }

    /// Reports the last events and the first `deaths` ends, each after telling `is_down` its slot. Returns whether there
    /// were any.
    #[inline]
    pub fn finish_poll(
        &mut self,
        deaths: usize,
        sink: &mut dyn Sink,
        mut is_down: impl FnMut(usize),
    ) -> bool {
        let any = self.report_events(sink) || deaths > 0;
        if deaths > 0 {
            for (path, reason) in self.deaths.drain(..deaths) {
                is_down(path.slot());
                sink.event(path, PathEvent::Down(reason));
            }
        }
        any
    }
}
