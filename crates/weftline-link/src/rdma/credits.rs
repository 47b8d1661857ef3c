//! Credits: a path sends a packet only when its peer has posted a receive for it.
//!
//! Credits travel in packets, so a path keeps its last one for a packet that grants some. Then the two
//! ends can never both be without.

/// With less, packets that only grant credits would call for each other without end.
pub const MIN_WINDOW: u32 = 4;
/// Half a megabyte in flight, which fills 400 Gb/s for 10 µs.
pub const MAX_WINDOW: u32 = 64;

#[derive(Debug, Default)]
pub struct Credits {
    /// Packets that we may send.
    held: u32,
    /// Receives set aside for the peer: it holds their credits, or has used them on packets not yet delivered.
    pub lent: u32,
    /// What `lent` is topped up to.
    pub window: u32,
}

impl Credits {
    /// How many packets of frames may be started.
    #[inline]
    pub fn spendable(&self) -> u32 {
        self.held.saturating_sub(1)
    }

    /// How many credits the next packet should grant.
    #[inline]
    pub fn owed(&self) -> u32 {
        self.window.saturating_sub(self.lent)
    }

    /// Whether to send a packet for its credits alone.
    #[inline]
    pub fn must_grant(&self) -> bool {
        self.held > 0 && self.owed() * 2 >= self.window
    }

    /// How many packets can be taken in with no more ado: they had credits of the window's, and call for no grant.
    #[inline]
    pub fn quiet_packets(&self) -> u32 {
        if self.lent > self.window { 0 } else { self.lent.saturating_sub(self.window / 2 + 1) }
    }

    #[inline]
    pub fn spend(&mut self, packets: u32) {
        self.held -= packets;
    }

    #[inline]
    pub fn earn(&mut self, credits: u8) {
        self.held = self.held.saturating_add(credits.into());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[derive(Default)]
    struct End {
        credits: Credits,
        to_send: u32,
        /// The grant of each packet on its way here.
        incoming: VecDeque<u8>,
    }

    /// One move of the protocol by the end `ends[0]`. Returns whether it could be made.
    fn step([end, other]: [&mut End; 2], receiving: bool) -> bool {
        if receiving {
            let Some(grant) = end.incoming.pop_front() else { return false };
            end.credits.lent = end.credits.lent.checked_sub(1).expect("a packet met an empty queue");
            end.credits.earn(grant);
            return true;
        }
        if end.to_send > 0 && end.credits.spendable() > 0 {
            end.to_send -= 1;
        } else if !end.credits.must_grant() {
            return false;
        }
        let grant = end.credits.owed();
        end.credits.spend(1);
        end.credits.lent += grant;
        other.incoming.push_back(grant as u8);
        true
    }

    #[test]
    fn any_schedule_with_changing_windows_delivers_everything_and_falls_silent() {
        bolero::check!().with_iterations(300).with_type::<Vec<[u8; 4]>>().for_each(|moves| {
            let start = || Credits { held: MIN_WINDOW, lent: MIN_WINDOW, window: MIN_WINDOW };
            let [mut left, mut right] =
                [(); 2].map(|()| End { credits: start(), to_send: 99, ..End::default() });
            for &byte in moves.as_flattened() {
                let ends = if byte & 1 == 0 { [&mut left, &mut right] } else { [&mut right, &mut left] };
                if byte > 240 {
                    ends[0].credits.window = MIN_WINDOW + u32::from(byte - 241) / 2;
                }
                step(ends, byte & 2 == 0);
            }
            let fell_silent = (0..10_000).any(|_| {
                let moved = [true, false]
                    .map(|kind| step([&mut left, &mut right], kind) | step([&mut right, &mut left], kind));
                moved == [false; 2]
            });
            assert!(fell_silent);
            assert_eq!((left.to_send, right.to_send), (0, 0));
        });
    }
}
