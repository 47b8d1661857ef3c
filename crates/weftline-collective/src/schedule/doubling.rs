//! Short data, which goes whole to each partner. Partners add in the same order, and so get the same bits.

use super::{BATCH, Total, Writer};
use crate::block::Block;
use crate::topology::Doubling;

impl Writer<'_> {
    pub(super) fn barrier(&mut self) {
        self.double(Block::default(), Block::default());
    }

    /// An all-reduce.
    pub(super) fn double(&mut self, input: Block, output: Block) {
        let Doubling { parent, children, rounds } = &self.topology.doubling;
        let (count, wide) = (self.count_of(input.len), self.widened(input.len));
        let (partial, slots) = (self.plan.room(wide), [(); BATCH].map(|()| self.plan.room(wide)));
        // It is apart from `partial`, which a round fills while this is still being sent.
        let (kept, mut value) = (self.plan.room(wide), input);
        if wide != input.len && !self.topology.has_one_round() {
            self.combine(count, (input, None), kept, false);
            value = kept;
        }
        for children in children.chunks(BATCH) {
            children.iter().zip(slots).for_each(|(&child, slot)| self.plan.receive(child, slot));
            for &slot in &slots[..children.len()] {
                self.combine(count, (value, Some(slot)), kept, false);
                value = kept;
            }
        }
        if let Some(parent) = *parent {
            self.plan.send(parent, value);
            self.plan.receive(parent, output);
        }
        for (round, team) in rounds.iter().enumerate() {
            let operand =
                |place: usize| if place == team.own { value } else { slots[place].part(0, value.len) };
            (1..team.len()).for_each(|distance| self.plan.send(team.ranks[team.ahead(distance)], value));
            for place in (0..team.len()).filter(|&place| place != team.own) {
                self.plan.receive(team.ranks[place], operand(place));
            }
            let is_final = round + 1 == rounds.len();
            let to = if is_final { output } else { kept };
            let mut total = Total { count, value: operand(0), left: team.len() - 1, partial, to, is_final };
            (1..team.len()).for_each(|place| self.add(&mut total, operand(place)));
            value = to;
        }
        children.iter().for_each(|&child| self.plan.send(child, output));
    }
}
