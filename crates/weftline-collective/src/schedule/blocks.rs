//! Long data, of which each rank owns a block.
//!
//! A block's operands go straight to its owner, and its result straight to the others. That moves as few bytes as a ring
//! does, in fewer trips, and half precision can be added in `f32` without travelling so. With several rows, a block is
//! added up within each, and crosses between them once.

use super::{BATCH, Total, Writer, batches};
use crate::block::Block;

/// The room for adding up a piece: operands from the row, those from the column, and what goes to the column.
struct Rooms {
    row: [Block; BATCH],
    column: [Block; BATCH],
    outgoing: [Block; BATCH],
    partial: Block,
}

impl Writer<'_> {
    fn rooms(&mut self, piece: usize) -> Rooms {
        let wide = self.widened(piece);
        let mut slots = |peers: usize, len| {
            std::array::from_fn(|slot| self.plan.room(if slot + 1 < peers { len } else { 0 }))
        };
        let (row, column) = (self.topology.row.len(), self.topology.column.len());
        let (row, column, outgoing) = (slots(row, piece), slots(column, wide), slots(column, wide));
        Rooms { row, column, outgoing, partial: self.plan.room(wide) }
    }

    /// Adds our row's operands of our own place in `row` to a total.
    fn reduce_along_row(
        &mut self,
        rooms: &Rooms,
        row: usize,
        block: impl Fn(usize) -> Block,
        total: &mut Total,
    ) {
        let (team, owners) = (&self.topology.row, &self.topology.rows[row]);
        let len = block(owners[team.own]).len;
        for batch in batches(team.len()) {
            for place in batch.clone().map(|distance| team.ahead(distance)) {
                self.plan.send(team.ranks[place], block(owners[place]));
            }
            let slots = batch.zip(rooms.row.map(|slot| slot.part(0, len)));
            slots.clone().for_each(|(distance, slot)| self.plan.receive(team.behind(distance), slot));
            slots.for_each(|(_, slot)| self.add(total, slot));
        }
    }

    /// Leaves the result for our own block in `to`.
    fn reduce_piece(&mut self, rooms: &Rooms, block: impl Fn(usize) -> Block + Copy, to: Block) {
        let (row_len, column) = (self.topology.row.len(), &self.topology.column);
        let (count, wide) = (self.count_of(to.len), self.widened(to.len));
        let (value, partial) = (block(self.topology.rank()), rooms.partial.part(0, wide));
        let mut own = Total { count, value, left: row_len + column.len() - 2, partial, to, is_final: true };
        self.reduce_along_row(rooms, column.own, block, &mut own);
        for batch in batches(column.len()) {
            let mut values = [Block::default(); BATCH];
            for (slot, row) in batch.clone().map(|distance| column.ahead(distance)).enumerate() {
                let value = block(column.ranks[row]);
                let (count, to) =
                    (self.count_of(value.len), rooms.outgoing[slot].part(0, self.widened(value.len)));
                let mut total = Total { count, value, left: row_len - 1, partial: to, to, is_final: false };
                self.reduce_along_row(rooms, row, block, &mut total);
                values[slot] = total.value;
            }
            for (distance, value) in batch.clone().zip(values) {
                self.plan.send(column.ranks[column.ahead(distance)], value);
            }
            let slots =
                batch.zip(rooms.column.map(|slot| slot.part(0, if row_len == 1 { to.len } else { wide })));
            slots.clone().for_each(|(distance, slot)| self.plan.receive(column.behind(distance), slot));
            slots.for_each(|(_, slot)| self.add(&mut own, slot));
        }
    }

    pub(super) fn reduce_scatter(&mut self, inputs: &[Block], output: Block) {
        let longest = inputs.iter().map(|block| block.len).fold(1, usize::max);
        let piece = self.sizes.piece.min(longest);
        let rooms = self.rooms(piece);
        for offset in (0..longest).step_by(piece) {
            self.reduce_piece(&rooms, |rank| inputs[rank].part(offset, piece), output.part(offset, piece));
        }
    }

    /// An all-reduce, or a reduce to a root. Each slice is shared out while it is still in the cache.
    pub(super) fn reduce_in_pieces(&mut self, input: Block, output: Option<Block>, root: Option<usize>) {
        let (all, size) = (&self.topology.all, self.topology.size());
        let slices = input.len.div_ceil(size * self.sizes.piece);
        let piece = input.len.div_ceil(size * slices).next_multiple_of(64);
        let (rooms, result) = (self.rooms(piece), self.plan.room(if output.is_some() { 0 } else { piece }));
        for offset in (0..input.len).step_by(size * piece) {
            let of = |whole: Block| move |rank: usize| whole.part(offset + rank * piece, piece);
            let own = output.map_or(result.part(0, of(input)(all.own).len), |output| of(output)(all.own));
            self.reduce_piece(&rooms, of(input), own);
            match (output, root) {
                (Some(output), None) => self.all_gather(own, of(output)),
                (Some(output), Some(_)) => {
                    (1..size)
                        .map(|distance| all.behind(distance))
                        .for_each(|rank| self.plan.receive(rank, of(output)(rank)));
                }
                (None, root) => self.plan.send(root.expect("only a reduce lacks an output"), own),
            }
        }
    }

    pub(super) fn all_gather(&mut self, input: Block, output: impl Fn(usize) -> Block) {
        let (rank, row, column) = (self.topology.rank(), &self.topology.row, &self.topology.column);
        for batch in batches(column.len()) {
            batch.clone().for_each(|distance| self.plan.send(column.ranks[column.ahead(distance)], input));
            batch
                .map(|distance| column.behind(distance))
                .for_each(|from| self.plan.receive(from, output(from)));
        }
        for owners in (0..column.len())
            .map(|distance| &self.topology.rows[column.ahead((column.len() - distance) % column.len())])
        {
            let held = if owners[row.own] == rank { input } else { output(owners[row.own]) };
            for batch in batches(row.len()) {
                batch.clone().for_each(|distance| self.plan.send(row.ranks[row.ahead(distance)], held));
                for place in batch.map(|distance| row.ahead(row.len() - distance)) {
                    self.plan.receive(row.ranks[place], output(owners[place]));
                }
            }
        }
        self.plan.copy(input, output(rank));
    }

    /// Ranks meet in pairs, so that a block that is to be replaced has only to wait for its own exchange.
    pub(super) fn all_to_all(&mut self, inputs: &[Block], outputs: &[Block]) {
        let (rank, size) = (self.topology.rank(), self.topology.size());
        let is_replaced = |peer: usize| peer != rank && inputs[peer].overlaps(outputs[peer]);
        let longest = (0..size).filter(|&peer| is_replaced(peer)).map(|peer| inputs[peer].len).max();
        let slots: [Block; BATCH] =
            std::array::from_fn(|slot| self.plan.room(longest.filter(|_| slot + 1 < size).unwrap_or(0)));
        for first in (0..size).step_by(BATCH) {
            let peers = (first..size.min(first + BATCH))
                .map(|sum| (sum + size - rank) % size)
                .filter(|&peer| peer != rank);
            let sources = peers.clone().zip(slots).map(|(peer, slot)| {
                (peer, if is_replaced(peer) { slot.part(0, inputs[peer].len) } else { inputs[peer] })
            });
            sources.clone().for_each(|(peer, source)| self.plan.copy(inputs[peer], source));
            sources.for_each(|(peer, source)| self.plan.send(peer, source));
            peers.for_each(|peer| self.plan.receive(peer, outputs[peer]));
        }
        self.plan.copy(inputs[rank], outputs[rank]);
    }
}
