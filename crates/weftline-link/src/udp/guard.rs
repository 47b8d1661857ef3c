//! Seals and opens an encrypted path's datagrams, beneath its pipe.
//!
//! The header's first fields stay clear, since they find the path, and the tag covers them too. The rest is enciphered.
//! The tag follows, and then the low bits of the record's number. A datagram that fails is as good as lost, so the pipe
//! sends its bytes again. This file does no I/O.

use super::pipe::Wire;
use super::pipe::header::{CLEAR_BYTES, FLAG_REJECTED, widen};
use crate::cipher::{FIRST_RECORD, Generation, Keys, RECORDS_PER_KEY, Sequence, TAG_BYTES};

/// What sealing adds to a datagram.
pub const OVERHEAD_BYTES: usize = TAG_BYTES + 4;
/// A record that so many later ones have overtaken is dropped, as nothing tells whether it has come before.
const WINDOW: u64 = 4096;
const KIND_AT: usize = 1;

pub struct Guard {
    sending: Sequence,
    /// The keys of records from `first` on. Each generation takes `RECORDS_PER_KEY` of them.
    receiving: [Generation; 2],
    first: u64,
    newest: u64,
    /// A ring of bits for the records up to `newest`, set if they have come.
    seen: [u64; WINDOW as usize / 64],
    /// How many have failed at either end, since the owner last took the count.
    pub rejected: u64,
    /// The peer has yet to be told of one.
    owes_word: bool,
}

impl Guard {
    pub fn new(Keys { sending, receiving }: Keys) -> Self {
        let next = receiving.successor();
        Self {
            sending: Sequence::new(sending),
            receiving: [receiving, next],
            first: 0,
            newest: FIRST_RECORD - 1,
            seen: [0; _],
            rejected: 0,
            owes_word: false,
        }
    }

    /// Replaces `out` with a run of datagrams, sealed. Returns their stride.
    pub fn seal(&mut self, run: &[u8], stride: usize, out: &mut Vec<u8>) -> usize {
        out.clear();
        for (clear, rest) in run.chunks(stride).filter_map(<[u8]>::split_first_chunk::<CLEAR_BYTES>) {
            let (mut clear, number) = (*clear, self.sending.number() as u32);
            if std::mem::take(&mut self.owes_word) {
                clear[KIND_AT] |= FLAG_REJECTED;
            }
            out.extend_from_slice(&clear);
            self.sending.next().seal_onto(&clear, rest.into(), out);
            out.extend_from_slice(&number.to_le_bytes());
        }
        stride + OVERHEAD_BYTES
    }

    /// Replaces `out` with those of a run that are genuine and new, opened. Returns their stride.
    pub fn open(&mut self, run: &[u8], stride: usize, out: &mut Vec<u8>) -> usize {
        out.clear();
        for datagram in run.chunks(stride) {
            let start = out.len();
            if self.open_one(datagram, out).is_none() {
                out.truncate(start);
                (self.rejected, self.owes_word) = (self.rejected + 1, true);
            }
        }
        stride.saturating_sub(OVERHEAD_BYTES)
    }

    fn open_one(&mut self, datagram: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let (clear, rest) = datagram.split_first_chunk::<CLEAR_BYTES>()?;
        let (sealed, &low) = rest.split_last_chunk::<4>()?;
        let (number, start) = (widen(low.into(), self.newest), out.len());
        let index = usize::try_from(number.checked_sub(self.first)? / RECORDS_PER_KEY).ok()?;
        out.extend_from_slice(clear);
        self.receiving.get(index)?.for_record(number).open_onto(clear, sealed, out).then_some(())?;
        if number + WINDOW <= self.newest {
            out.truncate(start);
            return Some(());
        }
        self.note(number).then(|| self.rejected += u64::from(clear[KIND_AT] & FLAG_REJECTED != 0))
    }

    /// Takes in the number of a genuine record, and returns whether it is new.
    fn note(&mut self, number: u64) -> bool {
        let place = |number: u64| ((number % WINDOW / 64) as usize, 1 << (number % 64));
        for (word, bit) in (self.newest + 1..number + 1).take(WINDOW as usize).map(place) {
            self.seen[word] &= !bit;
        }
        self.newest = self.newest.max(number);
        if self.newest >= self.first + RECORDS_PER_KEY * 3 / 2 {
            self.receiving[0] = self.receiving[1].successor();
            self.receiving.swap(0, 1);
            self.first += RECORDS_PER_KEY;
        }
        let (word, bit) = place(number);
        let is_new = self.seen[word] & bit == 0;
        self.seen[word] |= bit;
        is_new
    }
}

