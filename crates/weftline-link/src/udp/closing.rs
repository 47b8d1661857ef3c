//! The end of a path. Its last bytes hold the answer that the peer's own close waits for, so it lingers
//! until they have arrived.

use std::time::{Duration, Instant};

use super::guard::Guarded;
use super::{Path, Stage, Udp, open_path};
use crate::{Driver, Nobody};

/// The pause between polls of a link that is being dropped.
const NAP: Duration = Duration::from_micros(100);

impl Udp {
    pub(super) fn close_slot(&mut self, slot: usize) {
        let now = self.now();
        self.transmit(slot, now, None);
        if open_path(&mut self.paths, slot).is_some_and(|open| open.framed.linger(now)) {
            self.lingering.push(slot);
        } else {
            self.remove(slot);
        }
    }

    /// Removes the paths that have finished lingering.
    pub(super) fn reap(&mut self) {
        for index in (0..self.lingering.len()).rev() {
            if open_path(&mut self.paths, self.lingering[index]).is_none_or(|open| open.framed.is_down()) {
                let slot = self.lingering.swap_remove(index);
                self.remove(slot);
            }
        }
    }

    fn remove(&mut self, slot: usize) {
        let Some(Path { token, socket, stage }) = self.paths.try_remove(slot) else { return };
        self.by_token.remove(&token);
        if let Stage::Open(mut open) = stage {
            self.by_peer_token.remove(&open.peer_token);
            let (now, wire) = (self.now(), self.sockets[socket].1.toward(open.route));
            let (guard, scratch) = (open.guard.as_deref_mut(), &mut self.scratch);
            open.framed.pipe.close(now, &mut Guarded { wire, guard, scratch });
        }
    }
}

impl Drop for Udp {
    fn drop(&mut self) {
        let slots = self.paths.iter().map(|(slot, _)| slot).filter(|slot| !self.lingering.contains(slot));
        Vec::from_iter(slots).into_iter().for_each(|slot| self.close_slot(slot));
        while !self.lingering.is_empty() {
            if !self.poll(&mut Nobody) {
                std::thread::sleep(NAP);
            }
            // A socket that is never empty must not put the timers off for ever.
            self.tick(Instant::now(), &mut Nobody);
        }
    }
}