/// A wire that seals what it is given, if its path has a guard.
pub struct Guarded<'a, W> {
    pub wire: W,
    pub guard: Option<&'a mut Guard>,
    pub scratch: &'a mut Vec<u8>,
}

impl<W: Wire> Wire for Guarded<'_, W> {
    fn max_run(&self) -> usize {
        self.wire.max_run()
    }

    fn send(&mut self, run: &[u8], stride: usize) -> bool {
        let Some(guard) = &mut self.guard else { return self.wire.send(run, stride) };
        let stride = guard.seal(run, stride, self.scratch);
        self.wire.send(self.scratch, stride)
    }

    fn probe(&mut self, datagram: &[u8]) {
        let Some(guard) = &mut self.guard else { return self.wire.probe(datagram) };
        guard.seal(datagram, datagram.len(), self.scratch);
        self.wire.probe(self.scratch);
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;
    use crate::cipher::{self, Cipher};
    use crate::fuzz::edited;

    const LEN: usize = 40;

    fn guards() -> [Guard; 2] {
        cipher::pair(Cipher::Aes128Gcm).map(Guard::new)
    }

    pub fn seal(guard: &mut Guard, fill: u8) -> Vec<u8> {
        let mut sealed = Vec::new();
        guard.seal(&[fill; LEN], LEN, &mut sealed);
        sealed
    }

    pub fn open(guard: &mut Guard, datagram: &[u8]) -> Vec<u8> {
        let mut opened = Vec::new();
        guard.open(datagram, datagram.len(), &mut opened);
        opened
    }

    /// In whatever order datagrams come, across a change of keys, each opens once and only as it was sealed.
    #[test]
    fn sealed_datagrams() {
        let inputs = bolero::check!().with_type::<Vec<(u8, u8, Option<(u16, u8)>)>>();
        inputs.with_iterations(200).for_each(|arrivals| {
            let [mut ours, mut theirs] = guards();
            let sent = Vec::from_iter((0..128).map(|fill| seal(&mut ours, fill)));
            let (mut has_come, mut rejected) = ([false; 128], 0);
            for &(fill, mishap, edit) in arrivals {
                let index = usize::from(fill % 128);
                let datagram = match mishap % 8 {
                    0 => sent[index][..1 + usize::from(mishap) % (LEN + OVERHEAD_BYTES)].to_vec(),
                    1 => seal(&mut theirs, fill),
                    _ => edited(&sent[index], edit.as_slice()),
                };
                let is_good = datagram == sent[index] && !std::mem::replace(&mut has_come[index], true);
                rejected += u64::from(!is_good);
                assert_eq!(open(&mut theirs, &datagram), vec![fill % 128; if is_good { LEN } else { 0 }]);
                assert_eq!(theirs.rejected, rejected);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::fuzz::{open, seal};
    use super::*;
    use crate::cipher::{self, Cipher};

    #[test]
    fn receiver_follows_changes_of_key_over_lost_datagrams_and_drops_very_old_ones() {
        let [mut ours, mut theirs] = cipher::pair(Cipher::ChaCha20Poly1305).map(Guard::new);
        for _ in 0..12 {
            let old = seal(&mut ours, 1);
            (0..RECORDS_PER_KEY / 4).for_each(|_| _ = ours.sending.next());
            assert!(!open(&mut theirs, &seal(&mut ours, 2)).is_empty() && open(&mut theirs, &old).is_empty());
        }
        assert_eq!(theirs.rejected, 0);
    }

    #[test]
    fn sender_hears_of_a_rejection() {
        let [mut ours, mut theirs] = cipher::pair(Cipher::Aes128Gcm).map(Guard::new);
        open(&mut theirs, &[0; 60]);
        (0..2).for_each(|_| assert!(!open(&mut ours, &seal(&mut theirs, 1)).is_empty()));
        assert_eq!(ours.rejected, 1);
    }
}
